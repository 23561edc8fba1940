"""Make a two-layer model with random weights, on which a real server runs at thousands of tokens a second.

It has SmolLM2's chat template and the first 4,096 tokens of its vocabulary, so many words cost several tokens.

Usage: python tiny_model.py SMOLLM2_DIR OUT.gguf
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

TOKENS = 4096
WIDTH = 64
HIDDEN = 128
HEADS = 2
LAYERS = 2
WINDOW = 8192
DECISIVE = 4  # scales the logits, so that the likeliest token stands out


def write_tokenizer(writer, folder):
    """Gives the tokens, in the order of their ids."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)[:TOKENS]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge for merge in merges if ids[merge.replace(" ", "")] < TOKENS])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
    return tokens


def write_shape(writer):
    writer.add_name("tiny")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(TOKENS)
    writer.add_context_length(WINDOW)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_rope_dimension_count(WIDTH // HEADS)
    writer.add_layer_norm_rms_eps(1e-5)


def is_plain(token):
    """llama.cpp answers 500 to half a UTF-8 character, so the model must never choose one."""
    text = token.removeprefix("Ġ")  # the tokenizer's spelling of a space
    return bool(text) and text.isascii() and not text.startswith("<")


def weights(tokens):
    rng = np.random.default_rng(1)

    def mixing(outputs, inputs):
        return rng.standard_normal((outputs, inputs)) / inputs**0.5

    allowed = np.array([[is_plain(token)] for token in tokens])
    yield "token_embd", rng.standard_normal((TOKENS, WIDTH))
    yield "output_norm", np.ones(WIDTH)
    yield "output", DECISIVE * mixing(TOKENS, WIDTH) * allowed
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            yield f"blk.{layer}.{name}", np.ones(WIDTH)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            yield f"blk.{layer}.{name}", 2 * mixing(WIDTH, WIDTH)  # strong, so that the whole prompt matters
        for name in ("ffn_gate", "ffn_up"):
            yield f"blk.{layer}.{name}", mixing(HIDDEN, WIDTH)
        yield f"blk.{layer}.ffn_down", mixing(WIDTH, HIDDEN)


def main(source, target):
    writer = gguf.GGUFWriter(target, "llama")
    write_shape(writer)
    for name, tensor in weights(write_tokenizer(writer, Path(source))):
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
