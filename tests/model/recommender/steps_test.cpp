// A recommender takes the same steps as TorchRec, however its tables are sharded and wherever they are.
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

const Words mixed_shardings = words_of("--shard-table *_0=column *_1=row *_2=replicate");

Json scores_of(const Words& words, int ranks = 1) { return succeed(words + Words{"--json"}, ranks).json_lines()[0]; }

}  // namespace

TEST_CASE("recommender: one rank takes TorchRec's steps, in one micro-batch or in many") {
    for (const char* name : {"dlrm", "dlrm-cross", "dlrm-narrow"}) {
        ReferenceCase(name).check_training(1);
        ReferenceCase(name).check_training(1, mixed_shardings + words_of("--micro-tokens 40 --recompute full"));
    }
    // Adagrad's first steps go by each gradient's sign, so after those any rounding at all sends so small a run astray.
    ReferenceCase("dlrm").check_first_steps(2, 1, {"--dtype", "bf16"}, {});
}

TEST_CASE("recommender: so does every sharding, with fewer rows, columns and samples than ranks") {
    ReferenceCase("dlrm").check_training(3);
    for (const std::string sharding : {"table", "row", "column", "replicate"})
        ReferenceCase("dlrm-narrow").check_training(3, {"--shard-table", "*=" + sharding});
    ReferenceCase("dlrm-cross").check_training(4, mixed_shardings + words_of("--dp 2 --micro-tokens 30"));
}

TEST_CASE("recommender: so do towers on ranks of their own, or on some of the same") {
    ReferenceCase("dlrm").check_training(5, mixed_shardings + words_of("--place sparse=3,0 --micro-tokens 60"));
    ReferenceCase("dlrm-cross").check_training(3, mixed_shardings + words_of("--place sparse=0-2 dense=1"));
}

TEST_CASE("slow: a recommender's cases under each sharding, and on 16 ranks" * doctest::skip()) {
    for (const char* name : {"dlrm", "dlrm-cross", "dlrm-narrow"}) {
        for (const std::string sharding : {"table", "row", "column", "replicate"})
            ReferenceCase(name).check_training(7, {"--shard-table", "*=" + sharding});
        ReferenceCase(name).check_training(16, {"--place", "sparse=0,4,8,12"});
    }
}

TEST_CASE("recommender: a run resumes under other shardings and another placement, and exports") {
    for (const char* name : {"dlrm", "dlrm-cross"}) {
        const ReferenceCase reference(name);
        const Scratch scratch;
        const Words run = reference.train_words(scratch / "run");
        succeed(run + mixed_shardings + words_of("--time-limit 0"), 3);  // it stops after one step
        succeed(run + words_of("--resume --place sparse=0,2 --shard-table *_0=row *_[12]=column"), 3);
        reference.check_run(scratch / "run", false);
        succeed({"export", "--checkpoint", scratch / "run", "--out", scratch / "exported"});
        CHECK(read_weights(scratch / "exported") == read_weights(scratch / "run/model"));
        const std::string other = name == std::string("dlrm") ? "adagrad" : "rowwise-adagrad";
        check_refused(run + Words{"--resume", "--table-optimizer", other}, {"--table-optimizer: was"});
    }
}

TEST_CASE("recommender: the AUC is over all samples, with ties as half, on any number of ranks") {
    for (const auto& [name, ranks] : {std::pair{"dlrm", 1}, {"dlrm-cross", 3}}) {  // the second has twin samples
        const ReferenceCase reference(name);
        const Json scores = scores_of(reference.words("eval") + words_of("--batch-size 17"), ranks);
        CHECK(scores["auc"].get<double>() == doctest::Approx(reference.expected["eval"]["auc"]).epsilon(1e-12));
        CHECK(scores["loss"].get<double>() == doctest::Approx(reference.expected["eval"]["loss"]).epsilon(1e-6));
    }
}

TEST_CASE("recommender: evaluating between steps disturbs none, though the next batch's ids have set out") {
    const ReferenceCase reference("dlrm-cross");
    const Scratch scratch;
    succeed(reference.train_words(scratch / "run") + mixed_shardings +
                Words{"--eval-data", reference.folder / "data.jsonl", "--eval-every", "1"},
            2);
    reference.check_run(scratch / "run", false);
    const Json scores = scores_of({"eval", "--config", scratch / "run/config.toml"});
    CHECK(read_lines(scratch / "run/metrics.jsonl").back()["eval_auc"] == scores["auc"]);
}

TEST_CASE("recommender: a step whose gradient is not finite changes no table") {
    const ReferenceCase reference("dlrm-narrow");
    const Scratch scratch;
    std::vector<Json> records = read_lines(reference.folder / "data.jsonl");
    records[3]["dense"] = {3e38, -3e38, 3e38};
    std::string text;
    for (const Json& record : records) text += json_line(record);
    const Words run{"train",
                    "--model",
                    reference.folder / "model",
                    "--data",
                    scratch.write("data.jsonl", text),
                    "--no-shuffle",
                    "--batch-size",
                    "2",
                    "--lr-schedule",
                    "constant",
                    "--warmup-steps",
                    "0"};
    const Outcome failed = attempt(run + mixed_shardings + Words{"--out", scratch / "failed"}, 2);
    check_mentions(failed.errors, {"step 2", "not finite"});
    succeed(run + mixed_shardings + Words{"--out", scratch / "one", "--steps", "1"}, 2);
    succeed({"export", "--checkpoint", scratch / "failed", "--out", scratch / "kept"});
    CHECK(read_weights(scratch / "kept") == read_weights(scratch / "one/model"));
}

TEST_CASE("recommender: what means nothing for it is refused by name, as are its flags for another model") {
    const Scratch scratch;
    const Words run = ReferenceCase("dlrm").train_words(scratch / "run");
    for (const char* flags : {"--tp 2", "--pp 2", "--lora-rank 4", "--fp8", "--seq-len 8", "--freeze embedding",
                              "--offload all", "--optimizer muon", "--beta1 0.5", "--chat-format chatml",
                              "--replicate *t_cat*", "--shard-table nothing=row", "--shard-table *=rows"})
        check_refused(run + words_of(flags), {words_of(flags)[0]});
    check_refused(ReferenceCase("dlrm").words("inspect"), {"inspect", "recommender"});
    for (const char* flags : {"--table-optimizer adagrad", "--shard-table *=row"})
        check_refused(ReferenceCase("qwen3").train_words(scratch / "run") + words_of(flags), {words_of(flags)[0]});
}

}  // namespace titanite::test
