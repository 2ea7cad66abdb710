#include "data/chat/chat_template.h"

#include "core/json.h"
#include "data/chat/chat.h"

namespace titanite {
namespace {

// Jinja reads a string as JSON does.
std::string jinja_string(std::string_view text) { return Json(text).dump(); }

// A turn's parts, joined.
std::string content_macro(ChatFormat::Images images) {
    std::string text = R"({%- macro content_of(turn) -%}
    {%- if turn.content is string -%}
        {{- turn.content -}}
    {%- elif turn.content -%}
        {%- for part in turn.content -%}
            {%- if part.type == 'text' -%}
                {{- part.text -}}
)";
    if (images == ChatFormat::Images::in_user_turns)
        text += "            {%- elif turn.role == 'system' or turn.role == 'assistant' -%}\n";
    if (images != ChatFormat::Images::none) {
        text += R"(            {%- elif part.type in ('video', 'video_url') -%}
                {{- '<|vision_start|><|video_pad|><|vision_end|>' -}}
            {%- else -%}
                {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
)";
    }
    return text + R"(            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
)";
}

constexpr const char* llama_turns = R"({{- bos_token -}}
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
        {{- ('\n\n' if has_system else '') + tools_opening -}}
        {%- for tool in tools -%}
            {{- '\n' }}{{ tool | tojson -}}
        {%- endfor -%}
        {{- tools_closing -}}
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

}  // namespace

std::string chat_template_for(const ChatFormat& format) {
    const auto set = [](const char* name, const auto& value) {
        return fmt::format("{{%- set {} = {} -%}}\n", name, value);
    };
    if (format.markers == ChatFormat::Markers::llama)
        return set("preamble", jinja_string(format.system_preamble)) + content_macro(format.images) + llama_turns;
    return set("thinks", format.thinks) + set("prompt_opens_think", format.prompt_opens_think) +
           set("drops_later_system", format.drops_later_system) + set("tools_opening", jinja_string(tools_opening)) +
           set("tools_closing", jinja_string(tools_closing)) + content_macro(format.images) + chatml_turns;
}

}  // namespace titanite
