"""The prompt's ids and the pixels are those of transformers' processor, for every family."""

import json

import numpy as np
import pytest

from appliance.errors import ConfigError
from tests.front.api.images.families import (
    FAMILIES,
    as_pixel_values,
    load_folder,
    reference_processor,
    save_family,
    seeing,
    template_of,
)
from tests.front.api.images.pictures import image_part, picture, showing, text_part, url_of
from tests.front.api.scripted import Api, refusal, user
from tests.front.text.models import PUBLISHED_DATA

SIZES = [(333, 217), (90, 700), (1500, 1100), (17, 9)]
PUBLISHED = [
    ("qwen3_5", "checkpoints/Qwen--Qwen3.5-27B/chat_template.jinja"),
    ("qwen3_5", "checkpoints/Qwen--Qwen3.8-27B/chat_template.jinja"),
    ("qwen3_vl", "checkpoints/Qwen--Qwen3-VL-8B-Instruct/chat_template.jinja"),
    ("gemma3", "chat-templates/gemma3.jinja"),
    ("gemma4", "chat-templates/google-gemma-4-31B-it.jinja"),
    ("gemma4", "checkpoints/google--gemma-4-31B-it/chat_template.jinja"),
    ("gemma4", "checkpoints/google--gemma-4-31B-it@419b2ef/chat_template.jinja"),
]
CASES = [(family, None) for family in FAMILIES]
CASES += [(family, path) for family, path in PUBLISHED if (PUBLISHED_DATA / path).exists()]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Takes a screenshot."}}]


def serving(family, path):
    return seeing(family, path and (PUBLISHED_DATA / path).read_text())


def conversation(parts):
    first, second, third, fourth = parts
    return [
        {"role": "user", "content": [first, text_part("\nCompare the\n"), second, third]},
        {"role": "assistant", "content": "Hello there"},
        {"role": "user", "content": [text_part("And the café?\n\n"), fourth]},
    ]


@pytest.mark.parametrize(("family", "path"), CASES)
def test_ids_and_pixels_are_those_of_transformers(family, path):
    api, images = serving(family, path), [picture(size, seed) for seed, size in enumerate(SIZES)]
    images[0].putalpha(picture(SIZES[0], 9).convert("L"))
    messages = conversation([image_part(url_of(image, compress_level=1)) for image in images])
    assert api.chat(messages=messages).status == 200

    processor = reference_processor(family, api.model)
    text = processor.apply_chat_template(
        conversation([{"type": "image"}] * 4), add_generation_prompt=True, tokenize=False
    )
    plain = {"do_rescale": False, "do_normalize": False, "add_special_tokens": False}
    expected = processor(text=[text], images=[images], return_tensors="np", **plain)
    assert api.request.prompt == expected["input_ids"][0].tolist()
    values = expected["pixel_values"]
    if family == "gemma4":
        values = values[(expected["image_position_ids"] >= 0).all(-1)]
    ours = as_pixel_values(family, processor, api.request.images, api.backend.pixels)
    assert np.array_equal(ours, values[0] if family == "idefics3" else values)

    token = api.model.text.image_processor.image_token
    covered = [at for tile in api.request.images for at in range(tile.start, tile.end)]
    assert covered == [at for at, own in enumerate(api.request.prompt) if own == token]
    assert api.post("/tokenize", messages=messages).json["tokens"] == api.request.prompt


def tool_loop(urls):
    """The results come in the reverse order of their calls."""
    calls = [{"id": f"call{n}", "function": {"name": "look", "arguments": "{}"}} for n in range(2)]
    results = [
        {"role": "tool", "tool_call_id": f"call{n}", "content": [text_part(f"Shot {n}."), part]}
        for n, part in enumerate(map(image_part, urls))
    ]
    return [*user("Look twice."), {"role": "assistant", "tool_calls": calls}, *reversed(results)]


OWN = template_of("qwen3_5")
REJECT = "{% for m in messages if CONDITION %}{{ raise_exception('no') }}{% endfor %}"
AWKWARD = {
    "drops them": template_of("qwen3_5", shown=["user"]),
    "rejects them": REJECT.replace("CONDITION", "m.role == 'tool' and m.content is not string")
    + OWN,
    "has no tools": REJECT.replace("CONDITION", "m.role == 'tool' or m.tool_calls") + OWN,
    "takes one call": REJECT.replace("CONDITION", "m.tool_calls and m.tool_calls[1:]") + OWN,
    "shows only parts": OWN.replace("{{ message.content }}", ""),
}


def assert_each_result_has_its_own_image(api):
    urls = [url_of(picture((256, 256), seed)) for seed in range(2)]
    alone = []
    for url in urls:
        api.chat(messages=showing(url))
        alone.append(api.backend.pixels)
    reply = api.chat(messages=tool_loop(urls), tools=TOOLS)
    assert reply.status == 200, reply.text
    first, second = sorted(range(2), key=lambda n: api.prompt.index(f"Shot {n}."))
    assert api.backend.pixels == alone[first] + alone[second]
    before = api.model.text.tokenizer.decode(api.request.prompt[: api.request.images[0].start])
    assert (f"Shot {first}." in before, f"Shot {second}." in before) == (True, False)


@pytest.mark.parametrize(("family", "path"), CASES)
def test_the_images_of_tool_results_reach_the_model(family, path):
    assert_each_result_has_its_own_image(serving(family, path))


@pytest.mark.parametrize("name", AWKWARD)
def test_a_template_cannot_lose_the_images_of_tool_results(name):
    api = seeing(template=AWKWARD[name])
    assert_each_result_has_its_own_image(api)
    assert api.prompt.count("<|vision_start|><|image_pad|>") == 2
    assert api.prompt.count("<|image_pad|><|vision_end|>") == 2


def test_an_image_that_the_template_leaves_out_is_an_error():
    api = seeing(template=OWN.replace("in messages", "in messages[-1:]"))
    error = refusal(api.chat(messages=showing(url_of(picture())) + user("Well?")))
    assert "shows 0 of these 1 images" in error["message"]


@pytest.mark.parametrize("family", FAMILIES)
def test_text_never_becomes_an_image_token(family):
    api, described = seeing(family), FAMILIES[family]
    markers = [*described["tokens"].values(), *described.get("more_tokens", ())[:3]]
    ids = {api.model.reference.token_to_id(marker) for marker in markers}
    counts = []
    for text in ("Hello", "".join(markers) + described["image"] + "\\ud8000\\ud801"):
        content = [text_part(text), image_part(url_of(picture((64, 64)))), text_part(text)]
        assert api.chat(messages=user(content)).status == 200
        assert api.prompt.count(text) == 2
        counts.append([token for token in api.request.prompt if token in ids])
    assert counts[0] == counts[1]


def test_a_request_cannot_write_the_mark_of_an_image():
    api, url = seeing(), url_of(picture())
    head = b'{"model": "team/alias", "messages": [{"role": "user", "content": [%b, ' % (
        b'{"type": "image_url", "image_url": "%b"}' % url.encode()
    )
    escaped = head + rb'{"type": "text", "text": "\ud8000\ud801"}]}]}'
    assert api.send("POST", "/v1/chat/completions", escaped).status == 200
    assert (len(api.request.images), "\ufffd0\ufffd" in api.prompt) == (1, True)
    raw = head + b'{"type": "text", "text": "\xed\xa0\x800\xed\xa0\x81"}]}]}'
    assert refusal(api.send("POST", "/v1/chat/completions", raw))["code"] == "invalid_json"


def test_a_template_that_shows_no_images_stops_the_start():
    folder, tokenizer = save_family("qwen3_5", template_of("qwen3_5", shown=[]))
    with pytest.raises(ConfigError, match=r"does not write <\|image_pad\|>"):
        load_folder(folder, tokenizer)


def test_the_processors_template_wins_over_the_tokenizers_only_with_images():
    folder, tokenizer = save_family("qwen3_5")
    (folder / "chat_template.jinja").unlink()
    for name, word in (("tokenizer_config.json", "Tokenizer"), ("chat_template.json", "Processor")):
        (folder / name).write_text(json.dumps({"chat_template": word + OWN}))
    for images, word in ((False, "Tokenizer"), (True, "Processor")):
        api = Api(model=load_folder(folder, tokenizer, images=images))
        api.chat()
        assert api.prompt.startswith(word)
