"""Times a recommender's training on the CPU beside TorchRec's, and again with a fiftieth of the limit on rows.

The model has MLPerf's 26 tables and bag sizes, with at most a million rows of 64 numbers in a table. Ids are uniform.
TorchRec's batches are in memory. titanite reads and parses its own meanwhile, on the same cores, and that is counted.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers.program import Json, read_json, read_lines, run, train_command, write_lines

BATCH = 2048
BATCHES = 16  # in the data, which repeats; their rows are far more than a cache holds
WARM_UP = 5
LR = 0.005


def write_workload(binary: Path, folder: Path, most_rows: int) -> int:
    """Returns the tables' bytes."""
    run([str(binary.resolve()), "new", "--model", "dlrm-mlperf", "--out", str(folder)])
    config = read_json(folder / "config.json")
    config |= {"embedding_dim": 64, "dense_layers": [512, 256, 64], "over_layers": [512, 256, 1], "interaction": "dot"}
    tables = config["tables"]
    for table in tables:
        table["rows"] = min(table["rows"], most_rows)
    (folder / "config.json").write_text(json.dumps(config))
    draw = random.Random(0)
    records = (
        {
            "label": draw.randrange(2),
            "dense": [round(draw.random(), 4) for _ in range(config["dense_features"])],
            "sparse": [draw.choices(range(table["rows"]), k=table["bag_size"]) for table in tables],
        }
        for _ in range(BATCHES * BATCH)
    )
    write_lines(folder.with_suffix(".jsonl"), records)
    return 4 * 64 * sum(int(table["rows"]) for table in tables)


def peak_bytes_of(words: list[str]) -> tuple[int, str]:
    """Runs a command, and returns its largest resident memory and its output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(words, stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(errors.read())
        return 1024 * usage.ru_maxrss, output.read()


def time_titanite(binary: Path, folder: Path, steps: int) -> Json:
    with tempfile.TemporaryDirectory(dir=folder.parent) as out:
        flags = {"model": folder, "init": "scratch", "data": folder.with_suffix(".jsonl"), "out": out}
        peak, _ = peak_bytes_of(train_command(binary, flags | {"batch-size": BATCH, "steps": steps, "lr": LR}))
        # The last steps have no later batch to read.
        timed = read_lines(Path(out) / "metrics.jsonl")[WARM_UP:-3]
    return {"seconds": statistics.median(step["seconds"] for step in timed), "peak": peak}


def time_torchrec(folder: Path, steps: int) -> float:
    from peers import recommender  # only the process that times it pays for PyTorch

    config = read_json(folder / "config.json")
    batches = list(recommender.make_batches(config, read_lines(folder.with_suffix(".jsonl")), BATCH))
    trainer = recommender.FusedTrainer(config, LR)
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        trainer.step(batches[step % len(batches)])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:])


def report(name: str, result: Json) -> None:
    print(
        f"{name:28}{1e3 * result['seconds']:6.1f} ms a step {BATCH / result['seconds']:8,.0f} samples/s"
        f"{result['peak'] / 2**30:6.2f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--torchrec-on", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.torchrec_on:
        return print(time_torchrec(options.torchrec_on, options.steps))
    with tempfile.TemporaryDirectory() as scratch:
        large, small = Path(scratch) / "large", Path(scratch) / "small"
        table_bytes = write_workload(options.binary, large, 1_000_000)
        write_workload(options.binary, small, 20_000)
        ours, few_rows = (time_titanite(options.binary, folder, options.steps) for folder in (large, small))
        words = [sys.executable, "-m", "peers.benchmarks.bench_recommender", "--steps", str(options.steps)]
        peak, seconds = peak_bytes_of([*words, "--torchrec-on", str(large)])
    theirs = {"seconds": float(seconds.splitlines()[-1]), "peak": peak}
    report("TorchRec", theirs)
    report("titanite", ours)
    report("titanite, 20,000 rows", few_rows)
    print(f"titanite is {theirs['seconds'] / ours['seconds']:.2f} times as fast as TorchRec")
    print(f"50 times the rows in the large tables take {ours['seconds'] / few_rows['seconds']:.2f} times as long")
    return print(f"the tables themselves take {table_bytes / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
