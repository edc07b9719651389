"""The settings of a config file, as frozen structs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Size = Annotated[int, Meta(ge=0, le=1 << 24)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Name = Annotated[str, Meta(min_length=1, max_length=4096)]
PerMinute = Annotated[int, Meta(ge=1, le=1 << 40)]
Share = Annotated[float, Meta(ge=0.001, le=1_000_000)]
KeyScope = Literal["generate", "metrics"]
Quantization = Literal["none", "int8", "int4", "fp8"]
CacheType = Literal["auto", "fp8"]
Speculation = Literal["off", "ngram", "mtp", "draft"]
CandidateKernel = Literal[
    "streamed_matvec",
    "pipelined_matmul",
    "fp8_matmul",
    "nvfp4_matmul",
    "chunked_attention",
    "chunked_delta_net",
]
ToolFormat = Literal[
    "auto",
    "hermes",
    "llama3",
    "mistral",
    "qwen_xml",
    "gemma4",
    "glm",
    "granite",
    "builtin",
    "harmony",
    "muse",
    "nemotron",
    "phi4",
    "deepseek",
]


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    """One table of the file."""


class SamplingDefaults(Table, frozen=True):
    """`[model.sampling_defaults]`. What it leaves out comes from generation_config.json."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # 0 and -1 are off
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


class ModelConfig(Table, frozen=True):
    source: Name
    names: tuple[Name, ...] = ()
    max_context: Annotated[int, Meta(ge=16, le=1 << 24)] | None = None
    quantization: Quantization = "none"
    dtype: Literal["auto", "bfloat16", "float16"] = "auto"
    revision: Name | None = None
    chat_template: Name | None = None
    template_defaults: dict[str, str | bool | int | float] = {}
    tool_format: ToolFormat = "auto"
    verify: bool = False
    draft_source: Name | None = None
    draft_revision: Name | None = None
    sanity_check: bool = True
    images: bool = False
    max_image_tokens: Count | None = None  # None allows what the checkpoint's processor does
    config_overrides: dict[str, Any] = {}
    sampling_defaults: SamplingDefaults = SamplingDefaults()


class ServerConfig(Table, frozen=True):
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 30
    tls_cert: Name | None = None
    tls_key: Name | None = None
    tls_client_ca: Name | None = None
    root_path: str = ""


class AuthConfig(Table, frozen=True):
    keys_file: Name
    public_metrics: bool = False


class EngineConfig(Table, frozen=True):
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:[0-9]{1,3})?)\Z")] = "auto"
    max_running: Annotated[int, Meta(ge=1, le=4096)] | None = None
    stall_seconds: Seconds = 60
    speculation: Speculation = "off"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_batch_tokens: Annotated[int, Meta(ge=16, le=65_536)] | None = None
    sandbox: bool | Literal["auto"] = True  # "auto": as far as the kernel can, with a warning
    disabled_kernels: tuple[CandidateKernel, ...] = ()

    @property
    def most_running(self) -> int:
        """The most sequences that may run. Unless `max_running` is set, a small GPU runs fewer."""
        return self.max_running or 256


class CacheConfig(Table, frozen=True):
    device_mib: Count | None = None
    host_mib: Size | None = None
    dtype: CacheType = "auto"


class LimitsConfig(Table, frozen=True):
    max_body_mib: Annotated[int, Meta(ge=1, le=1024)] | None = None  # see `Config.max_body_bytes`
    max_waiting: Size = 1024
    max_waiting_tokens: Annotated[int, Meta(ge=1, le=1 << 32)] = 1 << 24
    max_connections: Count = 8192
    max_requests_per_key: Count | None = None
    body_seconds: Seconds = 60
    request_seconds: Seconds = 3600


class ResponsesConfig(Table, frozen=True):
    store_mib: Size = 256
    store_path: Name | None = None


class Policy(Table, frozen=True):
    """The rules of one key."""

    lenient: bool = False
    max_output_tokens: Count | None = None
    requests_per_minute: PerMinute | None = None
    tokens_per_minute: PerMinute | None = None  # prompt tokens that were not cached, and output
    share: Share = 1
    # None opens the API, and /metrics without the series of other keys.
    scopes: tuple[KeyScope, ...] | None = None


class KeyPolicy(Table, frozen=True):
    """`[policy.keys.NAME]`. What it leaves out comes from `[policy]`."""

    lenient: bool | None = None
    max_output_tokens: Count | None = None
    requests_per_minute: PerMinute | None = None
    tokens_per_minute: PerMinute | None = None
    share: Share | None = None
    scopes: tuple[KeyScope, ...] | None = None


class PolicyConfig(Policy, frozen=True):
    keys: dict[str, KeyPolicy] = {}


class Config(Table, frozen=True):
    model: ModelConfig
    auth: AuthConfig
    server: ServerConfig = ServerConfig()
    engine: EngineConfig = EngineConfig()
    cache: CacheConfig = CacheConfig()
    limits: LimitsConfig = LimitsConfig()
    responses: ResponsesConfig = ResponsesConfig()
    policy: PolicyConfig = PolicyConfig()

    @property
    def max_body_bytes(self) -> int:
        """The default is larger if the model reads images, since clients send them in the body."""
        return (self.limits.max_body_mib or (64 if self.model.images else 16)) << 20
