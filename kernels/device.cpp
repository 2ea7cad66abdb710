#include "kernels/device.h"

#include <omp.h>
#include <sys/mman.h>

#include <cstring>
#include <exception>
#include <limits>

#include "core/text.h"
#include "kernels/elementwise.h"
#include "kernels/host_memory.h"

namespace titanite {
namespace {

class Cpu final : public Device {
public:
    explicit Cpu(int64_t memory_bytes) : Device(Backend::cpu) {
        // Only address space: a page costs memory when it is first written.
        void* memory =
            mmap(nullptr, memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) {
            throw InputError("cannot reserve {} of address space; lower --max-memory", format_bytes(memory_bytes));
        }
        madvise(memory, memory_bytes, MADV_HUGEPAGE);
        set_memory(static_cast<std::byte*>(memory), memory_bytes);
    }

    ~Cpu() override {
        // After an error, messages may still be on their way into this memory.
        if (std::uncaught_exceptions() == 0) munmap(arena().base(), arena().capacity());
    }
};

}  // namespace

std::unique_ptr<Device> Device::cpu(int64_t memory_bytes, int threads) {
    omp_set_num_threads(threads);
    return std::make_unique<Cpu>(memory_bytes);
}

std::unique_ptr<Device> Device::null(Backend imitated) {
    std::unique_ptr<Device> device(new Device(imitated));
    device->set_memory(nullptr, std::numeric_limits<int64_t>::max());
    return device;
}

Device::Device(Backend backend, Gpu* gpu) : backend_(backend), gpu_(gpu) {}
Device::~Device() = default;

HostMemory& Device::host() {
    if (!host_) host_ = std::make_unique<HostMemory>(*this);
    return *host_;
}

void Device::set_memory(std::byte* memory, int64_t capacity) {
    EXPECT(!arena_ || arena_->used() == 0);
    arena_ = std::make_unique<Arena>(memory, capacity);
}

Tensor Device::zeros(DType dtype, int64_t rows, int64_t columns) {
    Tensor tensor = empty(dtype, rows, columns);
    run(Zero{tensor});
    return tensor;
}

Tensor Device::workspace(DType dtype, int64_t rows, int64_t columns, Arena::Fit fit) {
    Tensor tensor(*arena_, dtype, rows, columns, fit);
    tensor.allocation().count_as_workspace();
    return tensor;
}

void Device::upload(const Tensor& to, const void* from, int64_t bytes) {
    if (is_null()) return;
    EXPECT(to.contiguous() && to.bytes() == bytes);
    if (host_ && host_->holds(to)) {
        synchronize();
        return Device::copy_in(to.address(), static_cast<const std::byte*>(from), bytes);
    }
    if (bytes > 0) copy_in(to.address(), static_cast<const std::byte*>(from), bytes);
}

void Device::download(std::span<const Download> list) {
    if (host_ && !list.empty() && host_->holds(list[0].from)) {
        synchronize();  // the kernels' stream has waited for every copy
        return Device::copy_out(list);
    }
    OpInfo info{.name = "download", .gpu_launches = 0};
    for (size_t i = 0; i < list.size(); i++) {
        EXPECT(list[i].from.contiguous());
        info.reads.at(i) = &list[i].from;
    }
    for (Watcher* watcher : watchers) watcher->before_kernel(info);
    copy_out(list);
    for (Watcher* watcher : watchers) watcher->after_kernel();
}

void Device::copy_in(std::byte* to, const std::byte* from, int64_t bytes) { std::memcpy(to, from, bytes); }

void Device::copy_out(std::span<const Download> list) {
    for (const auto& [to, from] : list) {
        if (from.size() == 0) continue;
        is_null() ? std::memset(to, 0, from.bytes()) : std::memcpy(to, from.address(), from.bytes());
    }
}

}  // namespace titanite
