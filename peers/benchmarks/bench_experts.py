"""Sets the experts' matmuls beside PyTorch's `_grouped_mm`, at the same sizes and timed in the same way.

It reads what `titanite microbench --dtype bf16 --kernel grouped_matmul --json` prints. PyTorch has the lighter work in
the weights' gradient: it writes bf16, where titanite writes fp32 or adds to it.
"""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable

import torch

BATCH_SECONDS = 0.01  # as in microbench


def matmul_of(sizes: str, device: str) -> Callable[[], object]:
    rows, inputs, outputs, experts = map(int, re.findall(r"\d+", sizes))
    choices = torch.randint(experts, (rows,), device=device)
    ends = torch.bincount(choices, minlength=experts).cumsum(0).int()
    x, dy, w = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in ((rows, inputs), (rows, outputs), (experts, outputs, inputs))
    )
    a, b = {"y": (x, w.mT), "dx": (dy, w), "dw": (dy.mT, x)}[re.split(r"\W", sizes)[0]]
    return lambda: torch._grouped_mm(a, b, offs=ends)


def seconds_of(matmul: Callable[[], object], wait: Callable[[], None]) -> float:
    def batch(runs: int) -> float:
        wait()
        began = time.perf_counter()
        for _ in range(runs):
            matmul()
        wait()
        return (time.perf_counter() - began) / runs

    batch(1)
    runs = max(1, min(200, int(BATCH_SECONDS / batch(1))))
    return statistics.median(batch(runs) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    device = parser.parse_args().device
    lines = [line for line in map(json.loads, sys.stdin) if line.get("kernel") == "grouped_matmul"]
    if not lines or not all("seconds" in line for line in lines):
        sys.exit(f"error: microbench did not time all the experts' matmuls: {lines}")
    torch.manual_seed(0)
    print(f"TFLOP/s, beside PyTorch {torch.__version__}\n{'sizes':<56}{'titanite':>10}{'PyTorch':>10}{'ratio':>8}")
    for line in lines:
        time.sleep(0.2)  # a GPU that has just worked hard is slower, and microbench's rests while it checks
        ratio = seconds_of(matmul_of(line["sizes"], device), getattr(torch, device).synchronize) / line["seconds"]
        print(f"{line['sizes']:<56}{line['tflop_per_s']:>10.0f}{line['tflop_per_s'] / ratio:>10.0f}{ratio:>8.2f}")


if __name__ == "__main__":
    main()
