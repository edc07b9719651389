"""Presents namespaces and custom tools to the model as functions, and maps its calls back."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from appliance.front import limits
from appliance.front.api.decoding.body import invalid
from appliance.front.api.schemas.responses import (
    AllowedNamespace,
    AnyTool,
    Chosen,
    CustomTool,
    FlatFunctionTool,
    Namespace,
)
from appliance.front.text.chat import Tool

CUSTOM_INPUT = "input"  # A custom tool becomes a function with this one parameter.


class ClientTool(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class ToolSet:
    def __init__(self, stated: Sequence[AnyTool]) -> None:
        self.unenforced: list[str] = []  # The model is shown these fields, but no grammar has them.
        self._origins: dict[str, ClientTool] = {}
        self._by_own_name: dict[str, list[str]] = {}
        tools: list[Tool] = []
        for param, tool, namespace in _flattened(stated):
            origin = ClientTool(
                tool.name, namespace.name if namespace else None, isinstance(tool, CustomTool)
            )
            name = qualified(origin.name, origin.namespace)
            if name in self._origins:
                raise invalid(f"{param}.name", f"two tools are named {name}")
            if len(tools) == limits.MAX_TOOLS:
                raise invalid("tools", f"give at most {limits.MAX_TOOLS}, those in namespaces too")
            self._origins[name] = origin
            self._by_own_name.setdefault(tool.name, []).append(name)
            shown = self._custom(tool) if isinstance(tool, CustomTool) else tool.tool(param)
            description = shown.description
            if namespace and namespace.description and tool is namespace.tools[0]:
                about = f"About all {namespace.name} tools: {namespace.description}"
                description = "\n\n".join(filter(None, [description, about]))
            tools.append(replace(shown, name=name, description=description))
        self.tools = tuple(tools)

    def origin(self, called: str) -> ClientTool:
        return self._origins.get(self._full_name(called)) or ClientTool(called)

    def names(self, chosen: Chosen) -> list[str]:
        """Returns the full names of the functions that an entry of `tool_choice` refers to."""
        if isinstance(chosen, AllowedNamespace):
            found = [name for name, it in self._origins.items() if it.namespace == chosen.name]
            return found or [chosen.name]
        return [self._full_name(qualified(chosen.name, chosen.namespace))]

    def _full_name(self, name: str) -> str:
        """Adds a namespace that a model or client left out, if only one tool has that name."""
        owners = self._by_own_name.get(name, [])
        return owners[0] if len(owners) == 1 and name not in self._origins else name

    def _custom(self, tool: CustomTool) -> Tool:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        syntax = tool.format and tool.format.syntax
        if tool.format and syntax == "regex":
            text["pattern"] = f"^(?:{tool.format.definition})$"
        elif tool.format and syntax:
            text["description"] += f" It must match this Lark grammar:\n{tool.format.definition}"
            self.unenforced = ["tools[].format"]
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Tool(tool.name, tool.description, schema, strict=syntax == "regex")


def _flattened(
    stated: Sequence[AnyTool],
) -> Iterator[tuple[str, FlatFunctionTool | CustomTool, Namespace | None]]:
    for i, tool in enumerate(stated):
        if isinstance(tool, Namespace):
            for j, member in enumerate(tool.tools):
                yield f"tools[{i}].tools[{j}]", member, tool
        else:
            yield f"tools[{i}]", tool, None
