// Where a layer declares its parameters: under a name in the checkpoint, on behalf of a block.
#pragma once

#include <string>

#include "parallel/block.h"

namespace titanite {

// For a parameter that only some layers have, such as a bias. Kernels take an absent tensor in its place.
inline Tensor weight_of(const Param* param) { return param != nullptr ? param->weight() : Tensor(); }
inline Tensor gradient_of(const Param* param) { return param != nullptr ? param->gradient() : Tensor(); }

// This rank's part of a width that the group splits. The cuts fall on multiples of 8 where they can, as a GPU likes.
inline Extent share_of(int64_t width, const Group& group) {
    const int64_t unit = width % 8 == 0 && width / 8 >= group.size() ? 8 : 1;
    return Cuts::even(width / unit, group.size())[group.index()].times(unit);
}

class Scope {
public:
    // Random weights start with this `deviation`.
    struct Tower {
        Parameters& parameters;
        float deviation;
        Group& tp;
    };

    Scope(const Tower& tower, Block& block) : tower_(tower), block_(block), name_(block.name()) {}

    // (scope / "mlp").name() is "model.layers.0.mlp".
    Scope operator/(const std::string& child) const { return at(name_ + "." + child); }
    Scope at(std::string name) const {
        Scope scope = *this;
        scope.name_ = std::move(name);
        return scope;
    }

    const std::string& name() const { return name_; }
    Piece weight(std::vector<int64_t> shape) const { return {name_ + ".weight", std::move(shape)}; }

    Piece bias(int64_t size) const { return {name_ + ".bias", {size}}; }

    Mesh& mesh() const { return tower_.parameters.mesh(); }
    Group& tp() const { return tower_.tp; }

    // For declaring a parameter of which each member of the group has its own part. Others are whole on every rank.
    Scope split() const { return split(tp()); }
    Scope split(const Group& group) const {
        Scope scope = *this;
        scope.parts_ = group.size();
        return scope;
    }

    const Param& random(std::vector<Piece> pieces) const { return add(std::move(pieces), {0, tower_.deviation}); }
    const Param& zeros(std::vector<Piece> pieces) const { return add(std::move(pieces), {0, 0}); }
    const Param& ones(int64_t size) const { return add({weight({size})}, {1, 0}); }

private:
    const Param& add(std::vector<Piece> pieces, Init init) const {
        return block_.use(tower_.parameters.add(block_.name(), std::move(pieces), init, parts_));
    }

    Tower tower_;
    Block& block_;
    std::string name_;
    int parts_ = 1;
};

}  // namespace titanite
