"""Runs a Decoder with no engine, on scattered blocks whose unwritten bytes are all NaN."""

import itertools

import torch

from appliance.model.decoder import Decoder
from appliance.model.loader.weights import load_weights
from appliance.ops.interface import Batch, Span
from appliance.ops.reference import ReferenceOps
from appliance.spec import load_spec
from appliance.spec.kv_cache import blocks_for


class Driver:
    def __init__(
        self,
        folder,
        ops=None,
        *,
        dtype=None,
        quantization="none",
        rows=3,
        context=256,
        weights=None,
        cache="auto",
    ):
        self.spec, self.ops = load_spec(folder).with_cache(cache), ops or ReferenceOps()
        if dtype is None:
            on_cpu = self.ops.dtype == torch.float32
            dtype = getattr(torch, self.spec.dtype) if on_cpu else self.ops.dtype
        self.weights = weights or load_weights(folder, self.spec, self.ops, dtype, quantization)
        limits = {
            "max_tokens": rows * context,
            "max_logit_rows": rows * context,
            "max_context": context,
        }
        self.decoder = Decoder(self.spec, self.weights, self.ops, **limits)
        generator = torch.Generator().manual_seed(0)
        pools, tables = [], []
        for kind in self.spec.cache_kinds():
            count = rows * (1 if kind.state == "recurrent" else blocks_for(context))
            pools.append(self.ops_tensor([255], torch.uint8).repeat(count, kind.block_bytes))
            blocks = torch.randperm(count, generator=generator).view(rows, -1)
            tables.append(self.ops_tensor(blocks.tolist()))
        self.history = self.ops_tensor([0]).repeat(rows, context + 1)
        self.decoder.bind(pools, tables, self.history)

    def ops_tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.ops.device)

    def step(self, chunks, *, draw=True, padding=0):
        """Computes `{row: (start, tokens)}`, and gives each row's logits."""
        chunks = sorted(chunks.items(), key=lambda item: len(item[1][1]))
        offsets = [0, *itertools.accumulate(len(tokens) for _, (_, tokens) in chunks)]
        spans = []
        for (row, (start, tokens)), offset in zip(chunks, offsets, strict=False):
            self.history[row, start : start + len(tokens)] = self.ops_tensor(tokens)
            spans.append(Span(row, offset, len(tokens), start + len(tokens)))
        positions = [p for span in spans for p in range(span.length - span.count, span.length)]
        batch = Batch(
            rows=self.ops_tensor([span.row for span in spans] + [0] * padding),
            offsets=self.ops_tensor(offsets + offsets[-1:] * padding),
            lengths=self.ops_tensor([span.length for span in spans] + [0] * padding),
            token_rows=self.ops_tensor(
                [s.row for s in spans for _ in range(s.count)] + [-1] * padding
            ),
            positions=self.ops_tensor(positions + [0] * padding),
            logit_tokens=self.ops_tensor(list(range(len(positions))) if draw else []),
            spans=None if padding else tuple(spans),
        )
        logits = torch.empty(len(batch.logit_tokens), self.spec.vocab_size, device=self.ops.device)
        self.decoder.forward(batch, logits)
        return {span.row: logits[span.offset :][: span.count].cpu() for span in spans}

    def logprobs(self, tokens, cuts=(), row=0):
        """Returns one sequence's logprobs, computed in chunks that end at `cuts`."""
        bounds = itertools.pairwise([0, *cuts, len(tokens)])
        chunks = [self.step({row: (start, tokens[start:end])})[row] for start, end in bounds]
        return torch.cat(chunks).log_softmax(-1)
