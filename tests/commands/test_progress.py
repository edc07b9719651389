"""Tests how progress is drawn on a terminal and thinned in a log."""

import pytest
from structlog import DropEvent

from appliance.system import progress
from appliance.system.progress import ProgressRenderer


def shown(events, *, on_terminal):
    renderer = ProgressRenderer(lambda *arguments: arguments[-1], on_terminal=on_terminal)
    for event in events:
        try:
            yield renderer(None, "info", event)
        except DropEvent:
            continue


def loading(share):
    return {"event": "weights_loading", "share": share, "total_mib": 15_360}


@pytest.mark.parametrize("columns", [20, 60, 200])
def test_a_bar_replaces_only_its_own_last_line_and_never_wraps(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    events = [loading(0.1), loading(0.2), {"event": "other"}, loading(0.5), loading(1), loading(0)]
    lines = list(shown(events, on_terminal=True))
    assert lines.pop(2) == {"event": "other"}
    assert [line.startswith("\x1b") for line in lines] == [False, True, False, True, False]
    assert all(len(line.removeprefix("\x1b[F\x1b[K")) < columns for line in lines)
    assert lines[2].endswith(" 50% of 15.0 GiB") or columns == 20


def test_a_log_gets_a_share_every_five_seconds_and_at_the_end(monkeypatch):
    def events():
        for step in range(1, 49):
            monkeypatch.setattr(progress.time, "monotonic", lambda step=step: step / 4)
            yield loading(step / 48)

    monkeypatch.setattr(progress.time, "monotonic", lambda: 0)
    shares = [event["share"] for event in shown(events(), on_terminal=False)]
    assert shares == [20 / 48, 40 / 48, 1]
