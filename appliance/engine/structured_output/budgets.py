"""The processor time and the memory that the masks of a request, and of a key, may take."""

from dataclasses import dataclass, field

from appliance.engine.sequence import SequenceGroup
from appliance.engine.step import Constraint, ConstraintError
from appliance.engine.tenants import Tenant
from appliance.wire import Grammar

# A step waits for its masks, so time is a bucket that holds this much and refills as tokens come.
# A request's is the smaller, so one that empties its own leaves the key's other requests enough.
REQUEST_SECONDS = 0.6
KEY_SECONDS = 0.85
SECONDS_A_TOKEN = 0.005  # and as much again for every VOCABULARY_UNIT tokens of the model
VOCABULARY_UNIT = 1 << 16
KEY_SECONDS_A_STEP = 0.25
DRAFT_RESERVE_SECONDS = 0.4  # with less left, a sequence goes on without drafts

# llguidance builds its lexer as it goes, and each sequence has a copy of its own.
REQUEST_BYTES = 384 << 20
KEY_BYTES = 1 << 30
KEY_COMPILED_BYTES = 512 << 20  # with more than this compiled, a key's next grammar waits

# A mask cannot be interrupted, so one that passes its budget runs on alone, and is thrown away.
MAX_OVERRUNS = 2  # requests of one key that may have such masks still running

TOO_SLOW = "it takes too long to apply; simplify its patterns, or ask for fewer choices"
TOO_LARGE = "it takes too much memory to apply; simplify its patterns, or ask for fewer choices"
KEY_TOO_SLOW = "this key's grammars together take too long to apply; send fewer at once"
KEY_TOO_LARGE = "this key's grammars together take too much memory; send fewer at once"


def compile_seconds(grammar: Grammar) -> float:
    """The time for a compilation. Unlike its trial, it has a real vocabulary for its first mask."""
    return 1.5 * grammar.trial_seconds + KEY_SECONDS


@dataclass(slots=True, eq=False)
class KeyBudget:
    seconds: float = 0
    grammars: "dict[RequestGrammar, None]" = field(default_factory=dict)  # compiled and in use
    overruns: "set[RequestGrammar]" = field(default_factory=set)


@dataclass(slots=True, eq=False)
class RequestGrammar:
    """The grammar of one API request, which all of its prompts and choices share."""

    source: Grammar
    tenant: Tenant
    groups: list[SequenceGroup]
    live_groups: int
    key: KeyBudget
    seconds: float
    compiled: Constraint | None = None  # it is never advanced: each sequence forks it
    grown_bytes: float = 0  # what the forks of its live sequences have added to the process
    touched_bytes: int = 0  # by the masks of this step, which `grown_bytes` does not hold yet
    overrunning_masks: int = 0
    failure: str | None = None

    @property
    def seconds_left(self) -> float:
        return min(self.seconds, self.key.seconds)

    def spend(self, seconds: float) -> None:
        """The key pays only for what the request was allowed, since beyond that it has failed."""
        self.key.seconds -= max(min(seconds, self.seconds_left), 0)
        self.seconds -= seconds

    def check(self) -> None:
        """Raises ConstraintError unless more work may begin. A failure is for good."""
        if self.failure is None:
            if self.seconds <= 0:
                self.failure = TOO_SLOW
            elif self.grown_bytes + self.touched_bytes > REQUEST_BYTES:
                self.failure = TOO_LARGE
            elif self.key.seconds <= 0 or len(self.key.overruns) >= MAX_OVERRUNS:
                self.failure = KEY_TOO_SLOW
            else:
                return
        raise ConstraintError(self.failure)
