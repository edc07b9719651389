"""The goals for a dense model in bfloat16, int4, FP8 and NVFP4, and transformers beside it."""

import torch

from appliance.engine.step import Transfer
from appliance.ops.choices import FLASH_FROM_TOKENS
from appliance.wire import Sampling
from benchmarks.gpu.plans import NVFP4, folder_with
from benchmarks.gpu.rig import DTYPE, GREEDY, USUAL, best_seconds, idle_share, profiled, show

PROFILED_STEPS = 24


def dense(rig):
    plan = rig.plan
    rates, prefill = _time_format(rig, "8B", plan.dense, "none", extras=True)
    low_bit = {
        "int4": (plan.dense, "int4"),
        "fp8": (plan.dense, "fp8"),
        "nvfp4": (plan.dense | NVFP4, "none"),
    }
    for form, model in low_bit.items():
        own_rates, own_prefill = _time_format(rig, "8B", *model)
        for streams, rate in own_rates.items():
            goal = "1.25" if streams == plan.many else "1"
            show(f"8B {form}: {streams} streams, times bf16", rate / rates[streams], goal)
        goal = "1.5" if form == "fp8" else ""
        show(f"8B {form}: prefill, times bf16", own_prefill / prefill, goal)


def peer(rig):
    """The small model, and transformers on both."""
    for quantization in ("none", "int4"):
        _time_format(rig, "1B", rig.plan.small, quantization)
    for name, config in {"1B": rig.plan.small, "8B": rig.plan.dense}.items():
        rig.free()
        with folder_with(config) as folder:
            _time_transformers(name, folder, rig.plan)


def _time_format(rig, model, config, quantization, extras=False):
    """Returns tokens a second: of decoding, by the number of streams, and of the prefill."""
    plan, served = (
        rig.plan,
        rig.start(config, quantization, speculation="ngram" if extras else "off"),
    )
    name, rates = f"{model} {served.name}", {}
    show(f"{name}: the start but for the weights' load, s", served.start_seconds, "10")
    for streams in plan.streams:
        sampling = GREEDY if streams == 1 else USUAL
        timing = served.run(served.prompts(streams, 32), plan.new_tokens, sampling)
        rates[streams] = timing.tokens_a_second
        goal = rig.scaled(560) if (name, streams) == ("8B int4", 1) else ""
        show(f"{name}: {streams} streams, tokens/s", rates[streams], goal)
    share = 100 * rates[1] * served.step_bytes() / rig.bandwidth
    show(f"{name}: one stream, % of the bandwidth", share, "85" if name == "8B bf16" else "")

    served.run(
        served.prompts(1, plan.long_prompt), 4, GREEDY
    )  # so that the scheduler knows the pace
    timing = served.run(served.prompts(1, plan.long_prompt), plan.new_tokens, GREEDY)
    prefill = plan.long_prompt / timing.first_token_seconds
    show(f"{name}: prefill of {plan.long_prompt}, tokens/s", prefill)
    show(f"{name}: one stream after that, tokens/s", timing.tokens_a_second)
    context = plan.long_prompt // 4
    timing = served.run(served.prompts(plan.many, context), plan.new_tokens, USUAL)
    show(f"{name}: {plan.many} streams at {context}, tokens/s", timing.tokens_a_second)
    if extras:
        _time_next_turn(rig, name, served)
        _time_idle(rig, name, served)
        _time_host_loads(rig, name, served)
    return rates, prefill


def _time_next_turn(rig, name, served):
    plan, choices = rig.plan, served.device.choices
    (history,) = served.prompts(1, plan.cached_tokens)
    served.run([history], 1, GREEDY)

    def milliseconds():
        turns = (history + turn for turn in served.prompts(3, plan.next_turn))
        return 1000 * min(served.run([turn], 1, GREEDY).first_token_seconds for turn in turns)

    chosen, longest = milliseconds(), choices.longest_replayed_chunk
    choices.longest_replayed_chunk = min(FLASH_FROM_TOKENS, plan.next_turn) - 1
    with choices.forcing("flash"):
        by_flash = milliseconds()
    choices.longest_replayed_chunk = longest
    turn = f"{name}: {plan.next_turn} after {plan.cached_tokens} cached"
    show(f"{turn}, first token, ms", chosen)
    show(f"{turn}, times sooner than by flash", by_flash / chosen, "3")


def _time_idle(rig, name, served):
    plan = rig.plan
    steps = min(PROFILED_STEPS, plan.new_tokens // 2)

    def idle(kind, prompts, sampling, arrivals=()):
        served.begin(prompts, 2 * plan.long_prompt, sampling)

        def work():
            for step in range(steps):
                served.submit(arrivals[step : step + 1], 1, GREEDY)
                served.step()

        work()  # until the engine has its pace, and trusts the drafts
        arrivals = arrivals[steps:]
        spans = profiled(rig, work)
        served.stop()
        show(f"{name}: % GPU idle, {kind}", 100 * idle_share(spans), "3")

    idle(f"{plan.many} streams", served.prompts(plan.many, 32), USUAL)
    chunks = served.prompts(2 * steps, plan.next_turn)
    idle("the same and a chunk a step", served.prompts(plan.many, 32), USUAL, chunks)
    served.restart(speculate=True)
    idle("one stream with drafts", [[5] * 32], Sampling(temperature=0, logit_bias={5: 100}))
    if not served.engine.step().stats.accepted_tokens_total:
        raise SystemExit("no draft was accepted")
    served.restart()


def _time_host_loads(rig, name, served):
    plan, runner, device = rig.plan, served.runner, served.device
    # Every other block, as after long use, so that no two copies are joined.
    capacity = runner.capacity
    served.wait_until_pinned()
    pages = [(n, n) for n in range(0, min(capacity.device_pages, capacity.host_pages), 2)]

    def load():
        runner.transfer(Transfer(0, False, pages))
        while not runner.finished_transfers():
            pass

    loaded = len(pages) * capacity.layout.page_bytes / best_seconds(load)
    show(f"{name}: host loads, % of the link", 100 * loaded / rig.link, "80")
    host = device.host_buffer(len(served.spare))
    for _ in range(plan.new_tokens):
        device.from_host.copy(served.spare, host)
    timing = served.run(served.prompts(1, 32), plan.new_tokens // 2 + 2, GREEDY)
    show(f"{name}: one stream beside loads, tokens/s", timing.tokens_a_second)


def _time_transformers(name, folder, plan):
    import transformers

    transformers.logging.set_verbosity_error()
    where = "cpu" if plan.dry else "cuda"
    with torch.device(where):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()

    def seconds(streams, prompt_tokens, new_tokens):
        prompts = torch.ones(streams, prompt_tokens, dtype=torch.long, device=where)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return best_seconds(lambda: model.generate(prompts, do_sample=False, **lengths).cpu(), 2)

    steps = plan.new_tokens // 2
    for streams in (1, plan.many):
        decoding = seconds(streams, 32, 1 + steps) - seconds(streams, 32, 1)
        show(f"{name} transformers: {streams} at once, tokens/s", streams * steps / decoding)
    prefill = plan.long_prompt / seconds(1, plan.long_prompt, 1)
    show(f"{name} transformers: prefill of {plan.long_prompt}, tokens/s", prefill)
