"""Fixtures that tests of any package may use. Each is made once, and only if a test asks."""

import os

import pytest

# The tensors here are tiny, and torch's idle threads would spin against the servers under test.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The SDK would send its calls to loopback through a proxy that the environment names.
os.environ["no_proxy"] = (
    f"127.0.0.1,::1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}"
)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes a folder with a small random Llama, a byte tokenizer and a ChatML template."""
    from tests.support.checkpoints import save_checkpoint

    folder = tmp_path_factory.mktemp("tiny-model")
    save_checkpoint(folder, "llama")
    return folder


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """Serves the tiny model. Tests share it, so they must not stop or reconfigure it."""
    from tests.support.serving import Server

    with Server(tiny_model) as server:
        yield server.start()


@pytest.fixture(scope="session")
def small_server():
    """Serves SmolLM2-135M-Instruct. Tests share it, so they must not stop or reconfigure it."""
    from tests.support.serving import SMALL_MODEL, Server

    with Server(SMALL_MODEL, model={"max_context": 4096}, engine={"threads": None}) as server:
        yield server.start()
