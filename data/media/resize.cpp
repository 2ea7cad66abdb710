// The width changes first and then the height, in fixed point, with rounding to 8 bits after each pass.
// Training notices those roundings, so they are made where and how torchvision makes them.
#include "data/media/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace titanite {
namespace {

// Keys' cubic with a = -0.5.
double cubic(double x) {
    x = std::abs(x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    if (x < 2) return ((-0.5 * x + 2.5) * x - 4) * x + 2;
    return 0;
}

// Along one axis, output i is the sum over j < count[i] of weights[i * stride + j] * input[first[i] + j] / 2^bits.
struct Filter {
    std::vector<int64_t> first;
    std::vector<int64_t> count;
    std::vector<int16_t> weights;
    int64_t stride = 0;
    int bits = 0;
};

Filter make_filter(int64_t inputs, int64_t outputs) {
    const double scale = static_cast<double>(inputs) / outputs;
    const double widening = std::max(scale, 1.0);  // when shrinking, so that every input counts
    const double reach = 2 * widening;
    Filter filter{.stride = 2 * static_cast<int64_t>(std::ceil(reach)) + 1};

    std::vector<double> exact(outputs * filter.stride);
    for (int64_t i = 0; i < outputs; i++) {
        const double centre = scale * (i + 0.5);
        const int64_t first = std::max<int64_t>(std::floor(centre - reach + 0.5), 0);
        const int64_t count = std::min<int64_t>(std::floor(centre + reach + 0.5), inputs) - first;
        double* weights = &exact[i * filter.stride];
        for (int64_t j = 0; j < count; j++) weights[j] = cubic((first + j - centre + 0.5) * (1 / widening));
        const double total = std::accumulate(weights, weights + count, 0.0);
        for (int64_t j = 0; j < count; j++) weights[j] /= total;
        filter.first.push_back(first);
        filter.count.push_back(count);
    }

    // As many fractional bits as leave the largest weight inside 16.
    const double largest = *std::max_element(exact.begin(), exact.end());
    while (filter.bits < 22 && std::lround(largest * (2 << filter.bits)) <= INT16_MAX) filter.bits++;
    for (const double weight : exact) filter.weights.push_back(std::lround(weight * (1 << filter.bits)));
    return filter;
}

// Filters across lines of `length` bytes: each output line is a weighted sum of whole input lines, which vectorises.
void blend_lines(const Filter& filter, const uint8_t* in, uint8_t* out, int64_t length) {
    constexpr int64_t piece = 1536;
    const int bits = filter.bits;
    int32_t sums[piece];
    for (int64_t i = 0; i < std::ssize(filter.first); i++) {
        for (int64_t start = 0; start < length; start += piece) {
            const int64_t bytes = std::min(piece, length - start);
#pragma omp simd
            for (int64_t x = 0; x < bytes; x++) sums[x] = 1 << (bits - 1);
            for (int64_t j = 0; j < filter.count[i]; j++) {
                const int16_t weight = filter.weights[i * filter.stride + j];
                const uint8_t* line = in + (filter.first[i] + j) * length + start;
#pragma omp simd
                for (int64_t x = 0; x < bytes; x++) sums[x] += weight * line[x];
            }
            uint8_t* line = out + i * length + start;
#pragma omp simd
            for (int64_t x = 0; x < bytes; x++) {
                const int32_t value = sums[x] >> bits;
                line[x] = value < 0 ? 0 : value > 255 ? 255 : value;
            }
        }
    }
}

// (rows, columns, 3) to (columns, rows, 3).
void transpose(const uint8_t* in, uint8_t* out, int64_t rows, int64_t columns) {
    for (int64_t x = 0; x < columns; x++) {
        for (int64_t y = 0; y < rows; y++) std::memcpy(out + 3 * (x * rows + y), in + 3 * (y * columns + x), 3);
    }
}

// A band of rows at a time is transposed, so that its columns become lines.
Image resize_width(const Image& image, int64_t width) {
    constexpr int64_t band = 64;
    const Filter filter = make_filter(image.size.width, width);
    Image result{{width, image.size.height}, std::vector<uint8_t>(3 * width * image.size.height)};
    std::vector<uint8_t> before(3 * band * image.size.width), after(3 * band * width);
    for (int64_t top = 0; top < image.size.height; top += band) {
        const int64_t rows = std::min(band, image.size.height - top);
        transpose(&image.rgb[3 * top * image.size.width], before.data(), rows, image.size.width);
        blend_lines(filter, before.data(), after.data(), 3 * rows);
        transpose(after.data(), &result.rgb[3 * top * width], width, rows);
    }
    return result;
}

Image resize_height(const Image& image, int64_t height) {
    Image result{{image.size.width, height}, std::vector<uint8_t>(3 * image.size.width * height)};
    blend_lines(make_filter(image.size.height, height), image.rgb.data(), result.rgb.data(), 3 * image.size.width);
    return result;
}

}  // namespace

Image resize(const Image& image, ImageSize size) {
    if (size.width == image.size.width) return resize_height(image, size.height);
    if (size.height == image.size.height) return resize_width(image, size.width);
    return resize_height(resize_width(image, size.width), size.height);
}

}  // namespace titanite
