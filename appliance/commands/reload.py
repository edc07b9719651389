"""`appliance reload`: makes a running server reload, and fails if the reload does."""

from appliance.front.service.reload_request import request_reload


def run(pid: int) -> int:
    request_reload(pid)
    return 0
