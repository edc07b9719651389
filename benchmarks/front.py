"""Measures the tokens a second that the front streams on one core: `python -m benchmarks.front`.

The front is the real one. A fake engine gives every stream one token a step at a fixed pace, as
a GPU would. Each token is still an event of its own. A front that falls behind makes its rounds
longer, which is cheaper, so only a share of a core under 100% shows that it keeps up.
"""

import argparse
import contextlib
import json
import random
import selectors
import socket
import sys
import time
import types

from appliance.capacity.devices import CUDA
from appliance.wire import Abort, Output, Ready, Report, Start, Stats, StepStats
from benchmarks.server import KEY, NAME, SMALL_MODEL, Server

ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Go"}]},
    "/v1/completions": {"prompt": "Go"},
    "/v1/responses": {"input": "Go"},
}
CONTEXT = 8192


class PacedEngine:
    device = CUDA
    awaits_compiler = awaits_pixels = False

    def __init__(self, step_seconds):
        self._step_seconds = step_seconds
        self._next_step = 0.0
        self._starts = {}

    @property
    def busy(self):
        return bool(self._starts)

    def receive(self, message):
        if isinstance(message, Abort):
            for sequence in message.sequences:
                self._starts.pop(sequence, None)
        else:
            self._starts[message.id] = Start(0, 0.0)

    def step(self):
        time.sleep(max(0, self._next_step - time.monotonic()))
        self._next_step = max(self._next_step + self._step_seconds, time.monotonic())
        words = random.choices(range(1000, 30_000), k=len(self._starts))
        steps = zip(self._starts.items(), words, strict=True)
        outputs = [Output(sequence, [word], start=start) for (sequence, start), word in steps]
        self._starts = dict.fromkeys(self._starts)
        done = [StepStats(self._step_seconds, len(outputs), 0, len(outputs))]
        return Report(outputs, Stats(running=len(outputs)), steps=done)


def run_engine(step_seconds):
    def boot(*_):
        return PacedEngine(float(step_seconds)), Ready("paced", "reference", CONTEXT, CONTEXT, 0)

    sys.modules["appliance.worker.boot"] = types.SimpleNamespace(boot=boot)
    from appliance.worker.__main__ import main

    sys.exit(main())


def run_front(step_seconds, *command):
    from appliance import cli
    from appliance.front.ipc import launcher

    launcher._COMMAND = [sys.executable, "-m", "benchmarks.front", "as-engine", step_seconds]
    cli.main(command[command.index("start") :])


def measure(server, path, streams, seconds):
    """Returns the tokens streamed, the front's CPU seconds, and the seconds that passed."""
    body = json.dumps({"model": NAME, "stream": True, **ROUTES[path]})
    if path == "/v1/completions":
        body = body[:-1] + f', "max_tokens": {CONTEXT - 16}}}'
    request = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    request += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"

    def read_for(seconds):
        events, until = 0, time.monotonic() + seconds
        while time.monotonic() < until:
            for key, _ in selector.select(0.1):
                events += key.fileobj.recv(1 << 20).count(b"data: ")
            time.sleep(0.01)
        return events

    def counters():
        tokens = server.metric("appliance_inter_token_seconds_count")
        return tokens, sum(server.front().cpu_times()[:2]), time.monotonic()

    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for _ in range(streams):
            client = stack.enter_context(socket.create_connection((server.host, server.port)))
            client.sendall(request.encode())
            selector.register(client, selectors.EVENT_READ)
        for _ in range(100):
            read_for(0.3)
            if server.metric("appliance_requests_running") == streams:
                break
        else:
            failures = [line for line in server.log.splitlines() if "/metrics" not in line][-5:]
            sys.exit("the streams did not start:\n" + "\n".join(failures))
        before, events, after = counters(), read_for(seconds), counters()
    tokens, cpu_seconds, seconds = (last - first for first, last in zip(before, after, strict=True))
    if events < tokens * 0.8:
        print(f"only {events} events were read for {tokens:.0f} tokens: the machine is too busy")
    return tokens, cpu_seconds, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rate", type=int, default=60_000, help="tokens a second, offered")
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    step_seconds = str(options.streams / options.rate)
    engine = {"device": "cpu", "max_running": options.streams, "sandbox": False}
    with Server(SMALL_MODEL, engine=engine) as server:
        server.start(prefix=[sys.executable, "-m", "benchmarks.front", "as-front", step_seconds])
        for path in ROUTES:
            tokens, cpu_seconds, seconds = measure(server, path, options.streams, options.seconds)
            print(
                f"{path:22} {tokens / seconds:7,.0f} tokens/s took {cpu_seconds / seconds:4.0%} "
                f"of a core: {tokens / cpu_seconds:7,.0f} tokens a CPU second"
            )


if __name__ == "__main__":
    roles = {"as-engine": run_engine, "as-front": run_front}
    if sys.argv[1:] and sys.argv[1] in roles:
        roles[sys.argv[1]](*sys.argv[2:])
    else:
        main()
