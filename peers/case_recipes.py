"""The models and data of reference cases: the named ones that the tests use, and random ones with awkward sizes."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import torch
import transformers

from peers import video_case
from peers.make_images import exif, picture
from peers.program import Json, exchange, write_lines
from peers.reference import Model

FIXTURES = Path("tests/fixtures")
FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3", "qwen3_moe", "llama", "qwen2", "mistral", "smollm3")
FAMILIES_3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
PLAIN_TEXT_FAMILIES = ("llama", "mistral", "smollm3")  # these get Llama's tokenizer, and no chats
IM_START, IM_END, LLAMA_BOS, LLAMA_EOS = 489, 490, 624, 625
MARKERS = {"vision_start_token_id": 497, "vision_end_token_id": 498, "image_token_id": 500, "video_token_id": 501}
PHRASES = (
    "the|a|picture|image|red|green|blue|yellow|circle|square|left|right|corner|above|below|large|small|What|is|this|"
    "there|are|two|three|because|Compare|Describe|it's|2048|3.14|café|привет|图片|🙂|line.\nThe|colour,|assistant"
)


@dataclass(frozen=True)
class Recipe:
    family: str
    text: Json
    vision: Json | None = None
    tied: bool = False
    dtype: torch.dtype = torch.bfloat16
    published_experts: bool = False  # fused, and for Qwen3-VL stored [in, out]
    longest_answer: int = 25  # in words
    videos_and_tools: bool = False

    def learning_rate(self) -> float:
        """At the higher one, a delta net's steps are so rough that even transformers' own bf16 run drifts away."""
        return 0.003 if self.family in FAMILIES_3_5 else 0.01


def rope(**extra: object) -> Json:
    """A small theta, so that even the slowest frequency turns within a short sample."""
    return {"rope_type": "default", "rope_theta": 300.0, **extra}


SMALL_DECODER: Json = {
    "vocab_size": 640,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": rope(),
}
# With random weights the delta net's norm meets results near 0, and under a smaller eps rounding would decide the run.
SMALL_HYBRID: Json = SMALL_DECODER | {
    "vocab_size": 512,
    "rms_norm_eps": 1e-2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}

NAMED_RECIPES = {
    "qwen2": Recipe(
        "qwen2", SMALL_DECODER | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, tied=True
    ),
    "mistral": Recipe("mistral", SMALL_DECODER | {"head_dim": 8, "sliding_window": 70}, longest_answer=40),
    "smollm3": Recipe("smollm3", SMALL_DECODER | {"no_rope_layers": [0, 1], "pad_token_id": None}, tied=True),
    "qwen35-text": Recipe(
        "qwen3_5_text",
        text=SMALL_HYBRID
        | {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 10,
            "linear_value_head_dim": 7,
            "linear_conv_kernel_dim": 3,
        },
        tied=True,
        longest_answer=40,
    ),
    "qwen35-moe": Recipe(
        "qwen3_5_moe",
        text=SMALL_HYBRID
        | SMALL_EXPERTS
        | {
            "shared_expert_intermediate_size": 10,
            "rope_parameters": rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5),
        },
        vision={
            "hidden_size": 16,
            "num_heads": 2,
            "depth": 1,
            "intermediate_size": 24,
            "patch_size": 4,
            "num_position_embeddings": 16,
        },
        published_experts=True,
        longest_answer=8,
        videos_and_tools=True,
    ),
    "qwen35-moe-text": Recipe(
        "qwen3_5_moe_text",
        SMALL_HYBRID | SMALL_EXPERTS | {"shared_expert_intermediate_size": 6, "linear_num_value_heads": 8},
        tied=True,
        longest_answer=40,
    ),
    "vl-odd": Recipe(
        "qwen3_vl_moe",
        text={
            "vocab_size": 509,
            "hidden_size": 18,
            "intermediate_size": 23,
            "num_hidden_layers": 3,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 10,
            "rope_parameters": rope(mrope_section=[2, 2, 1], mrope_interleaved=True),
            "num_experts": 5,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 9,
            "mlp_only_layers": [1],
            "pad_token_id": IM_START,
        },
        # At this width each DeepStack merger would add half a megabyte.
        vision={
            "hidden_size": 72,
            "num_heads": 1,
            "depth": 1,
            "intermediate_size": 13,
            "patch_size": 3,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [],
        },
        tied=True,
    ),
    "qwen3-moe": Recipe(
        "qwen3_moe",
        text={
            "vocab_size": 512,
            "hidden_size": 24,
            "intermediate_size": 40,
            "num_hidden_layers": 4,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "rope_parameters": rope(),
            "num_experts": 48,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 5,
            "norm_topk_prob": False,
            "decoder_sparse_step": 2,
        },
        dtype=torch.float16,
        longest_answer=6,
    ),
    "vl-video": Recipe(
        "qwen3_vl",
        text={
            "vocab_size": 512,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 12,
            "rope_parameters": rope(mrope_section=[2, 2, 2], mrope_interleaved=True),
        },
        vision={
            "hidden_size": 16,
            "num_heads": 2,
            "depth": 2,
            "intermediate_size": 24,
            "patch_size": 4,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        tied=True,
        longest_answer=8,
        videos_and_tools=True,
    ),
}


def random_decoder(random: Random, family: str) -> Json:
    llama = family in PLAIN_TEXT_FAMILIES
    kv_heads, head_dim = random.randint(1, 3), random.choice([6, 10, 16, 24, 34, 64, 128])
    heads = kv_heads * random.randint(1, 3)
    text: Json = {
        "vocab_size": random.randint(640, 1100),
        "hidden_size": heads * random.randint(12, 24) if llama else random.randint(17, 70),
        "intermediate_size": random.randint(9, 130),
        "num_hidden_layers": random.randint(2, 4),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": random.choice([1e-6, 1e-5, 1e-2]),
        "rope_parameters": rope(),
        "pad_token_id": random.choice([None, LLAMA_BOS if llama else IM_START]),
    }
    if family == "llama" and random.random() < 0.7:
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
        text["rope_parameters"] = rope(rope_type="llama3", factor=8.0, **bands)
    if "vl" in family:
        down, across = (random.randint(1, head_dim // 6) for _ in range(2))
        section = [head_dim // 2 - down - across, down, across]
        text["rope_parameters"] = rope(mrope_section=section, mrope_interleaved=True)
    if "moe" in family:
        width = text["hidden_size"]
        text["num_experts"] = random.randint(3, 20)
        text["num_experts_per_tok"] = random.randint(1, 3)
        text["moe_intermediate_size"] = random.choice([width, width // 2, random.randint(3, 40)])
        text["decoder_sparse_step"] = random.randint(1, 2)
        text["mlp_only_layers"] = random.choice([[], [0]])
        text["norm_topk_prob"] = random.random() < 0.5
    if family in ("qwen2", "mistral", "smollm3"):
        text |= {"use_sliding_window": True, "sliding_window": random.choice([1, 5, 64, 100]), "max_window_layers": 1}
        text["no_rope_layer_interval"] = random.randint(1, 3)
    return text | random_delta_net(random) if family in FAMILIES_3_5 else text


def random_delta_net(random: Random) -> Json:
    key_heads = random.randint(1, 3)
    return {
        "rms_norm_eps": 1e-2,
        "full_attention_interval": 2,
        "head_dim": random.choice([24, 40, 256]),
        "rope_parameters": rope(mrope_section=[1, 1, 1]),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * random.randint(1, 3),
        "linear_key_head_dim": random.choice([5, 16, 72, 128]),
        "linear_value_head_dim": random.choice([7, 16, 72, 128]),
        "linear_conv_kernel_dim": random.randint(2, 5),
        "shared_expert_intermediate_size": random.randint(3, 40),
    }


def random_tower(random: Random, decoder_layers: int) -> Json:
    """A DeepStack tap that joined after the last layer would get no gradient, and so no update to compare."""
    heads, depth = random.randint(1, 3), random.randint(2, 4)
    return {
        "hidden_size": heads * random.choice([8, 12, 20, 72 // heads // 4 * 4]),
        "num_heads": heads,
        "depth": depth,
        "intermediate_size": random.randint(9, 90),
        "patch_size": random.choice([4, 7, 14, 16]),
        "num_position_embeddings": random.randint(2, 9) ** 2,
        "deepstack_visual_indexes": sorted(random.sample(range(depth), random.randrange(min(3, decoder_layers)))),
    }


def random_recipe(random: Random, family: str) -> Recipe:
    text = random_decoder(random, family)
    has_tower = "vl" in family or family in ("qwen3_5", "qwen3_5_moe")
    return Recipe(
        family,
        text=text,
        vision=random_tower(random, text["num_hidden_layers"]) if has_tower else None,
        tied=random.random() < 0.5,
        dtype=random.choice([torch.float32, torch.bfloat16]),
        published_experts=has_tower and "moe" in family and random.random() < 0.5,
        longest_answer=random.choice([5, 30, 150]),
    )


def new_model(recipe: Recipe) -> Model:
    """With transformers' own initial weights."""
    text = recipe.text | {"eos_token_id": LLAMA_EOS if recipe.family in PLAIN_TEXT_FAMILIES else IM_END}
    if recipe.vision is None:
        config = transformers.AutoConfig.for_model(recipe.family, tie_word_embeddings=recipe.tied, **text)
        return transformers.AutoModelForCausalLM.from_config(config)
    vision = recipe.vision | {"out_hidden_size": text["hidden_size"]}
    config = transformers.AutoConfig.for_model(
        recipe.family, text_config=text, vision_config=vision, tie_word_embeddings=recipe.tied, **MARKERS
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def enlarge_weights(model: Model) -> None:
    """At the usual 0.02 attention is flat and activations are linear, so most mistakes would not show in the loss."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # from heads that remember several chunks to those that forget at once
            weight.data = torch.linspace(-6, 2, len(weight))[torch.randperm(len(weight))]
        elif weight.ndim == 1:  # about its usual start, which is 0 or 1
            torch.nn.init.normal_(weight, weight.data[0].item(), 0.25)
        elif "pos_embed" in name:
            torch.nn.init.normal_(weight, 0.0, 0.5)
        else:
            inputs = weight.shape[-1] if "experts" in name else weight[0].numel()
            torch.nn.init.normal_(weight, 0.0, 1.25 / math.sqrt(inputs))


def save_model(model: Model, recipe: Recipe, folder: Path, most_image_tokens: int) -> None:
    """Writes a whole folder as transformers 5 does, with the tokenizer of an existing case."""
    fused = recipe.published_experts and recipe.family in FAMILIES_3_5  # as transformers has them in memory
    model.to(recipe.dtype).save_pretrained(folder, save_original_format=not fused)
    source = FIXTURES / ("llama" if recipe.family in PLAIN_TEXT_FAMILIES else "vl-dense") / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if recipe.vision is None:
        tokenizer.save_pretrained(folder)
        return
    patch = recipe.vision["patch_size"]
    size = {"shortest_edge": 2 * (2 * patch) ** 2, "longest_edge": most_image_tokens * (2 * patch) ** 2}
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch, **colours)
    videos = transformers.Qwen3VLVideoProcessor(patch_size=patch)
    if recipe.videos_and_tools:
        videos = transformers.Qwen3VLVideoProcessor(patch_size=patch, **colours, **video_case.SETTINGS)
        tokenizer.chat_template = video_case.TEMPLATE
    transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)


def sentence(random: Random, longest: int) -> str:
    return " ".join(random.choices(PHRASES.split("|"), k=random.randint(1, longest)))


def write_photo(random: Random, case: Path, patch: int) -> str:
    """Most need turning upright, and sizes run from under the least area to over the greatest."""
    folder = case / "images"
    folder.mkdir(exist_ok=True)
    number = len(list(folder.iterdir()))
    path = folder / f"{number:02}.{('jpg', 'webp', 'png')[number % 3]}"
    width, height = (random.randint(patch, 16 * patch) for _ in range(2))
    image = picture(np.random.default_rng(random.getrandbits(32)), width, height)
    image.save(path, exif=exif(8 - number % 8), optimize=True)
    return str(path.relative_to(case))


def write_data(random: Random, recipe: Recipe, case: Path, flags: Json) -> None:
    """Unless it is the case with videos, the second step has no image."""
    if recipe.vision and recipe.videos_and_tools:
        words = partial(sentence, random, recipe.longest_answer)
        photo = partial(write_photo, random, case, recipe.vision["patch_size"])
        write_lines(case / "data.jsonl", video_case.make_lines(random, case, words, photo))
        return
    lines: list[Json] = []
    for index in range(flags["steps"] * flags["batch-size"]):
        if recipe.family in PLAIN_TEXT_FAMILIES or index % 7 == 6:
            lines.append({"text": sentence(random, 2 * recipe.longest_answer)})
            continue
        messages = [{"role": "system", "content": sentence(random, 3)}] if random.random() < 0.3 else []
        for _ in range(random.choice([1, 1, 2])):
            images = []
            if recipe.vision and index // flags["batch-size"] != 1:
                count = random.choice([0, 1, 1, 2])
                images = [write_photo(random, case, recipe.vision["patch_size"]) for _ in range(count)]
            messages += exchange(sentence(random, 4), sentence(random, recipe.longest_answer), images)
        lines.append({"messages": messages})
    write_lines(case / "data.jsonl", lines)
