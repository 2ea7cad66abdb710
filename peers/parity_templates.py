"""Sets titanite's tokens and labels beside transformers', for every chat template that TRL ships.

Where a template has generation marks, the labels are transformers' assistant mask. Without them it has none, so
ChatML and Llama are held to their headers and end markers, and the others to supervising only the answers' text.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import transformers

from peers.program import Json, exchange, read_json, write_lines

TRL = "trl==1.20.0"
CASE = Path("tests/fixtures/vl-dense")
OUR_FAMILIES = ("qwen", "llama3", "smollm", "mistral_7b", "mistral.", "mistral_training", "mistral_v", "mistral_nemo")
MARKER = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<｜[^<>]+｜>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|SYSTEM_PROMPT)\]")
ANSWER = re.compile(
    r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)|assistant<\|end_header_id\|>\n\n(.*?<\|eo[tm]_id\|>)", re.DOTALL
)
VISION = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

WEATHER = {
    "name": "weather",
    "description": 'Gives a town\'s "weather" <now>.',
    "parameters": {
        "type": "object",
        "properties": {
            "town": {"type": "string", "description": "Its name, such as Zürich"},
            "unit": {"type": "string", "enum": ["C", "F"], "description": "Of heat", "default": None},
            "days": {"type": "array", "items": {"type": "integer", "minimum": 0}, "description": "From today"},
        },
        "required": ["town"],
    },
}
CLOCK = {"name": "clock", "description": "Gives the time.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]
ARGUMENTS = {"town": "Zürich\n'old'", "days": [1, 2.5, 1e-7, 2**64 + 1], "unit": None, "more": {"wind": True}}


def says(role: str, content: object, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def calls(content: str | None, *functions: tuple[str, object], **more: object) -> list[Json]:
    """An answer that calls these, and their results."""
    names = {f"call0000{number}": each for number, each in enumerate(functions)}
    listed = [{"type": "function", "id": id, "function": {"name": n, "arguments": a}} for id, (n, a) in names.items()]
    results = [says("tool", f"Result of {n}.", name=n, tool_call_id=id) for id, (n, _) in names.items()]
    return [says("assistant", content, tool_calls=listed, **more), *results]


def chats() -> dict[str, Json]:
    system, question, answer = says("system", "System rules."), *exchange("Question one?", "Answer one.")
    again, last = exchange("Question two?", "Answer two.")
    thought = {"reasoning_content": "Reason first.\nThen check."}
    image = str((CASE / "images/03.png").resolve())
    in_parts = [says(turn["role"], [{"type": "text", "text": turn["content"]}]) for turn in (system, question, answer)]
    plain = {
        "one exchange": [question, answer],
        "system": [system, question, answer, again, last],
        "later system": [system, question, answer, says("system", "System again."), again, last],
        "spaces": exchange(" \nQuestion é 你好 🙂\u3000", "\n Answer with\ttabs. \n"),
        "empty answer": [question, says("assistant", ""), again, last],
        "ends with a question": [question, answer, again],
        "two answers": [question, answer, last],
        "reasoning": [system, question, answer | thought, again, last | thought],
        "think block": [*exchange("Question?", "<think>\nReason.\n</think>\n\nAnswer.")] * 2,
        "parts": in_parts,
        "image": exchange("Question of it?", "Answer one.", [image]),
        "images": [system, *exchange("Question one?", "Answer.", [image, image]), *exchange("?", "Answer.", [image])],
    }
    with_tools = {
        "tools": [system, question, answer],
        "call": [question, *calls("", ("weather", ARGUMENTS)), last],
        "call without content": [question, *calls(None, ("clock", {})), last],
        "call as a string": [question, *calls("", ("weather", json.dumps(ARGUMENTS))), last],
        "calls": [system, question, *calls("Answer soon.", ("weather", ARGUMENTS), ("clock", {}), **thought), last],
        "ends with a call": [question, answer, again, calls("", ("weather", {"town": "Elm"}), **thought)[0]],
    }
    return (
        {name: {"messages": each} for name, each in plain.items()}
        | {name: {"messages": each, "tools": TOOLS} for name, each in with_tools.items()}
        | {"no thinking": {"messages": plain["reasoning"], "chat_template_kwargs": {"enable_thinking": False}}}
    )


def fetch_templates(work: Path) -> dict[str, str]:
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", work, TRL], check=True)
    with zipfile.ZipFile(next(work.glob("trl-*.whl"))) as wheel:
        return {Path(name).name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".jinja")}


def write_model(folder: Path, templates: dict[str, str]) -> transformers.TokenizersBackend:
    """A small vision model whose tokenizer has every template's markers."""
    shutil.copytree(CASE / "model", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<s>", model_max_length=10**9)
    markers = {marker for text in templates.values() for marker in MARKER.findall(text)}
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = read_json(folder / "config.json")
    config["text_config"]["vocab_size"] = len(tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


def reshaped(chat: Json, in_parts: bool) -> Json:
    """With each text as a list of parts, or as a string."""

    def content_of(content: object) -> object:
        if isinstance(content, str) and in_parts:
            return [{"type": "text", "text": content}]
        return content[0]["text"] if isinstance(content, list) and len(content) == 1 and not in_parts else content

    return chat | {"messages": [turn | {"content": content_of(turn["content"])} for turn in chat["messages"]]}


class Judge:
    def __init__(self, binary: Path, model: Path, tokenizer: transformers.TokenizersBackend) -> None:
        self.binary, self.model, self.tokenizer = binary.resolve(), model, tokenizer
        self.vision = tokenizer.convert_tokens_to_ids(VISION)

    def ours(self, template: str, records: list[Json]) -> list[Json | None]:
        write_lines(self.model / "data.jsonl", records)
        (self.model / "chat_template.jinja").write_text(template, encoding="utf-8")
        words = ["inspect", "--json", "--threads=1", f"--model={self.model}", f"--data={self.model}/data.jsonl"]
        done = subprocess.run([self.binary, *words], capture_output=True, text=True)
        samples = {sample["line"]: sample for sample in map(json.loads, done.stdout.splitlines())}
        return [samples.get(line + 1) for line in range(len(records))]

    def theirs(self, template: str, chat: Json) -> Json | None:
        """Nothing if transformers refuses the chat, or if its processor would not find a place for each image."""
        options = {"tools": chat.get("tools"), "chat_template": template, **chat.get("chat_template_kwargs", {})}
        try:
            text = self.tokenizer.apply_chat_template(chat["messages"], tokenize=False, **options)
        except Exception:
            return None
        if text.count("".join(VISION)) != json.dumps(chat["messages"]).count('"type": "image"'):
            return None
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        mask = None
        if re.search(r"\{%-?\s*generation\s*-?%\}", template):
            marked = self.tokenizer.apply_chat_template(chat["messages"], return_assistant_tokens_mask=True, **options)
            mask = marked["assistant_masks"]
        elif answers := [found.span(found.lastindex or 0) for found in ANSWER.finditer(text)]:
            mask = [any(a < end and start < b for start, end in answers) for a, b in tokens["offset_mapping"]]
        return {"text": text, "input_ids": tokens["input_ids"], "mask": mask}

    def readable(self, template: str, chat: Json) -> Json | None:
        """titanite reshapes content that the template would drop or print as Python, so transformers gets that too."""
        first = None
        for each in (chat, reshaped(chat, False), reshaped(chat, True)):
            found = self.theirs(template, each)
            first = first if each is not chat else found
            if first and found and "Answer" in found["text"] and "'type': 'text'" not in found["text"]:
                return found
        return first

    def difference(self, sample: Json, expected: Json) -> str:
        pairs = list(zip(sample["input_ids"], sample["labels"], strict=True))
        pairs = [pair for i, pair in enumerate(pairs) if i == 0 or not pair[0] == pairs[i - 1][0] == self.vision[1]]
        ids, mask = [token for token, _ in pairs], [label != -100 for _, label in pairs]
        if ids != expected["input_ids"]:
            return f"tokens\n  ours:   {self.tokenizer.decode(ids)!r}\n  theirs: {expected['text']!r}"
        supervised = self.tokenizer.decode([token for token, on in zip(ids, mask, strict=True) if on])
        if expected["mask"] is not None:
            wanted = [bool(on) and token not in self.vision for token, on in zip(ids, expected["mask"], strict=True)]
            same = mask[1:] == wanted[1:]
        else:
            same = all(supervised.count(word) == expected["text"].count(word) for word in ("Answer ", "Reason "))
            same &= not re.search("Question|System rules|Result of", supervised)
        return "" if same else f"labels\n  supervised: {supervised!r}\n  of: {expected['text']!r}"

    def verdicts(self, template: str) -> dict[str, str]:
        """For each chat that transformers takes: nothing, "refused", or how it differs."""
        cases = {name: (chat, found) for name, chat in chats().items() if (found := self.readable(template, chat))}
        samples = self.ours(template, [chat for chat, _ in cases.values()]) if cases else []
        return {
            name: "refused" if sample is None else self.difference(sample, expected)
            for (name, (_, expected)), sample in zip(cases.items(), samples, strict=True)
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--only", default="", help="the templates whose names start so")
    options = parser.parse_args()
    counts: Counter[tuple[bool, str]] = Counter()
    compared = 0
    with tempfile.TemporaryDirectory(prefix="titanite-templates-") as work:
        templates = fetch_templates(Path(work))
        judge = Judge(options.binary, Path(work) / "model", write_model(Path(work) / "model", templates))
        for name, template in sorted(templates.items()):
            if not name.startswith(options.only):
                continue
            verdicts = judge.verdicts(template)
            faults = {chat: verdict for chat, verdict in verdicts.items() if verdict}
            for chat, verdict in faults.items():
                print(f"{name}, {chat}: {verdict}", flush=True)
            outcome = (
                "differ" if set(faults.values()) - {"refused"} else "refused" if faults or not verdicts else "exact"
            )
            counts[name.startswith(OUR_FAMILIES), outcome] += 1
            compared += len(verdicts)
    print(f"\n{compared} chats compared\n\n| templates | exact | refused | differ |\n|---|--:|--:|--:|")
    for ours, label in ((True, "our families'"), (False, "the others")):
        print(f"| {label} |", " | ".join(str(counts[ours, each]) for each in ("exact", "refused", "differ")), "|")
    missed = counts[True, "refused"] + counts[True, "differ"] + counts[False, "differ"]
    sys.exit(missed > 0 or counts[False, "refused"] * 19 > counts[False, "exact"])


if __name__ == "__main__":
    main()
