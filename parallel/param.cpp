#include "parallel/param.h"

#include <algorithm>
#include <numeric>

#include "kernels/elementwise.h"

namespace titanite {
namespace {

constexpr int64_t alignment = Arena::alignment / size_of(DType::bf16);  // in elements, enough for either type

}  // namespace

int64_t Piece::size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

Tensor Param::weight() const {
    EXPECT(buffer->weights_);
    return buffer->weights_.slice_rows(offset, size()).reshape(rows, columns);
}

Tensor Param::gradient() const {
    EXPECT(buffer->gradients_);
    return buffer->gradients_.slice_rows(offset, size()).reshape(rows, columns);
}

const Param& ParamBuffer::add(std::vector<Piece> pieces, Init init) {
    int64_t size = 0;
    for (const Piece& piece : pieces) size += piece.size();
    // A stack of three dimensions is one tall matrix. Anything else has a row for each output.
    const Piece& first = pieces[0];
    const int64_t columns = first.shape.size() == 3 ? first.shape[2] : first.size() / first.shape[0];
    const int64_t offset = params_.empty() ? 0 : round_up(params_.back().offset + params_.back().size(), alignment);
    return params_.emplace_back(Param{std::move(pieces), init, size / columns, columns, this, offset});
}

void ParamBuffer::allocate() {
    Device& device = group_.device();
    // A buffer that is one matrix, as the embedding's is, is cut between rows.
    const int64_t unit = params_.size() == 1 ? params_[0].columns : alignment;
    shard_size_ = round_up(divide_up(params_.back().offset + params_.back().size(), group_.size()), unit);
    own_.weights = device.zeros(kind_.dtype, shard_size_);
    if (!kind_.trained) return;
    own_.master = kind_.dtype == DType::fp32 ? own_.weights : device.zeros(DType::fp32, shard_size_);
    own_.gradient = device.zeros(DType::fp32, shard_size_);
}

int64_t ParamBuffer::kept_elements() const {
    int64_t count = 0;
    for (const Param& param : params_)
        count += kind_.replicated ? param.size() : shard().within({param.offset, param.size()}).count;
    return count;
}

void ParamBuffer::write(int64_t first, std::span<const float> values) {
    Device& device = group_.device();
    const auto part = [&](const Tensor& tensor) {
        return tensor.slice_rows(first - shard().first, std::ssize(values));
    };
    const Tensor exact = kind_.trained                ? part(own_.master)
                         : kind_.dtype == DType::fp32 ? part(own_.weights)
                                                      : device.empty(DType::fp32, std::ssize(values));
    device.upload(exact, values.data(), exact.bytes());
    if (kind_.dtype != DType::fp32) device.run(Copy{part(own_.weights), exact});
}

Tensor ParamBuffer::gather_master() {
    Tensor whole;
    group_.all_gather(whole, own_.master).wait();
    group_.device().synchronize();  // every rank has then done its part, whatever its host turns to next
    return whole;
}

void ParamBuffer::start_gather() {
    if (!weights_) gather_ = group_.all_gather(weights_, own_.weights);
}

void ParamBuffer::open_gradients() {
    if (gradients_) return;
    // A rank that is alone owns the whole gradient, and adds to it directly.
    gradients_ = group_.size() == 1 ? own_.gradient : group_.device().zeros(DType::fp32, group_.size() * shard_size_);
}

void ParamBuffer::start_reduce() {
    if (!gradients_) return;
    if (group_.size() > 1) reduce_ = group_.reduce_scatter(own_.gradient, gradients_);
    gradients_ = {};
}

const Param& Parameters::add(const std::string& block, std::vector<Piece> pieces, Init init) {
    const bool replicated = pieces[0].shape.size() == 1;
    const auto found = std::find_if(buffers_.rbegin(), buffers_.rend(), [&](const ParamBuffer& buffer) {
        return buffer.name() == block && buffer.kind().replicated == replicated;
    });
    ParamBuffer& buffer = found != buffers_.rend()
                              ? *found
                              : buffers_.emplace_back(group_, block, ParamBuffer::Kind{dtype_, trained_, replicated});
    return buffer.add(std::move(pieces), init);
}

void Parameters::allocate() {
    for (ParamBuffer& buffer : buffers_) buffer.allocate();
}

int64_t Parameters::count() const {
    int64_t total = 0;
    for (const ParamBuffer& buffer : buffers_) {
        for (const Param& param : buffer.params()) total += param.size();
    }
    return total;
}

int64_t Parameters::kept_elements() const {
    int64_t total = 0;
    for (const ParamBuffer& buffer : buffers_) total += buffer.kept_elements();
    return total;
}

}  // namespace titanite
