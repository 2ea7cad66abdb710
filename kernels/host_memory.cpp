#include "kernels/host_memory.h"

#include <limits>

#include "kernels/elementwise.h"

namespace titanite {
namespace {

constexpr std::array copy_names{"copy_to_device", "copy_to_host", "wait_for_copy"};

}  // namespace

// It takes the kernels' stream no time to start one, so its bytes are not counted as a kernel's.
OpInfo HostCopy::describe() const {
    EXPECT(on_device.like(on_host) && on_device.contiguous() && on_host.contiguous());
    return {.name = copy_names[is_wait ? 2 : static_cast<int>(to_host)],
            .reads = to_host ? reads(on_device) : reads(),
            .writes = to_host ? writes() : writes(on_device),
            .gpu_launches = 0,
            .untouched_bytes = on_device.bytes(),
            .op = this};
}

const HostCopy* HostCopy::in(const OpInfo& info) {
    return std::ranges::count(copy_names, info.name) > 0 ? static_cast<const HostCopy*>(info.op) : nullptr;
}

void Copying::wait() {
    if (host_ == nullptr) return;
    copy_.is_wait = true;
    host_->issue(copy_);
    *this = {};
}

HostMemory::HostMemory(Device& device)
    : device_(device),
      arena_(std::make_unique<Arena>(nullptr, device.is_null() ? std::numeric_limits<int64_t>::max() : 0)) {}

void HostMemory::reserve(int64_t bytes) {
    if constexpr (built_with_cuda) {
        EXPECT(device_.gpu() != nullptr && !bus_);
        if (bytes == 0) return;
        bus_ = open_bus(*device_.gpu(), bytes);
        arena_ = std::make_unique<Arena>(bus_->memory(), bytes);
    }
}

Tensor HostMemory::zeros(DType dtype, int64_t rows, int64_t columns) {
    Tensor tensor(*arena_, dtype, rows, columns);
    if (bus_) Zero{tensor}.cpu();
    return tensor;
}

Copying HostMemory::start_copy(const Tensor& to, const Tensor& from) {
    const bool to_host = holds(to);
    EXPECT(holds(from) != to_host);
    Copying copying;
    copying.host_ = this;
    copying.copy_ = {to_host ? from : to, to_host ? to : from, to_host, copies_++};
    issue(copying.copy_);
    return copying;
}

void HostMemory::issue(const HostCopy& copy) {
    const OpInfo info = copy.describe();
    for (Watcher* watcher : device_.watchers) watcher->before_kernel(info);
    if (bus_) copy.is_wait ? bus_->wait(copy) : bus_->start(copy);
    for (Watcher* watcher : device_.watchers) watcher->after_kernel();
}

}  // namespace titanite
