"""Tests a checkpoint's `suppress_tokens` and `begin_suppress_tokens` through a whole server."""

import json
import shutil

import pytest
import torch
import transformers

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.serving import Server

PROMPT = list(b"Once upon a time")
SUPPRESSED = list(range(1, 256, 2))  # "a" is 97
NOT_FIRST = list(range(0, 200, 2))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("suppressing") / "model")
    stated = {"suppress_tokens": [*SUPPRESSED, VOCAB_SIZE], "begin_suppress_tokens": NOT_FIRST}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, engine={"speculation": "ngram"}) as server:
        yield server.start()


def written(server, prompt=PROMPT, **fields):
    fields = {"max_tokens": 12, "return_token_ids": True, "ignore_eos": True, **fields}
    return server.complete(prompt, **fields).json["choices"][0]["token_ids"]


def test_greedy_tokens_are_those_of_transformers(server, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=12)[0, len(PROMPT) :]
    assert written(server) == expected.tolist()


def test_no_bias_or_draft_brings_one_back(server):
    tokens = written(server, [98, 97] * 8, logit_bias={"97": 100, "98": 50}, temperature=1)
    assert tokens[0] not in SUPPRESSED + NOT_FIRST
    assert tokens[1:] == [98] * 11


def test_a_grammar_wins_only_over_those_of_the_first_token(server):
    shape = {"regex": "[ab]{4}"}
    assert written(server, structured_outputs=shape, logit_bias={"97": 100}) == [98] * 4
