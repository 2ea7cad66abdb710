#include "data/encoder.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/json_text.h"

namespace titanite {
namespace {

constexpr int32_t no_token = -1;

void add_token(int32_t id, bool supervised, Sample& sample) {
    sample.labels.push_back(supervised && !sample.input_ids.empty() ? id : no_label);  // nothing predicts the first
    sample.input_ids.push_back(id);
}

void add_tokens(const std::vector<int32_t>& ids, bool supervised, Sample& sample) {
    for (const int32_t id : ids) add_token(id, supervised, sample);
}

// The ids of those tokens that the tokenizer has.
std::vector<int32_t> ids_of(const Tokenizer& tokenizer, const std::vector<std::string_view>& tokens) {
    std::vector<int32_t> ids;
    for (const std::string_view token : tokens) {
        if (const auto id = tokenizer.find(token)) ids.push_back(*id);
    }
    return ids;
}

bool has_image(const Turn& turn) {
    return std::any_of(turn.parts.begin(), turn.parts.end(),
                       [](const Part& part) { return part.kind == Part::Kind::image; });
}

}  // namespace

// --- Setting up

Encoder::Encoder(const fs::path& model_folder, EncoderOptions options)
    : tokenizer_(model_folder), options_(std::move(options)) {
    if (options_.images) {
        check_vision_tokens(model_folder);
        plain_in_documents_ = ids_of(tokenizer_, {marker::image_pad, marker::video_pad});
    }
    if (options_.chat_format.empty()) {
        choose_format(model_folder);
        return;
    }
    try {
        use_format(named_chat_format(options_.chat_format));
    } catch (const ChatFormatError& error) {
        throw ChatFormatError("--chat-format {}: {}; the formats are {}", excerpt(options_.chat_format), error.what(),
                              fmt::join(chat_format_names(), ", "));
    }
}

void Encoder::check_vision_tokens(const fs::path& model_folder) const {
    const auto check = [&](const char* key, int32_t stated, const char* token) {
        const std::optional<int32_t> id = tokenizer_.find(token);
        if (id == stated) return;
        throw InputError("{}: {} is {}, but the tokenizer {}; use the tokenizer that belongs to this model",
                         (model_folder / "config.json").string(), key, stated,
                         id ? fmt::format("gives {} the id {}", token, *id) : fmt::format("has no {}", token));
    };
    check("image_token_id", options_.image_token, marker::image_pad);
    check("vision_start_token_id", options_.vision_start_token, marker::vision_start);
    check("vision_end_token_id", options_.vision_end_token, marker::vision_end);
}

// Documents need no format, so its lack becomes an error only when a chat comes.
void Encoder::choose_format(const fs::path& model_folder) {
    const std::optional<std::string> chat_template = read_chat_template(model_folder, options_.images.has_value());
    has_template_ = chat_template.has_value();
    if (!chat_template) {
        why_no_format_ = fmt::format("{} has no chat template", model_folder.string());
        return;
    }
    try {
        use_format(recognise_chat_format(*chat_template, tokenizer_.decode(tokenizer_.eos().value_or(no_token))));
    } catch (const ChatFormatError& error) {
        why_no_format_ = fmt::format("no chat format fits the template of {}: {}", model_folder.string(), error.what());
    }
}

void Encoder::use_format(const ChatFormat& format) {
    std::vector<std::string_view> markers = turn_markers(format);
    for (const std::string_view marker : markers) {
        if (!tokenizer_.find(marker)) throw ChatFormatError("it needs {}, which the tokenizer lacks", marker);
    }
    if (format.bos && !tokenizer_.bos()) throw ChatFormatError("it needs a bos_token, which the tokenizer lacks");
    markers.insert(markers.end(), {marker::vision_start, marker::vision_end, marker::image_pad, marker::video_pad});
    plain_in_turns_ = ids_of(tokenizer_, markers);
    format_ = format;
}

const ChatFormat& Encoder::format() const {
    if (format_) return *format_;
    throw ChatFormatError("{}; pass --chat-format with one of {}", why_no_format_,
                          fmt::join(chat_format_names(), ", "));
}

std::vector<int32_t> Encoder::stop_tokens() const {
    std::vector<int32_t> ids;
    if (format_) ids = ids_of(tokenizer_, {turn_markers(*format_).back()});
    if (const auto eos = tokenizer_.eos(); eos && (ids.empty() || ids[0] != *eos)) ids.push_back(*eos);
    ids.insert(ids.end(), options_.end_tokens.begin(), options_.end_tokens.end());
    return ids;
}

// --- Encoding

Sample Encoder::encode(const Record& record) const {
    if (options_.images && !record.stray_marker.empty()) throw InputError("{}", record.stray_marker);
    Sample sample{.warnings = record.warnings};
    if (record.text) {
        sample = encode_document(record);
    } else if (record.tokens.empty()) {
        sample = encode_chat(record, ChatEnding::as_given);
    } else {
        add_tokens(record.tokens, true, sample);
    }
    sample.bytes_read += record.bytes_read;
    if (options_.max_tokens > 0 && std::ssize(sample.input_ids) > options_.max_tokens) cut(sample);
    check_ids(sample);
    return sample;
}

Sample Encoder::encode_prompt(const Prompt& prompt) const {
    Sample sample;
    if (prompt.raw || !has_template_) {
        sample = encode_plain_prompt(prompt);
        if (!prompt.raw)
            sample.warnings.emplace_back(
                "this model has no chat template, so it continues the prompt as plain text; see --raw and "
                "--chat-format");
    } else {
        Record record;
        if (prompt.system) record.turns.push_back({Role::system, {{.text = *prompt.system}}});
        Turn& question = record.turns.emplace_back();
        for (const fs::path& image : prompt.images)
            question.parts.push_back({.kind = Part::Kind::image, .image = image});
        question.parts.push_back({.text = prompt.text});
        sample =
            encode_chat(record, prompt.no_think ? ChatEnding::open_answer_without_thinking : ChatEnding::open_answer);
    }
    check_ids(sample);
    return sample;
}

Sample Encoder::encode_document(const Record& record) const {
    if (!tokenizer_.eos() && options_.end_tokens.empty()) {
        throw InputError("the tokenizer has no token to end a text with; name an eos_token in tokenizer_config.json");
    }
    Sample sample;
    if (record.starts_document) add_tokens(tokenizer_.before_document(), true, sample);
    add_tokens(encode_text(*record.text, plain_in_documents_, sample), true, sample);
    if (!record.ends_document) return sample;
    add_tokens(tokenizer_.after_document(), true, sample);
    add_token(tokenizer_.eos() ? *tokenizer_.eos() : options_.end_tokens[0], true, sample);
    return sample;
}

Sample Encoder::encode_plain_prompt(const Prompt& prompt) const {
    if (prompt.system)
        throw InputError("plain text has no system turn; leave it out, or use a chat with --chat-format");
    if (!prompt.images.empty()) check_takes_images();
    Sample sample;
    add_tokens(tokenizer_.before_document(), false, sample);
    for (const fs::path& image : prompt.images) add_image(image, sample);
    add_tokens(encode_text(prompt.text, plain_in_documents_, sample), false, sample);
    if (sample.input_ids.empty()) throw InputError("the prompt is empty; give some text to continue");
    return sample;
}

Sample Encoder::encode_chat(const Record& record, ChatEnding ending) const {
    if (std::any_of(record.turns.begin(), record.turns.end(), has_image)) check_takes_images();
    const RenderedChat chat = render_chat(record, format(), ending);
    Sample sample{.warnings = chat.warnings};
    if (format().bos) add_token(*tokenizer_.bos(), false, sample);
    for (auto piece = chat.pieces.begin(); piece != chat.pieces.end(); ++piece) {
        add_piece(*piece, piece + 1 == chat.pieces.end() ? no_token : opening_token(piece[1]), sample);
    }
    return sample;
}

int32_t Encoder::opening_token(const ChatPiece& piece) const {
    return piece.marker.empty() ? options_.vision_start_token : *tokenizer_.find(piece.marker);
}

// Markers end words, so encoding the text between them gives the same tokens as encoding the whole chat.
void Encoder::add_piece(const ChatPiece& piece, int32_t next_token, Sample& sample) const {
    if (piece.marker.empty()) {
        add_image(piece.image, sample);
    } else {
        add_token(opening_token(piece), piece.marker_supervised, sample);
    }
    const int32_t last_token = sample.input_ids.back();
    const auto ids = encode_text(tokenizer_.between(last_token, piece.text, next_token), plain_in_turns_, sample);

    // The header's tokens are those that it has on its own too. One that reaches into the answer is supervised.
    auto supervised = ids.end();
    if (piece.supervised_from != std::string::npos) {
        const std::string_view header = std::string_view(piece.text).substr(0, piece.supervised_from);
        const auto header_ids = tokenizer_.encode(tokenizer_.between(last_token, header, no_token));
        supervised = std::mismatch(ids.begin(), ids.end(), header_ids.begin(), header_ids.end()).first;
    }
    for (auto id = ids.begin(); id != ids.end(); ++id) add_token(*id, id >= supervised, sample);
}

std::vector<int32_t> Encoder::encode_text(std::string_view text, std::span<const int32_t> plain, Sample& sample) const {
    const std::string warning = "the tokenizer leaves out bytes that its vocabulary lacks";
    if (!tokenizer_.covers(text) && (sample.warnings.empty() || sample.warnings.back() != warning)) {
        sample.warnings.push_back(warning);
    }
    return tokenizer_.encode(text, plain);
}

void Encoder::check_takes_images() const {
    if (!options_.images) throw InputError("there is an image, but this model reads only text; use a Qwen3-VL model");
}

void Encoder::add_image(const Media& source, Sample& sample) const {
    const ImageSize size = read_image_size(source, sample.bytes_read);
    Grid grid;
    try {
        grid = options_.images->grid_for(size);
    } catch (const InputError& error) {
        throw InputError("{}: {}", source.name(), error.what());
    }
    add_token(options_.vision_start_token, false, sample);
    sample.images.push_back({source, grid, std::ssize(sample.input_ids), size});
    for (int64_t count = options_.images->tokens(grid); count > 0; --count)
        add_token(options_.image_token, false, sample);
    add_token(options_.vision_end_token, false, sample);
}

// --- Limits

void Encoder::cut(Sample& sample) const {
    const int64_t limit = options_.max_tokens;
    const int64_t length = std::ssize(sample.input_ids);
    const auto is_label = [](int32_t label) { return label != no_label; };
    const int64_t first_label =
        std::find_if(sample.labels.begin(), sample.labels.end(), is_label) - sample.labels.begin();
    const bool loses_labels = first_label >= limit && first_label < length;
    const bool loses_image = std::any_of(sample.images.begin(), sample.images.end(), [&](const SampleImage& image) {
        return image.first_token + options_.images->tokens(image.grid) >= limit;  // its end marker must stay too
    });
    if (loses_image || loses_labels) {
        throw InputError("--max-tokens {} would cut off {}; the sample fits with --max-tokens {}{}", limit,
                         loses_image ? "an image" : "all its labels", length, smaller_images_advice(sample));
    }
    sample.input_ids.resize(limit);
    sample.labels.resize(limit);
    sample.cut = length - limit;
}

// The pixel limits under which the whole sample fits, if there are any.
std::string Encoder::smaller_images_advice(const Sample& sample) const {
    if (sample.images.empty()) return "";
    ImageProcessor processor = *options_.images;
    int64_t room = options_.max_tokens - std::ssize(sample.input_ids);
    for (const SampleImage& image : sample.images) room += processor.tokens(image.grid);
    // A thin image stays over its limit, since its short side cannot shrink below one token.
    const int64_t token_side = processor.patch * processor.merge;
    for (int64_t each = room / std::ssize(sample.images); each > 0; each /= 2) {
        processor.max_pixels = each * token_side * token_side;
        processor.min_pixels = std::min(processor.min_pixels, processor.max_pixels);
        int64_t tokens = 0;
        for (const SampleImage& image : sample.images) tokens += processor.tokens(processor.grid_for(image.size));
        if (tokens > room) continue;
        const bool lower_minimum = processor.min_pixels < options_.images->min_pixels;
        return fmt::format(", or with --max-pixels {}{}", processor.max_pixels,
                           lower_minimum ? fmt::format(" --min-pixels {}", processor.min_pixels) : "");
    }
    return "";
}

void Encoder::check_ids(const Sample& sample) const {
    for (const int32_t id : sample.input_ids) {
        if (id < options_.vocabulary) continue;
        if (id >= tokenizer_.size()) {
            throw InputError(
                "there is a token {}, but the model's vocab_size is {}; make the shards with this model's "
                "tokenizer, by `titanite prepare`",
                id, options_.vocabulary);
        }
        throw InputError(
            "the token {} has id {}, but the model's vocab_size is {}; use the tokenizer that belongs to this model",
            excerpt(tokenizer_.decode(id)), id, options_.vocabulary);
    }
}

}  // namespace titanite
