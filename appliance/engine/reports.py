"""Builds the report that the front gets after each step: outputs, events and statistics."""

from dataclasses import dataclass, field
from math import inf

from appliance.engine.drafting.proposer import Proposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.requests import OpenRequests
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.scheduler.scheduler import Scheduler
from appliance.wire import PixelsWanted, Report, Stats, StepStats

TENANT_BYTES_SECONDS = 1.0  # between two reports that list each tenant's cache, while there is work


@dataclass
class Reporter:
    _requests: OpenRequests
    _scheduler: Scheduler
    _cache: KVCacheManager
    _proposer: Proposer | None
    _steps: list[StepStats] = field(default_factory=list)
    _preemptions: int = 0
    _tenant_bytes_due: float = -inf

    def note_step(self, batch: ScheduledStep, seconds: float) -> None:
        decodes = batch.decodes
        prefill_tokens = sum(batch.step.counts[decodes:])
        self._steps.append(
            StepStats(seconds, len(batch.sequences), prefill_tokens, decodes + batch.drafted)
        )

    def report(self, now: float, *, progressed: bool, is_idle: bool) -> Report:
        """Hands over all that has happened since the last report."""
        requests, admission, proposer = self._requests, self._scheduler.admission, self._proposer
        outputs, requests.outputs = requests.outputs, []
        admitted, admission.first_admissions = admission.first_admissions, []
        preempted, admission.preempted = admission.preempted, []
        steps, self._steps = self._steps, []
        self._preemptions += len(preempted)
        running = len(self._scheduler.running)
        wanted: list[PixelsWanted] = []
        if encoder := self._scheduler.encoder:
            wanted, encoder.pixels.wanted = encoder.pixels.wanted, []
        device, host = self._cache.stats()
        stats = Stats(
            running,
            waiting=len(requests.sequences) - running,
            preemptions_total=self._preemptions,
            drafted_tokens_total=proposer.drafted_tokens if proposer else 0,
            accepted_tokens_total=proposer.accepted_tokens if proposer else 0,
            drafts_total=proposer.drafts if proposer else 0,
            encoded_tiles_total=encoder.encoded_tiles if encoder else 0,
            device=device,
            host=host,
            host_tokens=self._cache.offload.host_tokens,
        )
        tenant_bytes = None
        if is_idle or now >= self._tenant_bytes_due:
            tenant_bytes = self._cache.tenant_bytes()
            self._tenant_bytes_due = now + TENANT_BYTES_SECONDS
        return Report(outputs, stats, progressed, wanted, steps, admitted, preempted, tenant_bytes)
