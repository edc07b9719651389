"""Maps vLLM's common flags to our settings. docs/from-vllm.md shows the same table."""

from typing import NamedTuple


class Equivalent(NamedTuple):
    flags: str  # separated by spaces, and without their dashes
    setting: str = ""  # empty if there is none
    remark: str = ""


EQUIVALENTS = (
    Equivalent("model", "model.source"),
    Equivalent("served-model-name", "model.names", "It is a list."),
    Equivalent("revision", "model.revision"),
    Equivalent("max-model-len", "model.max_context", "The default is the longest that fits."),
    Equivalent("dtype", "model.dtype"),
    Equivalent("quantization", "model.quantization", "A quantized checkpoint needs no setting."),
    Equivalent("chat-template", "model.chat_template"),
    Equivalent("default-chat-template-kwargs", "model.template_defaults"),
    Equivalent("hf-overrides rope-scaling", "model.config_overrides"),
    Equivalent("generation-config override-generation-config", "model.sampling_defaults"),
    Equivalent("limit-mm-per-prompt language-model-only", "model.images", "It is off by default."),
    Equivalent("mm-processor-kwargs", "model.max_image_tokens"),
    Equivalent("host", "server.host"),
    Equivalent("port", "server.port"),
    Equivalent("root-path", "server.root_path"),
    Equivalent("ssl-certfile", "server.tls_cert"),
    Equivalent("ssl-keyfile", "server.tls_key"),
    Equivalent("ssl-ca-certs", "server.tls_client_ca"),
    Equivalent("api-key", "auth.keys_file", "`appliance keygen` makes a key."),
    Equivalent("device", "engine.device"),
    Equivalent("max-num-seqs", "engine.max_running"),
    Equivalent("max-num-batched-tokens", "engine.max_batch_tokens"),
    Equivalent(
        "speculative-config speculative-model num-speculative-tokens",
        "engine.speculation",
        "The number of draft tokens adapts by itself.",
    ),
    Equivalent(
        "gpu-memory-utilization kv-cache-memory-bytes",
        "cache.device_mib",
        "It sizes the cache alone, which by default takes all free GPU memory.",
    ),
    Equivalent(
        "kv-offloading-size kv-transfer-config swap-space",
        "cache.host_mib",
        "The host tier is on by default.",
    ),
    Equivalent("kv-cache-dtype", "cache.dtype"),
    Equivalent(
        "tensor-parallel-size tp pipeline-parallel-size pp enable-expert-parallel cpu-offload-gb",
        remark="The whole model runs on one device; quantize it to fit.",
    ),
    Equivalent("data-parallel-size dp", remark="Run one server for each GPU behind a proxy."),
    Equivalent(
        "enable-prefix-caching enable-chunked-prefill async-scheduling scheduling-policy",
        remark="Prefix caching, chunked prefill, overlap and priorities are always on.",
    ),
    Equivalent(
        "enable-auto-tool-choice tool-call-parser reasoning-parser",
        remark="Tool calls and reasoning are recognized from the chat template.",
    ),
    Equivalent(
        "enforce-eager compilation-config attention-backend block-size",
        remark="The engine chooses its graphs, kernels and block size itself.",
    ),
    Equivalent(
        "structured-outputs-config guided-decoding-backend",
        remark="Structured output always uses llguidance.",
    ),
    Equivalent(
        "trust-remote-code load-format tokenizer tokenizer-mode",
        remark="Only the model's safetensors and tokenizer.json are loaded, and never its code.",
    ),
    Equivalent("enable-lora lora-modules", remark="Merge the adapter into the weights."),
    Equivalent("task runner", remark="The server only generates text."),
    Equivalent("seed", remark="A request gives its own seed."),
    Equivalent("download-dir", remark="Set HF_HOME, or use `appliance fetch`."),
    Equivalent(
        "enable-log-requests disable-log-requests",
        remark="Each request logs one line, without its text.",
    ),
)
_BY_FLAG = {flag: row for row in EQUIVALENTS for flag in row.flags.split()}


def explain(name: str) -> str | None:
    """Says what to do in place of a vLLM flag, which may be spelled as an option or as a key."""
    flag = name.partition("=")[0].partition(".")[0].lstrip("-").lower().replace("_", "-")
    row = _BY_FLAG.get(flag.removeprefix("no-"))
    if row is None:
        return None
    answer = f"our setting is {row.setting}" if row.setting else "there is no such setting here"
    return f"--{flag} is a flag of vLLM's, and {answer}. {row.remark}".strip()
