"""Times training on the CPU beside tuned eager PyTorch and oneDNN's limit, on several ranks, and on long samples."""

# This process never imports PyTorch: Linux counts a parent's memory towards the peak of each child.

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import mean, median

from peers.benchmarks.bench_run import OUT, WORK, Run, timed_run, tokens_per_second
from peers.program import Flags, Json, read_json, run, train_command

WORKLOADS = ("dense", "moe", "wide", "long", "hybrid")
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
AXES = {"dense": ("fsdp", "tp"), "moe": ("fsdp", "tp", "ep")}
RANKS_BATCH = 16
LENGTHS = (512, 1024, 2048, 4096, 8192)
DELTA_LENGTHS = (4096, 8192, 16384, 40960)
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

Row = dict[str, str]  # by heading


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
                sys.exit(f"step {number}: {key} is {our[key]} in one run and {their[key]} in the other")
        if number <= 2 and not abs(our["loss"] / their["loss"] - 1) <= LOSS_TOLERANCE[dtype]:
            sys.exit(f"step {number}: the {dtype} loss is {our['loss']} in one run and {their['loss']} in the other")


def write_workload(workload: str, lengths: tuple[int, ...]) -> None:
    shutil.rmtree(WORK / workload, ignore_errors=True)
    run([sys.executable, "-m", "peers.benchmarks.bench_workloads", workload, str(WORK / workload), *map(str, lengths)])


def flags_for(workload: str, dtype: str, steps: int, options: argparse.Namespace) -> dict[str, object]:
    folder = WORK / workload
    files = {"model": folder / "model", "data": folder / "data.jsonl", "out": OUT}
    return {**FLAGS, **files, "dtype": dtype, "steps": steps, "threads": options.threads}


def train(flags: Flags, options: argparse.Namespace, ranks: int = 1) -> Run:
    launcher = ["mpirun", "-np", str(ranks), "--bind-to", "none"] if ranks > 1 else []
    return timed_run(launcher + train_command(options.binary, flags), AS_ROOT)


def limit_of(dtype: str, options: argparse.Namespace) -> float:
    return float(run(["env", f"OMP_NUM_THREADS={options.threads}", str(options.limit), dtype]))


def timed_steps(runs: list[Run], warm_up: int = WARM_UP_STEPS) -> list[Json]:
    return [step for each in runs for step in each.steps[warm_up:]]


def gigaflops_in(step: Json, workload: str) -> float:
    flops, batch = read_json(WORK / workload / "flops.json")["samples"], int(FLAGS["batch-size"])
    return float(sum(flops[((step["step"] - 1) * batch + i) % len(flops)] for i in range(batch)) / 1e9)


def beside_peers(options: argparse.Namespace) -> Iterator[Row]:
    """oneDNN, titanite and PyTorch take turns. Both trainers get the same weights and tokens."""
    for workload, dtype in product(options.workloads, options.dtypes):
        flags = flags_for(workload, dtype, WARM_UP_STEPS + options.steps, options)
        pytorch = [sys.executable, "-m", "peers.benchmarks.bench_pytorch", json.dumps(flags, default=str)]
        limits, ours, theirs = [], [], []
        for _ in range(options.rounds):
            limit_before = limit_of(dtype, options)
            ours.append(train(flags, options))
            limits.append(max(limit_before, limit_of(dtype, options)))
            theirs.append(timed_run(pytorch, pytorch_environment()))
            check_same_work(ours[-1].steps, theirs[-1].steps, dtype)

        steps = timed_steps(ours)
        rate = median(gigaflops_in(step, workload) / step["seconds"] for step in steps)
        our_speed, their_speed = tokens_per_second(steps), tokens_per_second(timed_steps(theirs))
        our_peak, their_peak = (max(each.peak_gigabytes for each in runs) for runs in (ours, theirs))
        waiting = sum(step["ranks"][0]["data_seconds"] for step in steps) / sum(step["seconds"] for step in steps)
        yield {
            "workload": workload,
            "dtype": dtype,
            "GFLOP a step": f"{mean(gigaflops_in(step, workload) for step in steps):,.0f}",
            "GFLOP/s": f"{rate:.0f}",
            "limit": f"{median(limits):.0f}",
            "of limit": f"{rate / median(limits):.0%}",
            "tokens/s": f"{our_speed:,.0f}",
            "PyTorch's": f"{their_speed:,.0f}",
            "ratio": f"{our_speed / their_speed:.2f}",
            "peak GB": f"{our_peak:.2f}",
            "PyTorch's GB": f"{their_peak:.1f}",
            "of PyTorch's": f"{our_peak / their_peak:.0%}",
            "start-up s": f"{median(each.start_up_seconds() for each in ours):.1f}",
            "waits for data": f"{waiting:.2%}",
        }


def on_ranks(options: argparse.Namespace) -> Iterator[Row]:
    """Two ranks, each with half the threads, take turns with one rank that has them all."""
    threads = options.threads // 2
    for workload, dtype in product(options.workloads, options.dtypes):
        if workload not in AXES or threads == 0:
            continue
        flags = flags_for(workload, dtype, 1 + options.steps, options) | {"batch-size": RANKS_BATCH}
        alone: list[Run] = []
        split: dict[str, list[Run]] = {axis: [] for axis in AXES[workload]}
        for _ in range(options.rounds):
            alone.append(train(flags | {"threads": 2 * threads}, options))
            for axis, runs in split.items():
                runs.append(train(flags | {"threads": threads, axis: 2}, options, ranks=2))
                check_same_work(runs[-1].steps, alone[-1].steps, dtype)
        speed = tokens_per_second(timed_steps(alone, 1))
        row = {"workload": workload, "dtype": dtype, "1 rank, tokens/s": f"{speed:,.0f}"}
        row |= {f"--{axis} 2": "" for axis in AXES["moe"]}
        for axis, runs in split.items():
            row[f"--{axis} 2"] = f"{tokens_per_second(timed_steps(runs, 1)) / speed:.0%}"
        yield row


def on_long_samples(options: argparse.Namespace) -> Iterator[Row]:
    """One step of dense on one sample. Memory that grew with the length's square would show in the last column."""
    if "dense" not in options.workloads:
        return
    before = None
    for tokens in LENGTHS:
        flags = flags_for("dense", options.dtypes[0], 1, options)
        result = train(flags | {"data": WORK / "dense" / f"{tokens}-tokens.jsonl", "batch-size": 1}, options)
        arena = result.steps[0]["ranks"][0]["peak_bytes"]
        yield {
            "tokens": f"{result.steps[0]['tokens']:,}",
            "dtype": options.dtypes[0],
            "peak resident MB": f"{result.peak_gigabytes * 1e3:,.0f}",
            "tensors MB": f"{arena / 1e6:,.0f}",
            "kB for each token more": f"{(arena - before) / (tokens / 2) / 1e3:.0f}" if before else "",
        }
        before = arena


def on_long_delta_net(options: argparse.Namespace) -> Iterator[Row]:
    """One delta net of hybrid's on one sample. If it is linear, the last two columns stay as they are."""
    if "hybrid" not in options.workloads:
        return
    write_workload("delta", DELTA_LENGTHS)
    dtype, before = options.dtypes[-1], None
    for tokens in DELTA_LENGTHS:
        flags = flags_for("delta", dtype, 1 + options.steps, options) | {"batch-size": 1, "recompute": "none"}
        steps = train(flags | {"data": WORK / "delta" / f"{tokens}-tokens.jsonl"}, options).steps[1:]
        arena = steps[0]["ranks"][0]["peak_bytes"]
        yield {
            "tokens": f"{steps[0]['tokens']:,}",
            "dtype": dtype,
            "tensors MB": f"{arena / 1e6:,.0f}",
            "kB for each token more": f"{(arena - before[1]) / (tokens - before[0]) / 1e3:.0f}" if before else "",
            "µs a token": f"{1e6 / tokens_per_second(steps):.0f}",
        }
        before = (tokens, arena)


TABLES = {"peers": beside_peers, "ranks": on_ranks, "lengths": on_long_samples, "delta": on_long_delta_net}


def print_table(rows: Iterator[Row]) -> None:
    for number, row in enumerate(rows):
        if number == 0:
            print(f"\n| {' | '.join(row)} |\n|{'--:|' * len(row)}")
        print(f"| {' | '.join(cell.rjust(len(heading)) for heading, cell in row.items())} |", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("titanite"), help="the program")
    parser.add_argument("--limit", type=Path, default=Path("build/onednn_limit"), help="the program for the limit")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="what to measure")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="see bench_workloads.py")
    parser.add_argument("--dtypes", nargs="+", choices=LOSS_TOLERANCE, default=native_dtypes(), help="arithmetic")
    parser.add_argument("--steps", type=int, default=3, help="timed in each run, after the warm-up")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for each side")
    options = parser.parse_args()
    if min(options.steps, options.rounds, options.threads) < 1:
        parser.error("--steps, --rounds and --threads must be 1 or more")
    for program in (options.binary, options.limit):
        if not program.is_file():
            parser.error(f"{program} does not exist; run make bench")
    return options


def main() -> None:
    options = parse_options()
    model = f"family {processor_fact('cpu family')}, model {processor_fact('model')}"
    print(f"{processor_fact('model name')} ({model}), {options.threads} threads")
    print(f"PyTorch {version('torch')}, transformers {version('transformers')}")
    print(f"Rounds: {options.rounds}. Timed steps in each: {options.steps}.", flush=True)
    for workload in options.workloads:
        write_workload(workload, LENGTHS)
    for table in options.tables:
        print_table(TABLES[table](options))


if __name__ == "__main__":
    main()
