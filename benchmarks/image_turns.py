"""Times the front's work for a chat with many screenshots: `python -m benchmarks.image_turns`.

The routes and the helpers are the real ones. The clock stops when the request would go to the
engine, so no weights are loaded.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from PIL import Image, ImageDraw
from starlette.routing import Router

from appliance.config import AuthConfig, Config, ModelConfig
from appliance.front.api.routes.table import build_routes
from appliance.front.api.store.response_store import ResponseStore
from appliance.front.call import HttpCall
from appliance.front.helpers.pool import Helpers
from appliance.front.text.model import load_text
from appliance.spec import load_spec
from appliance.wire import Ready
from benchmarks.folders import model_folder

CONTEXT = 1 << 18
TURNS = 5


class SubmittedError(Exception):
    pass


class NoEngine:
    def ready(self):
        return Ready("cpu", "none", CONTEXT, CONTEXT, 0)

    def check_room(self, call):
        pass

    def submit(self, requests, call, pixels):
        raise SubmittedError


def screenshot_turn(number):
    """Returns a message with a 1080p screenshot of text, and the answer to it."""
    image, file = Image.new("RGB", (1920, 1080), "white"), io.BytesIO()
    lines = "\n".join(topics.values()).splitlines()[20 * number :]
    for column in range(3):
        text = "\n".join(lines[60 * column : 60 * column + 60])
        ImageDraw.Draw(image).text((640 * column, 0), text, fill="black", font_size=15)
    image.save(file, "PNG", compress_level=1)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return [shown, {"role": "assistant", "content": "I will scroll down."}]


async def milliseconds(router, messages):
    messages = [*messages, {"role": "user", "content": "Go on."}]
    body, call = json.dumps({"model": "bench", "messages": messages}).encode(), HttpCall()

    async def receive():
        return {"type": "http.request", "body": body}

    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
    began = time.perf_counter()
    with contextlib.suppress(SubmittedError):
        await router(scope | {"appliance.call": call}, receive, None)
    elapsed = time.perf_counter() - began
    while call.on_end:
        call.on_end.pop()()
    return 1000 * elapsed


async def measure(router, count):
    turns = [screenshot_turn(number) for number in range(count + TURNS)]
    history = [message for turn in turns[:count] for message in turn]
    print(f"{count} screenshots, a body of {len(json.dumps(history)) / 2**20:.1f} MiB")
    print(f"all new: {await milliseconds(router, history):.0f} ms")
    old = [await milliseconds(router, history) for _ in range(TURNS)]
    print(f"all sent before: {median(old):.0f} ms")
    one_new = [await milliseconds(router, history + turn) for turn in turns[count:]]
    print(f"and one new: {median(one_new):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--screenshots", type=int, default=40)
    options = parser.parse_args()
    folder = Path(model_folder(options.model))
    config = Config(ModelConfig(str(folder), names=("bench",), images=True), AuthConfig(""))
    text = load_text(folder, config.model, load_spec(folder).vocab_size)
    with (
        ResponseStore(config.responses) as store,
        contextlib.closing(Helpers(images=True)) as helpers,
    ):
        helpers.start()
        router = Router(build_routes(text, NoEngine(), config, store, helpers))
        asyncio.run(measure(router, options.screenshots))


if __name__ == "__main__":
    main()
