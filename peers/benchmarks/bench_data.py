"""Measures how reading data scales, and times tokenizing and image preparation beside transformers on one thread."""

# This process stays small, and never imports PyTorch: Linux counts a parent's memory towards the peak of each child.

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import NamedTuple

from peers.benchmarks.bench import processor_fact
from peers.program import Json, exchange, read_lines, run

RECORDS = (100_000, 1_000_000)
TABLE_CHATS = 200_000
WORD_BYTES = (1_000_000, 10_000_000)
TEXT_BYTES = 8_000_000
FIRST_STEP_SECONDS = 10
# What ten times the input may cost. Both leave room for noise, and the second for a factor of log n too.
LINEAR, NEAR_LINEAR = 12, 25
TWO_CORES = 1.7  # their steps over those of one, where decoding photos is most of the work
# Format, width, height, --max-pixels, and how many are timed.
PHOTOS = [
    ("jpg", 640, 480, 16_777_216, 200),
    ("jpg", 1920, 1080, 16_777_216, 40),
    ("jpg", 4032, 3024, 1_048_576, 12),
    ("png", 1920, 1080, 1_048_576, 20),
    ("webp", 1024, 768, 262_144, 40),
]


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float  # the peak resident size
    wall_seconds: float


def measure(words: list[object], until: Callable[[], bool] = lambda: False) -> Cost:
    """The wall time ends when `until` first holds, or else with the program."""
    start, reached = time.monotonic(), None
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            reached = reached or (time.monotonic() if until() else None)
            time.sleep(0.01)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode != 0:
            log.seek(0)
            sys.exit(f"{words}\nended with status {process.returncode}:\n{log.read()}")
    usage = ended[2]
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, (reached or time.monotonic()) - start)


def write_records(path: Path, records: Iterator[Json], as_array: bool = False) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for number, record in enumerate(records):
            file.write(("," if number else "[") * as_array + json.dumps(record, ensure_ascii=False) + "\n")
        file.write("]" * as_array)
    return path


def english() -> str:
    return "".join(topics.values())


def python_code() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")))


def chinese() -> str:
    """Made up: common characters in no order, with a comma now and then."""
    return "".join(Random(0).choices([*map(chr, range(0x4E00, 0x5600)), *"，" * 150], k=500_000))


def pieces(text: str, length: int) -> Iterator[str]:
    return (text[start : start + length] for start in cycle(range(0, len(text) - length, length)))


def made_up_chats(turns: int = 4, length: int = 250) -> Iterator[Json]:
    text, random = english(), Random(0)
    while True:
        starts = [random.randrange(len(text) - length) for _ in range(turns)]
        said = [text[start : start + length] for start in starts]
        yield {"messages": [turn for i in range(0, turns, 2) for turn in exchange(said[i], said[i + 1])]}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" + "|--:" * (len(names) - 1) + "|")


class Bench:
    def __init__(self, binary: Path, work: Path, tokenizer: Path | None, rounds: int) -> None:
        self.binary, self.work, self.tokenizer, self.rounds = str(binary.resolve()), work, tokenizer, rounds
        self.faults: list[str] = []
        self.text_model, self.vision_model = work / "text", work / "vision"
        vocabulary = ["--tokenizer", str(tokenizer)] if tokenizer else []
        run([self.binary, "new", "--model", "tiny-text", *vocabulary, "--out", str(self.text_model)])
        run([self.binary, "new", "--model", "qwen3-vl-2b", "--out", str(self.vision_model)])

    def require(self, holds: bool, fault: str) -> None:
        self.faults += [] if holds else [fault]

    def inspect_words(self, model: Path, data: Path, *flags: object) -> list[object]:
        return [self.binary, "inspect", "--model", model, "--data", data, "--threads", 1, "--show", 0, *flags]

    def inspect_seconds(self, model: Path, data: Path, *flags: object) -> float:
        """The least CPU time of some rounds, less that of starting up."""
        tiny = write_records(self.work / "tiny.jsonl", iter([{"text": "a"}]))
        whole, start = (
            min(measure(self.inspect_words(model, each, *flags)).cpu_seconds for _ in range(self.rounds))
            for each in (data, tiny)
        )
        return whole - start

    def samples(self, model: Path, data: Path, *flags: object) -> Iterator[Json]:
        words = list(map(str, self.inspect_words(model, data, "--json", *flags)))
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            yield from map(json.loads, process.stdout or [])

    def first_step(self, data: Path) -> Cost:
        out = self.work / "run"
        shutil.rmtree(out, ignore_errors=True)
        metrics = out / "metrics.jsonl"
        words = [self.binary, "train", "--model", self.text_model, "--init", "scratch", "--data", data, "--out", out]
        words += ["--device", "cpu", "--steps", 1, "--batch-size", 4]
        return measure(words, until=lambda: metrics.exists() and metrics.stat().st_size > 0)

    def scaling(self) -> None:
        print_head("file", "records", "MB", "first step ends, s", "its peak MB", "whole pass, CPU s", "its peak MB")
        for form in ("JSONL", "JSON array"):
            costs = []
            for count in RECORDS:
                chats = ({"messages": exchange(text[:60], text[60:])} for text in pieces(english(), 250))
                data = write_records(self.work / "chats.json", islice(chats, count), as_array=form != "JSONL")
                step = min(self.first_step(data) for _ in range(self.rounds))
                whole = min(measure(self.inspect_words(self.text_model, data)) for _ in range(self.rounds))
                costs.append((step.cpu_seconds, step.megabytes, whole.cpu_seconds, whole.megabytes))
                figures = (f"{step.wall_seconds:.1f}", f"{step.megabytes:.0f}", f"{whole.cpu_seconds:.1f}")
                print_row(form, f"{count:,}", f"{data.stat().st_size / 1e6:.0f}", *figures, f"{whole.megabytes:.0f}")
                self.require(step.wall_seconds <= FIRST_STEP_SECONDS, f"{form}: the first step is late")
            self.require(all(b <= LINEAR * a for a, b in zip(*costs, strict=True)), f"{form}: more than linear growth")

    def formats(self) -> None:
        print_head(f"{TABLE_CHATS:,} chats", "MB", "first step ends, s", "its peak MB")
        lines = write_records(self.work / "chats.jsonl", islice(made_up_chats(), TABLE_CHATS))
        peer("parquet", lines, table := self.work / "chats.parquet")
        run(["gzip", "-1", "--keep", "--force", str(lines)])
        costs = {}
        for name, data in {"JSONL": lines, "Parquet": table, "JSONL in gzip": Path(f"{lines}.gz")}.items():
            step = costs[name] = min(self.first_step(data) for _ in range(self.rounds))
            print_row(name, f"{data.stat().st_size / 1e6:.0f}", f"{step.wall_seconds:.1f}", f"{step.megabytes:.0f}")
            self.require(step.wall_seconds <= FIRST_STEP_SECONDS, f"{name}: the first step is late")
            self.require(step.megabytes < 2 * costs["JSONL"].megabytes, f"{name}: twice the memory of JSON lines")

    def enormous_words(self) -> None:
        print_head("one word", *(f"{size // 1_000_000} MB, CPU s" for size in WORD_BYTES), "ratio")
        letters = "".join(filter(str.isalpha, english()))
        for name, unit in {"letters": letters, "one letter": "a", "spaces": " ", "accents": "\u0301\u0316"}.items():
            seconds = []
            for size in WORD_BYTES:
                word = (unit.encode() * (size // len(unit.encode()) + 1))[:size].decode(errors="ignore")
                data = write_records(self.work / "word.jsonl", iter([{"text": word}]))
                seconds.append(self.inspect_seconds(self.text_model, data))
            print_row(name, *(f"{each:.2f}" for each in seconds), f"{seconds[1] / seconds[0]:.0f}")
            self.require(seconds[1] <= NEAR_LINEAR * seconds[0], f"a word of {name}: far from linear growth")

    def tokenizing(self) -> None:
        print_head("text", "titanite MB/s", "transformers MB/s", "ratio")
        for name, text in {"English": english(), "Python": python_code(), "Chinese": chinese()}.items():
            documents = list(islice(pieces(text, 2000), TEXT_BYTES * len(text) // len(text.encode()) // 2000))
            data = write_records(self.work / "texts.jsonl", ({"text": each} for each in documents))
            ours, theirs = self.inspect_seconds(self.text_model, data), peer("text", self.tokenizer, data, self.rounds)
            ids = sum(sum(sample["input_ids"][:-1]) for sample in self.samples(self.text_model, data))
            self.require(ids == theirs["checksum"], f"{name}: the tokens differ from transformers'")
            self.compare(name, sum(len(each.encode()) for each in documents) / 1e6, ours, theirs["seconds"])

    def chats(self) -> None:
        print_head("chats", "titanite 1000s/s", "transformers 1000s/s", "ratio")
        for turns, length, count in ((2, 120, 40_000), (8, 500, 4000)):
            data = write_records(self.work / "chats.jsonl", islice(made_up_chats(turns, length), count))
            ours, theirs = self.inspect_seconds(self.text_model, data), peer("chats", self.tokenizer, data, self.rounds)
            ids = sum(sum(sample["input_ids"]) for sample in self.samples(self.text_model, data))
            self.require(ids == theirs["checksum"], "chats: the tokens differ from transformers'")
            self.compare(f"{turns} turns of {length} characters", count / 1000, ours, theirs["seconds"], least=2)

    def images(self) -> None:
        print_head("image", "titanite images/s", "transformers images/s", "ratio")
        for kind, width, height, max_pixels, count in PHOTOS:
            name, photo = f"{width} × {height} {kind}, up to {max_pixels:,} pixels", self.work / f"photo.{kind}"
            theirs = peer("image", self.vision_model, photo, width, height, max_pixels, count, self.rounds)
            chats = ({"messages": exchange("", "", [photo.name])} for _ in range(count))
            data = write_records(self.work / "photos.jsonl", chats)
            ours = self.inspect_seconds(self.vision_model, data, "--max-pixels", max_pixels)
            grids = [
                each["images"][0]["grid"] for each in self.samples(self.vision_model, data, "--max-pixels", max_pixels)
            ]
            self.require(grids == count * [theirs["grid"]], f"{name}: the size differs from transformers'")
            self.compare(name, count, ours, theirs["seconds"])

    def steps_on(self, cores: list[int], model: Path, data: Path, batch: int) -> tuple[float, float]:
        """Steps a second, and the share of their time spent waiting for data. The first quarter is left out."""
        out, steps = self.work / "run", 96 // batch
        shutil.rmtree(out, ignore_errors=True)
        words = ["taskset", "-c", ",".join(map(str, cores)), self.binary, "train", "--model", model, "--data", data]
        measure([*words, "--init", "scratch", "--out", out, "--device", "cpu", "--steps", steps, "--batch-size", batch])
        timed = read_lines(out / "metrics.jsonl")[steps // 4 :]
        seconds = sum(step["seconds"] for step in timed)
        return len(timed) / seconds, sum(step["ranks"][0]["data_seconds"] for step in timed) / seconds

    def cores(self) -> None:
        two = sorted(os.sched_getaffinity(0))[:2]
        model, photo = self.work / "tiny-vl", self.work / "camera.jpg"
        run([self.binary, "new", "--model", "tiny-vl", "--out", str(model)])
        scene = "testsrc2=size=4032x3024,noise=alls=12"  # the noise makes the file as large as a camera's
        run(["ffmpeg", "-f", "lavfi", "-i", scene, "-frames:v", "1", "-q:v", "3", str(photo)])
        chats = ({"messages": exchange("What is this?", "A photo.", [photo.name])} for _ in range(96))
        data = write_records(self.work / "camera.jsonl", chats)
        print_head("batch of 4032 × 3024 JPEGs", "steps/s, 1 core", "waiting", "steps/s, 2 cores", "waiting", "ratio")
        for batch in (1, 8):
            rounds = [[self.steps_on(two[:count], model, data, batch) for count in (1, 2)] for _ in range(self.rounds)]
            alone, both = map(max, zip(*rounds, strict=True))
            cells = [cell for rate, waiting in (alone, both) for cell in (f"{rate:.2f}", f"{waiting:.0%}")]
            print_row(batch, *cells, f"{both[0] / alone[0]:.2f}")
            self.require(both[0] >= TWO_CORES * alone[0], f"batches of {batch}: a second core gains too little")

    def compare(self, name: str, work: float, ours: float, theirs: float, least: float = 1) -> None:
        print_row(name, f"{work / ours:.1f}", f"{work / theirs:.1f}", f"{theirs / ours:.1f}")
        self.require(least * ours <= theirs, f"{name}: under {least} times transformers' speed")


def peer(*words: object) -> Json:
    answer: Json = json.loads(run([sys.executable, "-m", "peers.benchmarks.bench_data_transformers", *map(str, words)]))
    return answer


def main() -> None:
    parts = ["scaling", "formats", "enormous_words", "tokenizing", "chats", "images", "cores"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--tokenizer", type=Path, help="a model's folder. Default: Qwen3's or SmolLM2's, from the hub")
    parser.add_argument("--rounds", type=int, default=3, help="of each timing; the one of least CPU time counts")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    tokenizer = None if options.parts == ["cores"] else options.tokenizer or Path(peer("download")["folder"])
    print(processor_fact("model name") + (f", with the tokenizer in {tokenizer}" if tokenizer else ""))
    with tempfile.TemporaryDirectory(prefix="titanite-data-") as work:
        bench = Bench(options.binary, Path(work), tokenizer, options.rounds)
        for part in options.parts:
            getattr(bench, part)()
    if bench.faults:
        sys.exit("\n".join(bench.faults))


if __name__ == "__main__":
    main()
