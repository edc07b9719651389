"""Holds the kernels to budgets that need no GPU: instructions, occupancy, blocks and launches."""

import functools
import itertools
from typing import get_args

import pytest
import torch

from appliance.engine.step import NewSequence, Step
from appliance.ops.choices import AttentionWork, DeltaNetWork, Form, MatrixWork
from appliance.runner.devices.discovery import open_cuda
from appliance.runner.kernel_checks.checks import all_checks
from appliance.runner.kernel_checks.compare import compare
from appliance.spec import load_spec
from appliance.wire import Sampling
from tests.cuda import sass
from tests.cuda.build import emulated_kernels
from tests.cuda.cases import only_varies_triton
from tests.cuda.serving import make_runner
from tests.support.checkpoints import make_model, save_model

pytestmark = pytest.mark.slow

# Instructions in a hot loop for each HMMA, for compute capability 8.6 and 9.0. A scheduler has time
# for about 6 on an H100 and 16 on an RTX 3090. The loops of 32 tokens or fewer wait for memory.
INSTRUCTIONS = {
    "matvec": {("dense",): 12.5, ("int4",): 21, ("int8",): 25, ("fp8",): 29, ("fp4",): 24},
    "multiply": {("fp4", "16"): 19.5, ("fp4", "64"): 6.5},
    "delta_net_walk": {(): 6.5},
}
# The same for `attend`, by head size: from a 16-bit cache, and from FP8 at 8.6 and at 9.0, which
# converts two codes in one instruction.
ATTEND_INSTRUCTIONS = {
    64: (7.5, 14.5, 10.2),
    96: (5.6, 12.4, 7.9),
    128: (5.3, 11.9, 7.4),
    256: (6.2, 13.1, 8.4),
    512: (6.9, 13.8, 9.1),
}
# A multiprocessor has these resources at compute capability 8.6, the smallest that we serve.
REGISTERS, SHARED_BYTES, RESERVED_SHARED_BYTES = 65_536, 100 << 10, 1 << 10
CARDS = (82, 132)  # An RTX 3090 and an H100 or H200 have so many multiprocessors.
LLAMA_8B = ((6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336))
QWEN_27B = ((16_384, 5120), (5120, 6144), (34_816, 5120), (5120, 17_408), (248_320, 5120))
ANYWHERE = 1 << 20  # This is an aligned address that nothing reads.


@functools.cache
def compiled(target):
    if not sass.built_module():
        pytest.skip("this build is CPU-only")
    return sass.read_kernels(sass.built_module(), target) or pytest.skip("it lacks that target")


@pytest.mark.parametrize("target", [86, 90])
def test_hot_loops_keep_to_their_instructions(emulator, target):
    over, seen = {}, set()
    for kernel in compiled(target):
        for variant, budget in INSTRUCTIONS.get(kernel.name, {}).items():
            if set(variant) <= set(kernel.variant):
                seen.add((kernel.name, variant))
                if kernel.instructions_per_product > budget:
                    over[kernel.name, kernel.variant] = kernel.instructions_per_product
    assert len(seen) == sum(map(len, INSTRUCTIONS.values()))
    assert over == {}


@pytest.mark.parametrize("target", [86, 90])
def test_decoding_keeps_to_its_instructions_from_either_cache(emulator, target):
    kernels = [kernel for kernel in compiled(target) if kernel.name == "attend"]
    assert len(kernels) == 3 * len(ATTEND_INSTRUCTIONS)
    for kernel in kernels:
        _, head_size, is_fp8 = kernel.variant
        plain, *from_fp8 = ATTEND_INSTRUCTIONS[int(head_size)]
        budget = from_fp8[target == 90] if is_fp8 == "true" else plain
        assert kernel.instructions_per_product <= budget, kernel.variant


def resident_blocks(kernel, threads):
    """Two, so that one computes while the other waits. A deep ring or 16 warps do that alone."""
    has_ring = kernel.name == "delta_net_walk"
    return 1 if has_ring or (kernel.name == "matvec" and threads > 256) else 2


def test_no_kernel_spills_and_enough_blocks_fit_a_multiprocessor(emulator, tiny_model):
    kernels = compiled(86)
    with emulator() as gpu:
        device = open_cuda("cuda", torch.bfloat16)
        for name, check in all_checks(load_spec(tiny_model)).items():
            if "window" not in name and "int" not in name and not only_varies_triton(name):
                compare(device, name, check, torch.bfloat16)
    assert len(kernels) > 50
    for kernel in kernels:
        assert kernel.stack_bytes == 0, kernel
        shapes = sorted(shape[1:] for shape in gpu.launch_shapes if shape[0] == kernel.name)
        assert shapes, kernel
        for threads, shared_bytes in shapes:
            blocks = resident_blocks(kernel, threads)
            assert blocks * threads * -(-kernel.registers // 8) * 8 <= REGISTERS, kernel
            assert blocks * (shared_bytes + RESERVED_SHARED_BYTES) <= SHARED_BYTES, kernel


class Launcher:
    """Calls the launchers at real sizes. Only the batch is in memory, as no product is run."""

    def __init__(self, multiprocessors, chunks=()):
        """`chunks` are (start, count)."""
        self.native = native = emulated_kernels()
        self.multiprocessors = multiprocessors
        self.context = native.Context(0, multiprocessors, ANYWHERE, 256 << 20, ANYWHERE)
        counts = [count for _, count in chunks]
        self.tokens = sum(counts)
        fields = range(len(chunks)), [0, *itertools.accumulate(counts)], list(map(sum, chunks))
        self._fields = [torch.tensor(field, dtype=torch.int32) for field in fields]
        self.batch = native.Batch(len(chunks), *(t.data_ptr() for t in self._fields), *[0] * 5)
        self.cache = native.Cache(ANYWHERE, 1 << 16, self.matrix(1, 1))

    def matrix(self, rows, width, dtype="bfloat16"):
        return self.native.Matrix(ANYWHERE, self.native.Type[dtype], rows, width, 4 * width)

    def weights(self, form, outputs, inputs):
        groups = inputs // (16 if form == "fp4" else 128)
        addresses = ANYWHERE, ANYWHERE, ANYWHERE, 0
        return self.native.Weights(
            self.native.Format[form], False, outputs, inputs, groups, *addresses
        )

    def multiply(self, form, outputs, inputs, tokens, product):
        native, weights = self.native, self.weights(form, outputs, inputs)
        out, x = self.matrix(tokens, outputs), self.matrix(tokens, inputs)
        native.linear(
            self.context, out, x, weights, native.Activation.none, native.Product[product]
        )

    def launched(self, name):
        return next(launch for launch in self.native.take_launches() if launch.name == name)

    def busy_blocks(self, name):
        """Counts the blocks that find work, in a kernel that shares it out on the device."""
        launch, controls = self.launched(name), self.native.controls()
        controls.counts_busy_blocks, controls.busy_blocks = True, 0
        try:
            launch()
        finally:
            controls.counts_busy_blocks = False
        return controls.busy_blocks

    def fill(self, blocks):
        """Returns the mean multiprocessor's number of blocks, divided by the busiest one's."""
        return blocks / (-(-blocks // self.multiprocessors) * self.multiprocessors)


@pytest.mark.parametrize("multiprocessors", CARDS)
def test_an_8b_models_matvecs_fill_the_card(emulator, multiprocessors):
    at = Launcher(multiprocessors)
    fills = {}
    for outputs, inputs in LLAMA_8B:
        at.multiply("int4", outputs, inputs, 1, "streamed")
        fills[outputs, inputs] = at.fill(at.launched("matvec").blocks)
    assert min(fills.values()) > 0.7, fills


@pytest.mark.parametrize("multiprocessors", CARDS)
@pytest.mark.parametrize("chunks", [[(32_000, 1)], [(32_000, 4)], [(1024, 1)] * 64])
def test_decoding_attention_fills_the_card(emulator, multiprocessors, chunks):
    at = Launcher(multiprocessors, chunks)
    layer = at.native.Attention(32, 8, 128, 0.1, 0, False, 0, 0, 0)
    rows, no_chunks = at.matrix(at.tokens, 4096), at.native.ChunkTiles(*[0] * 5)
    at.native.attend(at.context, rows, rows, layer, at.cache, at.batch, at.tokens, no_chunks)
    blocks = at.busy_blocks("attend")
    assert blocks >= 2 * multiprocessors
    assert at.fill(blocks) > 0.75


@pytest.mark.parametrize(("name", "blocks"), [("delta_net_solve", 2048), ("delta_net_walk", 64)])
def test_a_delta_net_has_all_the_blocks_that_a_prompt_allows(emulator, name, blocks):
    """The walk cannot fill a card: 32 heads of 128 values are 256 warps' worth of products."""
    at = Launcher(132, [(0, 4096)])
    native, taps = at.native, at.matrix(4, 8192, "float32")
    layer = native.DeltaNet(16, 32, 128, 128, taps, 0, 0, native.Norm(0, 0))
    tensors = at.matrix(4096, 4096), at.matrix(4096, 12_288), at.matrix(4096, 64, "float32")
    native.delta_net(at.context, *tensors, layer, at.cache, at.batch, ANYWHERE, 1 << 30, 16)
    assert at.busy_blocks(name) == blocks


@pytest.mark.parametrize("multiprocessors", CARDS)
def test_one_sequence_of_nemotron_nanos_mamba_fills_the_card(emulator, multiprocessors):
    at = Launcher(multiprocessors, [(0, 4096)])
    native, taps = at.native, at.matrix(4, 6144, "float32")
    layer = native.Mamba(64, 8, 64, 128, taps, ANYWHERE, 0, 0, 0, native.Norm(0, 0))
    tensors = at.matrix(4096, 4096), at.matrix(4096, 10_240), at.matrix(4096, 64, "float32")
    native.mamba(at.context, *tensors, layer, at.cache, at.batch, ANYWHERE, 1 << 30)
    assert at.fill(at.launched("mamba_scan").blocks) > 0.75


def test_three_drafts_read_a_27b_models_weights_and_states_only_once(emulator):
    """Such a step launches the same memory-bound kernels as one token, with no more blocks."""

    def launches(tokens):
        at = Launcher(132, [(4000, tokens)])
        native, taps = at.native, at.matrix(4, 10_240, "float32")
        for form in ("dense", "int8", "int4", "fp8", "fp4"):
            for sizes, product in itertools.product(QWEN_27B, ("tiled", "streamed")):
                at.multiply(form, *sizes, tokens, product)
        layer = native.DeltaNet(16, 48, 128, 128, taps, 0, 0, native.Norm(0, 0))
        out, gates = at.matrix(tokens, 6144), at.matrix(tokens, 96, "float32")
        tensors = out, at.matrix(tokens, 16_384), gates
        native.delta_net(at.context, *tensors, layer, at.cache, at.batch, ANYWHERE, 1 << 30, 0)
        by_token = ("delta_net_prepare", "delta_net_finish")  # these touch no state
        return [(n.name, n.blocks) for n in native.take_launches() if n.name not in by_token]

    assert launches(4) == launches(1)
    assert {name for name, _ in launches(4)} == {"matvec", "delta_net_recur"}
    works = [MatrixWork(form, *QWEN_27B[0], gated=False) for form in get_args(Form)]
    works += [AttentionWork(24, 4, 256, 0, fp8=False), DeltaNetWork(16, 48, 128, 128)]
    assert [work.kernels(4) for work in works] == [work.kernels(1) for work in works]


def counted_step(gpu, folder, counts, quantization):
    """Returns a step's kernels on the GPU, and the host's launches and stalls."""
    runner = make_runner(folder, quantization=quantization, choose=choose_candidates)
    rows = list(range(len(counts)))
    seated = [NewSequence(row, [0] * 100, 100, Sampling(), 0, None) for row in rows]
    for new_sequences in (seated, []):
        gpu.counts.clear()
        gpu.ran.clear()
        runner.forward(Step(rows, [1] * len(rows), counts, [1] * len(rows), new_sequences))
        runner.sample({})
        runner.collect()
    return gpu.ran.total(), gpu.counts.total(), gpu.counts["stalls"]


def choose_candidates(choices):
    def kernel(work, tokens):
        return choices.candidate(work, tokens) or work.kernels(tokens)[0]

    choices.kernel, choices.longest_replayed_chunk = kernel, 512
    choices.may_round = lambda work: True


@pytest.mark.parametrize(
    ("family", "quantization", "counts", "each_layer", "by_the_host"),
    [
        ("llama", "none", [1], 9, 6),
        ("llama", "int4", [1, 1, 1], 9, 6),
        ("llama", "none", [4, 4], 9, 8),  # drafts
        ("llama", "none", [1, 70], 12, 8),  # a chunk
        ("llama", "fp8", [1, 70], 13, 8),
        ("qwen3_moe", "none", [1], 12, 6),
        ("gpt_oss", "none", [1], 12, 6),
    ],
)
def test_a_step_keeps_to_its_launches(
    emulator, tmp_path, family, quantization, counts, each_layer, by_the_host
):
    """However deep the model, the host's part of a small step is the same, and it never waits."""
    results = []
    for layers in (1, 2):
        folder = tmp_path / str(layers)
        save_model(folder, make_model(family, num_hidden_layers=layers).bfloat16())
        with emulator() as gpu:
            results.append(counted_step(gpu, folder, counts, quantization))
    (shallow, *_), (deep, *by_host) = results
    assert (deep - shallow, *by_host) == (each_layer, by_the_host, 0)
