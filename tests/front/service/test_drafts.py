"""A draft is fetched, verified, planned, pinned and read inside the sandbox, as the model is."""

import re
import subprocess

import pytest

from appliance.hub.checksums import SUMS_FILE, digests
from appliance.hub.source import model_files
from tests.hub.hub import MockHub
from tests.model.drafts.heads import save_eagle3, save_mtp
from tests.support.serving import COMMAND, Server

pytestmark = pytest.mark.slow

DRAFT = {"speculation": "draft"}


def check(server):
    command = [*COMMAND, "check", "--config", server.config_file]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode, re.sub(" +", " ", done.stdout + done.stderr)


def sign(folder):
    sums = digests(folder, model_files(folder))
    (folder / SUMS_FILE).write_text("".join(f"{sums[name]}  {name}\n" for name in sums))


def test_a_head_from_the_hub_is_served_and_then_needs_no_hub(tmp_path):
    folder, draft_folder, *_ = save_eagle3(tmp_path)
    model = {"draft_source": "some/head"}
    with MockHub() as hub, Server(folder, model=model, engine=DRAFT) as server:
        hub.publish("some/head", {path.name: path.read_bytes() for path in draft_folder.iterdir()})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        first = server.start(env=env).complete("Hello", max_tokens=40, ignore_eos=True)
        assert server.metric("appliance_drafted_tokens_total") > 0
        assert server.stop() == 0
        requests = hub.requests
        again = server.start(env=env).complete("Hello", max_tokens=40, ignore_eos=True)
        assert (again.json["choices"], hub.requests) == (first.json["choices"], requests)

        (weights,) = (tmp_path / "hub").glob("*/snapshots/*/model.safetensors")
        weights.touch()
        server.engine().kill()
        assert server.process.wait(60) == 1
        assert "model.safetensors was changed after the server started" in server.log
        hub.shutdown()


def test_check_plans_and_verifies_the_draft(tmp_path):
    folder, draft_folder, *_ = save_eagle3(tmp_path)
    for each in (folder, draft_folder):
        sign(each)
    model = {"draft_source": draft_folder, "verify": True}
    with Server(folder, model=model, engine=DRAFT) as server:
        status, printed = check(server)
        assert status == 0, printed
        # The model has 7 layers and the draft 1, each with 2 heads of 64 in 16 bits.
        for line in (
            "draft EAGLE-3, 1 layers",
            "draft's weights",
            "token 4.0 KiB",
            "7 files match",
        ):
            assert line in printed
        with (draft_folder / "config.json").open("a") as config:
            config.write("\n")
        status, printed = check(server)
        assert status == 78
        assert f"{draft_folder}/config.json does not match its checksum" in printed


@pytest.mark.parametrize("speculation", ["off", "mtp"])
def test_check_says_when_an_mtp_head_is_not_in_use(tmp_path, speculation):
    with Server(save_mtp(tmp_path).folder, engine={"speculation": speculation}) as server:
        status, printed = check(server)
    assert status == 0
    assert ("an MTP head is not in use" in printed) == (speculation == "off")
    assert ("draft qwen3_5 MTP" in printed) == (speculation == "mtp")
