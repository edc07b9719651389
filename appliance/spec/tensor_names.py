"""Maps the names that checkpoints give their tensors to the ones that specs use, and back."""

import math
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from appliance.spec.safetensors import Stored

# Checkpoints keep the language model under one of these. transformers 5.5 wrote the first two.
_PREFIXES = (
    "model.language_model.language_model.language_model.",
    "model.language_model.language_model.",
    "model.language_model.",
    "model.text_model.",
    "language_model.model.",
    "language_model.",
    "backbone.",
    "model.",
    "",
)
_ENCODER = re.compile(
    r"(visual|vision_(tower|model|embedder|adapter|projection)|embed_vision|connector"
    r"|multi_modal_projector)\."
)
# These are never read: audio encoders, SigLIP's pooling head, and the tables that we compute.
_SKIPPED = re.compile(
    r"(audio_tower|embed_audio|vision_tower\.head)\."
    r"|.*rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)$"
)
# Each key is part of a name in published checkpoints, and its value is what specs have there.
_RENAMED = {
    "block_sparse_moe.input_linear": "block_sparse_moe.experts.gate_up_proj",  # Granite
    "block_sparse_moe.output_linear": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer": "block_sparse_moe.router",
    ".moe.experts": ".experts",  # NVFP4 builds of Gemma 4
    "vision_tower.vision_model.": "vision_tower.",  # Gemma 3
    "embed_vision.patch_": "vision_embedder.patch_",  # the unified Gemma 4 inside transformers
    "embed_vision.pos_": "vision_embedder.pos_",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)")
_STACK = re.compile(r"((?:gate_up|up|down)_proj)(?:[._](\w+))?")
# This maps the suffix of a stack's name to the name of the same tensor in a single module.
_STACK_PARTS = {
    None: "weight",
    "blocks": "weight_packed",
    "scale": "weight_scale",
    "scales": "weight_scale",
    "scale_inv": "weight_scale_inv",
}


def canonical(name: str) -> str | None:
    """Returns the name that specs use for a tensor, or None for a tensor that is never read."""
    name = name.removeprefix(next(prefix for prefix in _PREFIXES if name.startswith(prefix)))
    for published, ours in _RENAMED.items():
        name = name.replace(published, ours)
    if name == "embedding.weight":  # transformers 5.5 saved Nemotron's table under this name
        return "embeddings.weight"
    return None if _SKIPPED.match(name) else name


def is_of_encoder(name: str) -> bool:
    """Returns whether the tensor with this canonical name belongs to a vision encoder."""
    return _ENCODER.match(name) is not None


def spellings(module: str) -> set[str]:
    """Returns the names that a config may use for a module, including an expert's stack."""
    names = {module}
    if expert := _EXPERT.fullmatch(module):
        stack, projection = expert.groups()
        fused = "down_proj" if projection == "down_proj" else "gate_up_proj"
        names |= {stack, f"{stack}.{projection}", f"{stack}.{fused}"}
    names |= {name.replace(ours, other) for name in names for other, ours in _RENAMED.items()}
    return {prefix + name for prefix in _PREFIXES for name in names}


def unstack(
    stacks: Mapping[str, Stored], count: int, *, first_outputs: int, down_outputs: int
) -> Iterator[tuple[str, dict[str, Stored]]]:
    """Cuts up the tensors that hold a projection of all `count` experts of a layer.

    Yields each tensor's name and its pieces by name. Names are relative to the experts' module.
    """
    found = {name: match for name in stacks if (match := _STACK.fullmatch(name))}
    # gpt-oss and Qwen3-VL have `[experts, inputs, outputs]`. One of the two matrices may be square.
    shapes = [
        (stacks[name].shape, down_outputs if match[1] == "down_proj" else first_outputs)
        for name, match in found.items()
        if match[2] in (None, "weight") and len(stacks[name].shape) == 3
    ]
    transposed = all(shape[2] == outputs for shape, outputs in shapes) and any(
        shape[1] != outputs for shape, outputs in shapes
    )
    for name, match in found.items():
        stored, part = stacks[name], _STACK_PARTS.get(match[2], match[2])
        if stored.shape[:1] == (count,):
            shape, step = stored.shape[1:], stored.size // count
        elif math.prod(stored.shape) == 1:  # one scale for all of them
            shape, step = (), 0
        else:
            continue
        if match[2] == "blocks" and len(shape) == 3:  # [outputs, groups, the bytes of a group]
            shape = (shape[0], shape[1] * shape[2])
        flipped = transposed and len(shape) == 2
        piece = replace(stored, shape=shape[::-1] if flipped else shape, transposed=flipped)
        yield (
            name,
            {
                f"{index}.{match[1]}.{part}": replace(
                    piece, name=f"{stored.name}[{index}]", offset=stored.offset + index * step
                )
                for index in range(count)
            },
        )
