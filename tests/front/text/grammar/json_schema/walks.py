"""Writes random replies under a grammar's masks, and validates them with `jsonschema`."""

import json

import jsonschema
import numpy as np

MAX_TOKENS = 3000
CLOSERS = ['"', '<|"|>', "\n</parameter>", "]", "}", "</function>"]
OPENERS = [",", "{", "[", "<parameter="]


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def random_reply(model, constraint, expected, chooser):
    """Returns a random answer or first call's arguments, or None if the reply does not end.

    Texts stay short, and containers grow until it is time to close them.
    """
    constraint, tokens, planned = constraint.fork(), [], []
    closers, openers = ([*map(model.encode, texts)] for texts in (CLOSERS, OPENERS))
    while not constraint.is_complete():
        if len(tokens) > MAX_TOKENS:
            return None
        options = allowed(constraint)
        if not (planned and planned[0] in options):
            late = chooser.random() < len(tokens) / 400
            wanted = closers if late else closers[:3] if len(options) > 100 else openers
            wanted = [nudge for nudge in wanted if nudge[0] in options]
            nudged = wanted and chooser.random() < (0.9 if late else 0.4)
            planned = list(chooser.choice(wanted)) if nudged else [int(chooser.choice(options))]
        tokens.append(planned.pop(0))
        constraint.advance(tokens[-1])
    reply = model.decode(tokens, expected)[0]
    return reply["calls"][0][1] if expected.must_call else reply["text"]


def errors_in(text, schema):
    validator = jsonschema.validators.validator_for(schema)
    checker = validator(schema, format_checker=validator.FORMAT_CHECKER)
    return [
        f"{error.json_path}: {error.message}" for error in checker.iter_errors(json.loads(text))
    ]
