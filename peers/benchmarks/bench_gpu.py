"""The GPU kit's other side: Qwen3-VL from scratch in transformers, in bf16, tuned as in bench_pytorch.py.

Besides, the samples wait on the device, micro-batches are as large as fits, and the patch embedding is a matrix
product. With --compile, each decoder layer and ViT block goes through torch.compile.
"""

import argparse
import gc
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import torch
import transformers

from peers.benchmarks.bench_pytorch import pack, packed_attention
from peers.program import Json, write_lines
from peers.reference import Encoder, Model, Sample, Trainer, batches

MOST_MICRO_TOKENS = 16384  # as in titanite


def check_ready(device: str) -> None:
    """Exits with the reason if this machine cannot run the benchmark."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU")
    if int(transformers.__version__.split(".")[0]) < 5:
        sys.exit(f"transformers {transformers.__version__} is older than 5")
    # These load lazily, and fail if a package that they need is missing.
    transformers.Qwen3VLForConditionalGeneration, transformers.Qwen3VLVideoProcessor()  # noqa: B018


def new_model(options: argparse.Namespace) -> Model:
    config = transformers.AutoConfig.from_pretrained(options.model)
    experts = "grouped_mm" if "moe" in config.model_type else "eager"
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa", experts_implementation=experts
        )
    transformers.AttentionInterface.register("packed", packed_attention)
    model.get_decoder().set_attn_implementation("packed")

    # The convolution covers each patch exactly once. cuDNN's kernels for such a one can take longer than the whole ViT.
    vision = model.model.visual
    projection = vision.patch_embed.proj
    vision.patch_embed.forward = lambda patches: torch.nn.functional.linear(
        patches, projection.weight.flatten(1), projection.bias
    )
    if options.compile:
        for layer in [*model.get_decoder().layers, *(block.mlp for block in vision.blocks)]:
            layer.compile()
    return model


def on_device(sample: Sample, device: str) -> Sample:
    """Each ViT block reads where the images end. Given that on the host, it need not wait for the device."""
    moved = {name: value.to(device) for name, value in sample.inputs.items() if torch.is_tensor(value)}
    ends = torch.nn.functional.pad(sample.inputs["image_grid_thw"].prod(1).cumsum(0), (1, 0))
    return Sample(sample.inputs | moved | {"image_cu_seqlens": ends}, sample.labels.to(device))


def train(options: argparse.Namespace, samples: list[Sample], micro_samples: int) -> list[Json]:
    flags = {name.replace("_", "-"): value for name, value in vars(options).items()}
    model = new_model(options)
    trainer = Trainer(model, flags | {"beta1": 0.9, "adam-eps": 1e-8, "grad-clip": 1})
    metrics = []
    for batch in batches(samples, flags):
        starts = range(0, len(batch), micro_samples)
        packs = [on_device(pack(model, batch[start : start + micro_samples]), options.device) for start in starts]
        began = time.perf_counter()
        step = trainer.step(packs)  # it ends by reading the gradient's norm, which waits for the device
        metrics.append({**step, "seconds": time.perf_counter() - began})
        print(metrics[-1], flush=True)
    return metrics


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind, names in (
        (Path, ("model", "data", "out")),
        (int, ("batch-size", "steps")),
        (float, ("lr", "beta2", "weight-decay")),
    ):
        for name in names:
            parser.add_argument(f"--{name}", type=kind, required=True, help="as in titanite")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    check_ready(options.device)
    wanted = ("torch", "transformers", "nvidia-cublas", "nvidia-cudnn-cu", "nvidia-nccl")
    print(*sorted(f"{each.name} {each.version}" for each in distributions() if each.name.startswith(wanted)), sep=", ")
    samples = Encoder(options.model).read(options.data)
    micro_samples = max(1, min(options.batch_size, MOST_MICRO_TOKENS // max(len(each.labels) for each in samples)))
    while True:
        print(f"{micro_samples} samples in a micro-batch", flush=True)
        try:
            metrics = train(options, samples, micro_samples)
            break
        except torch.OutOfMemoryError:
            if micro_samples == 1:
                raise
        micro_samples //= 2
        gc.collect()
        torch.cuda.empty_cache()
    options.out.mkdir(parents=True)
    write_lines(options.out / "metrics.jsonl", metrics)


if __name__ == "__main__":
    main()
