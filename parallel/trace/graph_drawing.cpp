// A graph for people. The whole of one has thousands of nodes, so the drawing folds it: a row is one pass of a layer,
// in one micro-batch, and stands for all the layers and micro-batches that do the same. Its cells are in order of
// issue.
#include <fmt/format.h>

#include <regex>
#include <set>

#include "core/text.h"
#include "parallel/trace/graph_files.h"

namespace titanite {
namespace {

constexpr size_t most_kernels_named = 4;

using NodeList = std::vector<const Node*>;

// Any two kernels count as the same.
bool is_same_call(const Node& a, const Node& b) { return a.op == b.op && a.group == b.group && a.peer == b.peer; }

// A call, or the kernels between two calls.
struct Cell {
    NodeList nodes;
    bool once_a_step = false;  // though its row has many micro-batches

    const Node& first() const { return *nodes[0]; }
    bool is_like(const Node& node) const { return is_same_call(first(), node); }
    bool is_like(const Cell& other) const {
        return is_like(other.first()) && std::ranges::equal(nodes, other.nodes, {}, &Node::kernel, &Node::kernel);
    }
};

struct Row {
    std::string layer;  // with # for its number
    std::string pass;
    std::vector<int> numbers;
    size_t micro_batches = 0;
    std::vector<Cell> cells;
};

// The head works chunk by chunk, so its cells come in repeating stretches.
void drop_repeats(std::vector<Cell>& cells) {
    const auto alike = [](const Cell& a, const Cell& b) { return a.is_like(b); };
    for (int64_t length = 1; 2 * length <= std::ssize(cells); length++) {
        for (int64_t at = 0; at + 2 * length <= std::ssize(cells);) {
            const auto stretch = cells.begin() + at;
            if (std::equal(stretch, stretch + length, stretch + length, alike)) {
                cells.erase(stretch + length, stretch + 2 * length);
            } else {
                at++;
            }
        }
    }
}

// Of the micro-batch that does the most. `by_micro_batch` has one pass of one layer.
std::vector<Cell> cells_of(const std::map<int, NodeList>& by_micro_batch) {
    const NodeList& nodes =
        std::ranges::max_element(by_micro_batch, {}, [](const auto& entry) { return entry.second.size(); })->second;
    std::vector<Cell> cells;
    for (const Node* node : nodes) {
        // The second half repeats the first, but for calls that only it makes.
        const auto in_first_half = [&](const Node* other) { return other->half == 0 && is_same_call(*other, *node); };
        if (node->half == 1 && (node->is_kernel() || std::ranges::any_of(nodes, in_first_half))) continue;
        // Outside the micro-batches every layer does the same, so there a cell holds all the nodes of one kind.
        const auto from = node->micro_batch < 0 || cells.empty() ? cells.begin() : cells.end() - 1;
        auto cell = std::find_if(from, cells.end(), [&](const Cell& other) { return other.is_like(*node); });
        if (cell == cells.end()) cell = cells.emplace(cells.end());
        cell->nodes.push_back(node);
    }
    drop_repeats(cells);
    for (Cell& cell : cells) {
        const auto has_it = [&](const auto& entry) {
            return std::ranges::any_of(entry.second, [&](const Node* node) { return cell.is_like(*node); });
        };
        cell.once_a_step = by_micro_batch.size() > 1 && std::ranges::count_if(by_micro_batch, has_it) == 1;
    }
    return cells;
}

// In the order in which they first compute. A layer's weights are gathered before that.
std::vector<Row> unfolded_rows(const Graph& graph) {
    using Key = std::pair<std::string, std::string>;
    std::map<Key, std::map<int, NodeList>> nodes;
    std::map<Key, const Node*> starts;
    for (const Node& node : graph.nodes) {
        const bool between_stages = node.is_message() && graph.groups[node.group].name == "pp";
        const std::string pass = node.pass == "reduce" && node.micro_batch >= 0 ? "backward" : node.pass;
        const Key key{node.micro_batch < 0 ? "" : between_stages ? name_of(node.op) : node.layer, pass};
        nodes[key][node.micro_batch].push_back(&node);
        const Node*& start = starts[key];
        if (start == nullptr || (!start->is_kernel() && node.is_kernel())) start = &node;
    }
    std::map<const Node*, Row> rows;
    for (const auto& [key, by_micro_batch] : nodes) {
        static const std::regex number(R"(\.(\d{1,9})(?=\.|$))");
        Row& row = rows[starts[key]] = {key.first, key.second, {}, by_micro_batch.size(), cells_of(by_micro_batch)};
        if (std::smatch match; std::regex_search(key.first, match, number)) {
            row.layer = fmt::format("{}.#{}", match.prefix().str(), match.suffix().str());
            row.numbers = {std::stoi(match[1])};
        }
    }
    std::vector<Row> list;
    list.reserve(rows.size());
    for (auto& [start, row] : rows) list.push_back(std::move(row));
    return list;
}

// Layers fold together if they make the same calls and the same kinds of matmul. The small kernels may differ, as
// where DeepStack adds to the first layers.
std::string signature_of(const Row& row) {
    std::string text = row.layer + row.pass;
    for (const Cell& cell : row.cells) {
        if (!cell.first().is_kernel()) text += fmt::format(" {} {}", cell.first().action(), cell.first().group);
        for (const Node* node : cell.nodes) text += node->is_matmul && node->kernel != "matmul" ? node->kernel : "";
    }
    return text;
}

std::vector<Row> fold_layers(std::vector<Row> rows) {
    std::vector<Row> folded;
    std::map<std::string, size_t> places;
    for (Row& row : rows) {
        const auto [place, is_new] = places.emplace(signature_of(row), folded.size());
        if (is_new) {
            folded.push_back(std::move(row));
            continue;
        }
        Row& first = folded[place->second];
        std::ranges::copy(row.numbers, std::back_inserter(first.numbers));
        for (Cell& cell : first.cells) {
            cell.once_a_step &= std::ranges::any_of(
                row.cells, [&](const Cell& other) { return other.once_a_step && other.is_like(cell.first()); });
        }
    }
    return folded;
}

std::string times(size_t count, const std::string& what) {
    return count == 1 ? what : fmt::format("{} x {}", count, what);
}

// The dearest are named, in order of issue, and the tooltip has all.
std::string draw_kernels(const Cell& cell) {
    std::vector<std::string> names;
    std::map<std::string, std::pair<int64_t, int64_t>> costs;
    for (const Node* node : cell.nodes) {
        if (!costs.contains(node->kernel)) names.push_back(node->kernel);
        costs[node->kernel].first += node->flops;
        costs[node->kernel].second += node->bytes;
    }
    std::vector<std::string> lines = names;
    while (lines.size() > most_kernels_named)
        lines.erase(std::ranges::min_element(lines, {}, [&](const std::string& name) { return costs[name]; }));
    for (std::string& line : lines) line = line.substr(0, line.rfind("_backward"));  // the row says so
    if (lines.size() < names.size()) lines.push_back(fmt::format("and {} more", names.size() - lines.size()));
    return fmt::format(R"(<td href="#" tooltip="{}">{}</td>)", fmt::join(names, ", "), fmt::join(lines, "<br/>"));
}

std::string draw_call(const Graph& graph, const Cell& cell) {
    const Node& first = cell.first();
    int64_t bytes = 0;
    for (const Node* node : cell.nodes) bytes += node->bytes;
    const NamedGroup& group = graph.groups[first.group];
    const std::string with =
        first.is_message() ? fmt::format("{} {}", first.op == Op::send ? "to" : "from", first.peer) : group.name;
    const char* colour = first.is_message() ? "#c7e9c0" : first.op == Op::all_gather ? "#c6dbef" : "#fdd0a2";
    return fmt::format(R"(<td bgcolor="{}" href="#" tooltip="ranks {:.200}"><b>{}</b><br/>{}<br/>{}{}</td>)", colour,
                       list_ranks(group.ranks), times(cell.nodes.size(), first.action()), with,
                       bytes < 1024 ? count_of(bytes, "byte") : format_bytes(bytes),
                       cell.once_a_step ? "<br/>once a step" : "");
}

std::string draw_row(const Graph& graph, Row row) {
    std::ranges::sort(row.numbers);
    for (const std::string_view prefix : {"model.", "language_model."}) {
        if (row.layer.starts_with(prefix)) row.layer.erase(0, prefix.size());
    }
    if (const size_t mark = row.layer.find('#'); mark != row.layer.npos)
        row.layer.replace(mark, 1, fmt::format("{:.24}", list_ranks(row.numbers)));
    std::string text = fmt::format(R"(<td port="name" width="160" bgcolor="#f0f0f0">{}{}<b>{}</b>{}</td>)", row.layer,
                                   row.layer.empty() ? "" : "<br/>", row.pass,
                                   row.micro_batches > 1 ? fmt::format(" x {}", row.micro_batches) : "");
    for (const Cell& cell : row.cells) text += cell.first().is_kernel() ? draw_kernels(cell) : draw_call(graph, cell);
    return text;
}

}  // namespace

std::string draw(const Graph& graph) {
    std::string text = fmt::format(
        "digraph step {{\n"
        "graph [label=\"rank {} ({}){}\", labelloc=t, fontname=Helvetica, ranksep=0.02, size=\"20,11\"];\n"
        "node [shape=plain, fontname=Helvetica, fontsize=9];\n"
        "edge [arrowsize=0.4];\n",
        graph.rank, graph.role,
        std::ranges::count(graph.nodes, 1, &Node::half) > 0 ? ", with one of each micro-batch's two halves" : "");
    const std::vector<Row> rows = fold_layers(unfolded_rows(graph));
    for (size_t row = 0; row < rows.size(); row++) {
        text += fmt::format(R"(n{} [label=<<table border="0" cellborder="1" cellspacing="0"><tr>{}</tr></table>>];)",
                            row, draw_row(graph, rows[row]));
        text += row > 0 ? fmt::format("\nn{}:name:s -> n{}:name:n;\n", row - 1, row) : "\n";
    }
    return text + "}\n";
}

}  // namespace titanite
