"""`appliance fetch`: downloads a model into a folder, and writes its checksums."""

from pathlib import Path

from appliance.hub.fetching import fetch_revision
from appliance.hub.source import SUMS_FILE


def run(hub_id: str, folder: Path, revision: str | None) -> int:
    names = fetch_revision(hub_id, folder, revision)
    print(f"{len(names)} files of {hub_id} are in {folder}, and listed in its {SUMS_FILE}.")
    return 0
