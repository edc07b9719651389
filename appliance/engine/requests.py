"""Opens a sequence for each choice of a request, and closes it when it ends or is aborted."""

from dataclasses import dataclass, field

from appliance.capacity.pools import Capacity
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduler.scheduler import Scheduler
from appliance.engine.sequence import Sequence, SequenceGroup, Status, least_chunk
from appliance.engine.step import ConstraintError
from appliance.engine.structured_output.compile_queue import CompileQueue
from appliance.engine.structured_output.masks import MaskBuilder
from appliance.engine.tenants import Tenants
from appliance.engine.validation import fault_in
from appliance.wire import Finish, Output, Pixels, Request


@dataclass
class OpenRequests:
    _scheduler: Scheduler
    _cache: KVCacheManager
    _tenants: Tenants
    _capacity: Capacity
    _grammars: CompileQueue
    _masks: MaskBuilder
    _arrivals: int = 0
    sequences: dict[int, Sequence] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)  # for the next report

    @property
    def awaits_compiler(self) -> bool:
        """Says whether every sequence waits for its grammar, so that there is nothing to run."""
        statuses = (sequence.status for sequence in self.sequences.values())
        return bool(self.sequences) and all(status is Status.COMPILING for status in statuses)

    def open(self, requests: list[Request], committed_steps: int) -> None:
        """Opens the prompts of one API request, which all have the same grammar."""
        groups = [group for request in requests if (group := self._open(request, committed_steps))]
        groups = [group for group in groups if group.live]  # A later id may have collided.
        if (source := requests[0].grammar) is None:
            for sequence in self._live_choices(groups):
                self._scheduler.admission.enqueue(sequence)
        elif groups:
            self._grammars.add(self._masks.open(source, groups))

    def take_compiled_grammars(self) -> None:
        """Queues the requests whose grammars have compiled, and fails those whose have not."""
        for grammar, result in self._grammars.take_results():
            choices = self._live_choices(grammar.groups)
            if choices and not isinstance(result, BaseException):
                grammar.compiled = result
                self.outputs.append(Output(choices[0].id))
            for sequence in choices:
                if isinstance(result, ConstraintError):
                    self.fail(sequence, "rejected", str(result))
                elif isinstance(result, BaseException):
                    self.fail(sequence, "error", f"the grammar compiler failed: {result!r}")
                else:
                    self._scheduler.admission.enqueue(sequence)

    def receive_pixels(self, pixels: Pixels) -> None:
        encoder, images = self._scheduler.encoder, self._capacity.images
        if encoder is None or images is None:
            return
        for sequence in encoder.pixels.waiting_for(pixels):
            expected = sequence.group.request.images[pixels.tile].tokens * images.token_bytes
            if len(pixels.data) == expected:
                encoder.pixels.store(sequence, pixels)
            else:
                error = f"image tile {pixels.tile} has {len(pixels.data)} bytes, not {expected}"
                self.fail(sequence, "error", error)

    def abort(self, ids: list[int]) -> None:
        aborted = set(ids)
        for id_ in sorted(aborted):
            if sequence := self.sequences.get(id_):
                self.close(sequence)
        self.outputs = [output for output in self.outputs if output.sequence not in aborted]

    def fail(self, sequence: Sequence, finish: Finish, error: str) -> None:
        self.outputs.append(Output(sequence.id, finish=finish, error=error))
        self.close(sequence)

    def close(self, sequence: Sequence) -> None:
        group = sequence.group
        group.live -= 1
        del self.sequences[sequence.id]
        self._scheduler.admission.finish(sequence)
        self._cache.forget(sequence)
        if unused := self._masks.forget(sequence):
            self._grammars.release(unused)
        if not group.live:
            self._tenants.leave(group.tenant)

    def _open(self, request: Request, committed_steps: int) -> SequenceGroup | None:
        ids = range(request.id, request.id + request.choices)
        limit = len(request.prompt) + max(request.max_tokens - 1, 0)
        fault = fault_in(request, self._capacity)
        images = self._capacity.images
        whole_tiles = request.images if images and images.bidirectional else ()
        pages = self._capacity.layout.running_pages(limit, least_chunk(whole_tiles))
        if fault is None and pages > self._capacity.device_pages:
            fault = f"{limit} tokens do not fit in the device's cache"
        if any(id_ in self.sequences for id_ in ids):
            self.abort(list(ids))  # The outputs of the two requests could not be told apart.
            fault = "its sequence ids are in use"
        if fault is not None:
            self.outputs += [Output(id_, finish="rejected", error=fault) for id_ in ids]
            return None

        tenant, stops = self._tenants.enter(request), frozenset(request.stop_tokens)
        now = self._tenants.now
        group = SequenceGroup(request, tenant, now, committed_steps, stops, len(ids), whole_tiles)
        choices = [
            Sequence(id_, group, arrival, limit, request.prompt)
            for arrival, id_ in enumerate(ids, self._arrivals + 1)
        ]
        self._arrivals += len(choices)
        self.sequences.update(zip(ids, choices, strict=True))
        self._cache.add(choices)
        return group

    def _live_choices(self, groups: list[SequenceGroup]) -> list[Sequence]:
        return [
            sequence
            for group in groups
            for id_ in range(group.request.id, group.request.id + group.request.choices)
            if (sequence := self.sequences.get(id_)) and sequence.group is group
        ]
