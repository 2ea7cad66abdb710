"""One timed training run of the benchmark, in a process of its own."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from peers.program import Json, read_lines

WORK = Path("build/bench")
OUT = WORK / "run"


@dataclass(frozen=True)
class Run:
    steps: list[Json]  # the lines of metrics.jsonl
    peak_gigabytes: float  # resident
    first_line_seconds: float  # from starting the process until the first step was reported

    def start_up_seconds(self) -> float:
        return float(self.first_line_seconds - self.steps[0]["seconds"])


def timed_run(words: list[str], environment: dict[str, str]) -> Run:
    """The command must write its run to OUT."""
    shutil.rmtree(OUT, ignore_errors=True)
    log, metrics = WORK / "last.log", OUT / "metrics.jsonl"
    with log.open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen(words, env=os.environ | environment, stdout=output, stderr=output)
        while not (metrics.exists() and metrics.stat().st_size):
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            time.sleep(0.02)
        first_line_seconds = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"{' '.join(words)}\nended with status {process.returncode}:\n{log.read_text()}")
    steps = read_lines(metrics)
    shutil.rmtree(OUT)
    return Run(steps, usage.ru_maxrss * 1024 / 1e9, first_line_seconds)


def tokens_per_second(steps: list[Json]) -> float:
    """The median, since on a shared machine a few steps are held up, whoever takes them."""
    return float(statistics.median(step["tokens"] / step["seconds"] for step in steps))
