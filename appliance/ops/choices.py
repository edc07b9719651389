"""Records which CUDA kernel does each kind of work at each token count. It needs no GPU to import.

A kind of work lists the kernels that can do it with `kernels(tokens)`: first the default, and then
at most one candidate, which gets the work only by winning its trial at start. Work that is
`rounded` has its activations rounded to the weights' format. That changes the answers, so such
work has only one kernel wherever it rounds, and no timing can decide between two.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from appliance.config import CandidateKernel

DefaultKernel = Literal["cublas", "tiled", "widened", "paged", "flash", "recurrent"]
Kernel = DefaultKernel | CandidateKernel
Form = Literal["dense", "int8", "int4", "fp8", "nvfp4", "mxfp4"]

MATVEC_TOKENS = 8
# Up to this mean number of tokens for an expert, the experts' products are matrix-vector products.
MATVEC_TOKENS_PER_EXPERT = 4
# From about here on a product is bound by arithmetic, and widening the weights for cuBLAS pays.
WIDEN_FROM_TOKENS = 257
# NVFP4 arithmetic copies the weights for each product, and costs accuracy. So only prompts get it.
NVFP4_FROM_TOKENS = 513
# Flash attention gives a chunk one block for each head, so below this our split kernel is faster.
FLASH_FROM_TOKENS = 64
FLASH_MAX_HEAD_SIZE = 256
CHUNK_TOKENS = 16  # The kernels for prompts take the sequences that have this many tokens.
FP8_GROUP_INPUTS = 128
MAX_FP8_INPUTS = 32_768  # The kernel that rounds to FP8 holds a token's whole row in registers.

ROUNDING_KERNELS: dict[Form, CandidateKernel] = {"fp8": "fp8_matmul", "nvfp4": "nvfp4_matmul"}


class MatrixWork(NamedTuple):
    form: Form
    outputs: int
    inputs: int
    gated: bool
    rounded: bool = False

    def __str__(self) -> str:
        return f"{self.outputs} x {self.inputs} {self.form}"

    @property
    def forms(self) -> tuple[Form, ...]:
        return (self.form,)

    def kernels(self, tokens: int) -> list[Kernel]:
        if self.rounded and self.form == "fp8":
            return ["streamed_matvec" if tokens <= MATVEC_TOKENS else "fp8_matmul"]
        if self.rounded and tokens >= NVFP4_FROM_TOKENS:
            return ["nvfp4_matmul"]
        if tokens <= MATVEC_TOKENS:
            return ["cublas" if self.form == "dense" else "tiled", "streamed_matvec"]
        if self.form == "dense":
            return ["cublas"]
        default: Kernel = "tiled" if tokens < WIDEN_FROM_TOKENS else "widened"
        fits = self.outputs % 32 == self.inputs % 64 == 0
        return [default, "pipelined_matmul"] if fits else [default]


class ExpertsWork(NamedTuple):
    forms: tuple[Form, Form]  # These are the gate-up matrices' and the down matrices'.
    experts: int
    chosen: int
    hidden: int
    width: int
    rounded: bool = False

    def __str__(self) -> str:
        forms = " and ".join(dict.fromkeys(self.forms))
        return f"{self.chosen} of {self.experts} experts, {self.width} x {self.hidden} {forms}"

    def kernels(self, tokens: int) -> list[Kernel]:
        if tokens * self.chosen <= MATVEC_TOKENS_PER_EXPERT * self.experts:
            return ["streamed_matvec"] if self.rounded else ["tiled", "streamed_matvec"]
        if self.rounded:
            return ["fp8_matmul"]
        fits = self.hidden % 64 == self.width % 64 == 0
        return ["tiled", "pipelined_matmul"] if fits else ["tiled"]


class AttentionWork(NamedTuple):
    """The shape of an attention layer. As for a delta net, its tokens are the longest chunk's."""

    heads: int
    kv_heads: int
    head_size: int
    window: int
    fp8: bool

    def __str__(self) -> str:
        window = f", window {self.window}" if self.window else ""
        heads = f"{self.heads} over {self.kv_heads} heads of {self.head_size}"
        return heads + window + (", fp8 cache" if self.fp8 else "")

    def kernels(self, tokens: int) -> list[Kernel]:
        flash = tokens >= FLASH_FROM_TOKENS and self.head_size <= FLASH_MAX_HEAD_SIZE
        default: Kernel = "flash" if flash else "paged"
        return [default, "chunked_attention"] if tokens >= CHUNK_TOKENS else [default]


class DeltaNetWork(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def __str__(self) -> str:
        return f"delta net, {self.value_heads} heads of {self.key_size} x {self.value_size}"

    def kernels(self, tokens: int) -> list[Kernel]:
        fits = self.key_size == 128 and self.value_size % 64 == 0 and tokens >= CHUNK_TOKENS
        return ["recurrent", "chunked_delta_net"] if fits else ["recurrent"]


ProductWork = MatrixWork | ExpertsWork
Work = ProductWork | AttentionWork | DeltaNetWork


class KernelChoices:
    """A choice holds for the token counts up to its own, and the highest choice also beyond."""

    def __init__(self) -> None:
        self._chosen: dict[Work, list[tuple[int, Kernel]]] = {}
        self._rounded: set[MatrixWork] = set()
        self._forced: Kernel | None = None
        # The device fills these in, from what the GPU has and what the build compiled for it.
        self.has_triton = False
        self.pipelined_forms: set[Form] = set()
        self.has_fp8 = False  # This is cuBLAS's FP8 arithmetic, with one scale for each output.
        self.has_fp8_groups = False  # This is Triton's, with one for each 128 inputs, and experts.
        self.has_nvfp4 = False
        # Flash attention needs the host to know the batch, so a graph cannot hold it.
        self.longest_replayed_chunk = FLASH_FROM_TOKENS - 1

    def kernel(self, work: Work, tokens: int) -> Kernel:
        wanted = self._forced
        if wanted is None and (ladder := self._chosen.get(work)):
            wanted = ladder[min(bisect_left(ladder, (tokens,)), len(ladder) - 1)][1]
        if wanted is not None and wanted == self.candidate(work, tokens):
            return wanted
        return work.kernels(tokens)[0]

    def candidate(self, work: Work, tokens: int) -> Kernel | None:
        """Returns the kernel that may take this work from the default, if this GPU has one."""
        _, kernel, *_ = *work.kernels(tokens), None
        if kernel == "pipelined_matmul" and isinstance(work, ProductWork):
            return kernel if self.pipelined_forms.issuperset(work.forms) else None
        return None if kernel == "chunked_attention" and not self.has_triton else kernel

    def choose(self, work: Work, by_tokens: dict[int, Kernel]) -> None:
        self._chosen[work] = sorted(by_tokens.items())
        if isinstance(work, MatrixWork):  # NVFP4 keeps these choices for the sizes not rounded.
            self._chosen[work._replace(rounded=True)] = self._chosen[work]

    def can_round(self, work: MatrixWork, groups: int, *, in_experts: bool = False) -> bool:
        """Returns whether this GPU can multiply the matrix by activations in its own format."""
        outputs, inputs = work.outputs, work.inputs
        if outputs % 32 or inputs % 64:
            return False
        if work.form == "nvfp4":
            return self.has_nvfp4 and not in_experts
        if work.form != "fp8" or inputs > MAX_FP8_INPUTS:
            return False
        if groups == 1 and not in_experts:
            return self.has_fp8
        # The results of an expert's first product are rounded in groups too, for its second.
        results = outputs // (1 + work.gated) if in_experts else 0
        is_whole = inputs // groups % FP8_GROUP_INPUTS == results % FP8_GROUP_INPUTS == 0
        return self.has_fp8_groups and is_whole

    def allow_rounding(self, work: MatrixWork) -> None:
        """This must come before the matrix is packed, since FP8 arithmetic has its own layout."""
        self._rounded.add(work)

    def may_round(self, work: MatrixWork) -> bool:
        is_forced = self._forced is not None and self._forced == ROUNDING_KERNELS.get(work.form)
        return is_forced or work in self._rounded

    @contextmanager
    def forcing(self, kernel: Kernel) -> Iterator[None]:
        """Inside this context, the kernel does all the work that it can, and defaults the rest."""
        before, self._forced = self._forced, kernel
        try:
            yield
        finally:
            self._forced = before
