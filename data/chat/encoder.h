// From a record, or a prompt, to the tokens and labels that the model sees: the job of transformers' processor.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/chat/chat.h"
#include "data/chat/markers.h"
#include "data/chat/record.h"
#include "data/media/image_processor.h"
#include "data/media/video_processor.h"
#include "data/sample.h"
#include "data/tokenizer/tokenizer.h"

namespace titanite {

struct EncoderOptions {
    std::string chat_format;  // either of these replaces the model's template
    fs::path chat_template;
    Json template_variables;
    TrainOn train_on = TrainOn::answers;
    int64_t max_tokens = 0;                // 0: no cut
    int64_t vocabulary = 0;                // the embedding's rows
    std::optional<ImageProcessor> images;  // absent for a text model
    VideoFlags video;

    std::vector<int32_t> end_tokens;  // the model's own; the first ends documents if the tokenizer names none

    // From a vision model's config.json.
    int32_t image_token = -1;
    int32_t vision_start_token = -1;
    int32_t vision_end_token = -1;

    RecordUse use = RecordUse::tokens;
    std::shared_ptr<FeatureRules> features;  // see RecordRules
};

// Threads can share one.
class Encoder {
public:
    struct Prompt {
        std::string text;
        std::vector<fs::path> images;  // they come before the text
        std::optional<std::string> system;
        bool raw = false;              // continue the text, with no chat round it
        bool no_think = false;         // give a thinking model an empty think block
        std::vector<fs::path> videos;  // between the images and the text
    };

    Encoder(const fs::path& model_folder, EncoderOptions options);

    // For a model without a tokenizer, whose records are samples already. Only encode() and options() may be used.
    explicit Encoder(std::shared_ptr<FeatureRules> features) : options_{.features = std::move(features)} {}

    const Tokenizer& tokenizer() const { return tokenizer_; }
    const EncoderOptions& options() const { return options_; }
    bool takes_chats() const { return template_.has_value(); }
    bool template_reads(std::string_view variable) const { return template_ && template_->reads(variable); }
    const std::optional<std::string>& replaced_template() const { return replacement_; }  // by the options
    const std::optional<VideoProcessor>& videos() const { return videos_; }               // absent for a text model

    // A bad sample is an InputError that gives the cause, but not the place.
    Sample encode(const Record& record) const;

    // For joining to others, so it is never cut.
    Sample encode_document(const Record& record) const;

    // Has no labels, and is never cut. A model without a template gets the plain text.
    Sample encode_prompt(const Prompt& prompt) const;

    // Likewise, for a chat that ends with its question.
    Sample encode_question(const Record& record, bool no_think) const;

    // The tokens that end an answer.
    std::vector<int32_t> stop_tokens() const;

private:
    void check_vision_tokens(const fs::path& model_folder) const;
    void choose_template(const fs::path& model_folder);
    const ChatTemplate& template_for(const Record& record) const;
    void check_takes_images() const;

    Sample encode_sequence(const Record& record) const;
    Sample encode_completion(const Record& record) const;
    Sample encode_plain_prompt(const Prompt& prompt) const;
    Sample encode_chat(const Record& record, ChatEnding ending) const;
    void add_text(const ChatPiece& piece, const std::string& tail, int32_t next_token, std::span<const int32_t> plain,
                  Sample& sample) const;
    std::vector<int32_t> encode_text(std::string_view text, std::span<const int32_t> plain, Sample& sample) const;
    void add_image(const Media& source, Sample& sample) const;
    std::shared_ptr<const Video> open_video(std::shared_ptr<const VideoSource> source, Sample& sample) const;
    void add_video(const std::shared_ptr<const Video>& video, bool first_time_written, Sample& sample) const;
    void add_placeholders(SampleImage image, int32_t token, Sample& sample) const;
    void check_ids(const Sample& sample) const;

    Tokenizer tokenizer_;
    EncoderOptions options_;
    std::optional<VideoProcessor> videos_;
    bool has_template_ = true;
    std::optional<std::string> replacement_;
    std::optional<ChatTemplate> template_;
    std::optional<ChatTemplate> tool_template_;  // for chats with tools, if the model has a second
    std::string why_no_template_;
    std::vector<int32_t> plain_in_documents_;  // the added tokens that stay text, such as those for pixels
};

}  // namespace titanite
