"""Counts each tenant's connections, and picks the one to close when there are too many."""

from collections.abc import Container
from typing import Generic, TypeVar

from appliance.fair_share import heaviest_first, load
from appliance.front.tenancy.tenant import Tenant

C = TypeVar("C")


class ConnectionShares(Generic[C]):
    """A connection belongs to the tenant that sent its latest request."""

    def __init__(self) -> None:
        self._tenants: dict[C, str] = {}
        self._connections: dict[str, dict[C, None]] = {}  # in the order of their latest requests
        self._shares: dict[str, float] = {}

    def add(self, connection: C, tenant: Tenant) -> None:
        self.discard(connection)
        self._tenants[connection] = tenant.name
        self._connections.setdefault(tenant.name, {})[connection] = None
        self._shares[tenant.name] = tenant.share

    def discard(self, connection: C) -> None:
        if (name := self._tenants.pop(connection, None)) is not None:
            del self._connections[name][connection]

    def victim(self, tenant: Tenant, idle: Container[C]) -> C | None:
        """Picks a connection of the heaviest tenant, unless that would put it below `tenant`.

        It prefers an idle one, and otherwise the one with the newest request, which loses least.
        """
        left = {name: len(connections) - 1 for name, connections in self._connections.items()}
        heaviest = next(iter(heaviest_first(left, self._shares.__getitem__)), tenant.name)
        wanted = load(len(self._connections.get(tenant.name, ())) + 1, tenant.share)
        if heaviest == tenant.name or load(left[heaviest], self._shares[heaviest]) < wanted:
            return None
        connections = self._connections[heaviest]
        return next((c for c in connections if c in idle), next(reversed(connections)))
