"""Writes tests/fixtures/dpo-vl: pairs with images, and what TRL's DPOTrainer makes of them."""

import shutil
import tempfile
from pathlib import Path
from random import Random

import torch
import transformers
import trl
from safetensors.torch import save_file
from transformers.image_utils import load_image

from peers.make_cases import write_expected
from peers.program import Json, write_lines
from peers.reference import load_model
from peers.trl_dpo import make_trainer

FIXTURES = Path("tests/fixtures")
CASE = FIXTURES / "dpo-vl"
FLAGS = {"lr": 0.001, "beta1": 0.9, "beta2": 0.95, "adam-eps": 0.0001, "weight-decay": 0.1, "grad-clip": 0.5}
FLAGS |= {"batch-size": 6, "steps": 3, "dpo-beta": 0.2}
TOLERANCE = {"loss": 2e-5, "grad_norm": 4e-5, "update": 2e-4}
WORDS = "red green blue small large circle square line left right above below two three dark bright"
PICTURES = 10


def make_pairs(random: Random) -> list[Json]:
    """As TRL keeps them: a part marks each image's place, and a list has the files."""

    def turn(role: str, images: int = 0) -> Json:
        text = " ".join(random.choices(WORDS.split(), k=random.randint(1, 9)))
        parts = [{"type": "image", "text": None}] * images + [{"type": "text", "text": text}]
        return {"role": role, "content": parts}

    pairs = []
    for index in range(18):
        counts = [[1], [2], [0], [1, 1], [0, 1]][index % 5]  # in each question
        prompt = [each for count in counts for each in (turn("user", count), turn("assistant"))][:-1]
        images = [f"images/{random.randrange(PICTURES):02}.png" for _ in range(sum(counts))]
        pairs.append(
            {"prompt": prompt, "chosen": [turn("assistant")], "rejected": [turn("assistant")], "images": images}
        )
    return pairs


def main() -> None:
    shutil.rmtree(CASE, ignore_errors=True)
    shutil.copytree(FIXTURES / "vl-video/model", CASE / "model")
    (CASE / "images").mkdir()
    for number in range(PICTURES):
        shutil.copy(FIXTURES / f"vl-dense/images/{number:02}.png", CASE / "images")
    pairs = make_pairs(Random(0))
    write_lines(CASE / "data.jsonl", pairs)

    model, reference = load_model(CASE / "model"), load_model(CASE / "model")
    processor = transformers.AutoProcessor.from_pretrained(CASE / "model")
    loaded = [pair | {"images": [load_image(str(CASE / name)) for name in pair["images"]]} for pair in pairs]
    counts = []
    with tempfile.TemporaryDirectory() as work:
        trainer, log = make_trainer(model, reference, processor, loaded, FLAGS, Path(work))
        collate = trainer.data_collator

        def without_last_newline(examples: list[Json]) -> object:
            """TRL also scores the newline that follows an answer's end marker, which no model is asked to write."""
            batch = collate(examples)
            lengths = batch["attention_mask"].sum(dim=1)
            batch["completion_mask"][torch.arange(len(lengths)), lengths - 1] = 0
            counts.append({"tokens": int(lengths.sum()), "label_tokens": int(batch["completion_mask"].sum())})
            return batch

        trainer.data_collator = without_last_newline
        trainer.train()

    steps = [
        {key: step[key] for key in step if key != "seconds"} | count
        for step, count in zip(log.steps, counts, strict=True)
    ]
    made_with = {library.__name__: library.__version__ for library in (torch, transformers, trl)}
    expected = {"flags": FLAGS | {"loss": "dpo"}, "steps": steps, "tolerance": TOLERANCE, "made_with": made_with}
    write_expected(CASE / "expected.json", expected)
    save_file({name: weight.detach() for name, weight in model.named_parameters()}, CASE / "expected.safetensors")


if __name__ == "__main__":
    main()
