"""Has PEFT write adapters and train on from them, for the cases in tests/fixtures/adapters/."""

import math
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import peft
import torch
from safetensors.torch import load_file

from peers import nf4
from peers.case_recipes import FIXTURES
from peers.make_cases import PACKAGES, tolerances, watch_routers, write_expected
from peers.program import Json, read_json
from peers.reference import Encoder, Model, Sample, load_model, summed_loss, train

WEIGHTS = "adapter_model.safetensors"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


class Case(NamedTuple):
    base: str  # the reference case whose model and data it uses
    config: Json  # of PEFT's LoraConfig
    quantized: bool = False

    @property
    def folder(self) -> Path:
        return FIXTURES / self.base / "model"

    def samples(self) -> list[Sample]:
        return Encoder(self.folder).read(FIXTURES / self.base / "data.jsonl")

    def flags(self) -> Json:
        flags: Json = read_json(FIXTURES / self.base / "expected.json")["flags"]
        return flags | {"steps": 3} | ({"quantize": "nf4"} if self.quantized else {})

    def load(self, adapter: Path, dtype: torch.dtype = torch.float32) -> Model:
        model = load_model(self.folder, dtype)
        if self.quantized:
            nf4.quantize(model, self.folder)
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).to(dtype)


CASES = {
    "patterns": Case(
        "vl-dense",
        {
            "r": 2,
            "lora_alpha": 3,
            "use_rslora": True,
            "target_modules": ["q_proj", "v_proj", "up_proj", "attn.qkv"],
            "rank_pattern": {"v_proj": 3, r"layers\.[12]\..*q_proj": 1},
            "alpha_pattern": {"^model.language_model.layers.0.self_attn.q_proj": 5, "qkv": 1.5},
            "modules_to_save": ["lm_head", "input_layernorm", "merger.linear_fc2"],
        },
    ),
    "tied": Case(
        "vl-odd",
        {
            "r": 3,
            "target_modules": ["o_proj"],
            "target_parameters": [*EXPERTS, "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 2},
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
    "all-linear": Case("qwen3-moe", {"r": 1, "lora_alpha": 2, "target_modules": "all-linear"}, quantized=True),
    "delta-net": Case(
        "qwen35-moe-text",
        {"r": 2, "target_modules": "all-linear", "target_parameters": EXPERTS, "modules_to_save": ["conv1d"]},
        quantized=True,
    ),
    "qlora": Case("vl-moe", {"r": 2, "target_modules": ["k_proj"], "target_parameters": EXPERTS[1:]}, quantized=True),
}


def write_adapter(case: Case, folder: Path, seed: int = 0) -> None:
    """As if it had been trained: nothing in it is as it starts."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(load_model(case.folder), peft.LoraConfig(task_type="CAUSAL_LM", **case.config))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.detach().add_(0.03 * torch.randn_like(weight))
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder)
    (folder / "README.md").unlink()


def mean_loss(model: Model, samples: list[Sample]) -> float:
    with torch.no_grad():
        total = sum(summed_loss(model, sample).item() for sample in samples)
    return float(total / sum(sample.label_tokens() for sample in samples))


def run_case(case: Case, folder: Path, dtype: torch.dtype, saved: Path) -> tuple[Json, float]:
    """What PEFT gets from the adapter, and the nearest that a router came to a tie."""
    model, samples = case.load(folder / "adapter", dtype), case.samples()
    leads = watch_routers(model)
    result = {"loss_before": mean_loss(model, samples), "steps": train(model, samples, case.flags())}
    result["loss_after"] = mean_loss(model, samples)
    model.save_pretrained(saved)
    return result, min(leads, default=math.inf)


def make_case(case: Case, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        single, double = Path(scratch) / "single", Path(scratch) / "double"
        for seed in range(20):
            write_adapter(case, folder / "adapter", seed)
            result, lead = run_case(case, folder, torch.float32, single)
            if lead > 1e-5:
                break
        else:
            sys.exit(
                f"{folder.name}: with every seed, a router came so near a tie that rounding could change its choice"
            )
        pairs = list(zip(result["steps"], run_case(case, folder, torch.float64, double)[0]["steps"], strict=True))
        noise = {key: max(abs(got[key] / want[key] - 1) for got, want in pairs) for key in ("loss", "grad_norm")}
        before, after, exact = (load_file(each / WEIGHTS) for each in (folder / "adapter", single, double))
        noise["update"] = max(
            (torch.dist(after[key], exact[key]) / torch.dist(before[key], after[key])).item() for key in after
        )
        shutil.copyfile(single / WEIGHTS, folder / "expected.safetensors")
    print(f"{folder.name}: float32 against float64: {', '.join(f'{key} {error:.1e}' for key, error in noise.items())}")
    made_with = {package: version(package) for package in (*PACKAGES, "peft", "bitsandbytes")}
    expected = {"base": case.base, "flags": case.flags(), **result, "tolerance": tolerances(noise)}
    write_expected(folder / "expected.json", expected | {"made_with": made_with})


if __name__ == "__main__":
    torch.set_num_threads(1)  # the order of sums, and so the last digits, depend on it
    for name in sys.argv[1:] or CASES:
        make_case(CASES[name], FIXTURES / "adapters" / name)
