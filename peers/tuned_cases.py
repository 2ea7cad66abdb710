"""Makes the reference cases for freezing, LoRA and the other optimizers, as tests/fixtures/README.md describes them."""

import math
import sys
from importlib.metadata import version
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file

from peers import nf4
from peers.case_recipes import FIXTURES
from peers.make_cases import PACKAGES, tolerances, watch_routers, write_expected
from peers.program import Json, read_json
from peers.reference import Encoder, Model, Trainer, batches, load_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DECODER = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
VISION = ["attn.qkv", "attn.proj", "linear_fc1", "linear_fc2"]

# The case whose model and data it uses, titanite's further flags, and PEFT's target_modules.
CASES: dict[str, tuple[str, Json, list[str]]] = {
    "freeze-vision": ("vl-moe", {"freeze": "vision,decoder", "lr-scale": "merger=0.5,router=2"}, []),
    "only-vision": ("vl-odd", {"freeze": "merger,head,decoder,router"}, []),
    "only-table": ("vl-dense", {"freeze": "vision,merger,decoder", "lr-scale": "head=0.25"}, []),
    "only-head": ("qwen3-moe", {"freeze": "embedding,decoder,router"}, []),
    "lora": ("vl-dense", {"lora-rank": 4}, DECODER),
    "lora-q-v": ("qwen3-moe", {"lora-rank": 8, "lora-alpha": 8, "lora-targets": "q_proj,v_proj"}, ["q_proj", "v_proj"]),
    "lora-odd": ("vl-odd", {"lora-rank": 3, "lora-alpha": 5, "lora-targets": "all-linear"}, DECODER + VISION),
    "qlora-odd": ("vl-odd", {"lora-rank": 3, "quantize": "nf4"}, DECODER),
    "lora-qwen35": (
        "qwen35-moe-text",
        {"lora-rank": 2},
        [*ATTENTION, *DELTA_NET, "shared_expert_gate", *(f"shared_expert.{name}" for name in DECODER[4:])],
    ),
    "lora-all": (
        "vl-moe",
        {"lora-rank": 2, "lora-targets": "all-linear,lm_head", "lr-scale": "vision=0.5"},
        [*ATTENTION, *VISION, "lm_head"],
    ),
    "muon-odd": ("vl-odd", {"optimizer": "muon", "freeze": "vision,merger", "lr-scale": "decoder=0.5"}, []),
    "muon-qwen35": ("qwen35-moe-text", {"optimizer": "muon", "muon-momentum": 0.8}, []),
    "muon-lora": ("qwen2", {"optimizer": "muon", "lora-rank": 3}, DECODER),
    "adagrad": ("qwen2", {"optimizer": "adagrad", "adagrad-eps": 1e-4}, []),
}


def uniform(name: str, count: int) -> list[float]:
    """The numbers that core/random.h draws under this name with seed 0, so that both sides start alike."""

    def bits(key: int, index: int) -> int:
        x = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    key = 0
    for letter in name.encode():
        key = bits(key, letter)
    return [(bits(key, index) >> 11) / 2**53 for index in range(count)]


def weights_of(model: Model, part: str) -> list[torch.nn.Parameter]:
    """Found through transformers' own modules."""
    visual: Any = getattr(model.model, "visual", None)
    decoder = getattr(model.model, "language_model", model.model)
    modules = {
        "vision": [visual.patch_embed, visual.pos_embed, visual.blocks] if visual else [],
        "merger": [visual.merger, visual.deepstack_merger_list] if visual else [],
        "embedding": [decoder.embed_tokens],
        "decoder": [decoder.layers, decoder.norm],
        "router": [layer.mlp.gate for layer in decoder.layers if hasattr(layer.mlp, "gate")],
        "head": [model.lm_head],
    }
    others = set(weights_of(model, "router")) if part == "decoder" else set()
    return [weight for module in modules[part] for weight in module.parameters() if weight not in others]


def saved_name(name: str) -> str:
    return name.replace(".default.", ".")


def add_adapters(model: Model, flags: Json, targets: list[str]) -> None:
    rank = flags["lora-rank"]
    config = peft.LoraConfig(r=rank, lora_alpha=flags.get("lora-alpha", 2 * rank), target_modules=targets)
    peft.get_peft_model(model, config)  # changes the model in place
    for name, weight in model.named_parameters():
        if ".lora_A." in name:
            drawn = torch.tensor(uniform(saved_name(name), weight.numel()), dtype=torch.float64)
            weight.detach().copy_(((2 * drawn - 1) / math.sqrt(weight.shape[1])).reshape(weight.shape))


def trained_weights(model: Model) -> dict[str, torch.Tensor]:
    return {saved_name(name): each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}


def as_stored(weights: dict[str, torch.Tensor], base: str) -> dict[str, torch.Tensor]:
    """With a tensor for each expert's matrix, if the base has them so."""
    stored = {name for path in (FIXTURES / base).glob("model/*.safetensors") for name in load_file(path)}
    result = {}
    for name, weight in weights.items():
        if weight.ndim != 3 or name in stored:
            result[name] = weight
            continue
        experts, stack = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrices in enumerate(weight):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                result[f"{experts}.{expert}.{part}.weight"] = matrix.clone()
    return result


def run_case(name: str, dtype: torch.dtype) -> tuple[list[Json], dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The metrics of each step, and the trained tensors before and after."""
    base, own_flags, targets = CASES[name]
    flags = read_json(FIXTURES / base / "expected.json")["flags"] | own_flags
    model = load_model(FIXTURES / base / "model", dtype)
    if "quantize" in flags:
        nf4.quantize(model, FIXTURES / base / "model")
    if targets:
        add_adapters(model, flags, targets)
    for part in filter(None, flags.get("freeze", "").split(",")):
        for weight in weights_of(model, part):
            weight.requires_grad_(False)
    settings = [setting.split("=") for setting in flags.get("lr-scale", "").split(",") if setting]
    scales = {weight: float(scale) for part, scale in settings for weight in weights_of(model, part)}

    before = trained_weights(model)
    router_leads = watch_routers(model)
    trainer = Trainer(model, flags, scales)
    samples = Encoder(FIXTURES / base / "model").read(FIXTURES / base / "data.jsonl")
    steps = [{"step": step, **trainer.step(batch)} for step, batch in enumerate(batches(samples, flags), start=1)]
    if min(router_leads, default=math.inf) < 1e-5:
        sys.exit(f"{name}: a router came so near a tie that rounding could change its choice; change a flag")
    return steps, as_stored(before, base), as_stored(trained_weights(model), base)


def make_case(name: str) -> None:
    steps, before, after = run_case(name, torch.float32)
    exact_steps, _, exact = run_case(name, torch.float64)
    pairs = list(zip(steps, exact_steps, strict=True))
    noise = {
        key: max(abs(got[key] / want[key] - 1) for got, want in pairs if want[key]) for key in ("loss", "grad_norm")
    }
    noise["update"] = max(
        (torch.dist(after[key], exact[key]) / torch.dist(before[key], after[key])).item() for key in after
    )
    print(f"{name}: float32 against float64: {', '.join(f'{key} {error:.1e}' for key, error in noise.items())}")

    base, own_flags, _ = CASES[name]
    folder = FIXTURES / "tuned" / name
    folder.mkdir(parents=True, exist_ok=True)
    save_file(after, folder / "expected.safetensors")
    if "lora-rank" in own_flags:
        save_file(before, folder / "initial.safetensors")
    expected = {"base": base, "flags": read_json(FIXTURES / base / "expected.json")["flags"] | own_flags}
    made_with = {package: version(package) for package in (*PACKAGES, "peft")}
    expected |= {"steps": steps, "tolerance": tolerances(noise), "made_with": made_with}
    write_expected(folder / "expected.json", expected)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the order of sums, and so the last digits, depend on it
    for case in sys.argv[1:] or CASES:
        make_case(case)
