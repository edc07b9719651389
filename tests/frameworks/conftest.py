"""These tests run from `make frameworks`, in an environment of their own without appliance."""

import os

import pytest

from tests.support import serving

SERVER_PYTHON = os.environ.get("APPLIANCE_PYTHON")
# Nothing but the server under test is to be reached.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_OFFLINE": "1",
}

collect_ignore_glob = [] if SERVER_PYTHON else ["test_*.py"]
if SERVER_PYTHON:
    serving.COMMAND[0] = SERVER_PYTHON
    os.environ.update(QUIET)


@pytest.fixture
def address(small_server):
    """Has the only two settings that an app must change."""
    return {"base_url": f"{small_server.url}/v1", "api_key": serving.KEY}
