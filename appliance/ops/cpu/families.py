"""The CPU operators that only some model families use: experts, recurrent layers and gates."""

from typing import Any

from torch import Tensor

from appliance.ops.cpu.recorder import Recorder, require
from appliance.ops.interface import Batch, DeltaNet, Experts, Gate, LayerCache, Mamba, Recurrence


class FamilyOperators(Recorder):
    def scratch_bytes(self, layer: Experts | Recurrence, tokens: int) -> int:
        native = self._experts(layer) if isinstance(layer, Experts) else self._convolution(layer)
        return int(native.scratch_bytes(tokens))

    def recur(
        self,
        out: Tensor,
        x: Tensor,
        gates: Tensor,
        layer: Recurrence,
        cache: LayerCache,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        self._advance(out, x, gates, layer, cache, batch, None, scratch)

    def keep(
        self,
        x: Tensor,
        gates: Tensor,
        layer: Recurrence,
        cache: LayerCache,
        batch: Batch,
        kept: Tensor,
        scratch: Tensor,
    ) -> None:
        self._advance(None, x, gates, layer, cache, batch, kept, scratch)

    def mix_experts(
        self,
        out: Tensor,
        x: Tensor,
        scores: Tensor,
        layer: Experts,
        shared: Tensor | None,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        native, tokens = self._experts(layer), len(batch.positions)
        require(
            out.shape == x.shape == (tokens, layer.down.outputs)
            and (shared is None or shared.shape == x.shape)
            and scores.shape
            in ((tokens, layer.count), (tokens, layer.count + (shared is not None)))
            and len(scratch) >= native.scratch_bytes(tokens),
            "mix_experts: shapes differ",
        )
        self._run(
            "mix_experts",
            *map(self._floats, (out, x, scores)),
            native,
            self._floats(shared),
            self._batch(batch),
            self._bytes(scratch),
        )

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Gate) -> None:
        require(out.shape == x.shape == gates.shape and x.shape[1] % 16 == 0, "gate: shapes differ")
        self._run("gate", *map(self._floats, (out, x, gates)), self._native.Gate[activation])

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._run("soft_cap", self._floats(logits), cap)

    def clear(self, x: Tensor) -> None:
        self._run("clear", self._floats(x))

    def take_columns(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        require(out.shape == (len(x), len(index)), "take_columns: shapes differ")
        self._run("take_columns", self._floats(out), self._floats(x), self._ints(index))

    def _advance(
        self,
        out: Tensor | None,
        x: Tensor,
        gates: Tensor,
        layer: Recurrence,
        cache: LayerCache,
        batch: Batch,
        kept: Tensor | None,
        scratch: Tensor,
    ) -> None:
        if isinstance(layer, Mamba):
            kernel, native = "mamba", self._mamba(layer)
            width, depth, gate_count = layer.heads * layer.head_size, layer.state_size, layer.heads
        else:
            kernel, native = "delta_net", self._delta_net(layer)
            width, depth = layer.value_heads * layer.value_size, layer.key_size
            gate_count = 2 * layer.value_heads
        (taps, channels), tokens = layer.taps.shape, len(batch.positions)
        require(
            (out is None or out.shape == (tokens, width))
            and x.shape == (tokens, channels + width)
            and gates.shape == (tokens, gate_count)
            and cache.blocks.shape[1] >= 4 * (width * depth + (taps - 1) * channels)
            and len(scratch) >= self.scratch_bytes(layer, tokens),
            "recurrence: shapes differ",
        )
        arguments = self._native.RecurrentPass(
            *map(self._floats, (out, x, gates)),
            self._cache(cache),
            self._batch(batch),
            self._ints(kept),
            self._bytes(scratch),
        )
        self._run(kernel, native, arguments)

    def _convolution(self, layer: Recurrence) -> Any:
        bias = layer.taps_bias if isinstance(layer, Mamba) else None
        require(
            1 <= len(layer.taps) <= self._native.MAX_TAPS
            and (bias is None or bias.shape == layer.taps.shape[1:]),
            "recurrence: unsupported convolution",
        )
        return self._native.Convolution(self._floats(layer.taps), self._floats(bias))

    def _delta_net(self, layer: DeltaNet) -> Any:
        heads, sizes = (layer.key_heads, layer.value_heads), (layer.key_size, layer.value_size)
        require(
            sizes[0] % 32 == sizes[1] % 32 == heads[1] % heads[0] == 0
            and layer.taps.shape[1] == 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
            and layer.decay.shape == layer.decay_bias.shape == (layer.value_heads,),
            "delta_net: unsupported layer",
        )
        return self._native.DeltaNet(
            *heads,
            *sizes,
            self._convolution(layer),
            *map(self._floats, (layer.decay, layer.decay_bias)),
            self._norm(layer.norm, sizes[1]),
        )

    def _mamba(self, layer: Mamba) -> Any:
        width, by_head = layer.heads * layer.head_size, (layer.decay, layer.step_bias, layer.skip)
        require(
            layer.head_size % 16 == layer.state_size % 32 == layer.heads % layer.groups == 0
            and layer.taps.shape[1] == width + 2 * layer.groups * layer.state_size
            and all(values.shape == (layer.heads,) for values in by_head),
            "mamba: unsupported layer",
        )
        return self._native.Mamba(
            layer.heads,
            layer.groups,
            layer.head_size,
            layer.state_size,
            self._convolution(layer),
            *map(self._floats, by_head),
            self._norm(layer.norm, width),
        )

    def _experts(self, layer: Experts) -> Any:
        gate_up, down, gated = layer.gate_up, layer.down, layer.activation != "relu2"
        require(
            (gate_up.outputs, gate_up.inputs) == (down.inputs << gated, down.outputs)
            and layer.count <= self._native.MAX_EXPERTS
            and 1 <= layer.chosen <= min(layer.count, self._native.MAX_CHOSEN)
            and all(
                x is None or x.shape == (layer.count,) for x in (layer.scales, layer.choice_bias)
            ),
            "mix_experts: unsupported layer",
        )
        return self._native.Experts(
            self._matrix(gate_up, gated, layer.count),
            self._matrix(down, False, layer.count),
            layer.chosen,
            self._native.Activation[layer.activation],
            layer.normalize,
            self._floats(layer.scales),
            self._floats(layer.choice_bias),
        )
