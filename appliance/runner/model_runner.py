"""Carries out the scheduler's steps on a device. The same code runs on a CPU and on a GPU."""

from collections.abc import Collection, Mapping

import torch
from msgspec.structs import replace

from appliance.capacity.pools import Capacity
from appliance.engine.step import Mask, Step, StepResult, Transfer
from appliance.model.decoder import Decoder
from appliance.model.drafts.decoder import DraftDecoder
from appliance.runner.acceptance import Acceptance
from appliance.runner.batch import PersistentBatch
from appliance.runner.devices.interface import Device
from appliance.runner.drafting import DraftRunner
from appliance.runner.graphs import GraphRunner
from appliance.runner.image_inputs import ImageInputs
from appliance.runner.sampler import Sampler
from appliance.runner.tile_pool import TilePool
from appliance.runner.transfers import KVStorage
from appliance.runner.uploads import Uploader
from appliance.runner.verification import Verifier


class ModelRunner:
    """Implements `appliance.engine.step.Runner`. All its memory is allocated when it is made."""

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        capacity: Capacity,
        draft: DraftDecoder | None = None,
        encoder_threads: int = 1,
    ) -> None:
        self.capacity = capacity
        self.properties = device.properties
        uploader = Uploader(device)
        logits = torch.empty(capacity.max_logit_rows, capacity.vocab_size, device=device.ops.device)
        self._batch = PersistentBatch(
            device.ops.device,
            uploader,
            rows=capacity.max_rows,
            kinds=len(capacity.kinds),
            max_context=capacity.max_context,
        )
        self._storage = KVStorage(device, capacity)
        for each in filter(None, (decoder, draft)):
            each.bind(self._storage.on_device, self._batch.tables.unbind(), self._batch.history)
        rows, tokens = capacity.max_rows, capacity.max_step_tokens
        acceptance = Acceptance(
            device.ops, uploader, rows=rows, most_words=rows + max(2 * tokens, len(logits))
        )
        self._sampler = sampler = Sampler(device, uploader, acceptance, self._batch, logits)
        self._verifier = Verifier(
            device, uploader, acceptance, sampler, self._batch.history, capacity.max_drafted_tokens
        )
        self._drafter = None
        if draft is not None:
            self._drafter = DraftRunner(device, draft, acceptance, sampler, logits, capacity)
        self.draft_model = self._drafter.model if self._drafter else None
        self._images = None
        if capacity.images is not None:
            encoder, hidden = decoder.workspace.weights.encoder, decoder.spec.hidden_size
            assert encoder is not None
            pool = TilePool(encoder, uploader, capacity.images, hidden, encoder_threads)
            self._images = ImageInputs(decoder, pool, uploader, rows)
        self._graphs = GraphRunner(
            device,
            decoder,
            acceptance,
            logits,
            max_rows=rows,
            max_tokens=tokens,
            follow=self._drafter.follow if self._drafter else None,
            images=self._images,
        )
        self._graphs.capture_graphs(tokens, rows)
        self._unsampled: Step | None = None

    def suppress(self, tokens: Collection[int]) -> None:
        self._sampler.suppress(tokens)

    def forward(self, step: Step) -> None:
        if self._unsampled is not None:
            raise RuntimeError("a forward pass would overwrite logits that have not been sampled")
        self._unsampled = step
        self._batch.update(step)
        if self._images:
            self._images.update(step)
        self._storage.duplicate(step.restores)
        if self._drafter:
            self._drafter.draw(step)
        elif step.drafts:
            self._batch.write_drafts(step)
        self._verifier.note(step, drawn=self._drafter is not None)
        if step.rows:
            self._graphs.forward(step)

    def drafts(self) -> dict[int, list[int]]:
        return self._verifier.newest()

    def sample(self, masks: Mapping[int, Mask], last_draws: Collection[int] = ()) -> None:
        step, self._unsampled = self._unsampled, None
        if step is None:
            raise RuntimeError("there is no forward pass to sample")
        self._sampler.sample(step, masks)
        self._verifier.accept(step, last_draws)
        if step.rows:
            self._graphs.finish()
            if self._drafter:
                self._drafter.carry(step)
        self._storage.duplicate(step.snapshots)

    def collect(self) -> StepResult:
        result, drafts = self._sampler.collect(), self._verifier.collect()
        return replace(result, drafts=drafts) if drafts else result

    def move(self, pages: list[tuple[int, int]]) -> None:
        self._storage.move(pages)

    def host_pages(self) -> tuple[int, bool]:
        return self._storage.host_pages()

    def transfer(self, transfer: Transfer) -> None:
        self._storage.start(transfer)

    def finished_transfers(self) -> list[int]:
        return self._storage.finished()
