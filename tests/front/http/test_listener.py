"""Tests addresses, TLS and mutual TLS on real sockets."""

import socket
import ssl

import pytest
import trustme

from appliance.config import ServerConfig
from appliance.errors import ConfigError
from appliance.front.http import connection
from appliance.front.http.listener import load_tls, open_listener
from tests.front.http.rig import Rig, head, post, read_reply
from tests.support.serving import eventually


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(tmp_path, authority):
    files = {name: str(tmp_path / name) for name in ("tls_cert", "tls_key")}
    identity = authority.issue_cert("localhost")
    identity.cert_chain_pems[0].write_to_path(files["tls_cert"])
    identity.private_key_pem.write_to_path(files["tls_key"])
    authority.cert_pem.write_to_path(tmp_path / "ca")
    return files


def secure(rig, authority, identity=None):
    context = ssl.create_default_context()
    context.set_alpn_protocols(["h2", "http/1.1"])
    authority.configure_trust(context)
    if identity:
        identity.configure_cert(context)
    return context.wrap_socket(rig.connect(), server_hostname="localhost")


def ask(rig, authority, identity=None, request=post("/tick")):  # noqa: B008
    with secure(rig, authority, identity) as client:
        assert client.selected_alpn_protocol() == "http/1.1"
        client.sendall(request)
        return read_reply(client)


def test_tls_serves_and_plaintext_does_not(tmp_path, tls, authority):
    with Rig(tmp_path, server=tls) as rig:
        assert ask(rig, authority).text == "tick " * 10
        upload = head("POST /echo", "Content-Length: 9000000") + b" " * 9_000_000
        assert ask(rig, authority, request=upload).status == 401
        assert rig.health() is None
        with secure(rig, authority) as leaver:
            leaver.sendall(post("/wait"))
            assert eventually(lambda: rig.running)
        assert eventually(lambda: not rig.running and not rig.http.connections)


def test_a_stalled_tls_reader_or_handshake_is_cut_off(tmp_path, tls, authority, monkeypatch):
    with Rig(tmp_path, server=tls, limits={"body_seconds": 0.2}) as rig:
        with secure(rig, authority) as client:
            client.sendall(post("/flood"))
            assert eventually(lambda: rig.calls and not rig.http.connections)
        monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 0.1)
        with rig.connect() as silent:
            assert silent.recv(1) == b""


def test_a_client_ca_demands_a_certificate_of_its_own(tmp_path, tls, authority):
    with Rig(tmp_path, server={**tls, "tls_client_ca": str(tmp_path / "ca")}) as rig:
        assert ask(rig, authority, authority.issue_cert("app.test"), post("/echo")).status == 200
        for identity in (None, trustme.CA().issue_cert("app.test")):
            with pytest.raises((ssl.SSLError, ConnectionError)):
                ask(rig, authority, identity)
        assert len(rig.calls) == 1


def test_bad_tls_files_are_named(tmp_path, tls, authority):
    other_key = tmp_path / "other"
    authority.issue_cert("localhost").private_key_pem.write_to_path(other_key)
    for setting, path in [
        ("tls_cert", "/absent"),
        ("tls_key", str(other_key)),
        ("tls_client_ca", str(other_key)),
    ]:
        with pytest.raises(ConfigError, match=f"server.{setting} {path}"):
            load_tls(ServerConfig(**{**tls, setting: path}))


def test_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    with Rig(tmp_path, server={"host": "::1"}) as rig:
        assert rig.call("POST", "/echo", b"six").text == "six"


def test_a_taken_port_is_named_and_is_no_config_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port} .*in use"):
            open_listener(ServerConfig(port=port))
