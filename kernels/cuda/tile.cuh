// Tiles of matrices in shared memory, and the loop that fetches one while the block works on the one before.
#pragma once

#include "kernels/cuda/vec.cuh"

namespace titanite::cuda {

// A rectangle of a matrix in global memory. Beyond its rows and columns, it reads as zeros and is not written.
template <class T>
struct Window {
    __device__ T* at(int row, int column) const { return data + row * stride + column; }
    __device__ bool has(int row, int column) const { return row < rows && column < columns; }

    // What lies right of and below (row, column), which may be nothing.
    __device__ Window from(int row, int column = 0) const {
        return {at(row, column), stride, rows - row, columns - column};
    }

    // Whether every row starts on a multiple of that many bytes.
    __device__ bool is_aligned(int bytes) const {
        return (reinterpret_cast<uintptr_t>(data) | stride * sizeof(T)) % bytes == 0;
    }

    T* data;
    int64_t stride;
    int rows;
    int columns;
};

template <class T>
__device__ Window<T> window(const Matrix<T>& matrix, int64_t row, int rows, int64_t column, int columns) {
    return {matrix[row] + column, matrix.stride, rows, columns};
}

// The kernels that use tiles have four warps.
constexpr int tile_threads = 4 * warp_size;

template <class T, int rows, int columns>
struct Tile {
    static constexpr int chunk = 16 / sizeof(T);
    // Shared memory serves 8 chunks at once if they lie in different banks. With one spare chunk in each row, the
    // chunks of a column do.
    static constexpr int stride = columns + chunk;

    __device__ const T* at(int row, int column) const { return values + row * stride + column; }

    // The whole block starts to copy the top left of a window here; pipeline() waits for it. A thread keeps to one
    // column of chunks, since working out addresses would otherwise take more instructions than the matmuls do.
    __device__ void fetch(const Window<const T>& from) {
        if (!from.is_aligned(16) || from.columns % chunk != 0) return fetch_slowly(from);
        constexpr int per_row = columns / chunk;
        constexpr int rows_at_once = tile_threads / per_row;
        const auto row = static_cast<int>(threadIdx.x % tile_threads / per_row);
        const auto column = static_cast<int>(threadIdx.x % per_row * chunk);
        const int rows_left = column < from.columns ? from.rows - row : 0;
        const T* source = from.at(row, column);
#pragma unroll
        for (int down = 0; down < rows; down += rows_at_once, source += rows_at_once * from.stride) {
            if (row < rows_at_once && row + down < rows)
                copy_async(values + (row + down) * stride + column, source, down < rows_left ? 16 : 0);
        }
    }

    __device__ void fetch_slowly(const Window<const T>& from) {
#pragma unroll 1
        for (int index = static_cast<int>(threadIdx.x); index < rows * columns; index += tile_threads) {
            const int row = index / columns;
            const int column = index % columns;
            values[row * stride + column] = from.has(row, column) ? *from.at(row, column) : T{};
        }
    }

    alignas(16) T values[rows * stride];
};

// All of a kernel's tiles, as one struct. 99 KiB is the most that every GPU from sm_80 on gives a block.
template <class Tiles>
__device__ Tiles& shared_tiles() {
    static_assert(sizeof(Tiles) <= 99 << 10);
    return *static_cast<Tiles*>(dynamic_shared());
}

// For each step in turn, fetch(step, side) and later use(step, side), where the side alternates between two sets of
// tiles. Tiles whose fetch was started before this are there by the first use too.
template <class Fetch, class Use>
__device__ __forceinline__ void pipeline(int steps, const Fetch& fetch, const Use& use) {
    if (steps > 0) fetch(0, 0);
    commit_copies();
    wait_copies<0>();
    for (int step = 0; step < steps; step++) {
        // After this, every thread's copies for this step have landed, and no warp still reads the other side.
        __syncthreads();
        if (step + 1 < steps) fetch(step + 1, (step + 1) % 2);
        commit_copies();
        use(step, step % 2);
        wait_copies<0>();
    }
}

// Rows are divided into groups (sequences, or experts) by offsets that only the GPU knows, and each group into tiles.
// Giving group g the numbers from offsets[g] / size + g onwards leaves room for all its tiles, with at most one to
// spare. So the host can size the grid, and a block can find its tile by bisection.
struct GroupTile {
    int group;
    int first;  // the tile's first row within the group; for a spare number, past its last
};

inline int64_t count_group_tiles(int64_t rows, int64_t groups, int size) {
    return rows == 0 ? 0 : rows / size + groups;
}

__device__ inline GroupTile find_group_tile(const int32_t* offsets, int groups, int size, int number) {
    int low = 0;
    for (int high = groups; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (offsets[middle] / size + middle <= number) {
            low = middle;
        } else {
            high = middle;
        }
    }
    const int within = number - (offsets[low] / size + low);
    return {low, within < 0 ? INT32_MAX : within * size};  // the first group need not start at row 0
}

}  // namespace titanite::cuda
