"""Compares titanite with transformers on published models: fine-tuning a text model, and asking a vision model."""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from peers.program import Json, command, exchange, read_lines, run, train_command, write_lines
from peers.reference import Encoder, greedy, load_model, summed_loss, train

WORK = Path("build/parity")
TEXT_MODELS = ["Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"]
VISION_MODELS = ["Qwen/Qwen3-VL-2B-Instruct"]
LOSS_TOLERANCE = 1e-4  # absolute
ANSWER_TOKENS = 32
FLAGS = {"lr": 2e-5, "beta1": 0.9, "beta2": 0.95, "adam-eps": 1e-8, "weight-decay": 0.1, "grad-clip": 1}
FLAGS |= {"batch-size": 3, "steps": 4}
CHATS = [
    exchange("What is titanite?", "A mineral: calcium titanium silicate, CaTiSiO₅. It is also called sphene."),
    [{"role": "system", "content": "Answer in one word."}, *exchange("How hard is quartz?", "Seven.")],
    exchange("What is 17 × 23?", "17 × 23 = 391.") + exchange("And halved?", "195.5, as 391 is odd."),
    exchange("Square a number in Python.", "```python\ndef square(x):\n    return x * x\n```"),
    exchange("Translate “the stone is green”.", "French: la pierre est verte.\nChinese: 石头是绿色的。"),
    exchange("Why does a gem sparkle?", "It bends each colour by a different angle, so white light fans out. 💎"),
]


def fetch(names: Sequence[str]) -> tuple[str, Path] | None:
    """The first of these folders or hub names that can be had."""
    for name in names:
        if Path(name).is_dir():
            return name, Path(name)
        try:
            patterns = ["*.json", "*.jinja", "*.txt", "*.safetensors"]
            return name, Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        except (OSError, EntryNotFoundError) as error:
            print(f"{name} could not be had: {str(error).strip().splitlines()[0]}")
    return None


def same_loss(label: str, ours: Json, theirs: Json) -> bool:
    difference = abs(ours["loss"] - theirs["loss"])
    print(
        f"  {label}: titanite {ours['loss']:.6f} over {ours['label_tokens']} tokens, "
        f"transformers {theirs['loss']:.6f} over {theirs['label_tokens']}, difference {difference:.1e}"
    )
    return bool(difference <= LOSS_TOLERANCE and ours["label_tokens"] == theirs["label_tokens"])


def same_answer(binary: Path, folder: Path, prompt: str, image: Path | None = None) -> bool:
    flags = {"model": folder, "prompt": prompt, "max-new-tokens": ANSWER_TOKENS, "dtype": "fp32"}
    ours = run(command(binary, "generate", {**flags, "image": image} if image else flags)).removesuffix("\n")
    encoder = Encoder(folder)
    ids, _ = greedy(load_model(folder), encoder.prompt(prompt, [str(image)] if image else [], Path()), ANSWER_TOKENS)
    theirs = encoder.tokenizer.decode(ids, skip_special_tokens=True)
    print(f"  {prompt}\n    titanite:     {ours!r}\n    transformers: {theirs!r}")
    return bool(ours == theirs)


def compare_fine_tuning(binary: Path, folder: Path) -> bool:
    data, out = WORK / "chats.jsonl", WORK / "run"
    write_lines(data, ({"messages": messages} for messages in CHATS))
    shutil.rmtree(out, ignore_errors=True)
    run(train_command(binary, {**FLAGS, "model": folder, "data": data, "out": out, "dtype": "fp32"}))
    steps = zip(
        read_lines(out / "metrics.jsonl"), train(load_model(folder), Encoder(folder).read(data), FLAGS), strict=True
    )
    agreed = [same_loss(f"step {theirs['step']}", ours, theirs) for ours, theirs in steps]
    return same_answer(binary, out / "model", "Tell me about titanite.") and all(agreed)


def compare_on_photo(binary: Path, folder: Path, photo: Path) -> bool:
    data, question = WORK / "photo.jsonl", "Describe this picture."
    chat = exchange(question, "A woman in a naval uniform and glasses, before a flag.", [str(photo.resolve())])
    write_lines(data, [{"messages": chat}])
    ours = json.loads(run(command(binary, "eval", {"model": folder, "data": data, "dtype": "fp32", "json": True})))
    (sample,) = Encoder(folder).read(data)
    with torch.no_grad():
        loss = summed_loss(load_model(folder), sample).item() / sample.label_tokens()
    agreed = same_loss("eval", ours, {"loss": loss, "label_tokens": sample.label_tokens()})
    return same_answer(binary, folder, question, photo) and agreed


def parse_options() -> argparse.Namespace:
    portrait = distribution("matplotlib").locate_file("matplotlib/mpl-data/sample_data/grace_hopper.jpg")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("titanite"), help="the program")
    parser.add_argument(
        "--text-model", nargs="*", default=TEXT_MODELS, help="ChatML folders or hub names, to try in turn"
    )
    parser.add_argument("--vision-model", nargs="*", default=VISION_MODELS, help="likewise, for the photo")
    parser.add_argument("--photo", type=Path, default=portrait, help="JPEG, PNG or WebP")
    options = parser.parse_args()
    if not options.binary.is_file():
        parser.error(f"{options.binary} does not exist; run make")
    return options


def main() -> None:
    options = parse_options()
    WORK.mkdir(parents=True, exist_ok=True)
    verdicts = []
    if found := fetch(options.text_model):
        print(f"Fine-tuning {found[0]}", flush=True)
        verdicts.append((found[0], compare_fine_tuning(options.binary, found[1])))
    if found := fetch(options.vision_model):
        print(f"Showing {options.photo.name} to {found[0]}", flush=True)
        verdicts.append((found[0], compare_on_photo(options.binary, found[1], options.photo)))
    if not verdicts:
        sys.exit("No model could be had. Check the network, or name a folder with --text-model or --vision-model.")
    for name, agreed in verdicts:
        print(f"{name}: {'agrees with' if agreed else 'DIFFERS from'} transformers")
    sys.exit(0 if all(agreed for _, agreed in verdicts) else 1)


if __name__ == "__main__":
    main()
