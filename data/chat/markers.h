// The tokens of Qwen's and Llama's chats that titanite needs by name.
#pragma once

namespace titanite::marker {

constexpr const char* chatml_start = "<|im_start|>";
constexpr const char* chatml_end = "<|im_end|>";
constexpr const char* vision_start = "<|vision_start|>";
constexpr const char* vision_end = "<|vision_end|>";
constexpr const char* image_pad = "<|image_pad|>";
constexpr const char* video_pad = "<|video_pad|>";

}  // namespace titanite::marker
