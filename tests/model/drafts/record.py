"""Records eagle3.json: what the `speculators` package makes of small random EAGLE-3 heads.

pip install speculators==0.9.0
TORCH_COMPILE_DISABLE=1 python -m tests.model.drafts.record
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals import GreedyTokenProposalConfig

from tests.model.drafts.heads import (
    DEPTH,
    KNOWN,
    RECORDED,
    RECORDED_COLUMNS,
    TOKENS,
    eagle3_tensors,
)
from tests.support.checkpoints import VOCAB_SIZE, make_config, make_model

TAPPED = "eagle_aux_hidden_state_layer_ids"
# The family and the count of its layers, and the head's own settings.
VARIANTS = {
    "plain": ("llama", 1, {"draft_vocab_size": 160}),
    "normed": ("llama", 1, {"norm_before_residual": True, "norm_before_fc": True}),
    "deep": ("qwen3", 2, {"fc_norm": True, "norm_output": True, TAPPED: [1, 6]}),
}


@torch.no_grad()
def record(family, layers, options):
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=make_config(
            family, num_hidden_layers=layers, attn_implementation="eager"
        ),
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
        ),
        **{"draft_vocab_size": VOCAB_SIZE} | options,
    )
    head = Eagle3DraftModel(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        head.save_pretrained(folder)
        saved = json.loads(Path(folder, "config.json").read_text())
        shapes = {k: list(v.shape) for k, v in load_file(f"{folder}/model.safetensors").items()}
    tensors = eagle3_tensors(shapes)
    target, tokens = make_model("llama", num_hidden_layers=7), torch.tensor([TOKENS])
    borrowed = {"embed_tokens.weight": target.model.embed_tokens.weight}
    borrowed["lm_head.weight"] = target.lm_head.weight
    missing, unexpected = head.load_state_dict(borrowed | tensors, strict=False)
    assert not unexpected
    assert all(name.startswith("verifier_") for name in missing), missing

    inputs = target(tokens, output_hidden_states=True).hidden_states
    states = torch.cat([inputs[layer] for layer in options.get(TAPPED, [2, 3, 4])], dim=-1)
    steps = []
    head.lm_head.register_forward_hook(lambda module, x, logits: steps.append(logits[0]))
    head(states[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=DEPTH)
    logits = torch.full((DEPTH, len(TOKENS) - 1, VOCAB_SIZE), -torch.inf)
    logits[..., tensors.get("t2d", slice(None))] = torch.stack(steps)
    rounded = logits[..., RECORDED_COLUMNS].double().round(decimals=4)
    return {
        "config": saved,
        "shapes": shapes,
        "logits": {known: rounded[:, known - 2].tolist() for known in KNOWN},
    }


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(record(*variant))}' for name, variant in VARIANTS.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
