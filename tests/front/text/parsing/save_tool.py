"""A tool with a parameter of each type, for tests of malformed calls."""

from appliance.front.text.chat import Tool

TEXT = {"type": "string"}
FIELDS = {"path": TEXT, "text": TEXT, "n": {"type": "integer"}, "opt": {"type": "object"}}
TOOLS = (Tool("save", None, {"properties": FIELDS | {"tags": {"type": "array"}}}),)
