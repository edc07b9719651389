"""Times decoding with and without drafts: when editing a text, writing freely and in a batch."""

from statistics import median

from transformers import PreTrainedTokenizerFast

from benchmarks.in_process import arguments, race, start

ROUNDS = 3
MAX_TOKENS = 160

PROSE = (
    "The harbour town wakes long before the sun does. Fishermen carry their nets down the narrow "
    "streets, and the baker on the corner lights his ovens. By six o'clock the first boats has "
    "passed the lighthouse, and gulls follow them out to sea. Children walk to school along the "
    "old stone wall, while there parents open the shops around the market square. In the "
    "afternoon the boats come back, and the catch is weighed and sold on the quay. When evening "
    "falls, the whole town gather at the inn to share the news of the day."
)
CODE = '''def summarize(orders):
    """Adds up the orders of each customer."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.quantity * order.unit_price
        if order.discount:
            amount -= amount * order.discount
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranked]
'''
# The request, how the answer begins, the temperature, and the number of streams.
TASKS = {
    "edit prose": (
        f"Correct the grammar of this text, and change nothing else:\n\n{PROSE}",
        "The harbour town wakes",
        0,
        1,
    ),
    "edit code": (
        f"Rename this function to rank_customers:\n\n```python\n{CODE}```",
        "```python\ndef rank_customers(orders):",
        0,
        1,
    ),
    "write a story": ("Write a long story about a girl who finds a map.", "", 0.8, 1),
    "explain": ("Explain in detail how vaccines work.", "", 0, 1),
    "16 streams": ("Explain in detail how vaccines work.", "", 0.7, 16),
}


def main():
    options = arguments(__doc__, draft="a draft model, to use in place of n-grams")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(options.model)
    modes = "off", "draft" if options.draft else "ngram"
    engines = [start(options, 1024, speculation=mode)[0] for mode in modes]
    print(
        f"{'task':<16}{'tokens':>8}{'off tok/s':>12}{'drafts tok/s':>14}{'ratio':>8}  same tokens"
    )
    for name, (question, beginning, temperature, streams) in TASKS.items():
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(text + beginning, add_special_tokens=False)
        speeds, answers = ([], []), set()
        stops = (tokenizer.eos_token_id,) if streams == 1 else ()  # so that the batch stays whole
        for _ in range(ROUNDS):
            replies = race(
                engines, prompt, MAX_TOKENS, temperature, stop_tokens=stops, choices=streams
            )
            for reply, speed in zip(replies, speeds, strict=True):
                speed.append((len(reply.tokens) - 1) / (reply.seconds - reply.first_token_seconds))
                answers.add(tuple(sorted(reply.tokens) if streams > 1 else reply.tokens))
        ratio = median(on / off for off, on in zip(*speeds, strict=True))
        print(
            f"{name:<16}{len(reply.tokens):>8}{median(speeds[0]):>12.1f}{median(speeds[1]):>14.1f}"
            f"{ratio:>8.2f}  {'yes' if len(answers) == 1 else 'NO'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
