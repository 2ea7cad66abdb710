"""Writes the recommender's reference cases into tests/fixtures: tiny models, their data, and TorchRec's results.

python -m peers.make_recommender_cases
"""

import json
import random
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

from peers import recommender
from peers.program import Json, write_lines


@dataclass(frozen=True)
class Recipe:
    config: Json
    rows: list[int]
    samples: int
    flags: Json


RECIPES = {
    # Tables with one row, and with fewer than a job has ranks. The last batch is short, and clipping bites.
    "dlrm-cross": Recipe(
        {"embedding_dim": 6, "dense_layers": [9, 6], "over_layers": [12, 7, 1], "interaction": "cross"}
        | {"cross_layers": 3, "cross_rank": 5},
        [1, 2, 300, 7, 41],
        69,
        {"lr": 0.05, "batch-size": 32, "epochs": 2, "table-optimizer": "adagrad", "grad-clip": 0.1},
    ),
    # Fewer columns, and fewer samples in a batch, than a job has ranks.
    "dlrm-narrow": Recipe(
        {"embedding_dim": 2, "dense_layers": [8, 2], "over_layers": [8, 1], "interaction": "dot"},
        [5, 20, 2],
        13,
        {"lr": 0.05, "batch-size": 2, "epochs": 1, "table-optimizer": "rowwise-adagrad", "grad-clip": 0.5},
    ),
}
DENSE_FEATURES = 3
EPS = 1e-4  # as the default would let rounding decide the sign of a first step


def make_records(recipe: Recipe) -> list[Json]:
    """Half the ids are of one hot row. Some bags are empty, as is all of one sample, and some samples are twins."""
    draw = random.Random(0)

    def bag(rows: int) -> list[int]:
        return [rows - 1 if draw.random() < 0.5 else draw.randrange(rows) for _ in range(draw.choice([0, 1, 1, 2, 6]))]

    records: list[Json] = [
        {
            "label": draw.randrange(2),
            "dense": [round(draw.gauss(0, 1), 3) for _ in range(DENSE_FEATURES)],
            "sparse": [bag(rows) for rows in recipe.rows],
        }
        for _ in range(recipe.samples)
    ]
    records[2]["sparse"] = [[] for _ in recipe.rows]
    for twin in range(3, recipe.samples, 4):
        records[twin] = records[0] | {"label": twin // 4 % 2}
    return records


def write_case(folder: Path, recipe: Recipe) -> None:
    tables = [{"name": f"t_cat_{number}", "rows": rows} for number, rows in enumerate(recipe.rows)]
    config = {"model_type": "dlrm", "dense_features": DENSE_FEATURES, "tables": tables, **recipe.config}
    records, flags = make_records(recipe), recipe.flags
    torch.manual_seed(1)
    model = recommender.build(config)
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(model.state_dict(), folder / "model/model.safetensors")
    write_lines(folder / "data.jsonl", records)
    scores = recommender.score(model, recommender.make_batch(config, records))

    # Unsharded, the tables have whole gradients, which can be clipped.
    dense = [value for name, value in model.named_parameters() if "sparse_arch" not in name]
    optimizers = [
        torch.optim.Adagrad(dense, lr=flags["lr"], eps=EPS),
        recommender.TABLE_OPTIMIZERS[flags["table-optimizer"]](model.sparse_arch.parameters(), lr=flags["lr"], eps=EPS),
    ]
    steps: list[Json] = []
    for batch in recommender.make_batches(config, records, flags["batch-size"], flags["epochs"]):
        model.zero_grad()
        loss = batch.loss(model)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), flags["grad-clip"])
        for optimizer in optimizers:
            optimizer.step()
        counts = {"tokens": len(batch.sparse.values()), "label_tokens": len(batch.labels)}
        steps.append({"step": len(steps) + 1, "loss": loss.item(), "grad_norm": norm.item(), **counts})
    save_file(model.state_dict(), folder / "expected.safetensors")
    expected = {
        "flags": flags | {"adagrad-eps": EPS},
        "steps": steps,
        "eval": scores,
        "tolerance": {"loss": 6e-6, "grad_norm": 4e-5, "update": 2e-5},
        "made_with": {name: version(name) for name in ("torch", "torchrec")},
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    for case, its_recipe in RECIPES.items():
        write_case(Path("tests/fixtures") / case, its_recipe)
