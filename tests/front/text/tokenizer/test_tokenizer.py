"""Compares encoding and decoding with the tokenizers library."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from appliance.engine.structured_output.compiler import GrammarCompiler
from appliance.front.text.errors import TooLongError
from appliance.front.text.tokenizer import tokenizer as tokenizer_module
from appliance.front.text.tokenizer.detokenizer import Detokenizer
from appliance.wire import Grammar
from tests.front.text.models import examples, sample, save

KINDS = ["bytes", "metaspace", "legacy"]


def pushed(tokenizer, tokens, *, starts_text=True):
    detokenizer = Detokenizer(tokenizer, (), starts_text=starts_text)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("kind", KINDS)
@examples(60)
@given(st.lists(st.text() | st.sampled_from([" ", "the", "<s>", "<think>", "🍣"])).map("".join))
def test_decoding_is_the_librarys(kind, text):
    model = sample(kind=kind)
    tokens = model.text.tokenizer.encode(text, 10_000)
    expected = model.reference.decode(tokens, skip_special_tokens=False)
    assert model.text.tokenizer.decode(tokens) == expected
    assert "".join(pushed(model.text.tokenizer, tokens)) == expected


@pytest.mark.parametrize("kind", KINDS)
@examples(60)
@given(st.data())
def test_any_tokens_stream_as_they_decode_whole(kind, data):
    tokenizer = sample(kind=kind).text.tokenizer
    tokens = data.draw(st.lists(st.integers(0, tokenizer.vocab_size - 1)))
    assert "".join(pushed(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_only_an_unfinished_character_is_held_back():
    model = sample()
    assert pushed(model.text.tokenizer, model.spell("a🍣é")[:-1]) == [
        *["a", "", "", "", "🍣", ""],
        "\ufffd",
    ]


def test_a_continuation_keeps_its_first_space():
    tokenizer = sample(kind="metaspace").text.tokenizer
    tokens = tokenizer.encode("the", 10)
    assert "".join(pushed(tokenizer, tokens, starts_text=False)) == " the"
    assert "".join(pushed(tokenizer, tokens, starts_text=True)) == "the"


@pytest.mark.parametrize("kind", KINDS)
def test_framing_is_the_post_processors(kind):
    model = sample(kind=kind)
    tokenizer = model.text.tokenizer
    assert tokenizer.frame(tokenizer.encode("Hello", 10)) == model.reference.encode("Hello").ids


def test_tokens_past_the_tokenizer_have_no_text():
    tokenizer = sample().text.tokenizer
    last = tokenizer.vocab_size - 1
    assert (tokenizer.decode([last]), tokenizer.name(last)) == ("", "")


def test_a_text_far_too_long_is_refused_after_one_slice(monkeypatch):
    encoded = []
    encode = tokenizer_module._encode
    monkeypatch.setattr(
        tokenizer_module, "_encode", lambda *given: encoded.append(given[1]) or encode(*given)
    )
    with pytest.raises(TooLongError) as refusal:
        sample().text.tokenizer.encode("x" * 3_000_000, 4096)
    assert sum(map(len, encoded)) == tokenizer_module.SLICE_CHARACTERS
    assert refusal.value.tokens == 3_000_000


def test_a_long_text_that_just_fits_is_encoded_as_a_whole():
    model = sample()
    text = "<|start_header_id|>" * 10_000
    assert model.text.tokenizer.encode(text, 10_000) == model.reference.encode(text).ids


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("older", [False, True])
def test_tokens_listed_beside_the_tokenizer_are_added_as_transformers_does(tmp_path, kind, older):
    known = save(tmp_path, None, kind)
    size = known.get_vocab_size()
    listed = {
        size + 5: {"content": "plainly"},  # The gap in the ids is closed.
        size: {"content": "<|new|>", "special": True, "rstrip": True},
        known.token_to_id("<think>"): {"content": "<think>", "special": True},
        known.token_to_id("e"): {"content": "e", "normalized": False},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed}
    if older:
        del settings["added_tokens_decoder"]
        (tmp_path / "added_tokens.json").write_text(json.dumps({"<|new|>": size}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = tokenizer_module.Tokenizer(tmp_path, size + 8)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = "the<|new|>  plainly<think>Hello there"
    assert ours.encode(text, 100) == theirs.encode(text, add_special_tokens=False)
    assert ours.special == {i for i, token in theirs.added_tokens_decoder.items() if token.special}
    assert ours.markers["<|new|>"] == size

    grammar = GrammarCompiler(tmp_path, size + 8).compile(Grammar("start: <|new|>")).result()
    assert int.from_bytes(grammar.mask().tobytes(), "little") == 1 << size
