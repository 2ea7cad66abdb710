"""Reads a plan's traces with Chakra's own package, and compares every node with the graph's JSON."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from chakra.schema.protobuf import et_def_pb2 as schema
from chakra.src.third_party.utils.protolib import decodeMessage

from peers.program import Json, command, read_json, run

RANKS = 5
FLAGS = {"model": "tiny-vl", "ranks": RANKS, "place": "vision=2", "cp": 2, "pp": 2, "images": 1, "batch-size": 3}


def read_trace(path: Path) -> list[Json]:
    nodes = []
    with path.open("rb") as file:
        decodeMessage(file, schema.GlobalMetadata())
        while decodeMessage(file, node := schema.Node()):
            attributes = {attribute.name: getattr(attribute, attribute.WhichOneof("value")) for attribute in node.attr}
            facts = {"id": node.id, "name": node.name, "type": schema.NodeType.Name(node.type)}
            nodes.append(facts | {"deps": list(node.data_deps)} | attributes)
    return nodes


def expected_trace(graph: Json, groups: Json) -> list[Json]:
    nodes = []
    messages: Counter[tuple[int, int]] = Counter()
    for node in graph["nodes"]:
        expected = {key: node[key] for key in ("id", "name", "deps")} | {"is_cpu_op": False}
        if node["op"] == "kernel":
            expected |= {"type": "COMP_NODE", "num_ops": node["flops"], "tensor_size": node["memory_bytes"]}
        elif "peer" in node:
            ends = (graph["rank"], node["peer"]) if node["op"] == "send" else (node["peer"], graph["rank"])
            expected |= {"type": f"COMM_{node['op'].upper()}_NODE", "comm_size": node["bytes"]}
            expected |= {"comm_src": ends[0], "comm_dst": ends[1], "comm_tag": messages[ends]}
            messages[ends] += 1
        else:
            expected |= {"type": "COMM_COLL_NODE", "comm_size": node["bytes"]}
            expected["comm_type"] = schema.CollectiveCommType.Value(node["op"].upper())
            expected["pg_name"] = next(name for name, members in groups.items() if members == node["group"])
        nodes.append(expected)
    return nodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("titanite"), help="the program")
    binary = parser.parse_args().binary
    kinds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(command(binary, "plan", {**FLAGS, "graph": folder}))
        for rank in range(RANKS):
            graph = read_json(folder / f"rank-{rank}.json")
            expected = expected_trace(graph, read_json(folder / "groups.json"))
            for ours, theirs in zip(expected, read_trace(folder / f"chakra.{rank}.et"), strict=True):
                if ours != theirs:
                    sys.exit(f"rank {rank}: Chakra reads {theirs}, but the graph has {ours}")
            kinds.update(node["op"] for node in graph["nodes"])
    print("Chakra reads what the graphs have:", ", ".join(f"{count} {op}" for op, count in kinds.items()))


if __name__ == "__main__":
    main()
