"""The queue in which tenants take turns to use the helper processes."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import msgpack

from appliance.front.errors import unavailable
from appliance.front.helpers.image_tasks import ImageTask
from appliance.front.helpers.pool import Helpers
from appliance.front.helpers.tasks import Task
from appliance.front.tenancy.executor import FairExecutor
from appliance.front.tenancy.tenant import Tenant
from appliance.front.text.errors import Abandonment

T = TypeVar("T")

HELPERS = 2  # This many run at once. One more may run for a tenant that has little work.


class HelperQueue:
    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self._executor = FairExecutor(HELPERS, "helper")

    async def run(
        self,
        tenant: Tenant,
        task: Task | ImageTask,
        result: "msgpack.Decoder[T]",
        seconds: float,
        cached: Callable[[], T | None] = lambda: None,
    ) -> T:
        """Runs a task in a helper, which is killed if the client leaves. Raises HelperError.

        No helper starts if `cached` has the result by the time that the task's turn comes.
        """
        abandoned = Abandonment()
        work = partial(self._helpers.run, task, result, seconds, abandoned.check)
        try:
            return await self._executor.run(tenant, lambda: cached() or work())
        except OSError as error:
            message = f"The server could not start a helper process: {error}."
            raise unavailable(message, "helper_unavailable") from None
        finally:
            abandoned.set()
