"""The messages between the front process and the engine process."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, msgpack
from msgspec.structs import replace

from appliance.config import CacheConfig, CandidateKernel, EngineConfig, ModelConfig

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 1024

Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
SequenceId = Annotated[int, Meta(ge=0, le=2**62)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Message(Struct, frozen=True, array_like=True, gc=False):
    """Both ends are always of one release, so fields are encoded by position."""


class Sampling(Message, frozen=True):
    """The settings for sampling. `appliance.ops.sampling` has the exact order of the steps."""

    seed: Seed = 0  # The front draws one if the client gives none.
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Natural = 0  # 0 turns it off.
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[Natural, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_LOGIT_BIASES)
    ] = {}


class ThoughtBudget(Message, frozen=True):
    """Bounds the reasoning that an output begins with: at the limit, its closer is forced."""

    max_tokens: Natural  # between the opener and the closer
    opener: tuple[Natural, ...]  # empty if the prompt ends inside the reasoning
    closer: Annotated[tuple[Natural, ...], Meta(min_length=1)]


class Grammar(Message, frozen=True):
    """A constraint on the whole output, compiled in the engine process."""

    source: str  # in llguidance's syntax; empty where only the reasoning is bounded
    # The tokens that may end the output wherever the grammar is satisfied.
    end_tokens: Annotated[tuple[Natural, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    thought: ThoughtBudget | None = None
    # A helper of the front has compiled it once as a trial, which took this much.
    trial_seconds: Annotated[float, Meta(ge=0, le=60)] = 0
    trial_bytes: Natural = 0


class ImageTile(Message, frozen=True):
    """A part of an image that the encoder reads at once. It fills one run of the prompt's tokens.

    Its pixels are not sent with the request. The engine asks for those that it has to encode.
    """

    start: Natural  # the position of its first token
    rows: Natural
    columns: Natural
    # A hash of the image's content and of all that was done to it to make this tile.
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Request(Message, frozen=True, tag=True):
    """One prompt. Its choices are the sequences `id`, `id + 1`, ... `id + choices - 1`."""

    id: SequenceId
    prompt: Annotated[list[Natural], Meta(min_length=1)]
    max_tokens: Natural  # with the prompt at most `Ready.max_context`; 0 only reads the prompt
    sampling: Sampling = Sampling()
    choices: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    # Every token that ends a sequence, the model's end tokens included unless they are ignored.
    stop_tokens: Annotated[tuple[Natural, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    min_tokens: Natural = 0  # Stop tokens are masked until the output has this many tokens.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None  # per token
    score_prompt: bool = False  # The prompt gets `logprobs` too.
    grammar: Grammar | None = None
    owner: str = ""  # the tenant's name; tenants share the engine fairly, and share no cache
    cache_salt: str = ""
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] = 0  # A lower one runs sooner.
    stable_length: Natural | None = None  # the prompt's tokens before the generation prompt
    share: Annotated[float, Meta(gt=0, le=1e6)] = 1.0  # the tenant's weight when tenants compete
    shared_length: Natural | None = None  # the prompt's tokens before the first user's text
    suppressed_first: tuple[Natural, ...] = ()  # masked for the output's first token
    images: tuple[ImageTile, ...] = ()  # in the prompt's order; a bundle has none


class Prompt(Message, frozen=True):
    """The fields in which a further prompt of a bundle differs from its first request."""

    id: SequenceId
    tokens: Annotated[list[Natural], Meta(min_length=1)]
    max_tokens: Natural
    seed: Seed


class Bundle(Message, frozen=True, tag=True):
    """The prompts of one API request. They share one copy of the grammar, and of all the rest."""

    first: Request
    others: list[Prompt]

    def requests(self) -> list[Request]:
        first, requests = self.first, [self.first]
        for other in self.others:
            sampling = replace(first.sampling, seed=other.seed)
            changes = {"id": other.id, "prompt": other.tokens, "max_tokens": other.max_tokens}
            requests.append(replace(first, sampling=sampling, **changes))
        return requests


def bundle(requests: Sequence[Request]) -> Request | Bundle:
    """Makes one message of requests that differ only in the fields of `Prompt`."""
    first, *rest = requests
    others = [Prompt(r.id, r.prompt, r.max_tokens, r.sampling.seed) for r in rest]
    return Bundle(first, others) if others else first


class Abort(Message, frozen=True, tag=True):
    """Ends sequences, with no further output. Unknown and finished ids are ignored."""

    sequences: list[SequenceId]


class PixelsWanted(Message, frozen=True):
    """Asks the front for a tile's pixels. After a preemption the engine may ask for them again."""

    request: SequenceId
    tile: Natural  # an index into the request's `images`


class Pixels(Message, frozen=True, tag=True):
    """Answers `PixelsWanted`. The engine drops the answer if it no longer needs it."""

    request: SequenceId
    tile: Natural
    data: bytes  # RGB in 8 bits, row by row


class Score(Message, frozen=True):
    """The model's own log-probability of one token, and its likeliest alternatives."""

    logprob: float
    top: list[tuple[int, float]]


_SCORES = msgpack.Decoder(Score)


class PromptScores(Message, frozen=True):
    """A collection of scores, each of which is decoded only when it is read.

    A prompt's scores may have a million alternatives, and decoding those with their report would
    block the front's event loop for seconds.
    """

    packed: list[bytes]

    @classmethod
    def of(cls, scores: list[Score]) -> "PromptScores":
        return cls(list(map(msgpack.encode, scores)))

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: int) -> Score:
        return _SCORES.decode(self.packed[index])

    def __iter__(self) -> Iterator[Score]:
        return (_SCORES.decode(packed) for packed in self.packed)  # Other threads run in between.

    def __contains__(self, score: object) -> bool:
        return any(score == own for own in self)


# With "rejected" the request is at fault, as for a bad grammar. With "error" the server is.
Finish = Literal["stop", "length", "rejected", "error"]


class Start(Message, frozen=True):
    """Accompanies a sequence's first output, once its prompt has been read."""

    cached_tokens: int
    queued_seconds: float
    prompt_scores: PromptScores | None = None  # for every prompt token but the first
    steps: int = 0  # how many steps the engine ran from the request's arrival to its first token
    # From its first admission to its first token. The wait for the host tier is a part of that.
    prefill_seconds: float = 0.0
    load_seconds: float = 0.0  # how long it waited for blocks from the host tier


class Output(Message, frozen=True):
    """The result of one step for one sequence.

    A request or bundle with a grammar first gets an empty output for its first sequence, once the
    grammar has compiled. If it does not compile, every sequence finishes as "rejected".
    """

    sequence: SequenceId
    tokens: list[int] = []  # A stop token is included.
    scores: list[Score] | None = None  # one for each token, if they were asked for
    start: Start | None = None  # sent once, with the first tokens or with a finish that has none
    finish: Finish | None = None
    error: str | None = None  # the cause of "rejected" or "error"; may quote the request


class TierStats(Message, frozen=True):
    """One tier of the cache. Totals count from the engine's start."""

    usage_ratio: float = 0.0  # the fraction that running requests hold
    filled_ratio: float = 0.0  # the fraction that is held or cached
    hit_tokens_total: int = 0
    evictions_total: int = 0
    received_bytes_total: int = 0  # copied in from the other tier


class Stats(Message, frozen=True):
    running: int = 0
    waiting: int = 0
    preemptions_total: int = 0
    drafted_tokens_total: int = 0
    accepted_tokens_total: int = 0
    device: TierStats = TierStats()
    host: TierStats = TierStats()
    host_tokens: int | None = None  # fewer than `Ready` said, if some memory could not be pinned
    encoded_tiles_total: int = 0
    drafts_total: int = 0  # one for each sequence in each step that verified drafted tokens of it


class Admitted(Message, frozen=True):
    """A sequence has been admitted for the first time, and its prompt looked up in the cache."""

    sequence: SequenceId
    queued_seconds: float  # since the engine received it
    prompt_tokens: int
    cached_tokens: int
    host_tokens: int  # the part of `cached_tokens` that comes from the host tier


class StepStats(Message, frozen=True):
    """The time and the size of one step."""

    seconds: float
    sequences: int
    prefill_tokens: int  # those that are computed again after a preemption count too
    decode_tokens: int  # drafted tokens count too


class Report(Message, frozen=True, tag=True):
    """Reports the engine's work since the last report, and serves as its heartbeat."""

    outputs: list[Output]
    stats: Stats
    progressed: bool = True  # It is False if there is work, and none of it could be done.
    wanted_pixels: list[PixelsWanted] = []
    # These happened since the last report. They include sequences that were aborted afterwards.
    steps: list[StepStats] = []
    admitted: list[Admitted] = []
    preempted: list[SequenceId] = []
    # The bytes that each tenant holds or has cached, on the device and on the host. A tenant that
    # is left out has none. It is sent about once a second and when work ends, and else is None.
    tenant_bytes: dict[str, tuple[int, int]] | None = None


class Launch(Message, frozen=True):
    """The settings that the engine process starts from. They hold no secret."""

    folder: str  # the model's files
    model: ModelConfig
    engine: EngineConfig
    cache: CacheConfig
    draft_folder: str | None = None  # the files of `model.draft_source`
    safe_mode: bool = False  # A GPU then uses no candidate kernel and no dependent launch.


class Spawn(Message, frozen=True):
    """The first message on the engine's standard input, which is a socket to the front."""

    launch: Launch
    parent_pid: int
    runtime_folder: str
    inbox: str  # the socket in that folder that the engine binds
    outbox: str  # the socket there that the front binds
    secret_files: tuple[str, ...]  # what the sandbox must hide
    intake_descriptor: int | None = None  # an inherited file that says how far the engine has read


class Phase(Message, frozen=True):
    """Tells the front what a starting engine does next. Sending one again renews its deadline.

    The engine writes it to its standard input before it begins, so it arrives even if the engine
    then crashes.
    """

    name: str  # completes the sentence "The engine failed while ..."
    kernel: CandidateKernel | None = None  # the candidate that is on trial
    has_safe_mode: bool = False  # The engine runs on a GPU, and is not in safe mode yet.
    checks_answers: bool = False  # This phase is the sanity check.


class Passage(Message, frozen=True):
    """A text for the sanity check: an introduction, and a sentence that the model must copy."""

    introduction: list[Natural]
    sentence: list[Natural]


class Ready(Message, frozen=True, tag=True):
    """The model is loaded and has generated once."""

    device: str
    kernels: str
    max_context: int
    device_tokens: int
    host_tokens: int
    resumes_anywhere: bool = True  # It is False if a hit needs a window or a checkpoint at its end.


class Failed(Message, frozen=True, tag=True):
    """Says why the engine is about to exit."""

    message: str
    bad_config: bool


ToEngine = Request | Bundle | Abort | Pixels
ToFront = Ready | Report | Failed
