// Parameters, and the flat buffers in which FSDP shards them.
//
// A rank has only its own part of a parameter that tensor or expert parallelism splits. A block's parameters that have
// the same shard group lie end to end in a buffer, and each member owns one equal shard of it, wherever the cuts fall.
// A rank keeps the fp32 master weights, the summed gradient and the optimizer's state for its shard only.
// The whole buffer's weights and gradients exist only while the runner has a use for them.
// A shard may be offloaded to the host, and a frozen one may be quantized. A sparse buffer is never gathered.
#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <span>
#include <string>
#include <vector>

#include "core/extent.h"
#include "parallel/mesh.h"
#include "parallel/optim/offload.h"
#include "parallel/tie.h"

namespace titanite {

// This rank's rectangle of one tensor of the checkpoint. The tensor counts as a matrix: a stack of three dimensions is
// one tall one, and anything else has a row for each output.
struct TensorSlice {
    TensorSlice(std::string tensor_name, std::vector<int64_t> tensor_shape, bool is_transposed = false);

    TensorSlice only_rows(Extent part) const;
    TensorSlice only_columns(Extent part) const;

    int64_t size() const { return rows.count * columns.count; }
    int64_t whole_size() const;
    int64_t whole_columns() const { return shape.size() == 3 ? shape[2] : whole_size() / shape[0]; }
    // The elements in one matrix of a stack.
    int64_t matrix_size() const { return shape.size() == 3 ? shape[1] * shape[2] : whole_size(); }

    std::string name;
    std::vector<int64_t> shape;  // as the model computes with it; linear weights are (out, in)
    bool transposed;             // the file holds a stack of (in, out) matrices instead
    Extent rows;
    Extent columns;
    bool is_cut_by_columns = false;
};

// From scratch, an element starts as mean + deviation * (a standard normal number), or evenly within mean ± bound.
struct Init {
    float mean = 0;
    float deviation = 0;
    float bound = 0;
    bool logarithm = false;  // it starts as the logarithm of that
};

// How tensor parallelism cuts a matrix: not at all, into equal parts, or by share_of().
enum class TpCut { none, evenly, by_shares };

// For Muon, which takes each matrix whole and on its own.
struct MuonMatrices {
    int64_t in_tensor = 0;  // one below the other; 0 if the parameter is not Muon's
    TpCut tp_cut = TpCut::none;
};

struct Learning {
    bool trained = true;
    double lr_scale = 1;
    bool quantized = false;
    MuonMatrices matrices;
};

// Of a buffer of tables, of which a step uses only some rows, as with sparse=True in nn.Embedding. A rank's slices stay
// where they are, in fp32, and are one matrix together. It has a SparseGradient, and none of its own size.
struct SparseKind {
    enum class Holding { own_rows, some_columns, copy };  // beside the other ranks of Mesh::table()

    Holding holding;
    bool row_wise;  // its optimizer keeps one number for a whole row

    bool operator==(const SparseKind&) const = default;
};

// All of a step's bags of rows, as in kernels/bags.h, and the gradient of each bag's sum.
struct SparseGradient {
    Tensor rows;
    Tensor offsets;
    Tensor dy;
};

class ParamBuffer;

// What a kernel sees as one matrix or vector. It joins one or more slices: q, k and v, say, or all the experts.
struct Param {
    std::vector<TensorSlice> slices;
    Init init;
    double lr_scale = 1;
    int64_t rows = 0;
    int64_t columns = 0;
    ParamBuffer* buffer = nullptr;
    int64_t offset = 0;  // in the buffer
    int number = 0;      // among the buffer's
    MuonMatrices matrices;

    int64_t size() const { return rows * columns; }
    bool is_matrix() const { return slices[0].shape.size() > 1; }
    bool learns() const;  // if not, it has no gradient
    bool is_quantized() const;
    Tensor weight() const;  // if it is quantized, each call makes it anew
    // Some of a quantized one: `count` runs of `width` elements, which start `stride` apart from element `first` on.
    Tensor dequantize(int64_t first, int64_t count, int64_t width, int64_t stride) const;

    // The whole shard group must ask for the gradient at the same point, since asking is what gets it reduced.
    Tensor gradient() const;  // to add to
    // For a kernel that can also overwrite. The first caller must overwrite, which saves clearing the gradient.
    struct Target {
        Tensor tensor;
        bool add;
    };
    Target gradient_to_write() const;
};

class ParamBuffer {
public:
    struct Kind {
        DType dtype;      // of the weights that kernels see
        bool trained;     // if not, only those weights exist
        bool replicated;  // the weights stay gathered between updates, and the gradient is reduced once a step
        Tower tower;
        int parts;               // how many of its ranks split the parameters among them
        bool borrowed;           // a copy of weights that are trained elsewhere: it has a gradient, but no master
        bool quantized = false;  // the weights are NF4: a row for each 64, of their codes and then their scales
        bool for_muon = false;   // all its parameters are Muon's matrices
        std::optional<SparseKind> sparse;

        bool learns() const { return trained || borrowed; }
        bool operator==(const Kind&) const = default;
    };

    ParamBuffer(Mesh& mesh, std::string name, Kind kind, int number)
        : mesh_(mesh),
          groups_(mesh.shard_groups(kind.tower, kind.parts)),
          name_(std::move(name)),
          kind_(kind),
          number_(number) {}
    ParamBuffer(const ParamBuffer&) = delete;

    // First add the parameters and say whether this rank uses them, then allocate.
    const Param& add(std::vector<TensorSlice> slices, Init init, const Learning& learning = {});
    void use_here() { is_here_ = true; }
    bool is_here() const { return is_here_; }
    void allocate();

    Mesh& mesh() const { return mesh_; }
    const ShardGroups& groups() const { return groups_; }
    const std::string& name() const { return name_; }
    const Kind& kind() const { return kind_; }
    int number() const { return number_; }  // among the whole model's buffers
    const std::deque<Param>& params() const { return params_; }
    Extent shard() const { return {groups_.shards.index() * shard_size_, shard_size_}; }
    int64_t kept_elements() const;  // between steps on this rank, without padding

    // Of the ranks that own the same shard, one counts it in the norm and saves it.
    bool is_first_copy() const;

    // Sets some of this rank's own elements; `first` counts from the start of the buffer.
    void write(int64_t first, std::span<const float> values);
    int64_t nf4_run() const { return nf4_run_; }  // how many quantized weights in a row share a scale

    // FSDP's cycle. Each call does nothing if there is nothing to do.
    void start_gather();
    void finish_gather() { gather_.wait(); }
    void drop_weights() { weights_ = {}; }

    void start_reduce();
    void finish_reduce();

    // Where the shard is offloaded, the first two hide its way to the device, and the last ends its way back.
    void prefetch_weights();
    void prefetch_gradient();
    void finish_store() { gradient_.finish_store(); }

    // See Parameters. Where the gradient always has memory, these do nothing.
    void hold_gradient();
    void release_gradient();

    // Once a step, after its last reduce. Then all copies of a shard have the same gradient to the bit.
    void start_replica_sum();
    void finish_replica_sum();
    bool was_idle() const { return was_idle_; }  // no block gave it a gradient in the last step

    // This rank's shard, where it is stored.
    struct Shard {
        Tensor weights;  // in the kernels' type; in fp32 this is the master
        Tensor master;
        Tensor gradient;
    };
    const Shard& own() const { return own_; }
    Tensor make_state() const;  // zeros, for an optimizer to keep beside the master

    // The same, for bringing to the device. The gradient may have padding at its end.
    Offloadable& own_weights() { return weights_shard_; }
    Offloadable& own_gradient() { return gradient_; }

    // For a sparse buffer. The backward pass leaves the gradient here, and the optimizer takes it.
    Tensor stacked_rows() const;
    SparseGradient sparse_gradient;

private:
    friend Param;

    bool is_alone() const { return groups_.shards.size() == 1; }
    bool lends_gradient() const { return mesh_.device().backend() == Backend::cpu && mesh_.layout().ranks() == 1; }
    bool is_adding() const { return gradients_ || (is_alone() && has_gradient_); }
    Tensor gradient_on_device();
    const Tensor& open_gradients();
    Tensor close_gradients();

    Mesh& mesh_;
    ShardGroups groups_;
    std::string name_;
    Kind kind_;
    int number_;
    bool is_here_ = false;
    std::deque<Param> params_;
    int64_t shard_size_ = 0;
    int64_t nf4_run_ = 0;
    Shard own_;
    Offloadable weights_shard_;
    Offloadable gradient_;
    Tensor weights_;             // the whole buffer, while gathered
    Tensor gradients_;           // the whole buffer, while this rank is adding to it
    std::vector<bool> written_;  // which parameters have a value there
    bool cleared_ = false;       // all of it was, padding too
    bool has_gradient_ = false;  // the shard's is this step's
    bool is_reducing_ = false;
    bool is_summing_ = false;
    bool was_idle_ = false;
    Pending gather_;
    Pending reduce_;
    Pending replica_sum_;
    Label reducing_;  // as that was started
};

// All the buffers of a model. A block has one for each shard group among its sharded parameters, and likewise among
// its replicated ones: by default the vectors, which are too small to be worth gathering again and again. Frozen
// parameters have buffers of their own, and so have Muon's.
class Parameters {
public:
    Parameters(Mesh& mesh, DType dtype, bool trained) : mesh_(mesh), dtype_(dtype), trained_(trained) {}

    // `parts` neighbours in the tower split the parameter among them, and `slices` are this one's.
    const Param& add(const std::string& block, std::vector<TensorSlice> slices, Init init, Learning learning,
                     Tower tower, int parts);
    // A copy of the embedding's table, for a head on other ranks. `slice` is this rank's part of it.
    const Param& borrow(const std::string& block, const Param& table, const TensorSlice& slice);
    // An empty one, for the caller to add this rank's slices to. They must have the same columns.
    ParamBuffer& add_sparse(const std::string& block, Tower tower, SparseKind kind);
    void allocate();

    // A lone process on a CPU has no memory for gradients between steps. A step of one micro-batch makes each at its
    // first use, where the backward pass has just freed activations. A step of several must hold them all throughout.
    void hold_gradients();
    void release_gradients();

    // Whenever the weights have changed. An update leaves the frozen ones as they are, and those of a
    // tower that had no input wait until it has some.
    void gather_replicated(bool frozen_too = true);
    // Drops the weights that were kept for the step, and after training completes the sums of the gradients.
    void finish_step(bool training);

    Mesh& mesh() const { return mesh_; }
    DType dtype() const { return dtype_; }
    bool is_trained() const { return trained_; }
    std::list<ParamBuffer>& buffers() { return buffers_; }                   // of this rank's blocks
    const std::vector<std::string>& buffer_names() const { return names_; }  // of all ranks, by number
    int64_t count() const;                                                   // in the whole model
    int64_t kept_elements() const;

private:
    bool is_replicated(const std::vector<TensorSlice>& slices) const;
    ParamBuffer& buffer_for(const std::string& block, const ParamBuffer::Kind& kind);

    Mesh& mesh_;
    DType dtype_;
    bool trained_;
    std::list<ParamBuffer> buffers_;
    std::list<ParamBuffer> elsewhere_;
    std::vector<std::string> names_;
    std::optional<Tie> tie_;
};

// Whether a glob of --replicate or --shard takes a checkpoint's tensor.
bool name_matches(const std::string& glob, const std::string& name);

}  // namespace titanite
