"""bitsandbytes' NF4 values, for the matrices that --quantize takes. As a script it writes tests/fixtures/nf4.json."""

import json
import re
import zlib
from importlib.metadata import version
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file

from peers.case_recipes import FIXTURES
from peers.reference import Model, load_model

CASES = ("llama", "qwen3-moe", "qwen35-moe", "vl-moe", "vl-odd")


def round_trip(matrix: torch.Tensor) -> torch.Tensor:
    with torch.compiler.set_stance("force_eager"):
        codes, state = quantize_4bit(matrix.float().contiguous(), blocksize=64, quant_type="nf4")
        return dequantize_4bit(codes, state).reshape(matrix.shape)


def quantized_weights(model: Model) -> dict[str, torch.Tensor]:
    """The linear layers and experts of the decoder's layers, by their names."""
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if re.match(r"model\.(language_model\.)?layers\.", name) and (name in linear or ".experts." in name)
    }


def quantize(model: Model, folder: Path) -> Model:
    """Gives them NF4's values. Where the folder has gate_proj and up_proj apart, each has its own blocks."""
    apart = any(".experts.0." in name for file in folder.glob("*.safetensors") for name in load_file(file))
    for name, weight in quantized_weights(model).items():
        rows = weight.shape[-2] // (2 if apart and name.endswith("gate_up_proj") else 1)
        for matrix in weight.detach().view(-1, rows, weight.shape[-1]):
            matrix.copy_(round_trip(matrix))
    return model


def checksum(case: str) -> str:
    """Of those values as float32, tensor after tensor in the order of their names."""
    folder = FIXTURES / case / "model"
    weights = quantized_weights(quantize(load_model(folder), folder))
    return f"{zlib.crc32(b''.join(weights[name].detach().numpy().tobytes() for name in sorted(weights))):08x}"


if __name__ == "__main__":
    expected = {"crc32": {case: checksum(case) for case in CASES}, "bitsandbytes": version("bitsandbytes")}
    (FIXTURES / "nf4.json").write_text(json.dumps(expected, indent=2) + "\n")
