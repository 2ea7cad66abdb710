"""Pre-trains a small model with AdamW and with Muon, and compares their times to AdamW's final held-out loss."""

import argparse
import shutil
import sys
from pathlib import Path
from statistics import mean, median

from peers.program import Flags, Json, command, read_lines, run, write_lines

WORK = Path("build/bench/muon")
FLAGS = {"init": "scratch", "seq-len": 128, "batch-size": 16, "threads": 1, "dtype": "fp32"}
STEPS = {"adamw": 400, "muon": 200}  # each with a whole schedule of its own
RATES = {"adamw": (1e-3, 2e-3, 4e-3), "muon": (4e-3, 8e-3, 16e-3)}
SEEDS = (0, 1, 2)  # the first also chooses the rates
EVALUATIONS = 10
TIMED_ROUNDS, TIMED_STEPS = 3, 16
MOST_SHARE = 0.7
LINES = {"adamw": ("AdamW", "#4c72b0"), "muon": ("Muon", "#dd6b20")}

Curve = list[tuple[float, float]]  # the held-out loss, by step or by second


def write_inputs(binary: Path) -> None:
    """The King James Bible, in passages of eight verses. One in a hundred is held out."""
    verses = [line.split(" ", 1)[1] for line in run(["bible", "-f", "Gen1:1-Rev22:21"]).splitlines()]
    passages = [{"text": "\n".join(verses[first : first + 8])} for first in range(0, len(verses), 8)]
    run([str(binary.resolve()), "new", "--model", "tiny-text", "--out", str(WORK / "model")])
    write_lines(WORK / "held-out.jsonl", passages[50::100])
    write_lines(WORK / "train.jsonl", (each for number, each in enumerate(passages) if number % 100 != 50))


def train(binary: Path, out: Path, flags: Flags) -> list[Json]:
    shutil.rmtree(out, ignore_errors=True)
    run(command(binary, "train", {**FLAGS, "model": WORK / "model", "data": WORK / "train.jsonl", "out": out, **flags}))
    return read_lines(out / "metrics.jsonl")


def curve_of(binary: Path, optimizer: str, rate: float, seed: int) -> Curve:
    out, steps = WORK / f"{optimizer}-{rate}-{seed}", STEPS[optimizer]
    if not (out / "model").exists():
        flags = {"optimizer": optimizer, "lr": rate, "seed": seed, "steps": steps, "warmup-steps": steps // 10}
        train(binary, out, flags | {"eval-data": WORK / "held-out.jsonl", "eval-every": steps // EVALUATIONS})
    return [(line["step"], line["eval_loss"]) for line in read_lines(out / "metrics.jsonl") if "eval_loss" in line]


def best_rate(binary: Path, optimizer: str) -> float:
    losses = {rate: curve_of(binary, optimizer, rate, SEEDS[0])[-1][1] for rate in RATES[optimizer]}
    print(f"{LINES[optimizer][0]}'s final loss:", ", ".join(f"{loss:.3f} at {rate}" for rate, loss in losses.items()))
    best = min(losses, key=lambda rate: losses[rate])
    if best not in RATES[optimizer][1:-1]:
        sys.exit("the best rate is at an end of the sweep; widen RATES")
    return best


def seconds_a_step(binary: Path) -> dict[str, float]:
    """From short runs that take turns, since a machine's speed can drift within a long one."""
    seconds: dict[str, list[float]] = {optimizer: [] for optimizer in STEPS}
    for optimizer in TIMED_ROUNDS * list(STEPS):
        steps = train(binary, WORK / "timed", {"optimizer": optimizer, "steps": TIMED_STEPS})
        seconds[optimizer] += [step["seconds"] for step in steps[1:]]
    return {optimizer: median(each) for optimizer, each in seconds.items()}


def draw(curves: dict[str, list[Curve]], path: Path) -> None:
    """The mean of the seeds, and a band from the lowest to the highest."""
    goal = mean(curve[-1][1] for curve in curves["adamw"])
    longest, low = max(each[0][-1][0] for each in curves.values()), round(goal - 0.15, 1)

    def x(seconds: float) -> float:
        return round(60 + 520 * seconds / longest, 1)

    def y(loss: float) -> float:
        return round(270 - 250 * (loss - low) / 1.4, 1)

    def label(left: float, top: float, text: str, more: str = 'text-anchor="middle"') -> str:
        return f'<text x="{left}" y="{top}" {more}>{text}</text>'

    parts = ['<rect width="620" height="320" fill="white"/>', '<path d="M60 20V270H580" fill="none" stroke="black"/>']
    parts += [label(x(second), 287, str(second)) for second in range(0, int(longest) + 1, 5)]
    parts += [label(42, y(low + tick / 5) + 4, f"{low + tick / 5:.1f}") for tick in range(8)]
    parts.append(label(320, 310, "seconds of training on one core"))
    parts.append(label(-145, 16, "held-out loss, nats a byte", 'text-anchor="middle" transform="rotate(-90)"'))
    parts.append(f'<path d="M60 {y(goal)}H580" stroke="gray" stroke-dasharray="4"/>')
    for optimizer, seeds in curves.items():
        name, colour = LINES[optimizer]
        points = [(at[0][0], [loss for _, loss in at]) for at in zip(*seeds, strict=True)]
        lowest, middle, highest = ([f"{x(t)},{y(of(losses))}" for t, losses in points] for of in (min, mean, max))
        parts.append(f'<polygon points="{" ".join(lowest + highest[::-1])}" fill="{colour}" opacity="0.25"/>')
        parts.append(f'<polyline points="{" ".join(middle)}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(label(x(points[-1][0]), y(mean(points[-1][1])) + 18, name, f'text-anchor="end" fill="{colour}"'))
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="620" height="320" font-family="sans-serif" font-size="13">'
    path.write_text("\n".join([head, *parts, "</svg>\n"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"))
    parser.add_argument("--picture", type=Path, default=WORK / "muon.svg", help="where to draw the curves")
    parser.add_argument("--reuse", action="store_true", help=f"keep the runs that are finished in {WORK}")
    options = parser.parse_args()
    if not options.reuse:
        shutil.rmtree(WORK, ignore_errors=True)
    if not (WORK / "train.jsonl").exists():
        write_inputs(options.binary)
    rates = {optimizer: best_rate(options.binary, optimizer) for optimizer in STEPS}
    by_step = {name: [curve_of(options.binary, name, rate, seed) for seed in SEEDS] for name, rate in rates.items()}
    pace = seconds_a_step(options.binary)
    curves = {name: [[(step * pace[name], loss) for step, loss in each] for each in by_step[name]] for name in STEPS}
    draw(curves, options.picture)

    print(f"A step takes {1e3 * pace['adamw']:.0f} ms with AdamW, and {1e3 * pace['muon']:.0f} ms with Muon.\n")
    print("| seed | AdamW's final loss | Muon's | share of AdamW's time in which Muon passes it |\n|--:|--:|--:|--:|")
    shares = []
    for seed, adamw, muon in zip(SEEDS, curves["adamw"], curves["muon"], strict=True):
        end, goal = adamw[-1]
        shares.append(next((seconds / end for seconds, loss in muon if loss <= goal), float("inf")))
        print(f"| {seed} | {goal:.3f} | {muon[-1][1]:.3f} | {shares[-1]:.0%} |")
    if max(shares) > MOST_SHARE:
        sys.exit(f"Muon must take at most {MOST_SHARE:.0%} of AdamW's time")


if __name__ == "__main__":
    main()
