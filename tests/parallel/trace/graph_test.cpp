// A recorded step and a planned one are the same graph, its edges are true, and other programs can read it.
#include <set>

#include "core/random.h"
#include "kernels/elementwise.h"
#include "parallel/trace/graph.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

Json nodes_of(const fs::path& folder, int rank) {
    return read_json(folder / fmt::format("rank-{}.json", rank))["nodes"];
}

Words as_plan(Words train, int ranks) {
    train[0] = "plan";
    return train + Words{"--ranks", std::to_string(ranks), "--json"};
}

// A line for each node, without its times.
Words comparable(const Json& nodes) {
    Words lines;
    for (Json node : nodes) {
        for (const char* key : {"start", "seconds"}) node.erase(key);
        lines.push_back(node.dump());
    }
    return lines;
}

// What is sent was made by something, and what is received is used, whichever kind of call carries it.
void check_edges(const Json& nodes) {
    std::vector<bool> used(nodes.size());
    int faults = 0;
    for (const Json& node : nodes) {
        for (const int dep : node["deps"]) {
            faults += dep >= node["id"];
            used.at(dep) = true;
        }
    }
    for (const Json& node : nodes) {
        const std::string op = node["op"];
        if (op == "kernel" || node["bytes"] == 0) continue;
        const bool in_pass = !node["micro_batch"].is_null();
        const bool is_made = op == "recv" || op == "all_gather" || !node["deps"].empty();
        const bool is_used = op == "send" || !in_pass || used[node["id"]];
        // A stage may only hand on features, and a rank without labels or tokens has no use for what it gathers.
        if (!is_made || (!is_used && op != "all_gather")) FAIL_CHECK(node.dump());
    }
    CHECK(faults == 0);
}

// Returns the kinds of call that there were.
std::set<std::string> check_plan(const std::string& name, int ranks, const std::string& flags) {
    INFO(name, " ", flags);
    const Scratch scratch;
    const Words train = ReferenceCase(name).train_words(scratch / "run") + words_of("--steps 1 " + flags);
    succeed(train + Words{"--graph", scratch / "real"}, ranks);
    const Json plan = succeed(as_plan(train, ranks) + Words{"--graph", scratch / "plan"}).json_lines().at(0);
    const Json real = read_lines(scratch / "run/metrics.jsonl")[0];
    CHECK(plan["calls_proved"] == true);
    CHECK(plan["fits"] == true);
    CHECK(plan["tokens"] == real["tokens"]);

    std::set<std::string> kinds;
    for (int rank = 0; rank < ranks; rank++) {
        INFO("rank ", rank);
        const Json nodes = nodes_of(scratch / "real", rank);
        const Words recorded = comparable(nodes);
        const Words planned = comparable(nodes_of(scratch / "plan", rank));
        const auto [a, b] = std::mismatch(recorded.begin(), recorded.end(), planned.begin(), planned.end());
        CHECK((a == recorded.end() ? "the end" : *a) == (b == planned.end() ? "the end" : *b));
        check_edges(nodes);
        for (const Json& node : nodes) kinds.insert(node["op"]);
        for (const std::string key : {"role", "parameter_bytes", "peak_bytes"}) {
            CHECK(plan["ranks"][rank][key] == real["ranks"][rank][key]);
        }
    }
    return kinds;
}

// Protocol Buffers, read without their schema: each field's numbers and strings.
struct Fields {
    explicit Fields(std::string_view bytes) {
        while (!bytes.empty()) {
            const uint64_t key = varint(bytes);
            REQUIRE((key % 8 == 0 || key % 8 == 2));
            key % 8 == 0 ? numbers[key / 8].push_back(varint(bytes)) : strings[key / 8].push_back(counted(bytes));
        }
    }
    static uint64_t varint(std::string_view& bytes) {
        uint64_t value = 0;
        for (int shift = 0;; shift += 7) {
            const auto byte = static_cast<uint8_t>(bytes.at(0));
            bytes.remove_prefix(1);
            value |= uint64_t{byte & 0x7fU} << shift;
            if (byte < 0x80) return value;
        }
    }
    static std::string counted(std::string_view& bytes) {
        const uint64_t length = varint(bytes);
        std::string value(bytes.substr(0, length));
        bytes = bytes.substr(length);
        return value;
    }

    std::map<uint64_t, std::vector<uint64_t>> numbers;
    std::map<uint64_t, Words> strings;
};

// Chakra's node, in the terms of ours.
Json from_chakra(const std::string& bytes, const Json& groups, int rank) {
    Fields fields(bytes);
    Json attributes;
    for (const std::string& text : fields.strings[10]) {
        Fields attribute(text);
        attributes[attribute.strings[1].at(0)] =
            attribute.numbers.empty() ? Json(attribute.strings[29].at(0)) : Json(attribute.numbers.begin()->second[0]);
    }
    Json node{{"id", fields.numbers[1].at(0)}, {"name", fields.strings[2].at(0)}, {"deps", fields.numbers[5]}};
    const uint64_t type = fields.numbers[3].at(0);
    if (type == 4) node.update({{"op", "kernel"}, {"flops", attributes["num_ops"]}});
    if (type != 4) node["bytes"] = attributes["comm_size"];
    if (type == 5 || type == 6) {
        CHECK(attributes[type == 5 ? "comm_src" : "comm_dst"] == rank);
        node.update({{"op", type == 5 ? "send" : "recv"}, {"peer", attributes[type == 5 ? "comm_dst" : "comm_src"]}});
    }
    if (type == 7) {
        const std::map<int, std::string> ops{
            {0, "all_reduce"}, {2, "all_gather"}, {6, "all_to_all"}, {7, "reduce_scatter"}};
        node.update(
            {{"op", ops.at(attributes["comm_type"])}, {"group", groups.at(attributes["pg_name"].get<std::string>())}});
    }
    return node;
}

}  // namespace

TEST_CASE("graph: the plan makes the calls and the peak of a real run, along each axis") {
    using Kinds = std::set<std::string>;
    CHECK(check_plan("vl-dense", 1, "--recompute full") == Kinds{"kernel"});
    CHECK(check_plan("llama", 3, "--micro-tokens 150") ==
          Kinds{"kernel", "all_gather", "reduce_scatter", "all_reduce"});
    check_plan("qwen3", 2, "--dp 2 --dtype bf16 --lora-rank 2");
    check_plan("vl-dense", 2, "--tp 2 --vision-tp 2 --batch-size 4");
    CHECK(check_plan("qwen3", 2, "--cp 2").contains("all_to_all"));
    CHECK(check_plan("vl-dense", 2, "--pp 2 --pp-schedule zbv --batch-size 4").contains("recv"));
    check_plan("qwen3-moe", 2, "--ep 2 --moe-balance-loss 0.01");
}

TEST_CASE("graph: so it does for HSDP with TP, for placed towers, and where memory is short") {
    check_plan("qwen3", 8, "--dp 2 --fsdp 2 --tp 2");
    check_plan("vl-dense", 6, "--place embedding=4,0 vision=0,5 --batch-size 4");
    check_plan("vl-moe", 6, "--place embedding=0,3 vision=0,3 --pp 2 --ep 2 --batch-size 4");
    check_plan("qwen3", 2, "--max-memory 0.012 --micro-tokens 100000");
}

TEST_CASE("graph: two nodes are ordered exactly if one writes elements that the other touches") {
    const Random random(6, "graph");
    int64_t draws = 0;
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random.bits(draws++) % limit); };
    const auto device = Device::null();
    Mesh mesh(*device);
    Recorder recorder(mesh);
    const Watching watching(*device, recorder);

    constexpr int count = 150;
    using Cells = std::set<std::array<int64_t, 3>>;  // allocation, row and column
    std::vector<Cells> read(count), written(count);
    std::array<Tensor, 2> tensors;
    for (int node = 0; node < count; node++) {
        for (Tensor& tensor : tensors) {
            if (tensor && below(40) > 0) continue;
            tensor = {};
            tensor = device->empty(DType::fp32, 6, 8);  // at the same address
        }
        const int64_t rows = 2 + below(3), columns = 1 + below(7);
        const auto view = [&](Cells& cells) {
            const Tensor& whole = tensors[below(2)];
            const int64_t top = below(7 - rows), left = below(9 - columns);
            for (int64_t cell = 0; cell < rows * columns; cell++)
                cells.insert({whole.allocation().number, top + cell / columns, left + cell % columns});
            return whole.slice_rows(top, rows).slice_columns(left, columns);
        };
        const Tensor out = view(written[node]);
        device->run(Copy{out, view(read[node])});
    }
    const Graph graph = recorder.finish({std::vector<Span>(count), {}}, false);

    const auto meet = [](const Cells& a, const Cells& b) {
        return std::any_of(a.begin(), a.end(), [&](const auto& cell) { return b.contains(cell); });
    };
    std::vector<std::set<int>> ancestors(count);
    int conflicts = 0, missing = 0, invented = 0;
    for (int node = 0; node < count; node++) {
        const std::vector<int>& deps = graph.nodes[node].deps;
        ancestors[node].insert(deps.begin(), deps.end());
        for (const int dep : deps) ancestors[node].insert(ancestors[dep].begin(), ancestors[dep].end());
        for (int other = 0; other < node; other++) {
            const bool conflict = meet(written[node], read[other]) || meet(written[node], written[other]) ||
                                  meet(read[node], written[other]);
            conflicts += conflict;
            missing += conflict && !ancestors[node].contains(other);
            invented += !conflict && std::count(deps.begin(), deps.end(), other) > 0;
        }
    }
    CHECK(conflicts > 500);
    CHECK(missing == 0);
    CHECK(invented == 0);
}

TEST_CASE("graph: one that cannot be written costs only a warning, and config.toml does not ask for it again") {
    const Scratch scratch;
    fs::create_directories(scratch / "graph/rank-0.dot");
    const Words flags{"--steps", "1", "--graph", scratch / "graph"};
    check_mentions(succeed(ReferenceCase("llama").train_words(scratch / "run") + flags, 2).errors,
                   {"without its graph"});
    CHECK(fs::exists(scratch / "run/model"));
    CHECK(read_file(scratch / "run/config.toml").find("graph =") == std::string::npos);
}

TEST_CASE("graph: a later step of some ranks, in every format") {
    const Scratch scratch;
    const fs::path folder = scratch / "graph";
    const Words train = ReferenceCase("llama").train_words(scratch / "run") +
                        words_of("--steps 2 --batch-size 4 --pp 2 --graph-step 2 --graph") + Words{folder};
    succeed(as_plan(train, 4));
    const Words planned = comparable(nodes_of(folder, 3));
    scratch.write("graph/rank-notes.json", "mine");
    const Outcome outcome = succeed(train + words_of("--graph-ranks 3,1 --log-collectives"), 4);
    CHECK(!fs::exists(folder / "rank-0.json"));
    CHECK(fs::exists(folder / "rank-notes.json"));
    check_mentions(outcome.errors, {"rank 3: forward 0 of lm_head: all_gather in fsdp [2-3]: MPI_Issend and MPI_Irecv(",
                                    "send in pp [1,3]: MPI_Issend(", "rank 1: on the host: MPI_Iallgatherv(8 bytes)"});
    CHECK(outcome.errors.find("rank 0: ") == std::string::npos);

    const Json nodes = nodes_of(folder, 3);
    CHECK(comparable(nodes) == planned);
    double computing = 0;
    int too_early = 0;
    const auto end_of = [](const Json& node) { return node["start"].get<double>() + node["seconds"].get<double>(); };
    for (const Json& node : nodes) {
        if (node["op"] == "kernel") computing += node["seconds"].get<double>();
        for (const int dep : node["deps"]) too_early += node["start"].get<double>() < end_of(nodes[dep]) - 1e-9;
    }
    CHECK(too_early == 0);
    CHECK(computing > 0);
    CHECK(computing < read_lines(scratch / "run/metrics.jsonl")[1]["seconds"].get<double>());

    const std::string trace = read_file(folder / "chakra.3.et");
    const Json groups = read_json(folder / "groups.json");
    std::string_view rest = trace;
    CHECK(Fields(Fields::counted(rest)).strings[1] == Words{"1.0.0"});
    int differences = 0;
    for (const Json& node : nodes) {
        const Json theirs = from_chakra(Fields::counted(rest), groups, 3);
        for (const auto& field : theirs.items()) differences += node.at(field.key()) != field.value();
    }
    CHECK(differences == 0);
    CHECK(rest.empty());

    const Json timeline = read_json(folder / "timeline.json");
    std::set<std::string> tracks;
    std::map<int, double> free_at;
    size_t slices = 0;
    int overlaps = 0;
    for (const Json& event : timeline["traceEvents"]) {
        if (event["name"] == "thread_name")
            tracks.insert(event["pid"].dump() + event["args"]["name"].get<std::string>());
        if (event["ph"] != "X") continue;
        const double start = event["ts"];
        overlaps += start < std::exchange(free_at[event["tid"]], start + event["dur"].get<double>()) - 1e-4;
        slices += event["pid"] == 3 && event["args"].contains("id");
    }
    CHECK(slices == nodes.size());
    CHECK(overlaps == 0);
    for (const char* track : {"1kernels", "3kernels", "3passes", "3layers", "3fsdp", "3pp"})
        CHECK(tracks.contains(track));

    const Outcome drawn = succeed({"-Tsvg", folder / "rank-3.dot"}, 1, {"TITANITE=dot"});
    CHECK(drawn.errors.empty());
    check_mentions(drawn.out, {"lm_head", "reduce_scatter", "cross_entropy", "from 1"});
}

TEST_CASE("graph: the drawing folds layers and micro-batches, and keeps every kind of call") {
    const Scratch scratch;
    succeed(words_of("plan --model qwen3-vl-8b --ranks 16 --tp 2 --cp 2 --pp 2 --graph-ranks 8 --graph") +
            Words{scratch / "g"});
    const std::string drawing = read_file(scratch / "g/rank-8.dot");
    CHECK(std::ranges::count(drawing, '\n') < 30);
    check_mentions(drawing, {"layers.18-35<br/><b>forward</b> x 8", "once a step"});
    const Json graph = Json::parse(read_file(scratch / "g/rank-8.json"));
    std::set<std::string> calls;
    for (const Json& node : graph["nodes"]) {
        if (node["op"] != "kernel")
            calls.insert(fmt::format("{}</b><br/>{}<br/>", node["op"].get<std::string>(),
                                     !node.contains("peer") ? node["stream"].get<std::string>()
                                     : node["op"] == "send" ? "to 0"
                                                            : "from 0"));
    }
    CHECK(calls.size() >= 8);
    for (const std::string& call : calls) check_mentions(drawing, {call});
}

}  // namespace titanite::test
