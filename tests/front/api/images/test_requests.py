"""Images on each route: what is decoded when, who pays, and what a lenient key gets."""

import base64

import pytest
from PIL import Image

from appliance.config import Policy, ResponsesConfig
from appliance.front import limits
from appliance.front.api.decoding.json_size import text_bytes
from appliance.front.api.jobs import executors
from appliance.front.api.store.response_store import ResponseStore
from appliance.front.helpers.pool import HelperError
from appliance.front.tenancy import ratelimit
from tests.front.api.images.families import seeing
from tests.front.api.images.pictures import (
    data_url,
    file_of,
    image_part,
    input_image,
    picture,
    showing,
    text_part,
    url_of,
)
from tests.front.api.scripted import HELPERS, Api, refusal, user

FIRST, SECOND, THIRD = (url_of(picture(seed=seed)) for seed in range(3))
TOKENS = 64  # Each of those has this many.
CUT = data_url(file_of(picture())[:2000])
LINK = "https://example.invalid/cat.png"
CALL = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
LENIENT = Policy(lenient=True)


@pytest.fixture
def tasks(monkeypatch):
    """Has the name of each task that a helper was given."""
    names, run = [], HELPERS.run

    def recording(task, *rest):
        names.append(type(task).__name__)
        return run(task, *rest)

    monkeypatch.setattr(HELPERS, "run", recording)
    return names


def digests(api):
    return [tile.digest for tile in api.request.images]


def test_a_next_turn_decodes_only_its_new_image(tasks):
    api = seeing()
    api.chat(messages=showing(FIRST, SECOND, FIRST))
    assert tasks[:3] == ["MeasureImages", "DecodeImage", "DecodeImage"]
    earlier = api.request
    tasks.clear()
    api.backend.wants_pixels = False
    history = [*showing(FIRST, SECOND, FIRST), {"role": "assistant", "content": "Hello"}]
    assert api.chat(messages=history + user("And?")).status == 200
    assert (tasks, api.request.images) == ([], earlier.images)
    assert api.chat(messages=history + showing(THIRD)).status == 200
    assert (tasks, api.call.reply.images) == (["MeasureImages", "DecodeImage"], 4)


@pytest.mark.parametrize("other", [{"key": "second"}, {"cache_salt": "pepper"}])
def test_another_key_or_salt_learns_nothing_from_the_cache(tasks, other):
    api = seeing()
    for fields in ({}, other):
        api.chat(messages=showing(FIRST), **fields)
    assert tasks == ["MeasureImages", "DecodeImage"] * 2


def test_an_old_image_is_decoded_once_if_the_engine_asks_for_its_tiles_again(tasks):
    api = seeing("idefics3")
    api.chat(messages=showing(FIRST))
    pixels = api.backend.pixels
    api.chat(messages=showing(FIRST))
    assert (len(pixels), api.backend.pixels) == (5, pixels)
    assert tasks == ["MeasureImages", "DecodeImage", "DecodeImage"]


def test_pixels_that_find_no_room_are_decoded_again_and_the_room_is_given_back(tasks, monkeypatch):
    monkeypatch.setattr(executors, "KEPT_PIXELS_BYTES", 2 * 256 * 256 * 3)
    api = seeing()
    api.backend.wants_pixels = False
    api.chat(messages=showing(FIRST, SECOND), cache_salt="never asked for")
    api.backend.wants_pixels = True
    tasks.clear()
    api.chat(messages=showing(FIRST, SECOND, THIRD))
    assert api.backend.pixels == [picture(seed=seed).tobytes() for seed in range(3)]
    assert tasks.count("DecodeImage") == 4


def test_different_pixels_never_share_a_digest():
    api, large = seeing("idefics3"), picture((600, 600))
    changed = large.copy()
    changed.putpixel((599, 599), (1, 2, 3))
    parts = [image_part(url_of(large)), image_part(url_of(changed))]
    api.chat(messages=user([*parts, image_part(url_of(large), detail="low"), parts[0]]))
    assert (len(digests(api)), len(set(digests(api)))) == (5 + 5 + 1 + 5, 5 + 5 + 1)
    assert digests(api)[:5] == digests(api)[-5:]


@pytest.mark.parametrize(
    ("detail", "tokens"),
    [(None, 576), ("auto", 576), ("high", 576), ("original", 576), ("low", 256)],
)
def test_detail_sets_the_tokens_that_usage_and_tokenize_count(tasks, detail, tokens):
    api, url = seeing(), url_of(Image.new("RGB", (768, 768)))
    messages = user([image_part(url, detail=detail)])
    counted = api.post("/tokenize", messages=messages).json["count"]
    assert tasks == ["MeasureImages"]
    assert api.chat(messages=messages).json["usage"]["prompt_tokens"] == counted
    assert [tile.tokens for tile in api.request.images] == [tokens]
    chat_request = api.request
    api.respond(input=user([input_image(url, detail=detail)]))
    assert (api.request.prompt, api.request.images) == (chat_request.prompt, chat_request.images)


def test_a_stream_with_a_schema_and_special_tokens_has_its_images_in_place():
    api = seeing()
    api.model.text.tokenizer.opening.append(1)
    try:
        fields = {"stream": True, "add_special_tokens": True, "structured_outputs": {"regex": ".*"}}
        assert api.chat(messages=showing(FIRST), **fields).events[-1]["choices"][0]["finish_reason"]
    finally:
        api.model.text.tokenizer.opening.pop()
    request, token = api.request, api.model.text.image_processor.image_token
    assert (request.prompt[0], request.prompt.index(token)) == (1, request.images[0].start)
    assert api.model.text.tokenizer.decode(request.prompt[request.stable_length :]).startswith(
        "<|im_start|>assistant"
    )
    assert (bool(request.grammar.source), api.backend.pixels) == (True, [picture().tobytes()])


def test_a_stored_conversation_keeps_its_images_and_their_detail():
    api, large = seeing(), url_of(Image.new("RGB", (768, 768)))
    result = [text_part("Here.", "input_text"), input_image(large, detail="low")]
    output = {"type": "function_call_output", "call_id": "c1", "output": result}
    first = api.respond(input=[*user([input_image(FIRST)]), CALL, output]).json
    earlier, pixels = api.request, api.backend.pixels
    assert [tile.tokens for tile in earlier.images] == [TOKENS, 256]
    assert api.respond(input="And?", previous_response_id=first["id"]).status == 200
    assert (api.request.images, api.backend.pixels) == (earlier.images, pixels)
    assert api.request.prompt[: earlier.stable_length] == earlier.prompt[: earlier.stable_length]
    error = refusal(api.respond(input=user([input_image(CUT)]), previous_response_id=first["id"]))
    assert error["param"] == "input[0].content[0].image_url"


def test_a_stored_image_is_named_once_images_are_off(tmp_path):
    config = ResponsesConfig(store_path=str(tmp_path / "store.db"))
    with ResponseStore(config) as store:
        first = seeing(store=store).respond(input=user([input_image(FIRST)])).json
    with ResponseStore(config) as store:
        error = refusal(Api(store=store).respond(previous_response_id=first["id"]))
        assert (error["param"], "model.images" in error["message"]) == (
            "previous_response_id",
            True,
        )
        api = Api(store=store, policy=LENIENT)
        assert api.respond(previous_response_id=first["id"]).status == 200
        assert "[An image was left out here" in api.prompt


def test_images_are_off_by_default_and_the_error_says_how_to_switch_them_on(tasks):
    api = Api()
    replies = [
        api.chat(messages=showing(FIRST)),
        api.post("/tokenize", messages=showing(FIRST)),
        api.respond(input=user([input_image(FIRST)])),
    ]
    for error in map(refusal, replies):
        assert (error["code"], "model.images = true" in error["message"]) == (
            "unsupported_value",
            True,
        )
        assert error["param"].endswith("[0].content[0].type")
    assert tasks == []


@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
def test_only_users_and_tools_show_images(role):
    api = seeing()
    replies = [
        api.chat(messages=[{"role": role, "content": [image_part(FIRST)]}, *user("Hi")]),
        api.respond(input=[{"role": role, "content": [input_image(FIRST)]}, *user("Hi")]),
    ]
    assert all("only a user's message or a tool's" in refusal(it)["message"] for it in replies)


def test_a_file_id_is_refused_with_what_to_send():
    error = refusal(seeing().respond(input=user([{"type": "input_image", "file_id": "file-1"}])))
    assert (error["code"], "send it as data:" in error["message"]) == ("invalid_image", True)


def test_too_many_images_or_tokens_are_refused_before_any_decoding(tasks):
    api, half = seeing(), [image_part("data:,")] * (limits.MAX_IMAGES // 2)
    error = refusal(api.chat(messages=user(half) + user(half) + showing(FIRST)))
    assert (error["param"], tasks) == ("messages[2].content[0].image_url", [])
    for context in (2 * TOKENS - 1, 2 * TOKENS + 1):
        api.backend.context = context
        assert (
            refusal(api.chat(messages=showing(FIRST, SECOND)))["code"] == "context_length_exceeded"
        )
    assert tasks == ["MeasureImages"] * 2


def test_the_pixels_of_all_images_are_limited_whether_they_are_new_or_not(tasks, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_PIXELS", 2 * 256 * 256)
    api = seeing()
    assert api.chat(messages=showing(FIRST, SECOND)).status == 200
    tasks.clear()
    for last in (THIRD, FIRST):
        error = refusal(api.chat(messages=showing(FIRST, SECOND, last)))
        assert error["param"] == "messages[0].content[2].image_url"
    assert tasks == ["MeasureImages"]


def test_decoding_is_charged_to_the_rate_if_the_request_never_reaches_the_engine(monkeypatch):
    monkeypatch.setattr(ratelimit, "monotonic", lambda: 0)
    api = seeing(policy=Policy(tokens_per_minute=1000))

    def remaining():
        return int(api.rate_limiter.tokens.headers()["x-ratelimit-remaining-tokens"])

    assert api.chat(messages=showing(FIRST)).status == 200
    assert remaining() == 1000  # The real backend charges for the whole prompt.
    refusal(api.chat(messages=showing(CUT)))
    assert remaining() == 1000 - TOKENS


@pytest.mark.parametrize(
    ("url", "cause"), [(LINK, "not a data: URL"), ("data:,Hi", "not a PNG"), (CUT, "cut short")]
)
def test_a_bad_image_does_not_end_a_lenient_conversation(tasks, url, cause):
    api = seeing(policy=LENIENT)
    for _ in range(2):
        assert api.chat(messages=showing(FIRST, url, SECOND, url)).status == 200
        assert api.backend.pixels == [picture(seed=seed).tobytes() for seed in range(2)]
        assert (api.prompt.count("[An image was left out here"), cause in api.prompt) == (2, True)
        assert set(api.call.planning.ignored) == {"messages[].content[].image_url"}
    assert tasks.count("DecodeImage") == 4 + (url == CUT)


ENCODED = base64.b64encode(file_of(picture())).decode()
FOREIGN = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
    {"type": "image", "mimeType": "image/png", "data": ENCODED},
    {"type": "input_image", "image_url": {"url": FIRST}},
    image_part(FIRST, mood="sunny"),
    input_image(FIRST),
]


@pytest.mark.parametrize("part", FOREIGN)
def test_a_lenient_key_may_send_an_image_in_another_form(part):
    api, content = seeing(policy=LENIENT), [part, {"type": "input_audio", "input_audio": {}}]
    for reply in (
        lambda: api.chat(messages=user(content)),
        lambda: api.respond(input=user(content)),
    ):
        assert reply().status == 200
        assert api.backend.pixels == [picture().tobytes()]
        assert "only text" not in api.prompt


@pytest.mark.parametrize(("cause", "tries"), [("crash", 2), ("memory", 1), ("time", 1)])
def test_a_helpers_failure_names_the_image_and_is_remembered_if_it_would_recur(
    monkeypatch, cause, tries
):
    api, run, failed = seeing(), HELPERS.run, []

    def failing(task, *rest):
        if type(task).__name__ == "MeasureImages":
            return run(task, *rest)
        failed.append(task)
        raise HelperError(cause)

    monkeypatch.setattr(HELPERS, "run", failing)
    params = [refusal(api.chat(messages=showing(FIRST)))["param"] for _ in range(2)]
    assert (params, len(failed)) == (["messages[0].content[0].image_url"] * 2, tries)


def test_the_front_never_opens_an_image(monkeypatch):
    api = seeing()
    monkeypatch.setattr(Image, "open", None)
    assert api.chat(messages=showing(FIRST)).status == 200
    assert len(api.backend.pixels) == 1


def test_an_emoji_does_not_multiply_the_memory_that_is_counted_for_images():
    image, emoji = b'"data:image/png;base64,%b"' % (b"A" * 10_000), "🍣".encode()
    assert text_bytes(b'[%b, %b, "%b"]' % (image, image, emoji)) < 21_000
    # The same text inside a string with an emoji is four bytes a character.
    for text in (b'"%b\\%b"', b'"%b\\%b\\""'):
        assert text_bytes(text % (emoji, image[:-1])) > 40_000
    assert text_bytes(b'%b\\"%b"' % (image[:-1], emoji)) > 40_000
    assert text_bytes(image[:-1] + b'\\ud83c\\udf63"') > 40_000
