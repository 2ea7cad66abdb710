// The ladders on the CPU.
#include "kernels/bench/ladder.h"

#include <omp.h>

#include <map>

#include "kernels/bench/timing.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

const Words toy_ladder{"microbench", "--device", "cpu", "--model", "tiny-qwen3.5", "--micro-tokens", "70", "--ladder"};

bench::Measurement measure_first_rung(const bench::Ladder& ladder) {
    const auto device = Device::cpu(1 << 26, omp_get_max_threads());
    return bench::measure(*device, ladder.rungs.at(0).checked, ladder.rungs[0].timed, DType::fp32);
}

}  // namespace

TEST_CASE("ladder: every rung is right on the CPU, in both types") {
    const Outcome outcome =
        succeed(toy_ladder + Words{"all", "--threads", "2", "--json"}, 1, {"OMP_WAIT_POLICY=passive"});
    std::map<std::string, Words> rungs;
    double first_seconds = 0;
    for (const Json& line : outcome.json_lines()) {
        INFO(line.dump());
        REQUIRE(line["status"] == "ok");
        Words& names = rungs[line["ladder"].get<std::string>() + " " + line["dtype"].get<std::string>()];
        if (names.empty()) first_seconds = line["seconds"];
        names.push_back(line["rung"]);
        CHECK(line["speed_up"].get<double>() * line["seconds"].get<double>() / first_seconds == doctest::Approx(1));
    }
    for (const std::string dtype : {"fp32", "bf16"}) {
        CHECK(rungs["rmsnorm " + dtype] == Words{"passes", "vectors", "fused", "product"});
        CHECK(rungs["delta " + dtype] == Words{"tokens", "vectors", "threads", "chunks", "product"});
        CHECK(rungs["attention " + dtype] ==
              Words{"stored", "vectors", "threads", "online", "tiles", "registers", "product"});
    }
}

TEST_CASE("ladder: a rung that is wrong only at awkward sizes gets no time") {
    const auto whole_vectors_only = [](const NormForward& op) {
        const int64_t width = op.x.columns() / 8 * 8;
        NormForward{op.out.slice_columns(0, width),
                    op.x.slice_columns(0, width),
                    op.residual.slice_columns(0, width),
                    op.weight.slice_rows(0, width),
                    {},
                    op.eps}
            .cpu();
    };
    const bench::Measurement norm = measure_first_rung(bench::rmsnorm_ladder({{"", "", whole_vectors_only}}, 8, 64));
    CHECK(!norm.timing);
    check_mentions(norm.verdict.problem, {"nan at (0, 0)", "1 x 1"});

    const auto always_causal = [](const AttentionForward& op) {
        AttentionForward masked = op;
        masked.sequences.causal = true;
        masked.cpu();
    };
    const bench::Measurement attention =
        measure_first_rung(bench::attention_ladder({{"", "", always_causal}}, 8, {2, 1, 16}, {std::nullopt}));
    CHECK(!attention.timing);
    check_mentions(attention.verdict.problem, {"tensor 1", "5 in 4"});
}

TEST_CASE("ladder: --kernel picks rungs, and what no rung can do is refused") {
    const std::string text = succeed(toy_ladder + Words{"rmsnorm", "--kernel", "fused", "--dtype", "bf16"}).out;
    check_mentions(text, {"rmsnorm on cpu, bf16: 70 x 64", "fused", "GB/s", "1.0x"});
    CHECK(text.find("vectors") == std::string::npos);
    check_refused(toy_ladder + Words{"rmsnorm", "--kernel", "online"}, {"--kernel online", "passes"});
    check_refused(toy_ladder + Words{"softmax"}, {"--ladder", "rmsnorm, attention"});
    check_refused(toy_ladder + Words{"delta", "--model", "tiny-text"}, {"needs a model that has a delta net"});
    CHECK_THROWS_AS(bench::attention_ladder({}, 8, {1, 1, 256}, {}), InputError);
}

}  // namespace titanite::test
