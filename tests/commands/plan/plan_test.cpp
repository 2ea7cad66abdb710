// What `plan` reports is what arithmetic gives, its proof finds faults, and its advice works.
#include <sstream>

#include "parallel/trace/playback.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

Json plan(const std::string& flags) { return succeed(words_of("plan --json " + flags)).json_lines().at(0); }

Json traffic(const Json& report, const std::string& group, const std::string& op) {
    for (const Json& kind : report["traffic"]) {
        if (kind["group"] == group && kind["op"] == op) return kind;
    }
    FAIL("no ", op, " in ", group, ": ", report["traffic"].dump());
    return {};
}

// A machine on which a kernel takes a second for each byte, and a message a second for each 100.
const Hardware slow{"slow", Backend::cpu, 0, 1, 1, {100, 0}, {100, 0}};

// Runs the same program on the ranks of one group, which is `mesh.all()`, and plays it.
template <class Program>
std::vector<PlayedRank> play_program(int ranks, const Program& program) {
    std::vector<Trace> traces;
    for (int rank = 0; rank < ranks; rank++) {
        const auto device = Device::null();
        Mesh mesh(*device, {.fsdp = ranks}, rank);
        Tracer tracer(mesh, slow, Transport::mpi);
        const Watching watching(*device, tracer);
        program(mesh.all(), [&](int64_t bytes) { return device->empty(DType::uint8, bytes); });
        traces.push_back(tracer.finish());
    }
    return play(traces, Wires::beside_kernels);
}

template <class Program>
std::string fault_in(int ranks, const Program& program) {
    try {
        play_program(ranks, program);
    } catch (const RunError& error) {
        return error.what();
    }
    return "no fault";
}

}  // namespace

TEST_CASE("plan: the proof finds calls that hang or do not pair up") {
    const auto ring = [](bool one_receives_first) {
        return fault_in(3, [&](Group& all, const auto& bytes) {
            const bool sends_first = !one_receives_first || all.index() != 1;
            for (const bool sends : {sends_first, !sends_first})
                (sends ? all.send((all.index() + 1) % 3, bytes(8)) : all.receive((all.index() + 2) % 3, bytes(8)))
                    .wait();
        });
    };
    check_mentions(ring(false), {"would hang", "rank 2's call 1 is send"});
    CHECK(ring(true) == "no fault");

    const auto gather = [](Group& all, const Tensor& part) {
        Tensor whole;
        all.all_gather(whole, part).wait();
    };
    check_mentions(fault_in(2, [&](Group& all, const auto& bytes) { gather(all, bytes(8 + all.index())); }),
                   {"do not pair up"});
    check_mentions(
        fault_in(2, [&](Group& all, const auto& bytes) { all.index() == 0 ? gather(all, bytes(8)) : void(); }),
        {"would hang", "rank 0's call 1 is all_gather"});
    const auto unlike = [&](Group& all, const auto& bytes) {
        all.index() == 0 ? gather(all, bytes(4)) : all.all_reduce(all.device().empty(DType::fp32, 1)).wait();
    };
    check_mentions(fault_in(2, unlike), {"do not pair up", "all_reduce"});
    const auto short_message = [](Group& all, const auto& bytes) {
        (all.index() == 0 ? all.send(1, bytes(8)) : all.receive(0, bytes(9))).wait();
    };
    check_mentions(fault_in(2, short_message), {"two sizes"});

    const auto all_to_all = [](bool expects_what_it_sends) {
        return fault_in(3, [&](Group& all, const auto& bytes) {
            const auto size = [](int from, int to) { return 1 + 3 * from + to; };
            const auto outgoing = [&](int member) { return bytes(size(all.index(), member)); };
            const auto incoming = [&](int member) {
                return expects_what_it_sends ? outgoing(member) : bytes(size(member, all.index()));
            };
            const Tensor input = bytes(1);
            all.exchange({"all_to_all", reads(input), writes(), 0}, outgoing, incoming).wait();
        });
    };
    check_mentions(all_to_all(true), {"not what they expect"});
    CHECK(all_to_all(false) == "no fault");
}

TEST_CASE("plan: a call starts when its last partner is there, and kernels hide it") {
    const std::vector<PlayedRank> played = play_program(2, [](Group& all, const auto& bytes) {
        const auto compute = [&](int64_t seconds) { all.device().zeros(DType::uint8, seconds); };
        compute(all.index() == 0 ? 5 : 1);
        Pending pending = all.index() == 0 ? all.send(1, bytes(300)) : all.receive(0, bytes(300));
        compute(4);
        pending.wait();
    });
    CHECK(played[1].calls[0].span.start == doctest::Approx(5));
    CHECK(played[1].calls[0].stall == doctest::Approx(3));
    CHECK(played[1].end == doctest::Approx(8));
    CHECK(played[0].calls[0].stall == 0);
    CHECK(played[0].end == doctest::Approx(9));
}

TEST_CASE("plan: a preset's memory, traffic and time are what arithmetic gives") {
    const std::string flags = "--model llama-3.2-1b --ranks 4 --gpus-per-host 2 --dtype bf16 --batch-size 4 ";
    const Json report = plan(flags + "--fsdp-weights keep");
    const double parameters = 1'235'814'400;
    const auto about = [](double value) { return doctest::Approx(value).epsilon(1e-3); };
    CHECK(report["parameters"] == parameters);
    const Json& rank = report["ranks"][3];
    CHECK(rank["weight_bytes"].get<double>() == about(2 * parameters / 4));
    CHECK(rank["gradient_bytes"].get<double>() == about(4 * parameters / 4));
    CHECK(rank["optimizer_bytes"].get<double>() == about(12 * parameters / 4));
    CHECK(rank["workspace_bytes"] > 2 * parameters);             // the weights that are kept
    CHECK(rank["activation_bytes"] > 2048 * 16 * 3 * 8192 * 2);  // the MLPs' alone

    // Each rank's quarter goes to three others. Half of a ring's steps leave a host.
    CHECK(traffic(report, "fsdp", "all_gather")["bytes"].get<double>() == about(3 * 2 * parameters));
    CHECK(traffic(report, "fsdp", "reduce_scatter")["bytes"].get<double>() == about(3 * 4 * parameters));
    CHECK(report["cross_host_bytes"].get<double>() == about(3 * 6 * parameters / 2));

    // Where only matmuls take time, a CPU runs them at the share of the peak that is assumed.
    const Json ideal = plan(
        flags +
        "--device cpu --max-memory 80 --tflops 1 --memory-bandwidth 1e9 --link-bandwidth 1e9 --network-bandwidth 1e9");
    const double attention = 12.0 * 16 * 2048 * (2048 * 2049 / 2.0);
    CHECK(ideal["step_seconds"].get<double>() == about((6 * parameters * 2048 / 0.9 + attention / 0.5) / 1e12));
    CHECK(plan(flags + "--tflops 1")["fsdp_hidden"] > 0.75);  // all but the first gather and the last sum
    CHECK(plan(flags + "--network-bandwidth 0.1")["fsdp_hidden"] < 0.01);

    const Json too_large = plan("--model llama-3.2-1b --gpu rtx4090 --batch-size 1 --max-memory 16");
    CHECK(too_large["fits"] == false);
    CHECK(too_large["ranks"][0]["peak_bytes"] > 16 * parameters);
}

TEST_CASE("plan: a pipeline's bubble is the textbook's, and the zero-bubble V has less") {
    const Scratch scratch;
    scratch.write("model/config.json", R"({"model_type": "llama", "vocab_size": 8, "hidden_size": 1024,
        "num_hidden_layers": 8, "num_attention_heads": 8, "intermediate_size": 4096, "rms_norm_eps": 1e-5})");
    const auto bubble = [&](const std::string& schedule) {
        // The textbook's stages are equal, so the head must have next to nothing to do.
        return plan(fmt::format("--model {} --labels 1 --dtype fp32 --pp 4 --batch-size 16 --pp-schedule {}",
                                (scratch / "model").string(), schedule))["bubble"]
            .get<double>();
    };
    CHECK(bubble("1f1b") == doctest::Approx(3.0 / (16 + 3)).scale(0).epsilon(0.02));
    CHECK(bubble("zbv") < 3.0 / (16 + 3) / 3);
}

TEST_CASE("plan: a dense step has no stray kernel, and each makes one pass over its tensors") {
    const Json report = plan("--model qwen3-1.7b --dtype bf16 --seq-len 4096 --batch-size 2 --micro-tokens 4096");
    const int64_t layers = 28;
    const int64_t parameters = 1'720'574'976;
    CHECK(report["parameters"] == parameters);

    // For two micro-batches, in each of which the head has one chunk. A layer has 4 matmuls, and each has 2 backward.
    const auto twice = [](int64_t calls) { return 2 * calls; };
    const std::map<std::string, int64_t> expected_calls{
        {"matmul", twice(3 * (4 * layers + 1))},
        {"attention", twice(layers)},
        {"attention_backward", twice(layers)},
        {"norm", twice(2 * layers + 1)},
        {"norm_backward", twice(2 * layers + 1)},
        {"rope", twice(layers)},
        {"rope_backward", twice(layers)},
        {"rope_table", twice(1)},
        {"swiglu", twice(layers)},
        {"swiglu_backward", twice(layers)},
        {"add", twice(layers)},  // the MLP's residual; attention's is in the norm, as are both in the backward
        {"gather_rows", twice(2)},
        {"embedding_backward", twice(1)},
        {"cross_entropy", twice(1)},
        {"add_to_rows", twice(1)},
        {"zero", twice(1) + 1 + layers + 1},  // the head's dx, the norm's sums, and the vectors' gradients
        {"sum_squares", 2 * layers + 3},
        {"clip_factor", 1},
        {"adamw", 8 * layers + 2},
        {"download", 1}};
    std::map<std::string, int64_t> calls;
    std::map<std::string, double> bytes;
    int64_t launches = 0;
    for (const Json& kernel : report["kernels"]) {
        calls[kernel["kernel"]] = kernel["calls"];
        bytes[kernel["kernel"]] = kernel["bytes"];
        launches += kernel["launches"].get<int64_t>();
    }
    CHECK(Json(calls).dump() == Json(expected_calls).dump());
    CHECK(report["launches"] == launches);

    // In columns of bf16 for each token. The rotation's table has 128 of fp32.
    const auto columns = [](int64_t count) { return doctest::Approx(2.0 * 8192 * count).epsilon(1e-3); };
    CHECK(bytes["norm"] == columns((layers * (2 + 4) + 2) * 2048));
    CHECK(bytes["norm_backward"] == columns((layers * 2 * 4 + 3) * 2048));
    CHECK(bytes["rope"] == columns(layers * (2 * 3072 + 256)));
    CHECK(bytes["rope_backward"] == columns(layers * (3 * 3072 + 256)));
    CHECK(bytes["swiglu"] == columns(layers * 3 * 6144));
    CHECK(bytes["swiglu_backward"] == columns(layers * 5 * 6144));
    CHECK(bytes["add"] == columns(layers * 3 * 2048));
    CHECK(bytes["gather_rows"] == columns(2 * 2 * 2048));  // not the whole table
    CHECK(bytes["sum_squares"] == doctest::Approx(4.0 * parameters).epsilon(1e-3));
    CHECK(bytes["adamw"] == doctest::Approx(30.0 * parameters).epsilon(1e-3));
}

TEST_CASE("plan: the experts of a layer are 6 matmuls, however many there are") {
    const Json report = plan("--model qwen3-vl-30b-a3b --dtype bf16 --batch-size 1 --max-memory 1000");
    std::map<std::string, int64_t> launches;
    for (const Json& kernel : report["kernels"]) launches[kernel["kernel"]] = kernel["launches"];
    CHECK(launches["expert_gate_up"] == 48 * 2);  // the first of the two lists each sorted row's token
    CHECK(launches["grouped_matmul"] == 48 * 5);
    CHECK(launches["dispatch"] == 48 * 2);  // both in backward
}

TEST_CASE("plan: on H100s, Qwen3-VL hides FSDP's traffic, has a small bubble with zbv, and fits long samples") {
    const std::string large = "--model qwen3-vl-8b --dtype bf16 --seq-len 4096 --images 1 ";
    CHECK(plan(large + "--ranks 8")["fsdp_hidden"] > 0.9);

    const auto bubble = [&](const std::string& schedule) {
        const Json report = plan(large + "--pp 4 --batch-size 16 --pp-schedule " + schedule);
        CHECK(report["micro_batches"] == 16);
        return report["bubble"].get<double>();
    };
    CHECK(bubble("zbv") < bubble("1f1b") / 3);

    const std::string small = "--model qwen3-vl-2b --dtype bf16 --seq-len 8192 --max-memory 48 --recompute full ";
    CHECK(plan(small + "--images 1 --image-size 2816x2816")["fits"] == true);
}

TEST_CASE("plan: text gets the largest micro-batches that fit, though the model takes images") {
    const std::string flags = "--model qwen3-vl-8b --ranks 8 --batch-size 32 --seq-len 4096 ";
    const Json report = plan(flags);
    CHECK(report["dtype"] == "bf16");
    CHECK(report["recompute"] == "none");
    CHECK(report["micro_batches"] == 2);
    const Json whole = plan(flags + "--max-memory 1000");
    CHECK(whole["micro_batches"] == 1);
    CHECK(whole["ranks"][0]["peak_bytes"] > report["memory_bytes"]);
}

TEST_CASE("plan: on H100s, every axis hides most of its traffic, and the host waits once") {
    const auto check = [](const std::string& flags, double most_waiting) {
        INFO(flags);
        Json report = plan("--gpu h100 --dtype bf16 --seq-len 4096 " + flags);
        double waiting = 0;
        for (const Json& kind : report["traffic"]) waiting += kind["wait_seconds"].get<double>();
        CHECK(report["fits"] == true);
        CHECK(waiting / report["step_seconds"].get<double>() <= most_waiting);
        for (const Json& kernel : report["kernels"]) CHECK((kernel["kernel"] != "download" || kernel["calls"] == 1));
        return report;
    };
    const std::string dense = "--model qwen3-vl-8b --ranks 8 --batch-size 32";
    CHECK(check(dense, 0.03)["mfu"] >= 0.59);
    check(dense + " --tp 8", 0.15);
    check(dense + " --cp 8", 0.12);
    check("--model qwen3-vl-8b --ranks 64 --dp 8 --batch-size 128", 0.12);
    check("--model qwen3-vl-30b-a3b --ranks 16 --ep 8 --batch-size 64", 0.2);
}

TEST_CASE("plan: NCCL's communicators and peers take their memory from the tensors'") {
    const auto mebibytes = [](const std::string& flags) {
        const Json report = plan("--model qwen3-1.7b --batch-size 1 --seq-len 64 " + flags);
        CHECK(report["memory_bytes"].get<int64_t>() + report["nccl_bytes"].get<int64_t>() == int64_t{81'174'881'894});
        return report["nccl_bytes"].get<int64_t>() >> 20;
    };
    CHECK(mebibytes("") == 0);
    CHECK(mebibytes("--tp 8") == 1085);
    CHECK(mebibytes("--cp 8") == 1085 + 7 * 384);
    CHECK(mebibytes("--cp 8 --gpus-per-host 4") == 1085 + 3 * 384);
    CHECK(mebibytes("--dp 2 --fsdp 2 --deterministic") == 3 * 1085 + (3 + 1 + 1) * 384);
}

TEST_CASE("plan: a lone sample's all-to-alls do not queue behind the next layer's weights") {
    const Json all_to_all =
        traffic(plan("--model qwen3-vl-8b --cp 8 --batch-size 1 --seq-len 32768"), "fsdp+cp", "all_to_all");
    CHECK(all_to_all["wait_seconds"].get<double>() <
          1.25 * all_to_all["seconds"].get<double>());  // a few meet a reduce
}

TEST_CASE("plan: a vision tower without images sends nothing") {
    const auto calls_of_tower = [](const std::string& flags) {
        const Outcome outcome = succeed(words_of("plan --model tiny-vl --dp 2 --fsdp 2 --log-collectives " + flags));
        return outcome.errors.find("of model.visual") != std::string::npos;
    };
    CHECK(calls_of_tower("--images 1"));
    CHECK(!calls_of_tower(""));
}

TEST_CASE("plan: skewed routing costs time but no memory, and a rank without tokens still serves its experts") {
    const Json report = plan(
        fmt::format("--model {} --ranks 4 --ep 4 --batch-size 3 --tflops 0.01", fixture("qwen3-moe/model").string()));
    CHECK(report["calls_proved"] == true);
    CHECK(report["skewed"]["peak_bytes"] == report["ranks"][0]["peak_bytes"]);
    CHECK(report["skewed"]["step_seconds"] > report["step_seconds"]);
    CHECK(report["ranks"][3]["activation_bytes"] > report["ranks"][0]["activation_bytes"].get<int64_t>() / 20);
}

TEST_CASE("plan: the layouts of --auto fit, and are as fast as it says") {
    const std::string flags =
        "--model tiny-text --ranks 2 --batch-size 2 --seq-len 1024 --max-memory 0.03 --dtype fp32 ";
    REQUIRE(plan(flags + "--recompute none")["fits"] == false);
    const Json layouts = plan(flags + "--auto")["layouts"];
    REQUIRE(layouts.size() > 1);
    std::istringstream lines(succeed(words_of("plan --auto " + flags)).out);
    double before = 0;
    for (const Json& layout : layouts) {
        std::string pasted, rest;
        std::getline(std::getline(lines, pasted, '#'), rest);
        const Json report = plan(flags + pasted);
        CHECK(report["fits"] == true);
        CHECK(report["step_seconds"] == layout["step_seconds"]);
        CHECK(std::exchange(before, report["step_seconds"]) <= layout["step_seconds"].get<double>());
    }
    const Json kept = plan(flags + "--auto --cp 2")["layouts"];
    for (const Json& layout : kept) check_mentions(layout["flags"], {"--cp 2"});
}

TEST_CASE("plan: train refuses what cannot fit, and names flags with which it does") {
    const Scratch scratch;
    const auto follow_advice = [&](const std::string& common, const std::string& layout, int ranks, int advised_ranks,
                                   const std::string& reason) {
        const fs::path out = scratch / reason;
        const Words train = ReferenceCase("qwen3").train_words(out) + words_of("--steps 1 " + common);
        Words planning = train + words_of(layout + " --json --ranks " + std::to_string(ranks));
        planning[0] = "plan";
        CHECK(succeed(planning).json_lines()[0]["fits"] == false);

        const Outcome refused = attempt(train + words_of(layout), ranks);
        CHECK(refused.status == 2);
        CHECK(!fs::exists(out));
        check_mentions(refused.errors, {reason, advised_ranks == ranks ? ", with these" : "on 2 ranks"});
        const size_t flags = refused.errors.find("layout flags: ");
        REQUIRE(flags != std::string::npos);
        succeed(train + words_of(refused.errors.substr(flags + 14, refused.errors.find('\n', flags) - flags - 14)),
                advised_ranks);
    };
    follow_advice("--max-memory 0.0035 --max-tokens 40 --bad-samples skip --batch-size 2", "--recompute none", 1, 2,
                  "this model");
    follow_advice("--max-memory 0.02 --batch-size 48", "--pp 2 --pp-schedule gpipe --recompute none", 2, 2,
                  "the first step");
}

TEST_CASE("plan: it reads a run's config, and refuses wrong flags") {
    const Scratch scratch;
    const fs::path config = scratch.write("run.toml", "model = 'tiny-vl'\nout = 'x'\nlr = 1e-3\ntp = 2\nimages = 2\n");
    check_mentions(succeed({"plan", "--config", config}).out,
                   {"2 x h100", "--tp 2", "tp: all_gather", "estimated", "cannot deadlock"});

    const auto refused = [](const std::string& flags, const std::string& part, int ranks = 1) {
        check_refused(words_of("plan --model tiny-vl " + flags), {part}, ranks);
    };
    refused("--ranks 3 --tp 2", "pass --ranks 2");
    check_mentions(succeed({"plan", "--model", fixture("vl-moe/model"), "--ep", "2"}).out, {"2 x h100"});
    refused("--place vision=0", "needs --ranks");
    refused("--image-size 640", "as in 640x480");
    refused("--images 9 --seq-len 100", "Raise --seq-len");
    refused("--model tiny-text --images 1", "vision tower");
    refused("--labels 2048", "2047");
    refused("--model qwen3-vl-8b --seq-len 10000000", "too long to plan");
    refused("--gpu h100 --device cpu", "give one");
    refused("--graph-ranks 1 --graph " + (scratch / "graph").string(), "--graph-ranks 1: rank 1 is out of range");
    refused("--graph " + config.string(), "--graph");
    refused("--lr 1 --min-lr 2", "--min-lr");
    refused("", "--ranks 2", 2);
    const Words train = ReferenceCase("llama").train_words(scratch / "run");
    check_refused(train + Words{"--graph", scratch / "graph", "--graph-step", "5"}, {"beyond the run's 4 steps"});
    check_refused(train + Words{"--graph-step", "1"}, {"--graph DIR"});
}

}  // namespace titanite::test
