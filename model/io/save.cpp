#include "model/io/save.h"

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

// Visits the trained chunks that `model`'s rank must save, or the frozen ones, each with room for its values.
void for_each_chunk_to_save(Model& model, bool trained, const ChunkVisitor& visit) {
    std::vector<float> values;
    for_each_chunk(model, [&](const Chunk& chunk) {
        if (!chunk.buffer.is_first_copy() || chunk.buffer.kind().trained != trained) return;
        values.resize(chunk.extent.count);
        visit(chunk, values);
    });
}

// The same for any rank of any layout, by building its model on the null device.
void for_each_chunk_to_save(const ModelSpec& spec, const Layout& layout, int rank, bool trained,
                            const ChunkVisitor& visit) {
    const std::unique_ptr<Device> nowhere = Device::null();
    Mesh mesh(*nowhere, layout, rank);
    Model model(spec, mesh);
    for_each_chunk_to_save(model, trained, visit);
}

void download(Model& model, const Chunk& chunk, std::span<float> values) {
    const int64_t first = chunk.in_buffer - chunk.buffer.shard().first;
    model.device().download(values.data(), chunk.buffer.own().master.slice_rows(first, chunk.extent.count));
}

// On rank 0.
void collect(Model& model, const World& world, const ChunkVisitor& take) {
    for_each_chunk_to_save(model, true, [&](const Chunk& chunk, std::span<float> values) {
        download(model, chunk, values);
        take(chunk, values);
    });
    for (int rank = 1; rank < world.size(); rank++) {
        for_each_chunk_to_save(model.spec(), model.mesh().layout(), rank, true,
                               [&](const Chunk& chunk, std::span<float> values) {
                                   world.start({}, {{rank, std::as_writable_bytes(values)}}, gathering)->wait();
                                   take(chunk, values);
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

// trained(take) must call take for every chunk that is trained.
void write_folder(const ModelSpec& spec, const SaveSource& source, const fs::path& folder, Adapter& adapter,
                  const std::function<void(const ChunkVisitor&)>& trained) {
    fs::create_directories(folder);
    const WeightFiles files(spec, source, folder);
    trained([&](const Chunk& chunk, std::span<float> values) {
        if (is_adapter(chunk.piece.name)) return adapter.store(chunk, values);
        files.write(chunk, values);
    });
    for_each_chunk_to_save(spec, {}, 0, false, [&](const Chunk& chunk, std::span<float> values) {
        source.first.fill(chunk, spec.config, values);
        adapter.merge_into(chunk, values);
        files.write(chunk, values);
    });
    write_model_files(spec, source.files, folder);
    update_config_type(folder / "config.json", files.main_type().config);
}

}  // namespace

Adapter save_model(Model& model, const World& world, const SaveSource& source, const fs::path& folder) {
    model.device().synchronize();
    Adapter adapter(model.spec());
    if (world.rank() == 0) {
        write_whole(folder, [&](const fs::path& partial) {
            write_folder(model.spec(), source, partial, adapter,
                         [&](const ChunkVisitor& take) { collect(model, world, take); });
        });
        return adapter;
    }
    for_each_chunk_to_save(model, true, [&](const Chunk& chunk, std::span<float> values) {
        download(model, chunk, values);
        world.start({{0, std::as_writable_bytes(values)}}, {}, gathering)->wait();
    });
    return adapter;
}

void write_model(const ModelSpec& spec, const SaveSource& source, const fs::path& folder, const ChunkVisitor& fill) {
    Adapter adapter(spec);
    write_folder(spec, source, folder, adapter, [&](const ChunkVisitor& take) {
        for_each_chunk_to_save(spec, {}, 0, true, [&](const Chunk& chunk, std::span<float> values) {
            fill(chunk, values);
            take(chunk, values);
        });
    });
}

Adapter read_adapter(const ModelSpec& spec, const ChunkVisitor& fill) {
    Adapter adapter(spec);
    for_each_chunk_to_save(spec, {}, 0, true, [&](const Chunk& chunk, std::span<float> values) {
        fill(chunk, values);
        adapter.store(chunk, values);
    });
    return adapter;
}

void write_model_files(const ModelSpec& spec, const ModelFiles& files, const fs::path& folder) {
    for (const auto& [name, content] : files) {
        fs::create_directories((folder / name).parent_path());
        write_file(folder / name, content);
    }
    if (spec.images) spec.images->save_limits(folder);
}

}  // namespace titanite
