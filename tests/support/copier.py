"""Writes a tiny Llama that can copy text, so that the sanity check runs with no trained model.

Its weights are an induction head, set by hand. The residual has four slots of `SLOT` values: the
token's code, the code of the token before, the predicted code, and a constant. The first layer
fetches the code of the token before. The second looks for an earlier place that follows the
current token, and predicts the token that stood there.
"""

import json

import torch
from tokenizers import Tokenizer

from appliance.front.text.passages import SENTENCE
from tests.support.checkpoints import END_OF_TEXT, MARKERS, make_model, save_model

SLOT, HEAD = 32, 128
TOKEN, PREVIOUS, PREDICTED, CONSTANT = (slice(n * SLOT, (n + 1) * SLOT) for n in range(4))
VOCAB_SIZE = 416
# With so large a theta, RoPE hardly turns the last `SLOT` pairs of a head, which match the codes.
THETA, FAST_PAIRS = 1e8, 8
STILL = slice(HEAD // 2 - SLOT, HEAD // 2)


@torch.no_grad()
def save_copier(folder):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HEAD}
    model = make_model("llama", vocab_size=VOCAB_SIZE, rope_theta=THETA, **heads)
    for name, tensor in model.named_parameters():
        tensor.fill_(1) if "norm" in name else tensor.mul_(0.02)
    generator = torch.Generator().manual_seed(0)
    codes = torch.randn(VOCAB_SIZE, SLOT, generator=generator).sign()
    model.model.embed_tokens.weight[:, TOKEN] = codes
    model.model.embed_tokens.weight[:, CONSTANT] = 1
    model.lm_head.weight[:, PREDICTED] = codes / 2

    first, second = (layer.self_attn for layer in model.model.layers)
    same = torch.eye(SLOT)
    # The query is the key, turned back by one position.
    pairs = torch.arange(FAST_PAIRS)
    angles = (THETA ** (-2 * pairs / HEAD)).unsqueeze(1)
    first.k_proj.weight[pairs, CONSTANT] = 8 / SLOT
    first.q_proj.weight[pairs, CONSTANT] = 8 * angles.cos() / SLOT
    first.q_proj.weight[pairs + HEAD // 2, CONSTANT] = -8 * angles.sin() / SLOT
    first.v_proj.weight[:SLOT, TOKEN] = same / 2**0.5
    first.o_proj.weight[PREVIOUS, :SLOT] = same
    second.q_proj.weight[STILL, TOKEN] = 2.5 * same
    second.k_proj.weight[STILL, PREVIOUS] = 2.5 * same
    second.v_proj.weight[:SLOT, TOKEN] = same
    second.o_proj.weight[PREDICTED, :SLOT] = same

    save_model(folder, model.bfloat16())
    _make_each_word_a_token(folder / "tokenizer.json")
    return folder


def _make_each_word_a_token(path):
    """With a token for each letter, one token would not tell what comes next."""
    stored = json.loads(path.read_text())
    vocabulary, merges = stored["model"]["vocab"], stored["model"]["merges"]
    vocabulary |= {marker: token for token, marker in enumerate(MARKERS, END_OF_TEXT)}
    for word, _ in Tokenizer.from_file(str(path)).pre_tokenizer.pre_tokenize_str(SENTENCE):
        for length in range(2, len(word) + 1):
            if word[:length] not in vocabulary:
                vocabulary[word[:length]] = len(vocabulary)
                merges.append([word[: length - 1], word[length - 1]])
    path.write_text(json.dumps(stored))
