// Tensors, and the arena that they are cut from.
#include "core/tensor.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("arena: live allocations never overlap, and freed gaps join up again") {
    Arena arena(nullptr, 1 << 30);
    const Random random(0, "arena");
    std::vector<std::shared_ptr<Arena::Allocation>> live(20);
    for (uint64_t turn = 0; turn < 2000; turn++) {
        auto& slot = live[random.bits(2 * turn) % live.size()];
        slot.reset();
        const auto bytes = static_cast<int64_t>(random.bits(2 * turn + 1) % 5000);
        const auto fresh = arena.allocate(bytes, turn % 3 == 0 ? Arena::Fit::last : Arena::Fit::first);
        REQUIRE((fresh->offset % Arena::alignment == 0 && fresh->bytes >= bytes));
        REQUIRE(std::none_of(live.begin(), live.end(), [&](const auto& other) {
            return other && other->offset < fresh->offset + fresh->bytes &&
                   fresh->offset < other->offset + other->bytes;
        }));
        slot = fresh;
    }
    live.clear();
    CHECK(arena.used() == 0);
    CHECK(arena.allocate(arena.peak())->offset == 0);
}

TEST_CASE("arena: the last fit is at the end of the highest gap, or else above all") {
    Arena arena(nullptr, 1 << 20);
    std::vector<std::shared_ptr<Arena::Allocation>> live;
    for (const int64_t bytes : {8192, 256, 4096, 256}) live.push_back(arena.allocate(bytes));
    const int64_t peak = arena.peak();
    live[0] = live[2] = nullptr;
    const auto end_of = [&](int64_t bytes) {
        const auto fresh = arena.allocate(bytes, Arena::Fit::last);
        return fresh->offset + fresh->bytes;
    };
    CHECK(end_of(1024) == live[3]->offset);
    CHECK(end_of(6144) == live[1]->offset);
    CHECK(arena.peak() == peak);
    CHECK(arena.allocate(9000, Arena::Fit::last)->offset == peak);
}

TEST_CASE("arena: running out names the size and the flags") {
    Arena arena(nullptr, 1 << 20);
    std::string message;
    try {
        arena.allocate(3 << 20);
    } catch (const RunError& error) {
        message = error.what();
    }
    check_mentions(message, {"3.0 MiB", "1.0 MiB", "--micro-tokens"});
}

TEST_CASE("tensor: a view keeps its memory alive, and is checked") {
    Arena arena(nullptr, 1 << 20);
    Tensor view = Tensor(arena, DType::fp32, 4, 6).slice_columns(1, 3);
    CHECK(arena.used() > 0);
    CHECK(view.stride() == 6);
    CHECK_THROWS_AS(view.slice_rows(2, 3), RunError);
    CHECK_THROWS_AS(view.reshape(12, 1), RunError);
    CHECK_THROWS_AS(view.data<int32_t>(), RunError);
    view = {};
    CHECK(arena.used() == 0);
}

TEST_CASE("bf16: rounds to nearest, ties to even, and keeps NaN") {
    const auto rounded = [](float x) { return widen(narrow<Bf16>(x)); };
    CHECK(rounded(1 + 0x1p-8F) == 1);
    CHECK(rounded(1 + 0x3p-8F) == 1 + 0x1p-6F);
    CHECK(rounded(1 + 0x1p-8F + 0x1p-20F) == 1 + 0x1p-7F);
    CHECK(std::isnan(rounded(std::bit_cast<float>(0x7fffffffU))));
}

}  // namespace titanite::test
