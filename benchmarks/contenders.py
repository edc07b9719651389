"""Starts the servers that the comparison runs on this machine."""

import contextlib
import subprocess

from benchmarks.http_target import Endpoint
from benchmarks.server import KEY, NAME, Client, Server, eventually, free_port

QUANTIZATIONS = {16: "none", 8: "int8", 4: "int4"}
GGUF_TYPES = {16: "bf16", 8: "Q8_0", 4: "Q4_0"}
CONTEXT = 8192


@contextlib.contextmanager
def appliance(folder, bits, draft=None):
    """Serves a model on the CPU with the default settings, and yields its endpoint."""
    with Server(
        folder,
        # Some benchmarks time random weights.
        model={"quantization": QUANTIZATIONS[bits], "draft_source": draft, "sanity_check": False},
        engine={"device": "cpu", "speculation": draft and "draft"},
    ) as server:
        yield Endpoint(f"{server.start().url}/v1", NAME, KEY)


def llama_cpp_settings(streams):
    """Returns the settings to try. Whether flash attention helps depends on the processor."""
    slots = ("-np", str(streams), *(("-no-kvu",) if streams > 1 else ()))
    return [(*slots, "-fa", flash) for flash in ("off", "on")]


@contextlib.contextmanager
def llama_cpp(program, gguf, threads, settings):
    client = Client(free_port())
    command = [program, "-m", gguf, "-t", str(threads), "-c", str(CONTEXT), *settings]
    command += ["--host", client.host, "--port", str(client.port), "--offline", "--no-ui"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: process.poll() is not None or client.health() == 200)
        if client.health() != 200:
            raise SystemExit(f"this did not start: {' '.join(command)}")
        yield Endpoint(f"{client.url}/v1", "model")
    finally:
        process.kill()
        process.wait()
