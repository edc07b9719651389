"""Sends a server costly but valid requests on loopback: `python -m tests.fuzz.run`.

Each round builds one request near the limits, sends it alone, and then on many connections whose
replies nobody reads. The run fails if a process other than a helper ends, if all processes together
pass the cap on memory, if another key is not served, or if a bound on processor time is passed.
"""

import argparse
import contextlib
import http.client
import json
import re
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import psutil
from huggingface_hub import hf_hub_download

from tests.fuzz.cases import CONTEXT, KINDS, user
from tests.fuzz.image_cases import IMAGE_CONTEXT, IMAGE_KINDS
from tests.support.checkpoints import save_checkpoint
from tests.support.serving import NAME, OTHER_KEY, SMALL_MODEL, SMALL_REVISION, Server, eventually
from tests.support.vision import save_vision_checkpoint

ADMISSION_SECONDS = 5  # This limits processor time in the front, helpers and grammar compiler.
BLOCKING_SECONDS = 1  # This limits one callback of the event loop, and one step of the engine.
MEMORY_MIB = 3072  # All processes together may grow by this much.
REFUSALS = {"invalid_schema", "invalid_request", "invalid_image", "context_length_exceeded"}
TESTS = Path(__file__).parents[1]


@contextlib.contextmanager
def fuzzed_server():
    """Serves a tiny model with a real vocabulary, since the cost of masks depends on that."""
    with tempfile.TemporaryDirectory() as name:
        sizes = {"vocab_size": 49152, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
        folder = save_checkpoint(name, "llama", **sizes)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(SMALL_MODEL, file, revision=SMALL_REVISION), folder)
        model = {
            "chat_template": TESTS / "front/text/templates/qwen_xml.jinja",
            "sanity_check": False,
        }
        with Server(folder, model=model, cache={"device_mib": 64, "host_mib": 0}) as server:
            yield server.start(env={"PYTHONPATH": str(TESTS / "fuzz/probes")})


@contextlib.contextmanager
def fuzzed_vision_server():
    """Serves a tiny model that reads images."""
    with tempfile.TemporaryDirectory() as name:
        folder = save_vision_checkpoint(name, "qwen3_vl", max_position_embeddings=IMAGE_CONTEXT)
        with Server(folder, model={"images": True}, cache={"host_mib": 0}) as server:
            yield server.start(env={"PYTHONPATH": str(TESTS / "fuzz/probes")})


class Fuzzer:
    def __init__(self, server, most_connections, crowd_seconds):
        """A crowd has at most as many requests as can be admitted in `crowd_seconds`."""
        self.outcomes = Counter()
        self.worst = Counter()
        self._server = server
        self._most_connections = most_connections
        self._crowd_seconds = crowd_seconds
        self._front, self._engine = server.front(), server.engine()
        self._start_mib = self._resident_mib()

    def run(self, seed, kind):
        """Runs one round, which its seed and kind determine, and returns a line about it."""
        random = Random(f"{seed} {kind}")
        with self._memory_capped():
            case = (KINDS | IMAGE_KINDS)[kind](random, self._store)
            before = self._admission_clock()
            (alone,) = self._send(case, 1, stream=True)
            seconds = self._admission_clock() - before
            self.worst["admission"] = max(self.worst["admission"], seconds)
            self._wait_for_rest()
            # Each request has a salt of its own, so that no cache makes the crowd cheap.
            crowd = random.choice([2, 16, self._most_connections])
            crowd = min(crowd, int(self._crowd_seconds / max(seconds, 0.01)))
            outcomes = self._send(case, crowd, stream=random.random() < 0.5) if crowd else []
            self._wait_for_rest()
        assert self._server.process.poll() is None, "the front has ended"
        assert self._server.engine() == self._engine, "the engine has ended"
        assert not self._server.logged("helpers_restarted"), "the fork server has ended"
        assert seconds < ADMISSION_SECONDS + case.decoding_seconds, (
            f"its admission took {seconds:.1f} seconds"
        )
        for cost in self._server.logged("fuzz_cost"):
            self.worst[cost["place"]] = max(self.worst[cost["place"]], cost["seconds"])
            assert cost["seconds"] < BLOCKING_SECONDS, cost
        assert min(self.worst["loop"], self.worst["step"]) > 0, "a probe is not in place"
        self.outcomes.update([alone, *outcomes])
        return f"{alone} after {seconds:.2f} s; then {dict(Counter(outcomes))}"

    def _send(self, case, count, *, stream):
        """Waits for every status, and has another key served while the replies lie unread."""
        method = "GET" if case.body is None else "POST"
        fields = {"model": NAME, **(case.body or {})}
        generates = case.path.startswith("/v1/")
        if generates:
            fields |= {"stream": stream, "cache_salt": "SALT"}
            if not stream and fields.get("ignore_eos"):
                fields["max_output_tokens"] = 16  # The status is sent only after the last token.
        encoded = case.body and json.dumps(fields, ensure_ascii=False).encode()

        def ask(number):
            body = encoded and encoded.replace(b'"SALT"', b'"%d %d"' % (count, number))
            try:
                connection = self._server.send(method, case.path, body, timeout=600)
                stack.callback(connection.close)
                reply = stack.enter_context(connection.getresponse())
            except (ConnectionError, http.client.HTTPException):
                assert count > 1, "a request that was alone got no answer"
                return "429 during the upload"
            if reply.status == 200:
                return "200"
            error = json.loads(reply.read())["error"]
            is_busy = reply.status == 429 and count > 1
            is_wrong_answer = error["code"] == "schema_violation"
            assert is_busy or is_wrong_answer or error["code"] in REFUSALS, error
            return f"{reply.status} {error['code']}"

        with contextlib.ExitStack() as stack, ThreadPoolExecutor(count) as pool:
            outcomes = list(pool.map(ask, range(count)))
            if count > 1:
                self._serve_other_key()
        return outcomes

    def _serve_other_key(self):
        fields = {"messages": user("Hi"), "max_tokens": 2, "cache_salt": str(time.monotonic())}
        fields["structured_outputs"] = {"regex": "[a-z]+"}
        reply = self._server.post("/v1/chat/completions", key=OTHER_KEY, **fields)
        assert reply.status == 200, f"another key was not served: {reply.text}"

    def _store(self, body):
        reply = self._server.post("/v1/responses", **body)
        assert reply.status == 200, reply.text
        return reply.json["id"]

    def _admission_clock(self):
        """Returns the processor time of everything but the thread that runs the model."""
        (fork_server,) = (child for child in self._front.children() if child != self._engine)
        main = next(thread for thread in self._engine.threads() if thread.id == self._engine.pid)
        seconds = sum(self._front.cpu_times()[:2]) + sum(fork_server.cpu_times()[:4])
        return seconds + sum(self._engine.cpu_times()[:2]) - main.user_time - main.system_time

    def _wait_for_rest(self):
        """Waits until the server is idle, since an abandoned mask keeps running for a while."""

        def is_at_rest():
            before = sum(self._engine.cpu_times()[:2]) + self._admission_clock()
            time.sleep(0.1)
            return sum(self._engine.cpu_times()[:2]) + self._admission_clock() - before < 0.011

        assert eventually(is_at_rest, 600), "the server stays busy with no request"

    def _resident_mib(self):
        total = 0
        for process in (self._front, *self._front.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss >> 20
        return total

    @contextlib.contextmanager
    def _memory_capped(self):
        """Kills the server if it passes the cap, as a cgroup would."""
        done = threading.Event()

        def watch():
            with contextlib.suppress(psutil.NoSuchProcess):
                while not done.wait(0.1):
                    grown = self._resident_mib() - self._start_mib
                    self.worst["memory_mib"] = max(self.worst["memory_mib"], grown)
                    if grown > MEMORY_MIB:
                        self._server.process.kill()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            assert self.worst["memory_mib"] <= MEMORY_MIB, "the server passed its cap on memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=5, help="each is a round of every kind")
    parser.add_argument("--kind", default="", help="only the kinds whose names match this regex")
    parser.add_argument("--crowd-seconds", type=float, default=30, help="of processor time")
    options = parser.parse_args()
    # Bodies with images may be four times as large, so a quarter as many fill the same memory.
    servers = (fuzzed_server, KINDS, 128), (fuzzed_vision_server, IMAGE_KINDS, 32)
    for serve, every_kind, most_connections in servers:
        if not (kinds := list(filter(re.compile(options.kind).search, every_kind))):
            continue
        with serve() as server:
            fuzzer = Fuzzer(server, most_connections, options.crowd_seconds)
            for seed in range(options.seed, options.seed + options.seeds):
                for kind in kinds:
                    print(f"seed {seed}, {kind}: ", end="", flush=True)
                    print(fuzzer.run(seed, kind), flush=True)
        print("outcomes:", dict(fuzzer.outcomes))
        print("worst:", {name: round(value, 2) for name, value in fuzzer.worst.items()})


if __name__ == "__main__":
    main()
