"""TorchRec's DLRM and DLRM-DCNv2, from titanite's config.json and records."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchrec
from safetensors.torch import load_file
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRM_DCN
from torchrec.optim import RowWiseAdagrad

from peers.program import Json, read_json

logging.getLogger("torchrec").setLevel(logging.ERROR)  # its planner warns of things that concern large clusters

TABLE_OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "rowwise-adagrad": RowWiseAdagrad}


@dataclass(frozen=True)
class Batch:
    dense: Any
    sparse: Any
    labels: Any

    def logits(self, model: Any) -> Any:  # noqa: ANN401
        return model(self.dense, self.sparse).squeeze(-1)

    def loss(self, model: Any) -> Any:  # noqa: ANN401
        logits = self.logits(model)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, self.labels.to(logits.dtype))


def build(config: Json, device: str = "cpu") -> Any:  # noqa: ANN401
    tables = [
        torchrec.EmbeddingBagConfig(
            name=table["name"],
            embedding_dim=config["embedding_dim"],
            num_embeddings=table["rows"],
            feature_names=[table["name"]],
        )
        for table in config["tables"]
    ]
    shared = {
        "embedding_bag_collection": torchrec.EmbeddingBagCollection(tables, device=torch.device(device)),
        "dense_in_features": config["dense_features"],
        "dense_arch_layer_sizes": config["dense_layers"],
        "over_arch_layer_sizes": config["over_layers"],
    }
    if config["interaction"] == "dot":
        return DLRM(**shared)
    return DLRM_DCN(**shared, dcn_num_layers=config["cross_layers"], dcn_low_rank_dim=config["cross_rank"])


def read_weights(folder: Path) -> Json:
    return {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}


def load(folder: Path) -> Any:  # noqa: ANN401
    """Fails on any missing or unexpected tensor."""
    model = build(read_json(folder / "config.json"))
    model.load_state_dict(read_weights(folder), strict=True)
    return model


def make_batch(config: Json, records: Sequence[Json]) -> Batch:
    bags = [record["sparse"][table] for table in range(len(config["tables"])) for record in records]
    sparse = torchrec.KeyedJaggedTensor.from_lengths_sync(
        keys=[table["name"] for table in config["tables"]],
        values=torch.tensor([row for bag in bags for row in bag], dtype=torch.int64),
        lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
    )
    dense = torch.tensor([record["dense"] for record in records], dtype=torch.float32)
    return Batch(dense, sparse, torch.tensor([record["label"] for record in records]))


def make_batches(config: Json, records: list[Json], size: int, epochs: int = 1) -> Iterator[Batch]:
    """In file order. As in titanite, one pass runs on into the next, and only the last batch may be short."""
    stream = records * epochs
    return (make_batch(config, stream[first : first + size]) for first in range(0, len(stream), size))


def score(model: Any, batch: Batch) -> Json:  # noqa: ANN401
    """The loss, and the AUC by its definition: every positive against every negative."""
    with torch.no_grad():
        logits = batch.logits(model)
        positives, negatives = logits[batch.labels == 1, None], logits[batch.labels == 0]
        wins = int((positives > negatives).sum()) + int((positives == negatives).sum()) / 2
        return {"auc": wins / (len(positives) * len(negatives)), "loss": float(batch.loss(model))}


class FusedTrainer:
    """TorchRec at its fastest: DistributedModelParallel, with the update fused into the backward of the tables."""

    def __init__(self, config: Json, lr: float, eps: float = 1e-8, weights: Json | None = None) -> None:
        if not torch.distributed.is_initialized():
            store = torch.distributed.FileStore(f"{tempfile.mkdtemp()}/store", 1)
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        model = build(config, "meta")
        _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": lr, "eps": eps})
        fused = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
        planner = EmbeddingShardingPlanner(
            Topology(world_size=1, compute_device="cpu"),
            constraints={table["name"]: fused for table in config["tables"]},
        )
        sharders = [EmbeddingBagCollectionSharder()]
        self.model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=planner.plan(model, sharders), sharders=sharders
        )
        if weights is not None:  # only now, since sharding draws the tables afresh
            with torch.no_grad():
                for name, tensor in self.model.state_dict().items():
                    (tensor.local_tensor() if hasattr(tensor, "local_tensor") else tensor).copy_(weights[name])
        dense = [value for name, value in self.model.named_parameters() if "sparse_arch" not in name]
        self.optimizer = torch.optim.Adagrad(dense, lr=lr, eps=eps)

    def step(self, batch: Batch) -> float:
        self.optimizer.zero_grad()
        loss = batch.loss(self.model)
        loss.backward()
        self.optimizer.step()
        return float(loss.detach())
