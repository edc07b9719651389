"""Reading a checkpoint's vision encoder: what is refused, and the limits on an image's tokens."""

import json

import pytest
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from appliance.errors import ConfigError
from appliance.spec import check_checkpoint, load_spec
from appliance.spec.vision.registry import load_processor, reads_images, with_images
from tests.support.checkpoints import edit_config, edit_tensors, save_checkpoint
from tests.support.vision import save_vision_checkpoint

SIZES = [(1, 1), (1, 50_000), (50_000, 1), (33, 900), (640, 480), (1920, 1080), (8064, 6048)]
PUBLISHED = {  # by family: the encoder's config, and the processor's
    "qwen3_vl": ({}, {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}),
    "gemma4": ({}, {"max_soft_tokens": 280}),
    "gemma3": ({"image_size": 896, "patch_size": 14}, {}),
    "idefics3": ({"image_size": 512, "patch_size": 16}, {"size": {"longest_edge": 2048}}),
}


def processor_of(folder, family, max_image_tokens=None, **changes):
    vision, processor = PUBLISHED[family]
    config = {"model_type": family, "vision_config": vision, "scale_factor": 4}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | changes))
    return load_processor(folder, max_image_tokens)


@pytest.mark.parametrize("limit", [None, 256, 700])
@pytest.mark.parametrize("family", PUBLISHED)
def test_any_image_gets_whole_tiles_within_the_limit(family, limit, tmp_path):
    processor = processor_of(tmp_path, family, limit)
    assert processor.max_tokens <= (limit or 16_384)
    for size in SIZES:
        high, low = (processor.layout(*size, low_detail=low) for low in (False, True))
        assert 0 < high.tokens <= processor.max_tokens
        assert 0 < low.tokens <= 256
        for tile in high.tiles + low.tiles:
            assert tile.size == (
                tile.columns * processor.token_side,
                tile.rows * processor.token_side,
            )
            assert tile.rows * tile.columns <= processor.max_tile_tokens


def test_images_are_sized_as_transformers_sizes_them(tmp_path):
    qwen, gemma = processor_of(tmp_path, "qwen3_vl"), processor_of(tmp_path, "gemma4")
    for width in range(40, 6000, 131):
        for height in range(40, 6000, 173):
            ours = [
                each.layout(width, height, low_detail=False).sizes[0][::-1]
                for each in (qwen, gemma)
            ]
            assert ours == [
                smart_resize(height, width, 32, 65_536, 16_777_216),
                get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3),
            ]


def test_the_setting_can_raise_gemma_4s_budget(tmp_path):
    assert processor_of(tmp_path, "gemma4", 1200).max_tokens == 1120


@pytest.mark.parametrize(
    ("family", "limit", "changes", "message"),
    [
        ("gemma3", 100, {}, "max_image_tokens is 100, but this model needs at least 256"),
        ("gemma3", None, {"do_pan_and_scan": True}, "do_pan_and_scan = true is not supported"),
        ("qwen3_vl", None, {"patch_size": 14}, "patch_size = 14 is not supported: it must be 16"),
        ("idefics3", None, {"do_resize": False}, "do_resize = false is not supported"),
    ],
)
def test_a_processor_that_does_not_fit_is_refused(family, limit, changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        processor_of(tmp_path, family, limit, **changes)


def test_other_families_and_missing_files_are_refused_by_name(tmp_path):
    folder = save_checkpoint(tmp_path)
    with pytest.raises(ConfigError, match=r'the "llama" model .* has no vision encoder'):
        load_processor(folder, None)
    edit_config(folder, model_type="mistral3", vision_config={})
    assert not reads_images(folder)
    with pytest.raises(ConfigError, match=r'"mistral3" model .* encoder that is not supported'):
        load_processor(folder, None)
    edit_config(folder, model_type="qwen3_vl")
    with pytest.raises(ConfigError, match=r"has no preprocessor_config\.json"):
        load_processor(folder, None)


def test_the_encoders_tensors_are_checked_only_with_images_on(tmp_path):
    folder = save_vision_checkpoint(tmp_path, "gemma3")
    text_only = load_spec(folder)
    spec = with_images(text_only, folder, None)

    def as_published(tensors):
        for name in [name for name in tensors if "vision_tower." in name]:
            inner = name.partition("vision_tower.")[2].removeprefix("vision_model.")
            tensors[f"vision_tower.vision_model.{inner}"] = tensors.pop(name)

    edit_tensors(folder, as_published)
    check_checkpoint(folder, spec)
    edit_tensors(folder, lambda kept: kept.pop("vision_tower.vision_model.post_layernorm.bias"))
    check_checkpoint(folder, text_only)
    with pytest.raises(ConfigError, match=r"lacks the tensor vision_tower\.post_layernorm\.bias"):
        check_checkpoint(folder, spec)
