"""Each family of vision models as a folder with no weights, and transformers' processor for it."""

import atexit
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import transformers
from tokenizers import AddedToken
from transformers.models.gemma4.image_processing_pil_gemma4 import convert_image_to_patches

from appliance.config import ModelConfig
from appliance.front.text.model import load_text
from tests.front.api.scripted import Api
from tests.front.text.models import PADDING, Sample, save

# IMAGE is what the family writes for an image, and SHOWN the roles whose images it writes.
TEMPLATE = """{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{% if part.type == 'text' %}{{ part.text }}{% elif message.role in SHOWN %}IMAGE{% endif %}
{% endfor %}{% endif %}
{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
QWEN_TOKENS = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
QWEN_TOKENS |= {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"}
GRID = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def qwen(model_type, processor, patch, **limits):
    return {
        "config": {"model_type": model_type, "image_token_id": "<|image_pad|>"},
        "vision": {"patch_size": patch},
        "settings": {"patch_size": patch, "merge_size": 2, **limits},
        "tokens": QWEN_TOKENS,
        "image": "<|vision_start|><|image_pad|><|vision_end|>",
        "classes": (processor, "Qwen2VLImageProcessorPil"),
    }


QWEN3_LIMITS = {"size": {"shortest_edge": 65_536, "longest_edge": 1 << 20}}
FAMILIES = {
    "qwen3_5": qwen("qwen3_5", "Qwen3VLProcessor", 16, **QWEN3_LIMITS),
    "qwen3_vl": qwen("qwen3_vl", "Qwen3VLProcessor", 16, **QWEN3_LIMITS),
    "qwen2_5_vl": qwen("qwen2_5_vl", "Qwen2_5_VLProcessor", 14, min_pixels=3136, max_pixels=10**6),
    "gemma3": {
        "config": {
            "model_type": "gemma3",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        "vision": {"patch_size": 14, "image_size": 896},
        "settings": {"size": {"height": 896, "width": 896}, "resample": 2},
        "tokens": {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        "image": "<start_of_image>",
        "classes": ("Gemma3Processor", "Gemma3ImageProcessorPil"),
    },
    "gemma4": {
        "config": {
            "model_type": "gemma4",
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "image_token_id": "<|image|>",
        },
        "vision": {},
        "settings": {"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3},
        "tokens": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        "image": "<|image|>",
        "classes": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
    },
    "idefics3": {
        "config": {"model_type": "idefics3", "image_token_id": "<image>", "scale_factor": 4},
        "vision": {"patch_size": 16, "image_size": 512},
        "settings": {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}},
        "tokens": {"image_token": "<image>"},
        "more_tokens": ["<fake_token_around_image>", "<global-img>", *GRID],
        "image": "<image>",
        "classes": ("Idefics3Processor", "Idefics3ImageProcessorPil"),
        "options": {"image_seq_len": 64},
    },
}

_scratch = tempfile.TemporaryDirectory(prefix="vision-models-")
atexit.register(_scratch.cleanup)


def template_of(family, shown=("user", "tool")):
    return TEMPLATE.replace("IMAGE", FAMILIES[family]["image"]).replace("SHOWN", str(list(shown)))


def save_family(family, template=None):
    """Returns the new folder and its tokenizer."""
    folder, described = Path(tempfile.mkdtemp(dir=_scratch.name)), FAMILIES[family]
    tokenizer = save(folder, None)
    tokenizer.add_special_tokens([*described["tokens"].values(), *described.get("more_tokens", ())])
    # With these, the newlines around an image merge with those of the text next to it.
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in (2, 3, 4)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        key: tokenizer.token_to_id(value) if "token" in key else value
        for key, value in described["config"].items()
    }
    config["vision_config"] = described["vision"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(described["settings"]))
    (folder / "chat_template.jinja").write_text(template or template_of(family))
    return folder, tokenizer


def load_folder(folder, tokenizer, *, images=True):
    size = tokenizer.get_vocab_size() + PADDING
    return Sample(folder, load_text(folder, ModelConfig("sample", images=images), size), tokenizer)


@functools.cache
def vision_model(family, template=None):
    return load_folder(*save_family(family, template))


def seeing(family="qwen3_5", template=None, **options):
    """Returns the routes in front of a scripted backend, for a model that reads images."""
    api = Api(model=vision_model(family, template), **options)
    api.backend.context = 1 << 15
    return api


def reference_processor(family, model):
    described = FAMILIES[family]
    processor, image_processor = (getattr(transformers, name) for name in described["classes"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(model.folder / "tokenizer.json"),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=described["tokens"],
    )
    # The processors of video and audio need torchvision, and an image does not use them.
    parts = dict.fromkeys(processor.get_attributes())
    parts |= {"tokenizer": tokenizer, "image_processor": image_processor(**described["settings"])}
    template = (model.folder / "chat_template.jinja").read_text()
    with mock.patch.object(processor, "check_argument_for_proper_class"):
        return processor(**parts, chat_template=template, **described.get("options", {}))


def as_pixel_values(family, processor, tiles, pixels):
    """Arranges our tiles as the family's processor arranges its output, with no padding."""
    side = FAMILIES[family]["vision"].get("image_size")
    arranged = []
    for tile, data in zip(tiles, pixels, strict=True):
        height = side or round((len(data) // 3 * tile.rows / tile.columns) ** 0.5)
        image = np.frombuffer(data, np.uint8).reshape(height, -1, 3).transpose(2, 0, 1)
        if family == "gemma4":
            arranged.append(convert_image_to_patches(image, 16))
        elif family.startswith("qwen"):
            images = processor.image_processor
            arranged.append(images.patchify(image, images.patch_size, 2, 2)[0])
        else:
            arranged.append(image[None])
    return np.concatenate(arranged)
