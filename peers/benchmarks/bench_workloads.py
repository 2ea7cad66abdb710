"""Writes one of the benchmark's workloads: a model with random weights, chats of set lengths, and their FLOPs."""

import argparse
import json
import re
from pathlib import Path
from random import Random

import numpy as np
import torch

from peers.case_recipes import Recipe, new_model, rope, save_model
from peers.make_images import picture
from peers.program import Json, exchange, write_lines
from peers.reference import Encoder, Sample

SAMPLES = 64
IMAGE_SIDE = 256
IMAGE_CHAT_TOKENS = 512

DECODER = {
    "vocab_size": 32768,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "rope_parameters": rope(rope_theta=5e6, mrope_section=[12, 10, 10], mrope_interleaved=True),
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
TOWER = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "depth": 4,
    "num_heads": 4,
    "patch_size": 16,
    "num_position_embeddings": 48 * 48,
    "deepstack_visual_indexes": [0, 1, 2],
}
# Four layers of Qwen3-0.6B.
WIDE_DECODER = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": rope(rope_theta=1e6),
}
# So narrow that on its long chats attention is most of the work.
LONG_DECODER = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rope_parameters": rope(rope_theta=1e6),
}
# Four layers of Qwen3.5-0.8B's 24, three of them delta nets, with a sixth of its vocabulary to match.
HYBRID_DECODER = {
    "vocab_size": 41472,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": rope(rope_theta=1e7),
}
# One of those delta nets, with next to nothing round it.
DELTA_NET = HYBRID_DECODER | {"vocab_size": 512, "intermediate_size": 64, "num_hidden_layers": 1}
WORKLOADS = {
    "dense": Recipe("qwen3_vl", DECODER, TOWER, tied=True),
    "moe": Recipe("qwen3_vl_moe", DECODER | EXPERTS, TOWER),
    "wide": Recipe("qwen3", WIDE_DECODER, tied=True),
    "long": Recipe("qwen3", LONG_DECODER, tied=True),
    "hybrid": Recipe("qwen3_5_text", HYBRID_DECODER, tied=True),
    "delta": Recipe("qwen3_5_text", DELTA_NET, tied=True),
}


class ChatWriter:
    """Writes with words that are one token each, so that it can hit a length exactly."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.random = Random(0)
        self.encoder = Encoder(folder / "model")
        tokenizer = self.encoder.tokenizer
        texts = [tokenizer.decode(token) for token in range(len(tokenizer))]
        self.words = [text for text in texts if re.fullmatch(" [a-z]+", text) and len(tokenizer.encode(text)) == 1]

    def text(self, tokens: int) -> str:
        return "".join(self.random.choices(self.words, k=tokens))

    def chat(self, tokens: int, question_tokens: int, images: list[str]) -> Json:
        question = self.text(question_tokens)
        unanswered = self.encoder.chat(exchange(question, "", images), self.folder)
        return {"messages": exchange(question, self.text(tokens - len(unanswered.labels)), images)}

    def image_chat(self, number: int, tokens: int = IMAGE_CHAT_TOKENS) -> Json:
        picture(np.random.default_rng(number), IMAGE_SIDE, IMAGE_SIDE).save(self.folder / f"{number}.jpg", quality=90)
        return self.chat(tokens, 8, [f"{number}.jpg"])

    def text_chat(self, least: int, most: int) -> Json:
        """Four fifths of it are supervised. The headers take about 10 tokens of the rest."""
        tokens = self.random.randint(least, most)
        return self.chat(tokens, tokens // 5 - 10, [])


def training_flops(recipe: Recipe, sample: Sample) -> int:
    """Of the matmuls in a forward and a backward pass, with causal attention halved and the head on supervised rows.

    A weight costs 6 for each row that meets it: a multiplication and an addition in each of y, dx and dw. Attention has
    two matmuls forwards and four backwards, and the delta rule counts as its three matmuls with the state.
    """
    text, tokens = recipe.text, len(sample.labels)
    width, heads_width = text["hidden_size"], text["num_attention_heads"] * text["head_dim"]
    weights = 2 * width * (heads_width + text["num_key_value_heads"] * text["head_dim"])
    layers, delta_nets, flops = text["num_hidden_layers"], 0, 0
    if "linear_num_key_heads" in text:
        delta_nets, key_size, heads = layers - layers // 4, text["linear_key_head_dim"], text["linear_num_value_heads"]
        keys, values = text["linear_num_key_heads"] * key_size, heads * text["linear_value_head_dim"]
        flops = delta_nets * 6 * tokens * (width * (2 * keys + 3 * values + 2 * heads) + 3 * key_size * values)
        weights += width * heads_width  # the gate
    flops += (layers - delta_nets) * (6 * weights * tokens + 12 * heads_width * tokens**2 // 2)
    if "num_experts" in text:
        weights = width * (text["num_experts"] + 3 * text["num_experts_per_tok"] * text["moe_intermediate_size"])
    else:
        weights = 3 * width * text["intermediate_size"]
    flops += layers * 6 * weights * tokens
    flops += 6 * width * text["vocab_size"] * sample.label_tokens()
    if recipe.vision:
        patches, patch_values = sample.inputs["pixel_values"].shape
        tower, merged = recipe.vision["hidden_size"], 4 * recipe.vision["hidden_size"]
        weights = 4 * tower**2 + 2 * tower * recipe.vision["intermediate_size"]
        flops += 4 * patch_values * tower * patches  # pixels need no gradient
        flops += recipe.vision["depth"] * (6 * weights * patches + 12 * tower * patches**2)
        flops += (1 + len(recipe.vision["deepstack_visual_indexes"])) * 6 * merged * (merged + width) * patches // 4
    return int(flops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("lengths", type=int, nargs="*", help="also write one chat of each, to N-tokens.jsonl")
    options = parser.parse_args()
    recipe = WORKLOADS[options.workload]
    torch.manual_seed(0)
    save_model(new_model(recipe), recipe, options.folder / "model", most_image_tokens=IMAGE_CHAT_TOKENS)
    writer = ChatWriter(options.folder)
    lengths = (3500, 4000) if options.workload == "long" else (100, 700)
    chats = [writer.image_chat(number) if recipe.vision else writer.text_chat(*lengths) for number in range(SAMPLES)]
    write_lines(options.folder / "data.jsonl", chats)
    flops = [training_flops(recipe, sample) for sample in writer.encoder.read(options.folder / "data.jsonl")]
    (options.folder / "flops.json").write_text(json.dumps({"samples": flops}))
    for tokens in options.lengths:
        chat = writer.image_chat(SAMPLES, tokens) if recipe.vision else writer.chat(tokens, 8, [])
        write_lines(options.folder / f"{tokens}-tokens.jsonl", [chat])


if __name__ == "__main__":
    main()
