#include "data/chat/chat_format.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>

#include "core/json.h"
#include "data/chat/chat.h"
#include "data/chat/chat_outline.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

using Markers = ChatFormat::Markers;
using Images = ChatFormat::Images;
using Tools = ChatFormat::Tools;

constexpr size_t longest_template = 1 << 18;
constexpr std::string_view llama_dates = "Cutting Knowledge Date: December 2023\nToday Date: ";

std::string llama_preamble(std::string_view today) { return fmt::format("{}{}\n\n", llama_dates, today); }

std::vector<std::pair<std::string, ChatFormat>> named_formats() {
    return {
        {"qwen3-vl", {.images = Images::in_user_turns, .tools = Tools::qwen3, .drops_later_system = true}},
        {"qwen3-vl-thinking",
         {.images = Images::in_all_turns, .tools = Tools::qwen3, .thinks = true, .prompt_opens_think = true}},
        {"qwen3", {.tools = Tools::qwen3, .thinks = true}},
        {"qwen3-thinking", {.tools = Tools::qwen3, .thinks = true, .prompt_opens_think = true}},
        {"chatml", {.tools = Tools::qwen3}},
        {"llama3", {.markers = Markers::llama, .bos = true, .trims = true}},
        {"llama3.1",
         {.markers = Markers::llama,
          .bos = true,
          .trims = true,
          .default_system = "",
          .system_preamble = llama_preamble("26 Jul 2024")}},
    };
}

// --- Finding the template

// "chat_template" is a string, or a list of named ones.
std::optional<std::string> template_in(const fs::path& file) {
    if (!fs::exists(file)) return std::nullopt;
    const Settings settings(file);
    if (!settings.has("chat_template")) return std::nullopt;
    const Json& templates = settings.json()["chat_template"];
    if (!templates.is_array()) return settings.get<std::string>("chat_template");
    for (const Json& entry : templates) {
        const Settings named(entry, settings.place("chat_template[]."));
        if (named.get<std::string>("name") == "default") return named.get<std::string>("template");
    }
    return std::nullopt;
}

// --- Recognising it

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

bool asks(const TemplateOutline& outline, std::string_view part) {
    return std::any_of(outline.conditions.begin(), outline.conditions.end(),
                       [&](const std::string& test) { return has(test, part); });
}

// Returns whether there were any.
bool remove_all(std::string& text, std::string_view part) {
    const size_t before = text.size();
    for (size_t at = text.find(part); at != text.npos; at = text.find(part, at)) text.erase(at, part.size());
    return text.size() != before;
}

// Cuts out of `output` the first stretch of fixed text that follows `opening` and ends at `closing`.
std::optional<std::string> take_fixed_text(std::string& output, std::string_view opening, std::string_view closing) {
    for (size_t at = output.find(opening); at != output.npos; at = output.find(opening, at + 1)) {
        const size_t start = at + opening.size();
        const size_t end = output.find(closing, start);
        if (end == output.npos) break;
        std::string text = output.substr(start, end - start);
        if (text.empty() || text.find(TemplateOutline::value) != text.npos) continue;
        output.erase(start, text.size());
        return text;
    }
    return std::nullopt;
}

// Either the template filters system turns out, or it has a branch for each role but none for a later system turn.
bool drops_later_system(const TemplateOutline& outline) {
    bool user = false;
    bool assistant = false;
    bool later_system = false;
    for (const std::string& test : outline.conditions) {
        if (has(test, "!= 'system'") && (has(test, " or ") || has(test, " if "))) return true;
        user |= has(test, "'user'");
        assistant |= has(test, "'assistant'");
        const bool about_first = has(test, " 0 ") || has(test, "first");
        later_system |= has(test, "'system'") && (!about_first || has(test, " not "));
    }
    return later_system ? outline.names.contains("continue") : user && assistant;
}

// Each of these takes the text that it accounts for out of the outline's output, where \1 is a value from the chat.

void recognise_chatml(TemplateOutline& outline, ChatFormat& format) {
    std::string& output = outline.output;
    if (asks(outline, "system"))
        format.default_system = take_fixed_text(output, "<|im_start|>system\n", marker::chatml_end);
    // Qwen3 compares each answer's place with the last question's, and splits a think block off its content.
    const bool compares_places = asks(outline, "index0 >") || asks(outline, "< loop . index0");
    format.thinks = compares_places && outline.names.contains("split") && !format.trims &&
                    remove_all(output, "<think>\n\1\n</think>\n\n");
    if (outline.names.contains("enable_thinking")) remove_all(output, "<think>\n\n</think>\n\n");
    format.prompt_opens_think = output.ends_with("<|im_start|>assistant\n<think>\n");
    if (format.prompt_opens_think) output.resize(output.rfind("<think>"));

    if (remove_all(output, "<|vision_start|><|image_pad|><|vision_end|>")) {
        format.images = format.drops_later_system ? Images::in_user_turns : Images::in_all_turns;
        remove_all(output, "<|vision_start|><|video_pad|><|vision_end|>");
    }
    if (has(outline.strings, tools_opening) && has(outline.strings, tools_closing)) {
        format.tools = asks(outline, "arguments is string") ? Tools::qwen3 : Tools::qwen2;
    }
    for (const char* role : {"\1", "system", "user", "assistant"})
        remove_all(output, fmt::format("<|im_start|>{}\n", role));
    remove_all(output, "<|im_end|>\n");
}

void recognise_llama(TemplateOutline& outline, ChatFormat& format) {
    std::string& output = outline.output;
    format.markers = Markers::llama;
    format.always_opens_answer =
        !outline.names.contains("add_generation_prompt") && output.ends_with("assistant<|end_header_id|>\n\n");
    format.bos |= remove_all(output, "<|begin_of_text|>");
    if (std::optional<std::string> today = take_fixed_text(output, llama_dates, "\n\n")) {
        if (outline.names.contains("strftime_now"))
            today = fmt::format("{:%d %b %Y}", fmt::localtime(std::time(nullptr)));
        format.system_preamble = llama_preamble(*today);
        format.default_system = "";
        remove_all(output, llama_preamble(""));
    }
    for (const char* role : {"\1", "system", "user", "assistant"}) {
        remove_all(output, fmt::format("<|start_header_id|>{}<|end_header_id|>\n\n", role));
    }
    remove_all(output, marker::llama_end);
}

}  // namespace

std::vector<std::string> chat_format_names() {
    std::vector<std::string> names;
    for (const auto& entry : named_formats()) names.push_back(entry.first);
    return names;
}

ChatFormat named_chat_format(std::string_view name) {
    for (const auto& entry : named_formats()) {
        if (entry.first == name) return entry.second;
    }
    throw ChatFormatError("there is no such format");
}

std::optional<std::string> read_chat_template(const fs::path& model_folder, bool vision) {
    const auto processor_template = [&] { return template_in(model_folder / "chat_template.json"); };
    if (auto found = vision ? processor_template() : std::nullopt) return found;
    if (const fs::path file = model_folder / "chat_template.jinja"; fs::exists(file)) return read_file(file);
    if (auto found = template_in(model_folder / "tokenizer_config.json")) return found;
    return processor_template();
}

ChatFormat recognise_chat_format(std::string_view chat_template, std::string_view eos_token) {
    if (chat_template.size() > longest_template)
        throw ChatFormatError("it is over {} KiB long", longest_template >> 10);
    TemplateOutline outline = outline_template(chat_template, eos_token);
    ChatFormat format{.bos = outline.names.contains("bos_token"),
                      .trims = outline.names.contains("trim"),
                      .drops_later_system = drops_later_system(outline)};
    std::string& output = outline.output;
    if (has(output, marker::chatml_start) && has(output, marker::chatml_end)) {
        recognise_chatml(outline, format);
    } else if (has(output, marker::llama_start) && has(output, marker::llama_end)) {
        recognise_llama(outline, format);
    } else {
        throw ChatFormatError("it marks turns neither as ChatML nor as Llama 3 does");
    }
    std::erase(output, TemplateOutline::value);
    if (!output.empty()) throw ChatFormatError("it writes {}, which no known format has there", excerpt(output));
    return format;
}

}  // namespace titanite
