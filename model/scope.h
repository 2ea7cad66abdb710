// Where a layer declares its parameters: under a name in the checkpoint, on behalf of a block.
#pragma once

#include <string>

#include "parallel/block.h"

namespace titanite {

// For a parameter that only some layers have, such as a bias. Kernels take an absent tensor in its place.
inline Tensor weight_of(const Param* param) { return param != nullptr ? param->weight() : Tensor(); }
inline Tensor gradient_of(const Param* param) { return param != nullptr ? param->gradient() : Tensor(); }

class Scope {
public:
    // What a tower's blocks have in common. Random weights start with this `deviation`.
    struct Site {
        Parameters& parameters;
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
    Piece weight(std::vector<int64_t> shape) const { return {name_ + ".weight", std::move(shape)}; }

    Piece bias(int64_t size) const { return {name_ + ".bias", {size}}; }

    Mesh& mesh() const { return site_.parameters.mesh(); }
    Group& tp() const { return site_.tp; }

    // For declaring a parameter of which each member of the group has its own part. Others are whole on every rank.
    Scope split() const { return split(tp()); }
    Scope split(const Group& group) const {
        Scope scope = *this;
        scope.parts_ = group.size();
        return scope;
    }

    const Param& random(std::vector<Piece> pieces) const { return add(std::move(pieces), {0, site_.deviation}); }
    const Param& zeros(std::vector<Piece> pieces) const { return add(std::move(pieces), {0, 0}); }
    const Param& ones(int64_t size) const { return add({weight({size})}, {1, 0}); }

    // A copy of the embedding's table, of which this rank has some rows.
    const Param& borrow(const Param& table, Extent rows) const {
        const Piece whole(table.pieces[0].name, table.pieces[0].shape);
        return block_.use(site_.parameters.borrow(block_.name(), table, whole.only_rows(rows)));
    }

private:
    const Param& add(std::vector<Piece> pieces, Init init) const {
        return block_.use(site_.parameters.add(block_.name(), std::move(pieces), init, site_.tower, parts_));
    }

    Site site_;
    Block& block_;
    std::string name_;
    int parts_ = 1;
};

}  // namespace titanite
