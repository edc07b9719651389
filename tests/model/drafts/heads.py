"""Saves small draft heads under their published tensor names, with their reference logits.

Each `save_*` returns a `Pair`. Its `logits(tokens, known)` are those of DEPTH drafts in a row, when
the target has chosen the tokens before `known` and every draft is right.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import (
    VOCAB_SIZE,
    WINDOW,
    make_config,
    make_model,
    random_tokens,
    randomize,
    save_checkpoint,
    save_model,
)

DEPTH = 3
TOKENS = random_tokens(64, seed=1)
KNOWN = (WINDOW + 9, WINDOW + 9 + DEPTH + 1)  # the known tokens in two consecutive steps
RECORDED = Path(__file__).with_name("eagle3.json")
RECORDED_COLUMNS = slice(0, None, 12)


class Pair(NamedTuple):
    folder: Path
    draft_folder: Path | None
    logits: Callable | None = None
    columns: slice = slice(None)  # the tokens that `logits` covers


def save_smaller(base, family="llama", draft_family="smollm2", **overrides):
    folder = save_checkpoint(base / "model", family)
    draft = make_model(draft_family, **overrides)
    save_checkpoint(base / "draft", draft_family, **overrides)

    @torch.no_grad()
    def logits(tokens, known):
        return draft(torch.tensor([tokens])).logits[0, known - 1 :][:DEPTH, :VOCAB_SIZE]

    return Pair(folder, base / "draft", logits)


def save_mtp(base, family="qwen3_5"):
    target = make_model(family)
    text, config = target.model, target.config
    layer = MtpLayer(config, type(text.layers[-1]), type(text.norm), len(text.layers) - 1)
    randomize(layer, seed=1)
    if family == "glm4_moe":
        prefix = f"model.layers.{len(text.layers)}."
        names = {"mtp_block.": "", "post_norm.": "shared_head.norm."}
    else:
        prefix = "mtp."
        names = {
            "mtp_block.": "layers.0.",
            "enorm.": "pre_fc_norm_embedding.",
            "hnorm.": "pre_fc_norm_hidden.",
            "eh_proj.": "fc.",
            "post_norm.": "norm.",
        }
    folder = save_model(base / "model", make_model(family).bfloat16())
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in layer.state_dict().items():
        for old, new in names.items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        tensors[prefix + name] = tensor.bfloat16()
    save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def logits(tokens, known):
        tokens = torch.tensor([tokens])
        states = text(tokens[:, : known - 1]).last_hidden_state
        for _ in range(DEPTH):
            count = states.shape[1]
            positions, embedded = (
                torch.arange(count)[None],
                text.embed_tokens(tokens[:, 1:][:, :count]),
            )
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            axes = positions.expand(3, 1, -1) if family.startswith("qwen3_5") else positions
            out = layer(embedded, states, text.rotary_emb(states, axes), mask, positions, None)
            states = torch.cat([states, out[:, -1:]], dim=1)
        return target.lm_head(states[0, -DEPTH:])

    return Pair(folder, None, logits)


def save_assistant(base, family="gemma4", **options):
    target = make_model(family)
    layers = make_config(
        family,
        hidden_size=64,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        num_kv_shared_layers=3,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        use_double_wide_mlp=False,
        enable_moe_block=False,
    )
    config = transformers.Gemma4AssistantConfig(
        text_config=layers.to_dict(), backbone_hidden_size=target.config.hidden_size, **options
    )
    assistant = randomize(transformers.Gemma4AssistantForCausalLM(config), seed=1)
    if config.use_ordered_embeddings:
        assistant.masked_embedding.token_ordering.copy_(torch.arange(VOCAB_SIZE).flip(0))
    copy.deepcopy(assistant).bfloat16().save_pretrained(base / "draft")

    @torch.no_grad()
    def logits(tokens, known):
        tokens, found = torch.tensor([tokens]), []
        seen = target.model(tokens[:, : known - 1], return_shared_kv_states=True, use_cache=False)
        state, shared = seen.last_hidden_state[:, -1:], dict(seen.shared_kv_states)
        # The last token has a place in the window too, though it has no KV yet.
        window = (part[:, :, 1 - WINDOW :] for part in shared["sliding_attention"])
        shared["sliding_attention"] = tuple(window)
        for position in range(known - 1, known - 1 + DEPTH):
            embedded = target.model.embed_tokens(tokens[:, position, None])
            out = assistant(
                inputs_embeds=torch.cat([embedded, state], dim=-1),
                position_ids=torch.tensor([[known - 1]]),
                shared_kv_states=shared,
            )
            state = out.last_hidden_state
            found.append(out.logits[0, 0])
        return torch.stack(found)

    return Pair(save_checkpoint(base / "model", family), base / "draft", logits)


def eagle3_tensors(shapes):
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in sorted(shapes.items()):
        noise = torch.randn(shape, generator=generator)
        values = noise * shape[-1] ** -0.5 if len(shape) == 2 else 1 + 0.2 * noise
        tensors[name] = values.bfloat16()
    if "d2t" in shapes:
        (count,) = shapes["d2t"]
        kept = torch.randperm(VOCAB_SIZE, generator=generator)[:count].sort().values
        tensors["d2t"] = kept - torch.arange(count)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), kept)
    return tensors


def save_eagle3(base, variant="plain", *, authors_layout=False):
    """The config, the tensors' names and the logits are what `speculators` gave: see record.py."""
    recorded = json.loads(RECORDED.read_text())[variant]
    config, tensors = recorded["config"], eagle3_tensors(recorded["shapes"])
    if authors_layout:  # one flat config, and no embedding of its own
        config = config["transformer_layer_config"] | {
            "draft_vocab_size": config["draft_vocab_size"]
        }
        tensors = {name.replace("layers.0.", "midlayer."): value for name, value in tensors.items()}
    (base / "draft").mkdir(parents=True)
    (base / "draft/config.json").write_text(json.dumps(config))
    save_file(tensors, base / "draft/model.safetensors")

    def logits(tokens, known):
        assert tokens == TOKENS
        return torch.tensor(recorded["logits"][str(known)])

    folder = save_checkpoint(base / "model", "llama", num_hidden_layers=7)
    return Pair(folder, base / "draft", logits, RECORDED_COLUMNS)
