"""Makes the table in docs/fine-tuning.md: the least offloading with which a run fits on one GPU, by titanite plan."""

import argparse
import json
from pathlib import Path

from peers.program import run

CARDS = {
    "16 GB": "--gpu rtx4090 --max-memory 12",
    "24 GB": "--gpu rtx4090",
    "48 GB": "--gpu l40s",
    "80 GB": "--gpu h100",
}
METHODS = {"in full": "", "LoRA": "--lora-rank 16", "QLoRA": "--lora-rank 16 --quantize nf4"}


def least_offloading(binary: Path, flags: str) -> str:
    for offload in ("none", "optimizer", "all"):
        words = f"plan --ranks 1 --batch-size 32 --seq-len 2048 --json --offload {offload} {flags}".split()
        plan = json.loads(run([str(binary.resolve()), *words]))
        if plan["fits"]:
            return "fits" if offload == "none" else f"`{offload}`, {plan['ranks'][0]['host_bytes'] / 2**30:.0f} GiB"
    return "no"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    binary = parser.parse_args().binary
    print(f"| Qwen3-VL | {' | '.join(CARDS)} |\n|{'---|' * (len(CARDS) + 1)}")
    for size in ("2b", "8b", "30b-a3b"):
        for method, flags in METHODS.items():
            cells = (least_offloading(binary, f"--model qwen3-vl-{size} {flags} {card}") for card in CARDS.values())
            print(f"| {size.upper()}, {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
