// Parameters, and the flat buffers in which FSDP shards them.
//
// A block's parameters lie end to end in a buffer, and each rank of the group owns one equal shard of it, wherever the
// cuts fall. A rank keeps the fp32 master weights, the summed gradient and Adam's moments for its shard only.
// The whole buffer's weights and gradients exist only while the runner has a use for them.
#pragma once

#include <algorithm>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "parallel/group.h"

namespace titanite {

// One tensor of the checkpoint.
struct Piece {
    std::string name;
    std::vector<int64_t> shape;  // as the model computes with it; linear weights are (out, in)
    bool transposed = false;     // the file holds a stack of (in, out) matrices instead

    int64_t size() const;
};

// From scratch, an element starts as mean + deviation * (a standard normal number).
struct Init {
    float mean = 0;
    float deviation = 0;
};

class ParamBuffer;

// What a kernel sees as one matrix or vector. It joins one or more pieces: q, k and v, say, or all the experts.
struct Param {
    std::vector<Piece> pieces;
    Init init;
    int64_t rows = 0;
    int64_t columns = 0;
    ParamBuffer* buffer = nullptr;
    int64_t offset = 0;  // in the buffer

    int64_t size() const { return rows * columns; }
    bool is_matrix() const { return pieces[0].shape.size() > 1; }
    Tensor weight() const;
    Tensor gradient() const;
};

// Elements [first, first + count) of a buffer, a Param or a piece.
struct Extent {
    int64_t first = 0;
    int64_t count = 0;

    // The part of this that lies inside `other`, counted from the start of `other`.
    Extent within(Extent other) const {
        const int64_t start = std::clamp<int64_t>(first - other.first, 0, other.count);
        return {start, std::clamp<int64_t>(first + count - other.first, 0, other.count) - start};
    }
};

class ParamBuffer {
public:
    struct Kind {
        DType dtype;      // of the weights that kernels see
        bool trained;     // if not, only those weights exist
        bool replicated;  // the weights stay gathered between updates, and the gradient is reduced once a step
    };

    ParamBuffer(Group& group, std::string name, Kind kind) : group_(group), name_(std::move(name)), kind_(kind) {}
    ParamBuffer(const ParamBuffer&) = delete;

    // First add the parameters, then allocate.
    const Param& add(std::vector<Piece> pieces, Init init);
    void allocate();

    const std::string& name() const { return name_; }
    const Kind& kind() const { return kind_; }
    const std::deque<Param>& params() const { return params_; }
    Extent shard() const { return {group_.index() * shard_size_, shard_size_}; }
    int64_t kept_elements() const;  // between steps on this rank, without padding

    // Sets some of this rank's own elements; `first` counts from the start of the buffer.
    void write(int64_t first, std::span<const float> values);
    // The whole buffer in fp32. Every rank of the group must call this.
    Tensor gather_master();

    // FSDP's cycle. Each call does nothing if there is nothing to do.
    void start_gather();
    void finish_gather() { gather_.wait(); }
    void drop_weights() { weights_ = {}; }
    void open_gradients();
    void start_reduce();
    void finish_reduce() { reduce_.wait(); }

    // This rank's shard.
    struct Shard {
        Tensor weights;  // in the kernels' type; in fp32 this is the master
        Tensor master;
        Tensor gradient;
    };
    const Shard& own() const { return own_; }

private:
    friend Param;

    Group& group_;
    std::string name_;
    Kind kind_;
    std::deque<Param> params_;
    int64_t shard_size_ = 0;
    Shard own_;
    Tensor weights_;    // the whole buffer, while gathered
    Tensor gradients_;  // the whole buffer, while this rank is adding to it
    Pending gather_;
    Pending reduce_;
};

// All the buffers of a model. A block has one for its matrices, which are sharded, and one for its vectors, which are
// too small to be worth gathering again and again.
class Parameters {
public:
    Parameters(Group& group, DType dtype, bool trained) : group_(group), dtype_(dtype), trained_(trained) {}

    const Param& add(const std::string& block, std::vector<Piece> pieces, Init init);
    void allocate();

    Group& group() const { return group_; }
    DType dtype() const { return dtype_; }
    std::deque<ParamBuffer>& buffers() { return buffers_; }
    int64_t count() const;
    int64_t kept_elements() const;

private:
    Group& group_;
    DType dtype_;
    bool trained_;
    std::deque<ParamBuffer> buffers_;
};

}  // namespace titanite
