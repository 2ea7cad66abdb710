"""transformers' side of bench_data.py, on one thread. Prints one JSON object."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from transformers.image_utils import load_image

from peers.make_images import picture
from peers.parity import TEXT_MODELS
from peers.program import Json, read_lines


def least_seconds(work: Callable[[], object], rounds: int) -> float:
    seconds = []
    for _ in range(rounds):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return min(seconds)


def time_text(folder: str, data: str, rounds: str) -> Json:
    """By the quickest way that it has: the Rust tokenizer on a batch, with no offsets and no Python lists."""
    backend = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    texts = [line["text"] for line in read_lines(Path(data))]
    seconds = least_seconds(lambda: backend.encode_batch_fast(texts), int(rounds))
    return {"seconds": seconds, "checksum": sum(sum(each.ids) for each in backend.encode_batch_fast(texts))}


def time_chats(folder: str, data: str, rounds: str) -> Json:
    """One call for the whole batch, which is quicker than one for each chat. It makes no labels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [line["messages"] for line in read_lines(Path(data))]

    def encode() -> list[list[int]]:
        ids: list[list[int]] = tokenizer.apply_chat_template(chats, return_dict=False)
        return ids

    return {"checksum": sum(map(sum, encode())), "seconds": least_seconds(encode, int(rounds))}


def write_parquet(lines: str, table: str) -> Json:
    datasets.Dataset.from_list(read_lines(Path(lines))).to_parquet(table)
    return {}


def time_image(folder: str, photo: str, *numbers: str) -> Json:
    """Writes the photo too. titanite leaves scaling the colours to the device, so that is turned off here."""
    width, height, max_pixels, count, rounds = map(int, numbers)
    random = np.random.default_rng(0)
    grainy = np.asarray(picture(random, width, height)) + random.normal(0, 6, (height, width, 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(photo, quality=90)
    size = {"shortest_edge": 65536, "longest_edge": max_pixels}
    processor = transformers.AutoImageProcessor.from_pretrained(folder, size=size, do_rescale=False, do_normalize=False)

    def prepare() -> list[int]:
        for _ in range(count):
            grid: list[int] = processor(load_image(photo), return_tensors="pt")["image_grid_thw"][0, 1:].tolist()
        return grid

    return {"grid": prepare(), "seconds": least_seconds(prepare, rounds)}


def download_tokenizer() -> Json:
    for name in TEXT_MODELS:
        with suppress(OSError, EntryNotFoundError):
            return {"folder": snapshot_download(name, allow_patterns="*.json", ignore_patterns="*/*")}
    sys.exit("no tokenizer could be downloaded; pass --tokenizer DIR")


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    jobs: dict[str, Callable[..., Json]] = {
        "text": time_text,
        "chats": time_chats,
        "image": time_image,
        "parquet": write_parquet,
        "download": download_tokenizer,
    }
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))


if __name__ == "__main__":
    main()
