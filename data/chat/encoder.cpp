#include "data/chat/encoder.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/chat/truncation.h"
#include "data/files/json_text.h"
#include "data/media/video.h"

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

void warn(const char* warning, Sample& sample) {
    if (std::count(sample.warnings.begin(), sample.warnings.end(), warning) == 0) sample.warnings.emplace_back(warning);
}

// The ids of those tokens that the tokenizer has.
std::vector<int32_t> ids_of(const Tokenizer& tokenizer, const std::vector<std::string_view>& tokens) {
    std::vector<int32_t> ids;
    for (const std::string_view token : tokens) {
        if (const auto id = tokenizer.find(token)) ids.push_back(*id);
    }
    return ids;
}

std::shared_ptr<const VideoSource> video_in(const fs::path& file) {
    return std::make_shared<VideoSource>(VideoSource{file});
}

bool has_image(const Turn& turn) {
    return std::any_of(turn.parts.begin(), turn.parts.end(),
                       [](const Part& part) { return part.kind != Part::Kind::text; });
}

}  // namespace

// --- Setting up

Encoder::Encoder(const fs::path& model_folder, EncoderOptions options)
    : tokenizer_(model_folder), options_(std::move(options)) {
    if (options_.images) {
        check_vision_tokens(model_folder);
        videos_ = VideoProcessor::load(model_folder, *options_.images, options_.video);
        plain_in_documents_ = ids_of(tokenizer_, {marker::image_pad, marker::video_pad});
    }
    if (options_.chat_format.empty()) {
        choose_format(model_folder);
        return;
    }
    try {
        use_format(named_chat_format(options_.chat_format));
        overrides_template_ = !is_format_of(model_folder);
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

bool Encoder::is_format_of(const fs::path& model_folder) const {
    try {
        const std::string text = read_chat_template(model_folder, options_.images.has_value()).value_or("");
        return recognise_chat_format(text, tokenizer_.decode(tokenizer_.eos().value_or(no_token))) == format_;
    } catch (const InputError&) {
        return false;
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
    if (options_.max_tokens > 0 && std::ssize(sample.input_ids) > options_.max_tokens) truncate_sample(sample, *this);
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
        for (const fs::path& video : prompt.videos)
            question.parts.push_back({.kind = Part::Kind::video, .video = video_in(video)});
        question.parts.push_back({.text = prompt.text});
        sample =
            encode_chat(record, prompt.no_think ? ChatEnding::open_answer_without_thinking : ChatEnding::open_answer);
    }
    check_ids(sample);
    return sample;
}

Sample Encoder::encode_document(const Record& record) const {
    if (!tokenizer_.eos() && options_.end_tokens.empty()) {
        throw SetupError("the tokenizer has no token to end a text with; name an eos_token in tokenizer_config.json");
    }
    Sample sample{.warnings = record.warnings};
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
    if (!prompt.images.empty() || !prompt.videos.empty()) check_takes_images();
    Sample sample;
    add_tokens(tokenizer_.before_document(), false, sample);
    for (const fs::path& image : prompt.images) add_image(image, sample);
    for (const fs::path& video : prompt.videos) add_video(open_video(video_in(video), sample), false, sample);
    add_tokens(encode_text(prompt.text, plain_in_documents_, sample), false, sample);
    if (sample.input_ids.empty()) throw InputError("the prompt is empty; give some text to continue");
    return sample;
}

Sample Encoder::encode_chat(const Record& record, ChatEnding ending) const {
    if (std::any_of(record.turns.begin(), record.turns.end(), has_image)) check_takes_images();
    const RenderedChat chat = render_chat(record, format(), ending);
    Sample sample{.warnings = record.warnings};
    sample.warnings.insert(sample.warnings.end(), chat.warnings.begin(), chat.warnings.end());
    if (format().bos) add_token(*tokenizer_.bos(), false, sample);
    std::shared_ptr<const Video> video;
    const bool flat = !options_.video.nested_markers;
    for (auto piece = chat.pieces.begin(); piece != chat.pieces.end(); ++piece) {
        if (piece->video) {
            add_video(video, flat, sample);
        } else if (piece->marker.empty()) {
            add_image(piece->image, sample);
        } else {
            add_token(opening_token(*piece), piece->marker_supervised, sample);
        }
        const bool last = piece + 1 == chat.pieces.end();
        video = !last && piece[1].video ? open_video(piece[1].video, sample) : nullptr;
        // With no marker between them, a video's first time can share a token with the text before it.
        add_text(*piece, video && flat ? video->timestamp(0) : "", last ? no_token : opening_token(piece[1]), sample);
    }
    return sample;
}

int32_t Encoder::opening_token(const ChatPiece& piece) const {
    return piece.marker.empty() ? options_.vision_start_token : *tokenizer_.find(piece.marker);
}

// Markers end words, so encoding the text between them gives the same tokens as encoding the whole chat.
// `tail` follows the piece's text, and is never supervised.
void Encoder::add_text(const ChatPiece& piece, const std::string& tail, int32_t next_token, Sample& sample) const {
    const int32_t last_token = sample.input_ids.back();
    const std::string text = piece.text + tail;
    const auto ids = encode_text(tokenizer_.between(last_token, text, next_token), plain_in_turns_, sample);

    // The header's tokens are those that it has on its own too. One that reaches into the answer is supervised.
    const auto token_at = [&](size_t place) {
        if (place >= text.size()) return ids.end();
        const auto before =
            tokenizer_.encode(tokenizer_.between(last_token, text.substr(0, place), no_token), plain_in_turns_);
        return std::mismatch(ids.begin(), ids.end(), before.begin(), before.end()).first;
    };
    const auto first = token_at(piece.supervised_from), end = token_at(piece.text.size());
    for (auto id = ids.begin(); id != ids.end(); ++id) add_token(*id, id >= first && id < end, sample);
}

std::vector<int32_t> Encoder::encode_text(std::string_view text, std::span<const int32_t> plain, Sample& sample) const {
    if (!tokenizer_.covers(text)) warn("the tokenizer leaves out bytes that its vocabulary lacks", sample);
    return tokenizer_.encode(text, plain);
}

void Encoder::check_takes_images() const {
    if (!options_.images)
        throw InputError("there is an image or a video, but this model reads only text; use a Qwen3-VL model");
}

void Encoder::add_image(const Media& source, Sample& sample) const {
    const ImageSize size = read_image_size(source, sample.bytes_read);
    Grid grid;
    try {
        grid = options_.images->grid_for(size);
    } catch (const InputError& error) {
        throw InputError("{}: {}", source.name(), error.what());
    }
    add_placeholders({.source = source, .grid = grid, .size = size}, options_.image_token, sample);
}

std::shared_ptr<const Video> Encoder::open_video(std::shared_ptr<const VideoSource> source, Sample& sample) const {
    if (!tokenizer_.find(marker::video_pad))
        throw SetupError("this model cannot take videos, since its tokenizer has no {}", marker::video_pad);
    auto video = std::make_shared<const Video>(std::move(source), *videos_, sample.bytes_read);
    if (video->fps_is_guessed()) {
        warn(R"(a list of frames with neither an "fps" nor --video-fps counts as 24 frames a second)", sample);
    }
    return video;
}

void Encoder::add_video(const std::shared_ptr<const Video>& video, bool first_time_written, Sample& sample) const {
    if (options_.video.nested_markers) add_token(options_.vision_start_token, false, sample);
    for (int64_t pair = 0; pair < video->pairs(); pair++) {
        if (pair > 0 || !first_time_written) add_tokens(encode_text(video->timestamp(pair), {}, sample), false, sample);
        add_placeholders({video->source(pair), video->grid(), 0, video->size(), video, pair},
                         *tokenizer_.find(marker::video_pad), sample);
    }
    if (options_.video.nested_markers) add_token(options_.vision_end_token, false, sample);
}

void Encoder::add_placeholders(SampleImage image, int32_t token, Sample& sample) const {
    add_token(options_.vision_start_token, false, sample);
    image.first_token = std::ssize(sample.input_ids);
    for (int64_t count = options_.images->tokens(image.grid); count > 0; --count) add_token(token, false, sample);
    add_token(options_.vision_end_token, false, sample);
    sample.images.push_back(std::move(image));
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
