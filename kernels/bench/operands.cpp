#include "kernels/bench/operands.h"

#include <algorithm>
#include <cstring>

#include "kernels/elementwise.h"

namespace titanite::bench {
namespace {

constexpr int64_t margin = 64;     // elements before and after a padded tensor
constexpr int64_t period = 65521;  // of a large tensor's numbers: a prime, so that its rows still differ

template <class Body>
void with_type(DType dtype, const Body& body) {
    if (dtype == DType::int32) return body(int32_t{});
    if (dtype == DType::uint8) return body(uint8_t{});
    with_float_type(dtype, body);
}

// A signalling NaN in both float types, so that even adding to it shows, and negative as an int32. Each tensor has its
// own, so that copying it from another shows too.
Bytes poison(size_t index, int64_t bytes) {
    const std::vector<uint16_t> words(divide_up(bytes, 2), 0xff81 + index);
    const auto* first = reinterpret_cast<const std::byte*>(words.data());
    return {first, first + bytes};
}

Bytes encode(const std::vector<float>& values, DType dtype, DType precision) {
    Bytes bytes(values.size() * size_of(dtype));
    with_type(dtype, [&]<class T>(T) {
        std::transform(values.begin(), values.end(), reinterpret_cast<T*>(bytes.data()), [&](float value) {
            if constexpr (std::is_integral_v<T>) {
                return static_cast<T>(value);
            } else {
                return narrow<T>(precision == DType::bf16 ? widen(narrow<Bf16>(value)) : value);
            }
        });
    });
    return bytes;
}

void upload_repeated(Device& device, const Tensor& tensor, const Bytes& pattern) {
    const int64_t length = std::ssize(pattern) / size_of(tensor.dtype());
    for (int64_t first = 0; first < tensor.size(); first += length) {
        const Tensor part = tensor.slice_rows(first, std::min(length, tensor.size() - first));
        device.upload(part, pattern.data(), part.bytes());
    }
}

}  // namespace

std::string Layout::text() const {
    if (kind == dense) return "dense";
    if (kind == padded) return "padded";
    return fmt::format("tensor {} with an odd {}", odd_tensor, kind == odd_start ? "start" : "stride");
}

bool Operand::is_among(const TensorList& list) const {
    return std::any_of(list.begin(), list.end(),
                       [&](const Tensor* other) { return other != nullptr && other->address() == tensor.address(); });
}

int64_t Operand::byte_of_row(int64_t row) const {
    return compared.address() - watched.address() + row * compared.stride() * size_of(compared.dtype());
}

const Operand& Operands::allocate(int64_t rows, int64_t columns, const Form& form) {
    const Layout& layout = setup_.layout;
    const auto odd = [&](Layout::Kind kind) { return layout.kind == kind && layout.odd_tensor == list_.size(); };
    const bool dense = layout.kind == Layout::dense;
    const auto gap = static_cast<int64_t>(8 + list_.size() % 3 * 8);  // so that mixing up two strides shows
    const int64_t stride = dense || form.contiguous ? columns : round_up(columns, 8) + gap + odd(Layout::odd_stride);
    const int64_t start = dense ? 0 : margin + odd(Layout::odd_start);
    const int64_t before = form.per_token ? setup_.rows_before : 0;
    EXPECT(dense || before == 0);

    const DType stored = form.dtype.value_or(setup_.widened ? DType::fp32 : setup_.dtype);
    const Tensor whole = device_.empty(stored, start + (before + rows) * stride + (dense ? 0 : margin));
    if (before > 0) device_.run(Zero{whole.slice_rows(0, before * stride)});
    const Tensor tensor =
        whole.slice_rows(start, (before + rows) * stride).reshape(before + rows, stride).slice_columns(0, columns);
    list_.push_back({tensor, tensor.slice_rows(before, rows),
                     whole.slice_rows(before * stride, whole.rows() - before * stride),
                     form.dtype.value_or(setup_.dtype)});
    return list_.back();
}

Tensor Operands::output(int64_t rows, int64_t columns, const Form& form) {
    const Operand& made = allocate(rows, columns, form);
    if (device_.is_null()) return made.tensor;
    upload_repeated(device_, made.watched, poison(list_.size() - 1, std::min<int64_t>(made.watched.bytes(), 1 << 20)));
    return made.tensor;
}

Tensor Operands::input(int64_t rows, int64_t columns, const Form& form, double deviation, double mean) {
    const int64_t count = device_.is_null() ? 0 : std::min(period, rows * columns);
    return given(rows, columns, form, noise(Random(list_.size(), "inputs"), count, deviation, mean));
}

Tensor Operands::given(int64_t rows, int64_t columns, const Form& form, const std::vector<float>& values) {
    allocate(rows, columns, form);
    fill(list_.size() - 1, values);
    return list_.back().tensor;
}

void Operands::fill(size_t index, const std::vector<float>& values) {
    if (device_.is_null()) return;
    const Operand& operand = list_[index];
    EXPECT(!values.empty() || operand.compared.size() == 0);
    const Bytes pattern = encode(values, operand.tensor.dtype(), operand.precision);
    if (setup_.layout.kind == Layout::dense) return upload_repeated(device_, operand.watched, pattern);

    Bytes image = poison(index, operand.watched.bytes());
    const int64_t row_bytes = operand.compared.columns() * size_of(operand.compared.dtype());
    for (int64_t row = 0, from = 0; row < operand.compared.rows(); row++) {
        for (int64_t done = 0; done < row_bytes;) {
            const int64_t count = std::min(row_bytes - done, std::ssize(pattern) - from);
            std::memcpy(&image[operand.byte_of_row(row) + done], &pattern[from], count);
            done += count;
            from = (from + count) % std::ssize(pattern);
        }
    }
    device_.upload(operand.watched, image.data(), std::ssize(image));
}

void Operands::settle(const TensorList& written) {
    const Operands& source = reference_ != nullptr ? *reference_ : *this;
    for (size_t index = 0; index < list_.size(); index++) {
        if (!list_[index].is_among(written)) continue;
        const Operand& original = source.list_[index];
        const Bytes bytes = source.snapshot(index);
        std::vector<float> values(original.compared.size());
        for (int64_t row = 0; row < original.compared.rows(); row++)
            read_row(&values[row * original.compared.columns()], original, bytes, row);
        fill(index, values);
    }
}

Bytes Operands::snapshot(size_t index) const {
    Bytes bytes(list_[index].watched.bytes());
    device_.download(bytes.data(), list_[index].watched);
    return bytes;
}

void read_row(float* values, const Operand& operand, const Bytes& snapshot, int64_t row) {
    with_type(operand.compared.dtype(), [&]<class T>(T) {
        const T* first = reinterpret_cast<const T*>(snapshot.data() + operand.byte_of_row(row));
        std::transform(first, first + operand.compared.columns(), values, [](T value) { return widen(value); });
    });
}

// The sum of four uniform numbers, each a quarter of one draw.
std::vector<float> noise(const Random& random, int64_t count, double deviation, double mean) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t word = random.bits(i);
        const uint64_t sum = (word & 0xffff) + (word >> 16 & 0xffff) + (word >> 32 & 0xffff) + (word >> 48);
        values[i] = static_cast<float>(mean + deviation * std::numbers::sqrt3 * (sum * 0x1p-16 - 2));
    }
    return values;
}

}  // namespace titanite::bench
