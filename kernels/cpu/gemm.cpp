// A large matmul is many tile_matmuls, in an order that has each find its operands in the cache:
//
//     for each slab of the depth, of up to 512 words
//         for each band of b's columns          packed once, and then it stays in the second-level cache
//             for each strip of 6 rows of a     read where it lies, unless a is transposed
//                 for each panel of the band    6 x 64 sums in registers (6 x 16 with AVX2)
//
// Multiply-adds are the limit.
#include "kernels/cpu/gemm.h"

#include <unistd.h>

#include <array>
#include <optional>

#include "kernels/cpu/math.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/pack.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_matmul.h"

namespace titanite::cpu {
namespace {

constexpr int64_t slab_words = 512;

thread_local Scratch a_scratch;
thread_local Scratch b_scratch;
thread_local Scratch sums_scratch;
thread_local std::array<Scratch, 2> thin_scratch;

// A band fills half of the second-level cache.
int64_t band_columns(int64_t words) {
    static const int64_t cache_bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10, 2 << 20);
    return cache_bytes / 2 / (4 * round_up(words, 64)) / block_columns * block_columns;
}

// One row of finished sums becomes that of c at (row, column).
template <class Out>
void finish(const GemmOutput<Out>& c, int64_t row, int64_t column, const float* sums, int64_t count) {
    Out* out = c.data + row * c.stride + column;
    const Out* addend = c.accumulate ? out : c.bias != nullptr ? c.bias + column : nullptr;
    const float scale = c.scale;
    if (addend == nullptr) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) out[i] = narrow<Out>(scale * sums[i]);
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = narrow<Out>(scale * sums[i] + widen(addend[i]));
}

// A slab of a, as rows of words. It is packed only if it is not that already.
template <class T>
AnyLayout words_of(Operand<T> a, int64_t m, int64_t depth, Scratch& scratch) {
    const bool whole_words = sizeof(T) * per_word<T> == sizeof(float) && (depth | a.stride) % per_word<T> == 0;
    if (whole_words && !a.transposed) return {reinterpret_cast<const float*>(a.data), a.stride / per_word<T>, 1};
    const int64_t stride = cache_friendly_stride(words_for<T>(depth));
    const Rows packed{scratch.get(round_up(m, vector_lanes) * stride), stride};
    pack_left(packed, a, m, depth);
    return plain(packed);
}

// Part of b, packed as panels of block_columns, one after another.
class Band {
public:
    template <class T>
    Band(Operand<T> b, int64_t depth, int64_t columns, Scratch& scratch)
        : panel_rows_(round_up(words_for<T>(depth), vector_lanes) + 1),  // odd, to spread panels over the cache
          data_(scratch.get(panel_rows_ * round_up(columns, block_columns))) {
        const int64_t step = b.transposed ? depth : vector_lanes * per_word<T>;  // to read along the stored rows
        for (int64_t k = 0; k < depth; k += step) {
            for (int64_t j = 0; j < columns; j += block_columns) {
                pack_right(panel_at(j).at(k / per_word<T>, 0), b.at(k, j), std::min(step, depth - k),
                           std::min<int64_t>(block_columns, columns - j));
            }
        }
    }

    Rows panel_at(int64_t column) const { return {data_ + column * panel_rows_, block_columns}; }

private:
    int64_t panel_rows_;
    float* data_;
};

// Adds a ThinMatmul to sums that are still in the cache.
template <class T>
class ThinTerm {
public:
    ThinTerm(const ThinMatmul<T>& thin, int64_t m, int64_t n)
        : thin_(thin),
          left_(words_of(thin.a, m, thin.k, thin_scratch[0])),
          right_(thin.b, thin.k, n, thin_scratch[1]) {}

    // `sums` are a strip's, from (row, column) on, where a panel starts.
    void add_to(Rows sums, int64_t row, int64_t rows, int64_t column, int64_t columns) const {
        alignas(64) float part[block_rows * block_columns];
        for (int64_t j = 0; j < columns; j += block_columns) {
            const int64_t width = std::min<int64_t>(block_columns, round_up(columns - j, vector_lanes));
            tile_matmul<T>({part, block_columns}, left_.from_row(row), right_.panel_at(column + j), rows, width,
                           words_for<T>(thin_.k), false);
            for (int64_t i = 0; i < rows; i++) {
                for (int64_t lane = 0; lane < width; lane += vector_lanes) {
                    float* sum = sums[i] + j + lane;
                    store(sum, load(sum) + thin_.scale * load(part + i * block_columns + lane));
                }
            }
        }
    }

private:
    const ThinMatmul<T>& thin_;
    AnyLayout left_;
    Band right_;
};

// sums (+)= strip * band. The processor does not foresee the jump to the next strip, so the panels ask for its rows, a
// few each.
template <class T>
void strip_matmul(Rows sums, AnyLayout strip, const Band& band, int64_t rows, int64_t columns, int64_t words,
                  bool accumulate) {
    const int64_t rows_a_panel = divide_up(block_rows, divide_up(columns, block_columns));
    int64_t asked = 0;
    for (int64_t j = 0; j < columns; j += block_columns) {
        const int64_t width = std::min<int64_t>(block_columns, round_up(columns - j, vector_lanes));
        for (int64_t i = 0; i < rows; i++) prefetch(sums[i] + j, width);  // they have the whole matmul to arrive in
        for (int64_t i = 0; i < rows_a_panel && asked < block_rows; i++, asked++)
            prefetch(strip.from_row(block_rows + asked).data, words);
        tile_matmul<T>(sums.at(0, j), strip, band.panel_at(j), rows, width, words, accumulate);
    }
}

// c itself, if sums that are written `unit` at a time need nothing more done to them.
template <class Out>
float* as_sums(const GemmOutput<Out>& c, int64_t n, int64_t unit) {
    if constexpr (std::is_same_v<Out, float>) {
        if (c.scale == 1 && c.bias == nullptr && n % unit == 0) return c.data;
    }
    return nullptr;
}

template <class In, class Out>
void own_gemm(GemmOutput<Out> c, Operand<In> a, Operand<In> b, int64_t m, int64_t n, int64_t k,
              const ThinTerm<In>* thin) {
    const int64_t slabs = divide_up(words_for<In>(k), slab_words);
    const int64_t slab = round_up(divide_up(k, slabs), 32);  // whole cache lines
    const int64_t band_width = band_columns(words_for<In>(slab));

    // Sums that are finished in one slab need only one strip of scratch, which stays in the first-level cache.
    Rows sums{as_sums(c, n, vector_lanes), c.stride};
    const bool in_place = sums.data != nullptr;
    const bool one_strip = !in_place && slabs == 1;
    if (!in_place) {
        sums.stride = cache_friendly_stride(one_strip ? band_width : n);
        sums.data = sums_scratch.get((one_strip ? block_rows : m) * sums.stride);
    }

    for (int64_t first = 0; first < k; first += slab) {
        const int64_t depth = std::min(slab, k - first);
        const bool finishes = !in_place && first + depth == k;
        const AnyLayout left = words_of(a.at(0, first), m, depth, a_scratch);
        for (int64_t j = 0; j < n; j += band_width) {
            const int64_t columns = std::min(band_width, n - j);
            const Band band(b.at(first, j), depth, columns, b_scratch);
            for (int64_t i = 0; i < m; i += block_rows) {
                const int64_t rows = std::min<int64_t>(block_rows, m - i);
                const Rows strip_sums = one_strip ? sums : sums.at(i, j);
                strip_matmul<In>(strip_sums, left.from_row(i), band, rows, columns, words_for<In>(depth),
                                 first > 0 || (in_place && c.accumulate));
                if (thin != nullptr && first + depth == k) thin->add_to(strip_sums, i, rows, j, columns);
                for (int64_t row = 0; finishes && row < rows; row++) finish(c, i + row, j, strip_sums[row], columns);
            }
        }
    }
}

// Our own matmul has the instructions that it was compiled for. oneDNN is used where the processor has better ones:
// for AMX, and in a portable build.
template <class T>
bool onednn_is_faster() {
    const OnednnAbilities& can = onednn_abilities();
    return std::is_same_v<T, float> ? can.avx512 && vector_lanes < 16 : can.bf16 && (can.amx || per_word<T> == 1);
}

}  // namespace

template <class In, class Out>
void gemm(GemmOutput<Out> c, Operand<In> a, Operand<In> b, int64_t m, int64_t n, int64_t k,
          const ThinMatmul<In>& thin) {
    std::optional<ThinTerm<In>> term;
    if (thin.k > 0) term.emplace(thin, m, n);
    if (!onednn_is_faster<In>()) return own_gemm(c, a, b, m, n, k, term ? &*term : nullptr);
    if (float* out = as_sums(c, n, 1); out != nullptr && !term)
        return onednn_gemm({out, c.stride, c.accumulate}, a, b, m, n, k);
    const Rows sums{sums_scratch.get(m * cache_friendly_stride(n)), cache_friendly_stride(n)};
    onednn_gemm({sums.data, sums.stride, false}, a, b, m, n, k);
    for (int64_t row = 0; term && row < m; row += block_rows)
        term->add_to(sums.at(row, 0), row, std::min<int64_t>(block_rows, m - row), 0, n);
    for (int64_t row = 0; row < m; row++) finish(c, row, 0, sums[row], n);
}

template void gemm(GemmOutput<float>, Operand<float>, Operand<float>, int64_t, int64_t, int64_t,
                   const ThinMatmul<float>&);
template void gemm(GemmOutput<float>, Operand<Bf16>, Operand<Bf16>, int64_t, int64_t, int64_t, const ThinMatmul<Bf16>&);
template void gemm(GemmOutput<Bf16>, Operand<Bf16>, Operand<Bf16>, int64_t, int64_t, int64_t, const ThinMatmul<Bf16>&);

bool has_bf16_instructions() { return per_word<Bf16> == 2 || onednn_abilities().bf16; }

}  // namespace titanite::cpu
