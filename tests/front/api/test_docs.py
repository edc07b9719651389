"""Checks the manual against the SDK's request types, our schemas and our limits."""

import re
from pathlib import Path

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from appliance import wire
from appliance.front import limits
from appliance.front.api.schemas.chat import ChatBody
from appliance.front.api.schemas.completions import CompletionBody
from appliance.front.api.schemas.responses import ResponseBody
from appliance.front.text.grammar import lark
from appliance.front.text.grammar.json_schema import schema
from tests.front.api.scripted import Api, refusal

DOCS = Path(__file__).resolve().parents[3] / "docs"
PAGE = (DOCS / "api.md").read_text()
APIS = {
    "chat": (1, ChatBody, chat_params.CompletionCreateParamsStreaming),
    "complete": (2, CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
    "respond": (3, ResponseBody, response_create_params.ResponseCreateParamsStreaming),
}
HINTS = {
    "best_of": 1,
    "cache_control": {"type": "ephemeral"},
    "client_metadata": {"a": "b"},
    "max_tool_calls": 1,
    "metadata": {"a": "b"},
    "prediction": {"type": "content", "content": "Hello"},
    "prompt_cache_options": {"mode": "explicit"},
    "store": True,
    "stream_options": {"include_obfuscation": True},
    "verbosity": "low",
}


def rows(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def documented(api, *statuses):
    chosen = [row for row in rows("Fields") if row[APIS[api][0]] in statuses]
    return {name for row in chosen for name in re.findall(r"`(\w+)`", row[0])}


@pytest.mark.parametrize("api", APIS)
def test_the_table_is_the_schemas_and_covers_the_sdk(api):
    _, body, sdk = APIS[api]
    assert documented(api, "yes", "no effect") == set(body.__struct_fields__)
    assert documented(api, "refused") == set(body.refused)
    assert set(sdk.__annotations__) <= documented(api, "yes", "no effect", "refused")


@pytest.mark.parametrize("api", APIS)
def test_fields_do_what_the_table_says(api):
    served = Api()
    send = getattr(served, api)
    send(seed=1)
    plain = served.request
    hints = {name: HINTS.get(name, "a hint") for name in documented(api, "no effect")}
    assert send(seed=1, **hints).status == 200
    assert served.request == plain
    for name in documented(api, "refused"):
        assert refusal(send(**{name: "anything"}))["param"] == name


def test_the_limits_on_images_are_the_codes():
    stated = re.findall(r"\| ([\d,]+) \|$", (DOCS / "images.md").read_text(), re.MULTILINE)
    assert [int(number.replace(",", "")) for number in stated] == [
        *(limits.MAX_IMAGES, limits.MAX_IMAGE_SIDE, limits.MAX_IMAGE_PIXELS),
        *(limits.MAX_JPEG_PIXELS, limits.MAX_REQUEST_PIXELS),
        limits.MAX_REFERENCED_BYTES_WITH_IMAGES,
    ]


def test_the_limits_are_the_codes():
    assert [int(row[1].replace(",", "")) for row in rows("Limits")[1:]] == [
        *(limits.MAX_DEPTH, limits.MAX_CONTAINERS, limits.MAX_KEYS, limits.MAX_VALUES),
        *(limits.MAX_MESSAGES, limits.MAX_REFERENCED_BYTES, limits.MAX_PARTS, limits.MAX_TOOLS),
        *(limits.MAX_TOOL_NAME_CHARACTERS, limits.MAX_LABEL_CHARACTERS, limits.MAX_SCHEMA_BYTES),
        schema.MAX_SUBSCHEMAS,
        *(schema.MAX_MEMBERS["properties"], schema.MAX_MEMBERS["patternProperties"]),
        *(limits.MAX_REGEX_CHARACTERS, limits.MAX_OUTPUT_CHOICES, lark.MAX_CHARACTERS),
        *(limits.MAX_STOPS, limits.MAX_STOP_CHARACTERS, limits.MAX_STOP_IDS),
        *(wire.MAX_LOGIT_BIASES, wire.MAX_CHOICES, wire.MAX_TOP_LOGPROBS),
        *(limits.MAX_SEQUENCES, limits.MAX_TOKENS, limits.MAX_LOGPROBS),
    ]
