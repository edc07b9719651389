"""lm-eval scores a task through the API as it does through transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.support.serving import KEY, NAME, SMALL_MODEL

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a river"]),
    ("Water freezes when it gets very", ["cold", "hot", "loud"]),
    ("A dog has four", ["legs", "wings", "wheels"]),
    ("The opposite of up is", ["down", "green", "seven"]),
    ("Bees make", ["honey", "steel", "café crème"]),
    ("At night the sky is", ["dark", "wooden", "made of 🍣"]),
    ("The day after Monday is", ["Tuesday", "Sunday", "March"]),
    ("People read", ["books", "soup", "thunder"]),
]


def tasks(folder):
    rows = [{"text": text, "choices": choices} for text, choices in QUESTIONS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common |= {"doc_to_text": "{{text}}"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    writing = {"output_type": "generate_until", "doc_to_target": " {{choices[0]}}"}
    writing |= {"generation_kwargs": {"until": [".", ","], "max_gen_toks": 4, "do_sample": False}}
    return [
        {"task": "choose", **common, **choosing, "metric_list": [{"metric": "acc"}]},
        {"task": "write", **common, **writing, "metric_list": [{"metric": "exact_match"}]},
    ]


def evaluate(folder, model, arguments):
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        model, arguments, tasks(folder), batch_size=4, device="cpu", task_manager=manager
    )


def answers(outcome, task):
    return [answer for sample in outcome["samples"][task] for answer in sample["filtered_resps"]]


def test_scores_and_generations_agree(small_server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    served = {"model": NAME, "base_url": f"{small_server.url}/v1/completions"}
    ours = evaluate(tmp_path, "local-completions", served | {"tokenizer": SMALL_MODEL})
    theirs = evaluate(tmp_path, "hf", {"pretrained": SMALL_MODEL, "dtype": "float32"})

    our_scores, our_greedy = zip(*answers(ours, "choose"), strict=True)
    their_scores, their_greedy = zip(*answers(theirs, "choose"), strict=True)
    assert our_scores == pytest.approx(their_scores, abs=0.1)  # Our KV cache has 16 bits.
    assert our_greedy == their_greedy
    assert ours["results"]["choose"]["acc,none"] == theirs["results"]["choose"]["acc,none"]
    assert answers(ours, "write") == answers(theirs, "write")
