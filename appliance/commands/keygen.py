"""`appliance keygen`: prints a new secret once, and appends its digest to the key file."""

import sys
from pathlib import Path

from appliance.commands.keys import add_key


def run(name: str, keys_file: Path) -> int:
    print(add_key(keys_file, name))
    if sys.stdout.isatty():
        print("It is shown only once. A running server takes it on SIGHUP.", file=sys.stderr)
    return 0
