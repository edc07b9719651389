"""The messages between the front, the fork server and the helpers, and a helper's limits."""

from msgspec import Raw, Struct

MEMORY_BYTES = 512 << 20  # A helper's address space may grow by this much.
IMAGE_MEMORY_BYTES = 1280 << 20  # WebP's decoder holds four copies of the largest image.
STACK_BYTES = 32 << 20
MAX_RESULT_BYTES = 128 << 20
MAX_CONTROL_BYTES = 4096  # No message to or from the fork server is longer.


class Fork(Struct, frozen=True, tag=True):
    """Asks for a helper. The socket for its task travels with this, and the answer is its pid."""

    seconds: float  # This is processor time.
    memory_bytes: int


class Reap(Struct, frozen=True, tag=True):
    """Ends a helper if it still runs. The answer is its wait status."""

    pid: int


class Outcome(Struct, frozen=True):
    """A helper's only output: the result of its task, or the exception that ended it."""

    result: Raw = Raw(b"\xc0")
    error_type: str | None = None
    stack: tuple[str, ...] = ()  # This has only places in the code, which quote no request.
