"""What a start checks and warns of: the limit on open files, and exposed keys."""

import contextlib
import resource
import stat

import structlog
from msgspec.structs import replace

from appliance.config import LimitsConfig
from appliance.front.http.connection import SPARE_CONNECTIONS
from appliance.front.tenancy.keys import KeyRing

OPEN_FILES = 65_535
_OWN_FILES = 64  # the descriptors that the front needs for everything but clients

_log = structlog.get_logger()


def raise_file_limit(limits: LimitsConfig) -> tuple[LimitsConfig, int]:
    """Returns the limits that the descriptors allow, and how many descriptors clients may take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserve = SPARE_CONNECTIONS + _OWN_FILES
    wanted = max(OPEN_FILES, limits.max_connections + reserve)
    soft = max(soft, min(wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    connections = min(limits.max_connections, max(soft - reserve, soft // 4))
    if soft < wanted:
        _log.warning("open_file_limit_low", limit=soft, wanted=wanted, max_connections=connections)
    return replace(limits, max_connections=connections), max(soft - _OWN_FILES, soft // 3)


def warn_of_exposure(keys: KeyRing, url: str, *, is_unencrypted: bool) -> None:
    has_secrets = any(key.is_plain for key in keys.keys)
    with contextlib.suppress(OSError):
        if keys.path and has_secrets and keys.path.stat().st_mode & stat.S_IROTH:
            _log.warning("key_file_exposed", path=str(keys.path), advice="chmod o-r")
    if is_unencrypted:
        advice = (
            "keys and prompts cross the network unencrypted; set server.tls_cert and "
            "server.tls_key, unless a proxy ends TLS and the network behind it is trusted"
        )
        _log.warning("plain_http_exposed", url=url, advice=advice)
