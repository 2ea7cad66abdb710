#include "data/chat/chat_format.h"

#include <algorithm>
#include <array>

#include "core/json.h"
#include "data/chat/jinja/limits.h"
#include "data/chat/markers.h"
#include "data/files/text_file.h"

namespace titanite {
namespace {

// A turn's parts, joined.
constexpr const char* content_macro = R"({%- macro content_of(turn) -%}
    {%- if turn.content is string -%}
        {{- turn.content -}}
    {%- elif turn.content -%}
        {%- for part in turn.content -%}
            {%- if part.type == 'text' -%}
                {{- part.text -}}
            {%- elif turn.role not in roles_with_images -%}
            {%- elif part.type in ('video', 'video_url') -%}
                {{- '<|vision_start|><|video_pad|><|vision_end|>' -}}
            {%- else -%}
                {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
)";

constexpr const char* llama_turns =
    R"({%- if tools or messages | selectattr('tool_calls') | list or messages | selectattr('role', 'eq', 'tool') | list -%}
    {{- raise_exception("this format has no tools; use the model's own template, or write them as text") -}}
{%- endif -%}
{{- bos_token -}}
{%- if preamble and messages[0].role != 'system' -%}
    {{- '<|start_header_id|>system<|end_header_id|>\n\n' + preamble + '<|eot_id|>' -}}
{%- endif -%}
{%- for turn in messages -%}
    {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' -}}
    {{- preamble if loop.first and turn.role == 'system' else '' -}}
    {{- content_of(turn) | trim + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}
{%- endif -%}
)";

constexpr const char* chatml_turns = R"({%- set has_system = messages[0].role == 'system' -%}
{%- if has_system or tools -%}
    {{- '<|im_start|>system\n' + (content_of(messages[0]) if has_system else '') -}}
    {%- if tools -%}
        {{- ('\n\n' if has_system else '') + '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' -}}
        {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>' -}}
        {%- for tool in tools -%}
            {{- '\n' }}{{ tool | tojson -}}
        {%- endfor -%}
        {{- '\n</tools>\n\nFor each function call, return a json object with function name and arguments within ' -}}
        {{- '<tool_call></tool_call> XML tags:\n<tool_call>\n' -}}
        {{- '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' -}}
    {%- endif -%}
    {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- set last = namespace(question=messages | length - 1) -%}
{%- for turn in messages -%}
    {%- set text = content_of(turn) -%}
    {%- if turn.role == 'user' and not (text.startswith('<tool_response>') and text.endswith('</tool_response>')) -%}
        {%- set last.question = loop.index0 -%}
    {%- endif -%}
{%- endfor -%}
{%- for turn in messages -%}
    {%- set text = content_of(turn) -%}
    {%- if turn.role == 'assistant' -%}
        {{- '<|im_start|>assistant\n' -}}
        {%- set reasoning = '' -%}
        {%- if thinks and turn.reasoning_content is string -%}
            {%- set reasoning = turn.reasoning_content -%}
        {%- elif thinks and '</think>' in text -%}
            {%- set reasoning = text.split('</think>')[0].split('<think>')[-1].strip('\n') -%}
            {%- set text = text.split('</think>')[-1].lstrip('\n') -%}
        {%- endif -%}
        {%- if thinks and loop.index0 > last.question and (loop.last or reasoning) -%}
            {{- '<think>\n' + reasoning.strip('\n') + '\n</think>\n\n' + text.lstrip('\n') -}}
        {%- else -%}
            {{- text -}}
        {%- endif -%}
        {%- for entry in turn.tool_calls or [] -%}
            {%- set call = entry.function or entry -%}
            {{- ('\n' if text or not loop.first else '') + '<tool_call>\n{"name": "' + call.name + '", "arguments": ' -}}
            {{- call.arguments if call.arguments is string else call.arguments | tojson -}}
            {{- '}\n</tool_call>' -}}
        {%- endfor -%}
        {{- '<|im_end|>\n' -}}
    {%- elif turn.role == 'tool' -%}
        {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' else '' -}}
        {{- '\n<tool_response>\n' + text + '\n</tool_response>' -}}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' else '' -}}
    {%- elif turn.role != 'system' or not (loop.first or drops_later_system) -%}
        {{- '<|im_start|>' + turn.role + '\n' + text + '<|im_end|>\n' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
    {%- if thinks and enable_thinking is defined and not enable_thinking -%}
        {{- '<think>\n\n</think>\n\n' -}}
    {%- elif prompt_opens_think -%}
        {{- '<think>\n' -}}
    {%- endif -%}
{%- endif -%}
)";

// A format is one of the two templates above, after some variables have been set. The others are undefined, so false.
struct NamedFormat {
    std::string_view name;
    const char* turns;
    std::vector<const char*> settings;
};

constexpr const char* images_anywhere = "roles_with_images = ['system', 'user', 'assistant', 'tool']";
const std::array<NamedFormat, 7> named_formats{{
    {"qwen3-vl", chatml_turns, {"roles_with_images = ['user', 'tool']", "drops_later_system = true"}},
    {"qwen3-vl-thinking", chatml_turns, {images_anywhere, "thinks = true", "prompt_opens_think = true"}},
    {"qwen3", chatml_turns, {"thinks = true"}},
    {"qwen3-thinking", chatml_turns, {"thinks = true", "prompt_opens_think = true"}},
    {"chatml", chatml_turns},
    {"llama3", llama_turns},
    {"llama3.1", llama_turns, {R"(preamble = 'Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n')"}},
}};

// "chat_template" is a string, or a list of named ones.
std::optional<TemplateSource> template_in(const fs::path& file, const std::string& name) {
    if (!fs::exists(file)) return std::nullopt;
    const JsonConfig settings(file);
    if (!settings.has("chat_template")) return std::nullopt;
    const Json& templates = settings.json()["chat_template"];
    if (!templates.is_array() && name == "default")
        return TemplateSource{settings.get<std::string>("chat_template"), settings.place("chat_template")};
    for (const Json& entry : templates.is_array() ? templates : Json::array()) {
        const JsonConfig named(entry, settings.place("chat_template[]."));
        if (named.get<std::string>("name") == name)
            return TemplateSource{named.get<std::string>("template"), settings.place("chat_template " + name)};
    }
    return std::nullopt;
}

}  // namespace

std::vector<std::string> chat_format_names() {
    std::vector<std::string> names;
    for (const NamedFormat& format : named_formats) names.emplace_back(format.name);
    return names;
}

TemplateSource named_chat_format(std::string_view name, const Tokenizer& tokenizer) {
    const auto* format = std::ranges::find(named_formats, name, &NamedFormat::name);
    if (format == named_formats.end()) throw InputError("there is no such format");
    const bool llama = format->turns == llama_turns;
    for (const char* token : llama ? std::vector{"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}
                                   : std::vector{marker::chatml_start, marker::chatml_end}) {
        if (!tokenizer.find(token)) throw InputError("it needs {}, which the tokenizer lacks", token);
    }
    if (llama && !tokenizer.bos()) throw InputError("it needs a bos_token, which the tokenizer lacks");
    std::string text;
    for (const char* setting : format->settings) text += fmt::format("{{%- set {} -%}}\n", setting);
    return {text + content_macro + format->turns, fmt::format("--chat-format {}", name)};
}

TemplateSource read_template_file(const fs::path& file) {
    File opened = File::open(file);
    if (std::cmp_greater(opened.size(), jinja::longest_template))
        throw InputError("{}: over {} MiB, so not a chat template", file.string(), jinja::longest_template >> 20);
    const Encoding encoding = Encoding::of(opened);
    const TextFile text(std::move(opened), encoding);
    return {text.read(0, text.size()), file.string()};
}

std::optional<TemplateSource> read_chat_template(const fs::path& model_folder, bool vision, const std::string& name) {
    const auto processor_template = [&] { return template_in(model_folder / "chat_template.json", name); };
    if (auto found = vision ? processor_template() : std::nullopt) return found;
    const fs::path usual = model_folder / "chat_template.jinja";
    const fs::path file = name == "default" ? usual : model_folder / "additional_chat_templates" / (name + ".jinja");
    if (fs::exists(file)) return read_template_file(file);
    if (fs::exists(usual)) return std::nullopt;
    if (auto found = template_in(model_folder / "tokenizer_config.json", name)) return found;
    return processor_template();
}

}  // namespace titanite
