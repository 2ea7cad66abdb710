// What a run shows as it goes: evaluation, TensorBoard's events and the summary.
#include <immintrin.h>

#include <set>
#include <sstream>

#include "data/held_out.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// A message's fields by number: a whole number in decimal, or else the bytes.
std::multimap<int, std::string> fields_of(const std::string& message) {
    size_t at = 0;
    const auto varint = [&] {
        uint64_t value = 0;
        for (int shift = 0;; shift += 7) {
            const auto byte = static_cast<uint8_t>(message.at(at++));
            value |= uint64_t{byte & 0x7fU} << shift;
            if (byte < 0x80) return value;
        }
    };
    std::multimap<int, std::string> fields;
    while (at < message.size()) {
        const uint64_t key = varint(), type = key % 8;
        const size_t length = type == 0 ? 0 : type == 1 ? 8 : type == 5 ? 4 : varint();
        fields.emplace(key / 8, type == 0 ? std::to_string(varint()) : message.substr(at, length));
        at += length;
    }
    return fields;
}

template <class T>
T number_in(const std::string& bytes) {
    T value{};
    REQUIRE(bytes.size() == sizeof value);
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
}

// Reads as TensorBoard does: the files in order, and a start forgets its step and all later ones.
std::map<int64_t, std::map<std::string, float>> read_events(const fs::path& folder) {
    std::map<int64_t, std::map<std::string, float>> steps;
    for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
        const std::string file = read_file(path);
        size_t at = 0;
        const auto checked = [&](size_t length) {
            const std::string bytes = file.substr(at, length);
            uint32_t crc = ~0U;
            for (const char byte : bytes) crc = _mm_crc32_u8(crc, byte);
            REQUIRE(number_in<uint32_t>(file.substr(at + length, 4)) == (~crc >> 15 | ~crc << 17) + 0xa282ead8);
            at += length + 4;
            return bytes;
        };
        while (at < file.size()) {
            const auto event = fields_of(checked(number_in<uint64_t>(checked(8))));
            const int64_t step = std::stoll(event.find(2)->second);
            if (event.contains(7)) steps.erase(steps.lower_bound(step), steps.end());
            if (!event.contains(5)) continue;
            for (const auto& entry : fields_of(event.find(5)->second)) {
                const auto value = fields_of(entry.second);
                CHECK(steps[step].emplace(value.find(1)->second, number_in<float>(value.find(2)->second)).second);
            }
        }
    }
    return steps;
}

double eval_loss(const fs::path& model, const fs::path& data) {
    return succeed({"eval", "--model", model, "--data", data, "--json"}).json_lines()[0]["loss"];
}

}  // namespace

TEST_CASE("evaluation: in every kind of layout it gives eval's loss, and leaves the training as it was") {
    const ReferenceCase reference("vl-moe");
    const Scratch scratch;
    const fs::path data = reference.folder / "data.jsonl";
    std::optional<double> expected;
    for (const auto& [ranks, layout] : {std::pair(1, ""),
                                        {4, "--dp 2 --ep 2 --fsdp-weights keep"},
                                        {4, "--tp 2 --cp 2 --vision-tp 2"},
                                        {4, "--pp 2 --pp-schedule zbv --place embedding=0 vision=3"}}) {
        const fs::path out = scratch / (std::string("run ") + layout);
        succeed(reference.train_words(out) + Words{"--eval-data", data, "--eval-every", "3"} + words_of(layout), ranks);
        reference.check_run(out, false);
        const std::vector<Json> steps = read_lines(out / "metrics.jsonl");
        for (const Json& step : steps) CHECK(step.contains("eval_loss") == (step["step"] >= 3));  // and at the last
        if (!expected) expected = eval_loss(out / "model", data);
        CHECK(steps.back()["eval_loss"].get<double>() == doctest::Approx(*expected).epsilon(1e-5));
    }
}

TEST_CASE("evaluation: every sample is either held out or kept, in order") {
    for (const int64_t samples : {2, 3, 10, 97}) {
        for (int64_t held = 1; held < samples; held++) {
            const HeldOut split(samples, held);
            std::set<int64_t> all;
            for (int64_t n = 0; n < split.kept(); n++) all.insert(all.end(), split.kept_at(n));
            CHECK(*all.rbegin() == split.kept_at(split.kept() - 1));
            for (int64_t n = 0; n < held; n++) all.insert(split.held_at(n));
            CHECK((std::ssize(all) == samples && *all.begin() == 0 && *all.rbegin() == samples - 1));
        }
    }
}

TEST_CASE("evaluation: --eval-split is the same as two files") {
    const Scratch scratch;
    const auto record = [](int64_t index) {
        return fmt::format("{{\"text\": \"line {}\"}}\n", std::string(index + 1, 'x'));
    };
    const HeldOut split(20, 5);
    std::string all, kept, held;
    for (int64_t n = 0; n < 20; n++) all += record(n);
    for (int64_t n = 0; n < 15; n++) kept += record(split.kept_at(n));
    for (int64_t n = 0; n < 5; n++) held += record(split.held_at(n));

    const auto losses = [&](const std::string& out, const Words& data) {
        succeed(Words{"train", "--model", fixture("qwen3/model"), "--out", scratch / out, "--data"} + data +
                    words_of("--epochs 2 --batch-size 4 --lr 0.01 --pp 3"),
                3);
        Json list;
        for (const Json& step : read_lines(scratch / out / "metrics.jsonl"))
            list.push_back({step["loss"], step["eval_loss"]});
        return list;
    };
    const Json one = losses("one", {scratch.write("all.jsonl", all), "--eval-split", "0.25"});
    CHECK(one.size() == 8);
    CHECK(one == losses("two", {scratch.write("kept.jsonl", kept), "--eval-data", scratch.write("held.jsonl", held)}));
}

TEST_CASE("evaluation: bad flags and bad samples stop a run before it starts, or are skipped and listed") {
    const Scratch scratch;
    const Words train = ReferenceCase("qwen3").train_words(scratch / "run");
    const fs::path bad = scratch.write("bad.jsonl", "{\"text\": \"fine\"}\n{\"text\": 1}\n");
    check_refused(train + Words{"--eval-data", bad}, {"bad.jsonl:2: "});
    check_refused(train + Words{"--eval-data", bad, "--eval-split", "0.1"}, {"give one"});
    check_refused(train + Words{"--eval-every", "2"}, {"--eval-data or --eval-split"});
    check_refused(train + Words{"--eval-split", "0.999"}, {"no sample to train on"});
    const fs::path mute = scratch.write("mute.jsonl", R"({"messages": [{"role": "user", "content": "Hi"}]})");
    check_refused(train + Words{"--eval-data", mute}, {"mute.jsonl", "no sample has a supervised token"});
    CHECK(!fs::exists(scratch / "run"));

    // Two steps are planned, and the first turns out to be the last. The command line replaces the file's way.
    succeed(Words{"train", "--model", fixture("qwen3/model"), "--out", scratch / "run", "--data", bad, "--eval-data",
                  bad, "--config", scratch.write("split.toml", "eval-split = 0.5")} +
            words_of("--bad-samples skip --batch-size 1 --eval-every 100"));
    const std::vector<Json> skipped = read_lines(scratch / "run/skipped.jsonl"),
                            steps = read_lines(scratch / "run/metrics.jsonl");
    REQUIRE(skipped.size() == 2);
    CHECK(skipped[0]["line"] == 2);
    REQUIRE(steps.size() == 1);
    CHECK(steps[0].contains("eval_loss"));
}

TEST_CASE("profile: it lists a step's kernels, whose times and the rest add up to the step") {
    const Scratch scratch;
    const Outcome outcome = succeed(ReferenceCase("llama").train_words(scratch / "run") +
                                    words_of("--profile --steps 3 --batch-size 1 --max-memory 0.1"));
    check_mentions(outcome.out, {"the mean of 2 steps", "GFLOP/s", "GB/s"});
    std::map<std::string, std::pair<int64_t, double>> rows;
    std::istringstream lines(outcome.out.substr(outcome.out.find("of limit\n") + 9));
    for (std::string line; std::getline(lines, line);) {
        auto& [calls, milliseconds] = rows[words_of(line)[0]];
        std::istringstream(line.substr(24)) >> calls >> milliseconds;
    }
    CHECK(rows["attention_backward"].first == read_json(fixture("llama/model/config.json"))["num_hidden_layers"]);
    double sum = 0;
    for (const auto& row : rows) sum += row.second.second;
    CHECK(std::abs(sum - 2 * rows["whole"].second) <= 0.005 * static_cast<double>(rows.size() + 1));  // each is rounded
    CHECK(rows["between"].second >= 0);
}

TEST_CASE("curves: the events have each step's metrics once, also after a resume, and the summary's command works") {
    const ReferenceCase reference("qwen3");
    const Scratch scratch;
    const fs::path out = scratch / "it's a run";
    const Words train =
        reference.train_words(out) + words_of("--eval-split 0.2 --eval-every 2 --save-every 2 --keep 9");
    succeed(train);
    fs::remove_all(out / "checkpoints/step-4");
    const Outcome outcome = succeed(train + words_of("--resume --steps 5 --lr 0.002"));

    const std::vector<Json> steps = read_lines(out / "metrics.jsonl");
    auto events = read_events(out / "tensorboard");
    CHECK(events.size() == 6);
    CHECK(events[0]["eval/loss"] == steps[0]["initial_eval_loss"].get<float>());
    for (const Json& step : steps) {
        auto& scalars = events[step["step"]];
        for (const char* key : {"loss", "grad_norm", "lr", "tokens_per_s"})
            CHECK(scalars[std::string("train/") + key] == step[key].get<float>());
        CHECK(scalars["eval/loss"] == step.value("eval_loss", 0.0F));
    }
    check_mentions(outcome.errors,
                   {"step 1 +", fmt::format("{:.4f} at first", steps[0]["loss"].get<double>()),
                    fmt::format("eval loss (o): {:.4f} at step 5", steps[4]["eval_loss"].get<double>())});

    const std::string lead = "try it: titanite";
    const std::string arguments = outcome.errors.substr(outcome.errors.rfind(lead) + lead.size());
    CHECK(std::system(("exec > /dev/null 2>&1; ${TITANITE:-./titanite}" + arguments).c_str()) == 0);
}

}  // namespace titanite::test
