"""A Debian system that boots in systemd-nspawn, with this checkout installed as the manual says.

It has no network but its own loopback, and its root is an overlay that keeps no change.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

import appliance
from tests.support.serving import eventually

ROOT = Path(__file__).parents[2]
IMAGE = ROOT / "build/systemd/root"
SUITE, PYTHON = "bookworm", "python3.11"
# These are the calls with which the server confines itself, and nspawn's own filter lacks them.
SANDBOX_CALLS = "seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self"


def build_image():
    if (IMAGE / "etc/debian_version").exists() and not (IMAGE / "debootstrap").exists():
        return
    IMAGE.mkdir(parents=True, exist_ok=True)
    mirror = os.environ.get("MIRROR", "http://deb.debian.org/debian")
    packages = "--include=systemd,systemd-sysv,dbus,python3,curl"
    subprocess.run(["debootstrap", "--variant=minbase", packages, SUITE, IMAGE, mirror], check=True)


def build_environment(folder):
    """Makes what /opt/appliance holds. The dependencies are this environment's, by a mount."""
    assert f"python3.{sys.version_info.minor}" == PYTHON, f"this test needs a .venv of {PYTHON}"
    packages = folder / "lib" / PYTHON / "site-packages"
    # An editable install keeps the compiled kernels apart from the sources.
    for source in (dependencies() / "appliance", Path(appliance.__file__).parent):
        if source.exists():
            shutil.copytree(source, packages / "appliance", dirs_exist_ok=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", packages], check=True)
    (packages / "dependencies.pth").write_text("/opt/dependencies\n")
    (folder / "pyvenv.cfg").write_text("home = /usr/bin\n")
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(f"/usr/bin/{PYTHON}")
    script = (
        "#!/opt/appliance/bin/python\nfrom appliance.cli import main\nraise SystemExit(main())\n"
    )
    (folder / "bin/appliance").write_text(script)
    (folder / "bin/appliance").chmod(0o755)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)


def dependencies():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


class Machine:
    def __init__(self, init_pid):
        self._init_pid = init_pid

    def run(self, script, *, check=True):
        """Runs a shell script as the machine's root user, in the checkout."""
        command = ["nsenter", f"--target={self._init_pid}", "--all", "sh", "-ec"]
        done = subprocess.run(
            [*command, f"cd /opt/source\n{script}"],
            env={"PATH": "/opt/appliance/bin:/usr/sbin:/usr/bin"},
            capture_output=True,
            text=True,
            timeout=600,
        )
        if check and done.returncode:
            journal = self.run("journalctl -u appliance -o cat -n 40", check=False).stdout
            raise AssertionError(f"{script}\n{done.stdout}{done.stderr}\n{journal}")
        return done

    def show(self, name, unit="appliance"):
        return self.run(f"systemctl show --value --property={name} {unit}").stdout.strip()


@contextlib.contextmanager
def booted(folder):
    build_image()
    build_environment(folder / "environment")
    mounts = {
        folder / "environment": "/opt/appliance",
        dependencies(): "/opt/dependencies",
        ROOT: "/opt/source",
        folder / "model": "/var/lib/appliance/model",
    }
    command = ["systemd-nspawn", "--boot", f"--directory={IMAGE}", "--volatile=overlay"]
    command += ["--private-network", "--register=no", "--keep-unit", "--console=pipe"]
    command += [f"--system-call-filter={SANDBOX_CALLS}"]
    command += [f"--bind-ro={source}:{target}" for source, target in mounts.items()]
    console = folder / "console"
    with console.open("w") as log:
        nspawn = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def find_init():
        assert nspawn.poll() is None, console.read_text()
        with contextlib.suppress(psutil.Error):
            return next((child for child in nspawn.children() if child.name() == "systemd"), None)

    try:
        assert eventually(find_init), console.read_text()
        machine = Machine(find_init().pid)
        state = "systemctl is-system-running"
        assert eventually(
            lambda: machine.run(state, check=False).stdout.strip() in ("running", "degraded"), 120
        ), console.read_text()
        yield machine
    finally:
        if nspawn.poll() is None:
            nspawn.terminate()  # it shuts the machine down
            nspawn.wait(120)
