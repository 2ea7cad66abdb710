// Tables, compressed files, spreadsheets and tars: the same records as in JSON lines, and errors that name the file.
#include <zlib.h>

#include "data/dataset.h"
#include "data/files/folders.h"
#include "tests/data/files/utf16.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

void shell_in(const fs::path& folder, const std::string& script) {
    succeed({"-ec", "cd '" + folder.string() + "'; " + script}, 1, {"TITANITE=sh"});
}

// All that a file's records say, with each image as the count of its bytes.
std::string contents_of(const fs::path& data, const RecordRules& rules = {}) {
    const Dataset dataset({data}, rules);
    std::string text;
    for (int64_t index = 0; index < dataset.size(); index++) {
        const Record record = dataset.read(index);
        text += record.text.value_or("") + (record.tools.is_null() ? "" : record.tools.dump());
        for (const Turn& turn : record.turns) {
            for (const Part& part : turn.parts) {
                const Media& image = part.image;
                text += part.kind == Part::Kind::text
                            ? part.text
                            : fmt::format("({})", (image.bytes ? *image.bytes : read_file(image.path)).size());
            }
            text += (turn.fields.is_null() ? "" : turn.fields.dump()) + "|";
        }
        text += "\n";
    }
    return text;
}

std::string error_in(const fs::path& data) {
    return input_error([&] { contents_of(data); });
}

std::string gzipped(const Scratch& scratch, const std::string& content) {
    gzFile file = gzopen((scratch / "made.gz").c_str(), "wb");
    gzwrite(file, content.data(), content.size());
    gzclose(file);
    return read_file(scratch / "made.gz");
}

}  // namespace

TEST_CASE("formats: what the datasets library and pyarrow write gives the records of JSON lines") {
    const std::string plain = contents_of(fixture("datasets/plain.jsonl"));
    check_mentions(plain, {R"("arguments":{"of_integer":7})", ")Question 1?|"});
    for (const char* name : {"hub.parquet", "paths.parquet", "table.feather", "saved", "saved/train"}) {
        INFO(name);
        CHECK(contents_of(fixture("datasets") / name) == plain);
    }
    CHECK(list_data_files({fixture("datasets/saved")}, true).at(0).parent_path().filename() == "test");
    CHECK(Dataset({fixture("datasets/hub.parquet")}, {}).place(2).text().ends_with("hub.parquet:3"));
}

TEST_CASE("formats: a dataset in the hub cache is found by its name") {
    const Scratch scratch;
    const std::string table = read_file(fixture("datasets/hub.parquet"));
    scratch.write("datasets--us--one/refs/main", "abc");
    scratch.write("datasets--us--one/snapshots/abc/README.md", "About");
    for (const char* name : {"train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"})
        scratch.write(fmt::format("datasets--us--one/snapshots/abc/data/{}.parquet", name), table);
    scratch.write("datasets--us--two/refs/main", "def");
    for (const char* subset : {"hard", "main"})
        scratch.write(fmt::format("datasets--us--two/snapshots/def/{}/train.parquet", subset), table);
    scratch.write("datasets--us--one/snapshots/abc/CHANGELOG.md", "Not data");
    scratch.write("datasets--us--two/snapshots/def/hard_eval/train.parquet", table);
    for (const char* name : {"train_gen", "train_sft"})
        scratch.write(fmt::format("datasets--us--two/snapshots/def/both/{}-00000-of-00001.parquet", name), table);
    const Words inspect{"inspect", "--json", "--model", fixture("vl-video/model"), "--data"};
    const Words cache{"HF_HUB_CACHE=" + scratch.path().string()};
    CHECK(succeed(inspect + Words{"us/one", "us/two/main"}, 1, cache).json_lines().size() == 9);
    check_refused(inspect + Words{"us/two"}, {"subfolders", "both"}, 1, cache);
    check_refused(inspect + Words{"us/two/both"}, {"splits train_gen, train_sft"}, 1, cache);
    check_refused(inspect + Words{"us/three"}, {"hf download us/three --repo-type dataset"}, 1, cache);
    check_refused(inspect + Words{"us/three.jsonl"}, {"cannot open"}, 1, cache);
}

TEST_CASE("formats: whoever opens a file while it is unpacked shares that copy, and nothing stays behind") {
    const Scratch scratch;
    const char* outer = std::getenv("TMPDIR");
    const std::string before = outer != nullptr ? outer : "";
    setenv("TMPDIR", scratch.path().c_str(), 1);
    {
        const File packed = File::open(fixture("datasets/hub.parquet"));
        const UnpackedCopy first(packed, FileKind::table), second(packed, FileKind::table);
        const File a = first.open("a"), b = second.open("b");
        CHECK(fs::equivalent(fmt::format("/proc/self/fd/{}", a.descriptor()),
                             fmt::format("/proc/self/fd/{}", b.descriptor())));
    }
    before.empty() ? unsetenv("TMPDIR") : setenv("TMPDIR", before.c_str(), 1);
    CHECK(fs::is_empty(scratch.path()));
    succeed({"train", "--model", fixture("qwen3/model"), "--data", fixture("inputs/jsonl-gz/data.jsonl.gz"), "--out",
             scratch / "run"},
            2, {"TMPDIR=" + scratch.path().string()});
    for (const fs::path& left : fs::directory_iterator(scratch.path())) CHECK(!fs::is_symlink(left));
}

TEST_CASE("formats: a picture in a column is read, or the user is told") {
    const Scratch scratch;
    const RecordRules sees{.sees_images = true};
    scratch.write("train/a.png", "xx");
    scratch.write("train/metadata.jsonl",
                  R"({"file_name": "a.png", "text": "A caption."})"
                  "\n"
                  R"({"file_name": "a.png", "texts": [{"user": "Q", "assistant": "A", "source": "s"}]})"
                  "\n"
                  R"({"file_name": "a.png", "instruction": "How many?", "output": 42})");
    CHECK(contents_of(scratch.path(), {.columns = {{"messages", "texts"}}, .sees_images = true}) ==
          "(2)|A caption.|\n(2)Q|A|\n(2)How many?|42|\n");
    const Json file{{"bytes", Json::binary({1})}};
    check_mentions(input_error([&] { read_record({{"text", "a"}, {"scan", file}}, sees); }), {"--columns image=scan"});
    check_mentions(read_record({{"text", "a"}, {"img", "a.JPG"}}, sees).warnings.at(0), {"--columns image=img"});
    CHECK(read_record({{"text", "a"}, {"scan", file}, {"file_name", "a.png"}}, {}).text == "a");
}

TEST_CASE("formats: a compressed file is whatever it holds") {
    const Scratch scratch;
    const auto packed = [&](const char* name, const std::string& text) {
        return contents_of(scratch.write(name, gzipped(scratch, text)));
    };
    CHECK(packed("a.json.gz", R"([{"text": "a"}, {"text": "b"}])") == "a\nb\n");
    CHECK(packed("a.txt.gz", "Some\r\nprose") == "Some\nprose\n");
    CHECK(packed("a.CSV.GZ", "text\nb\n") == "b\n");
    const std::string member = gzipped(scratch, "{\"text\": \"a\"}\n");
    CHECK(contents_of(scratch.write("joined.gz", member + member)) == "a\na\n");
    check_mentions(error_in(scratch.write("twice.gz.gz", gzipped(scratch, member))), {"twice.gz.gz", "unpack it"});
    check_mentions(error_in(scratch.write("a.jsonl", member)), {"a.jsonl:1", "needs its ending", ".gz"});
}

TEST_CASE("formats: a file that is cut off or damaged is an error that names it") {
    const Scratch scratch;
    scratch.write("s/1.txt", std::string(3000, 'a'));
    scratch.write("s/2.txt", std::string(3000, 'b'));
    shell_in(scratch / "s", "tar -b 1 -cf ../whole.tar 1.txt 2.txt");
    for (const fs::path& whole : {fixture("inputs/jsonl-gz/data.jsonl.gz"), fixture("inputs/jsonl-zst/data.jsonl.zst"),
                                  fixture("datasets/hub.parquet"), fixture("datasets/table.feather"),
                                  fixture("datasets/saved/train/data-00000-of-00001.arrow"), scratch / "whole.tar"}) {
        const std::string bytes = read_file(whole), name = "cut-" + whole.filename().string();
        const size_t last = whole.extension() == ".tar" ? bytes.size() - 1024 : bytes.size() - 8;
        for (const size_t size : {last / 7, last / 2, last}) {
            INFO(name, " at ", size);
            check_mentions(error_in(scratch.write(name, bytes.substr(0, size))), {name, "cut off or damaged"});
        }
    }
    const fs::path gzip = scratch.copy(fixture("inputs/jsonl-gz/data.jsonl.gz"), "sum.gz");
    flip_bit(gzip, fs::file_size(gzip) - 6);
    check_mentions(error_in(gzip), {"sum.gz", "incorrect data check"});
    const fs::path table = scratch.copy(fixture("datasets/paths.parquet"), "sum.parquet");
    flip_bit(table, 45);
    check_mentions(error_in(table), {"sum.parquet", "CRC"});
}

TEST_CASE("formats: a decompression bomb is stopped, and leaves nothing behind") {
    const Scratch scratch, temporary;
    const std::string member = gzipped(scratch, std::string(4 << 20, '\n'));
    std::string bomb;
    for (int i = 0; i < 1000; i++) bomb += member;
    const Words inspect{"inspect", "--model", fixture("qwen3/model"), "--data", scratch.write("bomb.jsonl.gz", bomb)};
    check_refused(inspect, {"bomb.jsonl.gz", "decompression bomb"}, 1, {"TMPDIR=" + temporary.path().string()});
    CHECK(fs::is_empty(temporary.path()));
    check_refused(inspect, {"bomb.jsonl.gz", "set TMPDIR"}, 1, {"TMPDIR=" + (temporary / "absent").string()});
}

TEST_CASE("formats: a table is the same however a spreadsheet saved it") {
    const Scratch scratch;
    const std::string expected = "Say \"é\", or;\nnot|5\" long|\nQ|A|\n";
    const auto sheet = [](const std::string& c, const std::string& end) {
        return "instruction" + c + "output" + end + "\"Say \"\"é\"\", or;" + end + "not\"" + c + "5\" long" + end +
               "Q" + c + "A";
    };
    for (const std::string& text :
         {sheet(",", "\n"), sheet(";", "\r\n") + "\r\n;\r\n", sheet("\t", "\r"), "sep=;\n" + sheet(";", "\n"),
          "\n,\n" + sheet(",", "\n"), sheet(", ", "\n"), utf16("\xef\xbb\xbf" + sheet("\t", "\r\n"), false),
          std::string(",\"Instruction\" ,Output,input,,\n0,\"Say \"\"é\"\", or;\nnot\",\"5\"\" long\",,,\n1,Q,A,\n")}) {
        INFO(text);
        CHECK(contents_of(scratch.write("a.csv", text)) == expected);
    }
    CHECK(contents_of(scratch.write("a.csv", "text\none, two\n\"3\"\n")) == "one, two\n3\n");
    CHECK(
        contents_of(scratch.write("a.tsv", "Q\tid\n\"[{\"\"role\"\": \"\"user\"\", \"\"content\"\": \"\"a\"\"}]\"\t1"),
                    {.columns = {{"messages", "Q"}}}) == "a|\n");

    const auto refused = [&](const std::string& text, std::initializer_list<std::string> parts) {
        check_mentions(error_in(scratch.write("a.csv", text)), parts);
    };
    refused("instruction,output\nQ,A, and more\n", {"3 cells", "2 columns"});
    refused("instruction,output\nQ\n", {"1 cell,"});
    refused("instruction,output\n\"Q\" said she,A\n", {"cell 1", "closing quote"});
    refused("instruction,output\n\"Q\nR\",A\nQ,\"A\n", {"a.csv:4: ", "never closed"});
    refused("text,Text\na,b\n", {"a.csv:1: ", "twice"});
    refused("a,b;c\n1,2;3\n", {"a.csv:1: ", "both"});
    refused("text\ncaf\xe9\n", {"UTF-8"});
    refused("prompt,completion\nQ,\n", {R"("completion" (empty))"});
    refused("question,answer\nQ,A\n", {"\"question\"", "--columns"});
    refused("instruction,output,label\nQ,A,FALSE\n", {"\"label\""});
    refused("instruction,output\n", {"empty"});
}

TEST_CASE("formats: a WebDataset's neighbouring files are one sample") {
    const Scratch scratch;
    scratch.write("s/1.json", R"({"query": "<image>?<image>", "response": "A", "images": ["1.b.png", "a.png"]})");
    scratch.write("s/1.a.png", "x");
    scratch.write("s/1.b.png", "xx");
    scratch.write("s/2.jpg", "xxx");
    scratch.write("s/2.json", R"({"url": "u", "text": "alt"})");
    scratch.write("s/2.txt",
                  "\xef\xbb\xbf"
                  "A caption.\r\n");
    scratch.write("s/README.md", "About");
    scratch.write("s/._2.txt", "of macOS");
    scratch.write("s/3.json",
                  R"({"query": "Q", "response": "A", "image": "elsewhere/cat.jpg", "image_format": "jpg"})");
    scratch.write("s/3.jpg", "xxxx");
    scratch.write("s/" + std::string(120, '4') + ".txt", "A document.");
    scratch.write("set/README.md", "About");
    shell_in(
        scratch.path(),
        "tar --sort=name --format=pax -cf set/a.tar s; gzip < set/a.tar > a.tgz; tar -cf apart.tar s/2.jpg s/3.json");
    for (const char* name : {"set", "a.tgz"})
        CHECK(contents_of(scratch / name) == "(2)?(1)|A|\n(3)|A caption.|\n(4)Q|A|\nA document.\n");
    check_mentions(error_in(scratch / "apart.tar"), {"s/2", "--sort=name"});
    scratch.write("set/b.jsonl", R"({"text": "b"})");
    CHECK(contents_of(scratch / "set") == "b\n");
}

}  // namespace titanite::test
