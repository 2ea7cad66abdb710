// Every copy of a parameter stays equal to the bit: among replicas, and at both ends of a pipeline with a tied table.
#include "commands/train/report/run_log.h"
#include "model/io/weights.h"
#include "model/step.h"
#include "parallel/comm/mpi_link.h"
#include "parallel/optim/optimizer.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

// Each data rank has a sample of its own, so each replica works out a different gradient.
void take_steps(Model& model, int steps) {
    const Layout& layout = model.mesh().layout();
    Sample sample;
    for (int i = 0; i < 20; i++)
        sample.input_ids.push_back((7 * i + 31 * layout.data_rank_of(model.mesh().rank())) % 600);
    sample.labels = sample.input_ids;
    sample.labels[0] = no_label;
    std::vector<PackedSamples> micro_batches(1);
    int64_t bytes_read = 0;
    micro_batches[0].append(sample, nullptr, bytes_read);
    const BatchPlan plan = plan_batch(std::vector(layout.data_ranks(), sample.shape()), layout.data_ranks(), 1);
    Optimizer optimizer(model.parameters(), {.clip = 0.1});
    for (int step = 1; step <= steps; step++) train_on_batch(model, optimizer, plan, micro_batches, step, 0.01);
}

// For each shard, what every rank that has a copy of it holds.
std::map<std::string, std::vector<Json>> all_copies(Model& model, const World& world) {
    Json mine;
    for (const ParamBuffer& buffer : model.parameters().buffers()) {
        const std::string shard =
            fmt::format("{} in {} parts, part {}, from {}", buffer.params()[0].slices[0].name, buffer.kind().parts,
                        world.rank() % buffer.kind().parts, buffer.shard().first);
        const std::string_view bytes(reinterpret_cast<const char*>(buffer.own().weights.address()),
                                     buffer.own().weights.bytes());
        mine[shard] = std::hash<std::string_view>()(bytes);
    }
    std::map<std::string, std::vector<Json>> copies;
    for (const std::string& text : world.all_gather(mine.dump())) {
        const Json theirs = Json::parse(text);
        for (const auto& item : theirs.items()) copies[item.key()].push_back(item.value());
    }
    return copies;
}

}  // namespace

TEST_CASE("under mpirun only: copies" * doctest::skip()) {
    const World world;
    if (world.size() == 1) return;  // a pattern of names happened to take it in
    const auto device = Device::cpu(64 << 20, 1);
    Mesh mesh(*device, {.dp = 3, .tp = 2, .pipeline = {2}}, world.rank(),
              [&](const std::vector<int>& ranks) { return link_by_mpi(world, *device, ranks); });
    Model model({ModelConfig::load(fixture("qwen3/model"), true)}, mesh);
    load_weights(model, {.seed = 1});
    const auto before = all_copies(model, world);
    take_steps(model, 3);
    for (const auto& entry : all_copies(model, world)) {
        INFO(entry.first);
        const std::vector<Json>& copies = entry.second;
        CHECK(copies.size() == (entry.first.starts_with("model.embed_tokens") ? 6 : 3));
        CHECK(std::count(copies.begin(), copies.end(), copies[0]) == std::ssize(copies));
        const bool holds_matrices = entry.first.ends_with("part 1, from 0");
        if (holds_matrices) CHECK(copies[0] != before.at(entry.first)[0]);
    }
}

TEST_CASE("layouts: all copies of a parameter stay equal to the bit") {
    const Outcome outcome =
        succeed({"--no-skip", "--test-case=under mpirun only: copies"}, 12, {use_program("run_tests")});
    check_mentions(outcome.out, {"1 passed, 0 failed"});
}

TEST_CASE("layouts: the slowest rank is named only when it is far behind") {
    CHECK(find_straggler({10, 10, 16, 10}) == std::pair(2, 16 / 11.5));
    CHECK(!find_straggler({10, 10, 13, 10}));
    CHECK(!find_straggler({0.1, 0.5}));
    CHECK(!find_straggler({100}));
}

}  // namespace titanite::test
