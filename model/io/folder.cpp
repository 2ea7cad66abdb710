#include "model/io/folder.h"

#include <algorithm>
#include <array>

#include "core/hub.h"
#include "core/json.h"
#include "data/files/criteo.h"
#include "model/config/presets.h"

namespace titanite {
namespace {

constexpr const char* own_file = "titanite.json";
constexpr uintmax_t largest_side_file = 256 << 20;

// In any format. A stale copy of the old weights must not travel with the new ones.
bool holds_weights(std::string_view name) {
    if (name.ends_with(".index.json") || name == "adapter_config.json") return true;
    constexpr std::array endings{".safetensors", ".bin", ".pt",      ".pth", ".ckpt",  ".gguf",
                                 ".onnx",        ".h5",  ".msgpack", ".ot",  ".tflite"};
    return std::any_of(endings.begin(), endings.end(), [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace

fs::path find_model_folder(const std::string& name) {
    std::error_code unreadable;
    if (fs::exists(fs::path(name) / "adapter_config.json", unreadable) && !fs::exists(fs::path(name) / "config.json"))
        throw InputError(
            "{}: this is an adapter, not a model; give it as --adapter beside its model, or give the merged one, which "
            "a run leaves in OUT/model",
            name);
    if (fs::is_directory(name, unreadable)) return name;
    if (fs::exists(name, unreadable))
        throw InputError("{}: this is a file; give the folder that holds config.json", name);
    if (is_preset(name)) {
        throw InputError(
            "{0} is a preset, which has no files yet. Write them with `titanite new --model {0} --out DIR`", name);
    }
    if (!looks_like_hub_name(name)) throw InputError("{}: there is no such folder", name);
    return find_in_hub_cache(HubKind::model, name);
}

ModelFiles read_model_files(const fs::path& folder) {
    ModelFiles files;
    for (const fs::path subfolder : {"", "additional_chat_templates"}) {
        std::error_code absent;
        for (const fs::directory_entry& entry : fs::directory_iterator(folder / subfolder, absent)) {
            const fs::path name = entry.path().filename();
            if (!entry.is_regular_file() || holds_weights(name.string())) continue;
            if (entry.file_size() <= largest_side_file || name == CriteoNumbering::file_name)
                files[subfolder / name] = read_file(entry.path());
        }
    }
    return files;
}

KeptFlags KeptFlags::read(const fs::path& folder) {
    if (!fs::exists(folder / own_file)) return {};
    const JsonConfig kept(folder / own_file);
    kept.allow_only("video_markers", {"nested", "flat"});
    return {kept.get<std::string>("chat_format", ""), kept.get<std::string>("video_markers", ""),
            kept.has("video_fps") ? std::optional(kept.positive("video_fps")) : std::nullopt,
            kept.has("template_variables") ? kept.child("template_variables").json().dump() : "{}"};
}

void KeptFlags::write(ModelFiles& files) const {
    Json kept = Json::object();
    if (!chat_format.empty()) kept["chat_format"] = chat_format;
    if (!video_markers.empty()) kept["video_markers"] = video_markers;
    if (video_fps) kept["video_fps"] = *video_fps;
    if (template_variables != "{}") kept["template_variables"] = Json::parse(template_variables);
    files.erase(own_file);
    if (!kept.empty()) files[own_file] = json_line(kept);
}

}  // namespace titanite
