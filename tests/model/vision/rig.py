"""Serves prompts with images on the real engine and runner, with no front process."""

import hashlib
from itertools import count
from typing import NamedTuple

import torch
from msgspec.structs import replace
from tokenizers import Tokenizer

from appliance.capacity.rules import launched_models
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.engine.core import EngineCore
from appliance.model.drafts.build import load_draft
from appliance.model.loader.weights import load_weights
from appliance.spec.vision.registry import load_processor
from appliance.wire import ImageTile, Launch, Pixels, Request, Sampling
from appliance.worker.boot import build_runner
from tests.support.checkpoints import edit_tensors
from tests.support.vision import PICTURE, reference_image_logprobs, template_text_of


class Prompt(NamedTuple):
    tokens: list[int]
    tiles: tuple[ImageTile, ...]
    pixels: dict[bytes, bytes]  # by digest

    def request(self, number, max_tokens, sampling=None, **fields):
        sampling = sampling or Sampling(seed=number)
        return Request(number, self.tokens, max_tokens, sampling, images=self.tiles, **fields)


def make_prompt(folder, text, images):
    """Applies the folder's processor as the front does. `text` has PICTURE for each image."""
    processor = load_processor(folder, None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    placeholder, parts = tokenizer.id_to_token(processor.placeholder_token), []
    for image in images:
        layout = processor.layout(*image.size, low_detail=False)
        expansion = processor.expansion(layout, tokenizer.id_to_token)
        text = text.replace(PICTURE, template_text_of(folder).replace(placeholder, expansion), 1)
        resized = image
        for size in layout.sizes:
            resized = resized.resize(size, processor.resample)
        parts += [
            (tile, resized.crop(tile.box).resize(tile.size, processor.resample))
            for tile in layout.tiles
        ]
    tokens, tiles, pixels = [], [], {}
    for token in tokenizer.encode(text).ids:
        if token != processor.image_token:
            tokens.append(token)
            continue
        tile, part = parts.pop(0)
        digest = hashlib.sha256(part.tobytes()).digest()
        tiles.append(ImageTile(len(tokens), tile.rows, tile.columns, digest))
        tokens += [token] * tiles[-1].tokens
        pixels[digest] = part.tobytes()
    return Prompt(tokens, tuple(tiles), pixels)


def make_engine(runner, *, speculate=False, step_seconds=1e-3):
    """Every step seems to take the same time, so that the schedule is always the same."""
    ticks = count(step=step_seconds)
    return EngineCore(runner, compile_grammar=None, speculate=speculate, clock=ticks.__next__)


def start_runner(folder, device, dtype, *, context, step_tokens, speculation="off"):
    """Loads, profiles and warms up as a server's engine does."""
    launch = Launch(
        str(folder),
        ModelConfig(str(folder), max_context=context, images=True),
        EngineConfig(max_running=2, max_batch_tokens=step_tokens, speculation=speculation),
        CacheConfig(device_mib=16, host_mib=0),
    )
    models, loading = launched_models(launch), (device.ops, dtype, "none")
    weights = load_weights(folder, models.target, *loading)
    draft = models.draft and load_draft(folder, models, *loading)
    runner = build_runner(device, models.target, weights, launch, draft)
    if draft:
        runner.draft_model = replace(runner.draft_model, cost=0.01)  # makes drafting worthwhile
    return runner


def add_mtp_head(folder):
    """Gives a Qwen3.5 checkpoint a draft head, made of copies of its last layer and its norm."""

    def add(tensors):
        for name, tensor in list(tensors.items()):
            if "language_model.layers.3." in name:
                tensors[f"mtp.layers.0.{name.partition('layers.3.')[2]}"] = tensor.clone()
        norm = tensors["model.language_model.norm.weight"]
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{name}.weight"] = norm.clone()
        tensors["mtp.fc.weight"] = torch.eye(len(norm)).repeat(1, 2).bfloat16()

    edit_tensors(folder, add)
    return folder


class Answer(NamedTuple):
    prompt_scores: list
    tokens: list[int]
    scores: list


def serve(engine, requests, pixels):
    """Returns each request's answer, and the engine's last statistics."""
    by_id = {request.id: request for request in requests}
    answers = {request.id: Answer([], [], []) for request in requests}
    for request in requests:
        engine.receive(request)
    while engine.busy:
        report = engine.step()
        for wanted in report.wanted_pixels:
            digest = by_id[wanted.request].images[wanted.tile].digest
            engine.receive(Pixels(wanted.request, wanted.tile, pixels[digest]))
        for output in report.outputs:
            assert output.error is None
            answer = answers[output.sequence]
            answer.prompt_scores.extend((output.start and output.start.prompt_scores) or ())
            answer.tokens.extend(output.tokens)
            answer.scores.extend(output.scores or ())
    return list(answers.values()), report.stats


def score(runner, prompt, answer_tokens=3):
    """Returns the answer to a prompt, with scores for the prompt as well."""
    request = prompt.request(0, answer_tokens, logprobs=3, score_prompt=True)
    return serve(make_engine(runner), [request], prompt.pixels)[0][0]


def assert_equals_transformers(folder, prompt, answer, inputs, tolerance):
    """`inputs` are those that transformers' own processor made for the prompt's images."""
    tokens = prompt.tokens + answer.tokens
    rows, got, expected = reference_image_logprobs(folder, tokens[:-1], inputs), [], []
    scores = answer.prompt_scores + answer.scores
    for row, token, own in zip(rows[-len(scores) :], tokens[-len(scores) :], scores, strict=True):
        got += [own.logprob, *(value for _, value in own.top)]
        expected += row[[token, *(other for other, _ in own.top)]].tolist()
    torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), atol=tolerance, rtol=0)
