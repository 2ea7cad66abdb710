"""Sets the delta rule beside flash-linear-attention's `chunk_gated_delta_rule`, at the same sizes and timed alike.

It reads what `titanite microbench --dtype bf16 --kernel 'delta_rule*' --json` prints. The two keep different things for
the backward pass, so the pair is compared as well as the forward. On a CPU, transformers' own form takes its place.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise

import torch

from peers.benchmarks.bench_experts import seconds_of


def passes_of(sizes: str, device: str) -> tuple[Callable[[], object], Callable[[], object]]:
    """The forward, and the forward with the backward. Shared keys are repeated beforehand, which is not timed."""
    tokens, sequences, _, key_size, heads, value_size = map(int, re.findall(r"\d+", sizes))
    q, k = (torch.randn(1, tokens, heads, key_size, device=device) for _ in range(2))
    q, k = (torch.nn.functional.normalize(each, dim=-1).bfloat16() for each in (q, k))
    v, dout = (torch.randn(1, tokens, heads, value_size, device=device).bfloat16() for _ in range(2))
    g, beta = -0.1 * torch.rand(1, tokens, heads, device=device), torch.rand(1, tokens, heads, device=device).bfloat16()
    inputs = [each.requires_grad_() for each in (q, k, v, g, beta)]
    longest = tokens if sequences == 1 else 2048  # as in microbench
    starts = [*range(0, tokens, longest), tokens]
    offsets = torch.tensor(starts, device=device)

    def forward() -> torch.Tensor:
        if device == "cuda":
            rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
            return rule(q, k, v, g=g, beta=beta, cu_seqlens=offsets)[0]
        rule = import_module("transformers.models.qwen3_5.modeling_qwen3_5").torch_chunk_gated_delta_rule
        return torch.cat([rule(*(each[:, first:end] for each in inputs))[0] for first, end in pairwise(starts)], 1)

    return forward, lambda: torch.autograd.grad(forward(), inputs, dout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    device = parser.parse_args().device
    lines = [line for line in map(json.loads, sys.stdin) if line.get("kernel", "").startswith("delta_rule")]
    if not lines or len(lines) % 2 or not all("seconds" in line for line in lines):
        sys.exit(f"error: microbench did not time both passes of the delta rule: {lines}")
    torch.manual_seed(0)
    peer = "flash-linear-attention" if device == "cuda" else "transformers"
    print(f"Milliseconds, beside {peer}\n{'sizes':<40}{'pass':<10}{'titanite':>10}{'peer':>10}{'ratio':>8}")
    for forward, backward in zip(lines[::2], lines[1::2], strict=True):
        times = {"forward": forward["seconds"], "both": forward["seconds"] + backward["seconds"]}
        for (name, ours), work in zip(times.items(), passes_of(forward["sizes"], device), strict=True):
            theirs = seconds_of(work, getattr(torch, device).synchronize)
            print(f"{forward['sizes']:<40}{name:<10}{1e3 * ours:>10.3f}{1e3 * theirs:>10.3f}{theirs / ours:>8.2f}")


if __name__ == "__main__":
    main()
