"""Runs the workloads of `appliance.bench` on any OpenAI-compatible server, over HTTP."""

import contextlib
import functools
import http.client
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

from tokenizers import Tokenizer

from appliance.bench.workloads import StreamTiming


@dataclass(frozen=True)
class Endpoint:
    url: str  # up to /v1
    model: str
    key: str = ""


class HttpTarget:
    """Sends greedy, streamed completions, whose prompts are words of one token each."""

    def __init__(self, endpoint, folder):
        self._endpoint, self._words = endpoint, _one_token_words(f"{folder}/tokenizer.json")

    def generate(self, prompts, new_tokens):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(self._complete, prompts, [new_tokens] * len(prompts)))

    def _complete(self, prompt, new_tokens):
        """Fails unless the server counts exactly the intended tokens in and out."""
        text = "".join(self._words[token % len(self._words)] for token in prompt)
        body = {"prompt": text, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        sent, events = post_streamed(self._endpoint, "completions", body)
        usage = events[-1][1].get("usage") or {}
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if counts != (len(prompt), new_tokens):
            raise SystemExit(
                f"{self._endpoint.url} counted {counts}, not {len(prompt), new_tokens}"
            )
        return StreamTiming(sent, [arrival for arrival, event in events if event["choices"]])


def post_streamed(endpoint, route, body):
    """Returns when the request was sent, and each event with the time of its arrival."""
    body = body | {
        "model": endpoint.model,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    url = urlsplit(endpoint.url)
    connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {endpoint.key}"}
    with contextlib.closing(connect(url.netloc, timeout=600)) as connection:
        sent = time.perf_counter()
        connection.request("POST", f"{url.path}/{route}", json.dumps(body), headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise SystemExit(f"{endpoint.url}: {reply.status} {reply.read().decode()}")
        # The events are parsed afterwards, because the client shares its cores with the server.
        lines = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    return sent, [(arrival, json.loads(line[5:])) for arrival, line in lines]


@functools.cache
def _one_token_words(tokenizer_file):
    tokenizer = Tokenizer.from_file(tokenizer_file)
    decoded = (tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size()))
    words = [word for word in decoded if re.fullmatch(" [a-z]{3,8}", word)]
    encoded = tokenizer.encode_batch(words, add_special_tokens=False)
    return [word for word, ids in zip(words, encoded, strict=True) if len(ids) == 1]
