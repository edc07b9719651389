"""Lists the formats that a chat template may turn out to have."""

from appliance.front.text.formats.base import ReasoningFormat
from appliance.front.text.formats.gemma4 import Gemma4
from appliance.front.text.formats.json_calls import (
    DeepSeek,
    Granite,
    Hermes,
    Llama3,
    Mistral,
    MistralArgs,
    Nemotron,
    Phi4,
)
from appliance.front.text.formats.messages import Harmony, Muse
from appliance.front.text.formats.tagged import Glm, QwenXml

HERMES = Hermes()  # The built-in tool prompt uses this format too.
TOOL_FORMATS = (
    *(QwenXml(), Glm("\n"), Glm(""), HERMES, Gemma4()),
    *(MistralArgs(), Mistral(), Phi4(), Granite(), Nemotron(), DeepSeek(), Llama3()),
)
MESSAGE_FORMATS = (Harmony(), Muse())
THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>", answer_tags=("<response>", "</response>")),
    THINK,
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]", in_content=True),
    ReasoningFormat("Here is my thought process:", "Here is my response:"),
)
