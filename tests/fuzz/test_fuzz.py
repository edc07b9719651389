"""A short run of the fuzzer, with one round of each family. `make fuzz` runs every kind."""

import pytest

from tests.fuzz.run import Fuzzer, fuzzed_server, fuzzed_vision_server

ROUNDS = [
    (1, "grammar: rule chain"),
    (1, "grammar: slow second mask"),
    (1, "regex: folded classes"),
    (1, "schema: enum"),
    (1, "tools: lookaheads"),
    (1, "echoes"),
    (1, "items"),
    (1, "stored_history"),
]


@pytest.fixture(scope="module")
def fuzzer():
    with fuzzed_server() as server:
        yield Fuzzer(server, most_connections=16, crowd_seconds=0.6)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "kind"), ROUNDS)
def test_a_costly_request_stays_within_its_bounds(fuzzer, seed, kind):
    fuzzer.run(seed, kind)  # This asserts every bound.


@pytest.mark.slow
def test_costly_images_stay_within_their_bounds():
    with fuzzed_vision_server() as server:
        fuzzer = Fuzzer(server, most_connections=4, crowd_seconds=0.6)
        for kind in ("image: too many pixels", "image: thin", "image: damaged"):
            fuzzer.run(1, kind)
