"""Checkpoints that quantization tools wrote, each with the logprobs that its own tool gives."""

import json
from pathlib import Path

import torch

from tests.model.driver import Driver

PACKED = Path(__file__).with_name("packed")  # make_packed.py and make_exported.py write these


def assert_as_expected(folder, ops=None, tolerance=6e-3):
    expected = json.loads((folder / "expected.json").read_text())
    got = Driver(folder, ops).logprobs(expected["tokens"], cuts=(4, 5))
    torch.testing.assert_close(got, torch.tensor(expected["logprobs"]), atol=tolerance, rtol=0)
