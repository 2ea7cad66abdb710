// Pipeline schedules and stages, and what a layout makes ranks hold and send. None of these starts a process.
#include <set>

#include "model/memory.h"
#include "model/stages.h"
#include "model/step.h"
#include "parallel/schedule.h"
#include "tests/support/observer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

using enum Work;
using Key = std::tuple<Work, int, int>;

// Checks that each action comes once, after all that it needs. Returns the most chunks' activations that a stage held.
int check_order(const Pipeline& pipeline, int micro_batches, bool training) {
    const bool defers = pipeline.schedule == Schedule::zero_bubble_v;
    std::set<Key> done;
    std::vector<int> held(pipeline.stages);
    int most = 0;
    int computed = 0;
    bool sound = true;
    for (const Action& action : order_step(pipeline, micro_batches, training)) {
        const auto is_done = [&](Work work, int chunk) { return done.contains({work, chunk, action.micro_batch}); };
        const auto has_come = [&](Work work, Work p2p, int from) {
            if (from < 0 || from == pipeline.chunks()) return true;
            return is_done(pipeline.stage_of(from) == pipeline.stage_of(action.chunk) ? work : p2p, from);
        };
        if (action.work == forward) sound &= has_come(forward, send_forward, action.chunk - 1);
        if (action.work == backward)
            sound &= is_done(forward, action.chunk) && has_come(backward, send_backward, action.chunk + 1);
        if (action.work == send_forward) sound &= is_done(forward, action.chunk);
        if (action.work == send_backward || action.work == weights) sound &= is_done(backward, action.chunk);
        sound &= done.insert({action.work, action.chunk, action.micro_batch}).second;
        computed += action.is_p2p() ? 0 : 1;
        int& count = held[pipeline.stage_of(action.chunk)];
        count += action.work == forward ? 1 : action.work == (defers ? weights : backward) ? -1 : 0;
        most = std::max(most, count);
    }
    CHECK(sound);
    CHECK(computed == micro_batches * pipeline.chunks() * (!training ? 1 : defers ? 3 : 2));
    return most;
}

// The bytes that a rank puts into all-gathers in a step's forward and backward passes.
int64_t gathered_bytes(const Layout& layout, int micro_batches) {
    const auto device = Device::null();
    Mesh mesh(*device, layout, 0);
    Model model({ModelConfig::load(fixture("llama/model"), true)}, mesh);
    model.parameters().gather_replicated();
    int64_t bytes = 0;
    Observer observer(
        *device, [&](const OpInfo& op) { bytes += op.name == std::string("all_gather") ? op.reads[0]->bytes() : 0; });
    run_batch(model, plan_batch(std::vector(2 * micro_batches, SampleShape{10, 5}), 2, 1), {});
    return bytes;
}

}  // namespace

TEST_CASE("schedules: every order is whole and sound, and holds no more than it should") {
    for (int stages = 1; stages <= 7; stages++) {
        for (int micro_batches = 1; micro_batches <= 17; micro_batches++) {
            INFO(stages, " stages, ", micro_batches, " micro-batches");
            CHECK(check_order({stages, 1, Schedule::gpipe}, micro_batches, true) == micro_batches);
            CHECK(check_order({stages, 1, Schedule::one_f_one_b}, micro_batches, true) ==
                  std::min(stages, micro_batches));
            CHECK(check_order({stages, 2, Schedule::zero_bubble_v}, micro_batches, true) <= 2 * stages);
            check_order({stages, 2, Schedule::zero_bubble_v}, micro_batches, false);
            for (const int chunks : {1, 2, 3}) {
                CHECK(check_order({stages, chunks, Schedule::interleaved}, micro_batches, true) <
                      (chunks + 1) * stages);
                check_order({stages, chunks, Schedule::interleaved}, micro_batches, false);
            }
        }
    }
}

TEST_CASE("stages: the ViT and the head take the place of layers") {
    const Scratch scratch;
    succeed({"new", "--model", "qwen3-vl-2b", "--out", scratch / "2b"});
    const ModelConfig config = ModelConfig::load(scratch / "2b", true);
    // The ViT costs about 6.6 layers, and the head 2.9.
    CHECK(layers_in_chunks(config, {.pipeline = {4}}) == std::vector<int64_t>{3, 9, 9, 7});
    CHECK(layers_in_chunks(config, {}) == std::vector<int64_t>{28});
}

TEST_CASE("replication: a replicated parameter is not gathered in a step, and a kept one only once") {
    const int64_t once = gathered_bytes({.fsdp = 2, .keep_weights = true}, 1);
    CHECK(once > 0);
    CHECK(gathered_bytes({.fsdp = 2, .keep_weights = true}, 3) == once);
    // Twice in each micro-batch, but for the table, whose backward reads no weights, and the head, which keeps its own.
    const int64_t table = 640 * 64 * 4 / 2;
    CHECK(gathered_bytes({.fsdp = 2}, 3) == 3 * (2 * once - 2 * table));
    CHECK(gathered_bytes({.fsdp = 2, .replication = {.below_bytes = 1 << 30}}, 3) == 0);
    // Four layers' matrices of 64 x 64 in fp32, of which this rank has half.
    CHECK(gathered_bytes({.fsdp = 2, .keep_weights = true, .replication = {1 << 30, {"*"}, {"*o_proj*"}}}, 1) ==
          4 * 64 * 64 * 4 / 2);
}

TEST_CASE("memory: each axis divides what it should, and recomputation saves activations") {
    const Scratch scratch;
    succeed({"new", "--model", "qwen3-vl-30b-a3b", "--out", scratch / "30b"});
    ModelSpec spec{.config = ModelConfig::load(scratch / "30b", true), .dtype = DType::bf16};
    spec.images = ImageProcessor::load(scratch / "30b", {});
    const auto peak = [&](const Layout& layout, int64_t tokens) {
        const BatchPlan plan = plan_batch({{tokens, tokens}}, layout.data_ranks(), 1);
        const int rank = layout.pipeline.stages / 2 * layout.stage_ranks();
        DryRun run(spec, layout, rank);
        run.parameters().hold_gradients();  // as several ranks do
        return static_cast<double>(run.step(plan).peak);
    };
    const double weights = peak({}, 64);
    for (const Layout& layout : {Layout{.fsdp = 8}, {.tp = 8}, {.dp = 8, .ep = 8}, {.pipeline = {8}}})
        CHECK(peak(layout, 64) < 0.2 * weights);

    const auto activations = [&](const Layout& layout) { return peak(layout, 65536) - peak(layout, 64); };
    const double alone = activations({});
    CHECK(activations({.cp = 4}) < 0.3 * alone);
    CHECK(activations({.tp = 4}) < 0.3 * alone);
    CHECK(activations({.recompute = Recompute::full}) < 0.15 * alone);
    // Experts never keep their activation's output or their results, so selective recomputation frees only the two
    // norms' outputs. The peak falls by less, since it counts the arena's gaps too.
    const auto held = [&](Recompute recompute) {
        DryRun run(spec, {.recompute = recompute}, 0);
        run.parameters().hold_gradients();
        return run.step(plan_batch({{65536, 65536}}, 1, 1)).activations;
    };
    CHECK(alone < 65536 * 48 * 75e3);
    CHECK(held(Recompute::none) - held(Recompute::selective) >= int64_t{65536} * 47 * 2 * 2048 * 2);
    CHECK(activations({.recompute = Recompute::selective}) < alone);

    spec.config.decoder.experts.reset();
    CHECK(activations({.recompute = Recompute::selective}) < 0.9 * activations({}));
}

}  // namespace titanite::test
