"""Sample chats, and functions that load a chat template and show the prompt that it makes."""

import json

from appliance.config import ModelConfig
from appliance.front.text.chat import Chat, ChatMessage, Tool
from appliance.front.text.model import load_text
from tests.front.text.models import save

TOOL = Tool("look", "Looks.", {"type": "object", "properties": {"at": {"type": "string"}}})
USER = ChatMessage("user", "Hello")
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def load(folder, template="hermes", files=(), **config):
    size = save(folder, template).get_vocab_size()
    for name, content in dict(files).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return load_text(folder, ModelConfig("sample", **config), size)


def loaded(folder, source, **config):
    return load(folder, files={"chat_template.jinja": source}, **config)


def shown(text, *messages, **options):
    return text.tokenizer.decode(
        text.prompt_builder.prompt(Chat(messages, **options), 100_000).tokens
    )
