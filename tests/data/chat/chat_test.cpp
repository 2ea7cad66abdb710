// Chat formats: recognising templates, and writing chats as they would.
#include "data/chat/chat.h"

#include "tests/support/scratch.h"

namespace titanite::test {
namespace {

// The chat as text, with what is supervised in brackets.
std::string show(const RenderedChat& chat) {
    std::string text;
    bool open = false;
    const auto add = [&](const std::string& more, bool supervised) {
        if (more.empty()) return;
        if (supervised != open) text += supervised ? "[" : "]";
        open = supervised;
        text += more;
    };
    for (const ChatPiece& piece : chat.pieces) {
        add(piece.marker.empty() ? "(" + piece.image.name() + ")" : piece.marker, piece.marker_supervised);
        const size_t split = std::min(piece.supervised_from, piece.text.size());
        add(piece.text.substr(0, split), false);
        add(piece.text.substr(split), true);
    }
    return open ? text + "]" : text;
}

RenderedChat render(const ChatFormat& format, const std::string& messages, ChatEnding ending = ChatEnding::as_given) {
    return render_chat(parse_record(R"({"messages": [)" + messages + "]}", ""), format, ending);
}

std::string says(const std::string& role, const std::string& content) {
    return R"({"role": ")" + role + R"(", "content": ")" + content + "\"}";
}

std::string turn(const std::string& role, const std::string& text) {
    return "<|im_start|>" + role + "\n" + text + "<|im_end|>\n";
}
std::string answer(const std::string& text) { return "<|im_start|>assistant\n[" + text + "<|im_end|>]\n"; }
std::string header(const std::string& role) { return "<|start_header_id|>" + role + "<|end_header_id|>\n\n"; }

std::string exchange() { return says("user", " Q ") + "," + says("assistant", " A\\n"); }

ChatFormat recognise(const std::string& source) { return recognise_chat_format(source, "<|im_end|>"); }

std::string chatml(const std::string& body = "{{ m.content }}", const std::string& prompt = "") {
    return "{% for m in messages %}\n<|im_start|>{{ m.role }}\n" + body +
           "<|im_end|>\n  {% endfor %}\n{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt +
           "{% endif %}\n";
}

constexpr const char* image_or_text =
    "{% for p in m.content %}{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}{% "
    "endfor %}";
constexpr const char* thinking =
    R"({% set pair = m.content.split('</think>') %}{% if loop.index0 > state.question %})"
    R"({{ '<think>\n' ~ pair[0].strip('\n') ~ '\n</think>\n\n' }}{% endif %}{{ pair[-1] }})";

}  // namespace

TEST_CASE("chat: Qwen3-VL shows images only in user turns, and says what it leaves out") {
    const std::string messages = R"(
        {"role": "user", "content": [{"text": "a"}, {"image": "1"}, {"text": "b"}, {"text": "c"}]},
        {"role": "system", "content": "late"},
        {"role": "assistant", "reasoning_content": "r", "content": [{"image": "2"}, {"text": "d"}]})";
    const RenderedChat chat = render(named_chat_format("qwen3-vl"), messages);
    CHECK(show(chat) == turn("user", "a(1)bc") + answer("d"));
    REQUIRE(chat.warnings.size() == 3);
    check_mentions(chat.warnings[0] + chat.warnings[1] + chat.warnings[2],
                   {"system turn", "reasoning_content", "images in assistant"});

    const RenderedChat thinker = render(named_chat_format("qwen3-vl-thinking"), messages);
    CHECK(show(thinker) == turn("user", "a(1)bc") + turn("system", "late") + answer("<think>\nr\n</think>\n\n](2)[d"));
    CHECK(thinker.warnings.empty());
    CHECK_THROWS_AS(render(named_chat_format("chatml"), messages), ChatFormatError);
}

TEST_CASE("chat: Qwen3 keeps reasoning only after the last question") {
    const ChatFormat format = named_chat_format("qwen3");
    CHECK(show(render(format, exchange())) == turn("user", " Q ") + answer("<think>\n\n</think>\n\n A\n"));
    const std::string round = says("user", "Q") + "," + says("assistant", R"(<think>\nr\n\n</think>\nA)");
    const RenderedChat chat = render(format, round + "," + round);
    CHECK(show(chat) == turn("user", "Q") + answer("A") + turn("user", "Q") + answer("<think>\nr\n</think>\n\nA"));
    check_mentions(chat.warnings.at(0), {"reasoning"});
    check_mentions(render(format, says("assistant", "lost<think>r</think>A")).warnings.at(0), {"before <think>"});
}

TEST_CASE("chat: prompts end where the answer starts") {
    const auto ending = [](const char* name, ChatEnding how) {
        return show(render(named_chat_format(name), says("user", "Q"), how)).substr(turn("user", "Q").size());
    };
    CHECK(ending("qwen3", ChatEnding::open_answer) == "<|im_start|>assistant\n");
    CHECK(ending("qwen3", ChatEnding::open_answer_without_thinking) ==
          "<|im_start|>assistant\n<think>\n\n</think>\n\n");
    CHECK(ending("qwen3-thinking", ChatEnding::open_answer) == "<|im_start|>assistant\n<think>\n");
    CHECK(ending("chatml", ChatEnding::open_answer_without_thinking) == "<|im_start|>assistant\n");
}

TEST_CASE("chat: Llama trims, and 3.1 dates its system turn") {
    const std::string turns = header("user") + "Q<|eot_id|>" + header("assistant") + "[A<|eot_id|>]";
    const std::string dated = header("system") + "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n";
    CHECK(show(render(named_chat_format("llama3"), exchange())) == turns);
    CHECK(show(render(named_chat_format("llama3.1"), exchange())) == dated + "<|eot_id|>" + turns);
    CHECK(show(render(named_chat_format("llama3.1"), says("system", R"(\u3000S\u001f)") + "," + exchange())) ==
          dated + "S<|eot_id|>" + turns);
}

TEST_CASE("chat: tools, calls and results") {
    const Record record = parse_record(R"({"tools": [{"name":"f"}], "messages": [
        {"role": "system", "content": "S"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"b":1,"a":2}}},
                                             {"name": "g", "arguments": "{\"c\":3}"}]},
        {"role": "tool", "content": "x"}, {"role": "tool", "content": "y"}]})",
                                       "");
    ChatFormat format = named_chat_format("chatml");
    CHECK(show(render_chat(record, format, ChatEnding::as_given)) ==
          turn("system", fmt::format("S\n\n{}\n{{\"name\": \"f\"}}{}", tools_opening, tools_closing)) +
              answer("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"b\": 1, \"a\": 2}}\n</tool_call>\n"
                     "<tool_call>\n{\"name\": \"g\", \"arguments\": {\"c\":3}}\n</tool_call>") +
              turn("user", "<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>"));
    format.tools = ChatFormat::Tools::qwen2;
    check_mentions(show(render_chat(record, format, ChatEnding::as_given)), {R"("arguments": "{\"c\":3}"})"});
    check_mentions(input_error([&] { render_chat(record, named_chat_format("llama3"), ChatEnding::as_given); }),
                   {"tools", "--chat-format"});
}

TEST_CASE("chat format: ChatML is recognised however it is worded") {
    const std::string expected = turn("user", " Q ") + answer(" A\n");
    CHECK(show(render(recognise(chatml()), exchange())) == expected);
    CHECK(show(render(recognise(R"({# [INST] #} {%- set open = "<|im_start|>" -%} {%- for t in messages -%}
        {%- if t['role'] not in ['user', 'assistant'] -%} {{- raise_exception('No such role') -}} {%- endif -%}
        {{- open ~ t['role'] ~ "\n" ~ t['content'] ~ eos_token ~ "\n" -}} {%- endfor -%})"),
                      exchange())) == expected);
    CHECK(show(render(recognise(chatml("{{ m.content | trim }}")), exchange())) == turn("user", "Q") + answer("A"));
    CHECK(recognise("{{ bos_token }}" + chatml()).bos);
    CHECK(!recognise(chatml()).drops_later_system);
}

TEST_CASE("chat format: the default system turn comes from the template") {
    const ChatFormat format = recognise(
        R"({% if messages[0].role != 'system' %}{{ '<|im_start|>system\nIt\'s me.<|im_end|>\n' }}{% endif %})" +
        chatml());
    CHECK(show(render(format, says("user", "Q"))) == turn("system", "It's me.") + turn("user", "Q"));
    CHECK(show(render(format, says("system", "S"))) == turn("system", "S"));
}

TEST_CASE("chat format: images, think blocks and tools are traits of their own") {
    CHECK(recognise(chatml(image_or_text)).images == ChatFormat::Images::in_all_turns);
    const ChatFormat instruct = recognise(*read_chat_template(fixture("vl-dense/model"), true));
    CHECK(instruct.images == ChatFormat::Images::in_user_turns);
    CHECK(instruct.drops_later_system);
    CHECK(!instruct.thinks);
    CHECK(instruct.tools == ChatFormat::Tools::none);

    CHECK(recognise(chatml(thinking)).thinks);
    CHECK(!recognise(chatml(thinking)).prompt_opens_think);
    CHECK(recognise(chatml(thinking, "<think>\n")).prompt_opens_think);

    const std::string tools = fmt::format("{{% if tools %}}{}{}{{% endif %}}", tools_opening, tools_closing);
    CHECK(recognise(tools + chatml()).tools == ChatFormat::Tools::qwen2);
    CHECK(recognise(tools + "{% if call.arguments is string %}{% endif %}" + chatml()).tools ==
          ChatFormat::Tools::qwen3);
    CHECK(recognise("{% if tools %}Use these.{% endif %}" + chatml()).tools == ChatFormat::Tools::none);
}

TEST_CASE("chat format: Llama's dates come from the template") {
    const std::string turns =
        "{% for m in messages %}" + header("{{ m.role }}") + "{{ m.content|trim }}<|eot_id|>{% endfor %}";
    const ChatFormat plain = recognise("{{ bos_token }}" + turns);
    CHECK(plain.markers == ChatFormat::Markers::llama);
    CHECK((plain.bos && plain.trims && !plain.default_system && !plain.always_opens_answer));
    CHECK(recognise(turns + "{{ '" + header("assistant") + "' }}").always_opens_answer);

    const std::string dated = "{% set day = '01 May 2001' %}<|begin_of_text|>" + header("system") +
                              "Cutting Knowledge Date: December 2023\nToday Date: {{ day }}\n\n<|eot_id|>" + turns;
    CHECK(recognise(dated).bos);
    check_mentions(recognise(dated).system_preamble, {"Today Date: 01 May 2001\n\n"});
    const std::string today = recognise("{% set day = strftime_now('%d %b %Y') %}" + dated).system_preamble;
    CHECK(today.size() == recognise(dated).system_preamble.size());
    CHECK(today.find("2001") == today.npos);
}

TEST_CASE("chat format: a template that writes anything else is refused") {
    const auto refused = [](const std::string& source, const std::string& cause) {
        check_mentions(input_error([&] { recognise(source); }), {cause});
    };
    refused("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}", "neither");
    refused("{# <|im_start|> <|im_end|> #}", "neither");
    refused(chatml("Answer: {{ m.content }}"), "Answer: ");
    refused(chatml("\n{{ m.content }}"), R"("\n")");
    refused(chatml("<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"), "<think>");
    refused("{% for m in messages %}<|im_start|>{{ m.role }}<|im_sep|>{{ m.content }}<|im_end|>{% endfor %}",
            "<|im_sep|>");
    for (const char* broken : {"", "{", "{{", "{%-", "{{ '\\", "{% endif %}{% else %}{% set %}{% %}", "{{ )] -}}"})
        refused(broken, "neither");
}

TEST_CASE("chat format: template files have transformers' precedence") {
    const Scratch scratch;
    CHECK(!read_chat_template(scratch.path(), false));
    scratch.write(
        "tokenizer_config.json",
        R"({"chat_template": [{"name": "tool_use", "template": "other"}, {"name": "default", "template": "config"}]})");
    scratch.write("chat_template.json", R"({"chat_template": "processor"})");
    CHECK(read_chat_template(scratch.path(), false) == "config");
    scratch.write("chat_template.jinja", "jinja");
    CHECK(read_chat_template(scratch.path(), false) == "jinja");
    CHECK(read_chat_template(scratch.path(), true) == "processor");
}

}  // namespace titanite::test
