"""Each agent is given a base URL, a key and a model's name, as docs/clients.md has them.

Only a tool's result can tell the model the word that the agent has to print.
"""

import json

import pytest

from tests.support.serving import KEY, NAME

WORD = "marzipan"
TASK = "Run the shell command `cat word.txt` with your tool, then tell me the word that it prints."
# After qwen-code's 17,000 tokens of instructions, this model mostly makes up an answer to TASK.
POINTED_TASK = (
    "What word does word.txt hold? Find out first: reply with only a <tool_call> to "
    "run_shell_command, with the command `cat word.txt`."
)


@pytest.fixture
def agent(run_client):
    (run_client.project / "word.txt").write_text(f"{WORD}\n")
    return run_client


def test_codex(server, agent):
    (agent.home / ".codex").mkdir()
    (agent.home / ".codex" / "config.toml").write_text(
        f"""
model = "{NAME}"
model_provider = "appliance"

[model_providers.appliance]
name = "appliance"
base_url = "{server.url}/v1"
env_key = "APPLIANCE_KEY"

[analytics]
enabled = false
"""
    )
    # Its own sandbox needs namespaces, which cannot be nested in ours on every kernel.
    options = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    assert WORD in agent("codex", "exec", *options, TASK, APPLIANCE_KEY=KEY)


def test_opencode(server, agent):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": "{env:APPLIANCE_KEY}"},
        "models": {NAME: {}},
    }
    config = {"provider": {"appliance": provider}, "model": f"appliance/{NAME}"}
    (agent.project / "opencode.json").write_text(json.dumps(config))
    quiet = {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    assert WORD in agent("opencode", "run", TASK, APPLIANCE_KEY=KEY, **quiet)


def test_qwen_code(server, agent):
    address = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY, "OPENAI_MODEL": NAME}
    quiet = {"QWEN_TELEMETRY_ENABLED": "false", "QWEN_USAGE_STATISTICS_ENABLED": "false"}
    patient = {"QWEN_STREAM_IDLE_TIMEOUT_MS": "0"}  # A small CPU needs minutes for its prompt.
    assert WORD in agent("qwen", "--yolo", POINTED_TASK, **address, **quiet, **patient)
