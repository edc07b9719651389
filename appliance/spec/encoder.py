"""The parts that a vision encoder is made of, each with the checkpoint's names for its tensors.

An encoder is a stem that embeds each patch of pixels, a stack of transformer layers, and a head
that turns each square of `merge` by `merge` patches into one token's embedding. All but attention
is written as a sequence of stages, which apply one after the other.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from appliance.spec.blocks import MatrixSpec, Source, VectorSpec, count_weights
from appliance.spec.image_processors import ImageProcessor

VisionActivation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


class VisionNormSpec(Struct, frozen=True):
    """A LayerNorm if it has a bias, and otherwise an RMSNorm. `offset` is added to its weight."""

    width: int
    eps: float
    weight: VectorSpec | None = None
    bias: VectorSpec | None = None
    offset: float = 0.0


class DenseSpec(Struct, frozen=True):
    """A linear layer, with an optional activation after it.

    A weight that is a `VectorSpec` is no linear module in the checkpoint. With two dimensions it is
    `[inputs, outputs]`, and with more it is the kernel of a convolution over one patch.
    """

    weight: MatrixSpec | VectorSpec
    bias: VectorSpec | None = None  # of a convolution; a `MatrixSpec` names its own
    activation: VisionActivation | None = None
    # Gemma 4's small encoders clamp to these: the input's least and greatest, then the output's.
    limits: tuple[VectorSpec, ...] = ()


class GatedSpec(Struct, frozen=True):
    """The product of two linear layers, of which `gate` has the activation."""

    gate: DenseSpec
    up: DenseSpec


class PositionsSpec(Struct, frozen=True):
    """Adds a learned embedding of each patch's position.

    A "grid" table has a row for each cell of a square, and is interpolated to the tile's size. The
    others have an entry for each column and one for each row, and say which dimension is the axis.
    """

    table: VectorSpec
    layout: Literal["grid", "axis_first", "axis_second"]


class MergeSpec(Struct, frozen=True):
    """Joins the patches of each token: side by side, or as their mean times `scale`."""

    method: Literal["concatenate", "mean"]
    scale: float = 1.0


class StandardizeSpec(Struct, frozen=True):
    """Computes `(x - bias) * scale`."""

    bias: VectorSpec
    scale: VectorSpec


Stage = VisionNormSpec | DenseSpec | GatedSpec | PositionsSpec | MergeSpec | StandardizeSpec
Stages = tuple[Stage, ...]


class EncoderLayerSpec(Struct, frozen=True, kw_only=True):
    """Computes `x += output(attention(qkv(norm(x))))`, and then `x += mlp(x)`."""

    norm: VisionNormSpec
    qkv: tuple[DenseSpec, ...]  # their outputs side by side are the queries, keys and values
    head_norms: tuple[VisionNormSpec, ...] = ()  # for each head of those three, before RoPE
    output: Stages
    mlp: Stages
    windowed: bool = False  # a patch attends only to the patches of its own window
    # Qwen3-VL's deepstack makes a further embedding of the layer's result. The n-th such embedding
    # is added to the output of the decoder's n-th layer.
    deepstack: Stages = ()


class AxialRopeSpec(Struct, frozen=True):
    """RoPE that rotates half of a head's pairs by the patch's row, and half by its column.

    Qwen pairs each element with the one half a head away, and gives the row the first pairs. With
    `split`, as in Gemma 4, each half of a head is paired within itself, and the column comes first.
    """

    theta: float
    split: bool = False


class EncoderSpec(Struct, frozen=True, kw_only=True):
    patch_size: int
    merge: int
    # A channel's 8-bit value becomes `value * scale + shift`.
    pixel_scales: tuple[float, ...]
    pixel_shifts: tuple[float, ...]
    stem: Stages
    width: int
    layers: tuple[EncoderLayerSpec, ...] = ()
    heads: int = 1
    head_size: int = 0
    attention_scale: float = 1.0
    rope: AxialRopeSpec | None = None
    window: int = 0  # the side of a window, in tokens
    head: Stages

    @property
    def embeddings(self) -> int:
        """The number of embeddings that the encoder makes for each token."""
        return 1 + sum(bool(layer.deepstack) for layer in self.layers)


# This is a dataclass so that `parts`, which walks a decoder's structs, does not enter it.
@dataclass(frozen=True)
class VisionSpec:
    """Describes everything beside the decoder that a model needs in order to read images."""

    processor: ImageProcessor
    encoder: EncoderSpec
    # With M-RoPE, each pair of a decoder's head rotates by one axis of an image token's position:
    # 0 is the image's own position, 1 adds the token's row, and 2 adds its column.
    rope_axes: tuple[int, ...] = ()
    layer_input_token: int = 0  # stands for an image token in Gemma 4's per-layer embeddings

    def weight_bytes(self, *, on_cpu: bool) -> int:
        """A CPU may need the weights in float32. Quantized weights are widened as they load."""
        return (4 if on_cpu else 2) * count_weights(self.encoder)


def dense(
    *modules: str,
    inputs: int,
    outputs: int,
    bias: bool = True,
    activation: VisionActivation | None = None,
) -> DenseSpec:
    """Describes linear modules of one shape that read the same input, as a single layer."""
    sources = tuple(Source(module, outputs) for module in modules)
    return DenseSpec(MatrixSpec(sources, inputs, bias, role="scores"), activation=activation)


def convolution(module: str, shape: tuple[int, ...], *, bias: bool) -> DenseSpec:
    biases = VectorSpec(f"{module}.bias", shape[:1]) if bias else None
    return DenseSpec(VectorSpec(f"{module}.weight", shape), biases)


def layer_norm(module: str, width: int, eps: float) -> VisionNormSpec:
    weight, bias = (VectorSpec(f"{module}.{name}", (width,)) for name in ("weight", "bias"))
    return VisionNormSpec(width, eps, weight, bias)


def rms_norm(module: str, width: int, eps: float) -> VisionNormSpec:
    return VisionNormSpec(width, eps, VectorSpec(f"{module}.weight", (width,)))
