#include "kernels/cuda/gpu.h"

#include <cstdlib>
#include <cstring>

#include "kernels/clock.h"
#include "kernels/cuda/peaks.h"
#include "kernels/cuda/staging.h"

namespace titanite {
namespace {

constexpr int oldest_architecture = 80;

std::string cuda_version(int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); }

GpuFacts select(int index) {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, index), "looking at the GPU");
    GpuFacts facts{.name = properties.name,
                   .architecture = 10 * properties.major + properties.minor,
                   .multiprocessors = properties.multiProcessorCount,
                   .shared_bytes = static_cast<int64_t>(properties.sharedMemPerBlockOptin),
                   .bf16_peak = cuda::bf16_peak_of(properties.name)};
    std::memcpy(facts.uuid.data(), properties.uuid.bytes, facts.uuid.size());
    if (facts.architecture < oldest_architecture) {
        throw InputError("GPU {} ({}) is sm_{}, and titanite needs sm_{} (Ampere) or later", index, facts.name,
                         facts.architecture, oldest_architecture);
    }
    if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess)
        throw InputError("GPU {} ({}) cannot be opened: {}", index, facts.name, cudaGetErrorString(status));
    return facts;
}

// CUDA would load each kernel at its first launch, and for that wait for whatever is running, collectives included.
// A block may also have only 48 KiB of shared memory until its kernel is allowed more.
void load_kernels(int index, const GpuFacts& facts) {
    for (const void* kernel : cuda::all_kernels()) {
        cudaFuncAttributes attributes{};
        if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel); status != cudaSuccess) {
            throw InputError("this build's kernels do not load on GPU {} ({}): {}. Build with `make CUDA_ARCHS={}`",
                             index, facts.name, cudaGetErrorString(status), facts.architecture);
        }
        cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         static_cast<int>(facts.shared_bytes - attributes.sharedSizeBytes)),
                    "loading kernels");
    }
}

class GpuClock final : public Clock {
public:
    explicit GpuClock(Gpu& gpu) : kernels_(gpu.stream()) { cuda::record(origin_, kernels_); }

    int mark(cudaStream_t stream) override {
        cuda::record(marks_.emplace_back(cuda::make_event(true)), stream != nullptr ? stream : kernels_);
        return static_cast<int>(marks_.size()) - 1;
    }

    std::vector<double> read() override {
        std::vector<double> seconds;
        for (const cuda::Event& event : marks_) {
            float milliseconds = 0;
            cuda::check(cudaEventSynchronize(event.get()), "running kernels");
            cuda::check(cudaEventElapsedTime(&milliseconds, origin_.get(), event.get()), "timing kernels");
            seconds.push_back(milliseconds / 1e3);
        }
        return seconds;
    }

private:
    cudaStream_t kernels_;
    cuda::Event origin_ = cuda::make_event(true);
    std::vector<cuda::Event> marks_;
};

}  // namespace

std::unique_ptr<Clock> gpu_clock(Gpu& gpu) { return std::make_unique<GpuClock>(gpu); }

struct Gpu::Resources {
    cuda::Stream stream = cuda::make_stream();
    cuda::DeviceMemory scratch_memory = cuda::allocate(gpu_scratch_outside_arena);
    Arena scratch{scratch_memory.get(), gpu_scratch_outside_arena};
    cuda::Staging staging{stream.get()};
    cuda::DeviceMemory memory;
};

int Gpu::count() {
    int found = 0;
    const cudaError_t status = cudaGetDeviceCount(&found);
    if (status == cudaSuccess && found > 0) return found;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0 || status == cudaErrorStubLibrary) throw NoGpuError("no NVIDIA driver is installed");
    if (status == cudaErrorInsufficientDriver) {
        throw InputError("the NVIDIA driver is for CUDA {}, which is too old for this build's CUDA {}",
                         cuda_version(driver), cuda_version(CUDART_VERSION));
    }
    if (status != cudaSuccess && status != cudaErrorNoDevice)
        throw InputError("the NVIDIA driver does not work: {}", cudaGetErrorString(status));
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) throw NoGpuError("the NVIDIA driver finds no GPU");
    throw InputError("the NVIDIA driver finds no GPU (CUDA_VISIBLE_DEVICES is \"{:.80}\")", visible);
}

Gpu::Gpu(int index, GpuSettings chosen) : Device(Backend::cuda, this), settings(chosen), facts_(select(index)) {
    load_kernels(index, facts_);
    resources_ = std::make_unique<Resources>();
    set_memory(nullptr, 0);
}

Gpu::~Gpu() {
    if (std::uncaught_exceptions() == 0) cudaStreamSynchronize(stream());
}

void Gpu::take_memory(int64_t bytes) {
    synchronize();
    set_memory(nullptr, 0);
    resources_->memory.reset();
    resources_->memory = cuda::allocate(bytes);
    set_memory(resources_->memory.get(), bytes);
}

int64_t Gpu::available_memory() const {
    size_t free = 0;
    size_t total = 0;
    cuda::check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return static_cast<int64_t>(free) + arena().capacity();
}

void Gpu::synchronize() { cuda::check(cudaStreamSynchronize(stream()), "running kernels"); }

CUstream_st* Gpu::stream() const { return resources_->stream.get(); }

Tensor Gpu::scratch(DType dtype, int64_t rows, int64_t columns) {
    if (!resources_->scratch.has_room(rows * columns * size_of(dtype))) return empty(dtype, rows, columns);
    return {resources_->scratch, dtype, rows, columns};
}

void Gpu::copy_in(std::byte* to, const std::byte* from, int64_t bytes) { resources_->staging.upload(to, from, bytes); }

void Gpu::copy_out(std::span<const Download> list) { resources_->staging.download(list); }

}  // namespace titanite
