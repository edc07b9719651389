"""The memory plans of published models, made from their shapes alone."""

import tempfile
from pathlib import Path

from benchmarks.capacity import plan_for
from tests.spec.published import write_config

GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
MODELS = ("Qwen3.5-27B", "Qwen3.5-35B-A3B", "gemma-4-31B", "Nemotron-3-Nano", "gpt-oss-20b")


def plan(name, card, quantization="fp8", outer=None, cache=None):
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), name, outer=outer)
        return plan_for(folder, card, quantization, cache)
