"""Opens the listening socket or takes it over from systemd, and loads the TLS settings."""

import errno
import ipaddress
import os
import socket
import ssl
from pathlib import Path

from appliance.config import ServerConfig
from appliance.errors import ConfigError

BACKLOG = 4096
_FIRST_PASSED_DESCRIPTOR = 3


def open_listener(config: ServerConfig) -> socket.socket:
    """Raises ConfigError for an address that cannot work, and OSError for one that is taken."""
    count = os.environ.pop("LISTEN_FDS", None)
    if count is not None and os.environ.pop("LISTEN_PID", None) == str(os.getpid()):
        return _adopt(count)
    where = f"{config.host} port {config.port} (server.host, server.port)"
    try:
        addresses = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, *_, address = addresses[0]
        both = config.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {where}: {error}") from None
    except OSError as error:
        message = f"cannot listen on {where}: {os.strerror(error.errno or 0)}"
        # These two may be temporary: another process may end, or an interface may come up.
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            raise OSError(message) from None
        raise ConfigError(message) from None


def _adopt(count: str) -> socket.socket:
    if count != "1":
        raise ConfigError(f"the socket unit passed {count} sockets; give it one ListenStream=")
    listener = socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR)
    listener.set_inheritable(False)
    if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        raise ConfigError("the socket unit must use ListenStream= and Accept=no")
    return listener


def describe(listener: socket.socket, secure: bool) -> str:
    address = listener.getsockname()
    if listener.family == socket.AF_UNIX:
        return f"unix:{os.fsdecode(address)}"
    host = f"[{address[0]}]" if listener.family == socket.AF_INET6 else address[0]
    return f"{'https' if secure else 'http'}://{host}:{address[1]}"


def is_beyond_loopback(listener: socket.socket) -> bool:
    """Returns whether other hosts may be able to connect to it."""
    if listener.family == socket.AF_UNIX:
        return False
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def load_tls(config: ServerConfig) -> ssl.SSLContext | None:
    if config.tls_cert is None:
        return None
    for setting in ("tls_cert", "tls_key", "tls_client_ca"):
        if path := getattr(config, setting):
            try:
                Path(path).open("rb").close()
            except OSError as error:
                raise ConfigError(
                    f"cannot read server.{setting} {path}: {error.strerror}"
                ) from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(config.tls_cert, config.tls_key, password=_refuse_password)
    except ssl.SSLError as error:
        raise ConfigError(
            f"server.tls_cert {config.tls_cert} and server.tls_key {config.tls_key} are not a PEM "
            f"certificate and its key ({error.reason or 'unreadable'})"
        ) from None
    if config.tls_client_ca:
        try:
            context.load_verify_locations(config.tls_client_ca)
        except ssl.SSLError:
            path = config.tls_client_ca
            raise ConfigError(f"server.tls_client_ca {path} holds no PEM certificate") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _refuse_password() -> bytes:
    """Without this callback, OpenSSL would wait for a password on the terminal."""
    raise ConfigError("server.tls_key is encrypted; store it without a passphrase")
