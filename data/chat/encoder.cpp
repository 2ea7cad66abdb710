#include "data/chat/encoder.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/chat/pairs.h"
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
    std::ranges::copy(tokenizer_.split_tokens(), std::back_inserter(plain_in_documents_));
    choose_template(model_folder);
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

// Documents need no template, so a fault in the model's own becomes an error only when a chat comes.
void Encoder::choose_template(const fs::path& model_folder) {
    const auto replace_by = [&](const TemplateSource& source) {
        template_.emplace(source, tokenizer_, options_.template_variables);
        replacement_ = source.text;
    };
    try {
        if (!options_.chat_template.empty()) return replace_by(read_template_file(options_.chat_template));
        if (!options_.chat_format.empty()) return replace_by(named_chat_format(options_.chat_format, tokenizer_));
    } catch (const InputError& error) {
        if (!options_.chat_template.empty()) throw ChatFormatError("--chat-template: {}", error.what());
        throw ChatFormatError("--chat-format {}: {}; the formats are {}", excerpt(options_.chat_format), error.what(),
                              fmt::join(chat_format_names(), ", "));
    }
    const bool vision = options_.images.has_value();
    const std::optional<TemplateSource> source = read_chat_template(model_folder, vision);
    has_template_ = source.has_value();
    why_no_template_ = fmt::format("{} has no chat template", model_folder.string());
    if (!source) return;
    try {
        if (const auto for_tools = read_chat_template(model_folder, vision, "tool_use"))
            tool_template_.emplace(*for_tools, tokenizer_, options_.template_variables);
        template_.emplace(*source, tokenizer_, options_.template_variables);
    } catch (const InputError& error) {
        why_no_template_ =
            fmt::format("the chat template of {} cannot be used: {}", model_folder.string(), error.what());
    }
}

const ChatTemplate& Encoder::template_for(const Record& record) const {
    if (template_) return tool_template_ && !record.tools.empty() ? *tool_template_ : *template_;
    throw ChatFormatError("{}; pass --chat-template FILE, or --chat-format with one of {}", why_no_template_,
                          fmt::join(chat_format_names(), ", "));
}

std::vector<int32_t> Encoder::stop_tokens() const {
    std::vector<int32_t> ids;
    if (template_ && template_->end_marker()) ids.push_back(*template_->end_marker());
    if (const auto eos = tokenizer_.eos(); eos && (ids.empty() || ids[0] != *eos)) ids.push_back(*eos);
    ids.insert(ids.end(), options_.end_tokens.begin(), options_.end_tokens.end());
    return ids;
}

// --- Encoding

Sample Encoder::encode(const Record& record) const {
    if (options_.features) return {.bytes_read = record.bytes_read, .features = record.features};
    if (options_.use != RecordUse::preference) return encode_sequence(record);
    if (!record.rejected)
        throw InputError(R"(--loss dpo takes pairs, such as "prompt", "chosen" and "rejected", and this record has no )"
                         "rejected answer; chats and texts are for --loss sft");
    const std::vector<std::string> warnings = check_answers(record);
    Sample pair = join_sides(encode_sequence(record), encode_sequence(*record.rejected));
    pair.warnings.insert(pair.warnings.end(), warnings.begin(), warnings.end());
    return pair;
}

Sample Encoder::encode_sequence(const Record& record) const {
    if (options_.images && !record.stray_marker.empty()) throw InputError("{}", record.stray_marker);
    Sample sample{.warnings = record.warnings};
    if (record.text) {
        sample = encode_document(record);
    } else if (record.completion) {
        sample = encode_completion(record);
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
    if (prompt.raw || !has_template_) {
        Sample sample = encode_plain_prompt(prompt);
        if (!prompt.raw)
            sample.warnings.emplace_back(
                "this model has no chat template, so it continues the prompt as plain text; see --raw and "
                "--chat-format");
        check_ids(sample);
        return sample;
    }
    Record record;
    if (prompt.system) record.turns.push_back({Role::system, {{.text = *prompt.system}}});
    Turn& question = record.turns.emplace_back();
    for (const fs::path& image : prompt.images) question.parts.push_back({.kind = Part::Kind::image, .image = image});
    for (const fs::path& video : prompt.videos)
        question.parts.push_back({.kind = Part::Kind::video, .video = video_in(video)});
    question.parts.push_back({.text = prompt.text});
    return encode_question(record, prompt.no_think);
}

Sample Encoder::encode_question(const Record& record, bool no_think) const {
    if (options_.images && !record.stray_marker.empty()) throw InputError("{}", record.stray_marker);
    Sample sample = encode_chat(record, no_think ? ChatEnding::open_answer_without_thinking : ChatEnding::open_answer);
    check_ids(sample);
    return sample;
}

Sample Encoder::encode_document(const Record& record) const {
    if (!tokenizer_.eos() && options_.end_tokens.empty()) {
        throw SetupError("the tokenizer has no token to end a text with; name an eos_token in tokenizer_config.json");
    }
    Sample sample{.warnings = record.warnings};
    // A text that has its BOS or its EOS already does not get a second.
    const int32_t eos = tokenizer_.eos() ? *tokenizer_.eos() : options_.end_tokens[0];
    const std::vector<int32_t>&before = tokenizer_.before_document(), &after = tokenizer_.after_document();
    std::vector<int32_t> ids = encode_text(*record.text, plain_in_documents_, sample);
    if (record.ends_document && !ids.empty() && ids.back() == eos) ids.pop_back();
    if (record.starts_document && std::ranges::mismatch(before, ids).in1 != before.end())
        add_tokens(before, true, sample);
    add_tokens(ids, true, sample);
    if (!record.ends_document) return sample;
    add_tokens(after, true, sample);
    if (after.empty() || after.back() != eos) add_token(eos, true, sample);
    return sample;
}

// As in TRL, the completion starts at the first token that the prompt alone would not have.
Sample Encoder::encode_completion(const Record& record) const {
    Sample sample = encode_document({.text = record.prompt + *record.completion, .warnings = record.warnings});
    if (options_.train_on == TrainOn::all) return sample;
    const Sample prompt = encode_document({.text = record.prompt, .ends_document = false});
    const auto end = std::ranges::mismatch(sample.input_ids, prompt.input_ids).in1;
    std::fill_n(sample.labels.begin(), end - sample.input_ids.begin(), no_label);
    return sample;
}

Sample Encoder::encode_plain_prompt(const Prompt& prompt) const {
    if (prompt.system)
        throw InputError("plain text has no system turn; leave it out, or use a chat with --chat-format");
    if (!prompt.images.empty() || !prompt.videos.empty()) check_takes_images();
    Sample sample;
    const std::vector<int32_t> ids = encode_text(prompt.text, plain_in_documents_, sample);
    const std::vector<int32_t>& before = tokenizer_.before_document();
    if (std::ranges::mismatch(before, ids).in1 != before.end()) add_tokens(before, false, sample);
    for (const fs::path& image : prompt.images) add_image(image, sample);
    for (const fs::path& video : prompt.videos) add_video(open_video(video_in(video), sample), false, sample);
    add_tokens(ids, false, sample);
    if (sample.input_ids.empty()) throw InputError("the prompt is empty; give some text to continue");
    return sample;
}

Sample Encoder::encode_chat(const Record& record, ChatEnding ending) const {
    if (std::any_of(record.turns.begin(), record.turns.end(), has_image)) check_takes_images();
    const ChatTemplate& chat_template = template_for(record);
    const RenderedChat chat = chat_template.render(record, ending, options_.train_on);
    Sample sample{.warnings = record.warnings};
    sample.warnings.insert(sample.warnings.end(), chat.warnings.begin(), chat.warnings.end());
    std::shared_ptr<const Video> video;
    const bool flat = !options_.video.nested_markers;
    for (auto piece = chat.pieces.begin(); piece != chat.pieces.end(); ++piece) {
        if (video) {
            add_video(video, flat, sample);
        } else if (piece->media != nullptr) {
            add_image(piece->media->image, sample);
        } else if (piece->marker) {
            add_token(*piece->marker, piece->marker_supervised, sample);
        }
        const ChatPiece* next = piece + 1 == chat.pieces.end() ? nullptr : &piece[1];
        video = next && next->media && next->media->video ? open_video(next->media->video, sample) : nullptr;
        // With no marker between them, a video's first time can share a token with the text before it.
        add_text(*piece, video && flat ? video->timestamp(0) : "", next != nullptr ? *next->marker : no_token,
                 chat_template.markers(), sample);
    }
    if (sample.input_ids.empty()) throw InputError("the chat template writes nothing for this chat");
    return sample;
}

// Markers end words, so encoding the text between them gives the same tokens as encoding the whole chat.
// A token is supervised if any of its bytes is. `tail` follows the piece's text, and never is.
void Encoder::add_text(const ChatPiece& piece, const std::string& tail, int32_t next_token,
                       std::span<const int32_t> plain, Sample& sample) const {
    const std::string whole = piece.text + tail;
    const std::string_view text =
        tokenizer_.between(sample.input_ids.empty() ? no_token : sample.input_ids.back(), whole, next_token);
    const std::vector<int32_t> ids = encode_text(text, plain, sample);
    const auto bytes_of = [&](const std::vector<int32_t>& tokens) {
        int64_t bytes = 0;
        for (const int32_t id : tokens) bytes += std::ssize(tokenizer_.decode(id));
        return bytes;
    };
    // Normalising can change the text's length, and then a place has to be found by encoding up to it.
    const bool keeps_places = piece.supervised.empty() || bytes_of(ids) == std::ssize(text);
    const auto among_tokens = [&](int64_t place) {
        place = std::clamp<int64_t>(place - (text.data() - whole.data()), 0, std::ssize(text));
        while (place > 0 && place < std::ssize(text) && (text[place] & 0xc0) == 0x80) place--;
        return keeps_places ? place : bytes_of(tokenizer_.encode(text.substr(0, place), plain));
    };
    auto id = ids.begin();
    int64_t at = 0;
    for (const Extent& range : piece.supervised) {
        const int64_t first = among_tokens(range.first), end = among_tokens(range.end());
        for (; id != ids.end() && at < end && first < end; ++id) {
            at += std::ssize(tokenizer_.decode(*id));
            add_token(*id, at > first, sample);
        }
    }
    for (; id != ids.end(); ++id) add_token(*id, false, sample);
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
