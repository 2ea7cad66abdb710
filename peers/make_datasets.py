"""Writes tests/fixtures/datasets: chats with pictures and tools, as the datasets library and pyarrow store them."""

import shutil
from pathlib import Path

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet

from peers.program import Json, exchange, write_lines

OUT = Path("tests/fixtures/datasets")
IMAGES = ["../images/rgb-8.png", "../images/exif-6.jpg", "../images/lossy.webp"]


def chat(number: int) -> Json:
    """Each has a tool with other keys than the others', so the columns get nulls."""
    kind, value = [("string", "é"), ("integer", 7), ("boolean", True)][number]
    parameters = {"type": "object", "properties": {f"of_{kind}": {"type": kind}}}
    question, answer = exchange("<image>" * number + f"Question {number}?", f"Answer {number}.")
    answer["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": {f"of_{kind}": value}}}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return {"messages": [question, answer], "tools": tools, "images": IMAGES[:number], "score": number / 2}


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    chats = [chat(number) for number in range(3)]
    write_lines(OUT / "plain.jsonl", chats)
    for each in chats:
        each["images"] = [{"bytes": (OUT / name).read_bytes(), "path": Path(name).name} for name in each["images"]]
    table = pyarrow.Table.from_pylist(chats)
    dataset = datasets.Dataset(table).cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(OUT / "hub.parquet", batch_size=2)
    datasets.DatasetDict({"train": dataset, "test": dataset.select([0])}).save_to_disk(OUT / "saved")
    pyarrow.feather.write_feather(table, OUT / "table.feather", compression="lz4")
    paths = pyarrow.array([[{"bytes": None, "path": name} for name in IMAGES[:number]] for number in range(3)])
    with_paths = table.set_column(2, "images", paths)
    pyarrow.parquet.write_table(with_paths, OUT / "paths.parquet", compression="zstd", write_page_checksum=True)


if __name__ == "__main__":
    main()
