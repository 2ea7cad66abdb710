// The two halves of a micro-batch: how its samples are dealt out, and the turns that they take.
#include "parallel/interleaving.h"

#include "core/batch_plan.h"
#include "tests/support/program.h"

namespace titanite::test {

TEST_CASE("interleaving: the halves take turns, with or without a head start, and keep their own labels") {
    const auto device = Device::null();
    Interleaving interleaving(*device);
    const auto order = [&](int halves, bool head_start) {
        std::string seen;
        interleaving.run(halves, head_start, [&](int half) {
            const Labelled labelled(*device, half == 0 ? "a" : "b");
            for (int turn = 0; turn < 3; turn++, interleaving.yield()) seen += device->label.block;
        });
        CHECK(device->label == Label());
        return seen;
    };
    CHECK(order(2, false) == "ababab");
    CHECK(order(2, true) == "aababb");
    CHECK(order(1, true) == "aaa");
}

TEST_CASE("interleaving: an error in either half unwinds both") {
    const auto device = Device::null();
    Interleaving interleaving(*device);
    for (const int failing : {0, 1}) {
        for (const int when : {0, 1}) {
            const auto walk = [&](int half) {
                const Tensor held = device->empty(DType::fp32, 1);
                for (int turn = 0; turn < 2; turn++, interleaving.yield()) {
                    if (half == failing && turn == when) throw InputError("half {}", half);
                }
            };
            CHECK(input_error([&] { interleaving.run(2, false, walk); }) == fmt::format("half {}", failing));
            CHECK(device->arena().used() == 0);
        }
    }
}

TEST_CASE("interleaving: a micro-batch is split on all ranks or on none") {
    const BatchPlan plan = split_in_halves(plan_batch({{9}, {9}, {8}, {4}, {2}, {2}}, 2, 9));
    CHECK(plan.halves.bounds == std::vector<int64_t>{0, 1, 3});
    const auto tokens = [&](int rank) {
        std::vector<int64_t> counts;
        for (const MicroBatchShape& micro_batch : plan.micro_batches[rank]) counts.push_back(micro_batch.tokens);
        return counts;
    };
    CHECK(tokens(0) == std::vector<int64_t>{9, 8, 0});
    CHECK(tokens(1) == std::vector<int64_t>{9, 4, 4});
}

}  // namespace titanite::test
