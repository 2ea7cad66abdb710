"""Running titanite, and the files that it shares with its peers. Nothing here needs PyTorch."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Flags = Mapping[str, object]  # titanite's, without their dashes


def read_json(path: Path) -> Json:
    document: Json = json.loads(path.read_text(encoding="utf-8"))
    return document


def read_lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path: Path, records: Iterable[Json]) -> None:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def exchange(question: str, answer: str, images: Iterable[str] = ()) -> list[Json]:
    """A user's turn, with any images before the question, and the assistant's."""
    parts = [{"type": "image", "image": image} for image in images]
    content = [*parts, {"type": "text", "text": question}] if parts else question
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


def command(binary: Path, verb: str, flags: Flags) -> list[str]:
    words = [str(binary.resolve()), verb, "--device", "cpu"]
    for name, value in flags.items():
        words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def train_command(binary: Path, flags: Flags) -> list[str]:
    """Trains as peers.reference does: in file order, at a constant rate."""
    return command(binary, "train", {"no-shuffle": True, "lr-schedule": "constant", "warmup-steps": 0, **flags})


def run(words: list[str]) -> str:
    """Returns the standard output, or ends this script with the program's error."""
    done = subprocess.run(words, capture_output=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)}\nended with status {done.returncode}:\n{done.stderr.decode(errors='replace')}")
    return done.stdout.decode(errors="replace")
