// Memory bandwidth is the limit. Neighbouring threads have neighbouring vecs of a row, so each look-up is one stretch
// of memory, however the rows are scattered.
#include <cmath>

#include "kernels/bags.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int64_t window = RowGradients::gpu_window;

// A thread owns one vec of a bag.
template <class T, int n>
__global__ void pool_rows_kernel(Matrix<T> out, Matrix<const float> table, const int64_t* rows,
                                 const int32_t* offsets) {
    const auto [bag, column] = my_vec<n>(out.columns);
    if (bag >= out.rows) return;
    const int32_t end = offsets[bag + 1];
    Vec<n> sum;
#pragma unroll 4
    for (int32_t i = offsets[bag]; i < end; i++) sum.add(load<n>(table[rows[i]] + column));
    store(out[bag] + column, sum);
}

// RowGradients, as the kernels see them.
template <class T, int n>
struct Gradients {
    __device__ bool starts_row(int64_t i) const { return i < size && (i == 0 || rows[i - 1] != rows[i]); }

    // Of the look-ups of the row that starts at `first`. Most rows have one, so the search starts with short steps.
    __device__ int64_t end_of_row(int64_t first) const {
        const int64_t row = rows[first];
        int64_t last = first;
        int64_t step = 1;
        for (; last + step < size && rows[last + step] == row; step *= 2) last += step;
        while ((step /= 2) > 0) last += last + step < size && rows[last + step] == row ? step : 0;
        return last + 1;
    }

    __device__ void add_lookups(Vec<n>& sum, int64_t first, int64_t end, int64_t column) const {
#pragma unroll 4
        for (int64_t i = first; i < end; i++) sum.add(load<n>(dy[bags[i]] + column));
    }

    // One vec of a row's gradient. A hot row can be in every bag, and goes a window at a time.
    __device__ Vec<n> sum(int64_t first, int64_t end, int64_t column) const {
        const int64_t windows_start = min(round_up(first, window), end);
        const int64_t windows_end = max(end / window * window, windows_start);
        Vec<n> total;
        add_lookups(total, first, windows_start, column);
#pragma unroll 4
        for (int64_t i = windows_start; i < windows_end; i += window) total.add(load<n>(windows[i / window] + column));
        add_lookups(total, windows_end, end, column);
        return total;
    }

    const int64_t* rows;
    const int32_t* bags;
    int64_t size;
    Matrix<const T> dy;
    Matrix<float> windows;
};

// A thread owns one vec of a window.
template <class T, int n>
__global__ void sum_windows_kernel(Gradients<T, n> g) {
    const auto [number, column] = my_vec<n>(g.dy.columns);
    const int64_t first = number * window;
    if (number >= g.windows.rows || g.rows[first] != g.rows[first + window - 1]) return;
    Vec<n> sum;
    g.add_lookups(sum, first, first + window, column);
    store(g.windows[number] + column, sum);
}

// In the next three, a team of `lanes` threads owns a look-up, and has work if that is its row's first.
struct TeamPlace {
    int64_t first;
    int member;
};
__device__ TeamPlace my_team(int lanes) { return {thread_index() / lanes, lane() % lanes}; }

// Calls use(column, that vec of the row's gradient) for this thread's vecs.
template <class T, int n, class Use>
__device__ void for_my_vecs(const Gradients<T, n>& g, int lanes, const Use& use) {
    const TeamPlace team = my_team(lanes);
    if (!g.starts_row(team.first)) return;
    const int64_t end = g.end_of_row(team.first);
    for (int column = team.member * n; column < g.dy.columns; column += lanes * n)
        use(column, g.sum(team.first, end, column));
}

template <class T, int n>
__global__ void square_row_gradients_kernel(float* squares, Gradients<T, n> g, int lanes) {
    float total = 0;
    for_my_vecs(g, lanes, [&](int /*column*/, const Vec<n>& sum) {
        for (int i = 0; i < n; i++) total += sum[i] * sum[i];
    });
    total = warp_reduce(total, lanes);
    const TeamPlace team = my_team(lanes);
    if (team.first < g.size && team.member == 0) squares[team.first] = total;
}

template <class T, int n>
__global__ void add_row_gradients_kernel(Matrix<float> dtable, Gradients<T, n> g, int lanes) {
    for_my_vecs(g, lanes, [&](int column, Vec<n> sum) {
        float* place = dtable[g.rows[my_team(lanes).first]] + column;
        sum.add(load<n>(place));
        store(place, sum);
    });
}

struct AdagradStep {
    const float* clip;
    const float* squares;
    bool is_row_wise;
    float row_width;
    float lr;
    float eps;
};

template <class T, int n>
__global__ void sparse_adagrad_kernel(Matrix<float> table, Matrix<float> sums, Gradients<T, n> g, int lanes,
                                      AdagradStep step) {
    const float factor = *step.clip;
    if (std::isnan(factor)) return;
    const TeamPlace team = my_team(lanes);
    const bool has_work = g.starts_row(team.first);
    const int64_t row = has_work ? g.rows[team.first] : 0;
    float of_row = 0;
    if (step.is_row_wise && has_work && team.member == 0)
        of_row = *sums[row] += factor * factor * step.squares[team.first] / step.row_width;
    of_row = __shfl_sync(all_lanes, of_row, 0, lanes);

    for_my_vecs(g, lanes, [&](int column, const Vec<n>& sum) {
        Vec<n> weight = load<n>(table[row] + column);
        Vec<n> square = step.is_row_wise ? Vec<n>{} : load<n>(sums[row] + column);
        for (int i = 0; i < n; i++) {
            const float clipped = factor * sum[i];
            square[i] = step.is_row_wise ? of_row : square[i] + clipped * clipped;
            weight[i] -= step.lr * clipped / (sqrtf(square[i]) + step.eps);
        }
        store(table[row] + column, weight);
        if (!step.is_row_wise) store(sums[row] + column, square);
    });
}

// out[block] = the sum of the numbers that the block's threads meet as the grid strides over x.
__global__ void add_up_squares_kernel(float* out, const float* x, int64_t size) {
    float sum = 0;
#pragma unroll 4
    for (int64_t i = thread_index(); i < size; i += static_cast<int64_t>(gridDim.x) * blockDim.x) sum += x[i];
    sum = block_reduce(sum);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

// Adds up the windows, and calls body(gradients, lanes, shape) to launch a kernel of teams that also uses `others`.
template <class Body>
void with_teams(Gpu& gpu, const RowGradients& g, const Tensor& other, const Tensor& another, const Body& body) {
    const int64_t width = g.dy.columns();
    const Tensor windows = gpu.scratch(DType::fp32, g.size() / window, width);
    with_float_type(g.dy.dtype(), [&]<class T>(T) {
        with_vecs<float>(width, reads(g.dy, other, another), [&]<int n>(Vecs<float, n>) {
            const Gradients<T, n> gradients{row_numbers(g.sorted), g.bags.data<int32_t>(), g.size(), g.dy, windows};
            launch<sum_windows_kernel<T, n>>(gpu, one_thread_each(windows.size() / n), gradients);
            const int lanes = team_for(width / n);
            body(gradients, lanes, one_thread_each(g.size() * lanes));
        });
    });
}

}  // namespace

void PoolRows::cuda(Gpu& gpu) const {
    with_float_type(out.dtype(), [&]<class T>(T) {
        with_vecs<float>(out.columns(), reads(out, table), [&]<int n>(Vecs<float, n>) {
            launch<pool_rows_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, table, row_numbers(rows),
                                           offsets.data<int32_t>());
        });
    });
}

void SquareRowGradients::cuda(Gpu& gpu) const {
    with_teams(gpu, g, {}, {}, [&]<class T, int n>(const Gradients<T, n>& gradients, int lanes, const Shape& shape) {
        launch<square_row_gradients_kernel<T, n>>(gpu, shape, squares.data<float>(), gradients, lanes);
    });
    const int threads = threads_for(g.size());
    const Tensor parts = gpu.scratch(DType::fp32, summing_blocks(gpu, g.size() / threads + 1, threads, 1));
    launch<add_up_squares_kernel>(gpu, {parts.size(), threads, reduce_bytes}, parts.data<float>(),
                                  squares.data<float>(), g.size());
    finish_sums(gpu, parts, total, {}, false);
}

void AddRowGradients::cuda(Gpu& gpu) const {
    with_teams(gpu, g, dtable, {},
               [&]<class T, int n>(const Gradients<T, n>& gradients, int lanes, const Shape& shape) {
                   launch<add_row_gradients_kernel<T, n>>(gpu, shape, dtable, gradients, lanes);
               });
}

void SparseAdagrad::cuda(Gpu& gpu) const {
    const AdagradStep step{
        clip.data<float>(), squares.data<float>(), static_cast<bool>(squares), static_cast<float>(row_width), lr, eps};
    with_teams(gpu, g, table, squares ? Tensor() : sums,
               [&]<class T, int n>(const Gradients<T, n>& gradients, int lanes, const Shape& shape) {
                   launch<sparse_adagrad_kernel<T, n>>(gpu, shape, table, sums, gradients, lanes, step);
               });
}

}  // namespace titanite
