"""Eviction is LRU over both tiers, as the replay of a trace in Mooncake's format shows."""

import gzip
import json
from random import Random

import pytest

from benchmarks.replay import hit_rates, read_trace


def write_trace(path):
    """Forty conversations that begin alike take turns at random, and grow."""
    random, lines = Random(0), []
    conversations = [[0, 1000 * number] for number in range(1, 41)]
    for turn in range(400):
        blocks = random.choice(conversations)
        blocks += range(blocks[-1] + 1, blocks[-1] + random.randint(2, 5))
        length = 512 * len(blocks) + 100
        lines.append(
            {"timestamp": 900 * turn, "input_length": length, "hash_ids": [*blocks, -turn]}
        )
    with gzip.open(path, "wt") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path


@pytest.mark.parametrize(("host_share", "runway_cost"), [(0, 0.005), (0.5, 0.04), (0.8, 0.04)])
def test_the_engine_hits_as_lru_does_but_for_its_runway(tmp_path, host_share, runway_cost):
    requests = read_trace(write_trace(tmp_path / "trace.jsonl.gz"))
    lru, engine, optimum = hit_rates(requests, 400 * 512, host_share)
    assert 0.3 < lru < optimum - 0.1
    assert lru - runway_cost <= engine <= optimum


def test_a_line_that_is_no_request_is_named(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text('\n{"timestamp": 0, "hash_ids": []}\n')
    with pytest.raises(ValueError, match=r"line 2: .*input_length"):
        read_trace(trace)
