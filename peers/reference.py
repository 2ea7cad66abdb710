"""What titanite must equal: samples, a training step and a greedy answer, all from transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from transformers.image_utils import load_image
from transformers.video_utils import VideoMetadata, load_video

from peers.optimizers import Muon, is_for_muon
from peers.program import Json, exchange, read_json, read_lines

NO_LABEL = -100
Model: TypeAlias = transformers.PreTrainedModel

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass
class Sample:
    inputs: dict[str, Any]  # the model's arguments, as a batch of one
    labels: torch.Tensor  # the token itself where it is supervised, else NO_LABEL

    def label_tokens(self) -> int:
        return int((self.labels != NO_LABEL).sum())


def has_vision(folder: Path) -> bool:
    return "vision_config" in read_json(folder / "config.json")


def load_model(folder: Path, dtype: torch.dtype = torch.float32, experts: str = "eager") -> Model:
    """Fails unless the folder holds exactly the tensors that the model wants."""
    auto = transformers.AutoModelForImageTextToText if has_vision(folder) else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa", experts_implementation=experts, output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{folder} does not load cleanly: {report}")
    return model


class Encoder:
    """Turns lines of data into samples, by the folder's own template, tokenizer and processors."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = transformers.AutoProcessor.from_pretrained(folder) if has_vision(folder) else self.tokenizer

    def read(self, data: Path) -> list[Sample]:
        return [
            self.chat(line["messages"], data.parent, line.get("tools"))
            if "messages" in line
            else self.text(line["text"])
            for line in read_lines(data)
        ]

    def text(self, text: str) -> Sample:
        ids = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        return Sample({"input_ids": torch.tensor([ids])}, torch.tensor([NO_LABEL, *ids[1:]]))

    def chat(self, messages: list[Json], media: Path, tools: list[Json] | None = None) -> Sample:
        """Supervises from each ChatML assistant header to its end marker, so the text must not hold such markers."""
        inputs = self.render(messages, media, prompt=False, tools=tools)
        ids = inputs["input_ids"][0].tolist()
        header = self.tokenizer.encode("<|im_start|>assistant\n")
        end_marker = self.tokenizer.convert_tokens_to_ids("<|im_end|>")
        labels = [NO_LABEL] * len(ids)
        for start in range(len(header), len(ids)):
            if ids[start - len(header) : start] == header:
                stop = ids.index(end_marker, start) + 1
                labels[start:stop] = ids[start:stop]
        return Sample(inputs, torch.tensor(labels))

    def prompt(self, text: str, images: Sequence[str], media: Path) -> dict[str, Any]:
        if self.tokenizer.chat_template is None:
            return {"input_ids": torch.tensor([self.tokenizer.encode(text)])}
        return self.render(exchange(text, "", images)[:1], media, prompt=True)

    def render(
        self, messages: list[Json], media: Path, prompt: bool, tools: list[Json] | None = None
    ) -> dict[str, Any]:
        template = self.processor.chat_template or self.tokenizer.chat_template
        text = self.tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=prompt
        )
        parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
        # Given a path rather than an image, the processor would ignore the EXIF orientation.
        images = [load_image(str(media / part["image"])) for part in parts if part["type"] == "image"]
        pictures: dict[str, Any] = {"images": images} if images else {}
        if videos := [self.video(part, media) for part in parts if part["type"] == "video"]:
            frames, metadata = map(list, zip(*videos, strict=True))
            pictures |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
        inputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **pictures)
        return {name: value for name, value in inputs.items() if name not in ("attention_mask", "video_metadata")}

    def video(self, part: Json, media: Path) -> tuple[Any, Any]:
        """A file's sampled frames or all of a list's, and their metadata."""
        rate = part.get("sample_fps", part.get("fps"))
        rate = rate and float(rate)
        if isinstance(part["video"], str):
            choose = partial(self.processor.video_processor.sample_frames, fps=rate)
            frames, metadata = load_video(str(media / part["video"]), backend="pyav", sample_indices_fn=choose)
            return frames, metadata
        frames = [load_image(str(media / path)) for path in part["video"]]
        return frames, VideoMetadata(len(frames), fps=rate, frames_indices=list(range(len(frames))))


def summed_loss(model: Model, sample: Sample) -> torch.Tensor:
    """The cross-entropy of the supervised tokens. Only their logits are computed."""
    rows = (sample.labels[1:] != NO_LABEL).nonzero()[:, 0]
    logits = model(**sample.inputs, logits_to_keep=rows, use_cache=False).logits.squeeze(0)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(logits, sample.labels[rows + 1], reduction="sum")


class Trainer:
    """An optimizer, by default AdamW, with clipping. A model in bf16 gets float32 master weights."""

    def __init__(self, model: Model, flags: Json, lr_scales: Mapping[torch.nn.Parameter, float] = {}) -> None:
        self.model = model.train()
        self.clip = flags["grad-clip"]
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.mixed = model.dtype == torch.bfloat16
        self.masters = [weight.detach().float() for weight in self.weights] if self.mixed else self.weights
        kind = flags.get("optimizer", "adamw")
        names = {weight: name for name, weight in model.named_parameters()}
        self.optimizers: list[Any] = []
        alike: dict[tuple[float, float], list[torch.Tensor]] = {}
        for weight, master in zip(self.weights, self.masters, strict=True):
            lr, decay = flags["lr"] * lr_scales.get(weight, 1), flags["weight-decay"] if master.ndim >= 2 else 0.0
            if kind == "muon" and is_for_muon(names[weight], master):
                self.optimizers.append(Muon(names[weight], master, lr, decay, flags.get("muon-momentum", 0.95)))
            else:
                alike.setdefault((lr, decay), []).append(master)
        groups = [{"params": masters, "lr": lr, "weight_decay": decay} for (lr, decay), masters in alike.items()]
        if kind == "adagrad":
            self.optimizers.append(torch.optim.Adagrad(groups, eps=flags.get("adagrad-eps", 1e-8)))
        elif groups:
            betas = (flags["beta1"], flags["beta2"])
            self.optimizers.append(torch.optim.AdamW(groups, betas=betas, eps=flags["adam-eps"], fused=True))

    def step(self, samples: Sequence[Sample]) -> Json:
        label_tokens = sum(sample.label_tokens() for sample in samples)
        loss = 0.0
        for sample in samples:
            part = summed_loss(self.model, sample)
            if part.requires_grad:  # not if only the ViT is trained, and the sample has no image
                (part / label_tokens).backward()
            loss += part.item() / label_tokens
        grad_norm = self.update()
        tokens = sum(len(sample.labels) for sample in samples)
        return {"loss": loss, "grad_norm": grad_norm, "tokens": tokens, "label_tokens": label_tokens}

    def update(self) -> float:
        for weight, master in zip(self.weights, self.masters, strict=True):
            # PyTorch would skip a parameter that the step did not use.
            gradient = torch.zeros_like(master) if weight.grad is None else weight.grad.to(master.dtype)
            weight.grad = None
            master.grad = gradient
        grad_norm = torch.nn.utils.clip_grad_norm_(self.masters, self.clip)
        for optimizer in self.optimizers:
            optimizer.step()
        for master in self.masters:
            master.grad = None
        if self.mixed:
            for weight, master in zip(self.weights, self.masters, strict=True):
                weight.detach().copy_(master)
        return float(grad_norm)


def batches(samples: list[Sample], flags: Json) -> list[list[Sample]]:
    size = flags["batch-size"]
    return [[samples[(step * size + i) % len(samples)] for i in range(size)] for step in range(flags["steps"])]


def train(model: Model, samples: list[Sample], flags: Json) -> list[Json]:
    """Returns what titanite writes to metrics.jsonl."""
    trainer = Trainer(model, flags)
    return [{"step": step, **trainer.step(batch)} for step, batch in enumerate(batches(samples, flags), start=1)]


def greedy(model: Model, prompt: dict[str, Any], max_new_tokens: int) -> tuple[list[int], float]:
    """The answer's tokens, and the smallest lead that any of them had over the runner-up."""
    output = model.eval().generate(
        **prompt,
        attention_mask=torch.ones_like(prompt["input_ids"]),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).topk(2).values
    return output.sequences[0, prompt["input_ids"].shape[1] :].tolist(), float((best[:, 0] - best[:, 1]).min())
