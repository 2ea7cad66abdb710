"""The benchmark's other side: transformers in eager PyTorch, tuned. It takes titanite's flags and writes its metrics.

A step's samples are packed without padding, and logits are computed for supervised tokens only. Attention is sdpa,
experts are grouped_mm, and AdamW is fused. In bf16 the model is a bf16 copy of float32 masters, which is as fast as
autocast, and covers the experts too. Tokenizing and decoding images are not timed, as if a loader had cores of its own.
A delta net would carry its state from one packed sample into the next, so such a model takes them one at a time.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from peers.program import read_json, write_lines
from peers.reference import Encoder, Model, Sample, Trainer, batches, load_model


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    sample_lengths: list[int],
    **options: object,
) -> tuple[torch.Tensor, None]:
    """One causal sdpa for each sample. With transformers' mask for packed samples, sdpa would score every pair."""
    pieces = zip(*(tensor.split(sample_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, *piece, None, **options)[0] for piece in pieces], dim=1), None


def pack(model: Model, samples: list[Sample]) -> Sample:
    def joined(name: str, dim: int) -> torch.Tensor:
        return torch.cat([sample.inputs[name] for sample in samples], dim)

    lengths = [len(sample.labels) for sample in samples]
    inputs = {"input_ids": joined("input_ids", 1), "sample_lengths": lengths}
    if "pixel_values" in samples[0].inputs:
        inputs |= {name: joined(name, 0) for name in ("pixel_values", "image_grid_thw")}
        inputs["position_ids"] = torch.cat([model.model.get_rope_index(**each.inputs)[0] for each in samples], dim=2)
    else:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    return Sample(inputs, torch.cat([sample.labels for sample in samples]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flags", type=json.loads, help="a JSON object")
    flags = parser.parse_args().flags
    folder, out = Path(flags["model"]), Path(flags["out"])
    torch.set_num_threads(flags["threads"])

    experts = "grouped_mm" if "moe" in read_json(folder / "config.json")["model_type"] else "eager"
    model = load_model(folder, {"fp32": torch.float32, "bf16": torch.bfloat16}[flags["dtype"]], experts)
    steps = batches(Encoder(folder).read(Path(flags["data"])), flags)
    if "linear_attention" not in getattr(model.config, "layer_types", ()):
        transformers.AttentionInterface.register("packed", packed_attention)
        model.get_decoder().set_attn_implementation("packed")
        steps = [[pack(model, batch)] for batch in steps]

    trainer = Trainer(model, flags)
    metrics = []
    for samples in steps:
        start = time.perf_counter()
        step = trainer.step(samples)
        metrics.append({**step, "seconds": time.perf_counter() - start})
    out.mkdir(parents=True)
    write_lines(out / "metrics.jsonl", metrics)


if __name__ == "__main__":
    main()
