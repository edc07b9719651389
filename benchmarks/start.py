"""Measures the time from `appliance start` to a healthy server, and an idle server's cost."""

import argparse
import statistics
import time

from benchmarks.server import SMALL_MODEL, Server

IDLE_SECONDS = 10


def print_idle_cost(server):
    server.chat("Hello", max_tokens=16)
    time.sleep(1)
    processes = {"front": server.front(), "engine": server.engine()}
    for process in processes.values():
        process.cpu_percent()
    time.sleep(IDLE_SECONDS)
    for name, process in processes.items():
        megabytes = process.memory_info().rss / 1e6
        print(f"idle {name}: {process.cpu_percent():.1f}% of a core, {megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--starts", type=int, default=3)
    options = parser.parse_args()
    seconds = []
    for _ in range(options.starts):
        with Server(options.model) as server:
            began = time.monotonic()
            server.start()
            seconds.append(time.monotonic() - began)
            if len(seconds) == options.starts:
                print_idle_cost(server)
    print(f"healthy after {statistics.median(seconds):.2f} s (median of {len(seconds)})")


if __name__ == "__main__":
    main()
