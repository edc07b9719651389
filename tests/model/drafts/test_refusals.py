"""A draft that does not fit the model is refused by name, before any weight is loaded."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from appliance.errors import ConfigError
from appliance.model.drafts.build import load_draft
from appliance.ops.reference import ReferenceOps
from appliance.spec.drafts.models import check_checkpoints, load_models
from tests.model.drafts.heads import save_assistant, save_eagle3, save_mtp, save_smaller
from tests.support.checkpoints import VOCAB_SIZE, edit_config, save_checkpoint


def check(folder, draft_folder=None):
    models = load_models(folder, draft_folder, "draft" if draft_folder else "mtp")
    check_checkpoints(folder, draft_folder, models)
    return models


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("save", "family", "overrides", "cause"),
    [
        (save_eagle3, "llama", {"hidden_size": 64}, "hidden size that it reads is 128, .* is 64"),
        (save_eagle3, "llama", {"vocab_size": 288}, "vocabulary's size is 272, .* is 288"),
        (save_eagle3, "llama", {"num_hidden_layers": 2}, "layer_ids.* has 2 layers"),
        (save_eagle3, "granite", {}, "residual of a Granite model"),
        (save_assistant, "llama", {}, "family is gemma4, and the model's is llama"),
        (save_assistant, "gemma4", {"hidden_size": 64}, "backbone_hidden_size is 128"),
        (save_assistant, "gemma4", {"num_key_value_heads": 1}, "KV heads is 2, .* is 1"),
    ],
)
def test_a_head_for_another_model(tmp_path, save, family, overrides, cause):
    with pytest.raises(ConfigError, match=f"model.draft_source.*{cause}"):
        check(save_checkpoint(tmp_path / "other", family, **overrides), save(tmp_path).draft_folder)


def test_a_smaller_model_with_other_tokens(tmp_path):
    folder, draft_folder, *_ = save_smaller(tmp_path)
    path = draft_folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"][0]["content"] = "<|other|>"
    path.write_text(json.dumps(tokenizer))
    check(folder, draft_folder)
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"draft_source.*token 97 of its vocabulary is 'b'"):
        check(folder, draft_folder)


def test_a_smaller_model_with_too_few_tokens(tmp_path):
    with pytest.raises(ConfigError, match="vocabulary has 200 tokens, and the model's has 256"):
        check(*save_smaller(tmp_path, vocab_size=200, pad_token_id=0)[:2])


def test_a_recurrent_model_as_a_draft(tmp_path):
    with pytest.raises(ConfigError, match="has recurrent layers"):
        check(*save_smaller(tmp_path, draft_family="qwen3_5")[:2])


def test_another_kind_of_head(tmp_path):
    folder, draft_folder, *_ = save_eagle3(tmp_path)
    edit_config(draft_folder, speculators_model_type="dflash")
    with pytest.raises(ConfigError, match='speculators_model_type = "dflash" is not supported'):
        check(folder, draft_folder)


def test_a_heads_map_of_tokens_is_needed_and_checked(tmp_path):
    folder, draft_folder, *_ = save_eagle3(tmp_path)
    edit_tensors(draft_folder, lambda tensors: tensors["d2t"].fill_(VOCAB_SIZE))
    models = check(folder, draft_folder)
    with pytest.raises(ConfigError, match="d2t names tokens that the model does not have"):
        load_draft(draft_folder, models, ReferenceOps(), torch.bfloat16, "none")
    edit_tensors(draft_folder, lambda tensors: tensors.pop("d2t"))
    with pytest.raises(ConfigError, match="lacks the tensor d2t"):
        check(folder, draft_folder)


@pytest.mark.parametrize(("family", "cause"), [("llama", "is llama"), ("qwen3_5", "no MTP head")])
def test_a_checkpoint_with_no_mtp_head(tmp_path, family, cause):
    with pytest.raises(ConfigError, match=cause):
        check(save_checkpoint(tmp_path, family))


def test_an_mtp_head_with_a_tensor_too_many(tmp_path):
    folder = save_mtp(tmp_path).folder
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.gate.weight": torch.ones(2)}))
    with pytest.raises(ConfigError, match=r"mtp\.gate\.weight has no place"):
        check(folder)
