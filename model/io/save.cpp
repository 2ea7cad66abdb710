#include "model/io/save.h"

#include "core/json.h"
#include "core/publish.h"
#include "model/io/rounding.h"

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

// As safetensors spells it.
std::string type_to_save(const ModelSpec& spec, const SaveSource& source, const std::string& name) {
    if (!source.dtype.empty()) return type_spelt(&TypeNames::flag, source.dtype).file;
    if (source.types.contains(name)) return source.types.at(name);
    return type_spelt(&TypeNames::config, spec.config.stored_dtype).file;
}

// Experts are saved as the input has them, unless transformers would misread that.
TensorSlice as_saved(const ModelSpec& spec, TensorSlice slice) {
    slice.transposed = slice.transposed && transformers_can_transpose(spec.config.decoder);
    return slice;
}

// The tensors of each file.
std::vector<SafetensorsFile::Tensors> share_out_tensors(const ModelSpec& spec, const SaveSource& source) {
    std::vector<SafetensorsFile::Tensors> contents(1);
    int64_t bytes_in_file = 0;
    const auto add = [&](const std::string& name, const StoredTensor& tensor) {
        if (bytes_in_file > 0 && bytes_in_file + tensor.bytes() > source.largest_file) {
            contents.emplace_back();
            bytes_in_file = 0;
        }
        contents.back()[name] = tensor;
        bytes_in_file += tensor.bytes();
    };
    for (const TensorSlice& slice : all_tensors(spec)) {
        for (const std::string& name : stored_names(slice, spec.config, source.types))
            add(name, {type_to_save(spec, source, name), stored_shape(as_saved(spec, slice))});
    }
    for (const auto& [name, tensor] : source.carried) add(name, tensor.stored);
    return contents;
}

// The output's safetensors files, with their headers and the carried tensors written.
class WeightFiles {
public:
    WeightFiles(const ModelSpec& spec, const SaveSource& source, const fs::path& folder)
        : spec_(spec), source_(source) {
        std::vector<SafetensorsFile::Tensors> contents = share_out_tensors(spec, source);
        for (SafetensorsFile::Tensors& tensors : contents) {
            for (const auto& [name, tensor] : tensors) {
                file_of_[name] = files_.size();
                bytes_by_type_[tensor.dtype] += tensor.bytes();
            }
            const std::string shard =
                fmt::format("model-{:05}-of-{:05}.safetensors", files_.size() + 1, contents.size());
            files_.push_back(SafetensorsFile::create(folder / (contents.size() > 1 ? shard : single_weights_file),
                                                     std::move(tensors)));
        }
        if (files_.size() > 1) write_index(folder);
        for (const auto& [name, tensor] : source.carried) {
            const SafetensorsFile& file = files_[file_of_.at(name)];
            file.file().write(file.tensors().at(name).offset, tensor.bytes->data(), tensor.stored.bytes());
        }
    }

    void write(const Chunk& chunk, std::span<const float> values) const {
        const TensorSlice slice = as_saved(spec_, chunk.slice);
        for (const std::string& name : stored_names(slice, spec_.config, source_.types)) {
            std::vector<float> stored(values.begin(), values.end());
            round_as_stored(type_to_save(spec_, source_, name), stored);
            expect_finite(name, stored);
            Chunk{chunk.buffer, chunk.param, slice, chunk.extent, chunk.in_buffer}.write(files_[file_of_.at(name)],
                                                                                         name, stored);
        }
    }

    const TypeNames& main_type() const {
        const auto most = std::max_element(bytes_by_type_.begin(), bytes_by_type_.end(),
                                           [](const auto& a, const auto& b) { return a.second < b.second; });
        return type_spelt(&TypeNames::file, most->first);
    }

private:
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

// What is saved is of three kinds: trained weights, LoRA's matrices, and the frozen weights that come from the input.
enum class ChunkKind { trained, adapter, frozen };

// Visits the chunks of one kind that `model`'s rank must save, each with room for its values.
void for_each_chunk_to_save(Model& model, ChunkKind kind, const ChunkVisitor& visit) {
    std::vector<float> values;
    for_each_chunk(model, [&](const Chunk& chunk) {
        const ChunkKind own = !chunk.buffer.kind().trained   ? ChunkKind::frozen
                              : is_adapter(chunk.slice.name) ? ChunkKind::adapter
                                                             : ChunkKind::trained;
        if (!chunk.buffer.is_first_copy() || own != kind) return;
        values.resize(chunk.extent.count);
        visit(chunk, values);
    });
}

// The same for any rank of any layout, by building its model on the null device.
void for_each_chunk_to_save(const ModelSpec& spec, const Layout& layout, int rank, ChunkKind kind,
                            const ChunkVisitor& visit) {
    const std::unique_ptr<Device> nowhere = Device::null();
    Mesh mesh(*nowhere, layout, rank);
    Model model(spec, mesh);
    for_each_chunk_to_save(model, kind, visit);
}

// A walk calls its visitor with some chunks and their values.
using ChunkWalk = std::function<void(const ChunkVisitor&)>;

ChunkWalk own_chunks(Model& model, ChunkKind kind) {
    return [&model, kind](const ChunkVisitor& take) {
        model.device().synchronize();
        for_each_chunk_to_save(model, kind, [&](const Chunk& chunk, std::span<float> values) {
            const int64_t first = chunk.in_buffer - chunk.buffer.shard().first;
            model.device().download(values.data(), chunk.buffer.own().master.slice_rows(first, chunk.extent.count));
            take(chunk, values);
        });
    };
}

ChunkWalk filled_chunks(const ModelSpec& spec, ChunkKind kind, const ChunkVisitor& fill) {
    return [&spec, kind, &fill](const ChunkVisitor& take) {
        for_each_chunk_to_save(spec, {}, 0, kind, [&](const Chunk& chunk, std::span<float> values) {
            fill(chunk, values);
            take(chunk, values);
        });
    };
}

// Rank 0 calls `use` with a walk over all ranks' chunks. The others send theirs whatever happens, so if `use` fails
// rank 0 still takes them, and all can then report the failure together.
void gather(Model& model, const World& world, ChunkKind kind, const std::function<void(const ChunkWalk&)>& use) {
    bool walked = false;
    const auto all_chunks = [&](const ChunkVisitor& take) {
        walked = true;
        std::exception_ptr failure;
        const auto take_until_failure = [&](const Chunk& chunk, std::span<float> values) {
            try {
                if (!failure) take(chunk, values);
            } catch (const std::exception&) {
                failure = std::current_exception();
            }
        };
        own_chunks(model, kind)(take_until_failure);
        for (int rank = 1; rank < world.size(); rank++) {
            for_each_chunk_to_save(model.spec(), model.mesh().layout(), rank, kind,
                                   [&](const Chunk& chunk, std::span<float> values) {
                                       world.start({}, {{rank, std::as_writable_bytes(values)}}, gathering)->wait();
                                       take_until_failure(chunk, values);
                                   });
        }
        if (failure) std::rethrow_exception(failure);
    };
    if (world.rank() != 0) {
        own_chunks(model, kind)([&](const Chunk&, std::span<float> values) {
            world.start({{0, std::as_writable_bytes(values)}}, {}, gathering)->wait();
        });
    }
    world.together([&] {
        try {
            if (world.rank() == 0) use(all_chunks);
        } catch (const std::exception&) {
            if (!walked) all_chunks([](const Chunk&, std::span<float>) {});
            throw;
        }
    });
}

// With LoRA, whatever else is trained is saved with it.
std::vector<ChunkKind> kinds_in_adapter(const Tuning& tuning) {
    if (tuning.adapted.empty()) return {};
    if (tuning.unfrozen.empty()) return {ChunkKind::adapter};
    return {ChunkKind::adapter, ChunkKind::trained};
}

void store_in(Adapter& adapter, const ChunkWalk& chunks) {
    chunks([&](const Chunk& chunk, std::span<float> values) { adapter.store(chunk, values); });
}

bool is_all_fp32(const ModelSpec& spec, const SaveSource& source) {
    if (source.types.empty()) return type_to_save(spec, source, "") == "F32";
    return std::ranges::all_of(source.types, [](const auto& entry) { return entry.second == "F32"; });
}

// Of the `trained` chunks, and of the weights into which `adapter` is merged, if it is given.
RoundingLoss measure_rounding(const ModelSpec& spec, const SaveSource& source, const ChunkWalk& trained,
                              const Adapter* adapter) {
    RoundingLoss loss;
    std::vector<float> first;
    const auto add = [&](const Chunk& chunk, std::span<float> values) {
        first.resize(values.size());
        source.first.fill(chunk, spec.config, first);
        const std::string name = stored_names(chunk.slice, spec.config, source.types)[0];
        loss.add(chunk.slice.name, type_to_save(spec, source, name), first, values);
    };
    trained(add);
    if (adapter == nullptr) return loss;
    for_each_chunk_to_save(spec, {}, 0, ChunkKind::frozen, [&](const Chunk& chunk, std::span<float> values) {
        if (!spec.tuning.adapted.contains(lora_module_of(chunk.slice.name))) return;
        source.first.fill(chunk, spec.config, values);
        adapter->merge_into(chunk, values);
        add(chunk, values);
    });
    return loss;
}

bool input_may_have_changed(const SaveSource& source, const World& world) {
    const HfWeights* input = source.first.hf_weights;
    return std::ranges::max(world.all_gather_values(
               input != nullptr && input->changed_at() != input->changed_at_opening() ? 1 : 0)) == 1;
}

int64_t input_changed_at(const SaveSource& source) {
    return source.first.hf_weights == nullptr ? 0 : source.first.hf_weights->changed_at();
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

// The input is known to be right as it was at `checked_at`.
void write_folder(const ModelSpec& spec, const SaveSource& source, const Adapter& adapter, const fs::path& folder,
                  const ChunkWalk& trained, int64_t checked_at) {
    fs::create_directories(folder);
    const WeightFiles files(spec, source, folder);
    trained([&](const Chunk& chunk, std::span<float> values) { files.write(chunk, values); });
    for_each_chunk_to_save(spec, {}, 0, ChunkKind::frozen, [&](const Chunk& chunk, std::span<float> values) {
        source.first.fill(chunk, spec.config, values);
        if (input_changed_at(source) != checked_at) {
            throw InputError("{}: the weights were changed while the saved model was being copied from them",
                             source.first.hf_weights->folder().string());
        }
        adapter.merge_into(chunk, values);
        files.write(chunk, values);
    });
    write_model_files(spec, source.files, folder);
    update_config_type(folder / "config.json", files.main_type().config);
}

}  // namespace

std::vector<int64_t> weight_file_sizes(const ModelSpec& spec, const SaveSource& source) {
    std::vector<int64_t> sizes;
    for (const SafetensorsFile::Tensors& tensors : share_out_tensors(spec, source)) {
        int64_t& bytes = sizes.emplace_back();
        for (const auto& entry : tensors) bytes += entry.second.bytes();
    }
    return sizes;
}

Adapter gather_adapter(Model& model, const World& world) {
    Adapter adapter(model.spec());
    for (const ChunkKind kind : kinds_in_adapter(model.spec().tuning))
        gather(model, world, kind, [&](const ChunkWalk& chunks) { store_in(adapter, chunks); });
    return adapter;
}

// Each rank measures its own shards.
bool needs_fp32(Model& model, const World& world, const SaveSource& source, const Adapter& adapter) {
    if (is_all_fp32(model.spec(), source)) return false;
    if (input_may_have_changed(source, world)) return true;
    RoundingLoss mine;
    world.together([&] {
        mine = measure_rounding(model.spec(), source, own_chunks(model, ChunkKind::trained),
                                world.rank() == 0 ? &adapter : nullptr);
    });
    RoundingLoss all;
    for (const RoundingLoss& part : world.all_gather_values(mine)) all += part;
    return input_may_have_changed(source, world) || all.is_noticeable();
}

void save_model(Model& model, const World& world, const SaveSource& source, const Adapter& adapter,
                const fs::path& folder) {
    const int64_t checked_at = input_changed_at(source);
    if (input_may_have_changed(source, world)) world.together([&] { check_frozen_weights(model, source.first); });
    gather(model, world, ChunkKind::trained, [&](const ChunkWalk& trained) {
        write_whole(folder, [&](const fs::path& partial) {
            write_folder(model.spec(), source, adapter, partial, trained, checked_at);
        });
    });
}

Adapter read_adapter(const ModelSpec& spec, const ChunkVisitor& fill) {
    Adapter adapter(spec);
    for (const ChunkKind kind : kinds_in_adapter(spec.tuning)) store_in(adapter, filled_chunks(spec, kind, fill));
    return adapter;
}

bool needs_fp32(const ModelSpec& spec, const SaveSource& source, const Adapter& adapter, const ChunkVisitor& fill) {
    if (is_all_fp32(spec, source)) return false;
    const bool has_first = source.first.hf_weights != nullptr || source.types.empty();
    return !has_first ||
           measure_rounding(spec, source, filled_chunks(spec, ChunkKind::trained, fill), &adapter).is_noticeable();
}

void write_model(const ModelSpec& spec, const SaveSource& source, const Adapter& adapter, const fs::path& folder,
                 const ChunkVisitor& fill) {
    write_folder(spec, source, adapter, folder, filled_chunks(spec, ChunkKind::trained, fill),
                 source.first.hf_weights == nullptr ? 0 : source.first.hf_weights->changed_at_opening());
}

void write_model_files(const ModelSpec& spec, const ModelFiles& files, const fs::path& folder) {
    for (const auto& [name, content] : files) {
        fs::create_directories((folder / name).parent_path());
        write_file(folder / name, content);
    }
    if (spec.images) spec.images->save_limits(folder);
}

}  // namespace titanite
