"""Serves prompts with images on the real engine and runner, with no front process."""

import hashlib
from itertools import count
from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.engine.core import EngineCore
from appliance.model.loader.weights import load_weights
from appliance.spec import load_spec
from appliance.spec.vision.registry import load_processor, with_images
from appliance.wire import ImageTile, Launch, Pixels, Request, Sampling
from appliance.worker.boot import build_runner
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


def start_runner(folder, device, dtype, *, context, step_tokens):
    """Loads, profiles and warms up as a server's engine does."""
    spec = with_images(load_spec(folder), folder, None)
    launch = Launch(
        str(folder),
        ModelConfig(str(folder), max_context=context, images=True),
        EngineConfig(max_running=2, max_batch_tokens=step_tokens),
        CacheConfig(device_mib=16, host_mib=0),
    )
    return build_runner(device, spec, load_weights(folder, spec, device.ops, dtype, "none"), launch)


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
    for row, token, own in zip(rows, tokens[1:], answer.prompt_scores + answer.scores, strict=True):
        got += [own.logprob, *(value for _, value in own.top)]
        expected += row[[token, *(other for other, _ in own.top)]].tolist()
    torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), atol=tolerance, rtol=0)
