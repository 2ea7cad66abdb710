#include "model/io/manifest.h"

#include "core/checksum.h"
#include "core/json.h"

namespace titanite {

NLOHMANN_JSON_SERIALIZE_ENUM(ExpertLayout, {{ExpertLayout::fused, "fused"},
                                            {ExpertLayout::fused_transposed, "fused_transposed"},
                                            {ExpertLayout::separate, "separate"}})

namespace {

constexpr int64_t format_version = 1;

// The last field is the checksum of all the text before it. That holds in every version, so that damage can be told
// from a newer format.
std::string last_field(std::string_view before) {
    return fmt::format(",\n  \"crc32\": \"{}\"\n}}\n", Checksum().add(before).text());
}

Json list_files(const std::vector<FileRecord>& files) {
    Json list = Json::array();
    for (const FileRecord& file : files)
        list.push_back({{"name", file.name}, {"bytes", file.bytes}, {"crc32", file.crc32}});
    return list;
}

std::vector<FileRecord> parse_files(const Json& list, const fs::path& path) {
    std::vector<FileRecord> files;
    for (const Json& file : list) {
        const fs::path name = files.emplace_back(FileRecord{file.at("name"), file.at("bytes"), file.at("crc32")}).name;
        if (name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0)
            throw DamageError("{}: it lists {}, which is outside the checkpoint", path.string(), name.string());
    }
    return files;
}

Manifest parse(const Json& json, const fs::path& path) {
    if (json.at("version") != format_version) {
        throw InputError("{}: its format has version {}, and this titanite reads up to {}; use a newer one",
                         path.string(), json.at("version").dump(), format_version);
    }
    const Json& data = json.at("data");
    const Json& model = json.at("model");
    Manifest manifest{
        .folder = path.parent_path(),
        .step = json.at("step"),
        .data = {data.at("place"), {{}, data.at("cut"), data.at("unlabelled"), data.at("unlabelled_batches")}},
        .seen_samples = data.value("seen", ""),
        .fixed = json.at("fixed"),
        .free = json.at("free"),
        .model_folder = model.at("folder"),
        .expert_layout = model.at("experts"),
        .shards = parse_files(json.at("shards"), path),
        .model_files = parse_files(json.at("model_files"), path)};
    if (model.contains("needs_fp32")) manifest.needs_fp32 = model["needs_fp32"].get<bool>();
    for (const Json& skipped : data.at("skipped"))
        manifest.data.tally.skipped.push_back({skipped.at("sample"), {}, skipped.at("reason")});
    for (const auto& type : model.at("tensors").items()) {
        for (const Json& name : type.value()) manifest.types[name] = type.key();
    }
    return manifest;
}

}  // namespace

FileRecord FileRecord::of(const fs::path& folder, const fs::path& name) {
    const File file = File::open(folder / name);
    return {name, file.size(), Checksum().add(file, 0, file.size()).text()};
}

void FileRecord::expect_in(const fs::path& folder) const {
    if (is_absent(folder / name)) throw DamageError("{}: it is missing", (folder / name).string());
}

void FileRecord::verify(const fs::path& folder) const {
    expect_in(folder);
    const FileRecord found = of(folder, name);
    const std::string path = folder / name;
    if (found.bytes != bytes) throw DamageError("{}: it has {} bytes, and was saved with {}", path, found.bytes, bytes);
    if (found.crc32 != crc32)
        throw DamageError("{}: its checksum is {}, and was saved as {}", path, found.crc32, crc32);
}

Manifest Manifest::read(const fs::path& folder) {
    const fs::path path = folder / manifest_file;
    if (std::error_code unreachable; fs::is_directory(folder, unreachable)) FileRecord{manifest_file}.expect_in(folder);
    const std::string text = read_file(path);
    const std::string_view before(text.data(), text.size() - std::min(text.size(), last_field("").size()));
    if (!text.ends_with(last_field(before))) throw DamageError("{}: it does not match its own checksum", path.string());
    try {
        return parse(read_json(path), path);
    } catch (const Json::exception& error) {
        throw DamageError("{}: not a checkpoint's manifest: {:.300}", path.string(), error.what());
    }
}

void Manifest::write(const fs::path& into) const {
    Json skipped = Json::array();
    for (const auto& each : data.tally.skipped) skipped.push_back({{"sample", each.index}, {"reason", each.problem}});
    Json tensors = Json::object();
    for (const auto& [name, type] : types) tensors[type].push_back(name);
    Json json{{"version", format_version},
              {"step", step},
              {"data",
               {{"place", data.place},
                {"seen", seen_samples},
                {"cut", data.tally.cut},
                {"unlabelled", data.tally.unlabelled},
                {"unlabelled_batches", data.tally.unlabelled_batches},
                {"skipped", skipped}}},
              {"fixed", fixed},
              {"free", free},
              {"shards", list_files(shards)},
              {"model_files", list_files(model_files)},
              {"model", {{"folder", model_folder}, {"experts", expert_layout}, {"tensors", tensors}}}};
    if (needs_fp32) json["model"]["needs_fp32"] = *needs_fp32;
    std::string text = json.dump(2, ' ', false, Json::error_handler_t::replace);
    text.resize(text.rfind("\n}"));
    write_file(into / manifest_file, text + last_field(text));
}

std::vector<FileRecord> Manifest::all_files() const {
    std::vector<FileRecord> files = shards;
    files.insert(files.end(), model_files.begin(), model_files.end());
    return files;
}

}  // namespace titanite
