"""Sets the MovieLens example beside TorchRec. Run `make demo-recommender` first.

TorchRec loads the saved weights, and must score them as titanite does. Then it trains on the same batches from the same
first weights, and must reach the same AUC. Last, each trains from first weights of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile
import tomllib
from pathlib import Path

import torch

from peers import recommender
from peers.program import Json, command, read_json, read_lines, run

SEEDS = range(5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--demo", type=Path, default=Path("build/movielens"))
    options = parser.parse_args()
    demo = options.demo
    config, flags = read_json(demo / "model/config.json"), tomllib.loads((demo / "run/config.toml").read_text())
    test = recommender.make_batch(config, read_lines(demo / "test.jsonl"))
    records = read_lines(demo / "train.jsonl")
    batches = list(recommender.make_batches(config, records, flags["batch-size"], flags["epochs"]))

    def our_scores(model: Path) -> Json:
        words = command(options.binary, "eval", {"model": model, "data": demo / "test.jsonl", "json": True})
        scores: Json = json.loads(run(words))
        return scores

    def our_model(out: Path, changes: Json) -> Path:
        run(command(options.binary, "train", {"config": demo / "run/config.toml", "out": out, **changes}))
        return out / "model"

    def their_auc(seed: int, weights: Json | None = None) -> float:
        torch.manual_seed(seed)
        trainer = recommender.FusedTrainer(config, flags["lr"], flags["adagrad-eps"], weights)
        for batch in batches:
            trainer.step(batch)
        return float(recommender.score(trainer.model, test)["auc"])

    ours, loaded = our_scores(demo / "run/model"), recommender.score(recommender.load(demo / "run/model"), test)
    for key in ("loss", "auc"):
        print(f"the saved weights' {key}: {ours[key]:.6f} in titanite, {loaded[key]:.6f} in TorchRec")
    with tempfile.TemporaryDirectory() as scratch:
        first = our_model(Path(scratch) / "first", {"steps": 1, "lr": 0})
        theirs = their_auc(0, recommender.read_weights(first))
        print(f"AUC from the same first weights: {ours['auc']:.4f} in titanite, {theirs:.4f} in TorchRec")
        by_seed = {
            "titanite": [our_scores(our_model(Path(scratch) / str(seed), {"seed": seed}))["auc"] for seed in SEEDS],
            "TorchRec": [their_auc(seed) for seed in SEEDS],
        }
    for name, aucs in by_seed.items():
        print(f"AUC of {name} over {len(aucs)} seeds: {statistics.mean(aucs):.4f} ± {statistics.stdev(aucs):.4f}")
    if any(abs(ours[key] - loaded[key]) > 1e-5 for key in ("loss", "auc")) or abs(ours["auc"] - theirs) > 0.002:
        sys.exit("titanite and TorchRec differ")


if __name__ == "__main__":
    main()
