"""The shipped units under a real systemd. `make systemd` runs this, as root.

Its name keeps it out of `make test`, since it needs systemd-nspawn and debootstrap.
"""

import json
import shlex
import subprocess

import pytest

from appliance.hub.checksums import SUMS_FILE
from tests.support.checkpoints import save_checkpoint
from tests.support.serving import eventually
from tests.systemd.machine import booted

URL = "http://127.0.0.1:8000"
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "n": 32}
# These are the manual's steps, with a tiny random model on the CPU.
INSTALL = r"""
install -D -m 644 systemd/appliance.sysusers /etc/sysusers.d/appliance.conf
systemd-sysusers
install -D -m 644 config/prod.toml /etc/appliance/prod.toml
sed -i -e 's/"cuda"/"cpu"\nthreads = 1/' -e 's/^\[model\]/&\nsanity_check = false/' \
  -e 's/^\[cache\]/&\ndevice_mib = 256\nhost_mib = 0/' /etc/appliance/prod.toml
install -m 640 -g appliance /dev/null /etc/appliance/keys
appliance keygen web --keys-file /etc/appliance/keys >/root/web
appliance keygen batch --keys-file /etc/appliance/keys >/root/batch
install -m 644 systemd/appliance.service /etc/systemd/system/
systemctl daemon-reload
"""
INSTALL_SOCKET = """
install -m 644 systemd/appliance.socket /etc/systemd/system/
install -D -m 644 -t /etc/systemd/system/appliance.service.d systemd/private-network.conf
systemctl daemon-reload && systemctl stop appliance && systemctl start appliance.socket
"""
UNINSTALL = """
systemctl stop appliance.socket appliance || true
rm -rf /etc/systemd/system/appliance.* /etc/appliance
systemctl daemon-reload && systemctl reset-failed
"""


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    folder = tmp_path_factory.mktemp("systemd")
    model = folder / "model"
    model.mkdir()
    save_checkpoint(model, "llama")
    subprocess.run(
        f"sha256sum * >{SUMS_FILE} && chmod -R a+rX .", shell=True, cwd=model, check=True
    )
    with booted(folder) as machine:
        yield machine


@pytest.fixture
def machine(system):
    system.run(INSTALL)
    yield system
    system.run(UNINSTALL)


def curl(path, key="web", **fields):
    command = f'curl -s -m 120 -w "\\n%{{http_code}}" -H "Authorization: Bearer $(cat /root/{key})"'
    if fields:
        body = json.dumps({"model": "prod", **fields})
        command += f" -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    return f"{command} {URL}{path}"


def call(machine, path, **options):
    """Returns the status, which is 0 if nothing listens, and the text."""
    text, _, status = machine.run(curl(path, **options), check=False).stdout.rpartition("\n")
    return int(status), text


def check_it_serves(machine):
    """A pattern is checked in a helper process, and a response is written to the store."""
    pattern = {"regex": "[0-9]{4}"}
    status, text = call(machine, "/v1/completions", prompt="Hi", structured_outputs=pattern)
    assert status == 200, text
    assert json.loads(text)["choices"][0]["text"].isdecimal()
    status, text = call(machine, "/v1/responses", input="Hi", max_output_tokens=2)
    assert (status, json.loads(text)["store"]) == (200, True)


def processes(machine):
    """Returns the ids of the service's processes by their names, which the kernel cuts short."""
    names = machine.run("grep -s '^appliance-' /proc/[0-9]*/comm || true").stdout.splitlines()
    return {line.partition(":")[2]: line.split("/")[2] for line in names}


def logged(machine):
    """Returns the events of the service's present or last run."""
    invocation = machine.show("InvocationID")
    lines = machine.run(f"journalctl --sync; journalctl -o cat _SYSTEMD_INVOCATION_ID={invocation}")
    return [json.loads(line)["event"] for line in lines.stdout.splitlines() if line[:1] == "{"]


def test_it_starts_confined_on_loopback_and_stops_cleanly(machine):
    machine.run("systemctl start appliance")
    assert call(machine, "/health")[0] == 200  # at once: the start has waited for the model
    assert machine.show("StatusText") == f"Serving prod at {URL}"
    check_it_serves(machine)
    assert processes(machine).keys() == {"appliance-front", "appliance-engin", "appliance-helpe"}
    front = machine.run(f"cat /proc/{machine.show('MainPID')}/status").stdout
    assert "NoNewPrivs:\t1" in front
    assert "Uid:\t0" not in front
    assert "ready" in logged(machine)
    assert not {"sandbox_incomplete", "plain_http_exposed"} & set(logged(machine))
    machine.run("systemctl stop appliance")
    assert (machine.show("Result"), processes(machine)) == ("success", {})


def test_a_reload_that_fails_says_so_and_still_revokes(machine):
    machine.run("systemctl start appliance && systemctl reload appliance")
    front = machine.show("MainPID")
    machine.run("sed -i 's/^batch:.*/typo:short/' /etc/appliance/keys")
    assert machine.run("systemctl reload appliance", check=False).returncode != 0
    assert [call(machine, "/version", key=key)[0] for key in ("web", "batch")] == [200, 401]
    assert machine.show("StatusText").endswith("the last reload failed")
    journal = machine.run("journalctl --sync; journalctl -u appliance -o cat").stdout
    assert "the reload failed: the key file /etc/appliance/keys, line 2" in journal
    warnings = machine.run("journalctl -u appliance -p warning -o cat").stdout.splitlines()
    events = {json.loads(line)["event"] for line in warnings if line[:1] == "{"}
    assert {"keys_revoked", "reload_failed", "ready"} & events == {"keys_revoked", "reload_failed"}
    machine.run("sed -i /^typo/d /etc/appliance/keys && systemctl reload appliance")
    keys = "--keys-file /etc/appliance/keys"
    machine.run(f"appliance keygen other {keys} && appliance keys revoke web {keys}")
    machine.run("systemctl reload appliance")  # the service's user can still read the file
    assert call(machine, "/version")[0] == 401
    assert (machine.show("ActiveState"), machine.show("MainPID")) == ("active", front)


def test_a_killed_engine_is_replaced_and_a_killed_front_is_restarted(machine):
    machine.run("systemctl start appliance")
    check_it_serves(machine)
    before = processes(machine)
    reply = machine.run(
        f"""{curl("/v1/completions", prompt="Go", **ENDLESS)} &
        until {curl("/metrics")} | grep -q '^appliance_requests_running [1-9]'; do sleep 0.1; done
        kill -KILL {before["appliance-engin"]}
        wait"""
    ).stdout
    assert reply.endswith("500")
    assert "engine_error" in reply
    assert eventually(lambda: call(machine, "/health")[0] == 200, 300)
    check_it_serves(machine)
    assert (machine.show("MainPID"), machine.show("NRestarts")) == (before["appliance-front"], "0")

    before = processes(machine)
    machine.run(f"kill -KILL {before['appliance-front']}")
    assert eventually(lambda: machine.show("NRestarts") == "1")
    assert eventually(lambda: call(machine, "/health")[0] == 200, 300)
    assert not set(before.values()) & set(processes(machine).values())


def test_a_connection_starts_it_with_no_network_of_its_own(machine):
    machine.run(INSTALL_SOCKET)
    assert machine.show("ActiveState") == "inactive"
    assert call(machine, "/health")[0] == 503
    assert eventually(lambda: call(machine, "/health")[0] == 200, 300)
    check_it_serves(machine)
    networks = machine.run(f"readlink /proc/1/ns/net /proc/{machine.show('MainPID')}/ns/net")
    assert len(set(networks.stdout.split())) == 2
    machine.run("systemctl reload appliance")


def test_probes_of_the_socket_do_not_start_a_bad_config_again(machine):
    machine.run(f"{INSTALL_SOCKET}\nchmod o+w /etc/appliance/keys")
    assert call(machine, "/health")[0] == 0
    assert eventually(lambda: machine.show("ActiveState") == "failed")
    invocation = machine.show("InvocationID")
    assert [call(machine, "/health")[0] for _ in range(5)] == [0] * 5
    assert (machine.show("InvocationID"), machine.show("ExecMainStatus")) == (invocation, "78")
    machine.run("chmod o-w /etc/appliance/keys && systemctl start appliance")
    assert call(machine, "/health")[0] == 200
