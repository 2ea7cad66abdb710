"""Makes the tables of docs/planning.md, and the pictures of docs/graphs.md."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from peers.draw_timeline import draw_timelines
from peers.program import Flags, Json, command, read_json, read_lines, run, train_command, write_lines

GIB = 1 << 30
ON_H100 = {"device": "cuda", "gpu": "h100", "dtype": "bf16"}


def decoder(width: int, layers: int, heads: int, key_heads: int, mlp: int, vocabulary: int, tied: bool) -> Json:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": width // heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


def experts(count: int, per_token: int, width: int) -> Json:
    sizes = {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width}
    return {"model_type": "qwen3_moe", **sizes}


class Published(NamedTuple):
    name: str
    config: Json
    flags: Flags
    figure: float  # tokens a second for each GPU, or below 1 an MFU
    skewed: bool = False
    fp8_gain: float | None = None


# LLMQ keeps its optimizer's state in bf16. With ours in fp32, 7B would not fit on one GPU, so memory is left out.
LLMQ = {"seq-len": 1024, "batch-size": 512, "max-memory": 1000}
LLAMA = {"model_type": "llama"}
QWEN3_8B = decoder(4096, 36, 32, 8, 12288, 151936, False)
QWEN3_MOE = decoder(2048, 48, 32, 4, 6144, 151936, False) | {"head_dim": 128} | experts(128, 8, 768)
ON_16 = {"ranks": 16, "ep": 16, "seq-len": 4096, "batch-size": 512}
PUBLISHED = [
    # A Llama with as many parameters in each layer as the largest GPT-2.
    Published("llm.c, GPT-2", LLAMA | decoder(1600, 48, 25, 25, 4272, 50304, True), LLMQ, 0.46),
    Published("LLMQ, Qwen2.5 0.5B", LLAMA | decoder(896, 24, 14, 2, 4864, 151936, True), LLMQ, 149_000, fp8_gain=1.1),
    Published("LLMQ, Qwen2.5 1.5B", LLAMA | decoder(1536, 28, 12, 2, 8960, 151936, True), LLMQ, 58_900, fp8_gain=1.24),
    Published("LLMQ, Qwen2.5 3B", LLAMA | decoder(2048, 36, 16, 2, 11008, 151936, True), LLMQ, 30_900),
    Published("LLMQ, Qwen2.5 7B", LLAMA | decoder(3584, 28, 28, 4, 18944, 152064, False), LLMQ, 13_800, fp8_gain=1.36),
    Published(
        "torchtitan, Llama 3 8B",
        LLAMA | decoder(4096, 32, 32, 8, 14336, 128256, False),
        {"ranks": 8, "seq-len": 8192, "batch-size": 16, "memory-bandwidth": 2400},
        6_667,
        fp8_gain=8_532 / 6_667,
    ),
    Published("Megatron Bridge, Qwen3 8B", QWEN3_8B, {"ranks": 8, "seq-len": 4096, "batch-size": 128}, 10_456),
    Published("Megatron Bridge, Qwen3 30B-A3B, balanced", QWEN3_MOE, ON_16, 13_011),
    Published("Megatron Bridge, Qwen3 30B-A3B, real routing", QWEN3_MOE, ON_16, 8_655, skewed=True),
]

DENSE = decoder(512, 8, 8, 4, 1536, 32768, True)
MOE = DENSE | experts(16, 2, 256)
CPU_RUNS: list[tuple[str, Json, int, Flags]] = [
    ("dense", DENSE, 1, {}),
    ("dense", DENSE, 1, {"dtype": "bf16"}),
    ("moe", MOE, 1, {}),
    ("dense", DENSE, 2, {"fsdp": 2}),
    ("dense", DENSE, 2, {"tp": 2}),
    ("dense", DENSE, 2, {"pp": 2}),
    ("moe", MOE, 2, {"ep": 2}),
]


def as_words(flags: Flags) -> str:
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items())


def print_heading(*columns: str) -> None:
    print_row(*columns)
    print("|---|" + "--:|" * (len(columns) - 1))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


class Bench:
    def __init__(self, binary: Path, work: Path) -> None:
        self.binary = binary
        self.work = work

    def plan(self, flags: Flags, *more: str) -> Json:
        report: Json = json.loads(run([*command(self.binary, "plan", {**flags, "json": True}), *more]))
        return report

    def model(self, config: Json) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.work))
        run([str(self.binary.resolve()), "new", "--model", "tiny-text", "--out", str(folder)])
        (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | config))
        return folder

    def speed(self) -> None:
        print_heading("plan", "CPU seconds", "peak MiB")
        large = {"model": "qwen3-vl-30b-a3b", "ranks": 1024, "batch-size": 1024, "seq-len": 4096, "images": 1}
        plans: list[Flags] = [
            {"model": "llama-3.2-1b", "ranks": 4},
            large,
            large | {"ep": 8, "dp": 8},
            large | {"ep": 8, "tp": 2, "pp": 4},
            large | {"auto": True},
        ]
        for flags in plans:
            process = subprocess.Popen(command(self.binary, "plan", {**ON_H100, **flags}), stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != 0:
                sys.exit(f"plan {as_words(flags)} ended with status {process.returncode}")
            print_row(f"`{as_words(flags)}`", f"{usage.ru_utime + usage.ru_stime:.1f}", f"{usage.ru_maxrss / 1024:.0f}")

    def published(self) -> None:
        print_heading("peer and model", "planned with", "published", "estimated", "difference", "FP8's gain")
        for peer in PUBLISHED:
            flags = {**ON_H100, "model": self.model(peer.config), **peer.flags}
            report = self.plan(flags)
            seconds = (report["skewed"] if peer.skewed else report)["step_seconds"]
            speed = report["tokens"] / seconds / len(report["ranks"])
            estimate, form = (report["mfu"], "{:.0%} MFU") if peer.figure < 1 else (speed, "{:,.0f}")
            figures = form.format(peer.figure), form.format(estimate), f"{estimate / peer.figure - 1:+.0%}"
            gain = ""
            if peer.fp8_gain:
                gain = f"{peer.fp8_gain:.2f}, {seconds / self.plan({**flags, 'fp8': True})['step_seconds']:.2f}"
            print_row(peer.name, f"`{as_words(peer.flags)}`", *figures, gain)

    def placement(self) -> None:
        """The batch divides evenly among 8, 7 or 6 decoder ranks on each host."""
        for ranks in (16, 128):
            print_heading(f"{ranks} GPUs", "micro-batches", "GiB across hosts", "step at 50 GB/s", "step at 5 GB/s")
            sample = {"seq-len": 2048, "images": 1, "image-size": "1024x768"}
            flags = {**ON_H100, **sample, "model": "qwen3-vl-8b", "ranks": ranks, "batch-size": 21 * ranks}
            eighth, quarter, hsdp = f"0-{ranks - 1}:8", f"0-{ranks - 1}:4", f"--dp {ranks // 8}"
            keep = "--fsdp-weights keep"
            for layout in (
                f"--fsdp {ranks}",
                f"--place embedding=0-{ranks - 1} decoder=0-{ranks - 1}",
                f"--place embedding={quarter}",
                f"--place vision={eighth}",
                f"--place embedding={quarter} vision={quarter}",
                f"--fsdp {ranks} {keep}",
                f"--place embedding={eighth} vision={eighth} {keep}",
                hsdp,
                f"{hsdp} --place embedding={eighth} vision={eighth}",
            ):
                fast, slow = (self.plan({**flags, "network-bandwidth": rate}, *layout.split()) for rate in (50, 5))
                steps = (f"{each['step_seconds']:.2f} s" if each["fits"] else "does not fit" for each in (fast, slow))
                print_row(f"`{layout}`", str(fast["micro_batches"]), f"{fast['cross_host_bytes'] / GIB:,.0f}", *steps)
            print()

    def peaks(self, threads: int, dtype: object) -> Flags:
        flags = {"model": "tiny-text", "kernel": "copy", "threads": threads, "dtype": dtype, "json": True}
        line = json.loads(run(command(self.binary, "microbench", flags)).splitlines()[0])
        return {"tflops": line["peak_tflop_per_s"], "memory-bandwidth": line["peak_gb_per_s"]}

    def cpu(self) -> None:
        """Steps of 4 samples of 512 tokens, on all the cores."""
        print_heading("model", "flags", "measured", "estimated", "error")
        data = self.work / "data.jsonl"
        write_lines(data, ({"text": "".join(chr(32 + i * j % 95) for j in range(511))} for i in range(1, 5)))
        os.environ |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        for name, config, ranks, layout in CPU_RUNS:
            threads = max(1, len(os.sched_getaffinity(0)) // ranks)
            out = self.work / "out"
            flags = {"model": self.model(config), "data": data, "batch-size": 4, "threads": threads, **layout}
            mpirun = ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none"]
            run([*mpirun, *train_command(self.binary, {**flags, "init": "scratch", "steps": 5, "out": out})])
            measured = statistics.median(step["seconds"] for step in read_lines(out / "metrics.jsonl")[2:])
            shutil.rmtree(out)
            peaks = self.peaks(threads, layout.get("dtype", "fp32"))
            estimate = self.plan({**flags, **peaks, "ranks": ranks})["step_seconds"]
            figures = f"{measured:.2f} s", f"{estimate:.2f} s", f"{estimate / measured - 1:+.0%}"
            print_row(name, f"`{as_words(layout)}`" if layout else "", *figures)

    def pictures(self) -> None:
        graph = self.work / "graph"
        layout = {"ranks": 16, "tp": 2, "cp": 2, "pp": 2, "batch-size": 32, "graph-ranks": 8}
        self.plan({**ON_H100, "model": "qwen3-vl-8b", **layout, "graph": graph})
        run(["dot", "-Tsvg", str(graph / "rank-8.dot"), "-o", "docs/graph.svg"])
        timelines = {}
        for schedule in ("1f1b", "zbv"):
            pipeline = {"pp": 4, "pp-schedule": schedule, "batch-size": 8, "seq-len": 4096}
            self.plan({**ON_H100, "model": self.model(QWEN3_8B), **pipeline, "graph": graph})
            timelines[f"--pp-schedule {schedule}"] = read_json(graph / "timeline.json")
        Path("docs/pipeline.svg").write_text(draw_timelines(timelines))
        print("Wrote docs/graph.svg and docs/pipeline.svg.")


def main() -> None:
    parts = ["speed", "cpu", "published", "placement", "pictures"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("titanite"), help="the program")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:-1], help="what to make")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        for part in options.parts:
            getattr(Bench(options.binary, Path(work)), part)()
            print()


if __name__ == "__main__":
    main()
