// A counted view of a matrix in an arena.
//
// Every tensor has two dimensions. A vector is one column, and a stack of matrices is one tall matrix. Rows may lie
// apart, so that some columns of a tensor are a tensor too. Copying a Tensor copies the view, not the numbers.
#pragma once

#include "core/arena.h"
#include "core/dtype.h"
#include "core/error.h"

namespace titanite {

class Tensor {
public:
    Tensor() = default;  // absent, which differs from having no rows
    Tensor(Arena& arena, DType dtype, int64_t rows, int64_t columns, Arena::Fit fit = Arena::Fit::first)
        : memory_(arena.allocate(rows * columns * size_of(dtype), fit)),
          dtype_(dtype),
          rows_(rows),
          columns_(columns),
          stride_(columns) {}

    explicit operator bool() const { return memory_ != nullptr; }
    DType dtype() const { return dtype_; }
    int64_t rows() const { return rows_; }
    int64_t columns() const { return columns_; }
    int64_t stride() const { return stride_; }  // elements from one row to the next
    int64_t size() const { return rows_ * columns_; }
    int64_t bytes() const { return size() * size_of(dtype_); }
    bool contiguous() const { return stride_ == columns_ || rows_ <= 1; }
    bool has_shape(int64_t rows, int64_t columns) const { return rows_ == rows && columns_ == columns; }
    bool like(const Tensor& other) const { return dtype_ == other.dtype_ && has_shape(other.rows_, other.columns_); }

    // The address on the device; null if the tensor is absent.
    std::byte* address() const { return memory_ ? memory_->arena.base() + memory_->offset + offset_ : nullptr; }

    // What it views, and how many bytes in. It must be present.
    Arena::Allocation& allocation() const { return *memory_; }
    int64_t offset() const { return offset_; }

    template <class T>
    T* data() const {
        EXPECT(!memory_ || dtype_ == dtype_of<T>());
        return reinterpret_cast<T*>(address());
    }
    template <class T>
    T* row(int64_t index) const {
        return data<T>() + index * stride_;
    }

    Tensor slice_rows(int64_t first, int64_t count) const {
        EXPECT(first >= 0 && count >= 0 && first + count <= rows_);
        return view(first * stride_, count, columns_, stride_);
    }
    Tensor slice_columns(int64_t first, int64_t count) const {
        EXPECT(first >= 0 && count >= 0 && first + count <= columns_);
        return view(first, rows_, count, stride_);
    }
    Tensor reshape(int64_t rows, int64_t columns) const {
        EXPECT(contiguous() && rows * columns == size());
        return view(0, rows, columns, columns);
    }

    // With more rows at the end, for which its allocation must have room.
    Tensor extended_to(int64_t rows) const {
        EXPECT(contiguous() && offset_ + rows * columns_ * size_of(dtype_) <= memory_->bytes);
        return view(0, rows, columns_, columns_);
    }

    // The same bits as another type of the same size.
    Tensor as(DType dtype) const {
        EXPECT(size_of(dtype) == size_of(dtype_));
        Tensor result = *this;
        result.dtype_ = dtype;
        return result;
    }

private:
    Tensor view(int64_t first, int64_t rows, int64_t columns, int64_t stride) const {
        Tensor result = *this;
        result.offset_ += first * size_of(dtype_);
        result.rows_ = rows;
        result.columns_ = columns;
        result.stride_ = stride;
        return result;
    }

    std::shared_ptr<Arena::Allocation> memory_;
    int64_t offset_ = 0;  // in bytes
    DType dtype_ = DType::fp32;
    int64_t rows_ = 0;
    int64_t columns_ = 0;
    int64_t stride_ = 0;
};

}  // namespace titanite
