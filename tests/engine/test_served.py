"""The cache and speculation as a client sees them, through the whole server."""

import pytest

from tests.support.checkpoints import random_tokens, save_checkpoint
from tests.support.serving import Server

pytestmark = pytest.mark.slow


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("family", "device_mib"), [("gemma3", 5), ("qwen3_5", 6)])
def test_the_second_turn_of_a_hybrid_comes_from_the_host(tmp_path, family, device_mib):
    tables = {
        "model": {"max_context": 2304},
        "engine": {"threads": 1, "max_batch_tokens": 256},
        "cache": {"device_mib": device_mib, "host_mib": 128},
    }
    with Server(save_checkpoint(tmp_path / "model", family), **tables) as server:
        server.start()

        def chat(*texts, **fields):
            roles = ("user", "assistant", "user")
            messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
            fields |= {"max_tokens": 8, "temperature": 0, "logprobs": True}
            return server.post("/v1/chat/completions", messages=messages, **fields).json

        texts = ["".join(chr(97 + t % 26) for t in random_tokens(1980, seed)) for seed in range(4)]
        for text in texts:
            assert cached_tokens(chat(text)) == 0
        turn = (texts[0], "Not what it said.", "And then?")
        warm, cold = chat(*turn), chat(*turn, cache_salt="cold")
        assert (cached_tokens(warm), cached_tokens(cold)) == (1984, 0)
        assert warm["choices"] == cold["choices"]
        assert server.metric("appliance_cached_tokens_total", tier="host") > 1000


def test_a_recurrent_model_computes_a_shared_system_prompt_once(tmp_path):
    system = "".join(chr(97 + token % 26) for token in random_tokens(600))
    with Server(save_checkpoint(tmp_path / "model", "qwen3_5"), engine={"threads": 1}) as server:
        server.start()

        def chat(text, **fields):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
            fields |= {"max_tokens": 4, "temperature": 0, "logprobs": True}
            return server.post("/v1/chat/completions", messages=messages, **fields).json

        assert cached_tokens(chat("One question. " * 30)) == 0
        warm, cold = chat("Another."), chat("Another.", cache_salt="cold")
        assert cached_tokens(warm) >= len(system) - 16
        assert warm["choices"] == cold["choices"]


def test_drafts_change_no_token_under_a_real_grammar(tiny_model, tiny_server):
    def ask(server, seed):
        reply = server.post(
            "/v1/completions",
            prompt="one, two, one, two, one, ",
            max_tokens=120,
            seed=seed,
            logprobs=2,
            n=2,
            structured_outputs={"regex": r"((one|two|three), ){20}end"},
        )
        return reply.json["choices"]

    with Server(tiny_model, engine={"threads": 1, "speculation": "ngram"}) as server:
        server.start()
        assert [ask(server, s) for s in range(3)] == [ask(tiny_server, s) for s in range(3)]
        assert server.metric("appliance_accepted_tokens_total") > 0
