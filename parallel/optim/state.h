// What an optimizer keeps from one step to the next, by name. Checkpoints, offloading and the count of memory go by
// these lists, and know nothing of the rule that fills them.
#pragma once

#include "parallel/param.h"

namespace titanite {

// Checkpoints hold these names, so they never change.
inline const std::string master_weights = "master";
inline const std::string first_moment = "first_moment";
inline const std::string second_moment = "second_moment";
inline const std::string momentum_buffer = "momentum";
inline const std::string sum_of_squares = "sum_of_squares";
inline const std::string row_sum_of_squares = "row_sum_of_squares";

struct NamedState {
    std::string name;
    Tensor values;  // fp32, one for each element of the shard
};

// For this rank's shard of a trained buffer. The master weights come first.
struct ShardState {
    // Each of `names` starts as zeros.
    ShardState(ParamBuffer& of, const std::vector<std::string>& names)
        : buffer(&of), named{{master_weights, of.own().master}} {
        for (const std::string& name : names) named.push_back({name, of.make_state()});
    }

    const Tensor& operator[](const std::string& name) const {
        const auto found = std::ranges::find(named, name, &NamedState::name);
        EXPECT(found != named.end());
        return found->values;
    }

    ParamBuffer* buffer;
    std::vector<NamedState> named;
    std::vector<NamedState> by_row;  // only for a sparse buffer: these have one number for each of its rows
};

}  // namespace titanite
