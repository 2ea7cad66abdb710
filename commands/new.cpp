// titanite new: a model folder with everything but weights.
#include <fmt/format.h>

#include "commands/commands.h"
#include "commands/train/run_folder.h"
#include "core/log.h"
#include "data/chat/chat_format.h"
#include "data/chat/markers.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/tokenizer.h"
#include "model/config/config.h"
#include "model/config/presets.h"
#include "model/io/folder.h"
#include "model/recommender/presets.h"

namespace titanite {
namespace {

void copy_tokenizer(const fs::path& from, const fs::path& to) {
    const Tokenizer usable(from);  // so that an error names the original
    for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                             "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"}) {
        if (fs::exists(from / name)) write_file(to / name, read_file(from / name));
    }
}

void write_folder(const NewSettings& settings, const fs::path& folder) {
    if (is_recommender_preset(settings.preset)) {
        if (!settings.tokenizer.empty()) throw InputError("--tokenizer does not apply to a recommender");
        return write_preset(settings.preset, Tokenizer(), folder);
    }
    if (settings.tokenizer.empty()) {
        write_byte_tokenizer(folder);
    } else {
        copy_tokenizer(find_model_folder(settings.tokenizer), folder);
    }
    write_preset(settings.preset, Tokenizer(folder), folder);
    const bool vision = ModelConfig::load(folder, false).vision.has_value();
    if (vision &&
        read_chat_template(folder, true).value_or(TemplateSource{}).text.find(marker::image_pad) == std::string::npos) {
        log::note("the tokenizer has no chat template with a place for images, so the model gets Qwen3-VL's");
        fs::remove(folder / "chat_template.json");
        write_vision_chat_template(folder);
    }
}

}  // namespace

void run_new(const NewSettings& settings) {
    if (!is_preset(settings.preset)) {
        throw InputError("--model {:.80} is not a preset; they are {}", settings.preset,
                         fmt::join(preset_names(), ", "));
    }
    const fs::path folder = create_out_folder(settings.out);
    if (!fs::is_empty(folder)) throw InputError("--out {} already holds files; choose a new folder", settings.out);
    try {
        write_folder(settings, folder);
    } catch (...) {  // half a folder would block the next try
        for (const fs::directory_entry& written : fs::directory_iterator(folder)) fs::remove(written);
        throw;
    }
    log::note(
        fmt::format("wrote {0}. Edit its config.json if you like, then:\n  titanite train --model {0} --init scratch "
                    "--data FILE --out DIR",
                    settings.out));
}

}  // namespace titanite
