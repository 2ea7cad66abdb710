#include "parallel/param.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>

#include "kernels/elementwise.h"
#include "parallel/split.h"

namespace titanite {
namespace {

constexpr int64_t alignment = Arena::alignment / size_of(DType::bf16);  // in elements, enough for either type

}  // namespace

Piece::Piece(std::string tensor_name, std::vector<int64_t> tensor_shape, bool is_transposed)
    : name(std::move(tensor_name)),
      shape(std::move(tensor_shape)),
      transposed(is_transposed),
      rows{0, whole_size() / whole_columns()},
      columns{0, whole_columns()} {}

int64_t Piece::whole_size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

Piece Piece::only_rows(Extent part) const {
    Piece piece = *this;
    piece.rows = part;
    return piece;
}

Piece Piece::only_columns(Extent part) const {
    Piece piece = *this;
    piece.columns = part;
    return piece;
}

bool Param::learns() const { return buffer->kind().learns(); }

Tensor Param::weight() const {
    EXPECT(buffer->weights_);
    return buffer->weights_.slice_rows(offset, size()).reshape(rows, columns);
}

Tensor Param::gradient() const { return buffer->open_gradients().slice_rows(offset, size()).reshape(rows, columns); }

const Param& ParamBuffer::add(std::vector<Piece> pieces, Init init, double lr_scale) {
    int64_t rows = 0;
    for (const Piece& piece : pieces) rows += piece.rows.count;
    const int64_t columns = pieces[0].columns.count;
    const int64_t offset = params_.empty() ? 0 : round_up(params_.back().offset + params_.back().size(), alignment);
    return params_.emplace_back(Param{std::move(pieces), init, lr_scale, rows, columns, this, offset});
}

void ParamBuffer::allocate() {
    Device& device = mesh_.device();
    // A buffer that is one matrix, as the embedding's is, is cut between rows.
    const int64_t unit = params_.size() == 1 ? std::max<int64_t>(params_[0].columns, 1) : alignment;
    shard_size_ = round_up(divide_up(params_.back().offset + params_.back().size(), holders_.shards.size()), unit);
    own_.weights = device.zeros(kind_.dtype, shard_size_);
    if (kind_.trained) own_.master = kind_.dtype == DType::fp32 ? own_.weights : device.zeros(DType::fp32, shard_size_);
    if (kind_.learns()) own_.gradient = device.zeros(DType::fp32, shard_size_);
}

int64_t ParamBuffer::kept_elements() const {
    int64_t count = 0;
    for (const Param& param : params_)
        count += kind_.replicated ? param.size() : shard().within({param.offset, param.size()}).count;
    return count;
}

void ParamBuffer::write(int64_t first, std::span<const float> values) {
    Device& device = mesh_.device();
    const auto part = [&](const Tensor& tensor) {
        return tensor.slice_rows(first - shard().first, std::ssize(values));
    };
    const Tensor exact = kind_.trained                ? part(own_.master)
                         : kind_.dtype == DType::fp32 ? part(own_.weights)
                                                      : device.empty(DType::fp32, std::ssize(values));
    device.upload(exact, values.data(), exact.bytes());
    if (kind_.dtype != DType::fp32) device.run(Copy{part(own_.weights), exact});
}

void ParamBuffer::start_gather() {
    if (!weights_) gather_ = holders_.shards.all_gather(weights_, own_.weights);
}

// A rank that is alone owns the whole gradient, and adds to it directly.
const Tensor& ParamBuffer::open_gradients() {
    EXPECT(kind_.learns());
    const int shards = holders_.shards.size();
    if (gradients_) return gradients_;
    if (shards == 1) return gradients_ = own_.gradient;
    gradients_ = mesh_.device().workspace(DType::fp32, shards * shard_size_);
    mesh_.device().run(Zero{gradients_});
    return gradients_;
}

void ParamBuffer::start_reduce() {
    if (!gradients_) return;
    reducing_ = {name_, "reduce", mesh_.device().label.micro_batch};
    const Labelled labelled(mesh_.device(), reducing_);
    if (holders_.shards.size() > 1) reduce_ = holders_.shards.reduce_scatter(own_.gradient, gradients_);
    gradients_ = {};
}

void ParamBuffer::finish_reduce() {
    const Labelled labelled(mesh_.device(), reducing_);
    reduce_.wait();
}

void ParamBuffer::sum_copies() {
    const Labelled labelled(mesh_.device(), {name_, "reduce"});
    if (own_.gradient) sum_in_place(holders_.replicas, own_.gradient);
}

bool name_matches(const std::string& glob, const std::string& name) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

// By whole tensors, so that every rank decides alike.
bool Parameters::is_replicated(const std::vector<Piece>& pieces) const {
    const Replication& rules = mesh_.layout().replication;
    const auto any_piece = [&](const auto& holds) { return std::any_of(pieces.begin(), pieces.end(), holds); };
    const auto named_in = [&](const std::vector<std::string>& globs) {
        return std::any_of(globs.begin(), globs.end(), [&](const std::string& glob) {
            return any_piece([&](const Piece& piece) { return name_matches(glob, piece.name); });
        });
    };
    if (named_in(rules.shard)) return false;
    if (named_in(rules.replicate)) return true;
    if (!rules.below_bytes) return pieces[0].shape.size() == 1;
    return !any_piece([&](const Piece& piece) { return 4 * piece.whole_size() >= *rules.below_bytes; });
}

ParamBuffer& Parameters::buffer_for(const std::string& block, const ParamBuffer::Kind& kind) {
    for (auto buffer = buffers_.rbegin(); buffer != buffers_.rend() && buffer->name() == block; ++buffer) {
        if (buffer->kind() == kind) return *buffer;
    }
    names_.push_back(block);
    return buffers_.emplace_back(mesh_, block, kind, buffers_.size());
}

const Param& Parameters::add(const std::string& block, std::vector<Piece> pieces, Init init, Learning learning,
                             Tower tower, int parts) {
    ParamBuffer& buffer =
        buffer_for(block, {dtype_, trained_ && learning.trained, is_replicated(pieces), tower, parts});
    return buffer.add(std::move(pieces), init, learning.lr_scale);
}

// If the table is not trained, each end simply loads its own.
const Param& Parameters::borrow(const std::string& block, const Param& table, const Piece& piece) {
    const bool trained = table.buffer->kind().trained;
    ParamBuffer& copy =
        buffer_for(block, {dtype_, false, is_replicated({piece}), Tower::decoder, mesh_.layout().tp, trained});
    if (trained) tie_.emplace(mesh_, *table.buffer, copy);
    return copy.add({piece}, table.init);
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

void Parameters::gather_replicated(bool frozen_too) {
    if (tie_) tie_->refresh_copy();
    for (ParamBuffer& buffer : buffers_) {
        const Labelled labelled(mesh_.device(), buffer.name());
        if (!frozen_too && !buffer.kind().learns()) continue;
        buffer.drop_weights();
        if (buffer.kind().replicated) buffer.start_gather();
    }
    for (ParamBuffer& buffer : buffers_) {
        const Labelled labelled(mesh_.device(), buffer.name());
        buffer.finish_gather();
    }
}

// One reduction travels while the one before is added, since whole gradients are large.
void Parameters::finish_step(bool training) {
    ParamBuffer* before = nullptr;
    for (ParamBuffer& buffer : buffers_) {
        if (!buffer.kind().replicated) buffer.drop_weights();
        buffer.start_reduce();
        if (before != nullptr) before->finish_reduce();
        before = &buffer;
    }
    if (before != nullptr) before->finish_reduce();
    if (!training) return;
    for (ParamBuffer& buffer : buffers_) buffer.sum_copies();
    if (tie_) tie_->return_gradient();
}

int64_t Parameters::count() const {
    std::map<std::string, int64_t> sizes;  // a tensor can be several pieces
    for (const auto* list : {&buffers_, &elsewhere_}) {
        for (const ParamBuffer& buffer : *list) {
            for (const Param& param : buffer.params()) {
                for (const Piece& piece : param.pieces) sizes[piece.name] = piece.whole_size();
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
