// A graph for people. The whole of one has thousands of nodes, so the drawing has only the last micro-batch, joins a
// layer's kernels between two calls into one box, and leaves out the edges that longer paths imply.
#include <fmt/format.h>

#include <set>

#include "core/text.h"
#include "parallel/trace/graph_files.h"

namespace titanite {
namespace {

constexpr size_t line_length = 44;

struct Box {
    std::string cluster;
    std::vector<int> nodes;
    std::set<int> sources;  // earlier boxes
};

std::string cluster_of(const Node& node) {
    if (node.micro_batch < 0) return node.pass;
    const std::string pass = node.pass == "reduce" ? "backward" : node.pass;
    return node.layer.empty() ? pass : node.layer + ", " + pass;
}

// Outside the micro-batches every layer does the same, so there a box holds all the nodes of one kind.
std::vector<Box> make_boxes(const Graph& graph, int micro_batch) {
    std::vector<Box> boxes;
    std::vector<int> box_of(graph.nodes.size(), -1);
    std::map<std::tuple<std::string, std::string, int>, int> by_kind;
    for (int id = 0; id < std::ssize(graph.nodes); id++) {
        const Node& node = graph.nodes[id];
        if (node.micro_batch >= 0 && node.micro_batch != micro_batch) continue;
        const std::string cluster = cluster_of(node);
        int& box = box_of[id] = static_cast<int>(boxes.size());
        if (node.micro_batch < 0) {
            box = by_kind.try_emplace({cluster, node.action(), node.group}, box).first->second;
        } else if (box > 0 && boxes.back().cluster == cluster) {
            const Node& before = graph.nodes[boxes.back().nodes.back()];
            if (before.op == node.op && (node.is_kernel() || node.is_message())) box--;
        }
        if (box == std::ssize(boxes)) boxes.push_back({cluster});
        boxes[box].nodes.push_back(id);
        for (const int dep : node.deps) {
            if (box_of[dep] >= 0 && box_of[dep] < box) boxes[box].sources.insert(box_of[dep]);
        }
    }
    return boxes;
}

// Every layer feeds the sums and the optimizer. So many long edges would hide the rest, and take Graphviz minutes.
void keep_last_edges_from_layers(const Graph& graph, std::vector<Box>& boxes) {
    const auto in_layer = [&](int box) { return graph.nodes[boxes[box].nodes[0]].micro_batch >= 0; };
    for (int box = 0; box < std::ssize(boxes); box++) {
        std::set<int>& sources = boxes[box].sources;
        const auto last = std::find_if(sources.rbegin(), sources.rend(), in_layer);
        if (in_layer(box) || last == sources.rend()) continue;
        std::erase_if(sources, [&, kept = *last](int source) { return source != kept && in_layer(source); });
    }
}

void drop_implied_edges(std::vector<Box>& boxes) {
    std::vector<std::vector<uint64_t>> ancestors(boxes.size());  // as bits
    for (size_t box = 0; box < boxes.size(); box++) {
        std::vector<uint64_t>& reached = ancestors[box];
        reached.resize(box / 64 + 1);
        const std::set<int> sources = std::exchange(boxes[box].sources, {});
        for (const int source : std::vector(sources.rbegin(), sources.rend())) {  // the latest first
            const uint64_t bit = uint64_t{1} << (source % 64);
            if ((reached[source / 64] & bit) != 0) continue;
            boxes[box].sources.insert(source);
            reached[source / 64] |= bit;
            for (size_t word = 0; word < ancestors[source].size(); word++) reached[word] |= ancestors[source][word];
        }
    }
}

std::string times(size_t count, const std::string& what) {
    return count == 1 ? what : fmt::format("{} x {}", count, what);
}

std::string list_kernels(const Graph& graph, const Box& box) {
    std::string text;
    size_t line_start = 0;
    for (size_t first = 0, end = 0; first < box.nodes.size(); first = end) {
        const std::string& kernel = graph.nodes[box.nodes[first]].kernel;
        while (end < box.nodes.size() && graph.nodes[box.nodes[end]].kernel == kernel) end++;
        const std::string word = times(end - first, kernel);
        if (first > 0) text += ",";
        const bool wraps = first > 0 && text.size() - line_start + word.size() > line_length;
        if (wraps) line_start = (text += "\\n").size();
        text += (first > 0 && !wraps ? " " : "") + word;
    }
    return text;
}

std::string attributes_of(const Graph& graph, const Box& box) {
    const Node& first = graph.nodes[box.nodes[0]];
    const std::string tooltip = fmt::format("tooltip=\"nodes {:.200}\"", list_ranks(box.nodes));
    if (first.is_kernel()) return fmt::format("label=\"{}\", {}", list_kernels(graph, box), tooltip);
    int64_t bytes = 0;
    std::set<int> peers;
    for (const int id : box.nodes) {
        bytes += graph.nodes[id].bytes;
        peers.insert(graph.nodes[id].peer);
    }
    const NamedGroup& group = graph.groups[first.group];
    const std::string with = first.is_message() ? fmt::format("{} {:.40}", first.op == Op::send ? "to" : "from",
                                                              list_ranks({peers.begin(), peers.end()}))
                                                : fmt::format("{} [{:.40}]", group.name, list_ranks(group.ranks));
    const char* colour = first.is_message() ? "#c7e9c0" : first.op == Op::all_gather ? "#c6dbef" : "#fdd0a2";
    return fmt::format("label=\"{}, {}\\n{}\", style=\"filled,rounded\", fillcolor=\"{}\", {}",
                       times(box.nodes.size(), first.action()),
                       bytes < 1024 ? count_of(bytes, "byte") : format_bytes(bytes), with, colour, tooltip);
}

}  // namespace

std::string draw(const Graph& graph) {
    int last = 0;
    for (const Node& node : graph.nodes) last = std::max(last, node.micro_batch);
    std::vector<Box> boxes = make_boxes(graph, last);
    keep_last_edges_from_layers(graph, boxes);
    drop_implied_edges(boxes);

    std::string text = fmt::format(
        "digraph step {{\n"
        "graph [label=\"rank {} ({}){}\", labelloc=t, fontname=Helvetica, ranksep=0.25, nodesep=0.2, newrank=true];\n"
        "node [shape=box, style=filled, fillcolor=white, fontname=Helvetica, fontsize=10, height=0.25];\n"
        "edge [arrowsize=0.6];\n",
        graph.rank, graph.role, last > 0 ? fmt::format(", the last of {} micro-batches", last + 1) : "");
    std::map<std::string, std::vector<int>> clusters;
    for (int box = 0; box < std::ssize(boxes); box++) clusters[boxes[box].cluster].push_back(box);
    for (int box = 0; box < std::ssize(boxes); box++) {
        const std::vector<int>& members = clusters[boxes[box].cluster];
        if (members[0] != box) continue;
        text += fmt::format(
            "subgraph cluster_{} {{\n  graph [label=\"{}\", labeljust=l, fontsize=11, style=filled, "
            "color=\"#f0f0f0\"];\n",
            box, boxes[box].cluster);
        for (const int member : members)
            text += fmt::format("  n{} [{}];\n", member, attributes_of(graph, boxes[member]));
        text += "}\n";
    }
    for (size_t box = 0; box < boxes.size(); box++) {
        for (const int source : boxes[box].sources) text += fmt::format("n{} -> n{};\n", source, box);
    }
    return text + "}\n";
}

}  // namespace titanite
