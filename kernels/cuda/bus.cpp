// Offloaded tensors cross PCIe on two streams, one for each direction, since the bus carries both at once. Two events
// tie a copy to the kernels' stream, and the host waits for neither:
//
//     kernels   --- ready ------- more kernels ------- wait() ---
//                      \                               /
//     a direction's     `--------- the copy ------- done
#include "core/text.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/runtime.h"
#include "kernels/host_memory.h"

namespace titanite {
namespace {

cuda::PinnedMemory pin(int64_t bytes) try { return cuda::allocate_pinned(bytes); } catch (const RunError&) {
    throw InputError("the host cannot pin the {} that --offload needs. End what else uses its memory, or offload less",
                     format_bytes(bytes));
}

class Pcie final : public Bus {
public:
    Pcie(Gpu& gpu, int64_t bytes) : kernels_(gpu.stream()), memory_(pin(bytes)) {}

    std::byte* memory() const override { return memory_.get(); }

    void start(const HostCopy& copy) override {
        cudaStream_t stream = directions_[copy.to_host].stream.get();
        const Tensor& to = copy.to_host ? copy.on_host : copy.on_device;
        const Tensor& from = copy.to_host ? copy.on_device : copy.on_host;
        cuda::record(ready_, kernels_);
        cuda::wait(stream, ready_);
        cuda::check(cudaMemcpyAsync(to.address(), from.address(), to.bytes(),
                                    copy.to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, stream),
                    "offloading");
        cuda::record(done(copy), stream);
    }

    void wait(const HostCopy& copy) override { cuda::wait(kernels_, done(copy)); }

private:
    // If an event is recorded again before its wait, that is for a later copy on the same stream, which is as good.
    struct Direction {
        Direction() {
            std::ranges::generate(done, [] { return cuda::make_event(); });
        }

        cuda::Stream stream = cuda::make_stream();
        std::array<cuda::Event, 128> done;
    };

    const cuda::Event& done(const HostCopy& copy) const {
        const auto& events = directions_[copy.to_host].done;
        return events[copy.number % events.size()];
    }

    cudaStream_t kernels_;
    cuda::PinnedMemory memory_;
    std::array<Direction, 2> directions_;  // to the device, and to the host
    cuda::Event ready_ = cuda::make_event();
};

}  // namespace

std::unique_ptr<Bus> open_bus(Gpu& gpu, int64_t bytes) { return std::make_unique<Pcie>(gpu, bytes); }

}  // namespace titanite
