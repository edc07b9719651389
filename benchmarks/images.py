"""Times requests with an image on a server, and the same prompt in transformers.

    python -m benchmarks.images [--model MODEL] [--device cpu] [--dtype bfloat16]

Each round shows a new image to both, in turn. It also times the conversation's next turn, and the
longest pause of a text stream while the server encodes an image for another key.
"""

import argparse
import base64
import io
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from PIL import Image, ImageDraw, ImageFont

from appliance.model.loader.weights import load_weights
from appliance.model.vision.encoder import TileBuffers
from appliance.spec import load_spec
from appliance.spec.vision.registry import with_images
from benchmarks.folders import model_folder
from benchmarks.server import NAME, OTHER_KEY, Server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in the image?"
WORDS = ("GARDEN", "WINTER", "PLANET", "BRIDGE", "SILVER", "MARKET", "ORANGE", "CASTLE")


def sign(word, size=(1280, 640)):
    """Returns an image of a word. Its background differs with the word, and so does every tile."""
    image = Image.new("RGB", size, tuple(255 - ord(letter) % 16 for letter in word[:3]))
    font = ImageFont.load_default(size[0] // 6)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", font, anchor="mm")
    return image


def showing(image, question=QUESTION):
    """Returns the messages of a chat request that asks about the image."""
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


class Transformers:
    """Answers as transformers' documentation shows, with its default attention."""

    def __init__(self, folder, dtype, device="cpu"):
        import transformers

        transformers.logging.disable_progress_bar()
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self._model = load(folder, dtype=dtype).to(device)

    def answer(self, image, max_tokens):
        """Returns the prompt's token ids, and the text of the greedy answer."""
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        messages = [{"role": "user", "content": parts}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[image], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        inputs = inputs.to(self._model.device, self._model.dtype)
        tokens = self._model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return prompt, self._processor.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def time_encoder(device, folder, tokens):
    """Returns the seconds that an open device takes to encode a square tile of about that size."""
    spec, side = with_images(load_spec(Path(folder)), Path(folder), None), math.isqrt(tokens)
    half = torch.bfloat16 if device.ops.dtype == torch.float32 else device.ops.dtype
    encoder = load_weights(Path(folder), spec, device.ops, half, "none").encoder
    plan, buffers = encoder.plan(side, side), TileBuffers(encoder.spec, encoder.ops, side**2)
    buffers.pixels.fill_(0x4080_2010)
    buffers.places.copy_(torch.from_numpy(plan.places.ravel()))
    buffers.targets.copy_(torch.from_numpy(plan.tokens))
    pool = buffers.qkv.new_empty(side**2, encoder.spec.embeddings, spec.hidden_size)

    def encode():
        list(encoder.encode(plan, buffers, pool))
        pool[0].cpu()  # waits for the device

    return min(seconds(encode) for _ in range(3))


def seconds(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def longest_pause(server, messages):
    """Returns the longest time between a text stream's chunks while the image request runs."""
    body = {"model": NAME, "prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    connection = server.send("POST", "/v1/completions", body, key=OTHER_KEY)
    with ThreadPoolExecutor() as threads, connection.getresponse() as stream:
        stream.readline()
        request = threads.submit(server.chat, "", messages=messages, max_tokens=1)
        arrivals = [time.perf_counter()]
        while not request.done() and stream.readline():
            arrivals.append(time.perf_counter())
        request.result()
    connection.close()
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16"))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, len(WORDS) - 1))
    options = parser.parse_args()
    folder = model_folder(options.model)
    # A CPU server computes with float16 weights in float32, so transformers does so too.
    is_widened = (options.device, options.dtype) == ("cpu", "float16")
    dtype = torch.float32 if is_widened else getattr(torch, options.dtype)
    model = {"images": True, "dtype": options.dtype, "max_context": 8192}
    with Server(folder, model=model, engine={"device": options.device}) as server:
        server.launch()
        reference = Transformers(folder, dtype, options.device)
        server.wait_until_healthy()
        warm_up = sign(WORDS[-1], (640, 160))
        reference.answer(warm_up, 1)
        server.chat("", messages=showing(warm_up), max_tokens=1)

        rounds = []
        for word in WORDS[: options.rounds]:
            image = sign(word)
            messages = showing(image)
            later = [{"role": "assistant", "content": word}, {"role": "user", "content": "Sure?"}]
            first = seconds(server.chat, "", messages=messages, max_tokens=1)
            second = seconds(server.chat, "", messages=messages + later, max_tokens=1)
            rounds.append((first, second, seconds(reference.answer, image, 1)))
        pause = longest_pause(server, showing(sign(WORDS[-2])))
        tokens = server.chat("", messages=messages, max_tokens=1).json["usage"]["prompt_tokens"]

    first, second, theirs = map(median, zip(*rounds, strict=True))
    print(f"Seconds to the first token of a {tokens}-token prompt, median of {len(rounds)} rounds:")
    print(f"  transformers in {dtype}: {theirs:.2f}")
    print(f"  a new image: {first:.2f}, which is {theirs / first:.2f} times as fast")
    print(f"  the next turn: {second:.3f}, which is {first / second:.0f} times sooner")
    print(f"The longest pause of a text stream beside a new image: {pause:.2f} seconds")


if __name__ == "__main__":
    main()
