"""Real clients against SmolLM3-3B. `make agents` runs them with loopback as the only network."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.serving import Server

CLIENTS = os.environ.get("APPLIANCE_CLIENTS")  # This folder has the clients and the model.
CLIENT_SECONDS = 3600

collect_ignore_glob = [] if CLIENTS else ["test_*.py"]


@pytest.fixture(scope="session")
def server():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these with `make agents`"
    tables = {
        "model": {
            "quantization": "int8",
            "max_context": 32768,
            "sanity_check": True,
            "template_defaults": {"enable_thinking": False},
        },
        "engine": {"threads": None},
        "cache": {"device_mib": 4096},
        "policy.keys.first": {"lenient": True},
    }
    with Server(Path(CLIENTS, "model"), **tables) as server:
        server.start()
        assert server.logged("chat_formats")[0]["tool_format"] == "hermes"
        yield server


@pytest.fixture
def run_client(server, tmp_path):
    """Runs a client in an empty home and project, and returns its output and its requests."""
    home, project = tmp_path / "home", tmp_path / "project"
    for folder in (home, project):
        folder.mkdir()
    folders = [Path(CLIENTS, "node_modules/.bin"), Path(CLIENTS, "python/bin"), os.environ["PATH"]]

    def run(*command, **variables):
        environment = {"HOME": str(home), "PATH": os.pathsep.join(map(str, folders)), **variables}
        before = len(server.logged("request"))
        done = subprocess.run(
            command,
            cwd=project,
            env=environment | {"DO_NOT_TRACK": "1", "PWD": str(project)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=CLIENT_SECONDS,
        )
        requests = [line for line in server.logged("request")[before:] if line["method"] == "POST"]
        print(done.stdout[-4000:], done.stderr[-4000:], *requests, sep="\n")
        assert done.returncode == 0
        assert requests
        assert not [line for line in requests if line["status"] != 200]
        return done.stdout

    run.home, run.project = home, project
    return run
