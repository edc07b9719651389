"""Quantizes a trained model with each quantizer, for `benchmarks.perplexity --compressed`.

It runs in an environment of its own, which has the quantizers. Beside each checkpoint it saves the
weights that the same tool dequantizes from it.
"""

import argparse
import os
import shutil
from copy import deepcopy
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from transformers import AutoTokenizer

from benchmarks.folders import model_folder
from tests.model.loader.make_exported import (
    MIXTURE,
    autoround,
    llmcompressor,
    modelopt,
    with_weights_of,
)
from tests.support.checkpoints import load_model

GROUP = 64  # 128 does not divide the hidden size of SmolLM2-135M
CALIBRATION = [text[:1000] for text in list(topics.values())[-4:]]  # none of it is scored


def gptqmodel(source, folder, **settings):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # with two cores it would start too few
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=GROUP, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(CALIBRATION, backend=BACKEND.TORCH)
    model.save(str(folder))
    packed = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH)
    return with_weights_of(packed.model, load_model(source))


def autoawq(source, folder):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    search = AwqQuantizer._compute_best_scale

    def search_with_a_backup(quantizer, x, w_mean, x_mean, module, *rest):
        """AutoAWQ backs weights up by moving them to the CPU, which on a CPU copies nothing."""
        with mock.patch.object(module, "state_dict", return_value=deepcopy(module.state_dict())):
            return search(quantizer, x, w_mean, x_mean, module, *rest)

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"}
    tokenizer = AutoTokenizer.from_pretrained(source)
    options = {"max_calib_seq_len": 64, "max_calib_samples": 2, "apply_clip": False}
    with mock.patch.object(AwqQuantizer, "_compute_best_scale", search_with_a_backup):
        model.quantize(tokenizer, settings, [text[:200] for text in CALIBRATION], **options)
    model.save_quantized(str(folder))
    values = model.model.state_dict()
    for name, module in model.model.named_modules():
        if isinstance(module, WQLinear_GEMM):
            packed = module.qweight, module.qzeros, module.scales.float()
            values[f"{name}.weight"] = dequantize_gemm(*packed, 4, GROUP).T
    plain = load_model(source)
    plain.load_state_dict({name: values[name] for name in plain.state_dict()})
    return plain


BUILDS = {
    **{
        f"llmcompressor-{scheme}": partial(llmcompressor, schemes={scheme: ["Linear"]})
        for scheme in ("NVFP4", "MXFP4", "W4A16", "W8A8", "W8A16")
    },
    "llmcompressor-mixture": partial(llmcompressor, schemes=MIXTURE),
    "modelopt-NVFP4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "autoround-int4": partial(autoround, group_size=GROUP),
    "autoround-int8": partial(autoround, group_size=GROUP, bits=8),
    "gptqmodel-int4": partial(gptqmodel, bits=4),
    "gptqmodel-int4-zeros-act-order": partial(gptqmodel, bits=4, sym=False, desc_act=True),
    "autoawq-int4": autoawq,
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("builds", nargs="*", metavar="BUILD", help=f"of {', '.join(BUILDS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    source = Path(model_folder(options.model))
    for name in options.builds or BUILDS:
        folder, plain = options.folder / name, load_model(source)
        values = BUILDS[name](source, folder).state_dict()
        plain.load_state_dict({key: values[key] for key in plain.state_dict()})
        plain.save_pretrained(folder / "dequantized")
        for path in source.glob("tokenizer*.json"):
            if not (folder / path.name).exists():  # the tool's own copy is part of the test
                shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    main()
