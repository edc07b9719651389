"""Lists the kinds of kernel work that a model has. Only a fault in one of these stops a start."""

from dataclasses import dataclass, field, replace
from typing import get_args

from appliance.config import Quantization
from appliance.ops.interface import Gate
from appliance.runner.kernel_checks.inputs import WeightKind
from appliance.runner.kernel_checks.layers import AttentionShape
from appliance.runner.kernel_checks.products import Mixture
from appliance.spec import ModelSpec
from appliance.spec.blocks import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerInputSpec,
    MambaSpec,
    MatrixSpec,
    MlpSpec,
    parts,
)
from appliance.spec.drafts.models import Models

WINDOW = 40
MOST_EXPERTS = 40  # This is more than a warp has lanes.


@dataclass(frozen=True)
class Usage:
    hidden_size: int
    vocab_size: int
    matrices: set[WeightKind] = field(default_factory=set)
    embeddings: set[WeightKind] = field(default_factory=set)
    mixtures: set[tuple[Mixture, WeightKind]] = field(default_factory=set)
    attentions: set[AttentionShape] = field(default_factory=set)
    delta_nets: set[tuple[int, int]] = field(default_factory=set)  # (key size, value size)
    mambas: set[tuple[int, int]] = field(default_factory=set)  # (head size, state size)
    gates: set[Gate] = field(default_factory=set)  # No matrix product applies these itself.
    caps_logits: bool = False
    rescored_heads: set[WeightKind] = field(default_factory=set)


def usage_of(models: Models, quantization: Quantization) -> Usage:
    """Returns what the model and its draft use, with `model.quantization` applied."""
    target, draft = models.target, models.draft
    usage = Usage(target.hidden_size, target.vocab_size, caps_logits=bool(target.logit_cap))
    _add_model(usage, target, quantization)
    if draft is not None:
        _add_model(usage, draft, models.draft_quantization(quantization))
    if models.coarse_head():
        usage.matrices.add("int4")
        usage.rescored_heads.update(("16-bit", "int8"))
    return usage


def full_usage(spec: ModelSpec) -> Usage:
    """Returns work for every kernel that there is, beside that of this model."""
    usage = replace(usage_of(Models(spec), "none"), caps_logits=True)
    usage.matrices.update(get_args(WeightKind))
    usage.embeddings.update(("16-bit", "int8"))
    usage.rescored_heads.update(("16-bit", "int8"))
    usage.attentions.update(
        AttentionShape(6, 2, size, window, fp8, sinks=size == 64)
        for size in (64, 128, 256, 512)
        for window, fp8 in ((0, False), (WINDOW, False), (0, True))
    )
    usage.attentions.add(AttentionShape(6, 2, 96, images=True))
    usage.delta_nets.add((128, 128))
    usage.mambas.add((64, 128))
    gelu_forms: tuple[WeightKind, ...] = "16-bit", "int8", "int4", "fp8"
    usage.mixtures.update((Mixture(8, "gelu_tanh"), form) for form in gelu_forms)
    usage.mixtures.add((Mixture(8, "clamped_swiglu", bias=True), "mxfp4"))
    usage.mixtures.add((Mixture(12, "relu2", choice_bias=True), "nvfp4"))
    usage.gates.update(("sigmoid", "relu"))
    return usage


def _add_model(usage: Usage, spec: ModelSpec, quantization: Quantization) -> None:
    def forms_of(matrix: MatrixSpec) -> set[WeightKind]:
        formats = spec.source_formats(matrix, quantization)
        return {form.kind if form else "16-bit" for form in formats}

    if not spec.embedding.borrowed:
        usage.embeddings.update(forms_of(spec.embedding))
    for part in [*parts(spec.blocks), *parts(spec.head or spec.embedding)]:
        if isinstance(part, MatrixSpec):
            usage.matrices.update(forms_of(part))
        elif isinstance(part, ExpertsSpec):
            count, mlp = min(part.count, MOST_EXPERTS), next(part.experts())
            mixture = Mixture(count, part.activation, part.bias, part.choice_bias is not None)
            forms = forms_of(mlp.gate_up) | forms_of(mlp.down)
            usage.mixtures.update((mixture, form) for form in forms)

    for block in spec.blocks:
        match body := block.body:
            case AttentionSpec():
                sizes = body.heads, body.kv_heads, body.head_size
                sinks = bool(body.sinks or body.query_growth)
                window = min(body.window, WINDOW)
                shape = AttentionShape(*sizes, window, body.fp8_cache, sinks)
                usage.attentions.add(shape)
                if spec.vision and (spec.vision.rope_axes or body.bidirectional):
                    usage.attentions.add(shape._replace(images=True))
                if body.gated:
                    usage.gates.add("sigmoid")
            case DeltaNetSpec():
                usage.delta_nets.add((body.key_size, body.value_size))
            case MambaSpec():
                usage.mambas.add((body.head_size, body.state_size))
            case MlpSpec(activation="relu2") | ExpertsSpec(shared=MlpSpec(activation="relu2")):
                usage.gates.add("relu")
            case LayerInputSpec():
                usage.gates.add(body.activation)
