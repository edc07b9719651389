"""Faults to plant in the emulated GPU. Each takes the double, and returns a context manager."""

from unittest import mock

from tests.cuda.build import ROOT


def _dropping(gpu, is_dropped):
    """Lets no kernel run for which `is_dropped(name, stream)` holds when it is launched."""
    launch = gpu.launch

    def faulty(stream, name, kernel):
        launch(stream, name, (lambda: None) if is_dropped(name, stream) else kernel)

    return mock.patch.object(gpu, "launch", faulty)


def missing_barrier(gpu):
    lines = (ROOT / "csrc/cuda/attention.cu").read_text().splitlines()
    last_barrier = max(n for n, line in enumerate(lines, 1) if "__syncthreads" in line)
    gpu.controls.skipped_wait = f"attention.cu:{last_barrier}"
    return _dropping(gpu, lambda *_: False)


def candidate_fails_after_its_trial(gpu):
    """No trial captures the attention kernel for chunks, and a server's graphs do."""
    return _dropping(gpu, lambda name, s: name == "attend_chunks" and s.captured is not None)


def kernel_starts_too_early(gpu):
    """With dependent launch, a graph's attention overtakes the kernel that stores its keys."""

    def is_dropped(name, stream):
        is_past_the_selftest = gpu.counts["replays"] > 0
        in_a_graph = stream.captured is not None and is_past_the_selftest
        return gpu.dependent_launch and in_a_graph and name == "rope_store"

    return _dropping(gpu, is_dropped)


def loads_stop_arriving(gpu):
    """The selftest's one copy from the host arrives, and no later one does."""
    copies = iter([False])
    return _dropping(gpu, lambda _, stream: stream.role == "from_host" and next(copies, True))
