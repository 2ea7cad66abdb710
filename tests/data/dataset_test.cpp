// From data files to records, and the errors of bad ones.
#include "data/dataset.h"

#include "tests/data/chat/records.h"
#include "tests/support/scratch.h"

namespace titanite::test {
namespace {

using namespace std::string_literals;

void check_line_refused(const std::string& line, std::initializer_list<std::string> parts) {
    check_mentions(input_error([&] { parse_record(line); }), parts);
}

std::string chat_of(const std::string& message) { return R"({"messages": [)" + message + "]}"; }
std::string user_says(const std::string& part) { return chat_of(R"({"role": "user", "content": [)" + part + "]}"); }

}  // namespace

TEST_CASE("dataset: a BOM, CRLF, blank lines and a missing last newline change nothing") {
    const Scratch scratch;
    const std::string long_text(3'000'000, 'x');
    const fs::path first = scratch.write("a.jsonl", "\xef\xbb\xbf{\"text\": \"a\"}\r\n\r\n \t\n{\"text\": \"b\"}");
    const fs::path second = scratch.write("b.txt", "\n{\"text\": \"" + long_text + "\"}\n{\"text\": \"c\"}\n\n");
    const Dataset dataset({first, second}, {});
    REQUIRE(dataset.size() == 4);
    CHECK(dataset.read(0).text == "a");
    CHECK(dataset.read(1).text == "b");
    CHECK(dataset.read(2).text == long_text);
    CHECK(dataset.read(3).text == "c");
    CHECK(dataset.read(3).bytes_read == 13);
    CHECK(dataset.place(1).text() == first.string() + ":4");
    CHECK(dataset.place(2).text() == second.string() + ":2");
    CHECK(dataset.bytes_indexed() == fs::file_size(first) + fs::file_size(second));
}

TEST_CASE("dataset: image paths start from the file, or from the first media root that has them") {
    const Scratch scratch;
    const fs::path file =
        scratch.write("set/a.jsonl", user_says(R"({"type": "image", "image": "a.png", "text": null}, )"
                                               R"({"type": "image", "path": "/b.png"}, )"
                                               R"({"type": "image", "url": "c.png"})"));
    const std::vector<Part> parts = Dataset({file}, {}).read(0).turns[0].parts;
    CHECK(parts[0].image.path == scratch / "set/a.png");
    CHECK(parts[1].image.path == "/b.png");
    scratch.write("second/c.png", "");
    const std::vector<Part> rooted = Dataset({file}, {{"/media", scratch / "second"}}).read(0).turns[0].parts;
    CHECK(rooted[0].image.path == "/media/a.png");
    CHECK(rooted[2].image.path == scratch / "second/c.png");
}

TEST_CASE("dataset: other kinds of file are named") {
    const Scratch scratch;
    const auto refused = [&](const std::string& content, const std::string& cause) {
        check_mentions(input_error([&] { Dataset({scratch.write("data", content)}, {}); }), {scratch / "data", cause});
    };
    refused("", "empty");
    refused("\xef\xbb\xbf\r\n\n", "empty");
    refused(" [ ]", "empty");
    refused("\xff\xfe\0\0{\0\0\0"s, "Text must be UTF-8");
    refused("version https://git-lfs.github.com/spec/v1", "git lfs pull");
    refused("PK\3\4", R"(starts with "PK)");
    check_mentions(input_error([&] { Dataset({scratch / "absent"}, {}); }), {"absent", "cannot open"});
}

TEST_CASE("dataset: a bad line spoils only itself") {
    const Scratch scratch;
    const Dataset dataset({scratch.write("a.jsonl", "{\"text\": \"a\n{\"text\": \"b\"}\n")}, {});
    check_mentions(input_error([&] { dataset.read(0); }), {"not valid JSON", "closing quote"});
    CHECK(dataset.read(1).text == "b");
}

TEST_CASE("record: a prompt ends where its turns do, whatever the completion's entries expand to") {
    const Record record =
        parse_record(R"({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
        "completion": [{"system": "s", "human": "c", "assistant": "d"}]})",
                     {});
    CHECK(record.turns.size() == 5);
    CHECK(record.prompt_turns == 2);
}

TEST_CASE("record: harmless keys and empty columns pass") {
    const Record record = parse_record(
        R"({"id": 7, "prompt": "p", "images": [], "text": null, "system": "", "tools": null, "messages": [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": "<image>", "name": "n", "weight": 1, "tool_calls": null}]})");
    CHECK(record.turns[1].parts[0].text == "<image>");
    CHECK(parse_record(R"({"text": "a", "label": 3, "url": "u"})").text == "a");
}

TEST_CASE("record: other shapes say what was found and what is accepted") {
    check_line_refused(R"({"dialogue": [{"from": "human"}]})", {"\"dialogue\"", "\"messages\"", "\"text\""});
    check_line_refused("3", {"number", "\"messages\""});
    check_line_refused(R"({"text": ["a"]})", {"\"text\" must be a string", "array"});
    check_line_refused(R"({"messages": "hello"})", {"must be a list"});
    check_line_refused(chat_of(""), {"empty"});
    check_line_refused(chat_of(R"({"role": "user", "content": "a"}, {"role": "robot", "content": "b"})"),
                       {"message 2", "\"robot\"", "assistant"});
    check_line_refused(chat_of(R"({"role": "user"})"), {"no \"content\""});
    check_line_refused(chat_of(R"({"role": "user", "content": 5})"), {"\"content\" must be"});
    check_line_refused(user_says(R"({"type": "audio", "audio": "a.wav"})"), {"\"audio\"", "\"image\""});
    check_line_refused(user_says(R"({"type": "image"})"), {"no path"});
    check_line_refused(user_says(R"({"type": "image", "url": "https://example.com/a.png"})"), {"URL", "download it"});
    check_line_refused(user_says(R"({"type": "image", "image": "a\u0000.png"})"), {"not a file's path"});
}

TEST_CASE("record: keys that change the meaning are not ignored") {
    for (const std::string key : {"rejected", "loss_scale", "audios", "history"}) {
        check_line_refused(R"({"messages": [{"role": "user", "content": "a"}], ")" + key + R"(": ["x"]})",
                           {"\"" + key + "\""});
    }
    check_line_refused(R"({"messages": [{"role": "system", "content": "a"}], "images": ["a.png"]})",
                       {"0 <image> markers"});
    check_line_refused(chat_of(R"({"role": "assistant", "content": "a", "loss": 0.5})"), {"\"loss\""});
    check_line_refused(user_says(R"({"type": "image", "image": "a.png", "max_pixels": 9})"), {"--max-pixels"});
}

TEST_CASE("record: broken and outsized JSON is refused, and never echoed raw") {
    check_line_refused("{\"text\": \"caf\xe9\"}", {"UTF-8"});
    check_line_refused("{\"text\": \"a\"}\0{}"s, {"zero byte"});
    check_line_refused(R"({"text": "a"}{"text": "b"})", {"at byte 14", "expected end of input"});
    check_line_refused(R"({"text": "a", "n": 1e999})", {"too large"});
    check_line_refused("{\"a\": " + std::string(1'000'000, '['), {"nested over 200"});
    std::string keys = "{";
    for (int key = 0; key < 20'000; ++key) keys += "\"" + std::to_string(key) + "\": 0, ";
    check_line_refused(keys, {"over 10000 keys"});
    CHECK(parse_record(R"({"text": "\")" + std::string(1000, '[') + "\"}").text->size() == 1001);
    check_line_refused(chat_of(R"({"role": "\u001b[2J\u009b", "content": ""})"), {R"("\u001b[2J\u009b")"});
}

}  // namespace titanite::test
