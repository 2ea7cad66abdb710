// The GPU kit, packed with the emulated program. `make gpu-kit-rehearsal` runs all of it.
#include <cstring>

#include "tests/support/program.h"

namespace titanite::test {
namespace {

const std::string packed = "rehearsal/titanite-gpu-kit";

Words program_at(const fs::path& path) { return {"TITANITE=" + path.string()}; }

class MovedKit {
public:
    Outcome run(const Words& words) const {
        return attempt(Words{"--report", scratch / "report.md"} + words, 1, program_at(kit / "run"));
    }
    Outcome judge(const Words& words) const { return attempt(words, 1, program_at(kit / "bin/judge")); }
    std::string report() const { return read_file(scratch / "report.md"); }

    const Scratch scratch;
    const fs::path kit = scratch.copy(use_program(packed).substr(std::strlen("TITANITE=")), "a kit");
};

}  // namespace

TEST_CASE_FIXTURE(MovedKit, "the kit goes on past a hang and a failure, and says what it skipped") {
    write_file(kit / "bin/titanite", R"(#!/bin/sh
        echo "$1 has begun"
        [ "$1" != microbench ] || sleep 100)");
    CHECK(run({"--seconds", "5", "microbench", "sanitizer"}).status == 1);
    check_mentions(report(), {"Nothing here ran on a GPU", "| FAILED | microbench", "stopped at its limit",
                              "microbench has begun", "| skipped | compute-sanitizer"});

    write_file(kit / "bin/titanite", R"(#!/bin/sh
        echo "this is $NCCL_HOSTID"
        case "$*" in *--transport*) ;; *) echo "error: planted"; exit 3 ;; esac)");
    CHECK(run({"check"}).status == 1);
    check_mentions(report(), {"2 passed, 2 failed", "status 3: error: planted", "this is rank-0", "this is rank-1"});
}

TEST_CASE_FIXTURE(MovedKit, "the kit names the library that a machine lacks") {
    write_file(kit / "nvidia-libraries", "libabsent.so.13\n");
    CHECK(run({}).status == 2);
    check_mentions(report(), {"missing: libabsent.so.13", "CUDA_HOME"});

    scratch.write("cudnn/lib/libabsent.so.13", "");
    succeed({"--report", scratch / "report.md", "sanitizer"}, 1,
            program_at(kit / "run") + Words{"CUDNN_HOME=" + (scratch / "cudnn").string()});
    check_mentions(report(), {"cudnn/lib/libabsent.so.13"});
}

TEST_CASE_FIXTURE(MovedKit, "the kit's judge passes a right run under its own mpirun, and fails a wrong one") {
    const Words two_ranks{kit / "bin/mpirun", "--oversubscribe", "--bind-to", "none", "-np", "2"};
    const Outcome right = judge(Words{"case", "llama", "fp32", scratch / "right"} + two_ranks +
                                Words{kit / "bin/titanite", "--", "--threads", "1"});
    CHECK_MESSAGE(right.status == 0, right.out, right.errors);
    check_mentions(right.errors, {"2 ranks"});

    const Outcome wrong =
        judge({"case", "llama", "fp32", scratch / "wrong", kit / "bin/titanite", "--", "--beta1", "0.5"});
    CHECK(wrong.status == 1);
    check_mentions(wrong.out, {"is NOT correct"});
}

TEST_CASE_FIXTURE(MovedKit, "the kit compares speeds only of runs that did the same work") {
    const auto write_run = [&](const std::string& name, double seconds, double second_loss, const Json& mfu) {
        std::string lines;
        for (const double loss : {12.0, second_loss, 9.0, 8.0}) {
            const double taken = loss > 9 ? 50 : seconds;  // warming up
            lines += json_line({{"loss", loss},
                                {"grad_norm", 1},
                                {"tokens", 1000},
                                {"label_tokens", 900},
                                {"seconds", taken},
                                {"tokens_per_s", 1000 / taken},
                                {"mfu", mfu}});
        }
        scratch.write("speeds/" + name, lines);
    };
    write_run("titanite-cudnn", 0.5, 11, 0.6);
    write_run("pytorch-eager", 0.75, 10, nullptr);
    const Outcome compared = judge({"speeds", scratch / "speeds"});
    CHECK(compared.status == 0);
    check_mentions(compared.out, {"2000    60.0%   1.00", "1333    40.0%   1.50"});

    write_run("titanite-native", 1, 10, 0.3);
    const Outcome refused = judge({"speeds", scratch / "speeds"});
    CHECK(refused.status == 1);
    check_mentions(refused.errors, {"step 2: loss"});
}

}  // namespace titanite::test
