// A large matmul is many TileMatmuls, in an order that has each find its operands in the cache:
//
//     for each slab of the depth, of up to 512 words
//         for each band of b's columns          packed once, and then it stays in the second-level cache
//             for each strip of 6 rows of a     read where it lies, unless a is transposed
//                 for each panel of the band    6 x 64 sums in registers (6 x 16 with AVX2)
//
// A strip's multiply-adds hide the fetching of the next strip, and a band's last strips that of the next band. So
// multiply-adds are the limit.
#include "kernels/cpu/gemm.h"

#include <unistd.h>

#include <array>
#include <optional>

#include "kernels/cpu/gemm_operands.h"
#include "kernels/cpu/onednn.h"

namespace titanite::cpu {
namespace {

constexpr int64_t slab_words = 512;
constexpr int64_t fetching_strips = 24;  // enough to hide a band's journey from memory

thread_local Scratch a_scratch;
thread_local Scratch b_scratch;
thread_local Scratch sums_scratch;
thread_local std::array<Scratch, 2> thin_scratch;

// The slabs are even, and start on cache lines.
template <class T>
int64_t slab_depth(int64_t k) {
    return round_up(divide_up(k, divide_up(words_for<T>(k), slab_words)), 32);
}

// A band fills a quarter of the second-level cache, which must also hold what the next is packed from.
template <class T>
int64_t band_columns(int64_t k) {
    static const int64_t cache_bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20);
    return cache_bytes / 4 / (4 * round_up(words_for<T>(slab_depth<T>(k)), 64)) / block_columns * block_columns;
}

// What is read first for the band at (first, column) of b. With a slab's first band, a's slab is new too.
template <class In, class Out>
std::array<Region, 2> start_of_band(const Gemm<In, Out>& op, int64_t first, int64_t column) {
    const int64_t depth = std::min(slab_depth<In>(op.k), op.k - first);
    const Region b = op.b.at(first, column).region(depth, std::min(band_columns<In>(op.k), op.n - column));
    if (column > 0) return {b};
    const int64_t rows = std::min<int64_t>(op.m, op.a.transposed ? Slab<In>::chunk_rows : block_rows);
    return {b, op.a.at(0, first).region(rows, depth)};
}

// One row of finished sums becomes that of c at (row, column).
template <class Out>
void finish(const GemmOutput<Out>& c, int64_t row, int64_t column, const float* sums, int64_t count) {
    Out* out = c.data + row * c.stride + column;
    const Out* addend = c.accumulate ? out : c.bias != nullptr ? c.bias + column : nullptr;
    int64_t i = 0;
    for (; i + vector_lanes <= count; i += vector_lanes)
        store_narrowed(out + i, addend == nullptr ? load(sums + i) : load(sums + i) + load_widened(addend + i));
    for (; i < count; i++) out[i] = narrow<Out>(addend == nullptr ? sums[i] : sums[i] + widen(addend[i]));
}

// Adds a ThinMatmul to sums that are still in the cache.
template <class T>
class ThinTerm {
public:
    template <class Out>
    explicit ThinTerm(const Gemm<T, Out>& op)
        : scale_(op.c.scale * op.thin.scale),
          left_(op.thin.a, op.m, op.thin.k, thin_scratch[0]),
          right_(op.thin.b, op.thin.k, op.n, thin_scratch[1]) {}

    void add_to(Rows sums, int64_t row, int64_t rows, Extent columns) {
        right_.multiply(sums, left_.strip_at(row), rows, columns, true, scale_);
    }

private:
    float scale_;
    Slab<T> left_;
    Band<T> right_;
};

// c itself, if scaled sums that are written `unit` at a time need nothing more done to them.
template <class Out>
float* as_sums(const GemmOutput<Out>& c, int64_t n, int64_t unit) {
    if constexpr (std::is_same_v<Out, float>) {
        if (c.bias == nullptr && n % unit == 0) return c.data;
    }
    return nullptr;
}

template <class In, class Out>
void by_tiles(const Gemm<In, Out>& op, const Gemm<In, Out>* next, std::optional<ThinTerm<In>>& thin) {
    const GemmOutput<Out>& c = op.c;
    const int64_t m = op.m, n = op.n, k = op.k, slab = slab_depth<In>(k), band_width = band_columns<In>(k);
    const int64_t strips = divide_up(m, block_rows), fetching = std::min(strips, fetching_strips);

    // Sums that are finished in one slab need only one strip of scratch, which stays in the first-level cache.
    Rows sums{as_sums(c, n, vector_lanes), c.stride};
    const bool in_place = sums.data != nullptr;
    const bool one_strip = !in_place && k <= slab;
    if (!in_place) {
        sums.stride = cache_friendly_stride(one_strip ? band_width : n);
        sums.data = sums_scratch.get((one_strip ? block_rows : m) * sums.stride);
    }

    for (int64_t first = 0; first < k; first += slab) {
        const int64_t depth = std::min(slab, k - first);
        const bool is_last = first + depth == k, finishes = is_last && !in_place;
        const bool accumulate = first > 0 || (in_place && c.accumulate);
        Slab<In> left(op.a.at(0, first), m, depth, a_scratch);
        for (int64_t j = 0; j < n; j += band_width) {
            const int64_t columns = std::min(band_width, n - j);
            const Band<In> band(op.b.at(first, j), depth, columns, b_scratch);
            const auto coming = j + columns < n   ? start_of_band(op, first, j + columns)
                                : !is_last        ? start_of_band(op, first + depth, 0)
                                : next != nullptr ? start_of_band(*next, 0, 0)
                                                  : std::array<Region, 2>{};
            for (int64_t i = 0; i < m; i += block_rows) {
                const int64_t rows = std::min<int64_t>(block_rows, m - i);
                const AnyLayout strip = left.strip_at(i);
                const Rows strip_sums = one_strip ? sums : sums.at(i, j);

                Lookahead ahead;
                if (finishes) ahead.add(Region::of(c.data + i * c.stride + j, c.stride, rows, columns));
                const float* next_sums = i + rows < m ? strip_sums[rows] : sums[0] + j + columns;
                if (!one_strip) ahead.add(Region::of(next_sums, sums.stride, rows, columns));
                for (const Region& region : left.after(i)) ahead.add(region);
                for (const Region& region : coming)
                    ahead.add(region.part(i / block_rows + fetching - strips, fetching));

                band.multiply(strip_sums, strip, rows, {0, columns}, accumulate, c.scale, &ahead);
                ahead.fetch_rest();
                if (thin && is_last) thin->add_to(strip_sums, i, rows, {j, columns});
                for (int64_t row = 0; finishes && row < rows; row++) finish(c, i + row, j, strip_sums[row], columns);
            }
        }
    }
}

template <class In, class Out>
void by_onednn(const Gemm<In, Out>& op, std::optional<ThinTerm<In>>& thin) {
    const GemmOutput<Out>& c = op.c;
    const int64_t m = op.m, n = op.n;
    if (float* out = as_sums(c, n, 1); out != nullptr && c.scale == 1 && !thin)
        return onednn_gemm({out, c.stride, c.accumulate}, op.a, op.b, m, n, op.k);
    const Rows sums{sums_scratch.get(m * cache_friendly_stride(n)), cache_friendly_stride(n)};
    onednn_gemm({sums.data, sums.stride, false}, op.a, op.b, m, n, op.k);
    if (c.scale != 1) std::for_each(sums[0], sums[m], [scale = c.scale](float& sum) { sum *= scale; });
    for (int64_t row = 0; thin && row < m; row += block_rows)
        thin->add_to(sums.at(row, 0), row, std::min<int64_t>(block_rows, m - row), {0, n});
    for (int64_t row = 0; row < m; row++) finish(c, row, 0, sums[row], n);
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
void gemm(const Gemm<In, Out>& op, const Gemm<In, Out>* next) {
    std::optional<ThinTerm<In>> thin;
    if (op.thin.k > 0) thin.emplace(op);
    onednn_is_faster<In>() ? by_onednn(op, thin) : by_tiles(op, next, thin);
}

template void gemm(const Gemm<float>&, const Gemm<float>*);
template void gemm(const Gemm<Bf16>&, const Gemm<Bf16>*);
template void gemm(const Gemm<Bf16, Bf16>&, const Gemm<Bf16, Bf16>*);

bool has_bf16_instructions() { return per_word<Bf16> == 2 || onednn_abilities().bf16; }

}  // namespace titanite::cpu
