"""Counts connections by key, and picks the one to close when there are too many."""

from collections.abc import Container
from typing import Generic, TypeVar

C = TypeVar("C")


class ConnectionsByKey(Generic[C]):
    """A connection belongs to the key of its latest request."""

    def __init__(self) -> None:
        self._key_names: dict[C, str] = {}
        self._connections: dict[str, dict[C, None]] = {}  # the latest request's comes last
        self._shares: dict[str, float] = {}

    def add(self, connection: C, key_name: str, share: float) -> None:
        self.discard(connection)
        self._key_names[connection] = key_name
        self._connections.setdefault(key_name, {})[connection] = None
        self._shares[key_name] = share

    def discard(self, connection: C) -> None:
        if (key_name := self._key_names.pop(connection, None)) is not None:
            del self._connections[key_name][connection]

    def victim(self, key_name: str, share: float, idle: Container[C]) -> C | None:
        """One of the key that has the most for its share, if that is then still not behind.

        An idle one if there is any, else that of its newest request, which loses the least work.
        """

        def load_after(name: str) -> float:
            return (len(self._connections[name]) - 1) / self._shares[name]

        heaviest = max(self._connections, key=load_after, default=None)
        wanted = (len(self._connections.get(key_name, ())) + 1) / share
        if heaviest is None or heaviest == key_name or load_after(heaviest) < wanted:
            return None
        connections = self._connections[heaviest]
        return next((c for c in connections if c in idle), next(reversed(connections)))
