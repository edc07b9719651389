"""Compares seeded random schemas, numbers and patterns with other implementations."""

import json
import math
import random
import re
from decimal import Decimal
from fractions import Fraction
from itertools import permutations, product

import jsonschema
import pytest

from appliance.front.text.chat import Expectation, OutputShape
from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.json_schema.check import violation
from tests.engine.structured_output.grammars import compiled
from tests.front.text.grammar.json_schema.judging import Judge
from tests.front.text.grammar.json_schema.walks import errors_in, random_reply
from tests.front.text.models import EFFORT, sample

pytestmark = pytest.mark.slow

SCALARS = ["", "a", "b", "ab", "bb", "é", 0, 1, 2, -3, 2.5, 0.5, True, False, None]


def random_schema(chooser, depth):
    def part():
        return (
            chooser.random() < 0.5 if chooser.random() < 0.1 else random_schema(chooser, depth - 1)
        )

    def keys():
        return chooser.sample("abc", chooser.randint(1, 2))

    count = chooser.randint(0, 2)
    keywords = {
        "type": lambda: chooser.choice(["string", "integer", "number", "object", "array", "null"]),
        "enum": lambda: chooser.sample(["a", "bb", 1, 2.5, True, None, [1], {"a": 1}], 3),
        "pattern": lambda: chooser.choice(["^a", "b$", "^[ab]*$", "^(?!a)", r"(.)\1"]),
        "required": keys,
        "uniqueItems": lambda: True,
        "multipleOf": lambda: chooser.choice([2, 3, 0.5]),
        "dependentRequired": lambda: {"a": keys()},
        chooser.choice(["minimum", "exclusiveMaximum", "minLength", "maxLength"]): lambda: count,
        chooser.choice(["minItems", "maxItems", "minProperties", "maxProperties"]): lambda: count,
        chooser.choice(["minContains", "maxContains"]): lambda: count,
    }
    if depth:
        single = ["not", "if", "then", "else", "items", "contains", "propertyNames"]
        single += ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"]
        keywords |= dict.fromkeys(single, part)
        several = ["oneOf", "anyOf", "allOf", "prefixItems"]
        keywords |= dict.fromkeys(several, lambda: [part(), part()])
        keywords["properties"] = lambda: {key: part() for key in keys()}
        keywords["dependentSchemas"] = lambda: {"b": part()}
        keywords["patternProperties"] = lambda: {"^a": part(), "b": part()}
    chosen = chooser.sample(list(keywords), 1 + chooser.randint(0, 1 + depth))
    return {name: keywords[name]() for name in chosen + ["then", "else"] * ("if" in chosen)}


def random_value(chooser, depth):
    kind = chooser.randrange(3) if depth else 0
    items = [random_value(chooser, depth - 1) for _ in range(kind and chooser.randint(0, 3))]
    if kind == 2:
        return dict(zip(chooser.sample(["a", "b", "c", "ab"], 3), items, strict=False))
    return items if kind else chooser.choice(SCALARS)


def orderings(value):
    """Yields the value with its keys in every order, since one of those is the schema's."""
    if isinstance(value, list):
        yield from map(list, product(*map(orderings, value)))
    elif isinstance(value, dict):
        for keys in permutations(value):
            for values in product(*(orderings(value[key]) for key in keys)):
                yield dict(zip(keys, values, strict=True))
    else:
        yield value


def test_a_value_is_returned_if_and_only_if_it_is_valid():
    chooser, verdicts = random.Random(0), []
    for _ in range(200 * EFFORT):
        schema = random_schema(chooser, 2)
        validator = jsonschema.Draft202012Validator(schema)
        try:
            returns = Judge(schema).returns
        except SchemaError as error:
            returns = None
            assert "no value" in str(error), schema  # noqa: PT017
        for value in (random_value(chooser, chooser.randint(1, 2)) for _ in range(25)):
            verdicts.append(validator.is_valid(value))
            texts = map(json.dumps, orderings(value) if verdicts[-1] else [value])
            assert bool(returns and any(map(returns, texts))) == verdicts[-1], (schema, value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_a_random_reply_passes_its_check_if_and_only_if_it_is_valid():
    chooser, model, valid, rounds = random.Random(1), sample(), 0, 80 * EFFORT
    for _ in range(rounds):
        schema = random_schema(chooser, 2)
        expected = Expectation(shape=OutputShape(schema))
        try:
            check, constraint = Judge(schema).grammar.answer_check, compiled(model, expected)
        except SchemaError:
            continue
        for reply in filter(
            None, (random_reply(model, constraint, expected, chooser) for _ in range(5))
        ):
            is_good = not (check and violation(check, reply))
            assert is_good == (not errors_in(reply, schema)), (schema, reply)
            valid += is_good
    assert valid > 3 * rounds


def random_number(chooser):
    digits = chooser.choice([0, 1, 1, 2, 3, 17])
    number = round(chooser.uniform(-1, 2), digits) * 10 ** chooser.choice(
        [0, 0, 0, 1, 3, -2, -7, 20]
    )
    number = float(f"{number:.{digits + 1}g}")
    return int(number) if number.is_integer() and chooser.random() < 0.7 else number


def test_a_number_is_returned_if_and_only_if_it_is_in_range():
    chooser, verdicts = random.Random(0), []
    tests = {
        "minimum": lambda number, limit: number >= limit,
        "exclusiveMinimum": lambda number, limit: number > limit,
        "maximum": lambda number, limit: number <= limit,
        "exclusiveMaximum": lambda number, limit: number < limit,
        "multipleOf": lambda number, limit: number % limit == 0,
    }
    for _ in range(200 * EFFORT):
        low, high = sorted([random_number(chooser), random_number(chooser)])
        step = chooser.choice([0.01, 0.25, 0.5, 1.5, 2.5, 1, 2, 3, 5, 60, 100, 0.0625])
        limits = dict(zip(tests, [low, low, high, high, step], strict=True))
        limits = {name: limits[name] for name in chooser.sample(list(tests), chooser.randint(0, 3))}
        kind = chooser.choice(["number", "number", "integer"])
        try:
            returns = Judge({"type": kind, **limits}).returns
        except SchemaError:
            returns = None
        near = [math.nextafter(end, side) for end in (low, high) for side in (-math.inf, math.inf)]
        near = [number for number in near if abs(number) < 1e15 and "multipleOf" not in limits]
        numbers = [low, high, 0, *near, *(random_number(chooser) for _ in range(10))]
        numbers += [round(step * chooser.randint(-9, 99), 4) for _ in range(5)]
        for number in numbers:
            exact = Fraction(str(number))
            is_valid = all(tests[name](exact, Fraction(str(limits[name]))) for name in limits)
            is_valid &= kind == "number" or exact.denominator == 1
            texts = [str(int(exact))] if exact.denominator == 1 else [json.dumps(number)]
            if kind == "number" and abs(exact) > 1e-7:
                texts += [json.dumps(number), f"{Decimal(str(number)):f}"]
            if abs(exact) > 2**53 and "multipleOf" in limits:
                continue  # No float that large is a multiple of anything for sure.
            for text in texts:
                assert bool(returns and returns(text)) == is_valid, (kind, limits, text)
            verdicts.append(is_valid)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer"},
        {"type": "integer", "minimum": 0, "multipleOf": 3},
        {"type": "number"},
        {"type": "number", "maximum": 10},
        {"type": "number", "minimum": 0, "multipleOf": 0.01},
        {"enum": [1.5]},
    ],
)
def test_a_number_ends_and_is_finite(schema):
    judge = Judge(schema)
    for start, digit in product(["1", "-1", "1.5", "0.", "1e", "1e-"], "039"):
        assert not judge.allows(start + digit * 100)
    assert not any(map(judge.allows, ["1e309", "-2e308", "99e308"]))


def test_no_decimal_rounds_onto_an_exclusive_bound():
    judge = Judge({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1})
    assert judge.allows("0.9999999999999999")
    assert not any(map(judge.allows, ["0." + "9" * 20, "0", "0.0", "-0", "1e-400"]))


def random_pattern(chooser, depth):
    units = []
    for _ in range(chooser.randint(1, 3)):
        unit = chooser.choice(["a", "b", ".", "[^a]", r"\s", r"\W", '"', "^", "$", "(?<!a)", r"\b"])
        if depth and chooser.random() < 0.4:
            inner = "|".join(
                random_pattern(chooser, depth - 1) for _ in range(chooser.randint(1, 2))
            )
            unit = f"({chooser.choice(['', '', '?=', '?!'])}{inner})"
        repeats = not unit.startswith(("^", "$", "(?", r"\b"))
        units.append(unit + (chooser.choice(["", "", "*", "?", "{2}"]) if repeats else ""))
    return "".join(units)


@pytest.mark.parametrize("negated", [False, True])
def test_a_string_is_returned_if_and_only_if_re_agrees(negated):
    chooser, exact, rounds = random.Random(negated), 0, 150 * EFFORT
    for _ in range(rounds):
        pattern = random_pattern(chooser, 2)
        keywords = {"not": {"pattern": pattern}} if negated else {"pattern": pattern}
        judge = Judge({"type": ["string", "null"], "anyOf": [{"type": "null"}, keywords]})
        exact += judge.grammar.answer_check is None
        reference = re.compile(pattern.replace("$", r"\Z"), re.ASCII)
        for _ in range(12):
            value = "".join(chooser.choices('aab"\né/😀', k=chooser.randint(0, 4)))
            text = json.dumps(value, ensure_ascii=chooser.random() < 0.5)
            assert judge.returns(text) == (bool(reference.search(value)) != negated), (
                pattern,
                value,
            )
    assert exact > 0.3 * rounds
