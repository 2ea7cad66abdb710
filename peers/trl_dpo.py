"""TRL's DPOTrainer, set to take the steps that titanite takes: in file order, at a constant rate, on the CPU.

As a program it is the other side of bench_dpo.py. It takes titanite's flags as a JSON object, and writes its metrics.
"""

import json
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from peers.program import Json, read_lines, write_lines
from peers.reference import Model, load_model

NAMES = {"loss": "loss", "grad_norm": "grad_norm"}
NAMES |= {"rewards/margins": "reward_margin", "rewards/accuracies": "reward_accuracy"}

datasets.disable_progress_bars()


class Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps what TRL logs of each step, under titanite's names, and the step's time."""

    def __init__(self) -> None:
        self.steps: list[Json] = []
        self.last = 0.0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.last = time.perf_counter()

    def on_log(self, *_: object, **given: Json) -> None:
        if "loss" not in given["logs"]:
            return
        now = time.perf_counter()
        figures = {ours: given["logs"][theirs] for theirs, ours in NAMES.items()}
        self.steps.append({"step": len(self.steps) + 1, **figures, "seconds": now - self.last})
        self.last = now


class InOrder(trl.DPOTrainer):  # type: ignore[misc]
    def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(range(len(self.train_dataset)))


def make_trainer(
    model: Model, reference: Model, processor: object, pairs: list[Json], flags: Json, work: Path
) -> tuple[InOrder, Steps]:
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
        per_device_train_batch_size=flags["batch-size"],
        bf16=flags.get("dtype") == "bf16",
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


def main() -> None:
    """In bf16 the policy runs under autocast, with fp32 weights to update, and the reference is in bf16."""
    flags = json.loads(sys.argv[1])
    folder, out = Path(flags["model"]), Path(flags["out"])
    torch.set_num_threads(flags["threads"])
    reference = load_model(folder, torch.bfloat16 if flags["dtype"] == "bf16" else torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    trainer, log = make_trainer(load_model(folder), reference, tokenizer, read_lines(Path(flags["data"])), flags, out)
    trainer.train()
    write_lines(out / "metrics.jsonl", log.steps)


if __name__ == "__main__":
    main()
