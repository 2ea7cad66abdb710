#include "parallel/param.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>

#include "kernels/elementwise.h"
#include "kernels/nf4.h"

namespace titanite {
namespace {

constexpr int64_t alignment = Arena::alignment / size_of(DType::bf16);  // in elements, enough for either type

// The longest runs into which a slice falls such that each lies within one of the whole matrix's blocks of NF4.
int64_t nf4_run_of(const TensorSlice& slice) {
    if (slice.size() == 0) return nf4_block;
    const int64_t width = slice.whole_columns();
    const int64_t cuts = slice.columns.count == width
                             ? slice.rows.first * width
                             : std::gcd(width, std::gcd(slice.columns.first, slice.columns.count));
    return std::gcd(std::gcd(nf4_block, cuts), std::gcd(slice.size(), slice.matrix_size()));
}

}  // namespace

TensorSlice::TensorSlice(std::string tensor_name, std::vector<int64_t> tensor_shape, bool is_transposed)
    : name(std::move(tensor_name)),
      shape(std::move(tensor_shape)),
      transposed(is_transposed),
      rows{0, whole_size() / whole_columns()},
      columns{0, whole_columns()} {}

int64_t TensorSlice::whole_size() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

TensorSlice TensorSlice::only_rows(Extent part) const {
    TensorSlice slice = *this;
    slice.rows = part;
    return slice;
}

TensorSlice TensorSlice::only_columns(Extent part) const {
    TensorSlice slice = *this;
    slice.columns = part;
    slice.is_cut_by_columns = true;
    return slice;
}

bool Param::learns() const { return buffer->kind().learns(); }

bool Param::is_quantized() const { return buffer->kind().quantized; }

Tensor Param::dequantize(int64_t first, int64_t count, int64_t width, int64_t stride) const {
    EXPECT(buffer->weights_ && is_quantized());
    Device& device = buffer->mesh_.device();
    const Tensor blocks = buffer->weights_.slice_rows(offset / nf4_block, divide_up(size(), nf4_block));
    const Tensor scales = blocks.slice_columns(nf4_words, blocks.columns() - nf4_words);
    Tensor values = device.workspace(buffer->kind().dtype, count, width);
    device.run(Dequantize{values, blocks.slice_columns(0, nf4_words).as(DType::int32), scales, first, stride});
    return values;
}

Tensor Param::weight() const {
    if (is_quantized()) return dequantize(0, rows, columns, columns);
    EXPECT(buffer->weights_);
    return buffer->weights_.slice_rows(offset, size()).reshape(rows, columns);
}

Param::Target Param::gradient_to_write() const {
    Target target{buffer->open_gradients().slice_rows(offset, size()).reshape(rows, columns), buffer->written_[number]};
    buffer->written_[number] = true;
    return target;
}

// If this is the buffer's first, the others are likely to be added to as well, so one kernel clears them all.
Tensor Param::gradient() const {
    Device& device = buffer->mesh_.device();
    if (!buffer->is_adding()) {
        device.run(Zero{buffer->open_gradients()});
        buffer->written_.flip();
        buffer->cleared_ = true;
    }
    const auto [tensor, has_value] = gradient_to_write();
    if (!has_value) device.run(Zero{tensor});
    return tensor;
}

const Param& ParamBuffer::add(std::vector<TensorSlice> slices, Init init, const Learning& learning) {
    int64_t rows = 0;
    for (const TensorSlice& slice : slices) rows += slice.rows.count;
    const int64_t columns = slices[0].columns.count;
    const int64_t offset =
        round_up(params_.empty() ? 0 : params_.back().offset + params_.back().size(), kind_.sparse ? 1 : alignment);
    return params_.emplace_back(Param{std::move(slices), init, learning.lr_scale, rows, columns, this, offset,
                                      static_cast<int>(params_.size()), learning.matrices});
}

void ParamBuffer::allocate() {
    Device& device = mesh_.device();
    // A buffer that is one matrix, as the embedding's is, is cut between rows.
    const int64_t unit = params_.size() == 1 && !kind_.quantized ? std::max<int64_t>(params_[0].columns, 1) : alignment;
    shard_size_ = round_up(divide_up(params_.back().offset + params_.back().size(), groups_.shards.size()), unit);
    const bool on_host = mesh_.offload() == Offload::all && !kind_.replicated;
    if (kind_.quantized) {
        nf4_run_ = nf4_block;
        for (const Param& param : params_) {
            for (const TensorSlice& slice : param.slices) nf4_run_ = std::min(nf4_run_, nf4_run_of(slice));
        }
        weights_shard_ = {device, on_host, DType::fp32, shard_size_ / nf4_block, nf4_words + nf4_block / nf4_run_};
    } else {
        weights_shard_ = {device, on_host, kind_.dtype, shard_size_};
    }
    own_.weights = weights_shard_.stored();
    if (kind_.trained) own_.master = kind_.dtype == DType::fp32 ? own_.weights : make_state();
    if (!kind_.learns() || kind_.sparse || lends_gradient()) return;
    // With room to be cut into equal parts among the replicas.
    gradient_ = {device, on_host, DType::fp32, round_up(shard_size_, groups_.replicas.size())};
    own_.gradient = gradient_.stored().slice_rows(0, shard_size_);
}

void ParamBuffer::hold_gradient() {
    if (!kind_.learns() || kind_.sparse || own_.gradient) return;
    own_.gradient = mesh_.device().workspace(DType::fp32, shard_size_, 1, Arena::Fit::last);  // outlives activations
    gradient_ = Offloadable(own_.gradient);
}

void ParamBuffer::release_gradient() {
    if (!lends_gradient()) return;
    own_.gradient = {};
    gradient_ = {};
}

Tensor ParamBuffer::make_state() const {
    return Offloadable(mesh_.device(), mesh_.offload() != Offload::none, DType::fp32, shard_size_).stored();
}

Tensor ParamBuffer::stacked_rows() const {
    EXPECT(kind_.sparse.has_value());
    int64_t rows = 0;
    for (const Param& param : params_) rows += param.rows;
    return own_.weights.slice_rows(0, rows * params_[0].columns).reshape(rows, params_[0].columns);
}

bool ParamBuffer::is_first_copy() const {
    if (kind_.sparse) return kind_.sparse->holding != SparseKind::Holding::copy || mesh_.table().index() == 0;
    return groups_.replicas.index() == 0 && !kind_.borrowed;
}

int64_t ParamBuffer::kept_elements() const {
    int64_t count = 0;
    for (const Param& param : params_)
        count += kind_.replicated ? param.size() : shard().within({param.offset, param.size()}).count;
    return count;
}

void ParamBuffer::write(int64_t first, std::span<const float> values) {
    const auto upload = [&](const Tensor& shard, const void* from) {
        const Tensor part = shard.slice_rows(first - this->shard().first, std::ssize(values));
        mesh_.device().upload(part, from, part.bytes());
    };
    EXPECT(!kind_.quantized);
    if (kind_.dtype == DType::fp32) return upload(own_.weights, values.data());
    if (kind_.trained) upload(own_.master, values.data());
    std::vector<Bf16> rounded(values.size());
#pragma omp simd
    for (size_t i = 0; i < values.size(); i++) rounded[i] = narrow<Bf16>(values[i]);
    upload(own_.weights, rounded.data());
}

void ParamBuffer::prefetch_weights() {
    if (!weights_) weights_shard_.start_load();
}

void ParamBuffer::start_gather() {
    if (!weights_) gather_ = groups_.shards.all_gather(weights_, weights_shard_.load());
    weights_shard_.drop();
}

void ParamBuffer::prefetch_gradient() {
    if (has_gradient_) gradient_.start_load();
}

Tensor ParamBuffer::gradient_on_device() {
    hold_gradient();
    return (has_gradient_ ? gradient_.load() : gradient_.to_overwrite()).slice_rows(0, shard_size_);
}

// A rank that is alone owns the whole gradient, and adds to it directly.
const Tensor& ParamBuffer::open_gradients() {
    EXPECT(kind_.learns());
    if (gradients_) return gradients_;
    if (!is_adding()) {
        written_.assign(params_.size(), false);
        cleared_ = false;
    }
    return gradients_ = is_alone() ? gradient_on_device()
                                   : mesh_.device().workspace(DType::fp32, groups_.shards.size() * shard_size_);
}

// Clears what nothing has written: the padding, and parameters that were not asked for.
Tensor ParamBuffer::close_gradients() {
    int64_t done = 0;
    const auto clear_up_to = [&](int64_t end) {
        if (done < end && !cleared_) mesh_.device().run(Zero{gradients_.slice_rows(done, end - done)});
    };
    for (const Param& param : params_) {
        if (!written_[param.number]) continue;
        clear_up_to(param.offset);
        done = param.offset + param.size();
    }
    clear_up_to(gradients_.rows());
    cleared_ = true;
    return std::exchange(gradients_, {});
}

void ParamBuffer::start_reduce() {
    if (!gradients_ || (is_alone() && !gradient_.is_offloaded())) return;
    reducing_ = {name_, "reduce", mesh_.device().label.micro_batch};
    const Labelled labelled(mesh_.device(), reducing_);
    const Tensor whole = close_gradients();
    if (is_alone()) {
        gradient_.start_store();
    } else {
        reduce_ = groups_.shards.reduce_scatter(gradient_on_device(), whole, has_gradient_);
        is_reducing_ = true;
    }
    has_gradient_ = true;
}

void ParamBuffer::finish_reduce() {
    const Labelled labelled(mesh_.device(), reducing_);
    reduce_.wait();
    if (std::exchange(is_reducing_, false)) gradient_.start_store();
}

void ParamBuffer::start_replica_sum() {
    if (!kind_.learns() || kind_.sparse || std::exchange(is_summing_, true)) return;
    const Labelled labelled(mesh_.device(), {name_, "reduce"});
    if (gradients_) has_gradient_ = static_cast<bool>(close_gradients());
    Group& replicas = groups_.replicas;
    if (has_gradient_ && replicas.size() == 1) return;
    const Tensor gradient = gradient_on_device();
    if (!has_gradient_) {
        mesh_.device().run(Zero{gradient});
    } else if (replicas.has_own_sums()) {
        replica_sum_ = replicas.all_reduce(gradient);
    } else {  // each replica sums one part, for all
        const int64_t each = divide_up(shard_size_, replicas.size());
        Tensor whole = gradient.extended_to(replicas.size() * each);
        const Tensor part = whole.slice_rows(replicas.index() * each, each);
        replicas.reduce_scatter(part, whole).wait();
        replica_sum_ = replicas.all_gather(whole, part);
    }
    if (!gradient_.is_offloaded()) return;
    replica_sum_.wait();  // the device has no room to keep them all until the step's end
    gradient_.start_store();
    gradient_.finish_store();
}

void ParamBuffer::finish_replica_sum() {
    const Labelled labelled(mesh_.device(), {name_, "reduce"});
    replica_sum_.wait();
    gradient_.start_store();
    gradient_.finish_store();
    was_idle_ = !std::exchange(has_gradient_, false);
    is_summing_ = false;
}

bool name_matches(const std::string& glob, const std::string& name) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

// By whole tensors, so that every rank decides alike.
bool Parameters::is_replicated(const std::vector<TensorSlice>& slices) const {
    const Replication& rules = mesh_.layout().replication;
    const auto any_slice = [&](const auto& holds) { return std::any_of(slices.begin(), slices.end(), holds); };
    const auto named_in = [&](const std::vector<std::string>& globs) {
        return std::any_of(globs.begin(), globs.end(), [&](const std::string& glob) {
            return any_slice([&](const TensorSlice& slice) { return name_matches(glob, slice.name); });
        });
    };
    if (named_in(rules.shard)) return false;
    if (named_in(rules.replicate)) return true;
    if (!rules.below_bytes) return slices[0].shape.size() == 1;
    return !any_slice([&](const TensorSlice& slice) { return 4 * slice.whole_size() >= *rules.below_bytes; });
}

ParamBuffer& Parameters::buffer_for(const std::string& block, const ParamBuffer::Kind& kind) {
    for (auto buffer = buffers_.rbegin(); buffer != buffers_.rend() && buffer->name() == block; ++buffer) {
        if (buffer->kind() == kind) return *buffer;
    }
    names_.push_back(block);
    return buffers_.emplace_back(mesh_, block, kind, buffers_.size());
}

const Param& Parameters::add(const std::string& block, std::vector<TensorSlice> slices, Init init, Learning learning,
                             Tower tower, int parts) {
    ParamBuffer& buffer = buffer_for(block, {dtype_, trained_ && learning.trained, is_replicated(slices), tower, parts,
                                             false, learning.quantized, learning.matrices.in_tensor > 0});
    return buffer.add(std::move(slices), init, learning);
}

// If the table is not trained, each end simply loads its own.
const Param& Parameters::borrow(const std::string& block, const Param& table, const TensorSlice& slice) {
    const bool trained = table.buffer->kind().trained;
    ParamBuffer& copy =
        buffer_for(block, {dtype_, false, is_replicated({slice}), Tower::decoder, mesh_.layout().tp, trained});
    if (trained) tie_.emplace(mesh_, *table.buffer, copy);
    return copy.add({slice}, table.init);
}

// Every rank of the tower has a part of its own, and so a shard group of one.
ParamBuffer& Parameters::add_sparse(const std::string& block, Tower tower, SparseKind kind) {
    names_.push_back(block);
    const int parts = mesh_.table().size();
    return buffers_.emplace_back(
        mesh_, block,
        ParamBuffer::Kind{.dtype = DType::fp32, .trained = trained_, .tower = tower, .parts = parts, .sparse = kind},
        buffers_.size());
}

void Parameters::allocate() {
    for (auto next = buffers_.begin(); next != buffers_.end();) {
        const auto buffer = next++;
        if (buffer->is_here()) {
            buffer->allocate();
        } else {
            elsewhere_.splice(elsewhere_.end(), buffers_, buffer);
        }
    }
}

void Parameters::hold_gradients() {
    for (ParamBuffer& buffer : buffers_) buffer.hold_gradient();
}

void Parameters::release_gradients() {
    for (ParamBuffer& buffer : buffers_) buffer.release_gradient();
}

void Parameters::gather_replicated(bool frozen_too) {
    release_gradients();  // they were of the old weights
    if (tie_) tie_->refresh_copy();
    for (ParamBuffer& buffer : buffers_) {
        const Labelled labelled(mesh_.device(), buffer.name());
        if (!frozen_too && !buffer.kind().learns()) continue;
        buffer.drop_weights();
        if (buffer.kind().replicated && (frozen_too || !buffer.was_idle())) buffer.start_gather();
    }
    for (ParamBuffer& buffer : buffers_) {
        const Labelled labelled(mesh_.device(), buffer.name());
        buffer.finish_gather();
    }
}

void Parameters::finish_step(bool training) {
    for (ParamBuffer& buffer : buffers_) {
        if (!buffer.kind().replicated) buffer.drop_weights();
    }
    if (!training) return;
    for (ParamBuffer& buffer : buffers_) buffer.start_replica_sum();
    for (ParamBuffer& buffer : buffers_) buffer.finish_replica_sum();
    if (tie_) tie_->return_gradient();
}

int64_t Parameters::count() const {
    std::map<std::string, int64_t> sizes;  // a tensor can be several slices
    for (const auto* list : {&buffers_, &elsewhere_}) {
        for (const ParamBuffer& buffer : *list) {
            for (const Param& param : buffer.params()) {
                for (const TensorSlice& slice : param.slices) sizes[slice.name] = slice.whole_size();
            }
        }
    }
    return std::accumulate(sizes.begin(), sizes.end(), int64_t{0},
                           [](int64_t sum, const auto& entry) { return sum + entry.second; });
}

int64_t Parameters::kept_elements() const {
    int64_t total = 0;
    for (const ParamBuffer& buffer : buffers_) total += buffer.kept_elements();
    return total;
}

}  // namespace titanite
