#include "model/io/quantize.h"

#include <cstring>

#include "kernels/nf4.h"

namespace titanite {
namespace {

// A stretch of whole blocks of one tensor. Each matrix of a stack starts a block, so its last may be short.
class Nf4Blocks {
public:
    Nf4Blocks(const Chunk& chunk, const ChunkVisitor& fill) : matrix_(chunk.slice.matrix_size()) {
        int64_t first = -1;
        int64_t last = 0;
        chunk.for_each_run([&](int64_t start, Extent part) {
            if (first < 0) first = start;
            last = start + part.count - 1;
        });
        first_block_ = block_of(first);
        first_ = elements_of(first_block_).first;
        const Extent all{first_, elements_of(block_of(last)).end() - first_};

        const TensorSlice whole(chunk.slice.name, chunk.slice.shape, chunk.slice.transposed);
        std::vector<float> values(all.count);
        fill({chunk.buffer, chunk.param, whole, all, 0}, values);
        if (!all_finite(values)) throw RunError("{} is not finite, so the model's weights are damaged", whole.name);
        codes_.resize(all.count);
        scales_.resize(block_of(last) + 1 - first_block_);
#pragma omp parallel for if (all.count > 16384)
        for (int64_t block = 0; block < std::ssize(scales_); block++) {
            const Extent part = elements_of(first_block_ + block).within(all);
            scales_[block] = quantize_nf4(std::span(codes_).subspan(part.first, part.count),
                                          std::span(values).subspan(part.first, part.count));
        }
    }

    // By their places in the tensor.
    const uint8_t* codes_from(int64_t element) const { return &codes_[element - first_]; }
    float scale_of(int64_t element) const { return scales_[block_of(element) - first_block_]; }

private:
    int64_t in_matrix() const { return divide_up(matrix_, nf4_block); }
    int64_t block_of(int64_t element) const { return element / matrix_ * in_matrix() + element % matrix_ / nf4_block; }
    Extent elements_of(int64_t block) const {
        const int64_t start = block % in_matrix() * nf4_block;
        return {block / in_matrix() * matrix_ + start, std::min(nf4_block, matrix_ - start)};
    }

    int64_t matrix_;
    int64_t first_block_ = 0;
    int64_t first_ = 0;
    std::vector<uint8_t> codes_;
    std::vector<float> scales_;
};

}  // namespace

std::vector<int32_t> quantize_shard(ParamBuffer& buffer, const ChunkVisitor& fill) {
    const int64_t run = buffer.nf4_run();
    const int64_t row_words = buffer.own().weights.columns();
    std::vector<int32_t> shard(buffer.own().weights.size());
    for_each_chunk(buffer, [&](const Chunk& chunk) {
        const Nf4Blocks blocks(chunk, fill);
        chunk.for_each_run([&](int64_t first, Extent part) {
            for (int64_t done = 0; done < part.count; done += run) {
                const int64_t place = chunk.in_buffer - buffer.shard().first + part.first + done;
                int32_t* row = &shard[place / nf4_block * row_words];
                row[nf4_words + place % nf4_block / run] = std::bit_cast<int32_t>(blocks.scale_of(first + done));
                const uint8_t* codes = blocks.codes_from(first + done);
                uint8_t* pairs = reinterpret_cast<uint8_t*>(row) + place % nf4_block / 2;
                if (run == 1) *pairs |= *codes << place % 2 * 4;
#pragma omp simd
                for (int64_t i = 0; i < run / 2; i++) pairs[i] = codes[2 * i] | codes[2 * i + 1] << 4;
            }
        });
    });
    return shard;
}

}  // namespace titanite
