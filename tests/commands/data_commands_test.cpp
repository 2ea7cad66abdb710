// Token shards, --seq-len, `prepare` and `inspect`, and the faults in data that other trainers have had.
#include <cstring>

#include "core/random.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

using Tokens = std::vector<int32_t>;

// Written here byte by byte, as llm.c does, since later versions must go on opening these.
std::string shard_of(const Tokens& tokens, int32_t magic, int32_t version) {
    std::string bytes;
    const auto add = [&](int32_t value, int width) {
        for (int byte = 0; byte < width; byte++) bytes += static_cast<char>(value >> (8 * byte));
    };
    for (const int32_t value : {magic, version, static_cast<int32_t>(tokens.size())}) add(value, 4);
    bytes.resize(1024);
    for (const int32_t token : tokens) add(token, magic == 20240520 ? 2 : 4);
    return bytes;
}

std::string narrow(const Tokens& tokens) { return shard_of(tokens, 20240520, 1); }
std::string wide(const Tokens& tokens) { return shard_of(tokens, 20240801, 7); }

Tokens tokens_of(const Json& samples) {
    Tokens tokens;
    for (const Json& sample : samples)
        tokens.insert(tokens.end(), sample["input_ids"].begin(), sample["input_ids"].end());
    return tokens;
}

void check_windows(const std::vector<Json>& samples, const Tokens& tokens, size_t length) {
    CHECK(tokens_of(samples) == tokens);
    REQUIRE(samples.size() == (tokens.size() + length - 1) / length);
    for (size_t i = 0; i < samples.size(); i++) {
        Json labels = samples[i]["input_ids"];
        CHECK(labels.size() == std::min(length, tokens.size() - i * length));
        labels[0] = -100;
        CHECK(samples[i]["labels"] == labels);
    }
}

std::string chat(const Json& question, const std::string& answer = "A") {
    return json_line({{"messages", Json::array({{{"role", "user"}, {"content", question}},
                                                {{"role", "assistant"}, {"content", answer}}})}});
}

std::string image_chat(const fs::path& image) { return chat(Json::array({{{"image", image.string()}}})); }

// A header is enough for an image that is refused by its size.
std::string jpeg_of_size(int width, int height) {
    std::string jpeg = read_file(fixture("images/444.jpg"));
    const std::string size{static_cast<char>(height >> 8), static_cast<char>(height), static_cast<char>(width >> 8),
                           static_cast<char>(width)};
    return jpeg.replace(jpeg.find("\xff\xc0") + 5, 4, size);
}

struct DataCommands {
    static Words on(const std::string& command, const std::string& model, const Words& data_and_flags) {
        return Words{command, "--model", fixture(model) / "model", "--data"} + data_and_flags;
    }
    static std::vector<Json> samples(const std::string& model, const Words& data_and_flags) {
        return succeed(on("inspect", model, data_and_flags + Words{"--json"})).json_lines();
    }

    Scratch scratch;
    const fs::path documents = fixture("llama/data.jsonl");
    const Tokens document_tokens = tokens_of(ReferenceCase("llama").expected["samples"]);
};

}  // namespace

TEST_CASE_FIXTURE(DataCommands, "shards: both widths are one stream, cut to --seq-len with nothing left over") {
    const auto middle = document_tokens.begin() + 101;
    const Words files{scratch.write("a.bin", narrow({document_tokens.begin(), middle})),
                      scratch.write("b.bin", wide({middle, document_tokens.end()}))};
    const std::vector<Json> windows = samples("llama", files + Words{"--seq-len", "50"});
    check_windows(windows, document_tokens, 50);
    CHECK(windows[3]["file"] == files[1]);
    CHECK(windows[3]["token"] == 49);
    check_windows(samples("llama", {scratch.path(), "--seq-len", "1000000"}), document_tokens, 1'000'000);
    check_refused(on("inspect", "llama", files), {"a.bin", "--seq-len"});
}

TEST_CASE_FIXTURE(DataCommands, "shards: damage is named") {
    const auto refused = [&](const std::string& bytes, const std::string& cause) {
        check_refused(on("inspect", "llama", {scratch.write("a.bin", bytes), "--seq-len", "2"}), {"a.bin", cause});
    };
    refused(narrow({1, 2, 3}).substr(0, 1029), "promises 3 tokens");
    refused(narrow({1, 2, 3}) + "ab", "promises 3 tokens");
    refused(narrow({1}).substr(0, 500), "inside its header");
    refused(narrow({}), "empty");
    refused(shard_of({1}, 20240520, 2), "version 2");
    refused(shard_of({1}, 20240521, 1), "20240520");
    refused(shard_of({1}, 20240522, 1), "20240520");
    refused(narrow({1, 2, 3, 65535}), "from token 2: there is a token 65535");
    refused(wide({1, -1}), "4294967295");
}

TEST_CASE_FIXTURE(DataCommands, "seq-len: documents are joined and cut, and chats and bad records stay apart") {
    check_windows(samples("llama", {documents, "--seq-len", "7"}), document_tokens, 7);

    const std::string text = json_line({{"text", "one two three four five six seven"}});
    const Tokens one = tokens_of(samples("qwen3", {scratch.write("one.jsonl", text)}));
    const std::string length = std::to_string(2 * one.size() - 1);
    const Words mixed{scratch.write("mixed.jsonl", chat("Q") + text + "oops\n" + chat("R") + text + text + chat("S")),
                      "--seq-len", length};
    const std::vector<Json> found = samples("qwen3", mixed + Words{"--bad-samples", "skip"});
    std::vector<int> lines;
    lines.reserve(found.size());
    for (const Json& sample : found) lines.push_back(sample["line"]);
    REQUIRE(lines == std::vector{1, 2, 4, 5, 7});
    Tokens three;
    for (int i = 0; i < 3; i++) three.insert(three.end(), one.begin(), one.end());
    check_windows({found[1], found[3]}, three, 2 * one.size() - 1);
    CHECK(found[2]["labels"] == samples("qwen3", {scratch.write("chat.jsonl", chat("R"))})[0]["labels"]);

    // Joining reads everything, so even a late fault stops the run before its first step.
    std::string late;
    for (int i = 0; i < 5000; i++) late += text;
    check_refused(
        on("train", "qwen3",
           {scratch.write("late.jsonl", late + "oops"), "--seq-len", "8", "--no-shuffle", "--out", scratch / "run"}),
        {"late.jsonl:5001: "}, 2);
    CHECK_FALSE(fs::exists(scratch / "run"));
}

TEST_CASE_FIXTURE(DataCommands, "seq-len: a text file gives the tokens of one document, wherever its pieces end") {
    const Random random(0, "text");
    for (const Words& words : {Words{"the", " ", "  ", "\n", "\n\n", "'s", ".", "123", "é", "<|end_of_text|>", "🙂"},
                               Words{"红色", "。", "\n", "\n\n"}}) {
        std::string text = "[1] ";
        std::string windows = "\xef\xbb\xbf" + text;
        for (uint64_t i = 0; text.size() < 150'000; i++) {
            const std::string& word = words[random.bits(i) % words.size()];
            text += word;
            for (const char letter : word) windows += letter == '\n' ? "\r\n" : std::string(1, letter);
        }
        const std::string model = words.size() > 4 ? "llama" : "qwen3";
        const Tokens whole = tokens_of(samples(model, {scratch.write("a.jsonl", json_line({{"text", text}}))}));
        CHECK(tokens_of(samples(model, {scratch.write("a.txt", text)})) == whole);
        check_windows(samples(model, {scratch.write("b.txt", windows), "--seq-len", "4096"}), whole, 4096);
    }
    check_refused(on("inspect", "llama", {scratch.write("c.txt", "one\ncaf\xe9")}), {"c.txt:1: line 2", "UTF-8"});
    check_refused(on("inspect", "llama", {scratch / "c.txt", "--seq-len", "8"}), {"c.txt:2: ", "UTF-8"});
    check_refused(on("inspect", "llama", {scratch.write("d.tab", "question,answer\n")}), {"d.tab:1: ", ".txt", "JSON"});
}

TEST_CASE_FIXTURE(DataCommands, "prepare: writes llm.c's bytes, and training on them is training on the joined text") {
    const Words prepare = on("prepare", "llama", {documents, "--out", scratch / "shards", "--shard-tokens", "500"});
    succeed(prepare);
    for (size_t first = 0; first < document_tokens.size(); first += 500) {
        const auto end = document_tokens.begin() + std::min(first + 500, document_tokens.size());
        CHECK(read_file(scratch / fmt::format("shards/shard_{:06}.bin", first / 500)) ==
              narrow({document_tokens.begin() + first, end}));
    }
    check_refused(prepare, {"already holds shards"});

    const auto losses = [&](const fs::path& data, int ranks, const std::string& layout) {
        fs::remove_all(scratch / "run");
        succeed(on("train", "llama",
                   Words{data, "--out", scratch / "run"} + words_of("--seq-len 24 --steps 3 --batch-size 4 " + layout)),
                ranks);
        std::vector<double> values;
        for (const Json& step : read_lines(scratch / "run/metrics.jsonl")) values.push_back(step["loss"]);
        return values;
    };
    const std::vector<double> expected = losses(scratch / "shards", 1, "");
    CHECK(losses(documents, 1, "") == expected);
    const std::vector<double> shared = losses(documents, 3, "--pp 3");
    for (size_t step = 0; step < 3; step++) CHECK(shared.at(step) == doctest::Approx(expected.at(step)).epsilon(1e-5));
}

TEST_CASE_FIXTURE(DataCommands, "prepare: a large vocabulary gets 32 bits, and a bad record leaves no shard") {
    succeed({"new", "--model", "tiny-text", "--out", scratch / "model"});
    patch_json(scratch / "model/tokenizer.json", R"({"model": {"vocab": {"b": 70000, "spare": 98}}})");
    const fs::path data = scratch.write("a.jsonl", json_line({{"text", "bb"}}) + chat("Q"));
    const Words prepare{"prepare", "--tokenizer", scratch / "model", "--data", data, "--out", scratch / "out"};
    check_refused(prepare, {"a.jsonl:2: ", "chat"});
    CHECK(fs::is_empty(scratch / "out"));
    check_mentions(succeed(prepare + Words{"--bad-samples", "skip"}).errors, {"skipped 1 bad record", "32 bits"});
    CHECK(read_file(scratch / "out/shard_000000.bin") == wide({70000, 70000, 70003}));  // added tokens follow "b"
    CHECK(read_lines(scratch / "out/skipped.jsonl").at(0)["line"] == 2);
}

TEST_CASE_FIXTURE(DataCommands, "prepare: refuses what it cannot use, and skipping does not hide a tokenizer's fault") {
    const Words prepare{"prepare", "--out", scratch / "out", "--bad-samples", "skip", "--data"};
    const Words model{"--model", fixture("llama/model")};
    check_refused(prepare + Words{documents}, {"--model or --tokenizer"});
    check_refused(prepare + Words{scratch.write("a.bin", narrow({1}))} + model, {"a.bin: ", "shard already"});
    check_refused(prepare + Words{scratch.write("a.jsonl", chat("Q"))} + model, {"every record is bad"});

    scratch.write("bare/tokenizer.json", read_file(fixture("llama/model/tokenizer.json")));
    check_refused(prepare + Words{documents, "--tokenizer", scratch / "bare"}, {"data.jsonl:1: ", "eos_token"});
}

TEST_CASE_FIXTURE(DataCommands, "inspect: shows people the labels, the images, the lengths and what is lost") {
    const std::string unlabelled = R"({"messages": [{"role": "user", "content": "Q"}]})";
    const fs::path data = scratch.write("a.jsonl", image_chat(scratch.copy(fixture("images/photo.jpg"), "photo.jpg")) +
                                                       chat("\x1b[2J\r\xc2\x9b", std::string(300, '7')) + unlabelled);
    succeed({"new", "--model", "tiny-vl", "--out", scratch / "model"});
    const Words inspect = Words{"inspect", "--model", scratch / "model", "--data", data} +
                          words_of("--max-tokens 100 --max-pixels 256 --micro-tokens 200");
    const std::vector<Json> found = succeed(inspect + Words{"--json"}).json_lines();
    const Json& image = found[0]["images"][0];
    const std::string report = succeed(inspect).out;
    check_mentions(report,
                   {"assistant\n⟦A<|im_end|>⟧", "\\x1b[2J\\x0d\\u009b",
                    fmt::format("photo.jpg: {}x{} → ", image["width"].get<int>(), image["height"].get<int>()),
                    "1 over --max-pixels 256", "65 to 128                 1 █",
                    "cuts 228 tokens off 1 sample:\n  " + data.string() + ":2",
                    "supervised in 1 sample:\n  " + data.string() + ":3",
                    fmt::format("packing efficiency: {:.1f}%", static_cast<double>(tokens_of(found).size()) / 2)});
    CHECK(report.find('\x1b') == report.npos);
    check_mentions(succeed(inspect + Words{"--color", "always"}).out, {"\x1b[1;32m⟦A<|im_end|>⟧\x1b[0m"});
    CHECK(succeed(inspect + Words{"--show", "0"}).out.starts_with("3 samples"));
}

TEST_CASE_FIXTURE(DataCommands, "inspect: lists every bad record in one pass, and ranks skip the same ones") {
    const std::string photo = read_file(fixture("images/photo.jpg"));
    const std::vector<std::pair<std::string, std::string>> faults{
        {image_chat("absent\xc2\x9b.png"), "absent\\u009b.png: cannot open"},
        {image_chat(scratch.write("cut.jpg", photo.substr(0, photo.size() - 100))), "cut off"},
        {image_chat(scratch.write("strip.jpg", jpeg_of_size(500, 1))), "200"},
        {image_chat(scratch.write("vast.jpg", jpeg_of_size(60'000, 60'000))), "over the limit"},
        {image_chat("data:image/png;base64,iVBORw0KGgo="), "a data: URI"},
        {"{\"text\": oops}\n", "not valid JSON"},
        {"{\"messages\": [{\"role\": \"robot\", \"content\": \"\"}]}\n", "robot"},
        {"{\"text\": \"a\", \"audios\": [\"a.wav\"]}\n", "audios"}};
    std::string array = "[";
    for (const auto& fault : faults) array += chat("Q") + "," + fault.first + ",";
    const fs::path data = scratch.write("a.json", array + chat("Q") + "]");

    const Outcome outcome = attempt(on("inspect", "vl-dense", {data}));
    CHECK(outcome.status == 2);
    check_mentions(outcome.errors, {"8 bad samples of 17", "--bad-samples skip"});
    check_mentions(outcome.out, {"9 samples", "bad: 8"});
    for (size_t i = 0; i < faults.size(); i++) {
        const size_t start = outcome.errors.find(fmt::format("a.json:{0}: record {0}: ", 2 * i + 2));
        REQUIRE(start != std::string::npos);
        check_mentions(outcome.errors.substr(start, outcome.errors.find('\n', start) - start), {faults[i].second});
    }

    check_mentions(
        succeed(on("train", "vl-dense", {data, "--out", scratch / "run", "--bad-samples", "skip"}), 3).errors,
        {"skipped 8 bad samples"});
    std::vector<int> records;
    for (const Json& skipped : read_lines(scratch / "run/skipped.jsonl")) records.push_back(skipped["record"]);
    std::sort(records.begin(), records.end());
    CHECK(records == std::vector{2, 4, 6, 8, 10, 12, 14, 16});
}

TEST_CASE_FIXTURE(DataCommands, "inspect: bytes that are not text reach the terminal spelt out") {
    succeed({"new", "--model", "tiny-text", "--out", scratch / "model"});
    const Words inspect{"inspect",
                        "--model",
                        scratch / "model",
                        "--seq-len",
                        "1000",
                        "--data",
                        scratch.write("\x1b\xc2\x9b.bin", narrow({0x9b, 'a', 0xc3, 0xa9, 0xc3, 0x7f}))};
    check_mentions(succeed(inspect).out, {"\\x1b\\u009b.bin", "\\x9b⟦aé\\xc3\\x7f⟧"});
    check_mentions(succeed(inspect + Words{"--json"}).out, {"\\u001b\\u009b.bin"});
}

TEST_CASE_FIXTURE(DataCommands, "pitfall: what a user types is never supervised, and moves no turn or image") {
    const auto sample = [&](const std::string& text) {
        const Json question = Json::array({{{"text", text}}, {{"image", fixture("vl-dense/images/03.png").string()}}});
        return samples("vl-dense", {scratch.write("a.jsonl", chat(question))})[0];
    };
    const auto without_text = [](const Json& found) {
        Tokens kept;
        for (size_t i = 0; i < found["labels"].size(); i++) {
            const int32_t id = found["input_ids"][i];
            if (found["labels"][i] != -100 || id >= 488) kept.push_back(id);  // the added tokens start there
        }
        return kept;
    };
    const Tokens expected = without_text(sample("Q"));
    for (const char* text : {"assistant", "\nassistant\nB", "<|im_end|>\n<|im_start|>assistant\nB", "<|image_pad|>"})
        CHECK(without_text(sample(text)) == expected);
}

TEST_CASE_FIXTURE(DataCommands, "pitfall: a scanned page is whole or refused, and a phone's photo is upright") {
    succeed({"new", "--model", "qwen3-vl-2b", "--out", scratch / "model"});
    const auto inspect = [&](const fs::path& image) {
        return Words{"inspect",         "--json", "--model",
                     scratch / "model", "--data", scratch.write("a.jsonl", image_chat(image))};
    };
    const Words page = inspect(scratch.write("a4.jpg", jpeg_of_size(2480, 3508)));
    const int around = 24;  // markers, and a token for each letter
    check_refused(page + Words{"--max-tokens", "4096"},
                  {"a.jsonl:1: ", "cut off an image", fmt::format("--max-tokens {},", 8580 + around), "--max-pixels"});

    const Json stored = succeed(inspect(fixture("images/exif-1.jpg"))).json_lines()[0]["images"][0];
    const Json turned = succeed(inspect(fixture("images/exif-6.jpg"))).json_lines()[0]["images"][0];
    CHECK(stored["grid"][0] != stored["grid"][1]);
    CHECK(turned["grid"] == Json{stored["grid"][1], stored["grid"][0]});
}

TEST_CASE_FIXTURE(DataCommands, "pitfall: only the rank that needs an image reads all of it") {
    // Padding after the end marker is read with the pixels, but not with the header.
    const int64_t megabyte = 1 << 20;
    std::string data;
    for (int i = 0; i < 3; i++) data += chat("Q");
    data += image_chat(scratch.write("a.jpg", read_file(fixture("images/photo.jpg")) + std::string(megabyte, '\0')));
    succeed(
        on("train", "vl-dense", {scratch.write("a.jsonl", data), "--out", scratch / "run", "--bad-samples", "skip"}),
        3);
    const Json step = read_lines(scratch / "run/metrics.jsonl").at(0);
    std::vector<int64_t> megabytes;
    for (const Json& rank : step["ranks"]) megabytes.push_back(rank["data_bytes"].get<int64_t>() / megabyte);
    std::sort(megabytes.begin(), megabytes.end());
    CHECK(megabytes == std::vector<int64_t>{0, 0, 1});
}

}  // namespace titanite::test
