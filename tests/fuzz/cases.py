"""Builds valid requests that are as costly as the limits allow, from a seeded random source."""

import itertools
import json
import string
from dataclasses import dataclass

from appliance import wire
from appliance.front import limits
from appliance.front.text.grammar.client_grammar import MAX_GRAMMAR_CHARACTERS

CONTEXT = 8192
BODY_BYTES = (16 << 20) - (256 << 10)  # This leaves room for the other fields.
WIDE = "\U0001f600"  # With this in it, a Python string takes four bytes for each character.


@dataclass
class Case:
    path: str
    body: dict | None  # None makes the request a GET.
    decoding_seconds: float = 0  # Its images may add this much processor time to its admission.


def near(random, limit):
    """Returns a size that is usually at the limit or just below it, and sometimes far smaller."""
    fraction = random.choice([1, 1, random.uniform(0.5, 1), random.uniform(0.02, 0.5)])
    return max(1, int(limit * fraction))


def largest(random, make, limit, size=len):
    """Returns the largest `make(count)` whose size is within a bound near `limit`."""
    bound, low, high = near(random, limit), 1, 2
    while size(make(high)) <= bound and high < 1 << 20:
        low, high = high, 2 * high
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if size(make(middle)) <= bound else (low, middle)
    return make(low)


def names(count):
    spelt = itertools.product(string.ascii_lowercase, repeat=4)
    return ["".join(letters) for letters in itertools.islice(spelt, count)]


def chained(rule, first, count, spell=str):
    links = [first, *map(spell, names(count)), '"a"']
    return "\n".join(rule.format(*pair) for pair in itertools.pairwise(links))


def overlapping(count):
    return " | ".join(f"/[ -z]*{string.ascii_lowercase[i % 26]}[ -z]*~{i}/" for i in range(count))


GRAMMARS = {
    "rule chain": lambda n: chained("{}:{}", "start", n),
    "terminal chain": lambda n: chained('{}:"a" {}?', "start", n, str.upper),
    "gbnf chain": lambda n: chained('{0} ::= "(" {0} ")" | {1}', "root", n),
    "doubling": lambda n: chained("{0}:{1} {1}", "start", n, str.upper),
    "gbnf literals": lambda n: "root ::= " + " | ".join(f'"{k}" root?' for k in names(n)),
    "slow first mask": lambda n: f"start: {overlapping(n)}",
    "slow second mask": lambda n: f'start: "1" w\nw: {overlapping(n)}',
    "ambiguous": lambda n: "start: s\ns: /[a-z ]/" + " | s s" * n,
    "optional parts": lambda n: "start: " + "x? " * n + '\nx: /[a-z]/ | " "',
    "counts": lambda n: chained("{}:{}{{1,999}}", "start", n),
}
REGEXES = {
    "folded classes": lambda n: "(?i)" + r"[\S]" * n,
    "unicode classes": lambda n: r"\pL\pN?" * n,
    "many states": lambda n: "|".join(f"(?s:.*)[a-m](?s:.{{{20 + i}}})" for i in range(n)),
    "optional letters": lambda n: "[a-z ]?" * n,
    "nested counts": lambda n: "(" * min(n, 9) + "[a-z ]" + "{1,99})" * min(n, 9) + "x?" * n,
}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def referring(count, link, last):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return record(a={"$ref": "#/$defs/0"}) | {"$defs": definitions | {str(count): last}}


def pattern(text):
    return {"type": "string", "pattern": text}


SCHEMAS = {
    "reference chain": lambda n: referring(n, lambda inner: {"items": inner}, {}),
    "forks": lambda n: referring(12, lambda inner: {"anyOf": [inner] * 2}, {"const": [1.5] * n}),
    "joins": lambda n: referring(n, lambda inner: {"allOf": [inner] * 2}, {"type": "string"}),
    "negations": lambda n: referring(n, lambda inner: {"not": inner}, {"type": "null"}),
    "optional properties": lambda n: {"type": "object", "properties": {k: {} for k in names(n)}},
    "enum": lambda n: record(a={"enum": names(n)}),
    "products": lambda n: {
        "type": "object",
        "allOf": [{"anyOf": [{"required": [k]}, {"required": [k + "2"]}]} for k in names(n)],
    },
    "exclusive patterns": lambda n: record(
        a={"oneOf": [pattern(f"^.*{k}.{{9}}$") for k in names(n)]}
    ),
    "overlapping patterns": lambda n: record(
        a={"anyOf": [pattern(f"{k[-1]}.*~{k}") for k in names(n)]}
    ),
    "lookaheads": lambda n: record(a=pattern("^" + "".join(f"(?=.*{k})" for k in names(n)))),
    "unicode classes": lambda n: record(a=pattern(r"\p{L}[^\p{N}]?" * n)),
    "backtracking": lambda n: record(a=pattern("^" + "(a*)*" * n + r"\1$")),
    "unique items": lambda n: record(
        a={"type": "array", "items": {"enum": names(n)}, "uniqueItems": True, "minItems": n // 2}
    ),
    "numbers": lambda n: record(
        **{
            k: {"type": "number", "multipleOf": 7 + i, "maximum": 1e15}
            for i, k in enumerate(names(n))
        }
    ),
}


def json_size(value):
    return len(json.dumps(value, separators=(",", ":")))


def user(text):
    return [{"role": "user", "content": text}]


def multiplied(random, **fields):
    """Returns a completion whose prompts and choices multiply its cost."""
    choices = random.choice([1, 8, wire.MAX_CHOICES])
    prompts = random.choice([1, near(random, limits.MAX_SEQUENCES // choices)])
    body = {"prompt": ["a"] * prompts, "n": choices, "max_tokens": random.choice([2, 4])}
    return Case("/v1/completions", body | fields)


def grammar(random, make):
    source = largest(random, make, MAX_GRAMMAR_CHARACTERS)
    return multiplied(random, structured_outputs={"grammar": source})


def regex(random, make):
    source = largest(random, make, limits.MAX_REGEX_CHARACTERS)
    return multiplied(random, structured_outputs={"regex": source})


def schema(random, make):
    stated = largest(random, make, limits.MAX_SCHEMA_BYTES, json_size)
    return multiplied(random, structured_outputs={"json": stated})


def tools(random, make):
    count = random.choice([1, 1, 16, near(random, limits.MAX_TOOLS)])
    room = random.choice([CONTEXT // 2, CONTEXT, limits.MAX_SCHEMA_BYTES])
    parameters = largest(random, make, room // count, json_size)
    strict = random.random() < 0.7
    functions = [{"name": k, "parameters": parameters, "strict": strict} for k in names(count)]
    body = {"tool_choice": random.choice(["auto", "required"])}
    if random.random() < 0.3:
        body |= {"input": "Go", "max_output_tokens": 8}
        return Case(
            "/v1/responses", body | {"tools": [f | {"type": "function"} for f in functions]}
        )
    body |= {"messages": user("Go"), "max_tokens": 8, "n": random.choice([1, wire.MAX_CHOICES])}
    body |= {"tools": [{"type": "function", "function": function} for function in functions]}
    return Case("/v1/chat/completions", body)


def choices(random, _):
    count = near(random, limits.MAX_OUTPUT_CHOICES)
    texts = [name * near(random, limits.MAX_LABEL_CHARACTERS // 4) for name in names(count)]
    return multiplied(random, structured_outputs={"choice": texts})


def controls(random, _):
    stops = ["a" * (near(random, limits.MAX_STOP_CHARACTERS) - 1) + k for k in "bcdefghijklmnopq"]
    return multiplied(
        random,
        stop=stops,
        stop_token_ids=list(range(100, 100 + limits.MAX_STOP_IDS)),
        logit_bias={str(1000 + i): 1 for i in range(wire.MAX_LOGIT_BIASES)},
        min_tokens=2,
        logprobs=wire.MAX_TOP_LOGPROBS,
    )


def echoes(random, _):
    prompt = [random.randrange(1000, 1004)] * near(random, CONTEXT - 8)
    body = {"prompt": prompt, "n": wire.MAX_CHOICES, "max_tokens": 1, "echo": True}
    if random.random() < 0.5:
        scored = limits.MAX_LOGPROBS // (1 + wire.MAX_TOP_LOGPROBS) // wire.MAX_CHOICES - 2
        body |= {"prompt": prompt[:scored], "logprobs": wire.MAX_TOP_LOGPROBS}
    return Case("/v1/completions", body | {"return_token_ids": True})


def text_of(random, size):
    unit = random.choice(["a", " ", "<|im_end|>", "ab "])
    return random.choice(["", WIDE]) + unit * max(size // len(unit) - 16, 1)


def prompts(random, _):
    count = random.choice([1, near(random, limits.MAX_SEQUENCES)])
    text = text_of(random, near(random, BODY_BYTES) // count)
    if count == 1 and random.random() < 0.5:
        return Case("/tokenize", {"prompt": text})
    return Case("/v1/completions", {"prompt": [text] * count, "max_tokens": 1})


def messages(random, _):
    count = random.choice([1, near(random, limits.MAX_MESSAGES - 1)])
    text = text_of(random, near(random, BODY_BYTES) // count - 200)
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    kinds = [{"role": role, "content": text} for role in ("user", "assistant", "system")]
    kinds.append({"role": "assistant", "content": text, "tool_calls": [call]})
    kinds.append({"role": "tool", "content": text, "tool_call_id": "c"})
    history = random.choices(random.sample(kinds, random.choice([1, 2, 5])), k=count) + user("Go")
    if random.random() < 0.3:
        return Case("/tokenize", {"messages": history, "return_token_strs": True})
    return Case("/v1/chat/completions", {"messages": history, "max_tokens": 1})


def items(random, _):
    count = near(random, limits.MAX_MESSAGES - 1)
    text = text_of(random, near(random, BODY_BYTES) // count - 200)
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    kinds = [
        {"role": "assistant", "content": text},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]},
        {"type": "function_call_output", "call_id": "c", "output": text},
        call | {"arguments": json.dumps({"a": text})},
    ]
    history = random.choices(random.sample(kinds, random.choice([1, 2])), k=count)
    return Case("/v1/responses", {"input": [call, *history], "max_output_tokens": 1})


def small_values(random, _):
    """Sends many small values, which take far more memory once they are decoded."""
    hint = random.choice(
        [[[]] * (limits.MAX_CONTAINERS - 99), [0.5] * (limits.MAX_VALUES - 99), ["ab"] * 400_000]
    )
    return Case(
        "/v1/responses", {"input": "Go", "max_output_tokens": 64, "client_metadata": {"a": hint}}
    )


def detokenized(random, _):
    tokens = [random.randrange(1000, 40_000)] * near(random, limits.MAX_VALUES - 99)
    return Case("/detokenize", {"tokens": tokens})


def repeated_tools(random, _):
    tool = {
        "type": "function",
        "name": "f",
        "description": text_of(random, near(random, BODY_BYTES)),
    }
    body = {"input": "Go", "max_output_tokens": 1, "tool_choice": "none", "tools": [tool]}
    return Case("/v1/responses", body)


def stored_response(random, store):
    return Case(f"/v1/responses/{store(repeated_tools(random, store).body)}", None)


def stored_history(random, store):
    """The template drops old thoughts, so a long history is a short prompt."""
    text, last = text_of(random, near(random, limits.MAX_REFERENCED_BYTES // 3 - 999)), None
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
    for _ in range(3):
        turn = {"input": [thought, *user("Go")], "max_output_tokens": 1}
        last = store(turn | {"previous_response_id": last})
    return Case("/v1/responses", {"input": "Go", "previous_response_id": last, "ignore_eos": True})


def _variants(build, makers):
    return {
        f"{build.__name__}: {name}": lambda random, _, make=make: build(random, make)
        for name, make in makers.items()
    }


# Each takes a random source, and a function that stores a response and returns its id.
KINDS = {
    **_variants(grammar, GRAMMARS),
    **_variants(regex, REGEXES),
    **_variants(schema, SCHEMAS),
    **_variants(tools, SCHEMAS),
    **{
        build.__name__: build
        for build in (
            *(choices, controls, echoes, prompts, messages, items, small_values),
            *(detokenized, repeated_tools, stored_response, stored_history),
        )
    },
}
