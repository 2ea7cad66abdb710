"""TRL's DPOTrainer, set to take the steps that titanite takes: in file order, at a constant rate, on the CPU."""

import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from peers.program import Json
from peers.reference import Model

datasets.disable_progress_bars()


class Steps(transformers.TrainerCallback):
    """Keeps what TRL logs of each step, under titanite's names, and the step's time."""

    NAMES = {"loss": "loss", "grad_norm": "grad_norm"}
    NAMES |= {"rewards/margins": "reward_margin", "rewards/accuracies": "reward_accuracy"}

    def __init__(self) -> None:
        self.steps: list[Json] = []
        self.last = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.last = time.perf_counter()

    def on_log(self, *_: Any, **given: Any) -> None:
        if "loss" not in given["logs"]:
            return
        now = time.perf_counter()
        figures = {ours: given["logs"][theirs] for theirs, ours in self.NAMES.items()}
        self.steps.append({"step": len(self.steps) + 1, **figures, "seconds": now - self.last})
        self.last = now


class InOrder(trl.DPOTrainer):
    def _get_train_sampler(self, *_: Any) -> Any:
        return torch.utils.data.SequentialSampler(range(len(self.train_dataset)))


def make_trainer(
    model: Model, reference: Model | None, processor: Any, pairs: list[Json], flags: Json, work: Path, **config: Any
) -> tuple[Any, Steps]:
    """`config` goes to DPOConfig, before what the flags say."""
    settings = {"per_device_train_batch_size": flags["batch-size"], "bf16": False, **config}
    arguments = trl.DPOConfig(
        output_dir=str(work),
        beta=flags["dpo-beta"],
        max_steps=flags["steps"],
        max_grad_norm=flags["grad-clip"],
        max_length=None,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    groups = [
        {"params": [weight for weight in model.parameters() if (weight.ndim >= 2) == decays], "weight_decay": decay}
        for decays, decay in ((True, flags["weight-decay"]), (False, 0.0))
    ]
    betas = (flags["beta1"], flags["beta2"])
    optimizer = torch.optim.AdamW(groups, lr=flags["lr"], betas=betas, eps=flags["adam-eps"], fused=True)
    steps = Steps()
    trainer = InOrder(
        model,
        reference,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=processor,
        optimizers=(optimizer, None),
        callbacks=[steps],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, steps
