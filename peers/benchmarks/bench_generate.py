"""Times `generate --data` on 64 questions beside one batch of transformers on tuned PyTorch. Loading is not timed."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from peers.benchmarks.bench import pytorch_environment
from peers.benchmarks.bench_dpo import parse_options
from peers.benchmarks.bench_run import WORK
from peers.program import Json, command, write_lines

LEAST_RATIO = 1.5
NEW_TOKENS = 48
THINGS = ["the moon", "a volcano", "bread", "an electric motor", "chess", "the Roman Empire", "a violin", "rain"]
FORMS = [
    "What is {}?",
    "Describe {} in one sentence.",
    "Give three facts about {}.",
    "Write a short poem about {}.",
    "Explain {} to a child of six who has never heard of it.",
    "I have to give a talk tomorrow on {}. What should I say first, and why?",
    "Name one thing that people often get wrong about {}.",
    "Why might someone want to study {}?",
]
QUESTIONS = [form.format(thing) for thing in THINGS for form in FORMS]


def compare(binary: Path, flags: Json) -> float:
    """Prints a row, and returns its ratio."""
    ours = subprocess.run(command(binary, "generate", flags), capture_output=True, check=True)
    seconds = float(re.findall(r"answered .* in (\S+) s", ours.stderr.decode())[0])
    answers = [json.loads(line)["prediction"] for line in ours.stdout.splitlines()]
    words = [sys.executable, "-m", "peers.benchmarks.bench_generate_transformers", json.dumps(flags)]
    theirs = json.loads(subprocess.check_output(words, env=os.environ | pytorch_environment()))
    equal = sum(a == b for a, b in zip(answers, theirs["answers"], strict=True))
    ratio = float(theirs["seconds"]) / seconds
    print(f"| {flags['dtype']} | {seconds:.2f} | {theirs['seconds']:.2f} | {ratio:.2f} | {equal} |", flush=True)
    return ratio


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    data = WORK / "questions.jsonl"
    write_lines(data, ({"prompt": question} for question in QUESTIONS))
    flags = {"model": options.model, "data": str(data), "threads": options.threads}
    flags |= {"batch-size": len(QUESTIONS), "max-new-tokens": NEW_TOKENS}
    print("| type | titanite, s | transformers, s | ratio | equal answers |\n|---|---|---|---|---|")
    ratios = [compare(options.binary, flags | {"dtype": dtype}) for dtype in options.dtype]
    if min(ratios) < LEAST_RATIO:
        sys.exit(f"generate --data must be {LEAST_RATIO} times as fast as transformers")


if __name__ == "__main__":
    main()
