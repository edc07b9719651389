"""The queue at which keys take turns at the helper processes."""

import threading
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
from appliance.front.text.errors import AbandonedError

T = TypeVar("T")

HELPERS = 2  # that run at once; one more lets a key with little work pass the others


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
        at_turn: Callable[[], None] = lambda: None,
    ) -> T:
        """Raises HelperError. The helper is ended if the client leaves.

        `at_turn` runs on the event loop just before the helper starts, and may raise.
        """
        abandoned = threading.Event()

        def check_wanted() -> None:
            if abandoned.is_set():
                raise AbandonedError

        work = partial(self._helpers.run, task, result, seconds, check_wanted)
        try:
            return await self._executor.run(tenant, work, at_turn)
        except OSError as error:
            message = f"The server could not start a helper process: {error}."
            raise unavailable(message, "helper_unavailable") from None
        finally:
            abandoned.set()
