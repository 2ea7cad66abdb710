"""Times DPO's steps beside those of TRL on tuned PyTorch, with the reference's pass; and sets memory beside SFT's."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from random import Random
from statistics import fmean

from huggingface_hub import snapshot_download

from peers.benchmarks.bench import native_dtypes, pytorch_environment
from peers.benchmarks.bench_run import OUT, WORK, timed_run
from peers.program import Json, train_command, write_lines

LEAST_RATIO = 1.5
MOST_MEMORY = 1.1
FLAGS: Json = {"lr": 1e-6, "beta1": 0.9, "beta2": 0.999, "adam-eps": 1e-8, "weight-decay": 0.0, "grad-clip": 1.0}
WARM_UP_STEPS = 2  # as in bench.py
WORDS = "the of and to in is that it was for on are as with his they at be this from have or by one had not"


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """With those that bench_generate.py has too. `model` becomes a folder."""
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", nargs="+", choices=("fp32", "bf16"), default=native_dtypes())
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    options.model = snapshot_download(options.model, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    WORK.mkdir(parents=True, exist_ok=True)
    return options


def write_data(count: int, spread: float) -> None:
    """Pairs, and their sides as chats. A question or an answer has 48 words, give or take that share."""
    random = Random(0)

    def turn(role: str) -> list[Json]:
        words = random.choices(WORDS.split(), k=round(48 * random.uniform(1 - spread, 1 + spread)))
        return [{"role": role, "content": " ".join(words)}]

    pairs = [{"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")} for _ in range(count)]
    write_lines(WORK / "pairs.jsonl", pairs)
    chats = ({"messages": pair["prompt"] + pair[side]} for pair in pairs for side in ("chosen", "rejected"))
    write_lines(WORK / "chats.jsonl", chats)


def compare(binary: Path, flags: Json) -> bool:
    """Prints a row, and returns whether it meets the targets."""
    dpo = flags | {"data": str(WORK / "pairs.jsonl"), "loss": "dpo", "dpo-beta": 0.1}
    ours = timed_run(train_command(binary, dpo), {})
    scoring = float(re.findall(r"reference: scored .* in (\S+) s", (WORK / "last.log").read_text())[0])
    timed = ours.steps[WARM_UP_STEPS:]
    tokens = fmean(step["tokens"] for step in timed)
    seconds = fmean(step["seconds"] for step in timed) + scoring * tokens / sum(step["tokens"] for step in ours.steps)
    trl = timed_run([sys.executable, "-m", "peers.trl_dpo", json.dumps(dpo)], pytorch_environment())
    theirs = fmean(step["seconds"] for step in trl.steps[WARM_UP_STEPS:])

    # SFT on both sides has the same tokens. Its first step can only take less memory than all would.
    chats = {"data": WORK / "chats.jsonl", "batch-size": 2 * flags["batch-size"], "steps": 1}
    sft = timed_run(train_command(binary, flags | chats), {})
    memory = " | ".join(f"{run.peak_gigabytes:.2f}" for run in (ours, sft, trl))
    print(
        f"| {flags['dtype']} | {tokens:.0f} | {seconds:.2f} | {theirs:.2f} | {theirs / seconds:.2f} | {memory} |",
        flush=True,
    )
    return theirs >= LEAST_RATIO * seconds and ours.peak_gigabytes <= MOST_MEMORY * sft.peak_gigabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help=f"the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--spread", type=float, default=0.5, help="of the lengths; with 0, TRL has nothing to pad")
    options = parse_options(parser)
    write_data(options.batch_size * options.steps, options.spread)
    flags = FLAGS | {"model": options.model, "out": str(OUT), "threads": options.threads, "save-dtype": "bf16"}
    flags |= {"batch-size": options.batch_size, "steps": options.steps}
    print("| type | tokens a step | titanite, s | TRL, s | ratio | GB resident | SFT's | TRL's |\n" + "|---" * 8 + "|")
    met = [compare(options.binary, flags | {"dtype": dtype}) for dtype in options.dtype]
    if not all(met):
        sys.exit(f"DPO must be {LEAST_RATIO} times as fast as TRL's, in at most {MOST_MEMORY} times SFT's memory")


if __name__ == "__main__":
    main()
