// Where a layer declares its parameters: under a name in the checkpoint, on behalf of a block. It does the job
// of nn.Module's registering of parameters, and gives them the names of transformers' state_dict.
#pragma once

#include <string>

#include "model/config/tuning.h"
#include "parallel/block.h"

namespace titanite {

// For a parameter that only some layers have, such as a bias. Kernels take an absent tensor in its place.
inline Tensor weight_of(const Param* param) { return param != nullptr ? param->weight() : Tensor(); }

// For a kernel that makes a vector's gradient on its way to dx. If the vector is frozen, that is thrown away.
inline Tensor gradient_of(const Pass& pass, const Param* param) {
    if (param == nullptr) return {};
    return param->learns() ? param->gradient() : pass.device.zeros(DType::fp32, param->rows, param->columns);
}

class Scope {
public:
    // What a tower's blocks have in common. Random weights start with this `deviation`.
    struct Site {
        Parameters& parameters;
        const Tuning& tuning;
        Tower tower;
        Group& tp;
        float deviation;
    };

    Scope(const Site& site, Block& block) : site_(site), block_(block), name_(block.name()) {}

    // (scope / "mlp").name() is "model.layers.0.mlp".
    Scope operator/(const std::string& child) const { return at(name_ + "." + child); }
    Scope at(std::string name) const {
        Scope scope = *this;
        scope.name_ = std::move(name);
        return scope;
    }

    const std::string& name() const { return name_; }
    TensorSlice weight(std::vector<int64_t> shape) const { return {name_ + ".weight", std::move(shape)}; }

    TensorSlice bias(int64_t size) const { return {name_ + ".bias", {size}}; }

    Mesh& mesh() const { return site_.parameters.mesh(); }
    Group& tp() const { return site_.tp; }
    const Tuning& tuning() const { return site_.tuning; }

    // For declaring a parameter that tensor or expert parallelism splits: each member of the group has its own part.
    Scope split() const { return split(tp()); }
    Scope split(const Group& group) const {
        Scope scope = *this;
        scope.parts_ = group.size();
        return scope;
    }

    // Each declares a parameter, and is named for the values that it starts with from scratch.
    const Param& random(std::vector<TensorSlice> slices) const { return add(std::move(slices), {0, site_.deviation}); }
    const Param& uniform(std::vector<TensorSlice> slices, float bound) const {
        return add(std::move(slices), {.bound = bound});
    }
    const Param& zeros(std::vector<TensorSlice> slices) const { return add(std::move(slices), {0, 0}); }
    const Param& ones(int64_t size) const { return add({weight({size})}, {1, 0}); }

    // A copy of the embedding's table, of which this rank has some rows.
    const Param& borrow(const Param& table, Extent rows) const {
        const TensorSlice whole(table.slices[0].name, table.slices[0].shape);
        return block_.use(site_.parameters.borrow(block_.name(), table, whole.only_rows(rows)));
    }

    // With any other first values.
    const Param& add(std::vector<TensorSlice> slices, Init init) const {
        const std::string& tensor = slices[0].name;
        const Learning learning{tuning().trains(tensor), tuning().lr_scale(tensor),
                                tuning().quantizes(tensor, slices[0].shape.size()), muon_matrices(slices[0])};
        if (!tuning().unfrozen.empty()) check_alike(slices);
        return block_.use(site_.parameters.add(block_.name(), std::move(slices), init, learning, site_.tower, parts_));
    }

private:
    // A stack has a matrix for each expert, or a gate's and an up's. TP cuts an MLP by its width, and a token mixer
    // between its heads.
    MuonMatrices muon_matrices(const TensorSlice& tensor) const {
        const std::string& name = tensor.name;
        if (!tuning().gives_to_muon(name, tensor.shape.size())) return {};
        if (tensor.shape.size() == 3) return {tensor.shape[0] * (name.ends_with("gate_up_proj") ? 2 : 1)};
        if (parts_ == 1 || !stack_of(name).empty()) return {1};
        return {1, name.find(".mlp.") != name.npos ? TpCut::by_shares : TpCut::evenly};
    }

    void check_alike(const std::vector<TensorSlice>& slices) const {
        if (!site_.parameters.is_trained() && tuning().quantize == Quantize::none) return;
        for (const TensorSlice& slice : slices) {
            if (tuning().trains(slice.name) == tuning().trains(slices[0].name)) continue;
            throw InputError(
                "--adapter: {} and {} are one matrix here, so for training or --quantize its modules_to_save must have "
                "both or neither",
                slices[0].name, slice.name);
        }
    }

    Site site_;
    Block& block_;
    std::string name_;
    int parts_ = 1;
};

}  // namespace titanite
