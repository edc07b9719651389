"""The operators that the decoder and the runner are written against.

Every operator writes into tensors that the caller owns and returns nothing, so that a sequence of
calls can be captured once and replayed with new contents in the same tensors. Activations are
`[tokens, width]` in `Ops.dtype`, with unit stride along the width and any stride between tokens.
Indices are int32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from appliance.ops.sampling import Draws, RowSettings

# A gated MLP computes `activation(gate) * up`. "clamped_swiglu" is only for gpt-oss's experts. With
# g = min(gate, 7) it gives `g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1)`.
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
Gate = Literal["silu", "gelu_tanh", "sigmoid", "relu"]


@dataclass(frozen=True, slots=True)
class Quantized:
    """A low-bit matrix as loaders hand it over: `weight = scale * (value(code) - zero)`.

    int8   The codes are int8, from -128 on.
    int4   The codes are uint8 from 0 to 15, one to a byte. With no zeros, every zero is 8.
    fp8    The codes are float8_e4m3fn.
    nvfp4  The codes are E2M1 floats, one to a uint8. Groups are 16 long, their scales are
           float8_e4m3fn with no sign and no NaN, and `output_scales` multiplies each row.
    mxfp4  The same codes. Groups are 32 long, and their scales are float8_e8m0fnu with no NaN.

    A group is a run of inputs with one scale for each output, and in int4 perhaps a zero. In the
    first three formats it is a multiple of 32 long, and the scales are float32.
    With `rounds_inputs` an implementation may round the matrix's input to the matrix's own format,
    FP8 or NVFP4, with scales that it computes for each token.
    """

    format: Literal["int8", "int4", "fp8", "nvfp4", "mxfp4"]
    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups] uint8
    rounds_inputs: bool = False
    output_scales: Tensor | None = None  # [outputs] float32

    def take(self, outputs: Tensor) -> "Quantized":
        """Returns the rows with these indices, on the device that the indices are on."""

        def rows(x: Tensor) -> Tensor:
            plain = x.view(torch.uint8) if x.itemsize == 1 else x  # float8 cannot be indexed
            return plain.to(outputs.device)[outputs].view(x.dtype)

        return replace(
            self,
            codes=rows(self.codes),
            scales=rows(self.scales),
            zeros=None if self.zeros is None else rows(self.zeros),
            output_scales=None if self.output_scales is None else rows(self.output_scales),
        )


class Linear(Protocol):
    """A matrix and its bias in the layout of the implementation that packed it."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm: `x / sqrt(mean(x * x) + eps) * weight`."""

    weight: Tensor  # [width] float32
    eps: float


@dataclass(frozen=True, slots=True)
class Attention:
    """One attention layer. A row of its `qkv` is all query heads, then keys, then values."""

    heads: int
    kv_heads: int
    head_size: int  # a multiple of 32; CUDA has 64, 96, 128, 256 and 512
    scale: float
    window: int = 0  # position p sees p - window + 1 to p; 0 is no limit
    # [positions, rotary] float32: rotary / 2 cosines, then as many sines. Element i of a head pairs
    # with i + rotary / 2, and those from `rotary` on stay. `rotary` is a multiple of 16.
    rope: Tensor | None = None
    q_norm: Norm | None = None  # over each head, before RoPE
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    stores: bool = True  # False: `qkv` has queries only, and the cache is an earlier layer's
    # With these the cache is E4M3. Each key and each value of a head has its own scale: the one
    # that takes its largest element to 448, or its entry here if that is greater.
    fp8_scales: tuple[float, float] | None = None
    sinks: Tensor | None = None  # [heads] float32: one more score in the softmax, with no value
    query_scales: Tensor | None = None  # [positions] float32: multiplies a query after RoPE
    bidirectional: bool = False  # the layer obeys `Batch.visible_ends`


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of MLPs. Each token goes to the `chosen` experts that rank highest.

    Experts rank by score, or with a `choice_bias` by `sigmoid(score) + choice_bias`. In a tie the
    lower expert wins, and NaN ranks lowest. An expert's weight is its share of the softmax over all
    scores, or with a `choice_bias` its `sigmoid(score)`. If `normalize`, that is divided by the sum
    over the chosen, plus 1e-20. Last it is multiplied by its `scales` entry.
    """

    gate_up: Linear  # from `pack_stack`: [count, 2 * width, hidden]
    down: Linear  # from `pack_stack`: [count, hidden, width]
    count: int  # at most 512
    chosen: int  # at most 32
    # "relu2" has no gate: `gate_up` is [count, width, hidden], and gives `relu(up) ** 2`.
    activation: Activation | Literal["relu2"]
    normalize: bool = True
    scales: Tensor | None = None  # [count] float32
    choice_bias: Tensor | None = None  # [count] float32


@dataclass(frozen=True, slots=True)
class DeltaNet:
    """One gated delta net layer. A row of its input is all heads of q, of k, of v, then of z.

    The channels of q, k and v pass through a causal convolution and SiLU. Each head of q and k is
    then divided by `sqrt(sum(x * x) + 1e-6)`, and q also by `sqrt(key_size)`. Value head h uses key
    head `h // (value_heads / key_heads)` and a `[key_size, value_size]` state S. For each token:

        S *= exp(decay[h] * softplus(a[h] + decay_bias[h]))
        S += outer(k, sigmoid(b[h]) * (v - k @ S))
        out[h] = norm(q @ S) * silu(z[h])
    """

    key_heads: int
    value_heads: int
    key_size: int  # a multiple of 32, at most 256; all published models have 128
    value_size: int  # a multiple of 32, at most 256
    taps: Tensor  # [2 to 4 taps, channels] float32; the last tap multiplies the current token
    decay: Tensor  # [value_heads] float32, negative
    decay_bias: Tensor  # [value_heads] float32
    norm: Norm  # over each value head


@dataclass(frozen=True, slots=True)
class Mamba:
    """One Mamba-2 layer. A row of its input is all heads of x, all groups of B, of C, then z.

    The channels of x, B and C pass through a causal convolution, with a bias, and SiLU. Head h uses
    group `h // (heads / groups)` and a `[head_size, state_size]` state S. For each token:

        step = softplus(dt[h] + step_bias[h])
        S = S * exp(decay[h] * step) + outer(x[h] * step, B)
        y[h] = (S @ C + skip[h] * x[h]) * silu(z[h])

    The result is `norm(y)`, where the heads of each group have a mean square of their own.
    """

    heads: int
    groups: int
    head_size: int  # a multiple of 16, at most 128; published models have 64 and 80
    state_size: int  # a multiple of 32, at most 256; published models have 128
    taps: Tensor  # [taps, channels] float32, as for `DeltaNet`
    taps_bias: Tensor  # [channels] float32
    decay: Tensor  # [heads] float32, negative
    step_bias: Tensor  # [heads] float32
    skip: Tensor  # [heads] float32
    norm: Norm  # with a weight for each element of y


Recurrence = DeltaNet | Mamba


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's part of the cache. Bytes that were never written may hold anything, even NaN."""

    # [blocks, bytes] uint8, with any stride between blocks. Each implementation has its own layout.
    # An attention block has `kv_block_bytes`. A recurrent block holds every S and the convolution's
    # last taps - 1 inputs, in float32.
    blocks: Tensor
    table: Tensor  # [rows, entries]: see `appliance.spec.kv_cache.CacheKind`


@dataclass(frozen=True, slots=True)
class Span:
    """The host's copy of where one sequence is in a batch."""

    row: int
    offset: int  # of its first token in the batch
    count: int
    length: int


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens that one forward pass computes.

    Padding comes last. A padding sequence has no tokens and length 0; a padding token has row -1
    and position 0, is embedded as zeros, attends to nothing (giving zeros) and writes no cache.
    """

    rows: Tensor  # [sequences]
    offsets: Tensor  # [sequences + 1]: sequence s has tokens offsets[s] to offsets[s + 1] - 1
    lengths: Tensor  # [sequences]: the position after each one's last token
    token_rows: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    logit_tokens: Tensor  # [logit rows]: the tokens that get logits; 0 for padding
    # The sequences by rising count. This is None under capture, since a replay cannot update it.
    spans: tuple[Span, ...] | None = None
    decodes: bool = False  # no sequence has more than one token, nor will in any replay
    # [sequences]: 1 for a sequence whose tokens after the first are drafts. Such a sequence has at
    # most 16 tokens, none at position 0, and its recurrent state is unchanged until `keep`.
    drafted: Tensor | None = None
    # [tokens]: the row of `Attention.rope` for each token, where that is not its position.
    rope_rows: Tensor | None = None
    # [tokens]: in a bidirectional layer, a token attends up to this position, exclusive. That is
    # past the token and within its sequence's length, and never falls along a sequence. A window
    # still starts where it does for the token's own position. Padding has 0.
    visible_ends: Tensor | None = None


class Ops(Protocol):
    @property
    def name(self) -> str:
        """The kernels in use: "cuda", "avx512", "avx2", "neon" or "reference"."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The activations' type: float32 on a CPU, and the weights' 16-bit type on CUDA."""

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear:
        """Takes a 16-bit or low-bit `[outputs, inputs]` matrix from host memory.

        `inputs` is a multiple of 32. A gated matrix is the gate's rows, then as many of the up
        projection's, a multiple of 32 each, and serves only `gated_linear`.
        """

    def pack_stack(
        self,
        weights: Sequence[Tensor | Quantized],
        biases: Sequence[Tensor] | None = None,
        *,
        gated: bool = False,
    ) -> Linear:
        """Packs the matrices of `Experts`, which all have one shape and format, as `pack` does.

        The result's `outputs` and `inputs` are those of one matrix.
        """

    def scratch_bytes(self, layer: Experts | Recurrence, tokens: int) -> int:
        """Returns the size of the uint8 `scratch` that a layer needs for up to `tokens`."""

    def embed(
        self, out: Tensor, table: Linear, history: Tensor, batch: Batch, scale: float
    ) -> None:
        """`out[t] = table[history[token_rows[t], positions[t]]] * scale`, in float32.

        A token past the end of the table is embedded as zeros.
        """

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        delta_norm: Norm | None = None,
        scale: float = 1.0,
        reader: Linear | None = None,
    ) -> None:
        """`residual = (residual + delta_norm(delta)) * scale; out = norm(residual)`.

        `residual` is float32. With no `delta` it stays as it is. A norm that is None is skipped.
        `out` may be `delta`. Passing `reader` promises that the next call multiplies `out` by that
        matrix and that nothing else reads `out`, so an implementation may fuse the two calls.
        """

    def linear(self, out: Tensor, x: Tensor, weight: Linear) -> None:
        """`out = x @ weight.T + bias`. For logits and scores `out` is float32, and of any width."""

    def gated_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Linear,
        activation: Activation,
        scratch: Tensor,
        reader: Linear | None = None,
    ) -> None:
        """`out = activation(gate(x)) * up(x)`.

        `scratch` is twice as wide as `out`, and `reader` is as for `add_norm`.
        """

    def rope_store(self, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch) -> None:
        """Norms and rotates the queries in place; norms, rotates and caches keys and values."""

    def attend(
        self, out: Tensor, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> None:
        """Computes causal attention of the queries in `qkv` over the cache."""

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
        """Advances each sequence's state. `x` and `gates` stay as they are. Padding gets zeros.

        A row of the float32 `gates` is every b and then every a, or for `Mamba` every dt.
        """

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
        """After `recur`, advances each drafted sequence over its first `kept[row]` tokens alone.

        That count is at least one. Other sequences are left alone, and their `kept` is not read.
        """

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
        """`out = sum(weight * expert(x)) + sigmoid(scores[:, count]) * shared`.

        `scores` is float32. With no column past the experts', `shared` is added as it is.
        `out` may be `x`. Padding tokens go to no expert and get zeros.
        """

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Gate) -> None:
        """`out = x * activation(gates)`. `x` may be float32. The three tensors may alias."""

    def rescore(self, logits: Tensor, x: Tensor, head: Linear, classes: int) -> None:
        """Replaces the highest of some approximate logits with those of `x @ head.T`.

        Token t belongs to class `t % classes`, a multiple of 16. In each row the highest logit of
        each class is replaced, or the first of several equal ones. `head` is a 16-bit or int8
        matrix with no bias, and has at least `classes` outputs.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """`logits = tanh(logits / cap) * cap`, in float32 and of any width."""

    def clear(self, x: Tensor) -> None:
        """Fills a contiguous float32 tensor with zeros."""

    def take_columns(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        """`out[t, i] = x[t, index[i]]`, both activations or both float32, and of any width.

        A negative index gives minus infinity.
        """

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        """`out[i] = x[index[i]]`, for activations."""

    def put_rows(self, target: Tensor, index: Tensor, x: Tensor) -> None:
        """`target[index[i]] = x[i]` where `index[i] >= 0`, for activations. No index repeats."""

    def add_at(self, words: Tensor, table: Tensor, index: Tensor) -> None:
        """`words[i] += table[index[i]]` where `index[i] >= 0`, all flat int32."""

    def put(self, target: Tensor, index: Tensor, values: Tensor) -> None:
        """`target[index[i]] = values[i]`, all flat int32. No index repeats."""

    def sample(self, logits: Tensor, history: Tensor, settings: RowSettings, draws: Draws) -> None:
        """Draws a token from each row of the float32 `logits`: see `appliance.ops.sampling`."""

    def accept(self, kept: Tensor, draws: Draws, drafts: Tensor) -> None:
        """After `sample`, sets `kept[row]` for each row with draws. A row's draws are adjacent.

        The value is one plus the count of the row's leading draws whose token is their entry of
        `drafts`. A draw that has no draft, as a row's last always is, has a negative entry.
        """
