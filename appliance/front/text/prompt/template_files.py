"""Finds a model's chat templates, and refuses one that would not show the model its messages."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from appliance.config import ModelConfig
from appliance.errors import ConfigError
from appliance.front.text.chat import Chat
from appliance.front.text.prompt.dialect import TOOL, USER
from appliance.front.text.prompt.template import RenderError, Template
from appliance.spec.json_files import read_optional
from appliance.system.textfile import read_text


class TemplateFile(Struct, frozen=True):
    path: Path
    source: str


def find_templates(folder: Path, config: ModelConfig) -> tuple[TemplateFile, TemplateFile] | None:
    """Returns the template for chats without tools, and the one for chats with them."""
    if config.chat_template is not None:
        only = _read(Path(config.chat_template))
        return only, only
    if (folder / "chat_template.jinja").exists():
        usual = _read(folder / "chat_template.jinja")
        for_tools = folder / "additional_chat_templates" / "tool_use.jinja"
        return usual, _read(for_tools) if for_tools.exists() else usual
    # The second file is the processor's. Where both have a template, only that one shows images.
    paths = [folder / "tokenizer_config.json", folder / "chat_template.json"]
    for path in reversed(paths) if config.images else paths:
        if stated := read_optional(path).get("chat_template"):
            return _listed(path, stated)
    return None


def require_visible_messages(template: Template, files: tuple[TemplateFile, TemplateFile]) -> None:
    """Raises ConfigError for a template that renders no message, as after a failed download."""
    for file, chat in zip(files, (Chat((USER,)), Chat((USER,), (TOOL,))), strict=True):
        with suppress(RenderError):  # `find_dialect` decides which failures matter.
            if USER.content not in template.render(chat):
                text = file.source.strip()
                holds = f"begins with {text[:40]!r}" if text else "is empty"
                raise ConfigError(
                    f"the chat template in {file.path} does not show the user's message: it "
                    f"{holds}; download it again, or set model.chat_template to another"
                )


def _read(path: Path) -> TemplateFile:
    return TemplateFile(path, read_text(path, "the chat template"))


def _listed(path: Path, stated: object) -> tuple[TemplateFile, TemplateFile]:
    match stated:
        case str(source):
            return TemplateFile(path, source), TemplateFile(path, source)
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            named = {it.get("name"): TemplateFile(path, str(it.get("template"))) for it in entries}
            if "default" in named:
                return named["default"], named.get("tool_use", named["default"])
    raise ConfigError(f"{path} has no default chat template; set model.chat_template")
