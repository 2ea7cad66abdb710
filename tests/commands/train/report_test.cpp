// What a run says of whether it helped: the evaluation before step 1, its last lines, and report.html.
#include "tests/commands/train/small_run.h"

namespace titanite::test {
namespace {

constexpr const char* markup =
    "</pre><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"> &lt;";

// Users' markup is in a sample's text, in a picture's name and in the run's own.
struct MarkedRun {
    Scratch scratch;
    const fs::path out = scratch / "<b>run";

    MarkedRun() {
        scratch.copy(fixture("vl-dense/images/00.png"), "\"><i>.png");
        const fs::path data = scratch.write(
            "data.jsonl", json_line({{"instruction", markup}, {"output", "né"}, {"image", "\"><i>.png"}}));
        succeed(
            Words{"train", "--model", fixture("vl-dense/model"), "--data", data, "--eval-data", data, "--out", out} +
            words_of("--steps 2 --batch-size 1"));
    }
};

}  // namespace

TEST_CASE("report: the evaluation before step 1 is eval's, on step 1's line, and the last lines compare with it") {
    const SmallRun run;
    const Words held_out{"--eval-data", run.kept / "data.jsonl", "--eval-every", "2"};
    succeed(run.words("--steps 2 --save-every 2") + held_out);
    const Outcome outcome = succeed(run.words("--steps 4 --resume") + held_out);
    const std::vector<Json> steps = read_lines(run.out / "metrics.jsonl");
    REQUIRE(steps.size() == 4);
    for (const Json& step : steps) CHECK(step.contains("initial_eval_loss") == (step["step"] == 1));
    const Json before =
        succeed({"eval", "--json", "--model", run.kept / "model", "--data", run.kept / "data.jsonl"}).json_lines()[0];
    for (const std::string key : {"loss", "token_accuracy"})
        CHECK(steps[0]["initial_eval_" + key].get<double>() == doctest::Approx(before[key].get<double>()));
    CHECK(steps[3]["eval_token_accuracy"] > before["token_accuracy"]);
    const std::string first = fmt::format("{:.4f}", before["loss"].get<double>());
    check_mentions(outcome.errors,
                   {"from " + first + " before step 1", "the best weights are in " + (run.out / "model").string()});
    check_mentions(read_file(run.out / "report.html"), {"Finished after step 4 of 4", "<td>" + first});

    succeed(run.words("--steps 4 --resume") + held_out);
    check_mentions(read_file(run.out / "report.html"), {"Held-out samples", "data.jsonl:1"});
    const fs::path other = run.scratch.write("other.jsonl", R"({"text": "other data"})");
    CHECK(succeed(run.words("--steps 5 --resume") + Words{"--eval-data", other}).errors.find("before step 1") ==
          std::string::npos);
}

TEST_CASE("report: the last lines say where the best weights are, or that they are gone") {
    const SmallRun run;
    const auto last_lines = [&](const std::string& name, const std::string& flags) {
        const Words held_out{"--eval-data", run.kept / "data.jsonl", "--eval-every", "1"};
        return succeed(run.words("--lr-schedule constant --warmup-steps 0 " + flags, run.scratch / name) + held_out)
            .errors;
    };
    check_mentions(last_lines("ruined", "--steps 1 --lr 30"), {"the best weights are those that the run started from"});
    last_lines("run", "--steps 2 --keep 1 --save-every 2");
    check_mentions(last_lines("run", "--steps 3 --keep 1 --resume --lr 30"),
                   {"at step 2", "--checkpoint " + run.checkpoint(2).string()});
    fs::remove_all(run.checkpoint(2));
    check_mentions(last_lines("run", "--steps 3 --resume --lr 30"), {"step 2's, were not saved", "--keep 1"});
}

TEST_CASE("report: it is there while the run goes, and does not replace a page of the user's") {
    const SmallRun run;
    run.scratch.write("run/report.html", "mine");
    LiveRun live(run.words(endless));
    REQUIRE(live.await([&] { return peek(run.out / "report-of-run.html").ends_with("</html>\n"); }));
    check_mentions(peek(run.out / "report-of-run.html"), {"At step ", "<polyline", "<dt>batch-size<dd>3<"});
    CHECK(read_file(run.out / "report.html") == "mine");
}

TEST_CASE("report: users' text stays text, and the page has its pictures inside") {
    const MarkedRun run;
    const std::string page = read_file(run.out / "report.html");
    check_mentions(page, {"&#60;/pre&#62;&#60;script&#62;", "&#38;lt;", "<img src=\"data:image/png;base64,iVBOR",
                          "peak memory", "é"});
    for (const std::string absent :
         {"<script", "<i>", "<b>", "<img src=x", "http://", "https://", "href", ",nan", ">nan"})
        CHECK_MESSAGE(page.find(absent) == page.npos, absent);
}

TEST_CASE("slow report: a browser shows users' markup as text" * doctest::skip()) {
    const MarkedRun run;
    const fs::path page = run.scratch.copy(run.out / "report.html", "page.html"), seen = run.scratch / "seen.html";
    const std::string command = fmt::format(
        "chromium --headless --no-sandbox --disable-gpu --disable-background-networking --user-data-dir={} --dump-dom "
        "file://{} > {} 2> /dev/null",
        (run.scratch / "profile").string(), page.string(), seen.string());
    REQUIRE_MESSAGE(std::system(command.c_str()) == 0, "this test needs chromium");
    check_mentions(read_file(seen), {"&lt;b&gt;run</title>", "&lt;/pre&gt;&lt;script&gt;document.title='ran'", "<svg"});
}

}  // namespace titanite::test
