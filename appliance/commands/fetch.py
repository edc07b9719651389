"""`appliance fetch`: downloads a model into a folder, and writes its checksums."""

from pathlib import Path

from appliance.commands.terminal import plain_log
from appliance.hub.checksums import SUMS_FILE
from appliance.hub.fetching import fetch_revision


@plain_log()
def run(hub_id: str, folder: Path, revision: str | None) -> int:
    names = fetch_revision(hub_id, folder, revision)
    print(f"{len(names)} files of {hub_id} are in {folder}, and listed in its {SUMS_FILE}.")
    return 0
