#include "model/io/folder.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "core/json.h"
#include "model/config/presets.h"

namespace titanite {
namespace {

constexpr const char* own_file = "titanite.json";
constexpr uintmax_t largest_side_file = 256 << 20;

// Where the huggingface_hub library keeps its downloads.
fs::path hub_cache() {
    constexpr std::array<std::pair<const char*, const char*>, 5> places{{{"HF_HUB_CACHE", ""},
                                                                         {"HUGGINGFACE_HUB_CACHE", ""},
                                                                         {"HF_HOME", "hub"},
                                                                         {"XDG_CACHE_HOME", "huggingface/hub"},
                                                                         {"HOME", ".cache/huggingface/hub"}}};
    for (const auto& [variable, below] : places) {
        const char* value = std::getenv(variable);
        if (value != nullptr && *value != '\0') return fs::path(value) / below;
    }
    return {};
}

bool looks_like_hub_name(const std::string& name) {
    const auto allowed = [](unsigned char letter) {
        return std::isalnum(letter) != 0 || std::string_view("-_./").find(letter) != std::string::npos;
    };
    return std::count(name.begin(), name.end(), '/') == 1 && std::all_of(name.begin(), name.end(), allowed) &&
           name.front() != '.' && name.front() != '/' && name.back() != '/';
}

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
        throw InputError("{}: this is an adapter, not a model; give the merged one, which a run leaves in OUT/model",
                         name);
    if (fs::is_directory(name, unreadable)) return name;
    if (fs::exists(name, unreadable))
        throw InputError("{}: this is a file; give the folder that holds config.json", name);
    if (is_preset(name)) {
        throw InputError(
            "{0} is a preset, which has no files yet. Write them with `titanite new --model {0} --out DIR`", name);
    }
    if (!looks_like_hub_name(name)) throw InputError("{}: there is no such folder", name);

    const size_t slash = name.find('/');
    const fs::path repository =
        hub_cache() / fmt::format("models--{}--{}", name.substr(0, slash), name.substr(slash + 1));
    std::string commit;
    std::ifstream(repository / "refs/main") >> commit;
    if (commit.empty() || !fs::is_directory(repository / "snapshots" / commit)) {
        throw InputError(
            "{0}: there is no such folder, nor such a model in the hub cache at {1}. To download it, run `hf download "
            "{0}`",
            name, hub_cache().string());
    }
    return repository / "snapshots" / commit;
}

ModelFiles read_model_files(const fs::path& folder) {
    ModelFiles files;
    for (const fs::path subfolder : {"", "additional_chat_templates"}) {
        std::error_code absent;
        for (const fs::directory_entry& entry : fs::directory_iterator(folder / subfolder, absent)) {
            const fs::path name = entry.path().filename();
            if (!entry.is_regular_file() || holds_weights(name.string())) continue;
            if (entry.file_size() <= largest_side_file) files[subfolder / name] = read_file(entry.path());
        }
    }
    return files;
}

KeptFlags KeptFlags::read(const fs::path& folder) {
    if (!fs::exists(folder / own_file)) return {};
    const Settings kept(folder / own_file);
    kept.allow_only("video_markers", {"nested", "flat"});
    return {kept.get<std::string>("chat_format", ""), kept.get<std::string>("video_markers", ""),
            kept.has("video_fps") ? std::optional(kept.positive("video_fps")) : std::nullopt};
}

void KeptFlags::write(ModelFiles& files) const {
    Json kept = Json::object();
    if (!chat_format.empty()) kept["chat_format"] = chat_format;
    if (!video_markers.empty()) kept["video_markers"] = video_markers;
    if (video_fps) kept["video_fps"] = *video_fps;
    files.erase(own_file);
    if (!kept.empty()) files[own_file] = json_line(kept);
}

}  // namespace titanite
