"""The key file is read in every form that it may be saved in, and each secret gets an id."""

import hashlib
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from appliance.commands.keys import add_key
from appliance.errors import ConfigError
from appliance.front.tenancy.keys import KeyRing, listed_digests, parse_keys

PLAIN, HASHED, BARE = "plain-0123456789abcdef", "hashed-0123456789abcdef", "YmFyZS1zZWNyZXQ+/0=="
DIGEST = hashlib.sha256(HASHED.encode()).hexdigest()
TEXT = f"# our keys\nweb:{PLAIN}\nbatch:sha256:{DIGEST}\n{BARE}\n"


def ring_of(tmp_path, data):
    path = tmp_path / "keys"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return KeyRing(path)


def names_of(ring, *secrets):
    return [key and key.name for key in (ring.identify(secret.encode()) for secret in secrets)]


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.rstrip(),
        "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \t\n\u00a0 ").replace(":", " : "),
        TEXT.replace("\n", "  # until: May\n"),
        TEXT.replace(f"sha256:{DIGEST}", f"SHA256:{DIGEST.upper()}"),
        TEXT + TEXT,
    ],
)
def test_every_form_of_a_file_gives_the_same_keys(tmp_path, data):
    ring = ring_of(tmp_path, data)
    secrets = (PLAIN, HASHED, BARE, DIGEST, "")
    names = names_of(ring, *secrets)
    assert names == ["web", "batch", parse_keys([BARE])[0].name, None, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("web:hunter2", "too short"),
        ("web:", "too short"),
        (f"web {PLAIN}", "no spaces"),
        (f'web:"{PLAIN}"', "without quotes"),
        (f"web:sha256:{PLAIN}", "64 hexadecimal"),
        (f"web:md5:{PLAIN}", "NAME:SECRET"),
        (f":{PLAIN}", "name"),
        (f"other:{HASHED}", "another name"),
        (f"web:sha256:{hashlib.sha256(b'').hexdigest()}", "empty secret"),
    ],
)
def test_a_bad_line_is_named_and_never_quoted(tmp_path, line, cause):
    with pytest.raises(ConfigError, match=f"keys, line 2: .*{cause}") as error:
        ring_of(tmp_path, f"batch:sha256:{DIGEST}\n{line}\n")
    assert not re.search("0123456789|hunter2", str(error.value))


def test_a_digest_with_no_name_is_not_taken_for_a_secret(tmp_path):
    ring = ring_of(tmp_path, f"sha256:{DIGEST}")
    assert ring.identify(HASHED.encode())
    assert not ring.identify(DIGEST.encode())


@pytest.mark.parametrize("broken", ["", "# none\n", "short\n", TEXT.encode("utf-16"), b"\0" * 64])
def test_a_file_with_no_sound_key_is_refused(tmp_path, broken):
    with pytest.raises(ConfigError):
        ring_of(tmp_path, broken)


@pytest.mark.parametrize(
    "fault",
    [
        b"third:short",
        b"# Ren\xe9e's",
        b"\0\0",
        f"other:{PLAIN}".encode(),
        f"// batch:sha256:{DIGEST}".encode(),
        f"revoked {BARE}".encode(),
    ],
)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_broken_file_revokes_what_it_no_longer_lists_and_adds_nothing(tmp_path, fault, line_end):
    ring, new = ring_of(tmp_path, TEXT), "new-0123456789abcdef"
    lines = [f"\ufeffweb:{PLAIN}".encode(), fault, f"new:{new}".encode()]
    ring.path.write_bytes(line_end.join(lines))
    with pytest.raises(ConfigError):
        KeyRing(ring.path)
    assert "batch" in ring.keep_only(listed_digests(ring.path))
    names = names_of(ring, PLAIN, HASHED, BARE, new)
    assert names == ["web", None, None, None]


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "cause"),
    [(0o602, 0o700, "can write"), (0o600, 0o777, "can replace"), (0o664, 0o1777, None)],
)
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_file_that_anyone_can_write_or_replace_is_refused(
    tmp_path, file_mode, folder_mode, cause, is_linked
):
    folder = tmp_path / "folder"
    folder.mkdir()
    path = ring_of(folder, TEXT).path
    path.chmod(file_mode)
    folder.chmod(folder_mode)
    if is_linked:
        (tmp_path / "link").symlink_to(path)
        path = tmp_path / "link"
    for use in (KeyRing, lambda path: add_key(path, "web")):
        if cause is None:
            assert use(path)
        else:
            with pytest.raises(ConfigError, match=f"anyone {cause}.*chmod o-w"):
                use(path)


@pytest.mark.parametrize(
    ("comments", "ids"),
    [
        (("", ""), ["web/1of2", "web/2of2"]),
        (("", "  # id=3fa9c2d1"), ["web/1of1", "3fa9c2d1"]),
        ((" #id=laptop until May", " # valid=1"), ["laptop", "web/1of1"]),
        ((" # id=copied", " # id=copied"), ["web/1of2", "web/2of2"]),
        ((" # id=web", " # id=a/b"), ["web/1of2", "web/2of2"]),
    ],
)
def test_ids_are_distinct_and_do_not_depend_on_the_secrets(comments, ids):
    for secrets in ((PLAIN, f"sha256:{DIGEST}"), (BARE, "password-password")):
        lines = [f"web:{secret}{note}" for secret, note in zip(secrets, comments, strict=True)]
        assert [key.id for key in parse_keys(lines)] == ids


PIECES = st.sampled_from([":", "#", " ", "\n", "\r", "sha256", "web", PLAIN, DIGEST, "\ufeff"])


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(PIECES.map(str.encode) | st.binary(max_size=3), max_size=12).map(b"".join))
@example(b"\xff\xfe\x00\xd8")
def test_any_bytes_give_keys_or_one_line_without_a_secret(tmp_path_factory, data):
    try:
        ring, message = ring_of(tmp_path_factory.getbasetemp(), data), ""
    except ConfigError as error:
        ring, message = None, str(error)
    assert "\n" not in message
    assert PLAIN not in message
    if ring:
        assert ring.keys
        assert not ring.identify(b"")
        assert all(key.name.isprintable() for key in ring.keys)
