"""Writes tests/fixtures/fp8.safetensors: linear layers, forward and backward, as torchao emulates them in FP8."""

import torch
from safetensors.torch import save_file
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

from peers.case_recipes import FIXTURES

SIZES = {"whole": (32, 64, 48), "odd": (37, 43, 21)}  # tokens, inputs and outputs


def spread(rows: int, columns: int, size: float, decades: float) -> torch.Tensor:
    """Rows of very different sizes, so that some of them become FP8's subnormal numbers and zeros."""
    return (torch.randn(rows, columns) * size * torch.logspace(0, -decades, rows)[:, None]).bfloat16()


def case_of(tokens: int, inputs: int, outputs: int) -> dict[str, torch.Tensor]:
    x, w, dy = spread(tokens, inputs, 3, 5), spread(outputs, inputs, 0.02, 1), spread(tokens, outputs, 1e-4, 9)
    linear = torch.nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)
    linear.weight.data.copy_(w)
    layer = convert_to_float8_training(linear, config=Float8LinearConfig(emulate=True))
    y = layer(x.requires_grad_())
    y.backward(dy)
    tensors = {"x": x, "w": w, "dy": dy, "y": y, "dx": x.grad, "dw": layer.weight.grad}
    config = layer.config
    casts = {"x": config.cast_config_input, "w": config.cast_config_weight, "dy": config.cast_config_grad_output}
    for name, cast in casts.items():
        rounded = hp_tensor_to_float8_dynamic(tensors[name].detach(), cast.target_dtype, layer.linear_mm_config)
        tensors[f"{name}.bytes"] = rounded._data.view(torch.uint8).bfloat16()
        tensors[f"{name}.scale"] = rounded._scale.reciprocal().reshape(1)
    return tensors


def main() -> None:
    torch.manual_seed(0)
    tensors = {
        f"{case}.{name}": tensor.detach().contiguous()
        for case, sizes in SIZES.items()
        for name, tensor in case_of(*sizes).items()
    }
    save_file(tensors, FIXTURES / "fp8.safetensors")


if __name__ == "__main__":
    main()
