"""The fixed limits on one request. docs/api.md and docs/images.md list them."""

# These are checked before a body is decoded, which holds the GIL for about 50 ms at these sizes.
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 17  # This counts objects and arrays.
MAX_KEYS = 1 << 17
MAX_VALUES = 1 << 19

MAX_MESSAGES = 8192
MAX_REFERENCED_BYTES = 1 << 25  # This limits the stored items that a request refers to.
MAX_PARTS = 1024  # This limits a message's parts, and likewise its calls.
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARACTERS = 128
MAX_SCHEMA_BYTES = 1 << 18
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 1024
MAX_STOP_IDS = 512
MAX_REGEX_CHARACTERS = 1 << 14
MAX_OUTPUT_CHOICES = 4096
MAX_LABEL_CHARACTERS = 1024  # This limits names, ids and hints.

# A model's context is usually the real limit on the number of images.
MAX_IMAGES = 2048
MAX_IMAGE_SIDE = 65_535
MAX_IMAGE_PIXELS = 1 << 26
MAX_JPEG_PIXELS = 1 << 28  # A JPEG above MAX_IMAGE_PIXELS is decoded at half its size or less.
MAX_REQUEST_PIXELS = (
    1 << 31
)  # This limits all of a request's images, and so the time to decode them.
MAX_REFERENCED_BYTES_WITH_IMAGES = 1 << 27

# The front holds about this much for each of these, and charges it to the tenant's memory.
PROMPT_TOKEN_BYTES = 40
ENTRY_BYTES = 128  # An entry is an output token or a log-probability.
SEQUENCE_BYTES = 4096

MAX_SEQUENCES = 1024  # This limits the number of prompts times n.
# This limits all prompts together, and all outputs together. A longer context raises it.
MAX_TOKENS = 1 << 20
MAX_LOGPROBS = 1 << 20  # This limits tokens * (1 + alternatives) over all sequences.
