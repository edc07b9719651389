"""Gives the types of the native module, whose functions csrc/cuda/api.h documents."""

import enum

WORKSPACE_BYTES_PER_MULTIPROCESSOR: int
COUNTERS_PER_MULTIPROCESSOR: int

class Type(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    int32 = 3

class Format(enum.Enum):
    dense = 0
    int8 = 1
    int4 = 2
    fp8 = 3
    fp4 = 4

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    sigmoid = 3
    relu = 4
    relu2 = 5
    clamped_swiglu = 6

class Product(enum.Enum):
    tiled = 0
    streamed = 1

class Context:
    def __init__(
        self, stream: int, multiprocessors: int, workspace: int, workspace_bytes: int, counters: int
    ) -> None: ...

class Matrix:
    def __init__(
        self, data: int, dtype: Type, rows: int, width: int, stride_bytes: int
    ) -> None: ...

class Norm:
    def __init__(self, weight: int, eps: float) -> None: ...

class Batch:
    def __init__(
        self,
        sequences: int,
        rows: int,
        offsets: int,
        lengths: int,
        token_rows: int,
        positions: int,
        drafted: int,
        rope_rows: int,
        visible_ends: int,
    ) -> None: ...

class Cache:
    def __init__(self, blocks: int, block_stride_bytes: int, table: Matrix) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float,
        window: int,
        is_fp8: bool,
        least_key_scale: float,
        least_value_scale: float,
        sinks: int,
    ) -> None: ...

class ChunkTiles:
    def __init__(
        self, fewest_tokens: int, rows: int, keys: int, slices: int, resident: int
    ) -> None: ...

class ChunkPlan:
    item_count: int
    items: int
    partial_outputs: int
    partial_log_sums: int

class Weights:
    def __init__(
        self,
        form: Format,
        by_rows: bool,
        outputs: int,
        inputs: int,
        groups: int,
        codes: int,
        scales: int,
        output_scales: int,
        bias: int,
    ) -> None: ...

class Rounded:
    def __init__(self, codes: int, scales: int, groups: int) -> None: ...

class Experts:
    def __init__(
        self,
        gate_up: Weights,
        down: Weights,
        count: int,
        chosen: int,
        activation: Activation,
        normalize: bool,
        scales: int,
        choice_bias: int,
    ) -> None: ...

class RoutedExperts:
    inner: int
    tiles: int
    order: int
    tile_count: int

class DeltaNet:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: Matrix,
        decay: int,
        decay_bias: int,
        norm: Norm,
    ) -> None: ...

class Mamba:
    def __init__(
        self,
        heads: int,
        groups: int,
        head_size: int,
        state_size: int,
        taps: Matrix,
        taps_bias: int,
        decay: int,
        step_bias: int,
        skip: int,
        norm: Norm,
    ) -> None: ...

class Draws:
    def __init__(
        self,
        rows: int,
        positions: int,
        mask_rows: int,
        masks: Matrix,
        results: Matrix,
        scratch: Matrix,
    ) -> None: ...

class Cubin: ...

def load_cubin(image: bytes, name: str, warps: int, shared_bytes: int) -> Cubin: ...
def launch_cubin(
    context: Context, cubin: Cubin, x: int, y: int, z: int, arguments: bytes
) -> None: ...
def use_device(index: int) -> None: ...
def forbid_dependent_launch() -> None: ...
def pin(host: int, size_bytes: int) -> int: ...
def unpin(host: int) -> None: ...
def copy(stream: int, target: int, source: int, size_bytes: int) -> None: ...
def copy_words(stream: int, target: int, source: int, size_bytes: int) -> None: ...
def add_norm(
    context: Context,
    out: Matrix,
    residual: Matrix,
    delta: Matrix,
    norm: Norm,
    delta_norm: Norm,
    scale: float,
    rounded: Rounded,
) -> None: ...
def round_to_fp8(context: Context, rounded: Rounded, x: Matrix, activation: Activation) -> None: ...
def gate(
    context: Context, out: Matrix, x: Matrix, gates: Matrix, activation: Activation
) -> None: ...
def gate_interleaved(context: Context, out: Matrix, x: Matrix, activation: Activation) -> None: ...
def soft_cap(context: Context, logits: Matrix, cap: float) -> None: ...
def take(context: Context, out: Matrix, x: Matrix, index: int) -> None: ...
def put_rows(context: Context, target: Matrix, index: int, x: Matrix) -> None: ...
def take_columns(context: Context, out: Matrix, x: Matrix, index: int) -> None: ...
def put(context: Context, target: int, index: int, values: int, count: int) -> None: ...
def add_at(context: Context, words: int, table: int, index: int, count: int) -> None: ...
def rope_store(
    context: Context,
    qkv: Matrix,
    layer: Attention,
    rope: Matrix,
    query_scales: int,
    q_norm: Norm,
    k_norm: Norm,
    v_norm: Norm,
    stores: bool,
    cache: Cache,
    batch: Batch,
) -> None: ...
def gather(
    context: Context,
    keys: Matrix,
    values: Matrix,
    query_offsets: int,
    key_offsets: int,
    layer: Attention,
    cache: Cache,
    batch: Batch,
    first_sequence: int,
    first_head: int,
    most_keys: int,
) -> None: ...
def attend(
    context: Context,
    out: Matrix,
    qkv: Matrix,
    layer: Attention,
    cache: Cache,
    batch: Batch,
    tokens: int,
    tiles: ChunkTiles,
) -> None: ...
def plan_chunks(
    context: Context, layer: Attention, cache: Cache, batch: Batch, tokens: int, tiles: ChunkTiles
) -> ChunkPlan: ...
def embed(
    context: Context,
    out: Matrix,
    table: Weights,
    dtype: Type,
    history: Matrix,
    batch: Batch,
    scale: float,
) -> None: ...
def rescore(context: Context, logits: Matrix, x: Matrix, head: Weights, classes: int) -> None: ...
def dequantize(context: Context, out: Matrix, weights: Weights, first_output: int) -> None: ...
def linear(
    context: Context,
    out: Matrix,
    x: Matrix,
    weights: Weights,
    activation: Activation,
    product: Product,
) -> None: ...
def experts_scratch_bytes(layer: Experts, tokens: int) -> int: ...
def mix_experts(
    context: Context,
    out: Matrix,
    x: Matrix,
    scores: Matrix,
    layer: Experts,
    shared: Matrix,
    batch: Batch,
    scratch: int,
    scratch_bytes: int,
    product: Product,
) -> None: ...
def route_experts(
    context: Context,
    scores: Matrix,
    layer: Experts,
    batch: Batch,
    scratch: int,
    scratch_bytes: int,
    tile_tokens: int,
) -> RoutedExperts: ...
def sum_experts(
    context: Context,
    out: Matrix,
    scores: Matrix,
    layer: Experts,
    shared: Matrix,
    batch: Batch,
    scratch: int,
    scratch_bytes: int,
) -> None: ...
def delta_net_scratch_bytes(layer: DeltaNet, tokens: int) -> int: ...
def delta_net(
    context: Context,
    out: Matrix,
    x: Matrix,
    gates: Matrix,
    layer: DeltaNet,
    cache: Cache,
    batch: Batch,
    scratch: int,
    scratch_bytes: int,
    chunk_tokens: int,
) -> None: ...
def delta_net_keep(
    context: Context,
    x: Matrix,
    gates: Matrix,
    layer: DeltaNet,
    cache: Cache,
    batch: Batch,
    kept: int,
    scratch: int,
    scratch_bytes: int,
) -> None: ...
def mamba_scratch_bytes(layer: Mamba, tokens: int) -> int: ...
def mamba(
    context: Context,
    out: Matrix,
    x: Matrix,
    gates: Matrix,
    layer: Mamba,
    cache: Cache,
    batch: Batch,
    scratch: int,
    scratch_bytes: int,
) -> None: ...
def mamba_keep(
    context: Context,
    x: Matrix,
    gates: Matrix,
    layer: Mamba,
    cache: Cache,
    batch: Batch,
    kept: int,
    scratch: int,
    scratch_bytes: int,
) -> None: ...
def sample(
    context: Context, logits: Matrix, history: Matrix, settings: Matrix, draws: Draws
) -> None: ...
def accept(context: Context, kept: int, draws: Draws, drafts: int, count: int) -> None: ...
