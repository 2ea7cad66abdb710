#include "model/io/adapter.h"

namespace titanite {
namespace {

using ModuleNames = std::set<std::string>;

// PEFT matches the ends of names. Each of the `chosen` gets the shortest ending that takes no other of `all`.
ModuleNames shortest_endings(const ModuleNames& chosen, const ModuleNames& all) {
    std::vector<std::string> others;
    for (const std::string& name : all) {
        if (!chosen.contains(name)) others.push_back("." + name);
    }
    ModuleNames endings;
    for (const std::string& name : chosen) {
        const std::string dotted = "." + name;
        size_t dot = dotted.rfind('.');
        const auto is_taken = [&](const std::string& other) { return other.ends_with(&dotted[dot]); };
        while (dot > 0 && std::any_of(others.begin(), others.end(), is_taken)) dot = dotted.rfind('.', dot - 1);
        endings.insert(dotted.substr(dot + 1));
    }
    return endings;
}

// The parameter that PEFT must be told of, or empty for a linear layer.
std::string parameter_of(const std::string& module) {
    return part_of(module + ".weight") == ModelPart::router ? module + ".weight" : stack_of(module);
}

// Some readers insist on an integer.
Json json_number(double value) {
    return value == std::floor(value) && value < 1e15 ? Json(static_cast<int64_t>(value)) : Json(value);
}

}  // namespace

void Adapter::store(const Chunk& chunk, std::span<const float> values) {
    const TensorSlice& slice = chunk.slice;
    expect_finite(slice.name, values);
    const std::string name = whole_tensor_of(slice.name);
    Matrix& matrix = matrices_[name];
    matrix.shape = slice.shape;
    if (name != slice.name)
        matrix.shape = {spec_.config.decoder.experts->count, (name.ends_with("gate_up_proj") ? 2 : 1) * slice.shape[0],
                        slice.shape[1]};
    matrix.values.resize(TensorSlice(name, matrix.shape).size());
    float* whole = matrix.values.data() + row_in_stack(slice) * slice.whole_columns();
    chunk.for_each_run(
        [&](int64_t first, Extent part) { std::copy_n(&values[part.first], part.count, whole + first); });
}

// The update is summed before it is added, or each of its r terms would be rounded to the weight's precision.
void Adapter::merge_into(const Chunk& chunk, std::span<float> values) const {
    const std::string module = lora_module_of(chunk.slice.name);
    if (!spec_.tuning.adapted.contains(module) || chunk.slice.shape.size() < 2) return;
    const float* a = matrices_.at(lora_a(module)).values.data();
    const Matrix& b = matrices_.at(lora_b(module));
    const int64_t rank = b.shape.back();
    const int64_t outputs = b.shape.end()[-2];  // of one expert
    const int64_t inputs = chunk.slice.shape.back();
    const int64_t first_row = row_in_stack(chunk.slice);
    const float scale = spec_.tuning.adapter_scale(module);
    chunk.for_each_run([&](int64_t first, Extent part) {
        const int64_t end_row = divide_up(first + part.count, inputs);
#pragma omp parallel for
        for (int64_t row = first / inputs; row < end_row; row++) {
            const Extent columns = Extent{first, part.count}.within({row * inputs, inputs});
            std::vector<float> sums(columns.count);
            for (int64_t inner = 0; inner < rank; inner++) {
                const float factor = b.values[(first_row + row) * rank + inner];
                const float* a_row = a + ((first_row + row) / outputs * rank + inner) * inputs + columns.first;
#pragma omp simd
                for (int64_t i = 0; i < columns.count; i++) sums[i] += factor * a_row[i];
            }
            float* weights = &values[part.first + row * inputs + columns.first - first];
            for (int64_t i = 0; i < columns.count; i++) weights[i] += scale * sums[i];
        }
    });
}

std::string Adapter::name_in_peft(const std::string& tensor) const {
    const std::string prefix = "base_model.model.";
    const std::string module = module_of(module_of(tensor));
    if (!is_adapter(tensor) || stack_of(module).empty()) return prefix + tensor;
    const std::string experts = module_of(module);
    const bool is_inner = module.ends_with("gate_up_proj") && spec_.tuning.adapted.contains(experts + ".down_proj");
    return prefix + experts + (is_inner ? ".base_layer" : "") + tensor.substr(module.size());
}

Json Adapter::config(const std::string& base) const {
    const Tuning& tuning = spec_.tuning;
    ModuleNames modules;
    ModuleNames parameters;
    for (const TensorSlice& tensor : all_tensors(spec_)) {
        const std::string name = whole_tensor_of(tensor.name);
        parameters.insert(name);
        modules.insert(module_of(name));
        // PEFT takes these endings to mean the experts too.
        for (const char* part : {".0.gate_proj", ".0.up_proj", ".0.down_proj"}) {
            if (!stack_of(name).empty()) modules.insert(module_of(name) + part);
        }
    }
    ModuleNames target_modules;
    ModuleNames target_parameters;
    for (const std::string& module : tuning.adapted)
        parameter_of(module).empty() ? target_modules.insert(module) : target_parameters.insert(parameter_of(module));
    Json config{{"peft_type", "LORA"},
                {"task_type", "CAUSAL_LM"},
                {"base_model_name_or_path", base.empty() ? Json() : Json(base)},
                {"r", tuning.usual.rank},
                {"lora_alpha", json_number(tuning.usual.alpha)},
                {"lora_dropout", 0.0},
                {"bias", "none"},
                {"target_modules", shortest_endings(target_modules, modules)},
                {"inference_mode", true}};
    if (!target_parameters.empty()) config["target_parameters"] = shortest_endings(target_parameters, parameters);
    if (tuning.rslora) config["use_rslora"] = true;
    for (const auto& [module, size] : tuning.exceptions) {
        const std::string target = "^" + (parameter_of(module).empty() ? module : parameter_of(module));
        config["rank_pattern"][target] = size.rank;
        config["alpha_pattern"][target] = json_number(size.alpha);
    }
    if (tuning.unfrozen.empty()) return config;

    ModuleNames saved;
    for (const std::string& tensor : tuning.unfrozen) saved.insert(module_of(tensor));
    for (const std::string& module : ModuleNames(saved))  // PEFT saves a module with all that is in it
        std::erase_if(saved, [&](const std::string& inner) { return inner.starts_with(module + "."); });
    if (saves_tied_table()) {
        saved.insert("lm_head");
        config["ensure_weight_tying"] = true;
    }
    config["modules_to_save"] = shortest_endings(saved, modules);
    return config;
}

bool Adapter::saves_tied_table() const {
    return spec_.config.decoder.tied && matrices_.contains(spec_.config.decoder_prefix() + ".embed_tokens.weight");
}

void Adapter::write(const fs::path& folder, const std::string& base) const {
    fs::create_directories(folder);
    std::map<std::string, const Matrix*> all;
    for (const auto& [name, matrix] : matrices_) all[name] = &matrix;
    if (saves_tied_table()) all["lm_head.weight"] = all.at(spec_.config.decoder_prefix() + ".embed_tokens.weight");

    SafetensorsFile::Tensors tensors;
    for (const auto& [name, matrix] : all) {
        std::vector<int64_t> shape = matrix->shape;
        if (is_adapter(name) && shape.size() == 3) {
            shape = name.ends_with("lora_A.weight") ? std::vector{shape[0] * shape[1], shape[2]}
                                                    : std::vector{shape[1], shape[2] * shape[0]};
        }
        tensors[name_in_peft(name)] = {"F32", shape};
    }
    const SafetensorsFile file = SafetensorsFile::create(folder / "adapter_model.safetensors", tensors);
    for (const auto& [name, matrix] : all) {
        const bool interleaves = name.ends_with("lora_B.weight") && matrix->shape.size() == 3;
        std::vector<float> interleaved(interleaves ? matrix->values.size() : 0);
        for (int64_t i = 0; i < std::ssize(interleaved); i++)
            interleaved[place_in_peft_b(matrix->shape, i)] = matrix->values[i];
        file.write(name_in_peft(name), 0, interleaves ? interleaved : matrix->values);
    }
    write_json(folder / "adapter_config.json", config(base));
}

}  // namespace titanite
