"""Reads the headers by which a request can be found in the log. Each is bounded, plain text."""

import re
from urllib.parse import quote_from_bytes

from appliance.front.call import HttpRecord

MAX_CLIENT_ID_BYTES = 512  # this is OpenAI's limit for X-Client-Request-Id
_PRINTABLE = bytes(range(0x20, 0x7F))
_REQUEST_ID = re.compile(rb"[\w.:;|=+/@-]{1,128}")
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_IP_ADDRESS = re.compile(rb"[0-9a-fA-F.:]{2,45}")


def read_ids(headers: dict[bytes, bytes], record: HttpRecord) -> dict[str, str]:
    """Fills in the record, and returns the fields that every log line of the request gets."""
    request_id, client_id = headers.get(b"x-request-id", b""), headers.get(b"x-client-request-id")
    if _REQUEST_ID.fullmatch(request_id):
        record.request_id = request_id.decode()
    else:  # it cannot be sent back in a header, but the log can still show it
        client_id = client_id or request_id
    if client_id:
        text = quote_from_bytes(client_id[:MAX_CLIENT_ID_BYTES], _PRINTABLE)
        record.client_request_id = text[:MAX_CLIENT_ID_BYTES]
    # A proxy appends the address of its own peer, so only the last one is not a client's claim.
    address = headers.get(b"x-forwarded-for", b"").rpartition(b",")[2].strip()
    if _IP_ADDRESS.fullmatch(address):
        record.forwarded_for = address.decode()
    context = {"request_id": record.request_id}
    if trace := _TRACEPARENT.match(headers.get(b"traceparent", b"")):
        context["trace_id"] = trace[1].decode()
    return context
