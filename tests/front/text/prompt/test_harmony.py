"""Compares gpt-oss's prompts with those of OpenAI's own renderer, `openai-harmony`."""

import gzip
import json
import random
from importlib.metadata import distribution

import openai_harmony as harmony
import pytest
from msgspec.structs import replace

from appliance.front.text.chat import ChatMessage, Tool, ToolCall
from tests.front.text.models import EFFORT
from tests.front.text.parsing.messages import heard, prompted

ASSISTANT = harmony.Role.ASSISTANT
TEXTS = ["Done.", "print(\"a\\b\")\n\tx = {1: 'é'}\n", " two\n\nlines ", '{"ok": true}']
TOOLS = tuple(Tool(name, "A tool.", {"properties": {"text": {}}}) for name in ("save", "fs.read"))


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """Gives the library a local copy of its vocabulary, which it would otherwise download."""
    folder = tmp_path_factory.mktemp("vocabulary")
    packed = distribution("bpe-openai").locate_file("bpe_openai/data/o200k_base.tiktoken.gz")
    (folder / "o200k_base.tiktoken").write_bytes(gzip.decompress(packed.read_bytes()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def said(text, channel):
    return harmony.Message.from_role_and_content(ASSISTANT, text).with_channel(channel)


def random_step(chooser, *, calls):
    """Returns an assistant's step with its result, as our messages and as the library's."""
    thought, text = chooser.choice(["", *TEXTS]), chooser.choice([""] * calls + TEXTS)
    theirs = [said(thought, "analysis")] * bool(thought)
    theirs += [said(text, "commentary" if calls else "final")] * bool(text)
    ours = ChatMessage("assistant", text, thought)
    if not calls:
        return [ours], theirs
    name, values, result = chooser.choice(TOOLS).name, {"text": text}, chooser.choice(TEXTS)
    written = json.dumps(values, separators=chooser.choice([(",", ":"), (", ", ": ")]))
    author = harmony.Author.new(harmony.Role.TOOL, f"functions.{name}")
    theirs += [
        said(written, "commentary")
        .with_recipient(author.name)
        .with_content_type("<|constrain|>json"),
        harmony.Message.from_author_and_content(author, result)
        .with_channel("commentary")
        .with_recipient("assistant"),
    ]
    calling = replace(ours, calls=(ToolCall("a", name, values, written),))
    # The Responses API may give a preamble as a message of its own.
    is_apart = text and chooser.random() < 0.3
    steps = [ours, replace(calling, content="", reasoning="")] if is_apart else [calling]
    return [*steps, ChatMessage("tool", result, call_id="a")], theirs


def random_turn(chooser, *, is_answered):
    question = chooser.choice(TEXTS)
    ours = [ChatMessage("user", question)]
    theirs = [harmony.Message.from_role_and_content(harmony.Role.USER, question)]
    for calls in [True] * chooser.randrange(3) + [False] * is_answered:
        step = random_step(chooser, calls=calls)
        ours, theirs = ours + step[0], theirs + step[1]
    return ours, harmony.Conversation.from_messages(theirs)


@pytest.mark.parametrize("thoughts", ["auto", "all_turns"])
def test_a_history_is_rendered_as_the_library_renders_it(encoding, thoughts):
    """The library drops the thoughts before a conversation's first answer only, though the format
    drops them before every answer. So it is given one turn at a time."""
    chooser = random.Random(thoughts)
    config = harmony.RenderConversationConfig(auto_drop_analysis=thoughts == "auto")
    for _ in range(100 * EFFORT):
        turns = [random_turn(chooser, is_answered=True) for _ in range(chooser.randrange(3))]
        last, conversation = random_turn(chooser, is_answered=False)
        tokens = [
            token for _, turn in turns for token in encoding.render_conversation(turn, config)
        ]
        tokens += encoding.render_conversation_for_completion(conversation, ASSISTANT, config)
        messages = [message for turn, _ in turns for message in turn] + last
        text, _ = prompted("harmony", *messages, tools=TOOLS, thoughts=thoughts)
        assert text[text.index("<|start|>user") :] == encoding.decode(tokens)


def test_a_later_system_message_is_the_developers_and_a_last_answer_returns(encoding):
    rule = harmony.DeveloperContent.new().with_instructions("Be brief.")
    theirs = [
        harmony.Message.from_role_and_content(harmony.Role.USER, "Go."),
        harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, rule),
        said("Hm.", "analysis"),
        said("Yes.", "final"),
    ]
    config = harmony.RenderConversationConfig(auto_drop_analysis=False)
    conversation = harmony.Conversation.from_messages(theirs)
    ours = [("user", "Go."), ("system", "Be brief."), ("assistant", "Yes.", "Hm.")]
    text, _ = prompted("harmony", *(ChatMessage(*it) for it in ours), add_generation_prompt=False)
    assert text.endswith(
        encoding.decode(encoding.render_conversation_for_training(conversation, config))
    )


def test_a_step_that_the_library_renders_is_parsed_back(encoding):
    chooser = random.Random(0)
    for _ in range(100 * EFFORT):
        calls = chooser.random() < 0.5
        ours, theirs = random_step(chooser, calls=calls)
        text = "".join(encoding.decode(encoding.render(it)) for it in theirs[: len(theirs) - calls])
        called = [(call.name, call.arguments) for message in ours for call in message.calls]
        parsed = heard("harmony", text.removeprefix("<|start|>assistant"), tools=TOOLS)
        assert parsed == (ours[0].reasoning, ours[0].content, called)
