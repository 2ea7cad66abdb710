// Where tensors live and operations run: the CPU, a GPU (kernels/cuda/gpu.h), or nowhere.
//
// The null device has an arena with no memory behind it and computes nothing. Running the real code on it gives a
// step's peak memory and its list of operations.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kernels/watcher.h"

namespace titanite {

// Code under `if constexpr (built_with_cuda)` may call functions that a CPU-only build does not have.
#ifdef TITANITE_CUDA
constexpr bool built_with_cuda = true;
#else
constexpr bool built_with_cuda = false;
#endif

enum class Backend { cpu, cuda };

constexpr int64_t gpu_scratch_outside_arena = 64 << 20;  // see Gpu::scratch

struct Download {
    void* to;
    Tensor from;  // contiguous; all of one call's are offloaded, or none is
};

class HostMemory;

class Device {
public:
    static std::unique_ptr<Device> cpu(int64_t memory_bytes, int threads);
    static std::unique_ptr<Device> null(Backend imitated = Backend::cpu);
    Device(const Device&) = delete;
    virtual ~Device();

    Backend backend() const { return backend_; }
    bool is_null() const { return arena_->base() == nullptr; }
    Gpu* gpu() const { return gpu_; }  // this device, if it is a real GPU
    const Arena& arena() const { return *arena_; }
    HostMemory& host();  // for what is offloaded: see host_memory.h

    Tensor empty(DType dtype, int64_t rows, int64_t columns = 1) { return {*arena_, dtype, rows, columns}; }
    Tensor empty_like(const Tensor& other) { return empty(other.dtype(), other.rows(), other.columns()); }
    Tensor zeros(DType dtype, int64_t rows, int64_t columns = 1);
    // As empty(), but not counted as an activation.
    Tensor workspace(DType dtype, int64_t rows, int64_t columns = 1, Arena::Fit fit = Arena::Fit::first);

    // A GPU does the work later, but in this order. So a tensor's memory can be reused as soon as the host lets go.
    template <class Op>
    void run(const Op& op) {
        OpInfo info = op.describe();
        info.op = &op;
        if (info.is_matmul && label.pass != Label::recompute && label.pass != "optimizer") matmul_flops_ += info.flops;
        for (Watcher* watcher : watchers) watcher->before_kernel(info);
        if (is_null()) {
            if (backend_ == Backend::cuda && info.gpu_scratch_bytes > gpu_scratch_outside_arena)
                workspace(DType::uint8, info.gpu_scratch_bytes);
        } else if (backend_ == Backend::cpu) {
            op.cpu();
        } else if constexpr (built_with_cuda) {
            op.cuda(*gpu_);
        }
        for (Watcher* watcher : watchers) watcher->after_kernel();
    }

    // Waits until all that was run is done.
    virtual void synchronize() {}

    // Matmul FLOPs since the last call, without recomputation's and the optimizer's.
    int64_t take_matmul_flops() { return std::exchange(matmul_flops_, 0); }

    // These are told when each kernel, and each call between ranks, starts and ends.
    std::vector<Watcher*> watchers;
    Label label;        // see Labelled
    int64_t calls = 0;  // that Groups have started

    // For counting the experts' work: what other ranks' tokens weigh, beside this rank's own. The host never reads the
    // routers' choices, so it takes them to be even, unless a dry run supposes that they favour this rank.
    int64_t expected_of_others(int64_t tokens) const {
        return static_cast<int64_t>(static_cast<double>(tokens) * supposed_skew);
    }
    double supposed_skew = 1;  // more only on the null device

    // The only ways between the host and a tensor. The host's memory is free again when they return, and a download
    // waits for all that was run before it. The null device ignores uploads and downloads zeros. Watchers see a
    // download as a kernel.
    void upload(const Tensor& to, const void* from, int64_t bytes);
    void download(std::span<const Download> list);  // up to 8, for one wait
    void download(void* to, const Tensor& from) { download(std::array{Download{to, from}}); }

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

protected:
    explicit Device(Backend backend, Gpu* gpu = nullptr);

    // No tensor may be alive.
    void set_memory(std::byte* memory, int64_t capacity);

private:
    virtual void copy_in(std::byte* to, const std::byte* from, int64_t bytes);
    virtual void copy_out(std::span<const Download> list);

    Backend backend_;
    Gpu* gpu_;
    std::unique_ptr<Arena> arena_;
    std::unique_ptr<HostMemory> host_;
    int64_t matmul_flops_ = 0;
};

// Labels all that a device is given while this lives.
class Labelled {
public:
    Labelled(Device& device, const Label& label) : device_(device), before_(std::exchange(device.label, label)) {}
    // As it is, but for another block.
    Labelled(Device& device, std::string_view block)
        : Labelled(device, {block, device.label.pass, device.label.micro_batch}) {}
    Labelled(const Labelled&) = delete;
    ~Labelled() { device_.label = before_; }

private:
    Device& device_;
    Label before_;
};

}  // namespace titanite
