"""A trained model reads words through the OpenAI SDK, in the sandbox, as transformers does."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from benchmarks.images import MODEL, Transformers, showing, sign
from tests.support.serving import NAME, Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The copy scales images to one tile and not to sixteen, which would take a CPU a minute."""
    published = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    folder = tmp_path_factory.mktemp("trained")
    for file in published.iterdir():
        if file.is_file():
            (folder / file.name).symlink_to(file.resolve())
    settings = folder / "preprocessor_config.json"
    text = json.dumps(json.loads(settings.read_text()) | {"size": {"longest_edge": 512}})
    settings.unlink()
    settings.write_text(text)
    return folder


def test_it_reads_each_word_as_transformers_does(folder):
    with Server(folder, model={"images": True, "max_context": 256}) as server:
        server.launch()
        reference = Transformers(folder, torch.float32)
        server.wait_until_healthy()
        for word in ("GARDEN", "WINTER"):
            image = sign(word, (448, 224))
            prompt, text = reference.answer(image, max_tokens=14)
            reply = server.sdk.chat.completions.create(
                model=NAME,
                messages=showing(image),
                temperature=0,
                max_tokens=14,
                extra_body={"return_token_ids": True},
            )
            assert reply.prompt_token_ids == prompt
            assert reply.choices[0].message.content.strip() == text.strip()
            assert word.lower() in text.lower()
