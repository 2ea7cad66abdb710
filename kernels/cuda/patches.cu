// Unless a kernel says otherwise, a thread owns one vec of a patch. These run once a micro-batch, and take little of
// it.
#include "kernels/cuda/reduce.cuh"
#include "kernels/patches.h"

namespace titanite {
namespace {

using namespace cuda;

struct PerChannel {
    __device__ float operator[](int64_t channel) const { return channel == 0 ? red : channel == 1 ? green : blue; }

    float red, green, blue;
};

template <class T, int n>
__global__ void normalize_pixels_kernel(Matrix<T> out, Matrix<const uint8_t> pixels, PerChannel scale,
                                        PerChannel shift) {
    const auto [patch, column] = my_vec<n>(out.columns);
    if (patch >= out.rows) return;
    const int64_t channel = column / (out.columns / 3);
    Vec<n> vec = load<n>(pixels[patch] + column);
    for (int i = 0; i < n; i++) vec[i] = scale[channel] * vec[i] + shift[channel];
    store(out[patch] + column, vec);
}

// Patch i of `count` lies at i (side - 1) / (count - 1) in the table: `fraction` of the way from line `below` to the
// next.
struct Between {
    __device__ Between(int i, int count, int side) {
        const int64_t numerator = static_cast<int64_t>(i) * (side - 1);
        const int denominator = max(count - 1, 1);
        below = static_cast<int>(numerator / denominator);
        fraction = static_cast<float>(numerator % denominator) / static_cast<float>(denominator);
    }

    int below;
    float fraction;
};

// Calls body(row of the table, weight) for the four rows round a patch.
template <class Body>
__device__ void for_each_corner(const int32_t* place, int side, const Body& body) {
    const Between y(place[0], place[2], side);
    const Between x(place[1], place[3], side);
    for (int down = 0; down < 2; down++) {
        for (int right = 0; right < 2; right++) {
            body(min(y.below + down, side - 1) * side + min(x.below + right, side - 1),
                 (down == 1 ? y.fraction : 1 - y.fraction) * (right == 1 ? x.fraction : 1 - x.fraction));
        }
    }
}

template <class T, int n>
__global__ void add_positions_kernel(Matrix<T> x, Matrix<const T> table, Matrix<const int32_t> places, int side) {
    const Place mine = my_vec<n>(x.columns);
    if (mine.row >= x.rows) return;
    Vec<n> sum = load<n>(x[mine.row] + mine.column);
    for_each_corner(places[mine.row], side,
                    [&](int row, float weight) { sum.add(load<n>(table[row] + mine.column), weight); });
    store(x[mine.row] + mine.column, sum);
}

// A thread owns a patch, and finds the first of its four rows.
__global__ void positions_backward_corner_kernel(int32_t* corners, Matrix<const int32_t> places, int side) {
    if (thread_index() >= places.rows) return;
    const int32_t* place = places[thread_index()];
    corners[thread_index()] = Between(place[0], place[2], side).below * side + Between(place[1], place[3], side).below;
}

// A warp owns 32 vecs of a row of the table. It looks through the patches 32 at a time, and adds in their order those
// that lie next to its row, so no atomic addition is needed.
template <class T, int n>
__global__ void positions_backward_kernel(Matrix<float> dtable, Matrix<const T> dy, Matrix<const int32_t> places,
                                          const int32_t* corners, int side) {
    const Place mine = my_vec<n>(round_up(dy.columns, warp_size * n));
    if (mine.row >= dtable.rows) return;
    const bool inside = mine.column < dy.columns;
    Vec<n> sum = inside ? load<n>(dtable[mine.row] + mine.column) : Vec<n>{};
    for (int64_t first = 0; first < dy.rows; first += warp_size) {
        const int gap = first + lane() < dy.rows ? static_cast<int>(mine.row) - corners[first + lane()] : -1;
        unsigned near = __ballot_sync(all_lanes, gap == 0 || gap == 1 || gap == side || gap == side + 1);
        for (; near != 0 && inside; near &= near - 1) {
            const int64_t patch = first + __ffs(near) - 1;
            for_each_corner(places[patch], side, [&](int row, float weight) {
                if (row == mine.row) sum.add(load<n>(dy[patch] + mine.column), weight);
            });
        }
    }
    if (inside) store(dtable[mine.row] + mine.column, sum);
}

}  // namespace

void NormalizePixels::cuda(Gpu& gpu) const {
    with_vecs(out.columns() / 3, reads(out, pixels), [&]<class T, int n>(Vecs<T, n>) {
        launch<normalize_pixels_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, pixels,
                                              PerChannel{scale[0], scale[1], scale[2]},
                                              PerChannel{shift[0], shift[1], shift[2]});
    });
}

void AddPositions::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(x, table), [&]<class T, int n>(Vecs<T, n>) {
        launch<add_positions_kernel<T, n>>(gpu, one_thread_each(x.size() / n), x, table, places, side);
    });
}

void PositionsBackward::cuda(Gpu& gpu) const {
    if (dy.rows() == 0) return;
    const Tensor corners = gpu.scratch(DType::int32, dy.rows());
    launch<positions_backward_corner_kernel>(gpu, one_thread_each(dy.rows()), corners.data<int32_t>(), places, side);
    with_vecs(dy.columns(), reads(dy, dtable), [&]<class T, int n>(Vecs<T, n>) {
        launch<positions_backward_kernel<T, n>>(gpu,
                                                one_thread_each(dtable.rows() * round_up(dy.columns() / n, warp_size)),
                                                dtable, dy, places, corners.data<int32_t>(), side);
    });
}

}  // namespace titanite
