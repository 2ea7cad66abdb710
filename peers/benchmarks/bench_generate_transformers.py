"""The other side of bench_generate.py. It takes titanite's flags as a JSON object, and prints its time and answers."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

from peers.program import read_lines
from peers.reference import load_model


def main() -> None:
    flags = json.loads(sys.argv[1])
    torch.set_num_threads(flags["threads"])
    model = load_model(Path(flags["model"]), torch.bfloat16 if flags["dtype"] == "bf16" else torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags["model"], padding_side="left")
    chats = [[{"role": "user", "content": line["prompt"]}] for line in read_lines(Path(flags["data"]))]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**{name: rows[:2] for name, rows in batch.items()}, max_new_tokens=2, do_sample=False)  # warm-up
    start = time.perf_counter()
    tokens = model.generate(**batch, max_new_tokens=flags["max-new-tokens"], do_sample=False)
    seconds = time.perf_counter() - start
    answers = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    print(json.dumps({"seconds": seconds, "answers": answers}))


if __name__ == "__main__":
    main()
