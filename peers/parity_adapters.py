"""Passes adapters both ways between titanite and PEFT, and compares the logits."""

import argparse
import fnmatch
import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from peers import adapter_cases
from peers.adapter_cases import WEIGHTS, Case, mean_loss, write_adapter
from peers.program import Json, command, read_json, run, train_command
from peers.reference import Model, Sample, load_model

TOLERANCE = 1e-4  # of the logits, as a share of what the adapter changes in them
LOSS_TOLERANCE = 1e-5

FROM_PEFT = adapter_cases.CASES | {
    "tied-head": Case("qwen3", {"r": 2, "target_modules": ["lm_head", "o_proj"]}),
    "two-tables": Case("qwen3", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    "some-layers": Case("llama", {"target_modules": ["lm_head", "k_proj"], "layers_to_transform": [1, 3]}),
    "regex": Case("vl-dense", {"target_modules": r".*(visual.*fc\d|\.2\..*_proj)", "modules_to_save": ["pos_embed"]}),
    "qwen35-vl": Case("qwen35-vl", {"target_modules": "all-linear", "modules_to_save": ["0.linear_attn"]}, True),
    "qwen2": Case("qwen2", {"target_modules": ["o_proj"], "modules_to_save": ["q_proj", "k_proj", "v_proj"]}, True),
    "whole-experts": Case("qwen3-moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}),
}

# The reference case, and titanite's flags.
FROM_TITANITE: dict[str, tuple[str, Json]] = {
    "experts": ("vl-moe", {"lora-targets": "experts"}),
    "experts-odd": ("vl-odd", {"lora-targets": "all-linear,experts", "unfreeze": "embedding,router,merger"}),
    "experts-apart": ("qwen3-moe", {"lora-targets": "decoder,layers.1.mlp.experts,3.mlp.experts.down_proj"}),
    "unfreeze": ("vl-moe", {"unfreeze": "vision,head,embedding"}),
    "unfreeze-decoder": ("vl-moe", {"lora-targets": "vision", "unfreeze": "decoder"}),
    "unfreeze-apart": ("qwen3-moe", {"lora-targets": "head", "unfreeze": "decoder,router"}),
    "qwen35-moe": ("qwen35-moe", {"lora-targets": "all-linear,experts", "quantize": "nf4", "unfreeze": "router"}),
    "qwen35-moe-text": ("qwen35-moe-text", {}),
    "qwen35-unfreeze": ("qwen35-moe", {"lora-targets": "merger", "unfreeze": "decoder"}),
    "qlora": ("vl-dense", {"quantize": "nf4", "unfreeze": "head"}),
}


def logits_of(model: Model, samples: list[Sample]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([model(**sample.inputs).logits[0] for sample in samples[:3]])


def titanite_flags(case: Case) -> Json:
    return {"model": case.folder, "data": case.folder.parent / "data.jsonl"}


def eval_error(binary: Path, case: Case, adapter: Path, samples: list[Sample]) -> float:
    flags = titanite_flags(case) | {"adapter": adapter, "json": True, "quantize": "nf4" if case.quantized else "none"}
    loss = json.loads(run(command(binary, "eval", flags)))["loss"]
    return float(abs(loss / mean_loss(case.load(adapter), samples) - 1))


def compare(binary: Path, case: Case, adapter: Path, out: Path) -> bool:
    """PEFT with `adapter` against the run's merged model, PEFT with the run's adapter, and titanite's eval."""
    exact, samples = case._replace(quantized=False), case.samples()
    wanted, saved = logits_of(exact.load(adapter), samples), exact.load(out / "adapter")
    whole = (
        load_file(out / "adapter" / WEIGHTS).keys()
        == peft.get_peft_model_state_dict(saved, save_embedding_layers=False).keys()
    )
    change = torch.dist(wanted, logits_of(load_model(case.folder), samples))
    merged, again = (
        (torch.dist(wanted, logits_of(model, samples)) / change).item() for model in (load_model(out / "model"), saved)
    )
    loss = eval_error(binary, case, adapter, samples)
    print(f"  merged {merged:.1e}, saved {again:.1e}, eval {loss:.1e}{'' if whole else '; PEFT has OTHER tensors'}")
    return whole and max(merged, again) <= TOLERANCE and loss <= LOSS_TOLERANCE


def write_old_adapter(case: Case, folder: Path) -> None:
    """With transformers 4, each expert's matrices were linear layers, and had adapters as those do."""
    torch.manual_seed(0)
    tensors = {}
    for name, weight in load_file(case.folder / "model.safetensors").items():
        if ".experts." in name:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS)


def from_peft(case: Case, write: Callable[[Case, Path], None], binary: Path, work: Path) -> bool:
    write(case, work / "peft")
    flags = {"adapter": work / "peft", "out": work / "run", "steps": 1, "lr": 0, "save-dtype": "fp32", "batch-size": 1}
    run(train_command(binary, titanite_flags(case) | flags))
    return compare(binary, case, work / "peft", work / "run")


def from_titanite(base: str, flags: Json, binary: Path, work: Path) -> bool:
    case = Case(base, {}, "quantize" in flags)
    flags = read_json(case.folder.parent / "expected.json")["flags"] | flags
    flags |= {"out": work / "run", "steps": 2, "lora-rank": 3, "save-dtype": "fp32"}
    run(train_command(binary, titanite_flags(case) | flags))
    return compare(binary, case, work / "run/adapter", work / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--only", default="*", metavar="GLOB", help="of the comparisons' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    trials = {f"from PEFT: {name}": partial(from_peft, case, write_adapter) for name, case in FROM_PEFT.items()}
    trials["from PEFT: transformers-4"] = partial(from_peft, Case("qwen3-moe", {}), write_old_adapter)
    trials |= {f"from titanite: {name}": partial(from_titanite, *trial) for name, trial in FROM_TITANITE.items()}
    verdicts = []
    for name in fnmatch.filter(trials, options.only):
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            verdicts.append(trials[name](options.binary, Path(scratch)))
    sys.exit(0 if verdicts and all(verdicts) else 1)


if __name__ == "__main__":
    main()
