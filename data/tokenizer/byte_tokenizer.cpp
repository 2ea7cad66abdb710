#include "data/tokenizer/byte_tokenizer.h"

#include "core/json.h"
#include "data/chat/markers.h"
#include "data/tokenizer/bpe.h"

namespace titanite {
namespace {

constexpr const char* end_of_text = "<|endoftext|>";

constexpr const char* chat_template = R"({%- for message in messages -%}
    {%- if loop.first or message.role != 'system' -%}
        {{ '<|im_start|>' + message.role + '\n' }}
        {%- if message.content is string -%}
            {{ message.content }}
        {%- else -%}
            {%- for part in message.content -%}
                {%- if part.type == 'text' -%}
                    {{ part.text }}
                {%- elif part.type == 'image' and message.role == 'user' -%}
                    <|vision_start|><|image_pad|><|vision_end|>
                {%- elif part.type == 'video' and message.role == 'user' -%}
                    <|vision_start|><|video_pad|><|vision_end|>
                {%- endif -%}
            {%- endfor -%}
        {%- endif -%}
        {{ '<|im_end|>\n' }}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{ '<|im_start|>assistant\n' }}
{%- endif -%}
)";

Json tokenizer_file() {
    Json vocabulary;
    for (int byte = 0; byte < 256; ++byte) vocabulary[spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
    Json added;
    for (const char* token : {end_of_text, marker::chatml_start, marker::chatml_end, marker::vision_start,
                              marker::vision_end, marker::image_pad, marker::video_pad}) {
        added.push_back({{"id", vocabulary.size() + added.size()},
                         {"content", token},
                         {"single_word", false},
                         {"lstrip", false},
                         {"rstrip", false},
                         {"normalized", false},
                         {"special", true}});
    }
    const Json bytes = {
        {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
    return {{"version", "1.0"},       {"added_tokens", added},
            {"pre_tokenizer", bytes}, {"post_processor", bytes},
            {"decoder", bytes},       {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
}

}  // namespace

void write_byte_tokenizer(const fs::path& folder) {
    write_json(folder / "tokenizer.json", tokenizer_file());
    write_json(folder / "tokenizer_config.json", {{"tokenizer_class", "PreTrainedTokenizerFast"},
                                                  {"eos_token", marker::chatml_end},
                                                  {"pad_token", end_of_text},
                                                  {"clean_up_tokenization_spaces", false}});
    write_vision_chat_template(folder);
}

// In a file of its own, since a vision model's processor ignores one in tokenizer_config.json.
void write_vision_chat_template(const fs::path& folder) { write_file(folder / "chat_template.jinja", chat_template); }

}  // namespace titanite
