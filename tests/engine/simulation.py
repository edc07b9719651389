"""Seeded random schedules: `python -m tests.engine.simulation COUNT [FIRST_SEED]`."""

import sys
from collections import Counter
from random import Random

from msgspec.structs import replace

from appliance.capacity.pages import PageLayout
from appliance.wire import Grammar
from tests.engine.fake_encoder import image_capacity, tile_at
from tests.engine.model import END, PLACEHOLDER, VOCAB
from tests.engine.rig import FULL, MIXES, Rig, any_speculation

IMAGE_SEED = 3  # Every fifth schedule has images, from this seed on.


def random_rig(random, images=None):
    context = random.choice((64, 112, 200))
    # Any kind may have the smallest blocks, or the largest, and some are padded.
    kinds = [
        replace(
            kind,
            block_bytes=random.choice((kind.block_bytes,) * 3 + (1024, 3000, 4096)),
            window=kind.window and random.choice((2, 16, 17, 40, 64)),
        )
        for kind in random.choice([*MIXES.values(), (FULL,), MIXES["all"]])
    ]
    layout = PageLayout.of(kinds)
    each = sum(layout.block_pages)
    whole = images.max_tile_tokens if images and images.bidirectional else 0
    spare = random.choice((0, 1, 3, 6) if random.random() < 0.7 else (2, 12, 40))
    device = layout.running_pages(context, whole + 15 if whole else 1) + random.randint(
        spare, spare * each
    )
    host = random.choice((1, 4, 8, 12, 60)) * each * (random.random() < 0.8)
    rows = random.choice((1, 3, 8, 20))
    return Rig(
        kinds,
        device,
        host,
        rows=rows,
        step_tokens=max(random.choice((16, 23, 64, 256)), whole and rows + whole),
        draws=rows + max(random.choice((2, 8, 40)), whole),
        context=context,
        overlaps=random.random() < 0.5,
        **any_speculation(random, kinds, 0.6),
        haste=random.choice((0.2, 0.5, 1.0)),
        stuck_polls=random.choice((0, 0, 0, 40)),
        pins_slowly=random.random() < 0.2,
        pinnable=random.choice((1, 1, 1, 1, 0.5, 0)),
        images=images,
        random=random,
    )


def fragmenting_rig(random):
    """Many streams interleave their small blocks, so that a large one seldom finds a gap."""
    kinds = random.choice((MIXES["full+recurrent"], MIXES["full+window"], MIXES["all"]))
    device = PageLayout.of(kinds).running_pages(112) + random.randint(12, 40)
    return Rig(
        kinds,
        device,
        random.choice((device, 4 * device)),
        step_tokens=random.choice((16, 64)),
        context=112,
        overlaps=random.random() < 0.8,
        haste=random.choice((0.2, 0.5, 1.0)),
        random=random,
    )


def random_images(random):
    largest = random.choice((4, 20, 40))
    return image_capacity(
        largest,
        pool_tokens=largest + random.choice((0, 10, 200)),
        bidirectional=random.random() < 0.5,
        token_work=random.choice((0.5, 8, 60)),
    )


def vary_images(random, prompt, kept, earlier, images):
    """Keeps the tiles in a prompt's first `kept` tokens or changes one, and adds some after them.

    There are few different images, so that they recur in other places, requests and scopes.
    """
    tiles = [tile for tile in earlier if tile.end <= kept]
    if tiles and random.random() < 0.3:
        index = random.randrange(len(tiles))
        old = tiles[index]
        other = replace(old, digest=bytes([random.randrange(4)] * 32))
        tiles[index] = random.choice((other, replace(old, rows=old.columns, columns=old.rows)))
    start = kept
    while random.random() < 0.8:
        rows, tokens = random.choice((1, 2)), random.choice((2, 4, images.max_tile_tokens))
        tile = tile_at(
            start + random.choice((0, 0, 1, 14)), rows, tokens // rows, random.randrange(4)
        )
        if tile.end > len(prompt):
            break
        prompt[tile.start : tile.end] = [PLACEHOLDER] * tile.tokens
        tiles.append(tile)
        start = tile.end
    return tuple(tiles)


def ask_something(rig, random, load):
    """Submits a new conversation, or a repeat, branch or next turn of an earlier one."""
    context = rig.runner.capacity.max_context
    images, tiles = rig.runner.capacity.images, ()
    prompt, owner, salt = [], random.choice("aabbc"), random.choice(("", "", "", "s"))
    # Returning conversations are long, and the first three push each other off the device.
    known = len(rig.requests) > 2 if load == "returning" else rig.requests and random.random() < 0.7
    if known:
        earlier = random.randrange(len(rig.requests))
        request = rig.requests[earlier]
        prompt = random.choice((request.prompt, request.prompt + rig.answers[earlier].tokens))
        prompt = prompt[: random.choice((None, None, random.randrange(context)))]
        tiles = request.images
        if random.random() < 0.85:
            owner, salt = request.owner, request.cache_salt
    more = random.choice((0, 1, 9, 16, context // 2) if prompt else (1, 16, 33, context // 2))
    max_tokens = random.choice((0, 1, 3, 9, 20, 45))
    if load == "returning":
        more, max_tokens = min(more, 9) if prompt else context * 2 // 3, min(max_tokens, 9)
    kept = len(prompt)
    prompt = (prompt + random.choices(range(VOCAB), k=more))[: context - random.choice((0, 1, 20))]
    if load == "crowded":  # All fit at first, and then outgrow the pool.
        prompt, max_tokens = prompt[: random.choice((5, 20, 40))], random.choice((30, 50, 80))
    max_tokens = min(max_tokens, context - len(prompt))
    fields = {"owner": owner, "cache_salt": salt, "temperature": random.choice((0, 0.1, 1))}
    if images:
        fields["images"] = vary_images(random, prompt, min(kept, len(prompt)), tiles, images)
    options = (
        ("choices", 0.2, random.choice((2, 3))),
        ("share", 0.3, random.choice((0.2, 3))),
        ("priority", 0.3, random.choice((-1, 1))),
        ("stop_tokens", 0.4, (END, random.randrange(VOCAB))),
        ("min_tokens", 0.2, random.randint(0, max_tokens)),
        ("logprobs", 0.2, 0),
        ("score_prompt", 0.1, True),
        ("stable_length", 0.4, max(0, len(prompt) - random.choice((0, 4, 70)))),
        ("shared_length", 0.3, random.randint(0, len(prompt))),
        ("top_k", 0.05, 20 if len(prompt) % 16 else 2),  # It makes some tokens fail.
    )
    fields.update({name: value for name, odds, value in options if random.random() < odds})
    if random.random() < 0.2:
        source = random.choice(("bad", "0 -1", "6 -1", "30 -1", "30 0", "30 9"))
        fields["grammar"] = Grammar(source, (END,))
    rig.ask(prompt, max_tokens, **fields)


def simulate(seed):
    """Runs one schedule with every check, and counts what happened in it."""
    random = Random(seed)
    images = random_images(random) if seed % 5 == IMAGE_SEED else None
    fragments = seed % 4 == 0 and not images
    rig = fragmenting_rig(random) if fragments else random_rig(random, images)
    events = Counter()
    abort_odds = random.choice((0, 0.03, 0.3))
    load = random.choice(("mixed", "mixed", "crowded", "returning", "returning"))
    for _ in range(random.randint(3, 9) + 4 * (load == "returning") + 6 * fragments):
        ask_something(rig, random, load)
        for _ in range(random.choice((0, 0, 1, 3, 10, 30))):
            if rig.compiling and random.random() < 0.4:
                rig.finish_compiling(random.randrange(len(rig.compiling)))
            if not rig.engine.busy:
                break
            rig.step()
            if random.random() < 0.03:
                rig.check_accounts()
            live = rig.engine._requests.sequences
            if live and random.random() < abort_odds:
                by_status = {rig.status(sequence): sequence for sequence in live}
                status = random.choice(list(by_status))  # Each status is equally likely.
                events[f"aborted while {status.lower()}"] += 1
                rig.abort(by_status[status], len(rig.requests) + 5)
    rig.finish()
    stats = rig.report.stats
    events.update(
        {
            "steps": len(rig.runner.steps),
            "preemptions": stats.preemptions_total,
            "device hits": stats.device.hit_tokens_total,
            "host hits": stats.host.hit_tokens_total,
            "device evictions": stats.device.evictions_total,
            "host evictions": stats.host.evictions_total,
            "compactions": rig.runner.moves_given,
            "partial blocks hit": sum(
                start.cached_tokens % 16 > 0 for start in rig.starts.values()
            ),
            "tiles encoded": stats.encoded_tiles_total,
            "tiles encoded in slices": rig.runner.encoder.resumed,
            "tiles abandoned": rig.runner.encoder.abandoned,
            "tiles evicted": rig.runner.encoder.evicted,
            "hits inside a tile": sum(
                tile.start < start.cached_tokens < tile.end
                for sequence, start in rig.starts.items()
                for tile in rig.requests[sequence].images
            ),
            "restores": sum(len(step.restores) for step in rig.runner.steps),
            "accepted drafts": stats.accepted_tokens_total,
            "rejected drafts": stats.drafted_tokens_total - stats.accepted_tokens_total,
        }
    )
    events.update(f"ended by {answer.finish}" for answer in rig.answers.values() if answer.finish)
    return events


def simulate_all(seeds, simulate=simulate):
    events = Counter()
    for seed in seeds:
        try:
            events += simulate(seed)
        except Exception as error:
            error.add_note(f"in the schedule of seed {seed}")
            raise
    return events


def main(simulate):
    count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    totals = Counter()
    for start in range(first, first + count, 5000):
        stop = min(start + 5000, first + count)
        totals += simulate_all(range(start, stop), simulate)
        print(f"{stop - first} schedules passed", flush=True)
    for event, times in sorted(totals.items()):
        print(f"{times:>12,} {event}")


if __name__ == "__main__":
    main(simulate)
