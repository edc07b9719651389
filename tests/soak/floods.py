"""One key floods a server in one way after another, while a second sends short requests.

    python -m tests.soak.floods [--probes 200] [FLOOD ...]

It fails unless every short request is served and, at the 99th percentile, waits behind at most two
bodies in the front and four steps in the engine. It also fails if a flood never reaches its limit.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import h11

from tests.support.exchange import Exchange
from tests.support.serving import NAME, OTHER_KEY, Server, eventually

PROBES = 200
MOST_BODIES_AHEAD, MOST_STEPS = 2, 4
WAIT_SECONDS = 60  # this only ends a broken run
CONTEXT = 8192
CONNECTIONS = 200
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
# Like Gemma 4's template, this looks through all the messages for each one.
QUADRATIC = "{% for a in messages %}{% for b in messages if b.role == a %}{% endfor %}{% endfor %}"


def user(text):
    return [{"role": "user", "content": text}]


def turns(count):
    return [{"role": ("user", "assistant")[i % 2], "content": "a"} for i in range(count | 1)]


class Floods:
    """Each flood returns once it has reached its limit, and leaves its clients running."""

    def __init__(self, server):
        self.server = server
        self.clients = []
        self.outcomes = Counter()
        self._numbers = itertools.count()
        self._log_lines = len(server.logged("request"))

    async def rows(self):
        body = {"max_tokens": 4000, "n": 128, "ignore_eos": True}
        self.repeat(2, COMPLETIONS, lambda: {"prompt": self.fresh(8), **body})
        await self.until(lambda: self.sequences() >= 256)

    async def queue(self):
        body = {"max_tokens": 300, "ignore_eos": True}
        self.repeat(3, COMPLETIONS, lambda: {"prompt": [self.fresh(8) for _ in range(640)], **body})
        await self.until(lambda: self.outcomes["queue_full"])

    async def memory(self):
        """A long answer runs, and the next prompts do not fit beside it."""
        size = int(self.server.metric("appliance_kv_capacity_tokens", tier="device") * 0.55)
        body = {"max_tokens": CONTEXT - size, "ignore_eos": True}
        self.repeat(3, COMPLETIONS, lambda: {"prompt": self.fresh(size), **body})
        await self.until(lambda: self.sequences() == 3 and self.sequences("waiting"))

    async def grammars(self):
        def body():
            fields = {self.fresh(12): {"type": "string"} for _ in range(500)}
            schema = {"type": "object", "properties": fields}
            return {"prompt": "Go", "max_tokens": 1, "structured_outputs": {"json": schema}}

        self.repeat(20, COMPLETIONS, body)
        await self.until(lambda: self.outcomes[200] >= 20)

    async def tokenizing(self):
        self.repeat(40, "/tokenize", lambda: {"messages": user(self.fresh(200_000))})
        await self.until(self.queues_behind_itself)

    async def stored_turns(self):
        """Small bodies refer to a long stored conversation."""
        reply = self.server.post(RESPONSES, input=turns(400), max_output_tokens=1)
        body = {"previous_response_id": reply.json["id"], "max_output_tokens": 1, "store": False}
        self.repeat(8, RESPONSES, lambda: {"input": self.fresh(8), **body})
        await self.until(self.queues_behind_itself)

    async def leavers(self):
        self.repeat(4, "/tokenize", lambda: {"messages": turns(4000)}, patience_seconds=0.5)
        await self.until(lambda: any(line["status"] == 499 for line in self.logged("first")))

    async def bodies(self):
        """These uploads never end."""
        self.repeat(72, COMPLETIONS, lambda: b" " * ((1 << 20) - 1), withheld=1)
        await self.until(lambda: self.outcomes["too_many_bodies"])

    async def connections(self):
        body = {"max_tokens": 4000, "ignore_eos": True}
        self.repeat(CONNECTIONS + 20, COMPLETIONS, lambda: {"prompt": self.fresh(8), **body})
        await self.until(lambda: self.outcomes["too_many_connections"])

    def repeat(self, clients, path, make_body, patience_seconds=None, **options):
        async def client():
            while True:
                outcome = await self._ask(path, make_body(), patience_seconds, options)
                self.outcomes[outcome] += 1
                await asyncio.sleep(0 if outcome == 200 else 0.2)

        self.clients += [asyncio.create_task(client()) for _ in range(clients)]

    async def _ask(self, path, body, patience_seconds, options):
        try:
            async with (
                asyncio.timeout(patience_seconds),
                Exchange(self.server.port, path, body, **options) as call,
            ):
                status, text = await call.status(), await call.body()
        except TimeoutError:
            return "left"
        except (ConnectionError, h11.RemoteProtocolError):
            return "cut off"
        return 200 if status == 200 else json.loads(text)["error"]["code"]

    async def until(self, condition):
        if not await asyncio.to_thread(eventually, condition, WAIT_SECONDS):
            raise AssertionError(f"the flood did not reach its limit: {dict(self.outcomes)}")

    def fresh(self, characters):
        """Returns a text that no cache has seen."""
        return (f"{next(self._numbers)} " * characters)[:characters]

    def sequences(self, *states):
        names = [f"appliance_requests_{state}" for state in states or ("running", "waiting")]
        return sum(sample.value for sample in self.server.samples() if sample.name in names)

    def logged(self, tenant):
        lines = self.server.logged("request")[self._log_lines :]
        return [line for line in lines if line.get("key") == tenant]

    def queues_behind_itself(self):
        return any(line.get("bodies_ahead", 0) > MOST_BODIES_AHEAD for line in self.logged("first"))


FLOODS = ["rows", "queue", "memory", "grammars", "tokenizing", "stored_turns", "leavers"]
FLOODS += ["bodies", "connections"]


async def probe(port, number):
    body = json.dumps({"model": NAME, "messages": user(f"Hi {number}"), "max_tokens": 2}).encode()
    padding = b" " * 300_000 if number % 4 == 3 else b""  # large bodies have threads of their own
    async with (
        asyncio.timeout(WAIT_SECONDS),
        Exchange(port, CHAT, body + padding, OTHER_KEY) as ask,
    ):
        status, text = await ask.status(), await ask.body()
    assert status == 200, f"a short request got {status}: {text}"


async def measure(server, name, probes):
    """Returns what went wrong."""
    floods, began = Floods(server), time.monotonic()
    try:
        await getattr(floods, name)()
        for number in range(probes):
            await probe(server.port, number)
        await floods.until(lambda: len(floods.logged("second")) == probes)
        ended = [client.exception() for client in floods.clients if client.done()]
        assert not ended, f"a flooding client failed: {ended[0]!r}"
    except (AssertionError, OSError, h11.RemoteProtocolError) as error:
        return [f"{name}: {type(error).__name__} {error}"]
    finally:
        for client in floods.clients:
            client.cancel()
        await asyncio.gather(*floods.clients, return_exceptions=True)
    lines = floods.logged("second")
    bodies = percentile_99([line.get("bodies_ahead", 0) for line in lines])
    steps = percentile_99([line["first_token_steps"] for line in lines])
    print(
        f"{name:13} {probes} served; 99th percentile: {bodies} bodies ahead, {steps} steps. "
        f"The flood, in {time.monotonic() - began:.0f} s: {dict(floods.outcomes)}",
        flush=True,
    )
    if bodies > MOST_BODIES_AHEAD or not 1 <= steps <= MOST_STEPS:
        return [f"{name}: short requests waited behind {bodies} bodies, and for {steps} steps"]
    return []


def percentile_99(values):
    return sorted(values)[math.ceil(len(values) * 0.99) - 1]


def run(names, probes):
    """Returns what went wrong."""
    from tests.support.checkpoints import CHAT_TEMPLATE, save_checkpoint

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "slow.jinja").write_text(QUADRATIC + CHAT_TEMPLATE)
        model = save_checkpoint(folder / "model", max_position_embeddings=CONTEXT)
        tables = {
            "model": {"chat_template": folder / "slow.jinja", "max_context": CONTEXT},
            "engine": {"max_running": 256},
            "cache": {"device_mib": 10, "host_mib": 0},  # little more than the context
            "limits": {"max_body_mib": 1, "max_connections": CONNECTIONS, "body_seconds": 600},
        }
        server = stack.enter_context(Server(model, **tables)).start()
        problems = []
        for name in names:
            problems += asyncio.run(measure(server, name, probes))
            if not eventually(lambda: is_at_rest(server), WAIT_SECONDS):
                return [*problems, f"{name} left requests or connections behind"]
        for event in ("request_crashed", "connection_crashed", "engine_failed", "library_message"):
            problems += [f"the log has {line}" for line in server.logged(event)[:3]]
        return problems


def is_at_rest(server):
    return not Floods(server).sequences() and server.metric("appliance_connections") <= 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("floods", nargs="*", metavar="FLOOD", help=", ".join(FLOODS))
    parser.add_argument("--probes", type=int, default=PROBES, help="short requests a flood")
    options = parser.parse_args()
    if unknown := set(options.floods) - set(FLOODS):
        parser.error(f"no such flood: {', '.join(unknown)}")
    problems = run(options.floods or FLOODS, options.probes)
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "No flood hurt the other key.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
