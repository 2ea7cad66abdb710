// Which of a model's tensors a run trains, how fast, which matmuls get a LoRA adapter, and what is quantized.
#pragma once

#include <array>
#include <cmath>
#include <map>
#include <set>
#include <string>

#include "parallel/optim/options.h"

namespace titanite {

// Every tensor is in one part, but for a tied table, which is the embedding and the head.
enum class ModelPart { vision, merger, embedding, decoder, router, head };
constexpr std::array<ModelPart, 6> all_parts{ModelPart::vision,  ModelPart::merger, ModelPart::embedding,
                                             ModelPart::decoder, ModelPart::router, ModelPart::head};

inline const char* name_of(ModelPart part) {
    return std::array{"vision", "merger", "embedding", "decoder", "router", "head"}[static_cast<int>(part)];
}

// By a tensor's name in the checkpoint. An adapter is in the part of its matmul.
inline ModelPart part_of(const std::string& tensor) {
    if (tensor.starts_with("model.visual."))
        return tensor.find("merger") != tensor.npos ? ModelPart::merger : ModelPart::vision;
    if (tensor.ends_with(".embed_tokens.weight")) return ModelPart::embedding;
    if (tensor.find(".mlp.gate.") != tensor.npos) return ModelPart::router;
    return tensor.starts_with("lm_head.") ? ModelPart::head : ModelPart::decoder;
}

// A linear layer's module is its matrix's name without ".weight". Its adapter is two tensors, named as in PEFT.
inline std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }
inline std::string lora_a(const std::string& module) { return module + ".lora_A.weight"; }
inline std::string lora_b(const std::string& module) { return module + ".lora_B.weight"; }
inline bool is_adapter(const std::string& tensor) { return tensor.find(".lora_") != tensor.npos; }

// However a checkpoint stores the experts, PEFT sees two stacks of matrices in each layer: "….experts.gate_up_proj" and
// "….experts.down_proj". This is the one that a tensor is, or is in; empty for any other tensor.
inline std::string stack_of(const std::string& tensor) {
    const size_t at = tensor.find(".experts.");
    if (at == tensor.npos || is_adapter(tensor)) return "";
    return tensor.substr(0, at) +
           (tensor.find("down_proj", at) != tensor.npos ? ".experts.down_proj" : ".experts.gate_up_proj");
}
inline std::string whole_tensor_of(const std::string& tensor) {
    return stack_of(tensor).empty() ? tensor : stack_of(tensor);
}
// A stack counts as a module, with an adapter for each expert.
inline std::string lora_module_of(const std::string& tensor) {
    return stack_of(tensor).empty() ? module_of(tensor) : stack_of(tensor);
}

struct LoraSize {
    int64_t rank = 0;
    double alpha = 0;

    bool operator==(const LoraSize&) const = default;
};

enum class Quantize { none, nf4 };

struct Tuning {
    std::array<bool, all_parts.size()> frozen{};
    std::array<double, all_parts.size()> lr_scales{1, 1, 1, 1, 1, 1};
    Quantize quantize = Quantize::none;
    bool fp8 = false;  // in the dense matmuls of the part `decoder`
    OptimizerKind optimizer = OptimizerKind::adamw;

    // With adapters, nothing else is trained but what is unfrozen.
    std::set<std::string> adapted;   // modules
    std::set<std::string> unfrozen;  // whole tensors
    LoraSize usual;
    std::map<std::string, LoraSize> exceptions;  // by module
    bool rslora = false;                         // the scale is alpha / √rank
    bool unties = false;  // the head starts as a copy of the embedding to which the checkpoint ties it

    LoraSize lora_of(const std::string& module) const {
        return exceptions.contains(module) ? exceptions.at(module) : usual;
    }
    double scale_of(LoraSize size) const {
        return size.alpha / (rslora ? std::sqrt(size.rank) : static_cast<double>(size.rank));
    }
    float adapter_scale(const std::string& module) const { return static_cast<float>(scale_of(lora_of(module))); }
    double lr_scale(const std::string& tensor) const { return lr_scales[static_cast<int>(part_of(tensor))]; }

    bool trains(const std::string& tensor) const {
        if (adapted.empty()) return !frozen[static_cast<int>(part_of(tensor))];
        return is_adapter(tensor) || (!unfrozen.empty() && unfrozen.contains(whole_tensor_of(tensor)));
    }

    // Muon takes the trained matrices of the decoder's linear layers, and their adapters.
    bool gives_to_muon(const std::string& tensor, size_t dimensions) const {
        return optimizer == OptimizerKind::muon && part_of(tensor) == ModelPart::decoder && trains(tensor) &&
               (dimensions == 2 || tensor.find(".experts.") != tensor.npos);
    }

    // The frozen matrices of the decoder's layers.
    bool quantizes(const std::string& tensor, size_t dimensions) const {
        return quantize != Quantize::none && part_of(tensor) == ModelPart::decoder && !trains(tensor) &&
               (dimensions == 2 || !stack_of(tensor).empty());
    }
};

}  // namespace titanite
