"""Checks the recipe that titanite gives for Parquet: the reference cases go into tables as the datasets library keeps
them, the command in the error converts those, and the tokens must be the cases' own."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

from peers.program import Json, read_json, read_lines, run

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"


def as_row(record: Json, folder: Path) -> Json:
    """A column has one type, so all content becomes parts. The images' bytes go into a column of their own."""
    images = []
    for message in record.get("messages", []):
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for part in message["content"]:
            if "image" in part:
                images.append({"bytes": (folder / part.pop("image")).read_bytes(), "path": None})
    return {"messages": record.get("messages"), "text": record.get("text"), "images": images}


def check(binary: Path, folder: Path, scratch: Path) -> None:
    rows = [as_row(record, folder) for record in read_lines(folder / "data.jsonl")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), scratch / "IN.parquet")
    inspect = [str(binary.resolve()), "inspect", "--json", "--model", str(folder / "model"), "--data"]
    refusal = subprocess.run([*inspect, str(scratch / "IN.parquet")], capture_output=True, text=True)
    if refusal.returncode != 2 or "python3 -c" not in refusal.stderr:
        sys.exit(f"{folder.name}: expected status 2 and a recipe, but got {refusal.returncode}: {refusal.stderr}")
    recipe = shlex.quote(sys.executable) + refusal.stderr.split("\npython3", 1)[1]
    subprocess.run(recipe, shell=True, cwd=scratch, check=True)

    samples = [json.loads(line) for line in run([*inspect, str(scratch / "OUT.jsonl")]).splitlines()]
    expected = read_json(folder / "expected.json")["samples"]
    for key in ("input_ids", "labels"):
        if [sample[key] for sample in samples] != [sample[key] for sample in expected]:
            sys.exit(f"{folder.name}: the converted table has other {key}")
    print(f"{folder.name}: {len(samples)} samples have the same tokens and labels after Parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    binary = parser.parse_args().binary
    for name in ("llama", "qwen3", "vl-dense", "vl-odd"):
        with tempfile.TemporaryDirectory() as scratch:
            check(binary, FIXTURES / name, Path(scratch))


if __name__ == "__main__":
    main()
