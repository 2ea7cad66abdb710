"""Has PEFT load titanite's adapters beside the merged models, and TensorBoard read its events."""

import argparse
import sys
import tempfile
from pathlib import Path

import peft
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from peers.case_recipes import FIXTURES
from peers.program import read_json, read_lines, run, train_command
from peers.reference import Encoder, load_model

TOLERANCE = 1e-4  # of the logits, as a share of what the adapter changes in them


def adapter_equals_merged(base: Path, out: Path) -> bool:
    original, merged = load_model(base / "model"), load_model(out / "model")
    adapted = peft.PeftModel.from_pretrained(load_model(base / "model"), out / "adapter")
    stored = peft.load_peft_weights(str(out / "adapter"))
    loaded = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    whole = stored.keys() == loaded.keys() and all(torch.equal(stored[name], loaded[name]) for name in stored)
    error = change = 0.0
    with torch.no_grad():
        for sample in Encoder(base / "model").read(base / "data.jsonl"):
            logits = adapted(**sample.inputs).logits
            error += torch.dist(logits, merged(**sample.inputs).logits).item()
            change += torch.dist(logits, original(**sample.inputs).logits).item()
    print(
        f"  PEFT loads {'all' if whole else 'NOT all'} of {len(stored)} matrices; against merged: {error / change:.1e}"
    )
    return whole and error <= TOLERANCE * change


def events_equal_metrics(out: Path) -> bool:
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    steps = read_lines(out / "metrics.jsonl")
    same = all(
        [(event.step, event.value) for event in events.Scalars(tag)]
        == [(step["step"], torch.tensor(step[key]).item()) for step in steps if key in step]
        for tag, key in (("train/loss", "loss"), ("train/lr", "lr"), ("eval/loss", "eval_loss"))
    )
    print(f"  TensorBoard reads {len(events.Tags()['scalars'])} curves: {'as' if same else 'NOT as'} in the metrics")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    binary = parser.parse_args().binary
    verdicts = []
    for case in sorted(FIXTURES.glob("tuned/lora*")):
        print(case.name, flush=True)
        expected = read_json(case / "expected.json")
        base = FIXTURES / expected["base"]
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "run"
            flags = {**expected["flags"], "model": base / "model", "data": base / "data.jsonl", "out": out}
            flags |= {"save-dtype": "fp32", "eval-data": base / "data.jsonl", "eval-every": 2}
            run(train_command(binary, flags))
            verdicts += [adapter_equals_merged(base, out), events_equal_metrics(out)]
    sys.exit(0 if verdicts and all(verdicts) else 1)


if __name__ == "__main__":
    main()
