// How kernels read and write tensors: a vec of neighbouring elements at a time, widened to floats.
//
// Memory is fastest when each thread moves 16 bytes at once and a warp's 32 vecs lie side by side. That needs aligned
// rows, so a kernel is a template on the vec's length n, and with_vecs() picks the longest that the tensors allow.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"

namespace titanite::cuda {

// A Tensor as a kernel sees it. Offsets are 64-bit, since a tensor can have more than 2³¹ elements.
template <class T>
struct Matrix {
    Matrix(const Tensor& tensor)
        : data(tensor.data<std::remove_const_t<T>>()),
          rows(tensor.rows()),
          columns(tensor.columns()),
          stride(tensor.stride()) {}

    __device__ explicit operator bool() const { return data != nullptr; }
    __device__ T* operator[](int64_t row) const { return data + row * stride; }

    T* data;
    int64_t rows;
    int64_t columns;
    int64_t stride;
};

template <int n>
struct Vec {
    __device__ float& operator[](int i) { return values[i]; }
    __device__ float operator[](int i) const { return values[i]; }

    // this += factor * other
    __device__ void add(const Vec& other, float factor = 1) {
        for (int i = 0; i < n; i++) values[i] += factor * other[i];
    }

    float values[n] = {};
};

// The bits of n elements, aligned so that the compiler moves them in as few instructions as it can.
template <class T, int n>
struct alignas(std::min<size_t>(16, n * sizeof(T))) Bits {
    static constexpr int per_word = 4 / sizeof(T);
    uint32_t words[n / per_word];
};

// A bf16 is the upper half of a float.
template <class T>
__device__ float to_float(uint32_t low_bits) {
    if constexpr (std::is_same_v<T, uint8_t>) {
        return static_cast<float>(low_bits & 0xff);
    } else {
        return __uint_as_float(low_bits << (32 - 8 * sizeof(T)));
    }
}

template <int n, class T>
__device__ Vec<n> load(const T* from) {
    Vec<n> vec;
    if constexpr (n > 1) {
        constexpr int per_word = Bits<T, n>::per_word;
        const auto bits = *reinterpret_cast<const Bits<T, n>*>(from);
        for (int i = 0; i < n; i++) vec[i] = to_float<T>(bits.words[i / per_word] >> (i % per_word * 8 * sizeof(T)));
    } else if constexpr (std::is_same_v<T, float>) {
        vec[0] = *from;
    } else {
        vec[0] = to_float<T>(static_cast<uint32_t>(*from));
    }
    return vec;
}

template <class T, int n>
__device__ void store(T* to, const Vec<n>& vec) {
    constexpr bool is_fp32 = std::is_same_v<T, float>;
    if constexpr (n > 1) {
        Bits<T, n> bits;
        constexpr int words = n / Bits<T, n>::per_word;
        for (int i = 0; i < words; i++) {
            if constexpr (is_fp32) {
                bits.words[i] = __float_as_uint(vec[i]);
            } else {
                bits.words[i] = pack_bf16(vec[2 * i], vec[2 * i + 1]);
            }
        }
        if constexpr (words >= 4) {
            for (int i = 0; i < words; i += 4) store_words(to + i * Bits<T, n>::per_word, bits.words + i);
        } else {
            *reinterpret_cast<Bits<T, n>*>(to) = bits;
        }
    } else if constexpr (is_fp32) {
        *to = vec[0];
    } else {
        *to = static_cast<Bf16>(pack_bf16(vec[0], 0));
    }
}

// --- Choosing the kernel

template <class T, int n>
struct Vecs {};

// Whether `width` elements, from the start of any row of any of the tensors, are whole and aligned vecs of n.
inline bool divides_into(int n, int64_t width, const TensorList& tensors) {
    return width % n == 0 && std::all_of(tensors.begin(), tensors.end(), [n](const Tensor* tensor) {
               if (tensor == nullptr || !*tensor) return true;
               const int64_t alignment = std::min<int64_t>(16, n * size_of(tensor->dtype()));
               const bool is_vector = tensor->stride() == 1;
               return reinterpret_cast<uintptr_t>(tensor->address()) % alignment == 0 &&
                      (is_vector || tensor->stride() % n == 0);
           });
}

// Calls body(Vecs<T, n>{}). Vecs of 4 bf16 serve sizes such as 36, which is half of a ViT's head.
template <class T, class Body>
void with_vecs(int64_t width, const TensorList& tensors, const Body& body) {
    if constexpr (std::is_same_v<T, Bf16>) {
        if (divides_into(8, width, tensors)) return body(Vecs<T, 8>{});
    }
    if (divides_into(4, width, tensors)) return body(Vecs<T, 4>{});
    body(Vecs<T, 1>{});
}

// Likewise, with T the type of the first tensor.
template <class Body>
void with_vecs(int64_t width, const TensorList& tensors, const Body& body) {
    with_float_type(tensors[0]->dtype(), [&]<class T>(T) { with_vecs<T>(width, tensors, body); });
}

// --- Sharing out the work

constexpr int warp_size = 32;
constexpr int usual_threads = 256;

// A block for `count` pieces of work: whole warps, and no more than are needed.
inline int threads_for(int64_t count, int most = usual_threads) {
    return static_cast<int>(std::clamp<int64_t>(round_up(count, warp_size), warp_size, most));
}

inline Shape one_thread_each(int64_t count) { return {divide_up(count, usual_threads), threads_for(count)}; }

__device__ inline int64_t thread_index() { return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / warp_size); }

struct Place {
    int64_t row;
    int64_t column;
};

// Where this thread's vec starts, in a matrix of that many columns. The last threads' rows lie past its end.
template <int n>
__device__ Place my_vec(int64_t columns) {
    const int64_t first = thread_index() * n;
    return {first / columns, first % columns};
}

}  // namespace titanite::cuda
