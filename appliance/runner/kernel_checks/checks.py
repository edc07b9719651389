"""Lists the small runs that check a model's kernels. Each returns tensors to compare."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from appliance.config import CandidateKernel
from appliance.ops.interface import Gate
from appliance.ops.sampling import Draws, Result, Setting
from appliance.runner.kernel_checks import layers, products
from appliance.runner.kernel_checks.inputs import Inputs, WeightKind
from appliance.runner.kernel_checks.layers import CONTEXT, AttentionShape
from appliance.runner.kernel_checks.usage import Usage, full_usage
from appliance.spec import ModelSpec

Check = Callable[[Inputs], list[Tensor]]

# The names of the checks that reach each candidate kernel begin with one of these.
_REACHING: dict[CandidateKernel, tuple[str, ...]] = {
    "streamed_matvec": ("linear", "mix_experts"),
    "pipelined_matmul": ("linear (int", "linear (fp8", "linear (nv", "linear (mx", "mix_experts"),
    "fp8_matmul": ("fp8",),
    "nvfp4_matmul": ("nvfp4",),
    "chunked_attention": ("rope_store",),
    "chunked_delta_net": ("delta_net",),
}


def checks_for(usage: Usage) -> dict[str, Check]:
    """Returns the checks of the default kernels for this work, by name."""
    checks: dict[str, Check] = {"add_norm": partial(_add_norm, width=usage.hidden_size)}
    checks |= {"take": _take, "put": _put}
    for gate in sorted(usage.gates):
        checks[f"gate ({gate})"] = partial(_gate, activation=gate)
    if usage.caps_logits:
        checks["soft_cap"] = _soft_cap
    for form in sorted(usage.matrices):
        checks[f"linear ({form})"] = partial(products.linear, form=form)
    for mixture, form in sorted(usage.mixtures):
        check = partial(products.experts, mixture=mixture, form=form)
        checks[f"mix_experts ({mixture}, {form})"] = check
    for form in sorted(usage.embeddings):
        checks[f"embed ({form})"] = partial(_embed, form=form)
    for form in sorted(usage.rescored_heads):
        checks[f"rescore ({form})"] = partial(_rescore, form=form)
    for shape in sorted(usage.attentions):
        checks[f"rope_store and attend ({shape})"] = partial(layers.attend, shape=shape)
    for sizes in sorted(usage.delta_nets):
        checks["delta_net ({} by {})".format(*sizes)] = partial(layers.delta_net, sizes=sizes)
    for sizes in sorted(usage.mambas):
        checks["mamba ({} by {})".format(*sizes)] = partial(layers.mamba, sizes=sizes)
    checks["sample"] = partial(_sample, vocabulary=usage.vocab_size)
    if usage.attentions:
        shape = min(usage.attentions)._replace(heads=2, kv_heads=1)
        checks["graph replay"] = partial(_replay, shape=shape, form=min(usage.matrices))
    return checks | {"offload and step copies": _copies}


def all_checks(spec: ModelSpec, disabled: Collection[CandidateKernel] = ()) -> dict[str, Check]:
    """Returns the checks of every default kernel, and then those of each candidate."""
    usage = full_usage(spec)
    checks = checks_for(usage)
    for kernel in get_args(CandidateKernel):
        if kernel not in disabled:
            checks |= checks_of(kernel, usage)
    return checks


def checks_of(kernel: CandidateKernel, usage: Usage) -> dict[str, Check]:
    """Returns the checks that reach a candidate kernel, made to use it wherever they can."""
    checks = checks_for(usage)
    checks |= {"fp8 (a scale a row)": partial(products.fp8, groups=1)}
    checks |= {"fp8 (a scale a group)": partial(products.fp8, groups=2)}
    checks |= {"fp8 (experts)": products.fp8_experts, "nvfp4": products.nvfp4}
    return {
        f"{kernel} in {name}": partial(_forced, kernel=kernel, check=check)
        for name, check in checks.items()
        if name.startswith(_REACHING[kernel])
    }


def _forced(given: Inputs, kernel: CandidateKernel, check: Check) -> list[Tensor]:
    if given.device is None or given.device.choices is None:
        return check(given)
    with given.device.choices.forcing(kernel):
        return check(given)


def _add_norm(given: Inputs, width: int) -> list[Tensor]:
    out = given.blank(3, width)
    residual, delta = given.floats(3, width), given.activations(3, width)
    given.ops.add_norm(out, residual, delta, given.norm(width), given.norm(width), 0.5)
    return [out, residual]


def _gate(given: Inputs, activation: Gate) -> list[Tensor]:
    """Gates float32 values into another tensor, and then activations by themselves, in place."""
    out, in_place = given.blank(3, 96), given.activations(3, 96)
    given.ops.gate(out, given.floats(3, 96), given.activations(3, 96), activation)
    given.ops.gate(in_place, in_place, in_place, activation)
    return [out, in_place]


def _soft_cap(given: Inputs) -> list[Tensor]:
    results = [given.floats(2, 64), given.floats(2, 61)]
    for logits in results:
        given.ops.soft_cap(logits, 0.5)
    return results


def _take(given: Inputs) -> list[Tensor]:
    x, rows, columns = given.activations(5, 64), given.blank(3, 64), given.blank(5, 64)
    given.ops.take(rows, x, given.integers([4, 0, 4]))
    given.ops.take_columns(columns, x, given.integers(given.below(64, 64)))
    logits, placed = given.blank(2, 5, torch.float32), given.activations(4, 64)
    given.ops.take_columns(logits, given.floats(2, 3), given.integers([2, -1, 0, -1, 1]))
    given.ops.put_rows(placed, given.integers([3, -1, 0]), x[:3])
    return [rows, columns, logits.exp(), placed]


def _put(given: Inputs) -> list[Tensor]:
    target = given.integers([0] * 5)
    given.ops.put(target, given.integers([3, 1]), given.integers([7, 9]))
    given.ops.add_at(target, given.integers([20, 30]), given.integers([1, -1, -1, 0, 1]))
    return [target]


def _embed(given: Inputs, form: WeightKind) -> list[Tensor]:
    history, batch = given.integers(given.below(60, 1, 9)), given.batch([(2, 6)], padding=1)
    out = given.blank(7, 64, torch.float32)
    given.ops.embed(out, given.ops.pack(given.matrix(50, 64, form)), history, batch, 2.0)
    return [out]


def _rescore(given: Inputs, form: WeightKind) -> list[Tensor]:
    logits, head = given.floats(2, 100), given.ops.pack(given.matrix(100, 64, form))
    given.ops.rescore(logits, given.activations(2, 64), head, 32)
    return [logits]


def _sample(given: Inputs, vocabulary: int) -> list[Tensor]:
    """Samples greedily with logprobs, by top-k and top-p, and with penalties, a bias and a mask."""
    words = torch.zeros(3, Setting.WORDS, dtype=torch.int32)
    floats = words.view(torch.float32)
    floats[:, Setting.TEMPERATURE] = torch.tensor([0, 1, 0.8])
    floats[:, Setting.TOP_P] = torch.tensor([1, 0.9, 0.8])
    floats[:, Setting.REPETITION] = torch.tensor([1, 1, 1.5])
    words[:, Setting.KEY_LOW : Setting.KEY_HIGH + 1] = given.below(2**31 - 1, 3, 2)
    words[:, Setting.LOGPROBS] = torch.tensor([5, -1, -1])
    words[1, Setting.TOP_K] = 20
    words[2, Setting.BIAS_COUNT], words[2, Setting.BIASES] = 1, 1
    floats[2, Setting.BIASES + 1], floats[2, Setting.FREQUENCY] = 3, 0.5
    history = given.integers(given.below(vocabulary, 3, 10))
    draws = Draws(
        rows=given.integers([0, 1, 2]),
        positions=given.integers([3, 5, 8]),
        mask_rows=given.integers([-1, -1, 0]),
        masks=given.integers(given.below(2**31 - 1, 1, -(-vocabulary // 32))),
        results=given.integers(torch.zeros(3, Result.WORDS)),
        scratch=given.blank(3, vocabulary, torch.float32),
    )
    logits = (given.normal(3, vocabulary) * 3).to(given.ops.device)
    given.ops.sample(logits, history, given.integers(words), draws)
    greedy, kept = draws.results[0], given.integers([0, 0, 0])
    drafts = given.integers([-1, -1, -1])
    drafts[0] = greedy[Result.TOKEN]
    given.ops.accept(kept, replace(draws, rows=given.integers([2, 2, 0])), drafts)
    return [
        kept,
        history,
        greedy[Result.TOP_TOKENS : Result.TOP_LOGPROBS],
        greedy[Result.TOP_LOGPROBS :].view(torch.float32),
    ]


def _replay(given: Inputs, shape: AttentionShape, form: WeightKind) -> list[Tensor]:
    """Captures a padded decode step, and replays it on other tokens at other positions."""
    ops, (layer, cache, width) = given.ops, layers.filled_cache(given, shape)
    attended = shape.heads * shape.head_size
    projection = ops.pack(given.matrix(width, 128, form))
    head = ops.pack(given.matrix(40, attended, form))
    x, qkv, out = given.activations(3, 128), given.blank(3, width), given.blank(3, attended)
    logits, batch = given.blank(3, 40, torch.float32), given.batch([(5, 1)], padding=2)

    def step() -> None:
        ops.linear(qkv, x, projection)
        ops.rope_store(qkv, layer, cache, batch)
        ops.attend(out, qkv, layer, cache, batch)
        ops.linear(logits, out, head)

    replay = given.capture(step)
    later = given.batch([(CONTEXT, 1), (70, 1)], padding=1)
    for field in ("rows", "offsets", "lengths", "token_rows", "positions"):
        getattr(batch, field).copy_(getattr(later, field))
    x.copy_(given.activations(3, 128))
    replay()
    return [logits.cpu()]  # It is read while the graph and its tensors still exist.


def _copies(given: Inputs) -> list[Tensor]:
    """Copies to the host and back, first on the offload streams and then as a step does."""
    source = given.integers(given.below(2**31 - 1, 1 << 12)).view(torch.uint8)
    if (device := given.device) is None:
        return [source]
    hosts = device.host_buffer(2 * len(source)).chunk(2)
    loaded, target = device.device_buffer(2 * len(source)).chunk(2)
    device.to_host.wait(device.compute.record())
    device.to_host.copy(hosts[0], source)
    device.from_host.wait(device.to_host.record())
    device.from_host.copy(loaded, hosts[0])
    device.compute.wait(device.from_host.record())
    device.compute.copy(hosts[1], loaded)
    device.compute.copy(target, hosts[1])
    return [target]
