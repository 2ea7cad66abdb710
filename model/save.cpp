#include "model/save.h"

#include "core/json.h"
#include "core/publish.h"

namespace titanite {
namespace {

constexpr CallName gathering{"the gathering of the model"};

// The same types as the flags, config.json and safetensors spell them.
struct TypeNames {
    std::string flag, config, file;
};
const std::array<TypeNames, 3> type_names{
    {{"fp32", "float32", "F32"}, {"bf16", "bfloat16", "BF16"}, {"fp16", "float16", "F16"}}};

// fp32 if none has that spelling.
const TypeNames& type_spelt(std::string TypeNames::*spelling, const std::string& name) {
    const auto* found = std::find_if(type_names.begin(), type_names.end(),
                                     [&](const TypeNames& type) { return type.*spelling == name; });
    return found == type_names.end() ? type_names[0] : *found;
}

// The output's safetensors files, with their headers written.
class WeightFiles {
public:
    WeightFiles(const ModelSpec& spec, const SaveSource& source, const fs::path& folder)
        : spec_(spec), source_(source) {
        std::vector<SafetensorsFile::Tensors> contents(1);
        int64_t bytes_in_file = 0;
        for (const Piece& piece : all_tensors(spec)) {
            for (const std::string& name : stored_names(piece, spec.config, source.types)) {
                const StoredTensor tensor{choose_type(name), stored_shape(piece)};
                if (bytes_in_file > 0 && bytes_in_file + tensor.bytes() > source.largest_file) {
                    contents.emplace_back();
                    bytes_in_file = 0;
                }
                contents.back()[name] = tensor;
                file_of_[name] = contents.size() - 1;
                bytes_in_file += tensor.bytes();
                bytes_by_type_[tensor.dtype] += tensor.bytes();
            }
        }
        for (SafetensorsFile::Tensors& tensors : contents) {
            const std::string shard =
                fmt::format("model-{:05}-of-{:05}.safetensors", files_.size() + 1, contents.size());
            files_.push_back(SafetensorsFile::create(folder / (contents.size() > 1 ? shard : single_weights_file),
                                                     std::move(tensors)));
        }
        if (files_.size() > 1) write_index(folder);
    }

    void write(const Chunk& chunk, std::span<const float> values) const {
        for (const std::string& name : stored_names(chunk.piece, spec_.config, source_.types))
            chunk.write(files_[file_of_.at(name)], name, values);
    }

    const TypeNames& main_type() const {
        const auto most = std::max_element(bytes_by_type_.begin(), bytes_by_type_.end(),
                                           [](const auto& a, const auto& b) { return a.second < b.second; });
        return type_spelt(&TypeNames::file, most->first);
    }

private:
    std::string choose_type(const std::string& name) const {
        if (!source_.dtype.empty()) return type_spelt(&TypeNames::flag, source_.dtype).file;
        if (source_.types.contains(name)) return source_.types.at(name);
        return type_spelt(&TypeNames::config, spec_.config.stored_dtype).file;
    }

    void write_index(const fs::path& folder) const {
        nlohmann::json index;
        int64_t total = 0;
        for (const auto& [type, bytes] : bytes_by_type_) total += bytes;
        index["metadata"]["total_size"] = total;
        for (const auto& [name, file] : file_of_) index["weight_map"][name] = files_[file].file().path().filename();
        write_file(folder / weights_index_file, index.dump(2) + "\n");
    }

    const ModelSpec& spec_;
    const SaveSource& source_;
    std::vector<SafetensorsFile> files_;
    std::map<std::string, size_t> file_of_;
    std::map<std::string, int64_t> bytes_by_type_;
};

// Calls visit(chunk, a buffer of its size) for what `model`'s rank must save.
template <class Visit>
void for_each_chunk_to_save(Model& model, const Visit& visit) {
    std::vector<float> values;
    for_each_chunk(model, [&](const Chunk& chunk) {
        if (!chunk.buffer.is_first_copy()) return;
        values.resize(chunk.extent.count);
        visit(chunk, std::span(values));
    });
}

void download(Model& model, const Chunk& chunk, std::span<float> values) {
    const int64_t first = chunk.in_buffer - chunk.buffer.shard().first;
    model.device().download(values.data(), chunk.buffer.own().master.slice_rows(first, chunk.extent.count));
}

// The writer learns what another rank will send by building that rank's model on the null device.
void write_weights(Model& model, const World& world, const WeightFiles& files) {
    for (int rank = 0; rank < world.size(); rank++) {
        const std::unique_ptr<Device> nowhere = Device::null();
        Mesh mesh(*nowhere, model.mesh().layout(), rank);
        Model theirs(model.spec(), mesh);
        for_each_chunk_to_save(rank == 0 ? model : theirs, [&](const Chunk& chunk, std::span<float> values) {
            if (rank == 0) {
                download(model, chunk, values);
            } else {
                world.start({}, {{rank, std::as_writable_bytes(values)}}, gathering)->wait();
            }
            files.write(chunk, values);
        });
    }
}

// transformers loads the weights in the type that the config names.
void update_config_type(const fs::path& path, const std::string& type) {
    Json config = read_json(path);
    const auto update = [&](Json& object) {
        for (const char* key : {"dtype", "torch_dtype"}) {
            if (object.contains(key)) object[key] = type;
        }
    };
    update(config);
    for (const char* part : {"text_config", "vision_config"}) {
        if (config.contains(part)) update(config[part]);
    }
    write_json(path, config);
}

template <class Write>
void write_folder(const ModelSpec& spec, const SaveSource& source, const fs::path& folder, const Write& write) {
    fs::create_directories(folder);
    const WeightFiles files(spec, source, folder);
    write(files);
    write_model_files(spec, source.files, folder);
    update_config_type(folder / "config.json", files.main_type().config);
}

}  // namespace

void save_model(Model& model, const World& world, const SaveSource& source, const fs::path& folder) {
    model.device().synchronize();
    if (world.rank() != 0) {
        return for_each_chunk_to_save(model, [&](const Chunk& chunk, std::span<float> values) {
            download(model, chunk, values);
            world.start({{0, std::as_writable_bytes(values)}}, {}, gathering)->wait();
        });
    }
    write_whole(folder, [&](const fs::path& partial) {
        write_folder(model.spec(), source, partial,
                     [&](const WeightFiles& files) { write_weights(model, world, files); });
    });
}

void write_model(const ModelSpec& spec, const SaveSource& source, const fs::path& folder,
                 const std::function<void(const Chunk&, std::span<float>)>& fill) {
    const std::unique_ptr<Device> nowhere = Device::null();
    Mesh alone(*nowhere);
    Model model(spec, alone);
    write_folder(spec, source, folder, [&](const WeightFiles& files) {
        for_each_chunk_to_save(model, [&](const Chunk& chunk, std::span<float> values) {
            fill(chunk, values);
            files.write(chunk, values);
        });
    });
}

void write_model_files(const ModelSpec& spec, const ModelFiles& files, const fs::path& folder) {
    for (const auto& [name, content] : files) {
        fs::create_directories((folder / name).parent_path());
        write_file(folder / name, content);
    }
    if (spec.images) spec.images->save_limits(folder);
}

}  // namespace titanite
