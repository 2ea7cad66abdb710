#include "parallel/trace/graph_files.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <cmath>

#include "core/json.h"
#include "core/protobuf.h"

namespace titanite {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Span, start, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Node, op, kernel, layer, pass, micro_batch, half, deps, flops, is_matmul, bytes,
                                   group, peer, stream, time)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NamedGroup, name, ranks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Graph, rank, role, measured, groups, nodes)

namespace {

std::string text_of(const Json& value) { return value.dump(); }

// --- rank-R.json, with a node to a line

std::string as_json(const Graph& graph) {
    std::string text = fmt::format(R"({{"rank":{},"role":{},"times":"{}","nodes":[)", graph.rank, text_of(graph.role),
                                   graph.measured ? "measured" : "estimated");
    for (size_t id = 0; id < graph.nodes.size(); id++) {
        const Node& node = graph.nodes[id];
        Json line{{"id", id}, {"op", name_of(node.op)}, {"name", node.name()}, {"deps", node.deps}};
        if (node.is_kernel()) {
            line.update({{"kernel", node.kernel}, {"flops", node.flops}, {"memory_bytes", node.bytes}});
        } else if (node.is_message()) {
            line.update({{"peer", node.peer}, {"bytes", node.bytes}});
        } else {
            line.update({{"group", graph.groups[node.group].ranks}, {"bytes", node.bytes}});
        }
        line.update({{"layer", node.layer},
                     {"pass", node.pass},
                     {"micro_batch", node.micro_batch < 0 ? Json() : Json(node.micro_batch)},
                     {"stream", node.stream},
                     {"start", node.time.start},
                     {"seconds", node.time.end - node.time.start}});
        text += (id == 0 ? "\n" : ",\n") + text_of(line);
    }
    return text + "\n]}\n";
}

// --- timeline.json, in Chrome's trace event format. A rank is a process there, and a stream a thread.

class RankTimeline {
public:
    explicit RankTimeline(const Graph& graph) : rank_(graph.rank) {
        describe("process_name", 0, {{"name", fmt::format("rank {} ({})", rank_, graph.role)}});
        describe("process_sort_index", 0, {{"sort_index", rank_}});
        add_runs(graph, "passes", [](const Node& node) {
            const std::string pass = node.pass == "recompute" ? "backward" : node.pass;
            return node.micro_batch < 0 ? pass : fmt::format("{} {}", pass, node.micro_batch);
        });
        add_runs(graph, "layers", [](const Node& node) { return node.layer; });
        for (const bool kernels : {true, false}) {
            for (size_t id = 0; id < graph.nodes.size(); id++) {
                const Node& node = graph.nodes[id];
                if (node.is_kernel() != kernels) continue;
                Json arguments{{"id", id}, {"layer", node.layer}, {"pass", node.pass}, {"bytes", node.bytes}};
                if (node.is_kernel()) arguments["flops"] = node.flops;
                if (node.is_message()) arguments["peer"] = node.peer;
                add(node.stream, node.action(), node.time, arguments);
            }
        }
    }

    std::string text;

private:
    // One slice for each run of kernels that have the same name. The sums that end a reduction come a block late, and
    // would break up the runs. A wait that is long enough to see does end one.
    template <class Name>
    void add_runs(const Graph& graph, const std::string& stream, const Name& name_for) {
        std::vector<std::pair<std::string, Span>> runs;
        const double visible = graph.nodes.back().time.end / 500;
        for (const Node& node : graph.nodes) {
            if (!node.is_kernel() || (node.pass == "reduce" && node.micro_batch >= 0)) continue;
            std::string name = name_for(node);
            if (runs.empty() || runs.back().first != name || node.time.start - runs.back().second.end > visible)
                runs.emplace_back(std::move(name), node.time);
            runs.back().second.end = node.time.end;
        }
        for (const auto& [name, span] : runs) {
            if (!name.empty()) add(stream, name, span, Json::object());
        }
    }

    // Slices on one track may not overlap, so a stream with several messages under way gets more tracks.
    void add(const std::string& stream, const std::string& name, Span span, const Json& arguments) {
        const int64_t start = std::llround(span.start * 1e9);
        const int64_t end = std::llround(span.end * 1e9);
        auto track = std::find_if(tracks_.begin(), tracks_.end(),
                                  [&](const Track& other) { return other.stream == stream && other.free_at <= start; });
        if (track == tracks_.end()) {
            track = tracks_.insert(track, {stream});
            describe("thread_name", std::ssize(tracks_), {{"name", stream}});
            describe("thread_sort_index", std::ssize(tracks_), {{"sort_index", tracks_.size()}});
        }
        track->free_at = end;
        write("X", name, track - tracks_.begin() + 1,
              {{"ts", static_cast<double>(start) / 1e3},
               {"dur", static_cast<double>(end - start) / 1e3},
               {"args", arguments}});
    }

    void describe(const char* what, int64_t track, const Json& arguments) {
        write("M", what, track, {{"args", arguments}});
    }

    // Perfetto wants each thread's number to be the only one of its kind, in all processes.
    void write(const char* phase, const std::string& name, int64_t track, const Json& rest) {
        Json event{{"ph", phase}, {"name", name}, {"pid", rank_}, {"tid", int64_t{rank_} * 10000 + track}};
        event.update(rest);
        text += (text.empty() ? "" : ",\n") + text_of(event);
    }

    struct Track {
        std::string stream;
        int64_t free_at = 0;  // in nanoseconds
    };

    int rank_;
    std::vector<Track> tracks_;
};

// --- chakra.R.et: protobuf messages, each after its length. The numbers of the fields are those of Chakra's
// et_def.proto.

namespace chakra {
enum NodeField { id = 1, name, type, ctrl_deps, data_deps, start_micros, duration_micros, attribute = 10 };
enum ValueField { int32 = 7, int64 = 9, uint64 = 13, boolean = 27, string = 29 };
enum NodeType { compute = 4, send, receive, collective };
const std::map<Op, int> collective_types{
    {Op::all_reduce, 0}, {Op::all_gather, 2}, {Op::all_to_all, 6}, {Op::reduce_scatter, 7}};
}  // namespace chakra

// Data alone would let a simulator start every gather of weights at once. So the control edges keep the order of
// issue: a node follows the one before it on its stream, and a call follows the last kernel.
std::string as_chakra(const Graph& graph, const std::vector<int>& group_numbers) {
    std::string file;
    const auto append = [&](const Protobuf& message) {
        file += Protobuf::varint(message.bytes().size()) + message.bytes();
    };
    append(Protobuf().text(1, "1.0.0"));  // the schema's version
    std::map<std::string, int> last_on;
    std::map<std::pair<Op, int>, int> messages;  // so far, with each peer: that is how the two ends pair them
    for (int id = 0; id < std::ssize(graph.nodes); id++) {
        const Node& node = graph.nodes[id];
        const int type = node.is_kernel()      ? chakra::compute
                         : !node.is_message()  ? chakra::collective
                         : node.op == Op::send ? chakra::send
                                               : chakra::receive;
        Protobuf message;
        message.integer(chakra::id, id).text(chakra::name, node.name()).integer(chakra::type, type);
        const auto follow = [&](const std::string& stream) {
            if (const auto last = last_on.find(stream); last != last_on.end())
                message.integer(chakra::ctrl_deps, last->second);
        };
        follow("kernels");
        if (!node.is_kernel()) follow(node.stream);
        if (!node.is_message()) last_on[node.stream] = id;  // the messages of one call must be free to go together
        for (const int dep : node.deps) message.integer(chakra::data_deps, dep);
        message.integer(chakra::start_micros, std::llround(node.time.start * 1e6));
        message.integer(chakra::duration_micros, std::llround((node.time.end - node.time.start) * 1e6));

        const auto set = [&](const char* name, chakra::ValueField field, int64_t value) {
            message.message(chakra::attribute, Protobuf().text(1, name).integer(field, value));
        };
        set("is_cpu_op", chakra::boolean, 0);
        if (node.is_kernel()) {
            set("num_ops", chakra::int64, node.flops);
            set("tensor_size", chakra::uint64, node.bytes);
        } else if (node.is_message()) {
            set("comm_size", chakra::int64, node.bytes);
            set("comm_src", chakra::int32, node.op == Op::send ? graph.rank : node.peer);
            set("comm_dst", chakra::int32, node.op == Op::send ? node.peer : graph.rank);
            set("comm_tag", chakra::int32, messages[{node.op, node.peer}]++);
        } else {
            set("comm_size", chakra::int64, node.bytes);
            set("comm_type", chakra::int64, chakra::collective_types.at(node.op));
            const std::string group = std::to_string(group_numbers[node.group]);
            message.message(chakra::attribute, Protobuf().text(1, "pg_name").text(chakra::string, group));
        }
        append(message);
    }
    return file;
}

// Whether the file is a graph's, by its name and by how it opens. A name of ours on anything else is an InputError.
bool is_of_a_graph(const fs::path& path) {
    const std::pair<const char*, std::string_view> kinds[] = {{"timeline.json", R"({"otherData":{"times":)"},
                                                              {"groups.json", "{\n\"1\": ["},
                                                              {"rank-+([0-9]).json", R"({"rank":)"},
                                                              {"rank-+([0-9]).dot", "digraph step {"},
                                                              {"chakra.+([0-9]).et", "\7\n\0051.0.0"}};
    for (const auto& [pattern, opening] : kinds) {
        if (fnmatch(pattern, path.filename().c_str(), FNM_EXTMATCH) != 0 || fs::is_directory(path)) continue;
        const File file = File::open(path);
        std::string start(std::min(file.size(), std::ssize(opening)), '\0');
        file.read(0, start.data(), std::ssize(start));
        if (start == opening || start.empty() || start == "{\n}\n") return true;  // a lone rank has no groups
        throw InputError("--graph would overwrite {}, which is no graph's; choose another folder", path.string());
    }
    return false;
}

// An earlier graph may have had more ranks, and their files would seem to be a part of this one.
File start_folder(const fs::path& folder) {
    try {
        fs::create_directories(folder);
        std::vector<fs::path> earlier;
        std::ranges::copy_if(fs::directory_iterator(folder), std::back_inserter(earlier), is_of_a_graph);
        for (const fs::path& path : earlier) fs::remove(path);
        return File::create(folder / "timeline.json");
    } catch (const fs::filesystem_error& error) {
        throw InputError("--graph {}: cannot use that folder: {}", folder.string(), error.code().message());
    } catch (const RunError& error) {
        throw InputError("--graph {}: {}", folder.string(), error.what());
    }
}

}  // namespace

GraphFiles::GraphFiles(fs::path folder) : folder_(std::move(folder)), timeline_(start_folder(folder_)) {}

void GraphFiles::add(const Graph& graph) {
    std::vector<int> numbers;
    numbers.reserve(graph.groups.size());
    for (const NamedGroup& group : graph.groups)
        numbers.push_back(group_numbers_.emplace(group.ranks, group_numbers_.size() + 1).first->second);
    write_file(folder_ / fmt::format("rank-{}.json", graph.rank), as_json(graph));
    write_file(folder_ / fmt::format("rank-{}.dot", graph.rank), draw(graph));
    write_file(folder_ / fmt::format("chakra.{}.et", graph.rank), as_chakra(graph, numbers));
    timeline_.append(timeline_.size() > 0 ? ",\n"
                                          : fmt::format(R"({{"otherData":{{"times":"{}"}},"traceEvents":[)"
                                                        "\n",
                                                        graph.measured ? "measured" : "estimated"));
    timeline_.append(RankTimeline(graph).text);
}

void GraphFiles::finish() {
    timeline_.append("\n]}\n");
    std::vector<std::string> lines(group_numbers_.size());
    for (const auto& [ranks, number] : group_numbers_)
        lines[number - 1] = fmt::format("\n\"{}\": [{}]", number, fmt::join(ranks, ", "));
    write_file(folder_ / "groups.json", fmt::format("{{{}\n}}\n", fmt::join(lines, ",")));
}

std::string serialize(const Graph& graph) { return nlohmann::json(graph).dump(); }
Graph deserialize_graph(const std::string& bytes) { return nlohmann::json::parse(bytes).get<Graph>(); }

}  // namespace titanite
