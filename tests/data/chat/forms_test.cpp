// The reference cases' data, written as other trainers want it and saved as other programs do, gives the same tokens.
#include <functional>

#include "data/dataset.h"
#include "tests/data/chat/records.h"
#include "tests/data/files/utf16.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

using Form = std::function<Json(Json chat)>;
using Records = std::vector<Json>;

std::string base64(const std::string& bytes) {
    constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string text;
    for (size_t bit = 0; bit < 8 * bytes.size(); bit += 6) {
        const int pair = static_cast<uint8_t>(bytes[bit / 8]) << 8 | static_cast<uint8_t>(bytes[bit / 8 + 1]);
        text += alphabet[pair >> (10 - bit % 8) & 63];
    }
    return text.append((4 - text.size() % 4) % 4, '=');
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
    for (size_t at = text.find(from); at != text.npos; at = text.find(from, at + to.size()))
        text.replace(at, from.size(), to);
    return text;
}

std::string joined(const Records& records, const std::string& between, int indent = -1) {
    std::string text;
    for (const Json& record : records) text += (text.empty() ? "" : between) + record.dump(indent);
    return text;
}

// --- Forms of a chat

Form with_parts(const std::function<Json(const std::string& path, Json& chat)>& write_image) {
    return [=](Json chat) {
        Json messages = chat["messages"];
        for (Json& message : messages) {
            if (!message["content"].is_array()) continue;
            for (Json& part : message["content"]) {
                if (part["type"] == "image") part = write_image(part["image"], chat);
            }
        }
        chat["messages"] = messages;
        return chat;
    };
}

Json with_markers(Json chat) {
    chat["images"] = Json::array();
    for (Json& message : chat["messages"]) {
        if (!message["content"].is_array()) continue;
        std::string text;
        for (const Json& part : message["content"]) {
            text += part.value("text", "<image>");
            if (part["type"] == "image") chat["images"].push_back(part["image"]);
        }
        message["content"] = text;
    }
    return chat;
}

Json with_system_key(Json chat) {
    chat = with_markers(chat);
    if (chat["messages"][0]["role"] == "system") {
        const Json system = chat["messages"][0]["content"];
        chat["messages"].erase(0);
        chat["system"] = system;
    }
    return chat;
}

Json as_sharegpt(Json chat) {
    Json turns = Json::array();
    for (const Json& message : chat["messages"]) {
        const std::string role = message["role"];
        turns.push_back(
            {{"from", role == "user" ? "human" : replaced(role, "assistant", "gpt")}, {"value", message["content"]}});
    }
    chat.erase("messages");
    chat["conversations"] = turns;
    return chat;
}

Json as_llava(Json chat) {
    chat = as_sharegpt(with_markers(chat));
    const Json images = chat["images"];
    chat.erase("images");
    if (!images.empty()) chat["image"] = images.size() == 1 ? images[0] : images;
    chat["id"] = "000000033471";
    return chat;
}

// A chat whose turns do not alternate has no form made of pairs.
Form with_pairs(const std::function<void(Json pairs, Json& chat)>& write_pairs) {
    return [=](const Json& clean) {
        Json chat = with_system_key(clean);
        const Json messages = chat["messages"];
        Json pairs = Json::array();
        for (size_t i = 0; i < messages.size(); i += 2) {
            if (i + 1 == messages.size() || messages[i]["role"] != "user" || messages[i + 1]["role"] != "assistant")
                return clean;
            pairs.push_back(Json::array({messages[i]["content"], messages[i + 1]["content"]}));
        }
        chat.erase("messages");
        write_pairs(pairs, chat);
        return chat;
    };
}

void write_alpaca(Json pairs, Json& chat) {
    const std::string question = pairs.back()[0];
    const size_t cut = question.find('\n');
    const bool splits = cut > 0 && cut < question.size() - 1;
    chat["instruction"] = splits ? question.substr(0, cut) : question;
    chat["input"] = splits ? question.substr(cut + 1) : "";
    chat["output"] = pairs.back()[1];
    pairs.erase(pairs.size() - 1);
    chat["history"] = pairs;
}

void write_query(Json pairs, Json& chat) {
    chat["query"] = pairs.back()[0];
    chat["response"] = pairs.back()[1];
    pairs.erase(pairs.size() - 1);
    chat["history"] = pairs;
}

std::map<std::string, Form> chat_forms(const fs::path& folder) {
    const auto openai = [](const Json& address) { return Json{{"type", "image_url"}, {"image_url", address}}; };
    const auto data_uri = [=](const std::string& path) {
        return "data:image/png;base64," + base64(read_file(folder / path));
    };
    return {
        {"markers", with_markers},
        {"a system key", with_system_key},
        {"LLaVA", as_llava},
        {"ShareGPT", [](const Json& chat) { return as_sharegpt(with_system_key(chat)); }},
        {"Alpaca", with_pairs(write_alpaca)},
        {"query and response", with_pairs(write_query)},
        {"pairs", with_pairs([](const Json& pairs, Json& chat) {
             for (const Json& pair : pairs)
                 chat["conversation"].push_back({{"human", pair[0]}, {"assistant", pair[1]}});
         })},
        {"OpenAI, paths", with_parts([=](const std::string& path, Json&) { return openai(path); })},
        {"OpenAI, file:", with_parts([=](const std::string& path, Json&) {
             return openai({{"url", "file://" + replaced(folder / path, ".", "%2E")}, {"detail", "auto"}});
         })},
        {"OpenAI, data:", with_parts([=](const std::string& path, Json&) {
             return openai({{"url", data_uri(path)}});
         })},
        {"empty parts and a table's images", with_parts([=](const std::string& path, Json& chat) {
             chat["images"].push_back({{"bytes", data_uri(path)}, {"path", "gone.png"}});
             return Json{{"type", "image"}, {"text", nullptr}};
         })},
    };
}

void check_tokens(const ReferenceCase& reference, const Words& data, size_t repeats = 1) {
    const Records samples = succeed(Words{"inspect", "--json", "--model", reference.folder / "model", "--media-root",
                                          reference.folder, "--data"} +
                                    data)
                                .json_lines();
    const Json& expected = reference.expected["samples"];
    REQUIRE(samples.size() == repeats * expected.size());
    for (size_t i = 0; i < samples.size(); i++) {
        INFO(samples[i]["file"], ":", samples[i]["line"]);
        CHECK(samples[i]["input_ids"] == expected[i % expected.size()]["input_ids"]);
        CHECK(samples[i]["labels"] == expected[i % expected.size()]["labels"]);
    }
}

void check_bad(const std::string& json, std::initializer_list<std::string> parts) {
    check_mentions(input_error([&] { parse_record(json); }), parts);
}

std::string show(const Record& record) {
    std::string text;
    for (const Json& tool : record.tools) text += tool.dump() + "|";
    for (const Turn& turn : record.turns) {
        text += fmt::format("{}:", role_name(turn.role));
        for (const Part& part : turn.parts)
            text += part.kind == Part::Kind::text ? part.text : "(" + part.image.name() + ")";
        for (const Json& call : turn.fields.contains("tool_calls") ? turn.fields["tool_calls"] : Json())
            text += call["function"]["name"].get<std::string>() + call["function"]["arguments"].dump();
        text += "|";
    }
    return text;
}

std::string shown(const std::string& json) { return show(parse_record(json)); }

}  // namespace

TEST_CASE("forms: every form of record gives the reference cases' tokens and labels") {
    for (const std::string name : {"qwen3", "qwen3-moe", "vl-dense", "vl-moe", "vl-odd"}) {
        const ReferenceCase reference(name);
        const Scratch scratch;
        Words files;
        for (const auto& [form_name, form] : chat_forms(reference.folder)) {
            Records records = read_lines(reference.folder / "data.jsonl");
            const Records clean = records;
            for (Json& record : records) record = record.contains("messages") ? form(record) : record;
            if (name.starts_with("vl")) CHECK_MESSAGE(records != clean, form_name);
            files.push_back(scratch.write(form_name, joined(records, "\n")));
        }
        check_tokens(reference, files, files.size());
    }
}

TEST_CASE("forms: every form of file gives the reference cases' tokens and labels") {
    for (const std::string name : {"llama", "vl-dense"}) {
        const ReferenceCase reference(name);
        const Records records = read_lines(reference.folder / "data.jsonl");
        const Scratch scratch;
        Words files;
        const std::string mark = "\xef\xbb\xbf";
        for (const std::string& text : {joined(records, "\n"), "\n" + joined(records, "\n \n") + "\n\n",
                                        Json(records).dump(), Json(records).dump(4) + "\n", Json(records).dump(0),
                                        "[" + joined(records, "\n,") + "]", joined(records, "\n", 2)}) {
            const std::string windows = replaced(text, "\n", "\r\n");
            for (const std::string& bytes :
                 {text, mark + windows, utf16(mark + windows, false), utf16(mark + text, true)}) {
                const Words extensions{"json", "jsonl", "txt", "dat"};
                files.push_back(
                    scratch.write(fmt::format("{:02}.{}", files.size(), extensions[files.size() % 4]), bytes));
            }
        }
        check_tokens(reference, {scratch.path()}, files.size());
    }
}

TEST_CASE("forms: a folder is its data files in order of name, and a note says what else it has") {
    const ReferenceCase reference("vl-dense");
    const Records records = read_lines(reference.folder / "data.jsonl");
    const Scratch scratch;
    scratch.write("set/b.json", Json(Records(records.begin() + 5, records.end())).dump(1));
    scratch.write("set/a.jsonl", joined({records.begin(), records.begin() + 5}, "\n"));
    for (const char* other : {"README.md", "notes.txt", ".hidden.jsonl", "dataset_info.json", "old/c.jsonl", "run.sh"})
        scratch.write(fs::path("set") / other, "something else");
    check_tokens(reference, {scratch / "set"});
    const Words inspect{"inspect", "--model", reference.folder / "model", "--media-root", reference.folder, "--data"};
    check_mentions(succeed(inspect + Words{scratch / "set"}).errors,
                   {"reading 2 files", "README.md, dataset_info.json, notes.txt, old, run.sh"});
    check_refused(inspect + Words{scratch.path()}, {"no data file", "subfolders"});
    scratch.write("set/latest.jsonl", records[0].dump());
    scratch.write("set/set_val_000000.jsonl", records[0].dump());
    check_mentions(succeed(inspect + Words{scratch / "set"}).errors, {"val_000000.jsonl: left out", "reading 3 files"});
    scratch.write("set/c.parquet", "PAR1");
    check_refused(inspect + Words{scratch / "set"}, {"c.parquet", "cut off"});
}

TEST_CASE("forms: a marker is replaced where it stands, and must match the list") {
    const auto chat = [](const std::string& question, const std::string& answer, const std::string& more) {
        return fmt::format(
            R"({{"conversations": [{{"from": "human", "value": "{}"}}, {{"from": "gpt", "value": "{}"}}]{}}})",
            question, answer, more);
    };
    const std::string two = R"(, "images": ["a", "b"])";
    CHECK(shown(chat(R"( <<image>\n x <image>)", "A", two)) == "user: <(a)\n x (b)|assistant:A|");
    CHECK(shown(chat("<image><image>", "<image>", two)) == "user:(a)(b)|assistant:<image>|");
    CHECK(shown(chat("<image>", "<image>", two)) == "user:(a)|assistant:(b)|");
    check_bad(chat("<image>", "A", two), {"2 images", "1 <image> marker"});
    check_bad(chat("<image><image>", "A", R"(, "image": "a")"), {"1 image,", "2 <image> markers"});
    check_bad(chat("<image>", "A", two + R"(, "image": "c")"), {"\"images\" and \"image\""});
    check_bad(R"({"text": "<image>", "images": ["a"]})", {"only a chat"});

    // Without a list, it is a forgotten image to a model that sees, and markup to one that does not.
    const Scratch scratch;
    const Words inspect{"inspect", "--data", scratch.write("a.jsonl", chat("<image>", "A", "")), "--model"};
    check_refused(inspect + Words{fixture("vl-dense/model")}, {"a.jsonl:1: ", "no \"images\"", "as text"});
    check_mentions(succeed(inspect + Words{fixture("qwen3/model")}).out, {"<image>"});
    CHECK(parse_record(R"({"messages": [{"role": "user", "content": [{"text": "<image>"}]}]})").stray_marker.empty());
}

TEST_CASE("forms: ms-swift's and LLaMA-Factory's tools are those of transformers") {
    const Json function{{"name", "f"}, {"parameters", Json::object()}};
    const Json tool{{"type", "function"}, {"function", function}};
    const Json first{{"name", "f"}, {"arguments", {{"x", 1}}}};
    const Json second{{"name", "f"}, {"arguments", {{"x", "é"}}}};
    const auto says = [](const char* role, const std::string& text) { return Json{{"role", role}, {"content", text}}; };
    const auto chat = [](const Json& tools, const Records& messages) {
        return Json{{"tools", tools}, {"messages", messages}};
    };
    Json answer = says("assistant", "Wait.");
    answer["tool_calls"] = {{{"function", first}}, {{"function", second}}};
    const std::string clean = shown(chat(Json::array({tool}), {says("user", "Q"), answer, says("tool", "R")}).dump());
    check_mentions(clean, {R"({"type":"function",)", R"(assistant:Wait.f{"x":1}f{"x":"é"}|tool:R|)"});
    CHECK(shown(chat(Json::array({tool}).dump(),
                     {says("user", "Q"), says("assistant", "Wait."), says("tool_call", first.dump()),
                      says("tool_call", second.dump()), says("tool_response", "R")})
                    .dump()) == clean);
    CHECK(shown(as_sharegpt(chat(Json::array({function}).dump(),
                                 {says("user", "Q"), says("function_call", Json::array({first, second}).dump()),
                                  says("observation", "R")}))
                    .dump()) == replaced(clean, "Wait.", ""));
    check_bad(chat("[]", {says("tool_call", "f(1)")}).dump(), {"message 1", "must hold JSON"});
}

TEST_CASE("forms: what could be read in two ways, or would be lost, is refused") {
    CHECK(shown(R"({"instruction": "Q", "input": "I", "output": "A", "text": "### Q I ### A"})") ==
          "user:Q\nI|assistant:A|");
    check_bad(R"({"instruction": "Q", "output": "A", "text": "other"})", {"\"text\""});
    check_bad(R"({"instruction": "Q", "input": ""})", {"no \"output\""});
    check_bad(R"({"instruction": "Q", "context": "C", "response": "A"})", {"\"context\"", "\"input\""});
    check_bad(R"({"instruction": "Q", "output": "A", "history": ["Q"]})", {"\"history\""});
    check_bad(R"({"instruction": "Q", "output": "A", "kto_tag": false})", {"\"kto_tag\""});
    check_bad(R"({"instruction": "Q", "chosen": "A", "rejected": "B"})", {"\"rejected\""});
    check_bad(R"({"system": "S", "messages": [{"role": "system", "content": "T"}]})", {"\"system\" differs"});
    check_bad(R"({"text": "a", "text": "b"})", {"same key twice"});
    const auto image = [](const std::string& url) {
        return Json{{"query", "<image>"}, {"response", "A"}, {"image", url}}.dump();
    };
    check_bad(image("HTTPS://example.com/a.png"), {"web address", "download it"});
    check_bad(image("data:image/png;base64,AA*A"), {"\"*\"", "not base64"});
    check_bad(image("data:image/svg+xml,<svg/>"), {"not base64"});
    check_bad(image("file:///a%00.png"), {"not a file's path"});
    check_bad(image(std::string(5000, 'A')), {"data:;base64,"});
    CHECK(shown(image("file://localhost/50%.png")) == "user:(/50%.png)|assistant:A|");
    CHECK(shown(image("file://photos/a%20b.png")) == "user:(photos/a b.png)|assistant:A|");
}

TEST_CASE("forms: an image needs no marker, and <img> is one only to a model that sees") {
    CHECK(shown(R"({"system": "S", "query": "Q", "response": "A", "images": ["a", "b"]})") ==
          "system:S|user:(a)(b)Q|assistant:A|");
    CHECK(shown(R"({"prompt": "Q", "completion": "A", "image": "a"})") == "user:(a)Q|assistant:A|");
    const std::string tagged = R"({"query": "x<img>a</img><img>", "response": "<img>b</img>"})";
    CHECK(show(parse_record(tagged, {.sees_images = true})) == "user:x(a)<img>|assistant:<img>b</img>|");
    CHECK(shown(tagged) == "user:x<img>a</img><img>|assistant:<img>b</img>|");
}

TEST_CASE("forms: a null in a call is kept, unless a table has padded the record with nulls") {
    const auto chat = [](const std::string& padding) {
        return shown(
            R"({"messages": [{"role": "user", "content": "Q")" + padding +
            R"(}, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": null, "b": [null]}}]}]})");
    };
    CHECK(chat("") == R"(user:Q|assistant:f{"a":null,"b":[null]}|)");
    CHECK(chat(R"(, "tool_calls": null)") == R"(user:Q|assistant:f{"b":[null]}|)");
}

TEST_CASE("forms: a field that is left out gets a warning, which reaches the user") {
    const std::string chat =
        R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], )";
    const std::vector<std::pair<std::string, std::string>> losses{
        {R"({"text": "Q", "response": "four"})", "response"},
        {R"({"instruction": "Q", "output": "", "text": "foo"})", "instruction"},
        {R"({"system": "S", "text": "doc"})", "system"},
        {R"({"messages": [{"role": "user", "content": "Q"}], "response": "A"})", "response"},
        {chat + R"("text": "other"})", "text"},
        {chat + R"("image_url": "a.png"})", "image_url"},
        {chat + R"("label": 0})", "label"}};
    std::string lines;
    for (const auto& loss : losses) lines += loss.first + "\n";
    const Scratch scratch;
    const Words inspect{"inspect", "--json", "--model", fixture("qwen3/model"), "--data"};
    const Records samples = succeed(inspect + Words{scratch.write("a.jsonl", lines)}).json_lines();
    REQUIRE(samples.size() == losses.size());
    for (size_t i = 0; i < samples.size(); i++)
        check_mentions(samples[i].at("warnings").at(0).get<std::string>(),
                       {"\"" + losses[i].second + "\" is left out"});
    check_mentions(succeed(inspect + Words{scratch.write("b.jsonl", losses[0].first), "--seq-len", "2"}).out,
                   {"is left out"});
    check_mentions(parse_record(R"({"query": "<video>", "response": "A", "video": "a", "fps": 1})").warnings.at(0),
                   {"\"fps\""});
    for (const char* harmless : {R"("text": "<user>Q<bot>A"})", R"("response": "A", "label": 1, "fps": 30})"})
        CHECK(parse_record(chat + harmless).warnings.empty());
}

TEST_CASE("forms: keys inside a chat are read or refused, unless they change nothing") {
    const auto pair = [](const std::string& more) {
        return R"({"conversation": [{"human": "Q", "assistant": "A", )" + more + "}]}";
    };
    const auto turn = [](const std::string& role, const std::string& more) {
        return R"({"messages": [{"content": "C", "role": ")" + role + "\", " + more + "}]}";
    };
    CHECK(shown(pair(R"("system": "S"}, {"system": "S", "human": "R", "assistant": "B")")) ==
          "system:S|user:Q|assistant:A|user:R|assistant:B|");
    check_bad(pair(R"("tool_calls": [{"name": "f"}])"), {"\"tool_calls\""});
    check_bad(pair(R"("reasoning_content": "R")"), {"\"reasoning_content\""});
    check_bad(turn("system", R"("tools": [{"name": "f"}])"), {"\"tools\"", "to the record"});
    check_bad(turn("user", R"("loss": true)"), {"\"loss\""});
    check_bad(turn("assistant", R"("weight": 2)"), {"\"weight\""});
    check_bad(turn("assistant", R"("weight": 1, "loss": false, "train": true)"), {"\"train\""});
    CHECK(shown(turn("user", R"("weight": 0, "loss": false, "loss_scale": 1)")) == "user:C|");
    CHECK(shown(turn("developer", R"("id": 1)")) == "system:C|");
    check_bad(R"({"instruction": "Q", "output": "A", "image_url": "a.png"})", {"\"image_url\"", "\"images\""});
    check_bad(R"({"messages": [{"role": "user", "content": [{"image_url": {"url": "a", "max_pixels": 9}}]}]})",
              {"--max-pixels"});
    check_bad(R"({"query": "<video>", "response": "A", "video": "a", "video_start": 3})", {"\"video_start\""});

    const Record llava = parse_record(R"({"query": "<image>Q", "response": "A", "video": "a.mp4"})");
    CHECK(llava.turns[0].parts.at(0).kind == Part::Kind::video);
    CHECK(llava.turns[0].parts.at(1).text == "Q");
    CHECK(llava.stray_marker.empty());
    const Json call{{"from", "function_call"},
                    {"value", "<think>\nT\n</think>\n\n{\"name\": \"f\", \"arguments\": {}}"}};
    CHECK(shown(Json{{"conversations", Json::array({call})}}.dump()) == "assistant:<think>\nT\n</think>f{}|");
}

TEST_CASE("forms: errors name the cause and the way out") {
    check_bad(R"({"text": "a", "score": NaN})", {"NaN", "write null"});
    check_bad(R"({"text": "a", "score": -Infinity})", {"Infinity", "write null"});
    check_bad(R"({"text": "a\ud83d"})", {"half of a surrogate pair"});
    check_bad("{\"text\": \"caf\xe9\"}", {"convert to UTF-8"});
    check_bad(R"({"问题\u200b": 1})", {"\"问题\\u200b\""});
    const Scratch scratch;
    const fs::path data = scratch.write("a.jsonl", R"({"query": "<image>", "response": "A", "image": "absent.png"})");
    check_refused({"inspect", "--model", fixture("vl-dense/model"), "--data", data},
                  {"absent.png", "data file's folder", "--media-root"});
}

TEST_CASE("forms: a folder's backups are not data, and a text is told by its first line") {
    const Scratch scratch;
    for (const char* name : {"a.jsonl~", "a.jsonl.bak", "dataset_dict.json", "LICENSE", "README_zh.md",
                             "LICENSE-MIT.txt", "license_plates.jsonl"})
        scratch.write(fs::path("set") / name, Json{{"text", name}}.dump());
    const Dataset folder({scratch / "set"}, {});
    REQUIRE(folder.size() == 1);
    CHECK(folder.read(0).text == "license_plates.jsonl");
    const std::string prose = "An example:\n{\"text\": \"a\"}\n";
    CHECK(Dataset({scratch.write("a.md", prose)}, {}).read(0).text == prose);
}

}  // namespace titanite::test
