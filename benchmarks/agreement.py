"""Measures whether a schema changes an answer that was valid without it.

A trained model extracts fields from generated notes, greedily, first freely and then under the
schema. Only prompts whose free answer is valid count. It exits with 1 below 99% agreement.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from benchmarks.server import SMALL_MODEL, Server

BATCH = 16
MAX_TOKENS = 120
NAMES = ["Alice", "Adam", "Anna", "Renée", "José", "Björn", "Maria", "Marco", "Mia", "Zoë", "Tom"]
CITIES = ["Oslo", "Zürich", "São Paulo", "Lima", "Lisbon", "London", "Kraków", "New York"]
GOODS = ["lamp", "laptop", "ladder", "table", "tent", "teapot", "chair"]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(**keywords):
    return {"type": "string", **keywords}


def number(kind="number", **keywords):
    return {"type": kind, **keywords}


def distinct(items):
    return {"type": "array", "items": items, "uniqueItems": True}


# Each task returns a note, the value to extract from it, and that value's schema.


def person(chooser):
    name, age, city = chooser.choice(NAMES), chooser.randint(3, 99), chooser.choice(CITIES)
    schema = record(name=text(), age=number("integer", minimum=0, maximum=120), city=text())
    return f"{name}, {age}, lives in {city}.", {"name": name, "age": age, "city": city}, schema


def guests(chooser):
    names = chooser.sample(NAMES, 3)
    return (
        f"The guests were {', '.join(names)}.",
        {"guests": names},
        record(guests=distinct(text())),
    )


def bids(chooser):
    amounts = [100 * each for each in chooser.sample(range(1, 30), 3)]
    note = f"The bids were {', '.join(map(str, amounts))}."
    return note, {"bids": amounts}, record(bids=distinct(number("integer", minimum=1)))


def price(chooser):
    item, cost = chooser.choice(GOODS), chooser.randint(1, 200) / 4
    schema = record(item={"enum": GOODS}, price=number(exclusiveMinimum=0, multipleOf=0.25))
    return f"The {item} costs {cost} dollars.", {"item": item, "price": cost}, schema


def forecast(chooser):
    city, chance = chooser.choice(CITIES), round(chooser.uniform(0.05, 0.94), chooser.randint(1, 2))
    schema = record(city={"enum": CITIES}, chance=number(minimum=0, maximum=0.99))
    return f"The chance of rain in {city} is {chance}.", {"city": city, "chance": chance}, schema


def run(chooser):
    rate, steps = chooser.randint(1, 9) / 10 ** chooser.randint(2, 6), chooser.randint(1, 9) * 500
    schema = record(rate=number(exclusiveMinimum=0, maximum=1), steps=number("integer"))
    return f"We trained at rate {rate} for {steps} steps.", {"rate": rate, "steps": steps}, schema


def host(chooser):
    address, port = (
        f"10.0.{chooser.randint(0, 9)}.{chooser.randint(1, 254)}",
        chooser.randint(80, 9000),
    )
    either = {"oneOf": [text(format="ipv4"), text(format="ipv6")]}
    schema = record(address=either, port=number("integer", minimum=1, maximum=65535))
    return f"Connect to {address} on port {port}.", {"address": address, "port": port}, schema


def booking(chooser):
    email = f"{chooser.choice(['ann', 'tom.b', 'mia_k'])}@{chooser.choice(GOODS)}.org"
    date = f"2024-{chooser.randint(1, 12):02}-{chooser.randint(1, 28):02}"
    schema = record(email=text(format="email"), date=text(format="date"))
    return f"{email} booked a room for {date}.", {"email": email, "date": date}, schema


def links(chooser):
    found = [f"https://{each}.com/shop" for each in chooser.sample(GOODS, 2)]
    schema = record(links=distinct(text(format="uri")))
    return f"See {' and '.join(found)} for more.", {"links": found}, schema


def stock(chooser):
    counts = {item: chooser.randint(1, 40) for item in chooser.sample(GOODS, 2)}
    schema = {"type": "object", "additionalProperties": number("integer"), "minProperties": 2}
    return f"In stock: {', '.join(f'{item} {n}' for item, n in counts.items())}.", counts, schema


TASKS = [person, guests, bids, price, forecast, run, host, booking, links, stock]
# The worked example shows one of these styles, as json.dumps writes them.
STYLES = [{}, {"ensure_ascii": False}, {"ensure_ascii": False, "indent": 2}]


def prompt(seed, with_example):
    chooser, task = random.Random(seed), TASKS[seed % len(TASKS)]
    (example, value, schema), (note, _, _) = task(chooser), task(chooser)
    if not with_example:
        keys = ", ".join(f'"{key}"' for key in schema.get("properties", ())) or "of the goods"
        question = f"{note}\nWrite this as a JSON object with the keys {keys}. Write only JSON."
        return task.__name__, [{"role": "user", "content": question}], schema
    question = "Extract the facts as JSON. Text: {}".format
    messages = [
        {"role": "user", "content": question(example)},
        {"role": "assistant", "content": json.dumps(value, **chooser.choice(STYLES))},
        {"role": "user", "content": question(note)},
    ]
    return task.__name__, messages, schema


def value_of(reply):
    """Returns None for an error or a text that is no JSON. A code fence is not held against it."""
    if reply.status != 200:
        return None
    content = reply.json["choices"][0]["message"]["content"] or ""
    try:
        return json.loads(re.sub(r"\A```(json)?|```\Z", "", content.strip()))
    except ValueError:
        return None


def compare(server, task, messages, schema):
    """Returns the task, and both values. The result is None if the free answer is not valid."""
    fields = {"messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    free = value_of(server.post("/v1/chat/completions", **fields))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    if not validator.is_valid(free):
        return None
    form = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}
    return task, free, value_of(server.post("/v1/chat/completions", response_format=form, **fields))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=int, default=200, help="with a valid free answer")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-example", action="store_true", help="only name the keys")
    options = parser.parse_args()
    results, asked = [], 0
    tables = {"model": {"max_context": 512}, "engine": {"threads": options.threads}}
    with Server(options.model, **tables) as server, ThreadPoolExecutor(BATCH) as pool:
        server.start()
        while missing := options.prompts - len(results):
            if asked > 10 * options.prompts:
                sys.exit(f"only {len(results)} of {asked} free answers are valid")
            seeds = range(asked, asked := asked + missing)
            prompts = [prompt(seed, not options.no_example) for seed in seeds]
            results += filter(None, pool.map(lambda each: compare(server, *each), prompts))
    changed = [result for result in results if result[1] != result[2]]
    for task, free, constrained in changed:
        print(f"{task}: {free} became {constrained}"[:300])
    print(f"valid free answers, of {asked} prompts: {dict(Counter(task for task, *_ in results))}")
    print(f"{len(results) - len(changed)} of {len(results)} kept their value under the schema")
    sys.exit(100 * len(changed) > len(results))


if __name__ == "__main__":
    main()
