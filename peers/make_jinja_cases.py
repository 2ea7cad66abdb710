"""Fills in tests/fixtures/jinja.jsonl with what transformers' Jinja makes of each template, or null for an error."""

from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

from peers.program import read_lines, write_lines

FIXTURE = Path("tests/fixtures/jinja.jsonl")


def rendered(template: str) -> str | None:
    try:
        return str(_compile_jinja_template(template).render())
    except Exception:
        return None


if __name__ == "__main__":
    write_lines(FIXTURE, [case | {"text": rendered(case["template"])} for case in read_lines(FIXTURE)])
