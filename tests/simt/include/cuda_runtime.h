// Stands in for NVIDIA's header of this name, whose launch hands the kernel's address to a driver.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include <functional>
#include <initializer_list>
#include <type_traits>

namespace titanite::simt {

// `pointers` has an entry for each argument, which is null for those of other types.
void launch_kernel(const cudaLaunchConfig_t& config, const void* kernel, std::initializer_list<const void*> pointers,
                   std::function<void()> thread);

template <class T>
const void* pointer_in(const T& argument) {
    if constexpr (std::is_pointer_v<T>) return argument;
    return nullptr;
}

}  // namespace titanite::simt

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... given) {
    static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a kernel's arguments are copied as bytes");
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer argument takes the size of a pointer
    static_assert((sizeof(Parameters) + ... + 0) <= 32764, "a kernel takes at most 32,764 bytes of arguments");
    [&](Parameters... arguments) {
        titanite::simt::launch_kernel(*config, reinterpret_cast<const void*>(kernel),
                                      {titanite::simt::pointer_in(arguments)...}, [=] { kernel(arguments...); });
    }(given...);
    return cudaSuccess;
}
