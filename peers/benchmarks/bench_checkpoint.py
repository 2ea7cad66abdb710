"""Times saving, resuming and exporting against a step's time and a plain write, for models up to ten times apart."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peers.benchmarks.bench_memory import MIB, WRAPPER, Bench, Workload, decoder, print_row
from peers.program import read_lines, run, train_command

LAYERS = (2, 7, 21)
REPEATS = 3
MOST_GROWTH = 1.5  # of the time for each byte, from the smallest model to the largest
MOST_HELD = 0.02  # export's share of the bytes that the largest checkpoint has more


class Figures(NamedTuple):
    """Sizes are in MiB, and times in seconds."""

    size: float
    step: float
    stall: float
    step_beside_save: float
    save: float
    plain_write: float
    load: float
    export_resident: float


def seconds_in_notes(words: list[str], *patterns: str) -> list[float]:
    """Runs titanite. For each pattern, returns the median of the times that it reports there."""
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return [median(map(float, re.findall(pattern + r" ([0-9.]+) s", done.stderr))) for pattern in patterns]


def time_plain_write(path: Path, mebibytes: int) -> float:
    block = os.urandom(MIB)
    start = time.perf_counter()
    with path.open("wb", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(block)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def measure(bench: Bench, layers: int, ranks: int) -> Figures:
    workload = Workload(f"layers-{layers}", decoder(layers, 512), samples=4, tokens=128)
    bench.prepare(workload)
    out = bench.work / "out"
    flags = {**bench.flags(workload), "model": bench.checkpoint(workload), "out": out}
    flags |= {"steps": 3 * REPEATS, "save-every": 3, "keep": 1, "resume": True}
    train = ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none", *train_command(bench.binary, flags)]
    save, stall = seconds_in_notes(train, r"saved \S+ in", "training waited")
    steps = [line["seconds"] for line in read_lines(out / "metrics.jsonl")]
    load = median(sum(seconds_in_notes(train, r"checked \S+ in", "loaded in")) for _ in range(REPEATS))
    size = sum(shard.stat().st_size for shard in out.glob("checkpoints/*/*.safetensors")) / MIB
    plain = median(time_plain_write(out / "plain", round(size)) for _ in range(REPEATS))
    export = [str(bench.binary.resolve()), "export", "--checkpoint", str(out), "--out", str(out / "export")]
    run([sys.executable, "-c", WRAPPER, str(out / "resident"), *export])
    resident = int((out / "resident").read_text()) / 1024
    shutil.rmtree(out)
    return Figures(size, median(steps[2::3]), stall, median(steps[3::3]), save, plain, load, resident)


def find_faults(rows: list[Figures]) -> list[str]:
    faults = [f"at {row.size:.0f} MiB a save stalls for more than a step" for row in rows if row.stall >= row.step]
    small, large = rows[0], rows[-1]
    for name, growth in (("saving", large.save / small.save), ("loading", large.load / small.load)):
        if growth > MOST_GROWTH * large.size / small.size:
            faults.append(f"{name} takes {growth:.1f} times as long for {large.size / small.size:.1f} times the size")
    if large.export_resident - small.export_resident > MOST_HELD * (large.size - small.size):
        faults.append("export's memory grows with the model")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the file system to measure")
    options = parser.parse_args()
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")  # as in a container
    print_row("checkpoint", "step", "stall", "step beside a save", "save", "plain write", "load", "export's memory")
    print("|---" * len(Figures._fields) + "|")
    rows = []
    with tempfile.TemporaryDirectory(prefix="titanite-checkpoint-", dir=options.folder) as work:
        for layers in LAYERS:
            rows.append(measure(Bench(options.binary, Path(work)), layers, options.ranks))
            size, *seconds, resident = rows[-1]
            print_row(f"{size:.0f} MiB", *(f"{each:.3f} s" for each in seconds), f"{resident:.0f} MiB")
    if faults := find_faults(rows):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
