"""Cuts a real checkpoint down to its first layers and tokens, small enough to carry offline.

python -m tests.cuda.excerpt FOLDER
"""

import json
import re
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from tests.support.serving import SMALL_MODEL, SMALL_REVISION

LAYERS, TOKENS = 3, 8192
COPIED = ("generation_config.json", "special_tokens_map.json", "tokenizer_config.json")
CUT = ("config.json", "tokenizer.json", "model.safetensors")


def write_excerpt(folder):
    source = Path(
        snapshot_download(SMALL_MODEL, revision=SMALL_REVISION, allow_patterns=[*COPIED, *CUT])
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name in COPIED:
        shutil.copyfile(source / name, folder / name)

    config = json.loads((source / "config.json").read_text())
    config |= {"num_hidden_layers": LAYERS, "vocab_size": TOKENS}
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {text: token for text, token in bpe["vocab"].items() if token < TOKENS}
    bpe["merges"] = [
        merge
        for merge in bpe["merges"]
        if {*merge.split(" "), merge.replace(" ", "")} <= bpe["vocab"].keys()
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    tensors = {
        name: tensor[:TOKENS].clone() if "embed_tokens" in name else tensor
        for name, tensor in load_file(source / "model.safetensors").items()
        if not (layer := re.search(r"layers\.(\d+)", name)) or int(layer[1]) < LAYERS
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    write_excerpt(Path(sys.argv[1]))
