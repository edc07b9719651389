"""Everything that libraries log or print becomes JSON, and no exception's message is logged."""

import json
import os
import socket
import subprocess
import sys

import pytest

NOISE = """
import asyncio, logging, sys, threading, warnings
from appliance.front.telemetry import logs

logs.configure()
secret = "can" + "ary"
warnings.warn("careful")
logging.getLogger("library").error("two\\nlines")
print("stray", file=sys.stderr)
logs.relay_engine_line(b'{"event": "forged\\\\n", "level": "info", "self": 1, "process": "front"}')
logs.relay_engine_line(b"[" * 100_000)
worker = threading.Thread(target=int, args=[secret])
worker.start()
worker.join()

async def main():
    asyncio.get_running_loop().call_soon(int, secret)
    await asyncio.sleep(0)

asyncio.run(main())
raise ValueError(secret)
"""


def test_every_line_is_json_with_an_event_and_its_process():
    log = subprocess.run([sys.executable, "-c", NOISE], capture_output=True, text=True).stderr
    lines = [json.loads(line) for line in log.splitlines()]
    assert [(line["process"], line["event"], line.get("error_type")) for line in lines] == [
        ("front", "library_message", None),
        ("front", "library_message", None),
        ("front", "output", None),
        ("engine", "forged\n", None),
        ("engine", "output", None),
        ("front", "crashed", "ValueError"),
        ("front", "library_message", "ValueError"),
        ("front", "crashed", "ValueError"),
    ]
    assert "canary" not in log


LEVELS = """
import structlog
from appliance.front.telemetry import logs

logs.configure()
structlog.get_logger().info("first")
logs.relay_engine_line(b'{"event": "second", "level": "warning"}')
logs.relay_engine_line(b'<2>forged')
logs.report_fatal(OSError("two\\n<2>lines"))
"""


@pytest.mark.parametrize("is_journal", [True, False])
def test_lines_have_a_priority_only_if_the_stream_is_the_journal(is_journal):
    reader, writer = socket.socketpair()
    with reader, reader.makefile() as log:
        with writer:
            named = os.fstat((writer if is_journal else reader).fileno())
            environment = os.environ | {"JOURNAL_STREAM": f"{named.st_dev}:{named.st_ino}"}
            subprocess.run([sys.executable, "-c", LEVELS], stderr=writer, env=environment)
        prefixes = [line.partition("{")[0] for line in log]
    assert prefixes == (["<6>", "<4>", "<4>", "<3>"] if is_journal else [""] * 4)


FLOOD = """
import os, sys, structlog
from appliance.front.telemetry import logs

os.set_blocking(2, sys.argv[1] == "blocking")
logs.MAX_BACKLOG_LINES, logs._FLUSH_SECONDS = 100, 60
logs.configure()
for number in range(5000):
    structlog.get_logger().info("line", number=number)
print("not held up", flush=True)
"""


@pytest.mark.parametrize("mode", ["blocking", "non-blocking"])
def test_a_log_that_nobody_reads_holds_nothing_up_and_counts_what_it_lost(mode):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FLOOD, mode], text=True, **pipes) as process:
        assert process.stdout.readline() == "not held up\n"
        lines = [json.loads(line) for line in process.stderr]
    kept = [line["number"] for line in lines if line["event"] == "line"]
    assert kept == sorted(set(kept))
    assert sum(line.get("count", 0) for line in lines) == 5000 - len(kept) > 0
