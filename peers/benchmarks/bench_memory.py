"""Trains one step along each axis of parallelism, and shows the largest rank's peak memory against the degree."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from peers.program import Flags, Json, read_json, read_lines, run, train_command, write_lines

DEGREES = (1, 2, 4, 8)
MOST_LEFT_BY_DOUBLING = 0.7  # ideally 0.5, but a rank also has the blocks in use, and whatever the axis does not split
MIB = 1 << 20

# Stands between mpirun and a rank, and adds the rank's peak resident KiB to a file.
WRAPPER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
with open(sys.argv[1], "a") as sizes:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sizes)
sys.exit(status)
"""


@dataclass(frozen=True)
class Workload:
    name: str
    config: Json  # changes to the tiny-text preset
    samples: int = 8
    tokens: int = 16  # in each


def decoder(layers: int, width: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "head_dim": width // 8,
    }


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
IDLE = Workload("idle", decoder(1, 16))  # what the program, its libraries and MPI take
DENSE = Workload("dense", decoder(48, 256))
MOE = Workload("moe", decoder(16, 256) | EXPERTS)
LONG = Workload("long", decoder(16, 128), samples=1, tokens=2048)

# Each of an axis's flags is set to the degree. Without --dp, the ranks of --ep would be FSDP's, which divides anyway.
AXES = [
    ("FSDP", DENSE, ["fsdp"]),
    ("TP", DENSE, ["tp"]),
    ("PP", DENSE, ["pp"]),
    ("EP", MOE, ["dp", "ep"]),
    ("CP", LONG, ["cp"]),
]


class Peak(NamedTuple):
    """Of the largest rank, in MiB."""

    tensors: float
    resident: float


class Bench:
    def __init__(self, binary: Path, work: Path) -> None:
        self.binary = binary
        self.work = work

    def flags(self, workload: Workload) -> Flags:
        data = self.work / workload.name / "data.jsonl"
        return {"data": data, "batch-size": workload.samples, "steps": 1, "threads": 1}

    def checkpoint(self, workload: Workload) -> Path:
        return self.work / workload.name / "first" / "model"

    def weights_size(self, workload: Workload) -> float:
        return (self.checkpoint(workload) / "model.safetensors").stat().st_size / MIB

    def prepare(self, workload: Workload) -> None:
        """Writes the data, and a checkpoint, so that the measured runs load one."""
        folder = self.work / workload.name
        empty = folder / "empty"
        run([str(self.binary.resolve()), "new", "--model", "tiny-text", "--out", str(empty)])
        config = empty / "config.json"
        config.write_text(json.dumps(read_json(config) | workload.config))
        letters = workload.tokens - 1  # a token each, and one ends the text
        texts = ("".join(chr(ord("a") + (i + j) % 26) for j in range(letters)) for i in range(workload.samples))
        write_lines(folder / "data.jsonl", ({"text": text} for text in texts))
        first = {"model": empty, "init": "scratch", "max-tokens": 16, "out": folder / "first"}
        run(train_command(self.binary, {**self.flags(workload), **first}))

    def measure(self, workload: Workload, axis_flags: list[str], degree: int) -> Peak:
        """Loads the checkpoint, takes a step and saves."""
        out = self.work / "out"
        sizes = self.work / "resident.txt"
        flags = {**self.flags(workload), **dict.fromkeys(axis_flags, degree), "model": self.checkpoint(workload)}
        mpirun = ["mpirun", "-np", str(degree), "--oversubscribe", "--bind-to", "none"]
        run([*mpirun, sys.executable, "-c", WRAPPER, str(sizes), *train_command(self.binary, {**flags, "out": out})])
        tensors = max(rank["peak_bytes"] for rank in read_lines(out / "metrics.jsonl")[0]["ranks"])
        resident = 1024 * max(map(int, sizes.read_text().split()))
        shutil.rmtree(out)
        sizes.unlink()
        return Peak(tensors / MIB, resident / MIB)


def find_faults(axis: str, peaks: list[Peak], whole_model: float | None) -> list[str]:
    faults = [
        f"{axis}: at degree {degree} the {kind} peak falls only from {before:.0f} to {after:.0f} MiB"
        for degree, pair in zip(DEGREES[1:], pairwise(peaks), strict=True)
        for kind, before, after in zip(Peak._fields, *pair, strict=True)
        if after > MOST_LEFT_BY_DOUBLING * before
    ]
    # An idle run's peak includes memory that a run gives back before its step, so subtracting it takes off too much.
    taken_off = max(0, peaks[0].tensors - peaks[0].resident)
    if whole_model is not None and peaks[-1].resident + taken_off >= whole_model:
        faults.append(f"{axis}: at degree {DEGREES[-1]} a rank takes enough memory to hold the whole model")
    return faults


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report(bench: Bench) -> list[str]:
    """Prints the table, and returns what is wrong with it."""
    for workload in (IDLE, DENSE, MOE, LONG):
        bench.prepare(workload)
    idle = {degree: bench.measure(IDLE, [], degree).resident for degree in DEGREES}
    print("The largest rank's peak in MiB: its tensors / its resident size less an idle rank's.\n")
    print_row("axis", "model", "its weights", *(f"degree {degree}" for degree in DEGREES))
    print("|---" * (3 + len(DEGREES)) + "|")
    faults = []
    for axis, workload, axis_flags in AXES:
        peaks = []
        for degree in DEGREES:
            tensors, resident = bench.measure(workload, axis_flags, degree)
            peaks.append(Peak(tensors, resident - idle[degree]))
        weights = bench.weights_size(workload)
        print_row(axis, workload.name, f"{weights:.0f}", *(f"{p.tensors:.0f} / {p.resident:.0f}" for p in peaks))
        faults += find_faults(axis, peaks, weights if workload is DENSE else None)
    print(f"\nAn idle rank takes {min(idle.values()):.0f} to {max(idle.values()):.0f} MiB.")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    binary = parser.parse_args().binary
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")  # as in a container
    with tempfile.TemporaryDirectory(prefix="titanite-memory-") as work:
        faults = report(Bench(binary, Path(work)))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
