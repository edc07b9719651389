"""Keys are added, listed and revoked without harm to the rest of their file."""

import contextlib
import hashlib
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from appliance.commands.keys import add_key, list_keys, revoke
from appliance.errors import ConfigError
from appliance.front.tenancy.keys import KeyRing, read_keys

OLD, NEW, OTHER = (f"{word}-0123456789abcdef" for word in ("old", "new", "other"))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "keys"
    path.write_text(f"web:{OLD}\nweb:{NEW}\nbatch:{OTHER}  # id=nightly\n")
    return path


def name_of(path, secret):
    key = KeyRing(path).identify(secret.encode())
    return key and key.name


def test_keygen_makes_a_private_file_that_holds_only_a_digest(tmp_path):
    path = tmp_path / "new" / "keys"
    secret = add_key(path, "web")
    assert name_of(path, secret) == "web"
    assert (path.stat().st_mode & 0o777, secret in path.read_text()) == (0o600, False)


def test_keygen_keeps_an_existing_file_and_a_name_may_have_two_secrets(path):
    path.write_text(f"web:{OLD}")
    path.chmod(0o640)
    before = path.stat()
    secret = add_key(path, "web")
    assert [name_of(path, OLD), name_of(path, secret)] == ["web", "web"]
    assert path.stat()[:2] == before[:2]  # the mode and the inode, and so the owner too


@pytest.mark.parametrize(
    ("name", "data"), [("a:b", b""), ("", b""), ("web", b"short\n"), ("web", OLD.encode("utf-16"))]
)
def test_keygen_never_adds_a_key_that_would_not_work(path, name, data):
    path.write_bytes(data)
    with pytest.raises(ConfigError):
        add_key(path, name)
    assert path.read_bytes() == data


def test_the_list_shows_names_and_ids_and_nothing_of_a_secret(path, capsys):
    assert list_keys(path) == 0
    assert capsys.readouterr().out.splitlines() == [
        "NAME   ID        LINE  STORED AS",
        "web    web/1of2  1     plain text",
        "web    web/2of2  2     plain text",
        "batch  nightly   3     plain text",
    ]


def test_an_id_from_keygen_outlasts_the_revocation_of_the_secret_before_it(tmp_path):
    path = tmp_path / "keys"
    secrets = [add_key(path, "web") for _ in range(2)]
    old, new = (key.id for key in read_keys(path))
    assert revoke(old, path) == 0
    assert [key.id for key in read_keys(path)] == [new]
    assert [name_of(path, secret) for secret in secrets] == [None, "web"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_revoking_removes_every_line_of_the_secret_and_keeps_all_other_bytes(path, line_end):
    digest = hashlib.sha256(OLD.encode()).hexdigest()
    kept = ["# Ren\u00e9e's\x0c\u2028keys", "", f"\u00a0batch : {OTHER} \t"]
    lines = [f"web:{OLD}", kept[0], f"web:sha256:{digest} # again", *kept[1:]]
    path.write_bytes(line_end.join(lines).encode("utf-8-sig"))
    assert revoke("web", path) == 0
    assert path.read_bytes() == line_end.join(kept).encode("utf-8-sig")


def test_revoking_keeps_the_owner_the_mode_the_acl_and_a_symbolic_link(path):
    path.chmod(0o640)
    if os.getuid() == 0:
        os.chown(path, 1234, 5678)
    entries = [(0x01, 6, -1), (0x02, 4, os.getuid()), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    with contextlib.suppress(OSError):  # not every file system has ACLs
        os.setxattr(path, "system.posix_acl_access", acl)

    def access():
        status = path.stat()
        attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
        return status.st_mode, status.st_uid, status.st_gid, attributes

    before, link = access(), path.with_name("link")
    link.symlink_to(path)
    assert revoke("nightly", link) == 0
    assert (access(), link.is_symlink(), name_of(path, OTHER)) == (before, True, None)


@pytest.mark.parametrize(
    ("wanted", "said"), [("web", "web/1of2, web/2of2"), ("absent", "no key"), (OLD, "no key")]
)
def test_an_ambiguous_or_unknown_name_revokes_nothing(path, capsys, wanted, said):
    before = path.read_bytes()
    assert revoke(wanted, path) == 1
    message = capsys.readouterr().err
    assert (said in message, OLD in message, path.read_bytes()) == (True, False, before)


def test_revoking_an_id_twice_spares_the_secret_that_moved_up(path):
    assert [revoke("web/1of2", path), revoke("web/1of2", path)] == [0, 1]
    assert [name_of(path, OLD), name_of(path, NEW)] == [None, "web"]


def test_the_last_key_can_be_revoked_and_the_command_says_what_follows(path, capsys):
    path.write_text(f"web:{OLD}\n")
    assert (revoke("web", path), path.read_text()) == (0, "")
    assert "last key" in capsys.readouterr().err
    assert list_keys(path) == 0
    assert "holds no key" in capsys.readouterr().err


def test_a_revocation_that_cannot_be_completed_changes_nothing(path):
    before = path.read_bytes()
    full_disk = mock.patch("os.fsync", side_effect=OSError(28, "No space left"))
    with full_disk, pytest.raises(ConfigError, match="No space left"):
        revoke("batch", path)
    assert list(path.parent.iterdir()) == [path]
    path.with_name("copy").hardlink_to(path)
    with pytest.raises(ConfigError, match="hard link"):
        revoke("batch", path)
    assert path.read_bytes() == before
    with pytest.raises(ConfigError, match="No such file"):
        revoke("batch", path.with_name("absent"))


def test_concurrent_commands_lose_no_key_and_bring_none_back(tmp_path):
    path = tmp_path / "keys"
    for number in range(20):
        add_key(path, f"old{number}")
    with ThreadPoolExecutor(8) as pool:
        jobs = [
            (pool.submit(revoke, f"old{n}", path), pool.submit(add_key, path, f"new{n}"))
            for n in range(20)
        ]
    assert [revoked.result() for revoked, _ in jobs] == [0] * 20
    assert {key.name for key in read_keys(path)} == {f"new{number}" for number in range(20)}
