"""Stored responses as the API shows them: GET and DELETE, and the items that a body refers to."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec import json
from starlette.requests import Request
from starlette.responses import Response

from appliance.front import limits
from appliance.front.api.decoding.body import invalid
from appliance.front.api.decoding.json_size import text_bytes
from appliance.front.api.jobs import conversation
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.replies.items import Json
from appliance.front.api.replies.responses import Keep
from appliance.front.api.schemas.responses import Item, ItemReference, MessageItem, ResponseBody
from appliance.front.api.store.response_store import (
    KEEP_SECONDS,
    ResponseStore,
    StoredTurn,
    StoreError,
)
from appliance.front.call import HttpCall, call_of
from appliance.front.errors import ApiError

THREADS = 8  # keys that can wait for the store at once
# A response repeats its request's instructions, tools and format, and a stream does so three times.
ECHO_COPIES = 4
IDLE_QUERY = {
    ("stream", "false"),
    ("include_obfuscation", "true"),
    ("include_obfuscation", "false"),
}

T = TypeVar("T")


class StoredResponses:
    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._item_decoder: json.Decoder[Item] = json.Decoder(Item)
        self._threads = ThreadPoolExecutor(THREADS, "stored")
        self._key_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def route(self, request: Request) -> Response:
        call, response_id = call_of(request.scope), request.path_params["id"]
        tenant = call.tenant.name
        for name, value in request.query_params.multi_items():
            if name.removesuffix("[]") != "include" and (name, value) not in IDLE_QUERY:
                problem = "not supported; a stored response is returned whole"
                raise invalid(name, problem, code="unsupported_parameter")
        if request.method == "DELETE":
            delete = partial(_changing, self._store.delete, tenant, response_id)
            if await self._in_turn(tenant, delete):
                call.reply.id = response_id
                deleted = {"id": response_id, "object": "response", "deleted": True}
                return Response(json.encode(deleted), media_type="application/json")
        elif response := await self._in_turn(tenant, partial(self._get, call, response_id)):
            call.reply.id = response_id
            return Response(response, media_type="application/json")
        raise ApiError(404, self._missing("response", response_id), code="response_not_found")

    def items(self, body: ResponseBody, context: RequestContext) -> list[Item]:
        """Returns the whole conversation: the stored history, and then the request's own items.

        For a lenient tenant, a reference to an unknown item is removed from `body`.
        """
        tenant, hold = context.call.tenant.name, context.call.memory.hold
        hold(ECHO_COPIES * len(json.encode([body.instructions, body.tools, body.text])))
        items: list[Item] = []
        has_images = context.text.image_processor is not None
        most = (
            limits.MAX_REFERENCED_BYTES_WITH_IMAGES if has_images else limits.MAX_REFERENCED_BYTES
        )
        if body.previous_response_id is not None:
            history = _reading(self._store.history, tenant, body.previous_response_id)
            if history is None:
                problem = self._missing("response", body.previous_response_id)
                raise invalid("previous_response_id", problem, code="previous_response_not_found")
            if len(history) > most:
                raise invalid("previous_response_id", "its conversation is too long to continue")
            hold(_decoded_bytes(history))
            items = json.decode(history, type=list[Item])
        if isinstance(body.input, str):
            items.append(MessageItem(role="user", content=body.input))
        referenced_bytes, unknown = 0, set()
        for i, item in enumerate(body.input if isinstance(body.input, list) else ()):
            if not isinstance(item, ItemReference):
                items.append(item)
            elif encoded := _reading(self._store.item, tenant, item.id):
                referenced_bytes += len(encoded)
                if referenced_bytes > most:
                    raise invalid("input", "the items that it refers to are too long together")
                hold(_decoded_bytes(encoded))
                items.append(self._item_decoder.decode(encoded))
            elif context.is_lenient:
                context.ignored.append("input[].item_reference")
                unknown.add(i)
            else:
                problem = self._missing("item", item.id)
                raise invalid(f"input[{i}].id", problem, code="item_not_found")
        if unknown and isinstance(body.input, list):
            body.input = [item for i, item in enumerate(body.input) if i not in unknown]
        if len(items) > limits.MAX_MESSAGES:
            raise invalid("input", f"a conversation may have at most {limits.MAX_MESSAGES} items")
        return items

    def keeper(self, body: ResponseBody, tenant: str, items: list[Item]) -> Keep | None:
        """What stores the response to `body`, if it is to be stored. `items` are from `items`."""
        if body.store is False or not self._store.capacity_bytes:
            return None
        first = len(items) - body.item_count
        parent, inputs = body.previous_response_id, _encode(items[first:])
        history = partial(_encode, items[:first])

        def keep(response_id: str, response: bytes, output: list[Json]) -> bool:
            outputs = {item["id"]: json.encode(_without_logprobs(item)) for item in output}
            turn = StoredTurn(response_id, response, inputs, outputs, parent, history)
            return _changing(self._store.put, tenant, turn)

        return keep

    async def conclude(self, finish: Callable[[], bytes], tenant: str) -> bytes:
        """See `PreparedCall.conclude`."""
        return await self._in_turn(tenant, finish)

    def _get(self, call: HttpCall, response_id: str) -> bytes | None:
        response = _reading(self._store.get, call.tenant.name, response_id)
        call.memory.hold(len(response or b""))  # until the client has read it
        return response

    async def _in_turn(self, tenant: str, work: Callable[[], T]) -> T:
        """Runs on a thread, one at a time for each key, so that keys take turns at the store."""
        lock = self._key_locks[tenant]
        await lock.acquire()
        future = asyncio.get_running_loop().run_in_executor(self._threads, work)
        future.add_done_callback(lambda _: lock.release())  # not before, if its client leaves
        return await asyncio.shield(future)

    def _missing(self, kind: str, name: str) -> str:
        restart = "" if self._store.path else ", and not through a restart"
        cause = (
            f"Responses stay for {KEEP_SECONDS // 3600} hours at most, for the key and on the "
            f"server that made them{restart}."
            if self._store.capacity_bytes
            else "This server stores no responses."
        )
        advice = "Send the whole conversation as input, with store = false."
        return f"The {kind} {name[:100]!r} was not found. {cause} {advice}"


def _reading(read: Callable[[str, str], T], tenant: str, name: str) -> T:
    try:
        return read(tenant, name)
    except StoreError as error:
        message = f"The server could not read its stored responses: {error}."
        raise ApiError(500, message, code="store_failed") from None


def _changing(change: Callable[[str, T], bool], tenant: str, subject: T) -> bool:
    try:
        return change(tenant, subject)
    except StoreError as error:
        message = (
            f"The server could not write to its stored responses: {error}. Its disk may be full. "
            "Nothing has changed. Requests with store = false still work."
        )
        raise ApiError(507, message, code="store_failed") from None


def _decoded_bytes(items: bytes) -> int:
    return text_bytes(items) + 400 * items.count(b"{")


def _encode(items: list[Item]) -> list[bytes]:
    return [json.encode(conversation.essence_of(item)) for item in items]


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
