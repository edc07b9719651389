"""The persistent batch: each running sequence's tokens, block tables and sampling settings."""

import hashlib
import struct

import numpy as np
import torch

from appliance.engine.step import NewSequence, Step
from appliance.ops.sampling import Setting
from appliance.runner.uploads import Uploader
from appliance.spec.kv_cache import blocks_for

# This packs the words of `Setting` that come before the biases. The eight bytes are the key.
_SETTINGS = struct.Struct("<6fi8s3i")
_BIAS = struct.Struct("<if")


class PersistentBatch:
    """A sequence keeps its row while it runs, so a step sends only what has changed."""

    def __init__(
        self, device: torch.device, uploader: Uploader, *, rows: int, kinds: int, max_context: int
    ) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        # The history is not initialized, so on a CPU the unused part of it takes no memory.
        self.history = torch.empty(rows, max_context + 1, dtype=torch.int32, device=device)
        self.tables = zeros(kinds, rows, blocks_for(max_context))
        self.settings = zeros(rows, Setting.WORDS)
        self.logprobs: list[int | None] = [None] * rows  # the host's copy of that setting
        self._uploader = uploader

    def update(self, step: Step) -> None:
        for sequence in step.new_sequences:
            self._add(sequence)
        if step.tables:
            _, rows, entries = self.tables.shape
            index = [(kind * rows + row) * entries + entry for kind, row, entry, _ in step.tables]
            self._uploader.scatter(self.tables.view(-1), index, [edit[3] for edit in step.tables])

    def write_drafts(self, step: Step) -> None:
        """Writes the drafts that the host proposed into their rows' histories."""
        index: list[int] = []
        tokens: list[int] = []
        for row, start in zip(step.rows, step.starts, strict=True):
            if draft := step.drafts.get(row):
                first = row * self.history.shape[1] + start + 1
                index += range(first, first + len(draft))
                tokens += draft
        self._uploader.scatter(self.history.view(-1), index, tokens)

    def _add(self, sequence: NewSequence) -> None:
        self.logprobs[sequence.row] = sequence.logprobs
        self._uploader.send(self.history[sequence.row, : len(sequence.tokens)], sequence.tokens)
        words = np.frombuffer(_pack_settings(sequence), np.int32)
        self._uploader.send(self.settings[sequence.row, : len(words)], words)


def _pack_settings(sequence: NewSequence) -> bytes:
    sampling = sequence.sampling
    key = hashlib.blake2b(
        struct.pack("<qi", sampling.seed, sequence.choice), digest_size=8
    ).digest()
    head = _SETTINGS.pack(
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        sampling.top_k,
        key,
        sequence.prompt_length,
        -1 if sequence.logprobs is None else sequence.logprobs,
        len(sampling.logit_bias),
    )
    return head + b"".join(_BIAS.pack(*bias) for bias in sampling.logit_bias.items())
