"""Draws the ranks' passes in some timelines as an SVG picture, all to one scale."""

from collections.abc import Iterator, Mapping
from html import escape

from peers.program import Json

COLOURS = {"forward": "#9ecae1", "backward": "#fdae6b", "weights": "#a1d99b", "optimizer": "#bcbddc"}
LEFT, WIDTH, ROW = 110, 880, 22


def passes_of(timeline: Json) -> list[Json]:
    events = timeline["traceEvents"]
    tracks = {event["tid"] for event in events if event["name"] == "thread_name" and event["args"]["name"] == "passes"}
    return [event for event in events if event["ph"] == "X" and event["tid"] in tracks]


def end_of(timeline: Json) -> float:
    return float(max(event["ts"] + event["dur"] for event in passes_of(timeline)))


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y + 15}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW - 2}" fill="{colour}" stroke="white"/>'


def draw_rank(timeline: Json, rank: int, y: int, scale: float) -> Iterator[str]:
    for event in passes_of(timeline):
        kind, _, micro_batch = event["name"].partition(" ")
        if event["pid"] != rank or kind not in COLOURS:
            continue
        x, width = LEFT + scale * event["ts"], scale * event["dur"]
        yield box(x, y, width, COLOURS[kind])
        if micro_batch and width > 8:
            yield text(x + width / 2, y, micro_batch, "middle")


def draw_timelines(timelines: Mapping[str, Json]) -> str:
    scale = WIDTH / max(map(end_of, timelines.values()))
    shapes = []
    y = 0
    for title, timeline in timelines.items():
        shapes.append(text(LEFT, y, f"{title}: {end_of(timeline) / 1e6:.2f} s, {timeline['otherData']['times']}"))
        for event in timeline["traceEvents"]:
            if event["name"] == "process_name":
                y += ROW
                shapes += [text(4, y, event["args"]["name"]), *draw_rank(timeline, event["pid"], y, scale)]
        y += 3 * ROW // 2
    for place, (kind, colour) in enumerate(COLOURS.items()):
        shapes += [box(LEFT + 110 * place, y, ROW, colour), text(LEFT + 110 * place + ROW + 4, y, kind)]
    size = f'width="{LEFT + WIDTH + 10}" height="{y + ROW + 4}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
