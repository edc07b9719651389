"""Checks a request against the model, and turns it into the one job that all three APIs run."""

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_field

from msgspec.structs import replace

from appliance.config import Policy
from appliance.front import limits
from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.body import B, decode, invalid
from appliance.front.api.jobs.grammars import GrammarOrder, order_grammar
from appliance.front.api.schemas.common import Conversing, Generating, Variables, given
from appliance.front.api.schemas.completions import CompletionBody
from appliance.front.errors import ApiError
from appliance.front.text.chat import Chat, Effort, Expectation, TemplateValue
from appliance.front.text.errors import AbandonedError, InputError, TooLongError
from appliance.front.text.formats.reply_grammar import needs_grammar
from appliance.front.text.model import TextModel
from appliance.front.text.parsing.output_stream import OutputOptions
from appliance.front.text.prompt.prompt_builder import ChatPrompt
from appliance.front.text.stops import Needles
from appliance.front.text.tokenizer.token_cache import Scope
from appliance.wire import Grammar, Request, Sampling, ThoughtBudget

SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationParams:
    """What a route has read from its own fields, and under which names."""

    prompt_param: str
    max_tokens: int | None
    default_tokens: int = 2**31  # with no `max_tokens`: this many, or as many as fit
    max_tokens_param: str
    choices: int = 1
    logprobs: int | None = None
    score_prompt: bool = False  # with as many alternatives as `logprobs`
    prompt_logprobs: int | None = None
    expected: Expectation
    shape_param: str
    strict_shape: bool = False

    @property
    def scores_prompt(self) -> bool:
        return self.score_prompt or self.prompt_logprobs is not None

    @property
    def alternatives(self) -> int | None:
        """The engine takes one count for the prompt and the output."""
        counts = [count for count in (self.logprobs, self.prompt_logprobs) if count is not None]
        return max(counts, default=None)


@dataclass(frozen=True, slots=True)
class _Framing:
    """What a chat knows of its prompt and its reply, and a raw prompt does not."""

    stable_length: int | None = None
    shared_length: int | None = None
    starts_text: bool = False
    thought: ThoughtBudget | None = None
    show_reasoning: bool = True


@dataclass(frozen=True, slots=True)
class Job:
    requests: list[Request]  # one a prompt; they differ in nothing else but length limit and seed
    decoding: OutputOptions
    grammar_params: list[str]  # the fields that the grammar comes from
    logprobs: int | None  # the alternatives that each token of the output shows
    # If the reply needs a grammar, the requests have none yet: a helper builds it after planning.
    grammar_order: GrammarOrder | None = None
    thought: ThoughtBudget | None = None
    echoed_tokens: int = 0  # the most of a prompt that a choice repeats as text

    def with_grammar(self, grammar: Grammar) -> "Job":
        requests = [replace(request, grammar=grammar) for request in self.requests]
        return replace_field(self, requests=requests)


@dataclass(frozen=True, slots=True)
class Preprocessor:
    """Serves one HTTP request. It blocks, and may run on any thread."""

    text: TextModel
    names: Sequence[str]
    max_context: int
    owner: str
    policy: Policy
    ignored: list[str]  # see `HttpCall.ignored`
    abandoned: threading.Event  # set once nobody waits for the result
    hold: Callable[[int], None]  # see `HttpCall.hold`
    hold_tokens: Callable[[int], None]
    resumes_anywhere: bool = True  # see `Ready`

    def decode(self, raw: bytes, kind: type[B]) -> B:
        return decode(raw, kind, self.ignored if self.policy.lenient else None, self.hold)

    def check_wanted(self) -> None:
        if self.abandoned.is_set():
            raise AbandonedError

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            raise unknown_model(name, self.names)

    def check_tokens(self, tokens: Sequence[int], param: str) -> None:
        size = self.text.tokenizer.vocab_size
        if tokens and max(tokens) >= size:
            raise invalid(param, f"token {max(tokens)} is not among the model's {size} tokens")

    @property
    def max_total(self) -> int:
        return max(limits.MAX_TOKENS, self.max_context)

    def variables(
        self, stated: Variables | None, effort: Effort | None
    ) -> dict[str, TemplateValue]:
        variables = given(stated)
        for name in sorted(variables.keys() - self.text.variables):
            param = f"chat_template_kwargs.{name}"
            if not self.policy.lenient:
                known = ", ".join(sorted(self.text.variables))
                raise invalid(param, f"the only variables are {known} ({leniency.ADVICE})")
            self.ignored.append(param)
            del variables[name]
        if not isinstance(variables.get("enable_thinking", False), bool):
            raise invalid("chat_template_kwargs.enable_thinking", "must be true or false")
        if effort is None:
            return variables
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables

    def encode(self, prompt: str, limit: int, *, framed: bool) -> list[int]:
        """Raises TooLongError."""
        tokens = self.text.tokenizer.encode(prompt, limit, self.check_wanted)
        return self.text.tokenizer.frame(tokens) if framed else tokens

    def render(
        self, chat: Chat, limit: int, param: str, *, framed: bool, salt: str = ""
    ) -> ChatPrompt:
        """Raises TooLongError."""
        if self.text.prompt_builder is None:
            advice = "use /v1/completions, or have the operator set model.chat_template"
            raise invalid(param, f"this model has no chat template; {advice}")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "add_generation_prompt must then be false")
        try:
            prompt = self.text.prompt_builder.prompt(
                chat, limit, self.check_wanted, Scope(self.owner, salt)
            )
        except InputError as error:
            raise invalid(param, str(error)) from None
        if not framed:
            return prompt
        tokenizer = self.text.tokenizer
        stable_length = prompt.stable_length + len(tokenizer.opening)
        return replace(prompt, tokens=tokenizer.frame(prompt.tokens), stable_length=stable_length)

    def chat_job(self, body: Conversing, chat: Chat, params: GenerationParams) -> Job:
        if not params.expected.tools:  # a model that is shown tools calls them
            chat = replace(chat, tools=())
        framed, salt = bool(body.add_special_tokens), body.cache_salt or ""
        try:
            prompt = self.render(
                chat, self.max_context, params.prompt_param, framed=framed, salt=salt
            )
        except TooLongError as error:
            raise self.too_long(error.tokens, params.prompt_param, estimated=True) from None
        expected = replace(params.expected, reasoning=prompt.reasoning, place=prompt.place)
        if expected.must_call and not body.parallel_tool_calls and not self.text.knows_tools:
            # A model that has not learnt to end its turn after calls repeats them to the limit.
            expected = replace(expected, one_call=True)
        budget = None if body.thinking_token_budget == -1 else body.thinking_token_budget
        if self.text.prompt_builder and self.text.prompt_builder.thinks_unasked(chat):
            budget = 0
        if budget is not None and prompt.may_think_again:
            expected = replace(expected, bounded=True)
        framing = _Framing(
            prompt.stable_length,
            self._shared_length(chat, prompt, salt, framed=framed),
            starts_text=not chat.continue_final_message,
            thought=self.text.thought_budget(expected, budget),
            show_reasoning=body.include_reasoning is not False,
        )
        return self._job(body, [prompt.tokens], replace_field(params, expected=expected), framing)

    def raw_job(
        self, body: CompletionBody, prompts: Sequence[str | list[int]], params: GenerationParams
    ) -> Job:
        encoded = []
        total = 0
        framed = body.add_special_tokens is not False
        for prompt in prompts:
            try:
                if isinstance(prompt, str):
                    tokens = self.encode(prompt, self.max_context, framed=framed)
                else:
                    tokens = prompt
            except TooLongError as error:
                raise self.too_long(error.tokens, params.prompt_param, estimated=True) from None
            if len(tokens) > self.max_context:
                raise self.too_long(len(tokens), params.prompt_param)
            total += len(tokens)
            self._check_total(total, params)
            encoded.append(tokens)
        job = self._job(body, encoded, params, _Framing())
        # Token ids were counted as values of the body, and now count as a prompt instead.
        ids = sum(len(prompt) - 1 for prompt in prompts if isinstance(prompt, list))
        self.hold(-ids * limits.PROMPT_TOKEN_BYTES)
        if not body.echo:
            return job
        spelling = self.text.tokenizer.token_bytes
        size_bytes = sum(len(spelling[token]) for tokens in encoded for token in tokens)
        self.hold(size_bytes * params.choices)  # each choice has its own copy of its prompt's text
        return replace_field(job, echoed_tokens=max(map(len, encoded)))

    def too_long(self, tokens: int, param: str, *, estimated: bool = False) -> ApiError:
        # LangChain and litellm recognise an overflow by these words.
        message = (
            f"This model's maximum context length is {self.max_context} tokens; "
            f"the prompt is too long ({tokens} tokens)."
        )
        message += " That count is an estimate." if estimated else ""
        return ApiError(400, message, code="context_length_exceeded", param=param)

    def _shared_length(
        self, chat: Chat, prompt: ChatPrompt, salt: str, *, framed: bool
    ) -> int | None:
        builder = self.text.prompt_builder
        if self.resumes_anywhere or builder is None:
            return None
        opening, scope = len(self.text.tokenizer.opening) if framed else 0, Scope(self.owner, salt)
        return opening + builder.shared_length(
            chat, prompt.tokens[opening:], self.check_wanted, scope
        )

    def _check_total(self, prompt_tokens: int, params: GenerationParams) -> None:
        if prompt_tokens * params.choices > self.max_total:
            problem = f"the prompts times n may have at most {self.max_total} tokens"
            raise invalid(params.prompt_param, problem)

    def _job(
        self,
        body: Generating,
        prompts: list[list[int]],
        params: GenerationParams,
        framing: _Framing,
    ) -> Job:
        expected = params.expected
        if body.stream and params.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "not with stream", code="unsupported_parameter")
        for prompt in prompts:
            if not prompt:
                raise invalid(params.prompt_param, "a prompt needs at least one token")
            self.check_tokens(prompt, params.prompt_param)
        lengths = self._output_lengths(prompts, params)
        prompt_tokens = sum(map(len, prompts))
        self._check_total(prompt_tokens, params)
        sequences = len(prompts) * params.choices
        self.hold_tokens(
            prompt_tokens * limits.PROMPT_TOKEN_BYTES + sequences * limits.SEQUENCE_BYTES
        )
        min_tokens = body.min_tokens or 0
        if min_tokens > min(lengths):
            raise invalid("min_tokens", f"at most {min(lengths)} tokens can be generated")
        self.check_tokens(body.stop_token_ids or (), "stop_token_ids")
        end_tokens = () if body.ignore_eos else self.text.end_tokens
        stop_tokens = tuple(dict.fromkeys([*end_tokens, *(body.stop_token_ids or ())]))
        thought = framing.thought
        first = Request(
            id=0,
            prompt=prompts[0],
            max_tokens=lengths[0],
            sampling=self._sampling(body),
            choices=params.choices,
            stop_tokens=stop_tokens,
            min_tokens=min_tokens,
            logprobs=params.alternatives,
            score_prompt=params.scores_prompt,
            grammar=Grammar("", self.text.end_tokens, thought) if thought else None,
            owner=self.owner,
            cache_salt=body.cache_salt or "",
            priority=body.priority or 0,
            stable_length=framing.stable_length,
            shared_length=framing.shared_length,
            suppressed_first=self.text.suppressed_first,
        )
        requests = [first]
        for prompt, length in zip(prompts[1:], lengths[1:], strict=True):
            sampling = replace(first.sampling, seed=_seed(body))
            requests.append(replace(first, prompt=prompt, max_tokens=length, sampling=sampling))

        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        if "" in stops:
            raise invalid("stop", "a stop string cannot be empty")
        decoding = OutputOptions(
            expected=expected,
            hidden=self.text.hidden_tokens(
                expected, show_special=body.skip_special_tokens is False
            ),
            # A constrained text is matched byte for byte, its first space too.
            starts_text=framing.starts_text and expected.shape is None,
            stops=Needles(stops) if stops else None,
            stop_tokens=frozenset(stop_tokens),
            keep_stop=bool(body.include_stop_str_in_output),
            min_tokens=min_tokens,
            show_reasoning=framing.show_reasoning,
        )
        blamed = [params.shape_param] * bool(expected.shape) + ["tools"] * bool(expected.tools)
        order = self._grammar_order(params, first.cache_salt)
        return Job(requests, decoding, blamed, params.logprobs, order, thought)

    def _output_lengths(self, prompts: list[list[int]], params: GenerationParams) -> list[int]:
        longest = max(map(len, prompts))
        if longest + (params.max_tokens != 0) > self.max_context:
            raise self.too_long(longest, params.prompt_param)
        wanted, cap = params.max_tokens, self.policy.max_output_tokens or self.max_context
        room = min(self.max_context - longest, cap)
        if wanted is not None and wanted > room:
            if not self.policy.lenient:
                raise self._limit_too_high(longest, params, cap)
            self.ignored.append(params.max_tokens_param)
            wanted = None

        sequences = len(prompts) * params.choices
        share = self.max_total // sequences
        if params.alternatives is not None:
            scored = sum(map(len, prompts)) * params.choices if params.scores_prompt else 0
            spare = limits.MAX_LOGPROBS // (1 + params.alternatives) - scored
            if spare < (0 if wanted == 0 else sequences):
                problem = f"a reply may hold at most {limits.MAX_LOGPROBS} log-probabilities"
                raise invalid("prompt_logprobs" if params.logprobs is None else "logprobs", problem)
            share = min(share, spare // sequences)
        if wanted is None:
            most = min(share, cap, params.max_tokens or params.default_tokens)
            return [min(self.max_context - len(prompt), most) for prompt in prompts]
        if wanted > share:
            problem = f"with this n, these prompts and logprobs it may be at most {share}"
            raise invalid(params.max_tokens_param, problem)
        return [wanted] * len(prompts)

    def _limit_too_high(self, prompt_tokens: int, params: GenerationParams, cap: int) -> ApiError:
        param, room = params.max_tokens_param, self.max_context - prompt_tokens
        advice = "a key whose policy is lenient would get that many"
        if cap < room:
            return invalid(param, f"this key's policy allows at most {cap} ({advice})")
        message = (
            f"This model's maximum context length is {self.max_context} tokens, and {param} = "
            f"{params.max_tokens} does not fit beside the prompt's {prompt_tokens}. "
            f"Ask for at most {room} tokens ({advice})."
        )
        return ApiError(400, message, code="context_length_exceeded", param=param)

    def _sampling(self, body: Generating) -> Sampling:
        stated = {
            name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None
        }
        if stated.get("top_k") == -1:
            stated["top_k"] = 0
        biases = {}
        for key, bias in (body.logit_bias or {}).items():
            if not (key.isascii() and key.isdigit() and len(key) <= 10):
                raise invalid("logit_bias", f"the key {key[:40]!r} is not a token id")
            biases[int(key)] = bias
        self.check_tokens(list(biases), "logit_bias")
        return replace(self.text.sampling, seed=_seed(body), logit_bias=biases, **stated)

    def _grammar_order(self, params: GenerationParams, salt: str) -> GrammarOrder | None:
        if not needs_grammar(params.expected):
            return None
        order = order_grammar(
            self.text, params.expected, salt, params.shape_param, strict_shape=params.strict_shape
        )
        self.hold(len(order.task.expected))
        return order


def _seed(body: Generating) -> int:
    return secrets.randbits(63) if body.seed is None else body.seed


def unknown_model(name: str, names: Sequence[str]) -> ApiError:
    message = f"The model {name[:100]!r} is not served here. Use one of: {', '.join(names)}."
    return ApiError(404, message, code="model_not_found", param="model")
