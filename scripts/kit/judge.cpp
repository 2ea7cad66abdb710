// The parts of the GPU kit that a shell cannot do, for machines without Python.
//
//   judge case NAME DTYPE OUT PROGRAM... -- FLAG...   trains on a reference case, and compares with transformers
//   judge data FOLDER SAMPLES SIDE LETTERS            writes chats with a long answer and an image, if SIDE is not 0
//   judge speeds FOLDER                               compares the runs whose metrics are the files of FOLDER
#define DOCTEST_CONFIG_IMPLEMENT
#include <png.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// Its output goes where ours does, so that a run which hangs and is stopped still shows how far it came.
void run_command(Words words) {
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    pid_t child = 0;
    int status = 0;
    if (posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0)
        throw RunError("cannot start {}", words[0]);
    EXPECT(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status)) throw RunError("training was ended by signal {}", WTERMSIG(status));
    if (WEXITSTATUS(status) != 0) throw RunError("training ended with status {}", WEXITSTATUS(status));
}

// The comparison is the test suite's own, and so must run inside a test case.
std::function<void()> comparison;
TEST_CASE("the run matches transformers'") { comparison(); }

int judge_case(const Words& words) {
    const ReferenceCase reference(words[1]);
    const std::string &dtype = words[2], &out = words[3];
    const auto dashes = std::find(words.begin() + 4, words.end(), "--");
    if (dashes == words.end()) throw InputError("-- must follow the program");
    run_command(Words(words.begin() + 4, dashes) + reference.train_words(out) +
                (dtype == "fp8" ? words_of("--dtype bf16 --fp8") : Words{"--dtype", dtype}) +
                Words(dashes + 1, words.end()));
    comparison = [&] { dtype == "fp8" ? reference.check_fp8_run(out) : reference.check_run(out, dtype == "bf16"); };
    doctest::Context context;
    context.setOption("minimal", true);
    context.setOption("abort-after", 10);
    return context.run();
}

void write_image(const fs::path& path, uint32_t side, int tint, std::mt19937& random) {
    std::vector<uint8_t> pixels(size_t{3} * side * side);
    for (size_t i = 0; i < pixels.size(); i++) pixels[i] = i / 3 % side + i % 3 * tint + random() % 16;
    png_image image{.version = PNG_IMAGE_VERSION, .width = side, .height = side, .format = PNG_FORMAT_RGB};
    if (png_image_write_to_file(&image, path.c_str(), 0, pixels.data(), 0, nullptr) == 0)
        throw RunError("cannot write {}: {}", path.string(), image.message);
}

void write_data(const fs::path& folder, int samples, uint32_t side, int letters) {
    fs::create_directories(folder);
    std::mt19937 random;
    std::string lines;
    for (int sample = 0; sample < samples; sample++) {
        Json question = "What is this?";
        if (side > 0) {
            const std::string name = fmt::format("{}.png", sample);
            write_image(folder / name, side, sample * 16, random);
            question = {{{"type", "image"}, {"image", name}}, {{"type", "text"}, {"text", question}}};
        }
        std::string answer(letters, ' ');
        for (char& letter : answer) letter = static_cast<char>('a' + random() % 26);
        lines += json_line(
            {{"messages", {{{"role", "user"}, {"content", question}}, {{"role", "assistant"}, {"content", answer}}}}});
    }
    write_file(folder / "data.jsonl", lines);
}

struct Run {
    std::string name;
    std::vector<Json> steps;

    bool ours() const { return name.starts_with("titanite"); }
    double loss(size_t step) const { return steps.at(step).at("loss"); }

    // The first two steps make plans, kernels and the optimizer's state.
    double tokens_per_second() const {
        double tokens = 0, seconds = 0;
        for (size_t i = 2; i < steps.size(); i++) {
            tokens += steps[i].at("tokens").get<double>();
            seconds += steps[i].at("seconds").get<double>();
        }
        return tokens / seconds;
    }
};

// A speed counts only if the run learned, and did the same work as the other. titanite's runs start from the same
// weights, and the second loss follows an update, so it vouches for the backward pass. PyTorch draws its own weights.
void require_same_work(const Run& run, const Run& other) {
    if (run.steps.size() != other.steps.size()) throw RunError("{} and {} differ in length", run.name, other.name);
    if (!(run.loss(run.steps.size() - 1) < run.loss(0))) throw RunError("the loss of {} did not fall", run.name);
    for (size_t i = 0; i < run.steps.size(); i++) {
        const auto require_close = [&](const char* key, double tolerance) {
            const double mine = run.steps[i].at(key), theirs = other.steps[i].at(key);
            if (std::abs(mine / theirs - 1) <= tolerance) return;
            throw RunError("step {}: {} is {} in {} and {} in {}", i + 1, key, mine, run.name, theirs, other.name);
        };
        require_close("tokens", 0);
        require_close("label_tokens", 0);
        const bool same_weights = run.ours() && other.ours();
        if (i == 0) require_close("loss", same_weights ? 5e-3 : 0.1);
        if (i == 0 && same_weights) require_close("grad_norm", 0.1);
        if (i == 1 && same_weights) require_close("loss", 2e-2);
    }
}

void compare_speeds(const fs::path& folder) {
    std::vector<Run> runs;
    for (const fs::path& file : fs::directory_iterator(folder)) runs.push_back({file.filename(), read_lines(file)});
    if (runs.empty()) throw RunError("no run ended well");
    std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
        return std::pair(a.ours(), a.tokens_per_second()) > std::pair(b.ours(), b.tokens_per_second());
    });
    // All do the same arithmetic for a token, so titanite's count of it gives the MFU of each.
    const Run& first = runs[0];
    const Json& last = first.steps.back();
    const double mfu_per_speed =
        last.value("mfu", Json()).is_number() ? last["mfu"].get<double>() / last["tokens_per_s"].get<double>() : 0;

    fmt::print("{} tokens a step. The ratio is the speed of {} over that of the row.\n", last["tokens"].dump(),
               first.name);
    fmt::print("{:18}{:>10}{:>9}{:>7}{:>12}{:>11}\n", "run", "tokens/s", "MFU", "ratio", "first loss", "last loss");
    for (const Run& run : runs) {
        const double speed = run.tokens_per_second();
        fmt::print("{:18}{:10.0f}{:>9}{:7.2f}{:12.4f}{:11.4f}\n", run.name, speed,
                   mfu_per_speed > 0 ? fmt::format("{:.1f}%", 100 * mfu_per_speed * speed) : "unknown",
                   first.tokens_per_second() / speed, run.loss(0), run.loss(run.steps.size() - 1));
    }
    std::fflush(stdout);
    for (const Run& run : runs) require_same_work(run, first);
}

int judge(const Words& words) {
    if (words.size() >= 6 && words[0] == "case") return judge_case(words);
    if (words.size() == 5 && words[0] == "data") {
        write_data(words[1], std::stoi(words[2]), std::stoi(words[3]), std::stoi(words[4]));
    } else if (words.size() == 2 && words[0] == "speeds") {
        compare_speeds(words[1]);
    } else {
        throw InputError("the kit's `run` calls this program; see scripts/kit/judge.cpp");
    }
    return 0;
}

}  // namespace
}  // namespace titanite::test

int main(int argc, char** argv) {
    try {
        return titanite::test::judge({argv + 1, argv + argc});
    } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 1;
    }
}
