// Towers on ranks of their own take the same steps as transformers, and keep their traffic where it belongs.
#include "commands/setup/placement.h"

#include <fmt/format.h>

#include <set>

#include "core/random.h"
#include "model/image_shares.h"
#include "model/step.h"
#include "parallel/optim/optimizer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

using Ranks = std::vector<int>;

void check_case(const char* name, int ranks, const std::string& flags) {
    INFO(flags);
    ReferenceCase(name).check_training(ranks, words_of(flags));
}

// Two hosts of 8.
Layout on_two_hosts(const Words& places, int fsdp) {
    Words hosts(8, "left");
    hosts.resize(16, "right");
    Layout layout = place_towers(places, hosts, true);
    layout.fsdp = fsdp;
    return layout;
}

ModelSpec vl_spec() {
    return {.config = ModelConfig::load(fixture("vl-moe/model"), true),
            .images = ImageProcessor::load(fixture("vl-moe/model"), {})};
}

// Carries nothing, and notes each call that a Group makes.
class CountingLink final : public Link {
public:
    struct Calls {
        std::map<size_t, int> by_members;  // in groups other than the whole job
        std::set<int> peers;               // of the messages outside them, but for scalars
        int64_t largest_message = 0;       // in groups of 4, as elements
    };

    CountingLink(Calls& calls, Ranks ranks) : calls_(calls), ranks_(std::move(ranks)) {}

    std::unique_ptr<Transfer> exchange(const char* /*call*/, const std::vector<Message>& sends,
                                       const std::vector<Message>& receives) override {
        const bool is_everyone = ranks_.size() == 16;
        if (!is_everyone) calls_.by_members[ranks_.size()]++;
        for (const auto* messages : {&sends, &receives}) {
            for (const auto& [member, tensor] : *messages) {
                if (is_everyone && tensor.columns() >= 16 && tensor.rows() > 0) calls_.peers.insert(ranks_[member]);
                if (ranks_.size() == 4) calls_.largest_message = std::max(calls_.largest_message, tensor.size());
            }
        }
        return nullptr;
    }
    double take_wait_seconds() override { return 0; }

private:
    Calls& calls_;
    Ranks ranks_;
};

CountingLink::Calls calls_in_a_step(const Layout& layout, int rank) {
    CountingLink::Calls calls;
    const auto device = Device::null();
    Mesh mesh(*device, layout, rank, [&](const Ranks& ranks) { return std::make_unique<CountingLink>(calls, ranks); });
    ModelSpec spec = vl_spec();
    spec.config.decoder.tied = false;
    Model model(spec, mesh);
    model.parameters().gather_replicated();
    Optimizer optimizer(model.parameters(), {});
    train_on_batch(model, optimizer, plan_batch(std::vector(24, SampleShape{20, 5, {{{4, 6}}}}), 12, 1), {}, 1, 0);
    return calls;
}

}  // namespace

TEST_CASE("placement: 4 ranks beside 12, for the embedding, for vision and for both") {
    check_case("qwen3", 16, "--place embedding=0-15:4");
    check_case("vl-dense", 16, "--place vision=0-15:4");
    check_case("vl-moe", 16, "--place embedding=0-15:4 --place vision=0-15:4 --tp 2 --pp 2 --ep 2");
}

TEST_CASE("placement: shuffled and overlapping lists, in every kind of layout") {
    check_case("vl-dense", 7, "--place embedding=5,1 vision=6 decoder=3,0,4,2 --pp 4 --micro-tokens 1");
    check_case("vl-moe", 5,
               "--place embedding=0-4 vision=4,1 decoder=3-0 --vision-tp 2 --cp 2 --ep 4 --recompute full");
    check_case("vl-dense", 6, "--place vision=1-4 decoder=5,0,2,3 --dp 2 --pp 2 --pp-schedule zbv --vision-tp 2");
    check_case("qwen3", 7, "--place embedding=2,4,6 --dp 2 --tp 2 --micro-tokens 100 --replicate *embed*");
    check_case("llama", 4, "--place decoder=2,0,3,1 --pp 2 --pp-schedule interleaved");
    check_case("vl-odd", 4, "--place embedding=3,2 vision=0 decoder=1-3 --tp 3 --fsdp-weights keep");
    check_case("vl-dense", 3, "--place embedding=1 vision=2 --dtype bf16");
}

TEST_CASE("placement: random lists take the reference's first steps") {
    const Random random(5, "placement");
    int64_t draws = 0;
    const auto below = [&](int limit) { return static_cast<int>(random.bits(draws++) % limit); };
    for (int trial = 0; trial < 4; trial++) {
        const int tp = 1 + below(2), pp = 1 + below(2), ranks = tp * pp + 1 + below(2);
        const auto shuffled = [&] {
            Ranks all;
            for (int rank = 0; rank < ranks; rank++) all.insert(all.begin() + below(rank + 1), rank);
            return all;
        };
        const Ranks first = shuffled(), second = shuffled();
        const bool swapped = below(2) == 0;
        const std::string flags = fmt::format(
            "--place decoder={} {}={} {}={} --tp {} --pp {} --pp-schedule {} --micro-tokens 150",
            fmt::join(first.begin(), first.begin() + tp * pp, ","), swapped ? "vision" : "embedding",
            fmt::join(first.begin() + tp * pp - below(2), first.end(), ","), swapped ? "embedding" : "vision",
            fmt::join(second.begin(), second.begin() + 1 + below(ranks), ","), tp, pp,
            std::array{"gpipe", "1f1b", "interleaved", "zbv"}[below(4)]);
        INFO(flags);
        ReferenceCase("vl-dense").check_first_steps(2, ranks, words_of(flags), {});
    }
}

TEST_CASE("placement: collectives have 4 and 12 members, and tensors cross only between neighbours") {
    const Layout layout = on_two_hosts({"embedding=0-15:4", "vision=0-15:4"}, 12);
    for (int rank = 0; rank < 16; rank++) {
        INFO("rank ", rank);
        const CountingLink::Calls calls = calls_in_a_step(layout, rank);
        const bool is_sparse = rank % 4 == 0;
        REQUIRE(calls.by_members.size() == 1);
        CHECK(calls.by_members.at(is_sparse ? 4 : 12) > 20);
        CHECK(calls.peers == (is_sparse ? std::set{rank + 1, rank + 2, rank + 3} : std::set{rank / 4 * 4}));
    }
    // In each of two micro-batches: the ids, the rows, and the rows' gradients. A message has a quarter of the columns
    // of three samples, and the table is never sent.
    const CountingLink::Calls table = calls_in_a_step(on_two_hosts({"embedding=0-15:4"}, 12), 4);
    CHECK(table.by_members == std::map<size_t, int>{{4, 6}});
    CHECK(table.largest_message == 3 * 20 * vl_spec().config.decoder.width / 4);
}

TEST_CASE("placement: a rank is served from its own host, if that has a server") {
    const auto source_ranks = [](const Words& places, int fsdp) {
        return on_two_hosts(places, fsdp).source_ranks(Tower::embedding);
    };
    CHECK(source_ranks({"embedding=12,0,8,4"}, 12) == Ranks{1, 1, 1, 3, 3, 3, 2, 2, 2, 0, 0, 0});
    CHECK(source_ranks({"embedding=7,15"}, 14) == Ranks{0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1});
    CHECK(source_ranks({"embedding=0,1"}, 14) == Ranks{0, 0, 0, 1, 1, 1, 1, 0, 1, 0, 1, 0, 1, 0});
    CHECK(source_ranks({"embedding=2,3", "decoder=0-3", "vision=4-15"}, 4) == Ranks{0, 1, 0, 1});
}

TEST_CASE("placement: images are shared out by cost, whoever's sample they are in") {
    const Layout layout = on_two_hosts({"vision=0-15:4"}, 12);
    const VisionConfig config = *vl_spec().config.vision;
    const auto patches = [&](const SampleShape& sample) {
        std::vector<std::vector<int64_t>> shares;
        for (const int rank : layout.list_of(Tower::vision)) {
            shares.emplace_back();
            for (const auto& image : ImageShares(plan_batch({sample}, 12, 1), 0, layout, rank, config).mine())
                shares.back().push_back(image.patches);
        }
        return shares;
    };
    const ImageShape large{{40, 40}}, small{{10, 10}};
    using Shares = std::vector<std::vector<int64_t>>;
    CHECK(patches({900, 1, {small, small, small, small}}) == Shares{{100}, {100}, {100}, {100}});
    CHECK(patches({900, 1, {small, large, small, small}}) == Shares{{1600}, {100, 100, 100}, {}, {}});  // on one host
}

TEST_CASE("placement: a tower of its own works a micro-batch ahead of the decoder") {
    const auto order = [](const Layout& layout) {
        std::string text;
        for (const Action& action : order_with_towers(layout, 3, true)) {
            if (action.is_p2p() || action.tower == Tower::embedding) continue;
            const char* letters = action.tower == Tower::vision ? "FB" : "fb";
            text += fmt::format("{}{} ", letters[action.work == Work::forward ? 0 : 1], action.micro_batch);
        }
        return text;
    };
    CHECK(order({}) == "F0 f0 b0 B0 F1 f1 b1 B1 F2 f2 b2 B2 ");
    CHECK(order(on_two_hosts({"vision=0-15:4"}, 12)) == "F0 f0 F1 b0 B0 f1 F2 b1 B1 f2 b2 B2 ");
}

TEST_CASE("placement: the map is printed, each rank holds only its towers, and eval agrees") {
    const ReferenceCase reference("vl-dense");
    const Scratch scratch;
    const Words layout = words_of("--place embedding=1,4 vision=3 --pp 3");
    const Outcome outcome = succeed(reference.train_words(scratch / "run") + layout + Words{"--steps", "1"}, 6);
    check_mentions(outcome.errors, {"decoder stage 0 [0], embedding [1,4], decoder stage 1 [2], vision [3]"});
    const Json step = read_lines(scratch / "run/metrics.jsonl")[0];
    const Json& ranks = step["ranks"];
    const DecoderConfig config = ModelConfig::load(reference.folder / "model", true).decoder;
    CHECK(ranks[4]["role"] == "embedding");
    CHECK(ranks[4]["parameter_bytes"] == 4 * config.vocabulary * config.width / 2);
    CHECK(ranks[1]["tokens"].get<int>() + ranks[4]["tokens"].get<int>() == step["tokens"]);
    CHECK(ranks[3]["tokens"] > 0);
    CHECK(ranks[2]["data_bytes"] == 0);

    const Words eval = reference.words("eval") + Words{"--json", "--micro-tokens", "100"};
    CHECK(succeed(eval + layout, 6).json_lines()[0]["loss"].get<double>() ==
          doctest::Approx(succeed(eval).json_lines()[0]["loss"].get<double>()).epsilon(1e-6));

    const fs::path bad = scratch.write("bad.jsonl", "{\"text\": \"fine\"}\n{\"text\": 1}\n");
    check_refused(Words{"eval", "--model", reference.folder / "model", "--data", bad} + layout, {"bad.jsonl:2: "}, 6);
}

TEST_CASE("placement: lists are read in order, and a bad one is refused with the map") {
    CHECK(parse_ranks("9, 0-15:4,3-1", 16) == Ranks{9, 0, 4, 8, 12, 3, 2, 1});
    for (const char* text :
         {"", "1,", "-1", "1-", "0-3:0", "1-2-3", "1.5", "a", "99999999999", "0-2000000000", "1,0-1"})
        CHECK_THROWS_AS(parse_ranks(text, 16), InputError);

    const Scratch scratch;
    const auto train = [&](const char* name, const char* flags) {
        return ReferenceCase(name).train_words(scratch / "run") + words_of(flags);
    };
    check_refused(train("qwen3", "--place embedding=0,3"), {"rank 3 is out of range", "embedding [0], no role [1]"}, 2);
    check_refused(train("qwen3", "--place embedding=0,0"), {"rank 0 is repeated", "map"});
    check_refused(train("qwen3", "--place decoder=0"), {"rank 1 without a role", "decoder [0], no role [1]"}, 2);
    check_refused(train("qwen3", "--place embedding=0"), {"no rank for the decoder", "embedding [0]"});
    check_refused(train("qwen3", "--place embedding=0 --tp 2"), {"gives the decoder 1", "embedding [0], decoder [1]"},
                  2);
    check_refused(train("vl-dense", "--place vision=0 --vision-tp 2"), {"vision tower's 1 rank", "vision [0]"}, 3);
    check_refused(train("qwen3", "--place vision=0"), {"no vision tower"});
    check_refused(train("qwen3", "--place head=0"), {"embedding=RANKS"});
    check_refused(train("qwen3", "--place decoder=0 decoder=0"), {"placed twice"});
}

}  // namespace titanite::test
