"""Tiny random checkpoints that read images, and what transformers makes of a prompt for them.

    folder = save_vision_checkpoint(tmp_path / "model", "qwen3_vl")
    tokens, inputs = reference_inputs(folder, "What is <picture>?", [picture((320, 192))])
    expected = reference_image_logprobs(folder, tokens, inputs)

The encoders have the published patch sizes, head sizes and merge factors, and a few narrow layers.
"""

import base64
import io
import json
import os
from types import SimpleNamespace
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import EXPERTS, make_config, randomize, save_model

PICTURE = "<picture>"  # stands for an image in the texts of tests
START, END, IMAGE = range(259, 262)  # these follow the tokens of `save_tokenizer`
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<picture>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Processing(NamedTuple):
    """How a family writes an image, and the classes of transformers that prepare one."""

    markers: tuple[str, str, str]  # the texts of START, END and IMAGE
    in_template: str
    placeholder: str
    image_processor: type
    processor: str


_QWEN = Processing(
    ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|image_pad|>",
    Qwen2VLImageProcessorPil,
    "Qwen3VLProcessor",
)
_GEMMA3 = Processing(
    ("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    "<start_of_image>",
    "<start_of_image>",
    Gemma3ImageProcessorPil,
    "Gemma3Processor",
)
_GEMMA4 = Processing(
    ("<|image>", "<image|>", "<|image|>"),
    "<|image|>",
    "<|image|>",
    Gemma4ImageProcessorPil,
    "Gemma4Processor",
)
_IDEFICS3 = Processing(
    ("<fake_token_around_image>", "<global-img>", "<image>"),
    "<image>",
    "<image>",
    Idefics3ImageProcessorPil,
    "Idefics3Processor",
)


class VisionFamily(NamedTuple):
    model_type: str
    decoder: str  # a family of `tests.support.checkpoints`
    text: dict
    vision: dict
    outer: dict
    processing: Processing
    processor_config: dict


def _qwen(model_type, decoder, vision, patch_size=16, **text):
    outer = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
    sizes = {"shortest_edge": 4096, "longest_edge": 256 * (2 * patch_size) ** 2}
    processor = {"size": sizes, "patch_size": patch_size}
    if patch_size == 16:
        processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return VisionFamily(model_type, decoder, text, vision, outer, _QWEN, processor)


def _gemma4(model_type, decoder, vision, **text):
    outer = {"boi_token_id": START, "eoi_token_id": END, "image_token_id": IMAGE}
    return VisionFamily(model_type, decoder, text, vision, outer, _GEMMA4, {"max_soft_tokens": 70})


_QWEN3_TOWER = {
    "depth": 3,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 208,
    "out_hidden_size": 128,
}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_QWEN2_TOWER = {"depth": 3, "num_heads": 2, "out_hidden_size": 256}
_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 144,
    "num_attention_heads": 2,
    "intermediate_size": 208,
}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 72, "position_embedding_size": 840}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
VISION_FAMILIES = {
    "qwen3_5": _qwen("qwen3_5", "qwen3_5", _QWEN3_TOWER),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_moe", _QWEN3_TOWER),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3_vl", _DEEPSTACK, num_hidden_layers=3),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_vl_moe", _DEEPSTACK, num_hidden_layers=3),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        "qwen2_5_vl",
        _QWEN2_TOWER | {"hidden_size": 160, "intermediate_size": 212, "fullatt_block_indexes": [1]},
        patch_size=14,
    ),
    "qwen2_vl": _qwen(
        "qwen2_vl",
        "qwen2_5_vl",
        _QWEN2_TOWER | {"embed_dim": 160, "hidden_size": 256, "mlp_ratio": 2},
        patch_size=14,
    ),
    "gemma4": _gemma4("gemma4", "gemma4", _GEMMA4_TOWER | {"standardize": True}, **_BOTH_WAYS),
    "gemma4_edge": _gemma4(
        "gemma4",
        "gemma4_edge",
        _GEMMA4_TOWER | {"hidden_size": 128, "head_dim": 64, "use_clipped_linears": True},
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified",
        "gemma4_unified",
        {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 280},
        **_BOTH_WAYS,
    ),
    "gemma3": VisionFamily(
        "gemma3",
        "gemma3",
        {},
        _TOWER | {"patch_size": 14, "image_size": 392, "vision_use_head": False},
        {"boi_token_index": START, "eoi_token_index": END, "image_token_index": IMAGE}
        | {"mm_tokens_per_image": 49},
        _GEMMA3,
        {"size": {"height": 392, "width": 392}},
    ),
    "idefics3": VisionFamily(
        "idefics3",
        "llama",
        {},
        _TOWER | {"hidden_size": 128, "patch_size": 16, "image_size": 128},
        {"image_token_id": IMAGE, "scale_factor": 4},
        _IDEFICS3,
        {"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 128}},
    ),
}


def some_vision_families(*families):
    """Returns these, or all of them with EVERY_FAMILY=1, for tests that take seconds each."""
    return tuple(VISION_FAMILIES) if os.environ.get("EVERY_FAMILY") else families


def save_vision_checkpoint(folder, family="qwen3_5", *, vision=(), **text):
    """Saves a folder that a whole server can load. `vision` and `text` change the two configs."""
    own = VISION_FAMILIES[family]
    text_config = make_config(own.decoder, **own.text | text).get_text_config().to_dict()
    if own.model_type == "qwen2_vl":
        del text_config["model_type"]
    config = transformers.AutoConfig.for_model(
        own.model_type,
        text_config=text_config,
        vision_config=own.vision | dict(vision),
        **own.outer,
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    with torch.no_grad():
        _adapt_encoder(model)
    folder = save_model(folder, model.bfloat16())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(own.processing.markers))
    if own.processing is _IDEFICS3:
        tokenizer.add_special_tokens([f"<row_{r}_col_{c}>" for r in "123" for c in "123"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace(PICTURE, own.processing.in_template)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "preprocessor_config.json").write_text(json.dumps(own.processor_config))
    return folder


def _adapt_encoder(model):
    """Gives the tensors that `randomize` does not know values that suit them."""
    has_experts = any(".experts." in name for name in model.state_dict())
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            tensor.fill_((-1.5 if "min" in name else 2) * (1 if "input" in name else 0.75))
        elif name.endswith(("std_bias", "std_scale")):
            tensor.copy_(torch.linspace(0.5, 1.5, len(tensor)).bfloat16())
        elif tensor.ndim > 3:  # a convolution
            tensor.copy_((tensor * (tensor.shape[-1] / tensor[0].numel()) ** 0.5).bfloat16())
        elif "position_embedding" in name or "pos_embed" in name:
            tensor.mul_(8)
        elif has_experts and "merger" in name and "fc2" in name:
            # As for text, routers read values that leave no near ties.
            tensor[:EXPERTS] = 0
            if name.endswith("merger.linear_fc2.bias"):
                tensor[:EXPERTS] = torch.linspace(-1, 0.75, EXPERTS)


def picture(size, seed=0):
    """Returns an RGB image of that width and height, with smooth colours and some noise."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randint(224, (6, 8, 3), generator=generator, dtype=torch.uint8)
    smooth = Image.fromarray(coarse.numpy()).resize(size, Image.Resampling.BILINEAR)
    noise = torch.randint(32, (size[1], size[0], 3), generator=generator, dtype=torch.uint8)
    return Image.fromarray(noise.numpy() + smooth)


def image_part(image):
    """Returns the image as a part of a chat message."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _processing(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    return next(own.processing for own in VISION_FAMILIES.values() if own.model_type == model_type)


def template_text_of(folder):
    """Returns what the folder's chat template writes for an image."""
    return _processing(folder).in_template


def reference_inputs(folder, text, images):
    """Returns transformers' token ids and further inputs for a text with PICTURE for each image.

    Its processor classes need torchvision in order to be built, so this calls only their method
    that writes an image's tokens.
    """
    processing = _processing(folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    image_processor = processing.image_processor(**settings)
    options = {"return_row_col_info": True} if processing is _IDEFICS3 else {}
    inputs = dict(image_processor(images, return_tensors="pt", **options))
    start, end, image = processing.markers
    processor = SimpleNamespace(
        image_processor=image_processor,
        image_token=image,
        boi_token=start,
        eoi_token=end,
        fake_image_token=start,
        global_image_tag=end,
        image_seq_len=4,
        full_image_sequence=f"\n\n{start}{image * 49}{end}\n\n",
    )
    write = getattr(transformers, processing.processor).replace_image_token
    for index in range(len(images)):
        written = write(processor, inputs, index)
        text = text.replace(
            PICTURE, processing.in_template.replace(processing.placeholder, written), 1
        )
    for key in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(key, None)
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids, inputs


def reference_image_logprobs(folder, tokens, inputs):
    """Returns transformers' `[tokens, vocabulary]` logprobs, computed in float32."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids, model_type = torch.tensor([tokens]), model.config.model_type
    if model_type == "gemma4_unified":
        # Its `forward` alone would attend both ways in the full layers too. `generate`, like the
        # other Gemma 4 models, does so only in the window layers, by passing it these masks.
        shape = torch.empty(1, len(tokens), 1)
        masks = model.create_masks_for_generate(
            model.config, shape, None, None, None, mm_token_type_ids=(ids == IMAGE).long()
        )
        inputs = _with_whole_tokens_as_patches(**inputs) | {"attention_mask": masks}
    if model_type != "idefics3":
        key = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
        inputs = inputs | {key: (ids == IMAGE).long()}
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **inputs).logits[0].log_softmax(-1)


def _with_whole_tokens_as_patches(pixel_values, image_position_ids):
    """Does what the unified Gemma 4's own processor, which needs torchvision, adds to Gemma 4's."""
    values = torch.zeros(len(pixel_values), pixel_values.shape[1] // 9, 48 * 48 * 3)
    places = torch.full((*values.shape[:2], 2), -1)
    for index, (patches, positions) in enumerate(
        zip(pixel_values, image_position_ids, strict=True)
    ):
        columns, rows = ((positions.amax(0) + 1) // 3).tolist()
        grid = patches[: 9 * rows * columns].view(rows, 3, columns, 3, 16, 16, 3)
        values[index, : rows * columns] = grid.permute(0, 2, 1, 4, 3, 5, 6).flatten(2).flatten(0, 1)
        places[index, : rows * columns] = torch.cartesian_prod(
            *map(torch.arange, (rows, columns))
        ).flip(1)
    return {"pixel_values": values, "image_position_ids": places}
