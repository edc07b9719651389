"""A trained vision model reads words through the OpenAI SDK and from an agent's screenshot."""

import asyncio

import agents
import openai
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.front.api.images.pictures import image_part, input_image, text_part, url_of
from tests.support.serving import KEY, NAME, Server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
QUESTION = "What word is written in the image?"


@pytest.fixture(scope="module")
def address():
    model = {"revision": REVISION, "images": True, "sanity_check": True}
    model["max_image_tokens"] = 64  # One tile is enough for a word, and it is quick on a CPU.
    with Server(MODEL, model=model) as server:
        yield {"base_url": f"{server.start().url}/v1", "api_key": KEY}


def sign(word):
    image = Image.new("RGB", (448, 224), "white")
    ImageDraw.Draw(image).text((30, 60), word, fill="black", font=ImageFont.load_default(80))
    return image


def test_a_streamed_chat_reads_a_photo_that_was_taken_sideways(address):
    turned = Image.Exif()
    turned[0x0112] = 6
    url = url_of(sign("WINTER").rotate(90, expand=True), "JPEG", exif=turned)
    messages = [{"role": "user", "content": [image_part(url), text_part(QUESTION)]}]
    with openai.OpenAI(**address) as client:
        chunks = client.chat.completions.create(
            model=NAME, messages=messages, temperature=0, max_tokens=16, stream=True
        )
        assert "winter" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks).lower()


def test_a_follow_up_sees_the_image_of_a_stored_response(address):
    content = [input_image(url_of(sign("BRIDGE"))), text_part("Is there text?", "input_text")]
    only_yes = {"structured_outputs": {"choice": ["Yes."]}}
    with openai.OpenAI(**address) as client:
        first = client.responses.create(
            model=NAME, input=[{"role": "user", "content": content}], extra_body=only_yes
        )
        second = client.responses.create(
            model=NAME,
            input=QUESTION,
            previous_response_id=first.id,
            temperature=0,
            max_output_tokens=16,
        )
    assert (first.output_text, "bridge" in second.output_text.lower()) == ("Yes.", True)
    assert second.usage.input_tokens_details.cached_tokens >= 64


def test_an_agent_reads_the_screenshot_that_its_tool_returns(address):
    @agents.function_tool
    def screenshot() -> agents.ToolOutputImage:
        """Takes a screenshot."""
        return agents.ToolOutputImage(image_url=url_of(sign("GARDEN")))

    async def converse():
        settings = agents.ModelSettings(
            temperature=0, max_tokens=48, tool_choice="required", parallel_tool_calls=False
        )
        async with openai.AsyncOpenAI(**address) as client:
            model = agents.OpenAIResponsesModel(NAME, client)
            agent = agents.Agent("reader", model=model, model_settings=settings, tools=[screenshot])
            return await agents.Runner.run(agent, QUESTION)

    result = asyncio.run(converse())
    assert [item.type for item in result.new_items][:2] == [
        "tool_call_item",
        "tool_call_output_item",
    ]
    assert "garden" in result.final_output.lower()
