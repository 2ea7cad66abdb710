"""torch.optim.Muon, on the matrices that titanite gives it."""

from unittest import mock

import torch


def is_for_muon(name: str, weight: torch.Tensor) -> bool:
    in_decoder = ".layers." in name and ".visual." not in name and ".mlp.gate." not in name
    return in_decoder and (weight.ndim == 2 or ".experts." in name)


class Muon:
    """For one tensor. A stack of experts has a matrix for each, or a gate's and an up's."""

    def __init__(self, name: str, weight: torch.Tensor, lr: float, weight_decay: float, momentum: float) -> None:
        self.weight = weight
        self.rows = weight.shape[-2] // (2 if name.endswith("gate_up_proj") else 1)
        self.matrices = self.split(weight.detach())
        self.optimizer = torch.optim.Muon(
            self.matrices, lr=lr, weight_decay=weight_decay, momentum=momentum, adjust_lr_fn="match_rms_adamw"
        )

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(tensor.view(-1, self.rows, tensor.shape[-1]))

    def step(self) -> None:
        assert self.weight.grad is not None
        for matrix, gradient in zip(self.matrices, self.split(self.weight.grad.contiguous()), strict=True):
            matrix.grad = gradient
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # so it iterates in the weights' type
            self.optimizer.step()
