"""The processor time and the memory that the masks of a request, and of a tenant, may take.

A tenant that needs many masks is only slowed down: its sequences take turns, so that no step waits
long for it. A request fails only if its own masks are too costly.
"""

from dataclasses import dataclass, field

from appliance.engine.sequence import SequenceGroup
from appliance.engine.step import Constraint, ConstraintError
from appliance.engine.tenants import TenantState
from appliance.wire import Grammar

MASK_SECONDS = 0.6  # for one sequence's masks in one step
# A tenant earns this much at each step, and may begin masks for as long as it has any left.
TENANT_SECONDS_A_STEP = 0.15
TENANT_SECONDS = 0.3  # the most that it can save up

# A request starts with MASK_SECONDS, and with more for each sequence's first, slower masks.
SECONDS_A_SEQUENCE = 0.02
SECONDS_A_TOKEN = 0.005  # earned by each token, and again for each VOCABULARY_UNIT of vocabulary
VOCABULARY_UNIT = 1 << 16
DRAFT_RESERVE_SECONDS = 0.4  # With less than this left, a request goes on without drafts.

# llguidance builds its lexer as it goes, and each sequence has a copy of its own.
REQUEST_BYTES = 384 << 20
TENANT_BYTES = 1 << 30
TENANT_COMPILED_BYTES = 512 << 20  # With more than this compiled, a tenant's next grammar waits.

# A mask cannot be interrupted, so one that overruns its budget runs on and is then discarded.
MAX_OVERRUNS = 2  # how many requests of one tenant may have such masks still running

TOO_SLOW = "it takes too long to apply; simplify its patterns, or ask for fewer choices"
TOO_LARGE = "it takes too much memory to apply; simplify its patterns, or ask for fewer choices"
TENANT_OVERRAN = "other grammars of this key took too long, and are still running; try again later"
TENANT_TOO_LARGE = "this key's grammars together take too much memory; send fewer at once"


def compile_seconds(grammar: Grammar) -> float:
    """Returns a compilation's time limit. Unlike the front's trial, it also makes a first mask."""
    return 1.5 * grammar.trial_seconds + MASK_SECONDS


@dataclass(slots=True, eq=False)
class TenantBudget:
    seconds: float = 0  # Below zero the tenant is in debt, and its sequences skip steps.
    grammars: "dict[RequestGrammar, None]" = field(default_factory=dict)  # an ordered set
    overruns: "set[RequestGrammar]" = field(default_factory=set)


@dataclass(slots=True, eq=False)
class RequestGrammar:
    """The grammar of one API request, which all of its prompts and choices share."""

    source: Grammar
    tenant: TenantState
    groups: list[SequenceGroup]
    tenant_budget: TenantBudget
    most_seconds: float = field(init=False)
    seconds: float = field(init=False)
    advance_seconds: float = 0  # spent by the engine's own thread to consume this step's tokens
    compiled: Constraint | None = None  # It is never advanced, and each sequence forks it.
    grown_bytes: float = 0  # what the forks of its live sequences have added to the process
    touched_bytes: int = 0  # touched by this step's masks, and not yet in `grown_bytes`
    overrunning_masks: int = 0
    failure: str | None = None

    def __post_init__(self) -> None:
        sequences = sum(group.live for group in self.groups)
        self.seconds = self.most_seconds = MASK_SECONDS + SECONDS_A_SEQUENCE * sequences

    def spend(self, seconds: float) -> None:
        self.seconds -= seconds
        self.tenant_budget.seconds -= seconds

    def check(self) -> None:
        """Raises ConstraintError if the request has passed a limit. The failure is permanent."""
        if self.failure is None:
            if self.seconds <= 0 or self.advance_seconds > TENANT_SECONDS:
                self.failure = TOO_SLOW
            elif self.grown_bytes + self.touched_bytes > REQUEST_BYTES:
                self.failure = TOO_LARGE
            elif len(self.tenant_budget.overruns) >= MAX_OVERRUNS:
                self.failure = TENANT_OVERRAN
            else:
                return
        raise ConstraintError(self.failure)
