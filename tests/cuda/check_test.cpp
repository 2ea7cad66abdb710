// `check`, `microbench` and the quick check of `train`, on the emulator.
#include <set>

#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

const Words check{"check", "--device", "cuda", "--threads", "1", "--json"};

std::set<std::string> with_status(const Outcome& outcome, const std::string& status) {
    std::set<std::string> names;
    for (const Json& line : outcome.json_lines()) {
        if (line.value("status", "") == status) names.insert(line["kernel"].get<std::string>());
    }
    return names;
}

}  // namespace

TEST_CASE("cuda check: every kernel passes, with both attentions") {
    const Outcome outcome = succeed(check, 1, emulated());
    for (const Json& line : outcome.json_lines()) CHECK_MESSAGE(line["skipped"] == 0, line.dump());
    check_mentions(outcome.out, {"attention_backward (native)", "attention_backward (cudnn)", "grouped_matmul"});
}

TEST_CASE("cuda check: every kernel passes under ASan and UBSan") {
    const Outcome outcome = succeed(check, 1, {use_program("simt/sanitized/titanite"), "TITANITE_SIMT_SEED=1"});
    CHECK(with_status(outcome, "ok").size() == outcome.json_lines().size());
}

TEST_CASE("cuda check: on Ampere cuDNN is tried only when asked for") {
    const Words ampere = emulated({"TITANITE_SIMT_ARCH=80"});
    const Words attention = check + Words{"--kernel", "attention", "--dtype", "bf16"};
    CHECK(with_status(succeed(attention, 1, ampere), "ok") == std::set<std::string>{"attention (native)"});
    CHECK(with_status(succeed(attention + Words{"--attention", "cudnn"}, 1, ampere), "ok") ==
          std::set<std::string>{"attention (cudnn)"});
}

TEST_CASE("cuda check: the collectives pass on two ranks, by NCCL and through the host") {
    for (const char* transport : {"nccl", "mpi"}) {
        const Outcome outcome = succeed(check + Words{"--kernel", "zero", "--transport", transport}, 2, emulated());
        CHECK(with_status(outcome, "ok") ==
              std::set<std::string>{"zero", "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"});
    }
}

TEST_CASE("cuda check: a broken kernel is named, and the others are still tried") {
    const Outcome outcome =
        attempt(check + Words{"--kernel", "rope*"}, 1, emulated({"TITANITE_SIMT_BREAK=rope_table_kernel"}));
    CHECK(outcome.status == 1);
    CHECK(with_status(outcome, "failed") == std::set<std::string>{"rope_table"});
    CHECK(with_status(outcome, "ok") == std::set<std::string>{"rope", "rope_backward"});
    check_mentions(outcome.errors, {"failed the check: rope_table\n"});

    // The backward gets its inputs from the reference, so it is not blamed.
    const Outcome router = attempt(check + Words{"--kernel", "router*", "--dtype", "fp32"}, 1,
                                   emulated({"TITANITE_SIMT_BREAK=router_kernel"}));
    CHECK(with_status(router, "failed") == std::set<std::string>{"router"});
}

TEST_CASE("cuda check: a broken collective is named") {
    const Outcome outcome =
        attempt(check + Words{"--kernel", "all_*"}, 2, emulated({"TITANITE_SIMT_BREAK=ncclReduceScatter"}));
    CHECK(outcome.status == 1);
    CHECK(with_status(outcome, "failed") == std::set<std::string>{"reduce_scatter"});
    const Outcome silent = attempt(check + Words{"--kernel", "all_*"}, 2, emulated({"TITANITE_SIMT_BREAK=nccl"}));
    CHECK(with_status(silent, "failed") ==
          std::set<std::string>{"all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"});
}

TEST_CASE("cuda check: it tries groups of neighbours, of ranks that lie apart, and of ranks in another order") {
    const Scratch scratch;
    succeed(check + Words{"--kernel", "all_*"}, 4,
            emulated({"TITANITE_SIMT_NCCL_LOG=" + (scratch / "nccl-").string()}));
    const std::string log = read_file(scratch / "nccl-0");
    for (const std::string group : {"0,1,2,3", "0,1", "0,2", "3,2,1,0"}) {
        for (const char* call : {"ncclAllGather", "ncclReduceScatter", "ncclAllReduce", "ncclSend", "ncclRecv"})
            check_mentions(log, {fmt::format("\n{}: {} ", group, call)});
    }
}

TEST_CASE("cuda check: where cuDNN is wrong, train takes our own attention unless cuDNN was asked for") {
    const Words wrong = emulated({"TITANITE_SIMT_BREAK=cuDNN"});
    const Scratch scratch;
    const Words train =
        ReferenceCase("qwen3-moe").train_words(scratch / "run") + on_gpu + words_of("--dtype bf16 --steps 1");
    check_mentions(attempt(train + words_of("--attention cudnn"), 1, wrong).errors,
                   {"(cudnn) is wrong", "--attention native"});
    check_mentions(succeed(train, 1, wrong).errors, {"falls back from cuDNN"});
    ReferenceCase("qwen3-moe").check_first_steps(2, 1, on_gpu + words_of("--dtype bf16"), wrong);
}

TEST_CASE("cuda check: train stops at a broken kernel or collective, before it writes anything") {
    const auto stops = [](const std::string& broken, int ranks, const std::string& message) {
        const Scratch scratch;
        const Outcome outcome = attempt(ReferenceCase("vl-moe").train_words(scratch / "run") +
                                            Words{"--device", "cuda", "--dtype", "bf16", "--threads", "1"},
                                        ranks, emulated({"TITANITE_SIMT_BREAK=" + broken}));
        CHECK(outcome.status == 1);
        check_mentions(outcome.errors, {message, "titanite check"});
        CHECK(!fs::exists(scratch / "run"));
    };
    stops("expert_swiglu_backward_kernel", 1, "the kernel expert_swiglu_backward is wrong");
    stops("norm_backward_kernel", 2, "on rank 0, the kernel norm_backward is wrong");
    stops("ncclAllGather", 2, "the collective all_gather is wrong");
}

TEST_CASE("cuda check: train's check passes at a real GPU's sizes, and --no-check leaves it out") {
    ReferenceCase("vl-odd").check_first_steps(1, 1, on_gpu + Words{"--dtype", "bf16"},
                                              emulated({"TITANITE_SIMT_SMS=132"}));
    const Scratch scratch;
    succeed(ReferenceCase("qwen3-moe").train_words(scratch / "run") + on_gpu + Words{"--steps", "1", "--no-check"}, 1,
            emulated({"TITANITE_SIMT_BREAK=adamw_kernel"}));
}

TEST_CASE("cuda microbench: a wrong kernel gets no time") {
    const Outcome outcome =
        attempt({"microbench", "--device", "cuda", "--model", "tiny-vl", "--micro-tokens", "8", "--dtype", "bf16",
                 "--threads", "1", "--max-memory", "0.004", "--kernel", "swiglu*", "--json"},
                1, emulated({"TITANITE_SIMT_BREAK=swiglu_backward_kernel"}));
    CHECK(outcome.status == 1);
    CHECK(with_status(outcome, "ok") == std::set<std::string>{"swiglu"});
    CHECK(with_status(outcome, "failed") == std::set<std::string>{"swiglu_backward"});
    for (const Json& line : outcome.json_lines()) CHECK(line.contains("seconds") == (line.value("status", "") == "ok"));
}

}  // namespace titanite::test
