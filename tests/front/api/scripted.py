"""The real routes, run in process in front of a backend whose output a test scripts."""

import asyncio
import functools
import json
from typing import Annotated, get_args

import msgspec
import openai
import pydantic
from openai.types.responses import ResponseStreamEvent
from starlette.routing import Router
from starlette.testclient import TestClient

from appliance.config import AuthConfig, Config, ModelConfig, Policy, ResponsesConfig
from appliance.front.api.routes.table import build_routes
from appliance.front.api.store.response_store import ResponseStore
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.helpers.pool import Helpers
from appliance.front.tenancy.ratelimit import RateLimiter
from appliance.front.tenancy.tenant import Tenant
from appliance.wire import Output, PromptScores, Ready, Request, Score, Start
from tests.front.text.models import sample
from tests.support.serving import NAME, Reply

EVENTS = pydantic.TypeAdapter(
    list[Annotated[get_args(ResponseStreamEvent)[0], pydantic.Field(discriminator="type")]]
)
CONTEXT = 4096
CACHED = 2
HELPERS = Helpers(images=True)  # Its fork server starts with the first task, and serves every test.


def user(text):
    return [{"role": "user", "content": text}]


def score(token, alternatives):
    return Score(-0.5, [(token + i, -0.5 - i) for i in range(alternatives)])


class Generation:
    """Returns one batch for each `read`. It raises an exception, and waits forever at None."""

    def __init__(self, batches, before_first=None):
        self._before_first = before_first
        self.batches = list(batches)
        self.stopped = []
        self.closed = False

    async def read(self):
        if self._before_first:
            before_first, self._before_first = self._before_first, None
            await before_first()
        while self.batches:
            batch = self.batches.pop(0)
            if batch is None:
                await asyncio.Event().wait()
            if isinstance(batch, Exception):
                raise batch
            if outputs := [output for output in batch if output.sequence not in self.stopped]:
                return outputs
        return []

    def stop(self, sequence):
        self.stopped.append(sequence)

    def close(self):
        self.closed = True


class Backend:
    def __init__(self, model):
        self.model = model
        self.script = model.encode("Hello there</s>")
        self.context = CONTEXT
        self.step = 1  # Each output has this many tokens.
        self.edit = lambda batches: batches
        self.requests = []
        self.generation = None
        self.wants_pixels = True
        self.pixels = []  # This has the bytes of each tile of the last request, if they are wanted.

    def ready(self):
        return Ready("cpu", "reference", self.context, self.context, 0)

    def check_room(self, call):
        """There is always room."""

    def submit(self, requests, call, pixels=None):
        # The requests pass the wire's validation, as they do on the way to a real engine.
        self.requests = msgspec.msgpack.decode(msgspec.msgpack.encode(requests), type=list[Request])
        sequences = [request for request in self.requests for _ in range(request.choices)]
        runs = [self._outputs(i, request) for i, request in enumerate(sequences)]
        # Later choices come first, as they may from an engine.
        steps = range(max(map(len, runs)))
        batches = [[run[step]] for step in steps for run in reversed(runs) if step < len(run)]
        verdict = [[Output(0)]] if self.requests[0].grammar else []
        self.pixels = []
        fetch = functools.partial(self._fetch, pixels) if pixels and self.wants_pixels else None
        self.generation = Generation(self.edit(verdict + batches), fetch)
        return self.generation

    async def _fetch(self, pixels):
        self.pixels = await asyncio.gather(*map(pixels, range(len(self.requests[0].images))))

    def _outputs(self, sequence, request):
        tokens = self.script[: request.max_tokens]
        ends = [i for i, token in enumerate(tokens) if token in request.stop_tokens]
        tokens = tokens[: ends[0] + 1] if ends else tokens
        scored = [score(token, request.logprobs or 0) for token in request.prompt[1:]]
        start = Start(CACHED, 0.0, PromptScores.of(scored) if request.score_prompt else None)
        cuts = [tokens[i : i + self.step] for i in range(0, len(tokens), self.step)] or [[]]
        return [
            Output(
                sequence,
                cut,
                None if request.logprobs is None else [score(t, request.logprobs) for t in cut],
                start if i == 0 else None,
                None if i < len(cuts) - 1 else "stop" if ends else "length",
            )
            for i, cut in enumerate(cuts)
        ]


class Api:
    def __init__(
        self, template="hermes", kind="bytes", store_mib=1, policy=None, model=None, store=None
    ):
        self.policy = policy or Policy()
        self.model = model or sample(template, kind)
        self.backend = Backend(self.model)
        names = ModelConfig("sample", names=(NAME, "team/alias"))
        config = Config(names, AuthConfig("keys"), responses=ResponsesConfig(store_mib))
        store = store or ResponseStore(config.responses)
        self.router = Router(build_routes(self.model.text, self.backend, config, store, HELPERS))
        self.client = TestClient(self.app)
        self.rate_limiter = RateLimiter()
        self.rate_limiter.apply(self.policy)
        self.call = None

    async def app(self, scope, receive, send):
        """Does as much of the middleware's work as the routes need. A key is its tenant's name."""
        key = dict(scope["headers"]).get(b"authorization", b"Bearer first").decode().split()[1]
        call = HttpCall(Tenant(key, self.policy, self.rate_limiter))
        scope["appliance.call"] = self.call = call
        try:
            await self.router(scope, receive, send)
        except ApiError as error:
            await error.response()(scope, receive, send)
        finally:
            while call.on_end:
                call.on_end.pop()()

    @functools.cached_property
    def sdk(self):
        url = f"{self.client.base_url}/v1"
        return openai.OpenAI(base_url=url, api_key="first", max_retries=0, http_client=self.client)

    def says(self, text):
        self.backend.script = self.model.encode(text + "</s>")
        return self

    @property
    def request(self):
        return self.backend.requests[0]

    @property
    def prompt(self):
        return self.model.text.tokenizer.decode(self.request.prompt)

    def send(self, method, path, body=None, key="first"):
        content = body if isinstance(body, bytes | None) else msgspec.json.encode(body)
        headers = {"Authorization": f"Bearer {key}"}
        reply = self.client.request(method, path, content=content, headers=headers)
        return Reply(reply.status_code, reply.headers, reply.text)

    def post(self, path, key="first", **fields):
        return self.send("POST", path, {"model": NAME, **fields}, key)

    def chat(self, **fields):
        return self.post("/v1/chat/completions", **{"messages": user("Hi"), **fields})

    def complete(self, **fields):
        return self.post("/v1/completions", **{"prompt": "Hi", **fields})

    def respond(self, **fields):
        return self.post("/v1/responses", **{"input": "Hi", **fields})


def refusal(reply):
    assert reply.status == 400, reply.text
    return reply.json["error"]


def lenient(**policy):
    return Api(policy=Policy(lenient=True, **policy))


async def serve(api, path, body, send):
    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode(), "more_body": False}

    await api.app({"type": "http", "method": "POST", "path": path, "headers": []}, receive, send)
