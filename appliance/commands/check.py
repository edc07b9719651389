"""`appliance check`: finds out all that can be known about a start without loading a weight."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from appliance.capacity.cards import Card
from appliance.capacity.rules import launched_models
from appliance.commands.config_file import load_settings
from appliance.commands.sizing import Finding, describe_plan
from appliance.commands.terminal import plain_log
from appliance.config import Config, ResponsesConfig
from appliance.errors import ConfigError
from appliance.front.api.store.database import check_file
from appliance.front.api.store.response_store import check_settings
from appliance.front.http.listener import load_tls
from appliance.front.ipc.launcher import launch_of
from appliance.front.service.reload import unknown_names
from appliance.front.tenancy.keys import KeyRing
from appliance.hub import source
from appliance.hub.checksums import verify
from appliance.spec import ModelSpec
from appliance.spec.drafts.models import check_checkpoints
from appliance.spec.drafts.mtp import has_mtp_head, mtp_head
from appliance.spec.json_files import read_optional
from appliance.spec.vision.registry import reads_images

_MTP_CONFIG_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


@plain_log()
def run(source: Path | str, overrides: Sequence[str], card: Card | None) -> int:
    previous = ""
    for subject, finding in check_all(load_settings(source, overrides), card):
        print(f"{subject if subject != previous else '':<18}{finding}", flush=True)
        previous = subject
    return 0


def check_all(config: Config, card: Card | None) -> Iterator[Finding]:
    """Yields what it finds, and raises ConfigError at the first fault.

    The plan comes first, since it needs only the model's config.json.
    """
    folder = source.find_model(config.model)
    draft_folder = source.find_draft(config.model, downloads=False)
    is_local = folder is not None and (draft_folder is not None or not config.model.draft_source)
    folder = folder or source.download(config.model, weights=False)
    draft_folder = source.find_draft(config.model, downloads=True, weights=False)
    launch = launch_of(config, folder, draft_folder)
    models = launched_models(launch)
    spec = models.target
    yield "model", f"{config.model.names[0]}: {spec.family}, {spec.layers} layers, in {folder}"
    if draft := models.draft:
        yield "draft", f"{draft.family}, {draft.layers} layers, in {draft_folder or folder}"
    yield from describe_plan(launch, models, card)

    if not config.model.images and reads_images(folder):
        yield "images", "off; this model reads them if you set model.images = true"
    has_weights = is_local and any(folder.glob("*.safetensors"))
    if config.engine.speculation == "off" and _has_draft_head(folder, spec, has_weights):
        yield "draft head", 'an MTP head is not in use; engine.speculation = "mtp" decodes faster'
    if is_local and card and not has_weights:
        yield "checkpoint", "the folder has no weights, so nothing but the plan was checked"
        return
    if is_local and source.model_files(folder) == ["config.json"]:
        raise ConfigError(
            f"{folder} has a config.json but no safetensors weights: add --gpu CARD to size a GPU "
            "from it, or download the model with `appliance fetch`"
        )
    if is_local:
        check_checkpoints(folder, draft_folder, models)
        yield "checkpoint", "every tensor is there, in its shape"
    else:
        yield "checkpoint", "not checked: the first start downloads it"
    if config.model.verify:
        folders = filter(None, (folder, draft_folder))
        files = sum(verify(each, images=config.model.images) for each in folders)
        yield "checksums", f"{files} files match"

    from appliance.front.text.model import load_text  # importing it takes a second

    text = load_text(folder, config.model, spec.vocab_size)
    yield "tokenizer", "loads, with its chat template"
    yield from text.describe_formats()
    if config.auth.keys_file:
        yield from _check_keys(config)
    tls = "mutual" if config.server.tls_client_ca else "on"
    yield "tls", tls if load_tls(config.server) else "off"
    yield "stored responses", _describe_store(config.responses)


def _has_draft_head(folder: Path, spec: ModelSpec, has_weights: bool) -> bool:
    """Without the weights, this goes by what config.json declares."""
    if has_weights:
        return has_mtp_head(folder, spec)
    try:
        mtp_head(spec)
    except ConfigError:  # this family's head is not supported
        return False
    config = read_optional(folder / "config.json")
    return any((config.get("text_config") or config).get(key) for key in _MTP_CONFIG_KEYS)


def _check_keys(config: Config) -> Iterator[Finding]:
    keys = KeyRing(Path(config.auth.keys_file))
    yield "keys", f"{len(keys.keys)} in {keys.path}"
    for name in unknown_names(config.policy, keys):
        yield "warning", f"[policy.keys.{name}] names no key in that file, so it has no effect"


def _describe_store(config: ResponsesConfig) -> str:
    check_settings(config)
    if config.store_path is None:
        return f"up to {config.store_mib} MiB, in memory only" if config.store_mib else "off"
    count = check_file(Path(config.store_path))
    state = (
        "which the first start makes" if count is None else f"which is sound and holds {count:,}"
    )
    return f"up to {config.store_mib} MiB in {config.store_path}, {state}"
