"""The template and data of the reference case that has videos and tool calls."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from random import Random

import av
import numpy as np
from PIL import Image

from peers.make_images import picture
from peers.program import Json

# It writes what Qwen3-VL-Instruct's template does.
TEMPLATE = r"""
{%- macro say(turn) -%}
  {%- if turn.content is string -%}
    {{- turn.content -}}
  {%- else -%}
    {%- for part in turn.content -%}
      {%- if part.type == 'text' -%}
        {{- part.text -}}
      {%- elif part.type == 'image' and turn.role not in ['assistant', 'system'] -%}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
      {%- elif part.type == 'video' and turn.role not in ['assistant', 'system'] -%}
        {{- '<|vision_start|><|video_pad|><|vision_end|>' -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- if tools -%}
  {{- '<|im_start|>system\n' + (say(messages[0]) + '\n\n' if messages[0].role == 'system' else '') -}}
  {{- '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' -}}
  {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>' -}}
  {%- for tool in tools -%} {{- '\n' + tool | tojson -}} {%- endfor -%}
  {{- '\n</tools>\n\nFor each function call, return a json object with function name and arguments within ' -}}
  {{- '<tool_call></tool_call> XML tags:\n<tool_call>\n' -}}
  {{- '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call><|im_end|>\n' -}}
{%- elif messages[0].role == 'system' -%}
  {{- '<|im_start|>system\n' + say(messages[0]) + '<|im_end|>\n' -}}
{%- endif -%}
{%- for turn in messages if turn.role != 'system' -%}
  {%- if turn.role == 'tool' -%}
    {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' -}}
    {{- '\n<tool_response>\n' + say(turn) + '\n</tool_response>' -}}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' -}}
  {%- else -%}
    {{- '<|im_start|>' + turn.role + '\n' + say(turn) -}}
    {%- for call in turn.tool_calls | map(attribute='function') -%}
      {{- '\n' if turn.content or not loop.first -}}
      {{- '<tool_call>\n{"name": "' + call.name + '", "arguments": ' -}}
      {%- if call.arguments is string -%} {{- call.arguments -}} {%- else -%} {{- call.arguments | tojson -}}
      {%- endif -%}
      {{- '}\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%} {{- '<|im_start|>assistant\n' -}} {%- endif -%}
""".lstrip()

# With patches of 4, the videos below grow, keep their size and shrink, and a file can hit either count of frames.
SETTINGS = {"size": {"shortest_edge": 1500, "longest_edge": 5000}, "fps": 2, "min_frames": 4, "max_frames": 9}
# Width, height, frames, and for a file its frames a second.
LISTS = {"two": (17, 12, 2), "three": (6, 21, 3), "five": (50, 31, 5), "six": (24, 16, 6)}
FILES = {"brief": (26, 18, 3, Fraction(25)), "tv": (20, 14, 110, Fraction(30000, 1001)), "slow": (44, 30, 12, 2)}
TOOLS = [
    {"type": "function", "function": {"name": "zoom", "description": "Größer: <b>'x'</b> & 图", "parameters": {}}},
    {"name": "seek", "parameters": {"seconds": {"minimum": 0.5, "maximum": 1e22, "default": None}}},
]


def moving_picture(random: Random, width: int, height: int, count: int) -> list[np.ndarray]:
    """No two frames are alike, so that taking the wrong one, or swapping a pair, changes the loss."""
    still = np.asarray(picture(np.random.default_rng(random.getrandbits(32)), width, height)) // 64 * 64
    return [np.roll(still, 3 * frame, axis=1) + np.uint8(frame * 37 % 256) for frame in range(count)]


def write_videos(random: Random, case: Path) -> dict[str, str | list[str]]:
    """Files are lossless RGB, which every version of ffmpeg decodes to the same pixels."""
    (case / "videos").mkdir()
    videos: dict[str, str | list[str]] = {}
    for name, (width, height, count) in LISTS.items():
        videos[name] = [f"videos/{name}-{frame}.{'jpg' if name == 'five' else 'png'}" for frame in range(count)]
        for path, frame in zip(videos[name], moving_picture(random, width, height, count), strict=True):
            Image.fromarray(frame).save(case / path, optimize=True)
    for name, (width, height, count, rate) in FILES.items():
        videos[name] = f"videos/{name}.mp4"
        with av.open(case / f"videos/{name}.mp4", "w") as file:
            stream = file.add_stream("libx264rgb", rate, {"qp": "0", "g": "16"}, width=width, height=height)
            stream.pix_fmt = "rgb24"
            for frame in moving_picture(random, width, height, count):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            file.mux(stream.encode())
    return videos


def make_lines(random: Random, case: Path, words: Callable[[], str], photo: Callable[[], str]) -> list[Json]:
    videos = write_videos(random, case)

    def video(name: str, **rate: object) -> Json:
        return {"type": "video", "video": videos[name], **rate}

    def image() -> Json:
        return {"type": "image", "image": photo()}

    def text() -> Json:
        return {"type": "text", "text": words()}

    def turn(role: str, *parts: Json) -> Json:
        return {"role": role, "content": list(parts) or words()}

    def asks(*parts: Json) -> list[Json]:
        return [turn("user", *parts), turn("assistant")]

    def calls(content: str, *arguments: object) -> Json:
        made = [{"type": "function", "function": {"name": "zoom", "arguments": each}} for each in arguments]
        return {"role": "assistant", "content": content, "tool_calls": made}

    plain = [asks(video(name), text()) for name in videos] + [
        asks(text(), video("five", sample_fps=2), text()),
        asks(video("six", fps=0.3), image(), video("tv", fps=1.5), text()),
        asks(image(), text(), video("three", sample_fps="4")) + asks(video("brief"), video("two", fps=10)),
        asks(image(), text()),
        asks(),
    ]
    with_tools = [
        [turn("user"), calls("", {"by": 1.50, "at": ["é", True]}), turn("tool"), turn("assistant")],
        [turn("system"), turn("user", video("slow"), text()), calls(words(), {}, '{"by":2}')],
        [turn("user"), calls("", {"by": 2}, {"by": 3}), turn("tool", video("tv")), turn("tool", image()), *asks()[1:]],
    ]
    lines: list[Json] = [{"messages": messages} for messages in plain]
    lines += [{"messages": messages, "tools": TOOLS[: 1 + n % 2]} for n, messages in enumerate(with_tools)]
    random.shuffle(lines)
    return lines
