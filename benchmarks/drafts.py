"""Times one stream of chat with and without a draft model, over HTTP and beside llama.cpp."""

import argparse
import contextlib
from pathlib import Path

from benchmarks.contenders import appliance, llama_cpp
from benchmarks.folders import model_folder
from benchmarks.http_target import post_streamed

MAX_TOKENS = 96
TEMPERATURES = (0, 0.7)
QUESTIONS = (
    "Explain in detail how vaccines work.",
    "Write a long story about a girl who finds a map.",
    "What should I see on a first visit to Rome, and why?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "How do I get better at running long distances?",
    "Why did the Industrial Revolution begin in Britain?",
)
# llama.cpp drafts a fixed number of tokens in each step, so it is run with each of these.
LLAMA_CPP_DEPTHS = (2, 4)


def answer(endpoint, question, temperature):
    """Returns the number of tokens after the first, the seconds that they took, and the text."""
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": MAX_TOKENS,
        "temperature": temperature,
        "seed": 1,
        **{"top_p": 1, "min_p": 0, "top_k": 0},  # llama.cpp's defaults would cut the tail
    }
    _, events = post_streamed(endpoint, "chat/completions", body)
    texts = [
        (arrival, event["choices"][0]["delta"].get("content"))
        for arrival, event in events
        if event["choices"]
    ]
    arrivals = [arrival for arrival, text in texts if text]
    tokens = events[-1][1]["usage"]["completion_tokens"] - 1
    return tokens, arrivals[-1] - arrivals[0], "".join(text or "" for _, text in texts)


def servers(options, stack):
    """Yields each server's name, the name of its twin without drafts, and its endpoint."""
    model, draft = model_folder(options.model), model_folder(options.draft)
    yield "appliance", "appliance", stack.enter_context(appliance(model, 16))
    yield "appliance, drafts", "appliance", stack.enter_context(appliance(model, 16, draft))
    if not options.llama_cpp:
        return
    program, gguf, draft_gguf = options.llama_cpp
    for depth in (0, *LLAMA_CPP_DEPTHS):
        settings = ["-np", "1", "-c", "1024"]
        if depth:
            settings += ["--spec-type", "draft-simple", "-md", draft_gguf]
            settings += ["--spec-draft-n-max", str(depth), "--spec-draft-sampling", "probabilistic"]
        server = stack.enter_context(llama_cpp(program, gguf, options.threads, settings))
        yield f"llama.cpp, {depth} drafts" if depth else "llama.cpp", "llama.cpp", server


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", nargs=3, type=Path, metavar=("SERVER", "GGUF", "DRAFT_GGUF"))
    parser.add_argument("--threads", type=int, default=2, help="llama.cpp's")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        running = list(servers(options, stack))
        for _, _, endpoint in running:
            answer(endpoint, "Count from one to twenty.", 0)
        for temperature in TEMPERATURES:
            answers = {name: [] for name, _, _ in running}
            for question in QUESTIONS:  # in turns, so that the machine's drift hits all alike
                for name, _, endpoint in running:
                    answers[name].append(answer(endpoint, question, temperature))
            report(temperature, running, answers)


def report(temperature, running, answers):
    tokens, seconds, texts = (
        {name: [each[column] for each in found] for name, found in answers.items()}
        for column in range(3)
    )
    rates = {name: sum(tokens[name]) / sum(seconds[name]) for name in answers}
    print(f"{f'temperature {temperature}':<22}{'tok/s':>8}{'ratio':>8}  same answers")
    for name, plain, _ in running:
        same = sum(map(str.__eq__, texts[name], texts[plain]))
        ratio = rates[name] / rates[plain]
        print(f"{name:<22}{rates[name]:>8.1f}{ratio:>8.2f}  {same} of {len(QUESTIONS)}", flush=True)


if __name__ == "__main__":
    main()
