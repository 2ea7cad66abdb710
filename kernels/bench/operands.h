// The tensors of one case: seeded inputs and poisoned outputs, with the same numbers on any device and in any layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/random.h"
#include "kernels/device.h"

namespace titanite::bench {

using Bytes = std::vector<std::byte>;

// Where the tensors lie in memory. The last three surround each with poison, which must be neither used nor changed.
struct Layout {
    enum Kind {
        dense,       // each tensor is a whole allocation
        padded,      // rows lie apart, and all start on multiples of 16 bytes
        odd_start,   // padded, but one tensor starts an element late
        odd_stride,  // padded, but one tensor's rows are an element further apart
    };
    Kind kind = dense;
    size_t odd_tensor = 0;

    std::string text() const;
};

// What an operation asks of one tensor.
struct Form {
    std::optional<DType> dtype;  // by default that of the arithmetic
    bool contiguous = false;
    bool per_token = true;  // see Setup::rows_before
};

struct Setup {
    DType dtype;
    Layout layout;
    // Tensors with a row for each token start with this many more rows, all zeros, which are not compared. A few rows
    // can then lie beyond 2^31 elements, at no cost to the reference.
    int64_t rows_before = 0;
    // For the reference: numbers are rounded to `dtype` but kept in fp32, so that its results are not rounded at all.
    bool widened = false;
};

struct Operand {
    Tensor tensor;    // what the operation is given
    Tensor compared;  // its rows after Setup::rows_before
    Tensor watched;   // flat: those rows, and the poison round them
    DType precision;  // of its numbers, which may be less than its type's

    bool is_among(const TensorList& list) const;
    int64_t byte_of_row(int64_t row) const;  // within `watched`
};

class Operands {
public:
    // `reference` has been given the same calls already.
    Operands(Device& device, const Setup& setup, const Operands* reference = nullptr)
        : device_(device), setup_(setup), reference_(reference) {}

    // --- For the cases

    DType dtype() const { return setup_.dtype; }
    int64_t rows_before() const { return setup_.rows_before; }
    bool is_reference() const { return setup_.widened; }
    Random random() const { return {list_.size(), "choices"}; }

    Tensor output(int64_t rows, int64_t columns, const Form& form = {});
    Tensor input(int64_t rows, int64_t columns, const Form& form = {}, double deviation = 1, double mean = 0);
    // Row after row, starting again when they run out. Whole numbers must be below 2^24.
    Tensor given(int64_t rows, int64_t columns, const Form& form, const std::vector<float>& values);

    // Makes a forward operation's outputs, for its backward to read. They are the reference's if there is one, so that
    // a wrong forward kernel does not fail its backward too.
    template <class Op>
    Op prepare(const Op& op) {
        if (reference_ == nullptr) device_.run(op);
        if (reference_ != nullptr || setup_.widened) settle(op.describe().writes);
        return op;
    }

    // --- For the comparison

    const std::vector<Operand>& list() const { return list_; }
    Bytes snapshot(size_t index) const;  // of `watched`

private:
    const Operand& allocate(int64_t rows, int64_t columns, const Form& form);
    void fill(size_t index, const std::vector<float>& values);
    void settle(const TensorList& written);

    Device& device_;
    Setup setup_;
    const Operands* reference_;
    std::vector<Operand> list_;
};

// One row of an operand, from a snapshot.
void read_row(float* values, const Operand& operand, const Bytes& snapshot, int64_t row);

// Bell-shaped, and much quicker to draw than Random::normal().
std::vector<float> noise(const Random& random, int64_t count, double deviation = 1, double mean = 0);

}  // namespace titanite::bench
