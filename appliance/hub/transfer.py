"""Downloads several files at once, and reports their progress as one task."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, TypeVar

from appliance.system.progress import Progress

if TYPE_CHECKING:
    from huggingface_hub import RepoFile

PARALLEL_FILES = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = PARALLEL_FILES
) -> list[Result]:
    """An error is raised once all the work has ended, but Ctrl-C does not wait for that."""
    pool = ThreadPoolExecutor(min(threads, PARALLEL_FILES))
    futures = [pool.submit(work, item) for item in items]
    wait(futures)
    pool.shutdown()
    return [future.result() for future in futures]


def download_progress(files: Iterable["RepoFile"]) -> Progress:
    return Progress("model_downloading", sum(file.size for file in files))


def download_file(
    hub_id: str, commit: str, file: "RepoFile", progress: Progress, **options: Any
) -> None:
    """Calls `hf_hub_download` with those options, and advances `progress` by the file's size."""
    from huggingface_hub import hf_hub_download

    counted = 0

    def reach(size_bytes: float) -> None:
        nonlocal counted
        if (step := min(int(size_bytes), file.size) - counted) > 0:
            counted += step
            progress.advance(step)

    hf_hub_download(hub_id, file.path, revision=commit, tqdm_class=silent_bar(reach), **options)
    reach(file.size)  # a copy from the hub's cache reports nothing


def silent_bar(reach: Callable[[float], None] = lambda _: None) -> Any:
    """Returns a progress bar class for the hub's client that only passes its count on.

    A Xet download makes two bars, for the bytes that have arrived and for those that are written.
    """
    from huggingface_hub.utils.tqdm import tqdm

    class SilentBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            reach(self.n)

    return SilentBar
