"""GET and DELETE /v1/responses/{id}, and the use of the store by POST /v1/responses."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import json
from starlette.requests import Request
from starlette.responses import Response

from appliance.front import limits
from appliance.front.api.decoding.body import invalid
from appliance.front.api.decoding.json_size import text_bytes
from appliance.front.api.decoding.untyped import Json
from appliance.front.api.jobs import conversation
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.replies.responses import SaveResponse
from appliance.front.api.schemas.responses import Item, ItemReference, MessageItem, ResponseBody
from appliance.front.api.store.response_store import (
    KEEP_SECONDS,
    ResponseStore,
    StoredTurn,
    StoreError,
)
from appliance.front.call import call_of
from appliance.front.errors import ApiError
from appliance.front.tenancy.executor import FairExecutor

# A response repeats its request's instructions, tools and format, and a stream does so three times.
ECHO_COPIES = 4
HARMLESS_QUERY = {
    ("stream", "false"),
    ("include_obfuscation", "true"),
    ("include_obfuscation", "false"),
}

T = TypeVar("T")


class StoredResponses:
    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._item_decoder: json.Decoder[Item] = json.Decoder(Item)
        self.executor = FairExecutor(2, "stored")  # Tenants take turns at the store here.

    async def route(self, request: Request) -> Response:
        call, response_id = call_of(request.scope), request.path_params["id"]
        for name, value in request.query_params.multi_items():
            if name.removesuffix("[]") != "include" and (name, value) not in HARMLESS_QUERY:
                problem = "not supported; a stored response is returned whole"
                raise invalid(name, problem, code="unsupported_parameter")

        def answer() -> bytes | None:
            if request.method == "DELETE":
                found = _changing(self._store.delete, call.tenant.name, response_id)
                deleted = {"id": response_id, "object": "response", "deleted": True}
                return json.encode(deleted) if found else None
            response = _reading(self._store.get, call.tenant.name, response_id)
            call.memory.hold(len(response or b""))  # The client may be slow to read it.
            return response

        if not (reply := await self.executor.run(call.tenant, answer)):
            raise ApiError(404, self._missing("response", response_id), code="response_not_found")
        call.reply.id = response_id
        return Response(reply, media_type="application/json")

    def items(self, body: ResponseBody, context: RequestContext) -> list[Item]:
        """Returns the whole conversation: the stored history, and then the request's own items.

        For a lenient tenant, a reference to an unknown item is removed from `body`.
        """
        tenant, hold = context.call.tenant.name, context.call.memory.hold
        hold(ECHO_COPIES * len(json.encode([body.instructions, body.tools, body.text])))
        items: list[Item] = []
        most = limits.MAX_REFERENCED_BYTES
        if context.text.image_processor:
            most = limits.MAX_REFERENCED_BYTES_WITH_IMAGES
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

    def saver(self, body: ResponseBody, tenant: str, items: list[Item]) -> SaveResponse | None:
        """Returns the function that stores the response, or None. `items` is the conversation."""
        if body.store is False or not self._store.capacity_bytes:
            return None
        first = len(items) - body.item_count
        parent, inputs = body.previous_response_id, _encode(items[first:])
        history = partial(_encode, items[:first])

        def save(response_id: str, response: bytes, output: list[Json]) -> bool:
            outputs = {item["id"]: json.encode(_without_logprobs(item)) for item in output}
            turn = StoredTurn(response_id, response, inputs, outputs, parent, history)
            return _changing(self._store.put, tenant, turn)

        return save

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
    return [json.encode(conversation.stored_form(item)) for item in items]


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
