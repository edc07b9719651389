"""A toy model and grammar, and the answer that each request must get from them."""

from dataclasses import dataclass

import numpy as np

from appliance.engine.step import ConstraintError
from appliance.wire import Score

VOCAB = 50
END = 0  # the grammar's end token
PERIOD = 5
PLACEHOLDER = 7  # the token that fills an image's positions
TOKEN_BYTES = 8


def scope_stamp(request):
    return hash(tuple(f"{len(request.owner)}:{request.owner}{request.cache_salt}".encode()))


def pixels_of(scope, tile):
    """Pixels differ by scope too, so that an embedding that crosses scopes reads as wrong."""
    return hash((scope, *tile.digest)).to_bytes(TOKEN_BYTES, signed=True) * tile.tokens


def extend_stamps(stamps, tokens, end, tiles):
    """Stamp p + 1 stands for all that the model computes at position p; stamp 0 is the scope."""
    stamp, first = stamps[-1], len(stamps) - 1
    images = {tile.start: (tile.rows, tile.columns, *tile.digest) for tile in tiles}
    for position, token in enumerate(tokens[first:end], first):
        stamp = hash((stamp, token, *images[position]) if position in images else (stamp, token))
        stamps.append(stamp)


def next_token(tokens, position, stamp, sampling, choice, allowed):
    """The lower the temperature, the more it repeats itself. With a top_k it sometimes fails."""
    noise = hash((stamp, sampling.seed, choice)) >> 8
    if sampling.top_k and noise % sampling.top_k == 0:
        return -1
    repeats = position >= PERIOD and noise % 64 >= 64 * sampling.temperature
    token = tokens[position + 1 - PERIOD] if repeats else (noise >> 6) % VOCAB
    for candidate in range(token, token + VOCAB):
        if allowed >> (candidate % VOCAB) & 1:
            return candidate % VOCAB
    return -1


def score_of(stamp, token):
    return Score(-float(hash((stamp, token)) % 9973), [])


ANY = (1 << VOCAB) - 1
BY_RESIDUE = [sum(1 << t for t in range(1, VOCAB) if t % 7 != residue) for residue in range(7)]


@dataclass
class Rule:
    """A Constraint for the source "LENGTH FAILS_AT": that many tokens, the last few optional."""

    length: int
    fails_at: int
    count: int = 0
    last: int = 0
    ended: bool = False

    @classmethod
    def compile(cls, source):
        if source == "bad":
            raise ConstraintError("it does not parse")
        return cls(*map(int, source.split()))

    def allowed(self):
        if self.count == self.fails_at:
            raise ConstraintError("it ran too long")
        if self.is_complete():
            return 1 << END
        return BY_RESIDUE[self.last % 7] | (self.count + 3 >= self.length) << END

    def fork(self):
        return Rule(self.length, self.fails_at, self.count, self.last, self.ended)

    def mask(self):
        return np.frombuffer(self.allowed().to_bytes(8, "little"), np.int32)

    def advance(self, token):
        assert self.allowed() >> token & 1, "advanced by a token that the mask barred"
        self.count, self.last, self.ended = self.count + 1, token, token == END

    def is_complete(self):
        return self.ended or self.count >= self.length


@dataclass
class Answer:
    tokens: list
    scores: list
    prompt_scores: list | None
    finish: str | None


def right_answer(request, choice):
    """Generates one token at a time, with no engine."""
    answer = Answer([], [], None, "length")
    try:
        rule = request.grammar and Rule.compile(request.grammar.source)
    except ConstraintError:
        return Answer([], [], None, "rejected")
    tokens, stamps = list(request.prompt), [scope_stamp(request)]
    extend_stamps(stamps, tokens, len(tokens), request.images)
    if request.score_prompt:
        answer.prompt_scores = list(map(score_of, stamps[1:], tokens[1:]))
    ends = request.grammar.end_tokens if request.grammar else ()
    stops = sum(1 << token for token in {*request.stop_tokens, *ends})
    for count in range(request.max_tokens):
        try:
            allowed = rule.allowed() if rule else ANY
        except ConstraintError:
            answer.finish = "rejected"
            break
        if count < request.min_tokens:
            allowed = allowed & ~stops or allowed
        token = next_token(tokens, len(tokens) - 1, stamps[-1], request.sampling, choice, allowed)
        if token < 0:
            answer.finish = "error"
            break
        answer.tokens.append(token)
        if request.logprobs is not None:
            answer.scores.append(score_of(stamps[-1], token))
        tokens.append(token)
        extend_stamps(stamps, tokens, len(tokens), request.images)
        if rule:
            rule.advance(token)
        if token in request.stop_tokens or (rule and rule.is_complete()):
            answer.finish = "stop"
            break
    return answer
