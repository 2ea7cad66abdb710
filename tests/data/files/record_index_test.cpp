// Finding the records of a damaged file: a fault has its place, and spoils no other record.
#include "core/random.h"
#include "data/dataset.h"
#include "tests/data/files/utf16.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// Each entry's text, or its place and problem.
Words read_all(const Scratch& scratch, const std::string& content) {
    const Dataset dataset({scratch.write("a", content)}, {});
    Words entries;
    for (int64_t i = 0; i < dataset.size(); i++) {
        const std::string problem = input_error([&] { entries.push_back(dataset.read(i).text.value_or("a chat")); });
        if (problem != "no error") entries.push_back(dataset.place(i).text() + ": " + problem);
    }
    return entries;
}

}  // namespace

TEST_CASE("index: a record of an array whose quotes or brackets do not match stops the reading") {
    const Scratch scratch;
    const std::string start = "[\n  {\"text\": \"a\"},\n  ";
    for (const char* rest : {"{\"text\": \"b},\n  {\"id\": 1, \"text\": \"c\"}\n]", "{\"te",
                             "{\"text\": \"b[},{\"text\": \"c\"},\n  {\"text\": \"d\"}]",
                             "{\n    \"text\": \"b\"[\n  },{\n    \"id\": 1, \"text\": \"c\"\n  }\n]"}) {
        check_mentions(input_error([&] { read_all(scratch, start + rest); }),
                       {"a:3: record 2: ", "not valid JSON", "cannot be skipped"});
    }
}

TEST_CASE("index: an array's faults have their line and their record's number") {
    const Scratch scratch;
    const std::string a = R"({"text": "a]\"}"})";
    const auto check_second = [&](const std::string& content, size_t entries,
                                  std::initializer_list<std::string> parts) {
        const Words found = read_all(scratch, content);
        REQUIRE(found.size() == entries);
        CHECK(std::count(found.begin(), found.end(), "a]\"}") == entries - 1);
        check_mentions(found[1], parts);
    };
    check_second("[" + a + R"(, {"text": b}, )" + a + "]", 3, {"a:1: record 2: ", "not valid JSON"});
    check_second("[\n" + a + ",\n{\n\"text\":\n  b},\n" + a + "]", 3, {"a:3: record 2: ", "byte 3 of line 5"});
    check_second("[" + a + ",\n3, " + a + "]", 3, {"a:2: record 2: ", "number"});
    check_second("[" + a + "\n" + a + "]", 2, {"a:2: record 2: ", "no comma"});
    check_second("[" + a + ",\n]", 2, {"a:2: record 2: ", "comma too many"});
    check_second("[" + a + "\n", 2, {"a:2: ", "cut off"});
    check_mentions(input_error([&] { read_all(scratch, "[" + a + R"(, {"text": "b}, )" + a + "]"); }),
                   {"a:1: record 2: ", "not valid JSON", "cannot be skipped"});
    check_mentions(input_error([&] { read_all(scratch, "[\n" + a + "]\n[" + a + "]"); }), {"a:3: ", "more follows"});
    check_mentions(input_error([&] { read_all(scratch, std::string(1'000'000, '[')); }), {"a:1: ", "nested over 200"});
    CHECK(read_all(scratch, "[1]\n" + a).back() == "a]\"}");
    CHECK(read_all(scratch, "[\n{\"id\": 1,\n   \"text\": \"a\"},\n {\"text\":\n  \"b\"}]") == Words{"a", "b"});
}

TEST_CASE("index: damage inside one record of an array is an error with its place, or spoils no other") {
    const Scratch scratch;
    const Random random(0, "damage");
    const std::vector<Json> records{{{"text", "a"}}, read_lines(fixture("vl-dense/data.jsonl"))[0], {{"text", "c"}}};
    const std::string whole = Json(records).dump(2);
    const size_t first = whole.find("\"messages\"");
    const size_t end = whole.rfind("\n  },");
    for (uint64_t trial = 0; trial < 300; trial++) {
        std::string text = whole;
        size_t at = text.find_first_not_of(" \n", first + random.bits(trial) % (end - first));  // indentation stays
        if (trial % 2 == 0) at = text.find_first_of("{}[]\",", at);
        text.replace(at, 1, Words{"", "{", "}", "[", "]", "\"", "\\"}[trial % 7]);
        INFO(text);
        Words found;
        if (const std::string error = input_error([&] { found = read_all(scratch, text); }); found.empty()) {
            check_mentions(error, {"/a:", "JSON"});
            continue;
        }
        CHECK(found.size() == 3);
        CHECK(found.front() == "a");
        CHECK(found.back() == "c");
    }
}

TEST_CASE("index: broken UTF-16, and a record beyond the limit") {
    const Scratch scratch;
    const std::string text = utf16("\uFEFF{\"text\": \"🙂\"}\n{\"text\": \"b\"}", false);
    CHECK(read_all(scratch, text) == Words{"🙂", "b"});
    check_mentions(read_all(scratch, std::string(text).erase(22, 2)).at(0), {"a:1: ", "surrogate"});
    check_mentions(input_error([&] { read_all(scratch, text + "\n"); }), {"a:1: ", "half a character"});
    check_mentions(input_error([&] { read_all(scratch, text.substr(2)); }), {"a:1: ", "UTF-16 with a byte order mark"});

    const fs::path large = scratch.write("large.jsonl", "{\"text\": \"a\"}\n{\"text\": \"");
    fs::resize_file(large, longest_record + 100);
    check_mentions(input_error([&] { Dataset({large}, {}).read(1); }), {"256 MiB"});
}

}  // namespace titanite::test
