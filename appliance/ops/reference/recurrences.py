"""The reference implementation of the recurrent layers, which goes one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from appliance.ops.interface import DeltaNet, Mamba, Recurrence


def advance(x: Tensor, gates: Tensor, layer: Recurrence, state: Tensor) -> Tensor:
    """Returns the outputs for one sequence's tokens, and updates its flat `state`."""
    if isinstance(layer, Mamba):
        return _mamba(x, gates, layer, state)
    return _delta_rule(x, gates, layer, state)


def _delta_rule(x: Tensor, gates: Tensor, layer: DeltaNet, state: Tensor) -> Tensor:
    count, channels = len(x), layer.taps.shape[1]
    cells = layer.value_heads * layer.key_size * layer.value_size
    memory = state[:cells].view(layer.value_heads, layer.key_size, layer.value_size)
    mixed = functional.silu(_convolve(x[:, :channels], layer.taps, state[cells:]))
    key_channels = 2 * layer.key_heads * layer.key_size
    units = mixed[:, :key_channels].reshape(count, -1, layer.key_size)
    units = units * torch.rsqrt(units.square().sum(2, keepdim=True) + 1e-6)
    queries, keys = units.repeat_interleave(layer.value_heads // layer.key_heads, 1).chunk(2, 1)
    values = mixed[:, key_channels:].reshape(count, -1, layer.value_size)
    b, a = gates.chunk(2, dim=1)
    rates, kept = b.sigmoid(), torch.exp(layer.decay * functional.softplus(a + layer.decay_bias))

    recalled = torch.empty_like(values)
    for t in range(count):
        memory *= kept[t, :, None, None]
        error = values[t, :, None, :] - keys[t, :, None, :] @ memory
        memory += keys[t, :, :, None] * (rates[t, :, None, None] * error)
        recalled[t] = (queries[t, :, None, :] @ memory).squeeze(1) * layer.key_size**-0.5
    normed = unit_mean_square(recalled, layer.norm.eps) * layer.norm.weight
    return normed.flatten(1) * functional.silu(x[:, channels:])


def _mamba(x: Tensor, gates: Tensor, layer: Mamba, state: Tensor) -> Tensor:
    count, channels = len(x), layer.taps.shape[1]
    width = layer.heads * layer.head_size
    cells = width * layer.state_size
    memory = state[:cells].view(layer.heads, layer.head_size, layer.state_size)
    mixed = functional.silu(_convolve(x[:, :channels], layer.taps, state[cells:]) + layer.taps_bias)
    inputs = mixed[:, :width].reshape(count, layer.heads, -1)
    by_group = mixed[:, width:].reshape(count, -1, layer.state_size)
    writes, reads = by_group.repeat_interleave(layer.heads // layer.groups, 1).chunk(2, 1)
    steps = functional.softplus(gates + layer.step_bias)

    y = inputs * layer.skip.unsqueeze(1)
    for t in range(count):
        memory *= torch.exp(layer.decay * steps[t])[:, None, None]
        memory += (inputs[t] * steps[t, :, None]).unsqueeze(2) * writes[t].unsqueeze(1)
        y[t] += (memory @ reads[t].unsqueeze(2)).squeeze(2)
    gated = (y.flatten(1) * functional.silu(x[:, channels:])).view(count, layer.groups, -1)
    return unit_mean_square(gated, layer.norm.eps).flatten(1) * layer.norm.weight


def _convolve(x: Tensor, taps: Tensor, state: Tensor) -> Tensor:
    """Applies the causal convolution. `state` holds the previous inputs, and is updated."""
    recent = state[: (len(taps) - 1) * x.shape[1]].view(len(taps) - 1, -1)
    inputs = torch.cat([recent, x])
    recent.copy_(inputs[len(x) :])
    return (inputs.unfold(0, len(taps), 1) * taps.T).sum(2)


def unit_mean_square(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
