"""Requests for tests of exactness, and a loop that serves them on a real engine."""

from appliance.wire import Request, Sampling
from tests.support.checkpoints import random_tokens

# The first two are kept to a few tokens, so that they repeat themselves and drafts are accepted.
FEW = {5: 30.0, 6: 30.0}
SAMPLINGS = (
    Sampling(1, temperature=0, logit_bias=FEW),
    Sampling(2, temperature=0.3, logit_bias=FEW, frequency_penalty=0.01),
    Sampling(3, top_p=0.9, repetition_penalty=1.2),
    Sampling(4),
)
REQUESTS = [
    Request(number, random_tokens(length, number), 100, sampling, logprobs=3)
    for number, (length, sampling) in enumerate(zip((70, 49, 64, 101), SAMPLINGS, strict=True))
]


def serve(engine, requests):
    """Returns each request's prompt scores, tokens and scores, and the engine's last stats."""
    answers = {request.id: ([], [], []) for request in requests}
    for request in requests:
        engine.receive(request)
    while engine.busy:
        report = engine.step()
        for output in report.outputs:
            assert output.error is None
            prompt_scores, tokens, scores = answers[output.sequence]
            prompt_scores += (output.start and output.start.prompt_scores) or []
            tokens += output.tokens
            scores += output.scores or []
    return list(answers.values()), report.stats
