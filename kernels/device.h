// Where tensors live and operations run.
//
// The null device has an arena with no memory behind it and computes nothing. Running the real code on it gives a
// step's peak memory and its list of operations.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kernels/op.h"

namespace titanite {

class Device {
public:
    static std::unique_ptr<Device> cpu(int64_t memory_bytes, int threads);
    static std::unique_ptr<Device> null();
    Device(const Device&) = delete;
    ~Device();

    bool is_null() const { return arena_.base() == nullptr; }
    const Arena& arena() const { return arena_; }

    Tensor empty(DType dtype, int64_t rows, int64_t columns = 1) { return {arena_, dtype, rows, columns}; }
    Tensor empty_like(const Tensor& other) { return empty(other.dtype(), other.rows(), other.columns()); }
    Tensor zeros(DType dtype, int64_t rows, int64_t columns = 1);

    template <class Op>
    void run(const Op& op) {
        record(op.describe());
        if (!is_null()) op.cpu();
    }

    // Every operation and every collective passes through here, and on to the observer if there is one.
    void record(const OpInfo& info) const {
        if (observer) observer(info);
    }
    std::function<void(const OpInfo&)> observer;

    // The only ways between the host and a tensor. The null device ignores uploads and downloads zeros.
    void upload(const Tensor& to, const void* from, int64_t bytes);
    void download(void* to, const Tensor& from);

    template <class T>
    Tensor upload(const std::vector<T>& values, int64_t rows, int64_t columns = 1) {
        Tensor tensor = empty(dtype_of<T>(), rows, columns);
        upload(tensor, values.data(), values.size() * sizeof(T));
        return tensor;
    }
    template <class T>
    std::vector<T> download(const Tensor& tensor) {
        EXPECT(tensor.dtype() == dtype_of<T>());
        std::vector<T> values(tensor.size());
        download(values.data(), tensor);
        return values;
    }

private:
    Device(std::byte* memory, int64_t capacity) : arena_(memory, capacity) {}

    Arena arena_;
};

}  // namespace titanite
