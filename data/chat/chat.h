// Writes a chat out as the model's template would. Markers and images stay apart from the text, so nothing that a
// turn says can pass for one, and the labels follow from the turns.
#pragma once

#include <string>
#include <vector>

#include "data/chat/chat_format.h"
#include "data/chat/record.h"

namespace titanite {

namespace marker {
constexpr const char* chatml_start = "<|im_start|>";
constexpr const char* chatml_end = "<|im_end|>";
constexpr const char* llama_start = "<|start_header_id|>";
constexpr const char* llama_header_end = "<|end_header_id|>";
constexpr const char* llama_end = "<|eot_id|>";
constexpr const char* vision_start = "<|vision_start|>";
constexpr const char* vision_end = "<|vision_end|>";
constexpr const char* image_pad = "<|image_pad|>";
constexpr const char* video_pad = "<|video_pad|>";
}  // namespace marker

// A marker, an image or a video, and the text up to the next one.
struct ChatPiece {
    std::string marker;
    Media image;
    std::shared_ptr<const VideoSource> video;
    bool marker_supervised = false;
    std::string text;
    size_t supervised_from = std::string::npos;  // a place in `text`
};

struct RenderedChat {
    std::vector<ChatPiece> pieces;
    std::vector<std::string> warnings;  // what the format left out
};

enum class ChatEnding { as_given, open_answer, open_answer_without_thinking };

RenderedChat render_chat(const Record& record, const ChatFormat& format, ChatEnding ending);

// The markers that a format puts round turns. The last ends a turn.
std::vector<std::string_view> turn_markers(const ChatFormat& format);

// How Qwen's system turn lists the tools.
constexpr std::string_view tools_opening =
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>";
constexpr std::string_view tools_closing =
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n"
    "</tool_call>";

}  // namespace titanite
