// Which of a model's tensors a run trains, how fast, and which products get a LoRA adapter.
#pragma once

#include <array>
#include <set>
#include <string>

namespace titanite {

// Every tensor is in one part, but for a tied table, which is the embedding and the head.
enum class ModelPart { vision, merger, embedding, decoder, router, head };
constexpr std::array<ModelPart, 6> all_parts{ModelPart::vision,  ModelPart::merger, ModelPart::embedding,
                                             ModelPart::decoder, ModelPart::router, ModelPart::head};

inline const char* name_of(ModelPart part) {
    return std::array{"vision", "merger", "embedding", "decoder", "router", "head"}[static_cast<int>(part)];
}

// By a tensor's name in the checkpoint. An adapter is in the part of its product.
inline ModelPart part_of(const std::string& tensor) {
    if (tensor.starts_with("model.visual."))
        return tensor.find("merger") != tensor.npos ? ModelPart::merger : ModelPart::vision;
    if (tensor.ends_with(".embed_tokens.weight")) return ModelPart::embedding;
    if (tensor.ends_with(".mlp.gate.weight")) return ModelPart::router;
    return tensor.starts_with("lm_head.") ? ModelPart::head : ModelPart::decoder;
}

// A product's module is its matrix's name without ".weight". Its adapter is two tensors, named as in PEFT.
inline std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }
inline std::string lora_a(const std::string& module) { return module + ".lora_A.weight"; }
inline std::string lora_b(const std::string& module) { return module + ".lora_B.weight"; }
inline bool is_adapter(const std::string& tensor) { return tensor.find(".lora_") != tensor.npos; }

struct Tuning {
    std::array<bool, all_parts.size()> frozen{};
    std::array<double, all_parts.size()> lr_scales{1, 1, 1, 1, 1, 1};

    // With adapters, nothing else is trained.
    std::set<std::string> adapted;  // modules
    int64_t rank = 0;
    double alpha = 0;

    bool fp8 = false;  // in the dense matmuls of the part `decoder`

    float adapter_scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
    double lr_scale(const std::string& tensor) const { return lr_scales[static_cast<int>(part_of(tensor))]; }
    bool trains(const std::string& tensor) const {
        return adapted.empty() ? !frozen[static_cast<int>(part_of(tensor))] : is_adapter(tensor);
    }
};

}  // namespace titanite
