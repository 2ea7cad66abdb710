#include "model/io/peft_adapter.h"

#include <fmt/ranges.h>

#include "model/io/peft_config.h"

namespace titanite {
namespace {

const std::string head_matrix = "lm_head.weight";

SafetensorsFile open_adapter_file(const fs::path& folder) {
    const PeftConfig config(folder);  // what is wrong there says more than a missing file would
    if (!fs::exists(folder / "adapter_model.safetensors") && fs::exists(folder / "adapter_model.bin")) {
        throw InputError(
            "{}: its weights are a PyTorch pickle. Load it in PEFT and call save_pretrained, which writes safetensors",
            folder.string());
    }
    return SafetensorsFile::open(folder / "adapter_model.safetensors");
}

bool cut_out(std::string& text, const std::string& part) {
    const size_t at = text.find(part);
    if (at != text.npos) text.erase(at, part.size());
    return at != text.npos;
}

}  // namespace

// Finds each of the file's tensors its place in the model.
class PeftAdapter::Reader {
public:
    Reader(PeftAdapter& adapter, const fs::path& folder, ModelSpec model)
        : adapter_(adapter), tuning_(adapter.tuning_), config_(folder), prefix_(model.config.decoder_prefix()) {
        const bool is_tied = std::exchange(model.config.decoder.tied, false);
        model.expert_layout = ExpertLayout::fused;
        for (const TensorSlice& tensor : all_tensors(model)) tensors_.emplace(tensor.name, tensor);
        tuning_.usual = config_.usual();
        tuning_.rslora = config_.settings().get("use_rslora", false);
        adapter.dropout_ = config_.settings().get("lora_dropout", 0.0);

        for (const auto& [key, stored] : adapter.file_.tensors()) {
            if (!stored.is_float()) refuse(key, fmt::format("is {}, and must be F32, BF16 or F16", stored.dtype));
            if (key.ends_with(".lora_A.weight") || key.ends_with(".lora_B.weight")) {
                add_adapter(key);
            } else if (is_adapter(key)) {
                refuse(key, "is of a kind that titanite cannot apply. It adapts linear layers, routers and experts");
            } else {
                add_whole(key);
            }
        }
        for (const auto& [stack, experts] : separate_) join_experts(stack, experts);
        if (tuning_.adapted.empty()) throw InputError("{}: it has no LoRA matrices", adapter.path().string());
        if (is_tied) settle_tie();
    }

private:
    // A pair of matrices on one expert's gate_proj, up_proj or down_proj, as transformers 4 allowed.
    struct Separate {
        std::string module;  // as the file has it
        int64_t expert;
        int64_t part;  // 1 for up_proj
        LoraSize size;
    };

    [[noreturn]] void refuse(const std::string& key, const std::string& why) const {
        throw InputError("{}: tensor {:.200} {}", adapter_.path().string(), key, why);
    }

    const std::vector<int64_t>& shape_in_file(const std::string& key) const {
        if (!adapter_.file_.tensors().contains(key)) refuse(key, "is missing");
        return adapter_.file_.tensors().at(key).shape;
    }

    void expect_shape(const std::string& key, const std::vector<int64_t>& shape) const {
        if (shape_in_file(key) == shape) return;
        refuse(key,
               fmt::format(
                   "has shape {}, but the model and adapter_config.json call for {}. Is the adapter for another model?",
                   shape_in_file(key), shape));
    }

    // As transformers' model named it.
    static std::string without_wrappers(std::string key) {
        if (key.starts_with("base_model.model.")) cut_out(key, "base_model.model.");
        for (const char* wrapper : {".base_layer", ".modules_to_save", ".original_module"}) cut_out(key, wrapper);
        return key;
    }

    // An adapter may have been trained on the text model alone.
    std::string our_name(const std::string& key) const {
        const std::string name = without_wrappers(key);
        const bool is_short =
            name.starts_with("model.") && !name.starts_with(prefix_) && !name.starts_with("model.visual.");
        return is_short ? prefix_ + name.substr(name.find('.')) : name;
    }

    const TensorSlice& tensor_for(const std::string& key, const std::string& name) const {
        if (!tensors_.contains(name)) refuse(key, "has no place in the model. Is the adapter for another one?");
        return tensors_.at(name);
    }

    // For a name such as "….experts.7.up_proj".
    Separate find_expert(const std::string& key, const std::string& name, const TensorSlice& stack) const {
        const int64_t expert = expert_of(name);
        if (expert < 0 || expert >= stack.shape[0] ||
            std::ranges::none_of(std::array{".gate_proj", ".up_proj", ".down_proj"},
                                 [&](const char* end) { return name.ends_with(end); }))
            refuse(key, "has no place in the model. Is the adapter for another one?");
        return {module_of(module_of(key)), expert, name.ends_with(".up_proj") ? 1 : 0};
    }

    static int64_t parts_in(const TensorSlice& stack) { return stack.name.ends_with("gate_up_proj") ? 2 : 1; }

    void add_adapter(const std::string& key) {
        const std::string stored = module_of(module_of(key));
        const std::string a = lora_a(stored);
        const std::string b = lora_b(stored);
        if (shape_in_file(a).size() != 2 || shape_in_file(b).size() != 2)
            refuse(key, "adapts a convolution, which titanite cannot apply");
        if (key != a) return;

        std::string name = our_name(stored);
        std::string target = without_wrappers(stored);  // as the config's patterns see it
        if (!stack_of(name).empty()) {
            const TensorSlice& stack = tensor_for(key, stack_of(name));
            Separate& one = separate_[stack.name].emplace_back(find_expert(key, name, stack));
            one.size = config_.size_of(target);
            expect_shape(a, {one.size.rank, stack.shape[2]});
            return expect_shape(b, {stack.shape[1] / parts_in(stack), one.size.rank});
        }
        std::string parameter = ".weight";
        if (name.ends_with(".experts")) {  // its name does not say which of the two it adapts
            const std::vector<int64_t>& down = tensor_for(key, name + ".down_proj").shape;
            const bool is_down =
                !stored.ends_with(".base_layer") && shape_in_file(b)[0] == down[1] && shape_in_file(a)[1] == down[2];
            parameter = is_down ? ".down_proj" : ".gate_up_proj";
        }
        const TensorSlice& weight = tensor_for(key, name + parameter);
        if (!is_linear(weight)) refuse(key, "is not on a linear layer, so titanite cannot apply it");
        const bool is_stack = weight.shape.size() == 3;
        if (is_stack || (part_of(weight.name) == ModelPart::router && config_.settings().has("target_parameters")))
            target += parameter;
        if (!is_stack && part_of(weight.name) != ModelPart::router && config_.rules_out(target))
            refuse(key,
                   "is on a module that adapter_config.json leaves out, so PEFT would not apply it; make them agree");
        const LoraSize size = config_.size_of(target);
        const int64_t inner = (is_stack ? weight.shape[0] : 1) * size.rank;
        expect_shape(a, {inner, weight.shape.back()});
        expect_shape(b, {weight.shape[is_stack ? 1 : 0], inner});

        const std::string module = lora_module_of(weight.name);
        adapt(module, size, key);
        adapter_.sources_[lora_a(module)] = {{a}};
        adapter_.sources_[lora_b(module)] = {{.key = b, .interleaves_experts = is_stack}};
    }

    void adapt(const std::string& module, LoraSize size, const std::string& key) {
        if (!tuning_.adapted.insert(module).second) refuse(key, "is a second adapter on " + module);
        if (size != tuning_.usual) tuning_.exceptions[module] = size;
    }

    // gate_proj's and up_proj's become one of twice the rank, whose b is block-diagonal. What is missing is zeros.
    void join_experts(const std::string& module, const std::vector<Separate>& experts) {
        const TensorSlice& stack = tensors_.at(module);
        int64_t each = 0;
        for (const Separate& one : experts) each = std::max(each, one.size.rank);
        LoraSize joined{parts_in(stack) * each, 1};
        joined.alpha = tuning_.scale_of(experts[0].size) / tuning_.scale_of(joined);
        adapt(module, joined, lora_a(experts[0].module));
        for (const auto& [stored, expert, part, size] : experts) {
            adapter_.sources_[lora_a(module)].push_back({lora_a(stored), expert * joined.rank + part * each});
            adapter_.sources_[lora_b(module)].push_back(
                {lora_b(stored), expert * stack.shape[1] + part * stack.shape[1] / 2, part * each,
                 static_cast<float>(tuning_.scale_of(size) / tuning_.scale_of(joined))});
        }
    }

    void add_whole(const std::string& key) {
        const std::string name = our_name(key);
        const TensorSlice& tensor = tensor_for(key, name);
        expect_shape(key, tensor.shape);
        const bool is_original = key.find(".original_module.") != key.npos;
        if (is_original || !config_.saves(without_wrappers(key))) {
            adapter_.copies_[key] = name;
            return;
        }
        tuning_.unfrozen.insert(name);
        adapter_.sources_[name] = {{key}};
    }

    // PEFT gives the embedding and the head each their own copy or adapter, unless it is told to keep them one.
    void settle_tie() {
        const std::string table = prefix_ + ".embed_tokens.weight";
        const bool is_saved = tuning_.unfrozen.contains(table) || tuning_.unfrozen.contains(head_matrix);
        if (!config_.settings().get("ensure_weight_tying", false)) {
            tuning_.unties = is_saved || tuning_.adapted.contains("lm_head");
            return;
        }
        if (tuning_.adapted.contains("lm_head"))
            throw InputError("{}: titanite cannot tie the head's adapter to the embedding",
                             config_.settings().place("ensure_weight_tying"));
        if (!is_saved) return;
        if (!tuning_.unfrozen.contains(table)) adapter_.sources_[table] = adapter_.sources_.at(head_matrix);
        tuning_.unfrozen.insert(table);
        tuning_.unfrozen.erase(head_matrix);
        std::erase_if(adapter_.copies_,
                      [&](const auto& copy) { return copy.second == table || copy.second == head_matrix; });
    }

    PeftAdapter& adapter_;
    Tuning& tuning_;
    PeftConfig config_;
    std::string prefix_;
    std::map<std::string, TensorSlice> tensors_;
    std::map<std::string, std::vector<Separate>> separate_;  // by their stack
};

PeftAdapter::PeftAdapter(const fs::path& folder, ModelSpec model) : file_(open_adapter_file(folder)) {
    const Reader reader(*this, folder, std::move(model));
}

std::vector<float> PeftAdapter::assemble(const TensorSlice& slice) const {
    std::vector<float> whole(slice.whole_size());
    const int64_t width = slice.whole_columns();
    for (const auto& [key, first_row, first_column, factor, interleaves_experts] : sources_.at(slice.name)) {
        const StoredTensor& stored = file_.tensors().at(key);
        std::vector<float> values(stored.size());
        file_.read(key, 0, values);
        const int64_t columns = stored.shape[1];
        for (int64_t i = 0; i < std::ssize(values); i++) {
            if (interleaves_experts) {
                whole[i] = values[place_in_peft_b(slice.shape, i)];
            } else {
                whole[(first_row + i / columns) * width + first_column + i % columns] = factor * values[i];
            }
        }
    }
    return whole;
}

void PeftAdapter::read(const Chunk& chunk, std::span<float> values) const {
    const TensorSlice& slice = chunk.slice;
    if (is_adapter(slice.name) && assembled_.first != slice.name) assembled_ = {slice.name, assemble(slice)};
    chunk.for_each_run([&](int64_t first, Extent part) {
        if (is_adapter(slice.name)) {
            std::copy_n(&assembled_.second[first], part.count, &values[part.first]);
        } else {
            file_.read(sources_.at(whole_tensor_of(slice.name))[0].key,
                       row_in_stack(slice) * slice.whole_columns() + first, values.subspan(part.first, part.count));
        }
    });
    if (!all_finite(values))
        throw InputError("{}: {} is not finite, so the adapter is damaged", path().string(), slice.name);
}

void PeftAdapter::check_copies(
    const std::function<void(const std::string&, int64_t, std::span<float>)>& read_base) const {
    constexpr int64_t at_once = 1 << 18;
    for (const auto& [key, name] : copies_) {
        const StoredTensor& stored = file_.tensors().at(key);
        for (int64_t first = 0; first < stored.size(); first += at_once) {
            std::vector<float> copy(std::min(at_once, stored.size() - first));
            std::vector<float> base(copy.size());
            file_.read(key, first, copy);
            read_base(name, first, base);
            const auto is_base_in = [&](const std::string& loaded_as) {  // the type in which PEFT had the model
                std::vector<float> rounded = base;
                for (const std::string& type : {loaded_as, stored.dtype}) round_as_stored(type, rounded);
                return copy == rounded;
            };
            if (is_base_in("F32") || is_base_in("F16") || is_base_in("BF16")) continue;
            throw InputError(
                "{}: tensor {} differs from the model's {}, and is not among modules_to_save. Is the adapter for "
                "another model?",
                path().string(), key, name);
        }
    }
}

}  // namespace titanite
