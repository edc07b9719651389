"""Soaks a server with mixed load, bad clients and engine kills: `python -m tests.soak.load`.

Each round loads a tiny model's server, kills its engine halfway, and lets it become idle. Some
rounds also hold a thousand streams open. The soak fails unless every request ends whole or in an
explicit error, memory and descriptors return to their levels, and /health stays quick. It then runs
the floods of `tests.soak.floods`.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter

import h11

from tests.soak import floods as soak_floods
from tests.support.exchange import Exchange
from tests.support.serving import KEY, OTHER_KEY, Client, Server, eventually

CROWD = 1000
CLIENTS = 12
BODY_SECONDS = 3
REPLY_SECONDS = 180
HEALTH_P99_SECONDS = 0.1
MEMORY_SLACK = 1.2
BAD_BODIES = (b"", b"{", b"[]", b"\xff\xfe", b'{"a":' * 9999, b'{"prompt":[%s]}' % (b"9" * 400))
TABLES = {
    "engine": {"max_running": 64},
    "cache": {"device_mib": 16, "host_mib": 16},  # small, so that requests are preempted
    "limits": {"max_body_mib": 1, "max_waiting": 1024, "body_seconds": BODY_SECONDS},
    "responses": {"store_mib": 2},
}


def judge(status, text, tokens):
    """Returns "whole" or the code of an explicit error, and raises for anything else."""
    if status != 200:
        assert status in (400, 401, 408, 413, 429, 500, 503), f"status {status}"
        code = json.loads(text)["error"]["code"]
        assert status != 500 or code == "engine_error", f"500 {code}"
        return f"{status} {code}"
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    last = json.loads([line for line in lines if line != "[DONE]"][-1] if lines else text)
    last = last.get("response", last)
    if last.get("error"):
        return "error event"
    usage = last["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == tokens, "cut short"
    return "whole"


class Load:
    def __init__(self, port, seed):
        self.port = port
        self.random = random.Random(seed)
        self.outcomes = Counter()
        self.faults = Counter()

    def generation(self, tokens, stream):
        """Returns a path and a body that yield exactly `tokens` tokens."""
        pick = self.random
        text = f"Topic {pick.randrange(8)}. " * pick.randrange(1, 60) + str(pick.random())
        body = {"stream": stream, "ignore_eos": True, "temperature": pick.choice([0, 1])}
        kind = pick.randrange(3)
        if kind == 0:
            return "/v1/responses", {**body, "input": text, "max_output_tokens": tokens}
        body |= {
            "max_tokens": tokens,
            "stream_options": {"include_usage": True} if stream else None,
        }
        if kind == 1:
            return "/v1/completions", {**body, "prompt": text}
        return "/v1/chat/completions", {**body, "messages": [{"role": "user", "content": text}]}

    async def plain(self, pause=0):
        tokens = self.random.randrange(16, 200)
        path, body = self.generation(tokens, stream=bool(pause) or self.random.random() < 0.5)
        async with Exchange(self.port, path, body, self.random.choice([KEY, OTHER_KEY])) as call:
            return judge(await call.status(), await call.body(pause), tokens)

    async def slow_reader(self):
        return await self.plain(pause=0.1)

    async def stalled_reader(self):
        body = {"prompt": "Go", "max_tokens": 1500, "ignore_eos": True, "logprobs": 20}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with Exchange(self.port, "/v1/completions", body) as call:
            status = await call.status()
            await asyncio.sleep(3 * BODY_SECONDS if status == 200 else 0)
            try:
                return judge(status, await call.body(), 1500)
            except (h11.RemoteProtocolError, ConnectionError, TimeoutError):
                return "broken off"

    async def leaver(self):
        async with Exchange(self.port, *self.generation(2000, self.random.random() < 0.5)):
            await asyncio.sleep(self.random.random() * 0.3)
        return "left"

    async def refused(self):
        body, options = self.random.choice(
            [(body, {}) for body in BAD_BODIES]
            + [(b" " * 2_000_000, {}), (b"{}", {"key": "wrong"}), (b"{", {"withheld": 9})]
        )
        async with Exchange(self.port, "/v1/completions", body, **options) as call:
            return judge(await call.status(), await call.body(), None)

    async def attempt(self, behaviour):
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                outcome = await behaviour()
        except Exception as error:
            outcome = f"FAULT {type(error).__name__} {str(error)[:60]}"
            self.faults[f"{behaviour.__name__}: {outcome}"] += 1
        self.outcomes[f"{behaviour.__name__}: {outcome}"] += 1

    async def mix(self, seconds):
        behaviours = [self.plain, self.refused, self.leaver, self.slow_reader, self.stalled_reader]
        until = time.monotonic() + seconds

        async def client():
            while time.monotonic() < until:
                await self.attempt(self.random.choices(behaviours, [60, 20, 12, 6, 2])[0])
                await asyncio.sleep(self.random.random() * 0.4)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def crowd(self, seconds):
        """Opens streams until the queue overflows. Returns the period in which 1,000 were open."""
        body = {"prompt": "Go", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        open_streams, answered, release = 0, 0, asyncio.Event()

        async def crowded_stream():
            nonlocal open_streams, answered
            async with Exchange(self.port, "/v1/completions", body) as call:
                try:
                    status = await call.status()
                finally:
                    answered += 1
                open_streams += status == 200
                reading = asyncio.ensure_future(call.body())
                released = asyncio.ensure_future(release.wait())
                await asyncio.wait([reading, released], return_when=asyncio.FIRST_COMPLETED)
                open_streams -= status == 200
                released.cancel()
                return "left" if reading.cancel() else judge(status, reading.result(), 4000)

        tasks = []
        for _ in range(CROWD + 150):
            tasks.append(asyncio.create_task(self.attempt(crowded_stream)))
            await asyncio.sleep(0.002)
        while answered < len(tasks) and not self.faults:
            await asyncio.sleep(0.05)
        began = ended = time.monotonic()
        while open_streams >= CROWD and ended - began < seconds:
            await asyncio.sleep(0.1)
            ended = time.monotonic()
        release.set()
        await asyncio.gather(*tasks)
        return began, ended


def probe_health(port, pipe):
    """Runs in a process of its own, so that the load's client does not delay it."""
    client, probes = Client(port), []
    while not pipe.poll(0.05):
        began = time.monotonic()
        status = client.health()
        probes.append((began, time.monotonic() - began, status))
    pipe.send(probes)


async def run_round(server, load, seconds, with_crowd):
    async def kill():
        await asyncio.sleep(seconds / 4)
        server.engine().kill()

    began = time.monotonic()
    await asyncio.gather(load.mix(seconds / 2), kill())
    await asyncio.to_thread(server.wait_until_healthy)
    window = await load.crowd(seconds / 4) if with_crowd else None
    await load.mix(max(seconds / 8, began + seconds - time.monotonic()))
    return window


def levels_at_rest(server):
    """Returns both processes' memory and descriptors, or None if something is still held."""
    gauges = ("requests_running", "requests_waiting", "kv_usage_ratio")

    def at_rest():
        is_idle = not any(server.metric(f"appliance_{gauge}") for gauge in gauges)
        return is_idle and server.metric("appliance_connections") <= 2  # the scrape and the probe

    if not eventually(at_rest, 30):
        return None
    front, engine = server.front(), server.engine()
    return {
        "front MiB": front.memory_info().rss >> 20,
        "engine MiB": engine.memory_info().rss >> 20,
        "front descriptors": front.num_fds(),
        "engine descriptors": engine.num_fds(),
    }


def soak(server, minutes, kills, seed):
    """Returns what went wrong."""
    load, history, windows = Load(server.port, seed), [], []
    spawner = multiprocessing.get_context("spawn")
    pipe, other_end = spawner.Pipe()
    spawner.Process(target=probe_health, args=(server.port, other_end), daemon=True).start()
    end = time.monotonic() + minutes * 60
    for number in range(kills):
        seconds = max(8, (end - time.monotonic()) / (kills - number))
        with_crowd = number % 4 == 0
        if window := asyncio.run(run_round(server, load, seconds, with_crowd)):
            windows.append(window)
        history.append(levels_at_rest(server))
        print(f"round {number + 1}: {load.outcomes.total()} requests, {history[-1]}", flush=True)
        if history[-1] is None:
            return [f"round {number + 1} left requests, blocks or connections behind"]
    pipe.send(None)
    probes = pipe.recv()

    problems = [f"{count} x {fault}" for fault, count in load.faults.items()]
    for outcome, count in sorted(load.outcomes.items()):
        print(f"{count:8} {outcome}")
    for name, last in history[-1].items():
        level = max(levels[name] for levels in history[: max(1, kills // 4)])  # once it is warm
        if last > (level * MEMORY_SLACK if name.endswith("MiB") else level + 2):
            problems.append(f"{name} rose from {level} to {last}")
    crowded = [probe for probe in probes if any(a <= probe[0] <= b for a, b in windows)]
    for name, chosen in (("overall", probes), (f"with {CROWD} open streams", crowded)):
        times = [seconds for _, seconds, _ in chosen]
        p99 = statistics.quantiles(times, n=100, method="inclusive")[98] if len(times) > 9 else None
        print(f"/health {name}: {len(times)} probes, 99th percentile {p99 and round(p99 * 1e3)} ms")
        if p99 is None or p99 > HEALTH_P99_SECONDS:
            problems.append(f"/health {name} was slow or too rarely probed")
    if any(status not in (200, 503) for *_, status in probes):
        problems.append("/health did not always answer")
    if (restarts := server.metric("appliance_engine_restarts_total")) != kills:
        problems.append(f"{restarts:g} restarts for {kills} kills")
    print(f"{server.metric('appliance_preemptions_total'):g} preemptions, {restarts:g} restarts")
    for event in ("request_crashed", "connection_crashed", "engine_crashed", "library_message"):
        problems += [f"the log has {line}" for line in server.logged(event)[:3]]
    if server.stop() != 0 or any(server.runtime.iterdir()):
        problems.append("the shutdown was not clean")
    return problems


def main():
    from tests.support.checkpoints import save_checkpoint

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--kills", type=int, default=20, help="one a round")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--probes", type=int, default=soak_floods.PROBES, help="in each flood")
    options = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        folder = save_checkpoint(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Server(folder, **TABLES)).start()
        problems = soak(server, options.minutes, options.kills, options.seed)
    problems += soak_floods.run(soak_floods.FLOODS, options.probes)
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "The soak passed.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
