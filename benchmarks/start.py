"""Time to healthy, cost at rest, and the worker loop's cost: `python -m benchmarks.start`."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time

import zmq

from appliance.wire import Output, Report, Spawn, Stats
from appliance.worker.channel import Channel
from tests.support.serving import SMALL_MODEL, Server

IDLE_SECONDS = 10
TURNS = 2000


def loop_microseconds():
    """The CPU time that the loop adds to the engine's thread for each step of one stream."""

    class Instant:
        busy, turns, spent = True, 0, 0.0
        report = Report([Output(0, [1])], Stats(running=1))
        left_at = None

        def step(self):
            self.spent += time.thread_time() - (self.left_at or time.thread_time())
            self.turns += 1
            if self.turns > TURNS:
                raise StopIteration
            time.sleep(0.001)  # lets ZeroMQ's thread fall asleep, as a real step does
            self.left_at = time.thread_time()
            return self.report

    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.PULL) as front,
    ):
        front.setsockopt(zmq.RCVHWM, 0)
        front.bind(f"ipc://{folder}/out")
        channel, engine = Channel(Spawn(None, os.getpid(), folder, "in", "out", ())), Instant()
        with contextlib.suppress(StopIteration):
            channel.serve(engine, heartbeat_seconds=1)
        channel.close()
    return engine.spent / TURNS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--starts", type=int, default=3)
    options = parser.parse_args()
    defaults = {
        "engine": {"device": None, "threads": None, "max_running": None},
        "cache": {"device_mib": None, "host_mib": None},
    }
    seconds = []
    for number in range(options.starts):
        with Server(options.model, **defaults) as server:
            began = time.monotonic()
            server.start()
            seconds.append(time.monotonic() - began)
            if number < options.starts - 1:
                continue
            print(f"healthy after {statistics.median(seconds):.2f} s (median of {len(seconds)})")
            server.chat("Hello", max_tokens=16)
            time.sleep(1)
            processes = {"front": server.front(), "engine": server.engine()}
            for process in processes.values():
                process.cpu_percent()
            time.sleep(IDLE_SECONDS)
            for name, process in processes.items():
                megabytes = process.memory_info().rss / 1e6
                print(f"idle {name}: {process.cpu_percent():.1f}% of a core, {megabytes:.0f} MB")
    print(f"the worker's loop adds {loop_microseconds():.0f} microseconds a step")


if __name__ == "__main__":
    main()
