"""Describes the served model together with the draft that the settings choose for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from appliance.config import CacheType, Quantization, Speculation
from appliance.errors import ConfigError
from appliance.spec.blocks import AttentionSpec, MatrixSpec, active_weights
from appliance.spec.checkpoint import check_checkpoint
from appliance.spec.drafts.assistant import ASSISTANT_TYPES, assistant_head
from appliance.spec.drafts.eagle import eagle3_head, is_eagle3
from appliance.spec.drafts.head import HeadSpec
from appliance.spec.drafts.mtp import has_mtp_head, mtp_head
from appliance.spec.drafts.smaller import check_same_tokens, smaller_model
from appliance.spec.families.registry import load_spec
from appliance.spec.formats import Format
from appliance.spec.model import CachePlace, ModelSpec
from appliance.spec.overrides import Table
from appliance.spec.safetensors import Stored, read_headers
from appliance.spec.settings import Settings

COARSE_FORMAT = Format("int4", 128)  # of the copy of a draft's output head
MIN_COARSE_OUTPUTS = 8192  # a smaller head is read whole about as fast


class Models(Struct, frozen=True):
    """The draft's KV lies in the target's blocks, so it is cached and offloaded with them."""

    target: ModelSpec
    draft: ModelSpec | None = None

    @classmethod
    def pair(cls, target: ModelSpec, draft: ModelSpec | None, cache: CacheType) -> "Models":
        target = target.with_cache(cache)
        if draft is None:
            return cls(target)
        draft = draft.with_cache(cache)
        # A draft model may be behind its target, so a sliding window must not free its blocks.
        layers = tuple(replace(body, window=0) for body in _layers_with_kv(draft).values())
        return cls(replace(target, draft_attention=layers), draft)

    def draft_places(self) -> dict[int, CachePlace]:
        """Returns, for each attention block of the draft, where its KV is in the target's cache."""
        assert self.draft is not None
        _, theirs = self.target.cache_layout()
        numbered = enumerate(_layers_with_kv(self.draft), len(self.target.blocks))
        places = {index: theirs[number] for number, index in numbered}
        lenders = theirs if isinstance(self.draft, HeadSpec) else places
        for index, block in enumerate(self.draft.blocks):
            if isinstance(block.body, AttentionSpec) and block.body.borrows is not None:
                places[index] = lenders[block.body.borrows]
        return places

    def coarse_head(self) -> MatrixSpec | None:
        """Returns the draft's output head, if the draft gets an int4 copy of it.

        A draft scores every token with the copy, and only the likeliest with the head itself. A
        head that the checkpoint has quantized gets no copy.
        """
        if self.draft is None:
            return None
        head = self.draft.head or self.draft.embedding
        stored_in = self.target if head.borrowed else self.draft
        is_quantized = stored_in.format_of(stored_in.head or stored_in.embedding) is not None
        return None if is_quantized or head.bias or head.outputs < MIN_COARSE_OUTPUTS else head

    def draft_weight_bytes(self, quantization: Quantization, cpu_dtype: str | None = None) -> int:
        """Returns the memory that the draft's weights add. See `ModelSpec.weight_bytes`."""
        if self.draft is None:
            return 0
        size = self.draft.weight_bytes(self.draft_quantization(quantization), cpu_dtype)
        if head := self.coarse_head():
            row_bytes = COARSE_FORMAT.row_bytes(head.inputs, on_cpu=cpu_dtype is not None)
            size += round(head.outputs * row_bytes)
        return size

    def draft_cost(self) -> float:
        """Returns the weights that a pass of the draft reads, as a share of the target's."""
        assert self.draft is not None

        def weights(spec: ModelSpec, head_share: float) -> float:
            head = spec.head or spec.embedding
            return active_weights(spec.blocks) + head_share * head.outputs * head.inputs

        return weights(self.draft, 1 / 4 if self.coarse_head() else 1) / weights(self.target, 1)

    def draft_quantization(self, wanted: Quantization) -> Quantization:
        """`model.quantization` covers the draft too, unless that is quantized already."""
        return "none" if self.draft is None or self.draft.formats else wanted


def load_models(
    folder: Path,
    draft_folder: Path | None,
    speculation: Speculation,
    cache: CacheType = "auto",
    overrides: Table | None = None,
) -> Models:
    """Describes a model and its draft. The config's `overrides` apply to the model alone."""
    target = load_spec(folder, overrides)
    if draft_folder is None:
        return Models.pair(target, mtp_head(target) if speculation == "mtp" else None, cache)
    with _naming_the_draft(draft_folder):
        return Models.pair(target, _read_draft(draft_folder, target), cache)


def check_checkpoints(folder: Path, draft_folder: Path | None, models: Models) -> None:
    """Raises ConfigError unless the folders hold these models. It reads no weights."""
    check_checkpoint(folder, models.target)
    if models.draft is None:
        return
    if draft_folder is not None:
        with _naming_the_draft(draft_folder):
            check_checkpoint(draft_folder, models.draft)
            token_offsets(draft_folder, models)
            if not isinstance(models.draft, HeadSpec):
                check_same_tokens(draft_folder, models.draft, folder)
    elif has_mtp_head(folder, models.target):
        check_checkpoint(folder, models.draft)
    else:
        raise ConfigError(
            f'engine.speculation = "mtp", but the checkpoint in {folder} has no MTP head (no '
            f'tensor starts with {models.target.mtp_prefix}): use one that has, or "ngram"'
        )


def token_offsets(folder: Path, models: Models) -> Stored | None:
    """Finds the tensor that `HeadSpec.token_offsets` names, if the draft has one."""
    head = models.draft
    if not isinstance(head, HeadSpec) or head.token_offsets is None:
        return None
    assert head.head is not None
    name, count = head.token_offsets, head.head.outputs
    for stored in read_headers(folder):
        if stored.name == name and stored.shape == (count,) and stored.dtype in ("I32", "I64"):
            return stored
    raise ConfigError(f"{folder}: the draft lacks the tensor {name}, with {count} integers")


def is_head(folder: Path) -> bool:
    """Returns whether a folder holds a draft head. A head has no tokenizer of its own."""
    config = Settings.read(folder / "config.json")
    return config.get("model_type", str, "") in ASSISTANT_TYPES or is_eagle3(config)


def _read_draft(folder: Path, target: ModelSpec) -> ModelSpec:
    config = Settings.read(folder / "config.json")
    config.require("speculators_model_type", "eagle3")
    if not is_head(folder):
        return smaller_model(folder)
    config.require("quantization_config")
    if is_eagle3(config):
        return eagle3_head(folder, config, target)
    return assistant_head(config, target)


@contextmanager
def _naming_the_draft(draft_folder: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"model.draft_source ({draft_folder}): {error}") from error


def _layers_with_kv(draft: ModelSpec) -> dict[int, AttentionSpec]:
    return {
        index: block.body
        for index, block in enumerate(draft.blocks)
        if isinstance(block.body, AttentionSpec) and block.body.borrows is None
    }
