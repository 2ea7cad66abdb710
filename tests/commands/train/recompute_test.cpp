// --recompute auto: what it chooses for real samples, what is recorded, and what a resumed run keeps.
#include "tests/support/program.h"

namespace titanite::test {
namespace {

// In this memory a short sample fits as it is, and a long one only with full recomputation.
struct TightRun {
    TightRun() { succeed({"new", "--model", "tiny-text", "--out", scratch / "model"}); }

    Words words(const std::string& out, const std::vector<int>& lengths, const std::string& flags) const {
        std::string data;
        for (const int length : lengths) data += json_line({{"text", std::string(length - 1, 'a')}});
        return Words{"train", "--model",    scratch / "model", "--data", scratch.write("data.jsonl", data),
                     "--out", scratch / out} +
               words_of("--init scratch --no-shuffle --batch-size 1 --lr-schedule constant --max-memory 0.03 " + flags);
    }

    void check_recorded(const std::string& out, const std::string& recompute) const {
        check_mentions(read_file(scratch / out / "config.toml"), {"\nrecompute = \"" + recompute + "\""});
    }

    static constexpr int brief = 50, lengthy = 900;
    Scratch scratch;
};

}  // namespace

TEST_CASE_FIXTURE(TightRun, "recompute: auto takes none where that fits, and more for a later sample that needs it") {
    succeed(words("short", {brief, brief}, ""));
    check_recorded("short", "none");

    const std::vector<int> mixed{brief, brief, lengthy, brief};
    for (const std::string less : {"none", "selective"})
        check_refused(words("less", mixed, "--recompute " + less), {"data.jsonl:3: ", "--recompute auto"});
    const Outcome outcome = succeed(words("auto", mixed, "--graph-step 4 --graph " + (scratch / "graph").string()));
    check_mentions(outcome.errors, {"recompute: full for step 3"});
    check_recorded("auto", "full");
    CHECK(read_file(scratch / "graph/rank-0.json").find("recompute") == std::string::npos);  // the step after has none

    succeed(words("roomy", mixed, "--max-memory 1"));
    check_recorded("roomy", "none");
    CHECK((read_weights(scratch / "auto/model") == read_weights(scratch / "roomy/model")));
}

TEST_CASE_FIXTURE(TightRun, "recompute: plan chooses as train does, and a resumed run keeps the choice") {
    Words planning = words("run", {lengthy, brief}, "--json --device cpu");
    planning[0] = "plan";
    const Json plan = succeed(planning).json_lines()[0];
    CHECK(plan["recompute"] == "full");
    CHECK(plan["dtype"] == "fp32");
    succeed(words("run", {lengthy, brief}, "--steps 1 --save-every 1"));
    CHECK(read_lines(scratch / "run/metrics.jsonl")[0]["ranks"][0]["peak_bytes"] == plan["ranks"][0]["peak_bytes"]);
    succeed(words("run", {lengthy, brief}, "--steps 2 --resume --max-memory 1"));
    check_recorded("run", "full");
}

TEST_CASE_FIXTURE(TightRun, "recompute: a run that is resumed on fewer ranks gets what it now needs") {
    succeed(words("run", {lengthy, lengthy}, "--steps 1 --save-every 1 --cp 4"), 4);
    check_recorded("run", "none");
    check_mentions(succeed(words("run", {lengthy, lengthy}, "--steps 2 --resume")).errors, {"resuming after step 1"});
    check_recorded("run", "full");
}

TEST_CASE_FIXTURE(TightRun,
                  "recompute: a later batch that GPipe cannot hold gets more, or stops the run with its weights") {
    std::vector<int> lengths(8, brief);
    lengths.resize(16, 250);
    const std::string gpipe = "--batch-size 8 --pp 2 --pp-schedule gpipe ";
    check_mentions(succeed(words("auto", lengths, gpipe), 2).errors, {"for step 2"});
    check_refused(words("none", lengths, gpipe + "--recompute none"), {"step 2 needs", "GPipe", "model-after-step-1"},
                  2);
}

}  // namespace titanite::test
