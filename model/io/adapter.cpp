#include "model/io/adapter.h"

#include "core/json.h"

namespace titanite {

void Adapter::store(const Chunk& chunk, std::span<const float> values) {
    expect_finite(chunk.piece.name, values);
    Matrix& matrix = matrices_[chunk.piece.name];
    matrix.shape = chunk.piece.shape;
    matrix.values.resize(chunk.piece.whole_size());
    float* whole = matrix.values.data();
    chunk.for_each_run(
        [&](int64_t first, Extent part) { std::copy_n(&values[part.first], part.count, whole + first); });
}

// The update is summed before it is added, or each of its r terms would be rounded to the weight's precision.
void Adapter::merge_into(const Chunk& chunk, std::span<float> values) const {
    const std::string module = module_of(chunk.piece.name);
    if (!spec_.tuning.adapted.contains(module) || chunk.piece.shape.size() != 2) return;
    const float* a = matrices_.at(lora_a(module)).values.data();
    const float* b = matrices_.at(lora_b(module)).values.data();
    const int64_t rank = spec_.tuning.rank;
    const int64_t inputs = chunk.piece.shape[1];
    const float scale = spec_.tuning.adapter_scale();
    chunk.for_each_run([&](int64_t first, Extent part) {
        const int64_t end_row = divide_up(first + part.count, inputs);
#pragma omp parallel for
        for (int64_t row = first / inputs; row < end_row; row++) {
            const Extent columns = Extent{first, part.count}.within({row * inputs, inputs});
            std::vector<float> sums(columns.count);
            for (int64_t inner = 0; inner < rank; inner++) {
                const float factor = b[row * rank + inner];
                const float* a_row = a + inner * inputs + columns.first;
#pragma omp simd
                for (int64_t i = 0; i < columns.count; i++) sums[i] += factor * a_row[i];
            }
            float* weights = &values[part.first + row * inputs + columns.first - first];
            for (int64_t i = 0; i < columns.count; i++) weights[i] += scale * sums[i];
        }
    });
}

// PEFT matches the ends of names. Each module gets the shortest ending that takes no module without an adapter.
std::vector<std::string> Adapter::target_modules() const {
    std::vector<std::string> others;
    for (const Piece& tensor : all_tensors(spec_)) {
        if (!spec_.tuning.adapted.contains(module_of(tensor.name))) others.push_back("." + module_of(tensor.name));
    }
    std::set<std::string> endings;
    for (const std::string& module : spec_.tuning.adapted) {
        const std::string dotted = "." + module;
        size_t dot = dotted.rfind('.');
        const auto is_taken = [&](const std::string& other) { return other.ends_with(&dotted[dot]); };
        while (dot > 0 && std::any_of(others.begin(), others.end(), is_taken)) dot = dotted.rfind('.', dot - 1);
        endings.insert(dotted.substr(dot + 1));
    }
    return {endings.begin(), endings.end()};
}

void Adapter::write(const fs::path& folder, const std::string& base) const {
    fs::create_directories(folder);
    const std::string prefix = "base_model.model.";
    SafetensorsFile::Tensors tensors;
    for (const auto& [name, matrix] : matrices_) tensors[prefix + name] = {"F32", matrix.shape};
    const SafetensorsFile file = SafetensorsFile::create(folder / "adapter_model.safetensors", tensors);
    for (const auto& [name, matrix] : matrices_) file.write(prefix + name, 0, matrix.values);

    const double alpha = spec_.tuning.alpha;
    const auto whole_alpha = static_cast<int64_t>(alpha);  // some readers insist on an integer
    write_json(folder / "adapter_config.json",
               {{"peft_type", "LORA"},
                {"task_type", "CAUSAL_LM"},
                {"base_model_name_or_path", base.empty() ? Json() : Json(base)},
                {"r", spec_.tuning.rank},
                {"lora_alpha", static_cast<double>(whole_alpha) == alpha ? Json(whole_alpha) : Json(alpha)},
                {"lora_dropout", 0.0},
                {"bias", "none"},
                {"target_modules", target_modules()},
                {"inference_mode", true}});
}

}  // namespace titanite
