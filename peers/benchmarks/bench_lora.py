"""Sets LoRA's memory and step beside full training's, in bf16 with random weights; or tries Qwen3-VL-2B."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from peers.program import Flags, exchange, read_json, read_lines, run, train_command, write_lines

MOST_BYTES = 3  # for each frozen parameter
MOST_TIME = 0.75  # of a full step
GIB = 1 << 30
MOST_QLORA_GIB = 3.5  # resident, for Qwen3-VL-2B
STEPS = 4  # the first is not timed

# Changes to the tiny-text preset: Qwen3-0.6B's layers, with a vocabulary of bytes.
LAYERS = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
LAYERS |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}


class Measure(NamedTuple):
    seconds: float
    tokens: int
    tensor_bytes: int
    resident_bytes: int
    parameters: int


def measure(binary: Path, out: Path, flags: Flags) -> Measure:
    shutil.rmtree(out, ignore_errors=True)
    words = train_command(binary, {**flags, "out": out, "dtype": "bf16", "steps": STEPS, "save-dtype": "bf16"})
    _, status, usage = os.wait4(subprocess.Popen(words, stderr=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit(f"this failed: {' '.join(words)}")
    steps = read_lines(out / "metrics.jsonl")
    rank = steps[-1]["ranks"][0]
    seconds = statistics.median(step["seconds"] for step in steps[1:])
    return Measure(
        seconds, steps[-1]["tokens"], rank["peak_bytes"], 1024 * usage.ru_maxrss, rank["parameter_bytes"] // 4
    )


def new_model(binary: Path, preset: str, folder: Path) -> Path:
    run([str(binary.resolve()), "new", "--model", preset, "--out", str(folder)])
    return folder


def compare(binary: Path, work: Path, rounds: int) -> None:
    model = new_model(binary, "tiny-text", work / "model")
    (model / "config.json").write_text(json.dumps(read_json(model / "config.json") | LAYERS))
    write_lines(work / "data.jsonl", [{"text": "titanite" * 16}])
    flags = {"model": model, "init": "scratch", "data": work / "data.jsonl", "batch-size": 8, "micro-tokens": 256}
    turns = [[measure(binary, work / "run", flags | more) for more in ({}, {"lora-rank": 16})] for _ in range(rounds)]
    full, lora = (sorted(runs)[(rounds - 1) // 2] for runs in zip(*turns, strict=True))  # each one's median run
    print(f"{full.parameters:,} parameters, {full.tokens} tokens a step; bytes are for each of those parameters\n")
    print("| training | seconds a step | bytes of tensors | bytes resident |\n|---|---|---|---|")
    for name, each in (("full", full), ("LoRA of rank 16", lora)):
        sizes = (f"{size / full.parameters:.2f}" for size in (each.tensor_bytes, each.resident_bytes))
        print(f"| {name} | {each.seconds:.2f} | {' | '.join(sizes)} |")
    print(f"\nLoRA's step takes {lora.seconds / full.seconds:.0%} of the time")
    if lora.tensor_bytes >= MOST_BYTES * full.parameters or lora.seconds > MOST_TIME * full.seconds:
        sys.exit(f"LoRA must take under {MOST_BYTES} bytes a parameter, and at most {MOST_TIME:.0%} of the time")


def try_photos(binary: Path, work: Path, photos: list[Path], model: Path | None) -> None:
    chats = (exchange("What is in this picture?", photo.stem, [str(photo.resolve())]) for photo in photos)
    write_lines(work / "data.jsonl", ({"messages": chat} for chat in chats))
    weights = (
        {"model": model} if model else {"model": new_model(binary, "qwen3-vl-2b", work / "model"), "init": "scratch"}
    )
    flags = {"data": work / "data.jsonl", "batch-size": len(photos), "max-pixels": 512 * 512, "lora-rank": 16}
    lora = measure(binary, work / "lora", {**weights, **flags})
    print(
        f"{lora.parameters:,} parameters, {len(photos)} photos and {lora.tokens} tokens a step: {lora.seconds:.1f} s, "
        f"{lora.tensor_bytes / GIB:.2f} GiB of tensors, {lora.resident_bytes / GIB:.2f} GiB resident"
    )


def try_qlora(binary: Path, work: Path) -> None:
    write_lines(work / "data.jsonl", [{"text": "titanite" * 16}])
    flags = {"model": new_model(binary, "qwen3-vl-2b", work / "model"), "init": "scratch", "data": work / "data.jsonl"}
    qlora = measure(binary, work / "qlora", {**flags, "batch-size": 1, "lora-rank": 16, "quantize": "nf4"})
    print(
        f"{qlora.parameters:,} parameters, {qlora.tokens} tokens a step: {qlora.seconds:.1f} s, "
        f"{qlora.tensor_bytes / GIB:.2f} GiB of tensors, {qlora.resident_bytes / GIB:.2f} GiB resident"
    )
    if qlora.resident_bytes >= MOST_QLORA_GIB * GIB:
        sys.exit(f"QLoRA must stay under {MOST_QLORA_GIB} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--rounds", type=int, default=3, help="runs of full training and of LoRA, which take turns")
    parser.add_argument("--photos", type=Path, nargs="+", help="train Qwen3-VL-2B's adapters on these instead")
    parser.add_argument("--model", type=Path, help="with --photos: its folder, instead of random weights")
    parser.add_argument("--qlora", action="store_true", help="or train them on text, with the decoder in NF4")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="titanite-lora-") as work:
        if options.photos:
            try_photos(options.binary, Path(work), options.photos, options.model)
        elif options.qlora:
            try_qlora(options.binary, Path(work))
        else:
            compare(options.binary, Path(work), max(options.rounds, 1))


if __name__ == "__main__":
    main()
