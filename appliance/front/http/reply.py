"""The sending side of a request, which adds the server's headers and slices a large body."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import Message, Send

from appliance.front.call import HttpCall

SLICE_BYTES = 64 << 10  # a reply leaves in slices, so that no layer below copies all of it
MAX_IGNORED_BYTES = 1024  # nginx accepts only 4 KiB of headers in all from an upstream server
MAX_NAME_CHARACTERS = 80
_PLAIN = "[]$/:#=@*"  # these stay unencoded, like letters, digits and _.-~


class ReplySender:
    """Wraps the ASGI `send` of one request."""

    def __init__(self, send: Send, call: HttpCall) -> None:
        self._send = send
        self._call = call
        self.closes = True  # the connection cannot be reused while the body is unread
        self.finished = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            call = self._call
            call.http.status = message["status"]
            headers = [
                *message.get("headers", ()),
                (b"x-request-id", call.http.request_id.encode()),
                (b"x-content-type-options", b"nosniff"),
                *call.tenant.rate_limiter.headers(),
            ]
            if call.planning.ignored:
                headers.append((b"x-ignored", _ignored_header(call.planning.ignored)))
            if self.closes:
                headers.append((b"connection", b"close"))
            message = {**message, "headers": headers}
        elif message["type"] == "http.response.body":
            if len(message.get("body", b"")) > SLICE_BYTES:
                message = await self._send_all_but_the_last_slice(message)
            self.finished = not message.get("more_body")
        await self._send(message)

    async def _send_all_but_the_last_slice(self, message: Message) -> Message:
        body = message["body"]
        *starts, last_start = range(0, len(body), SLICE_BYTES)
        for start in starts:
            piece = body[start : start + SLICE_BYTES]
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        return {**message, "body": body[last_start:]}


def _ignored_header(names: Iterable[str]) -> bytes:
    """Lists each name once, percent-encoded. A cut name ends in "...", a cut list in "+N more"."""
    distinct = dict.fromkeys(names)
    room = MAX_IGNORED_BYTES - len(f"+{len(distinct)} more")
    shown: list[str] = []
    for name in distinct:
        text = quote(name[:MAX_NAME_CHARACTERS], _PLAIN, errors="replace") or '""'
        text += "..." if len(name) > MAX_NAME_CHARACTERS else ""
        room -= len(text) + len(", ")
        if room < 0:
            shown.append(f"+{len(distinct) - len(shown)} more")
            break
        shown.append(text)
    return ", ".join(shown).encode()
