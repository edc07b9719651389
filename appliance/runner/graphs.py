"""Runs a decoder on a step's batch: as a captured graph where there is one, else eagerly."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from appliance.engine.step import Step
from appliance.model.decoder import Decoder
from appliance.ops.interface import Batch, Span
from appliance.runner.acceptance import Acceptance, unsettled_rows
from appliance.runner.devices.interface import Device
from appliance.runner.image_inputs import ImageInputs

RECORDED_SHAPES = 64  # a CPU records each shape when it first occurs, and keeps this many
MAX_GRAPH_TOKENS = 512  # a larger step runs long enough to hide the cost of its launches

# A step is padded to the next size. That costs little, because small steps are memory-bound.
DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_TOKENS, 32))
MIXED_SIZES = (4, 8, 16, 24, 32, 48, *range(64, MAX_GRAPH_TOKENS, 32))  # with drafts or chunks

_NO_STEP = Step(rows=[], starts=[], counts=[], logit_rows=[])


def graph_sizes(sizes: tuple[int, ...], most_tokens: int) -> list[int]:
    largest = min(most_tokens, MAX_GRAPH_TOKENS)
    return [*(size for size in sizes if size < largest), largest] if largest else []


@dataclass(frozen=True, slots=True)
class _Pass:
    """A forward pass of one shape."""

    sequences: int
    tokens: int
    logit_rows: int
    indices: Tensor  # holds the batch's tensors one after another, so that one copy fills them
    batch: Batch
    run: Callable[[], None]
    after_sampling: Callable[[], None] | None


class GraphRunner:
    """Bind the decoder first, because captured graphs point into its cache.

    `follow` runs a draft head on each batch, after that batch's tokens have been sampled.
    """

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        acceptance: Acceptance,
        logits: Tensor,
        *,
        max_rows: int,
        max_tokens: int,
        follow: Callable[[Batch], None] | None = None,
        images: ImageInputs | None = None,
    ) -> None:
        self._images, self._mrope = images, images if images and images.has_mrope else None
        self._device, self._decoder, self._acceptance = device, decoder, acceptance
        self._logits, self._follow = logits, follow
        self._max_rows = min(max_rows, max_tokens)
        words = 4 * max_rows + 1 + 3 * max_tokens + len(logits)
        self._indices = torch.zeros(words, dtype=torch.int32, device=logits.device)
        self._recorded = lru_cache(RECORDED_SHAPES)(self._record)
        # Both lists rise in size. Only a decode graph includes the output head.
        self._decode_graphs: list[_Pass] = []
        self._mixed_graphs: list[_Pass] = []
        self._after_sampling: Callable[[], None] | None = None

    def capture_graphs(self, most_mixed_tokens: int, most_rows: int) -> None:
        """Captures the small steps now, on a device where a capture would stall serving."""
        if not self._device.properties.captures_at_start:
            return
        for size in reversed(graph_sizes(MIXED_SIZES, most_mixed_tokens)):
            drafted = size <= self._decoder.max_drafted_tokens
            eager = self._prepare(min(size, self._max_rows), size, 0, drafted=drafted)
            eager = replace(eager, run=partial(self._decoder.run_blocks, eager.batch))
            self._mixed_graphs.insert(0, self._warm_up_and_capture(eager))
        for size in reversed(graph_sizes(DECODE_SIZES, min(most_rows, self._max_rows))):
            eager = self._prepare(size, size, size, decodes=True)
            self._decode_graphs.insert(0, self._warm_up_and_capture(eager))

    def forward(self, step: Step) -> None:
        """Leaves the logits that the step asks for in the first rows of `logits`."""
        sequences, tokens, logit_rows = len(step.rows), sum(step.counts), sum(step.logit_rows)
        choices = self._device.choices
        drafted = bool(step.drafts and self._decoder.max_drafted_tokens)
        shape, logits = (sequences, tokens, logit_rows), self._logits
        if self._images and step.tile_reads:
            eager = self._load(self._prepare(*shape, _spans(step), drafted=drafted), step)
            batch, images = self._images.prepare(step, token_offsets(step), eager.batch)
            self._decoder.forward_images(batch, images, logits[:logit_rows])
        elif not self._device.properties.captures_at_start:
            self._load(self._recorded(*shape, drafted), step).run()
        elif tokens == sequences and (graph := _smallest_for(tokens, self._decode_graphs)):
            self._load(graph, step).run()
        elif (
            (choices is None or max(step.counts) <= choices.longest_replayed_chunk)
            and (graph := _smallest_for(tokens, self._mixed_graphs))
            and (graph.batch.drafted is not None or not drafted)
        ):
            # The output head is one of the largest matrices, so it runs eagerly without padding.
            exact = self._prepare(graph.sequences, graph.tokens, logit_rows)
            self._load(replace(exact, after_sampling=graph.after_sampling), step)
            graph.run()
            self._decoder.run_head(exact.batch, logits[:logit_rows])
        else:
            self._load(self._prepare(*shape, _spans(step), drafted=drafted), step).run()

    def finish(self) -> None:
        """Finishes the last pass, once its tokens have been sampled."""
        if self._after_sampling is not None:
            self._after_sampling()

    def _prepare(
        self,
        sequences: int,
        tokens: int,
        logit_rows: int,
        spans: tuple[Span, ...] | None = None,
        *,
        decodes: bool = False,
        drafted: bool = False,
    ) -> _Pass:
        sizes = [sequences, tokens, tokens if self._mrope else 0]
        sizes += [tokens, sequences, sequences + 1, sequences, logit_rows]
        indices = self._indices[: sum(sizes)]
        lengths, positions, rope_rows, token_rows, rows, offsets, flags, logit_tokens = (
            indices.split_with_sizes(sizes)
        )
        fields = rows, offsets, lengths, token_rows, positions, logit_tokens
        batch = Batch(*fields, spans, decodes, flags if drafted else None)
        # A draft head keeps plain positions throughout, which are consistent in its own cache.
        after_sampling = partial(self._finish, batch) if drafted or self._follow else None
        if self._mrope:
            batch = replace(batch, rope_rows=rope_rows)
        run = partial(self._decoder.forward, batch, self._logits[:logit_rows])
        return _Pass(sequences, tokens, logit_rows, indices, batch, run, after_sampling)

    def _finish(self, batch: Batch) -> None:
        if batch.drafted is not None:
            self._decoder.keep(batch, self._acceptance.kept)
        if self._follow is not None:
            self._follow(batch)

    def _record(self, sequences: int, tokens: int, logit_rows: int, drafted: bool) -> _Pass:
        return self._capture(self._prepare(sequences, tokens, logit_rows, drafted=drafted))

    def _capture(self, eager: _Pass) -> _Pass:
        capture, after = self._device.capture, eager.after_sampling
        return replace(eager, run=capture(eager.run), after_sampling=after and capture(after))

    def _warm_up_and_capture(self, eager: _Pass) -> _Pass:
        """Runs the pass once first, since libraries cannot initialize during a capture."""
        self._load(eager, _NO_STEP).run()
        self.finish()
        return self._capture(eager)

    def _load(self, chosen: _Pass, step: Step) -> _Pass:
        """Sends the step's batch to the device, so that the pass is ready to run."""
        self._acceptance.send(chosen.indices, *_batch_words(step, chosen, self._mrope))
        self._after_sampling = chosen.after_sampling
        return chosen


def token_offsets(step: Step) -> list[int]:
    """Returns the index in the batch of each sequence's first token."""
    offsets, total = [0] * len(step.rows), 0
    for i in _order(step):
        offsets[i], total = total, total + step.counts[i]
    return offsets


def _order(step: Step) -> list[int]:
    return sorted(range(len(step.rows)), key=step.counts.__getitem__)


def _smallest_for(tokens: int, graphs: list[_Pass]) -> _Pass | None:
    index = bisect_left(graphs, tokens, key=lambda graph: graph.tokens)
    return graphs[index] if index < len(graphs) else None


def _spans(step: Step) -> tuple[Span, ...]:
    offsets = token_offsets(step)
    return tuple(
        Span(step.rows[i], offsets[i], step.counts[i], step.starts[i] + step.counts[i])
        for i in _order(step)
    )


def _batch_words(
    step: Step, shape: _Pass, mrope: ImageInputs | None
) -> tuple[list[int], list[int]]:
    """Returns the batch's tensors as words, and the rows that `Acceptance.send` adds to them.

    The sequences are sorted by count and padded, but the logits keep the step's order.
    """
    rows, offsets, lengths = [], [0], []
    token_rows: list[int] = []
    positions: list[int] = []
    rope_rows: list[int] = []
    ends = [0] * len(step.rows)
    for i in _order(step):
        row, start, count = step.rows[i], step.starts[i], step.counts[i]
        if mrope:
            first = mrope.first_rope_row(row, start, len(positions))
            rope_rows += range(first, first + count)
        token_rows += [row] * count
        positions += range(start, start + count)
        ends[i] = len(positions)
        rows.append(row)
        offsets.append(ends[i])
        lengths.append(start + count)
    logit_tokens = [
        t for end, n in zip(ends, step.logit_rows, strict=True) for t in range(end - n, end)
    ]
    drafted = [int(row in step.drafts) for row in rows] if step.drafts else []
    words: list[int] = []
    for field, size, padding in (
        (lengths, shape.sequences, 0),
        (positions, shape.tokens, 0),
        (rope_rows, shape.tokens if mrope else 0, 0),
        (token_rows, shape.tokens, -1),
        (rows, shape.sequences, 0),
        (offsets, shape.sequences + 1, offsets[-1]),
        (drafted, shape.sequences, 0),
        (logit_tokens, shape.logit_rows, 0),
    ):
        words += field + [padding] * (size - len(field))
    if not step.unsettled:
        return words, []
    adding_rows = rows + [-1] * (shape.sequences - len(rows)) + token_rows
    if mrope:
        adding_rows += [-1] * (shape.tokens - len(token_rows)) + token_rows
    return words, unsettled_rows(adding_rows, step.unsettled)
