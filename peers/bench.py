"""Times training in titanite and in tuned eager PyTorch, taking turns, on the same weights and tokens."""

# This process never imports PyTorch: Linux counts a parent's memory towards the peak of each child.

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from peers.program import Json, read_lines, run, train_command

WORK = Path("build/bench")
WORKLOADS = ("dense", "moe", "wide")
FLAGS = {
    "batch-size": 4,
    "lr": 1e-4,
    "beta1": 0.9,
    "beta2": 0.95,
    "adam-eps": 1e-8,
    "weight-decay": 0.1,
    "grad-clip": 1,
}
WARM_UP_STEPS = 2  # PyTorch makes AdamW's state at the end of the first, so its heap still grows in the second
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 5e-3}  # relative
# Otherwise glibc hands each large tensor back to the system, and page faults nearly halve PyTorch's speed in bf16.
MALLOC_SETTINGS = {
    "MALLOC_TOP_PAD_": str(256 << 20),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
}


@dataclass
class Side:
    """One trainer's runs of one workload."""

    words: list[str]
    environment: dict[str, str]
    out: Path
    runs: list[list[Json]] = field(default_factory=list)
    peak_gigabytes: float = 0.0

    def take_turn(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        log = WORK / "last.log"
        with log.open("w") as output:
            process = subprocess.Popen(self.words, env=os.environ | self.environment, stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            sys.exit(f"{' '.join(self.words)}\nended with status {process.returncode}:\n{log.read_text()}")
        self.runs.append(read_lines(self.out / "metrics.jsonl"))
        self.peak_gigabytes = max(self.peak_gigabytes, usage.ru_maxrss * 1024 / 1e9)
        shutil.rmtree(self.out)

    def tokens_per_second(self) -> float:
        timed = [step for steps in self.runs for step in steps[WARM_UP_STEPS:]]
        return float(sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed))


def processor_fact(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else "unknown"


def native_dtypes() -> list[str]:
    return ["fp32", "bf16"] if {"avx512_bf16", "amx_bf16"} & set(processor_fact("flags").split()) else ["fp32"]


def pytorch_environment() -> dict[str, str]:
    """MKL keeps its fastest fp32 kernels for Intel's processors. On others it is told that it has one."""
    if processor_fact("vendor_id") == "GenuineIntel":
        return MALLOC_SETTINGS
    source, library = WORK / "mkl_vendor.cpp", WORK / "mkl_vendor.so"
    source.write_text('extern "C" int mkl_serv_intel_cpu_true() { return 1; }\n')
    run(["g++", "-shared", "-fPIC", str(source), "-o", str(library)])
    return MALLOC_SETTINGS | {"LD_PRELOAD": str(library.resolve())}


def check_same_work(ours: list[Json], theirs: list[Json], dtype: str) -> None:
    """The second loss follows an update, so it vouches for the backward pass too."""
    for number, (our, their) in enumerate(zip(ours, theirs, strict=True), start=1):
        for key in ("tokens", "label_tokens"):
            if our[key] != their[key]:
                sys.exit(f"step {number}: {key} is {our[key]} in titanite and {their[key]} in PyTorch")
        if number <= 2 and not abs(our["loss"] / their["loss"] - 1) <= LOSS_TOLERANCE[dtype]:
            sys.exit(f"step {number}: the {dtype} loss is {our['loss']} in titanite and {their['loss']} in PyTorch")


def compare(workload: str, dtype: str, options: argparse.Namespace) -> str:
    """Returns a row of the table."""
    folder, out = WORK / workload, WORK / "run"
    flags = {**FLAGS, "model": folder / "model", "data": folder / "data.jsonl", "out": out}
    flags |= {"dtype": dtype, "steps": WARM_UP_STEPS + options.steps, "threads": options.threads}
    ours = Side(train_command(options.binary, flags), {}, out)
    pytorch = [sys.executable, "-m", "peers.bench_pytorch", json.dumps(flags, default=str)]
    theirs = Side(pytorch, pytorch_environment(), out)
    for _ in range(options.rounds):
        ours.take_turn()
        theirs.take_turn()
        check_same_work(ours.runs[-1], theirs.runs[-1], dtype)
    our_speed, their_speed = ours.tokens_per_second(), theirs.tokens_per_second()
    return (
        f"| {workload:8} | {dtype:5} | {our_speed:17.0f} | {their_speed:16.0f} | {our_speed / their_speed:5.2f} "
        f"| {ours.peak_gigabytes:16.1f} | {theirs.peak_gigabytes:15.1f} |"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("titanite"), help="the program")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="see bench_workloads.py")
    parser.add_argument("--dtypes", nargs="+", choices=LOSS_TOLERANCE, default=native_dtypes(), help="arithmetic")
    parser.add_argument("--steps", type=int, default=3, help="timed in each run, after the warm-up")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each side")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for each side")
    options = parser.parse_args()
    if min(options.steps, options.rounds, options.threads) < 1:
        parser.error("--steps, --rounds and --threads must be 1 or more")
    if not options.binary.is_file():
        parser.error(f"{options.binary} does not exist; run make")
    return options


def main() -> None:
    options = parse_options()
    model = f"family {processor_fact('cpu family')}, model {processor_fact('model')}"
    print(f"{processor_fact('model name')} ({model}), {options.threads} threads")
    print(f"PyTorch {version('torch')}, transformers {version('transformers')}")
    print(f"Rounds: {options.rounds}. Timed steps in each: {options.steps}. Memory is the peak resident.\n")
    print("| workload | dtype | titanite tokens/s | PyTorch tokens/s | ratio | titanite peak GB | PyTorch peak GB |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    for workload in options.workloads:
        shutil.rmtree(WORK / workload, ignore_errors=True)
        run([sys.executable, "-m", "peers.bench_workloads", workload, str(WORK / workload)])
        for dtype in options.dtypes:
            print(compare(workload, dtype, options), flush=True)


if __name__ == "__main__":
    main()
