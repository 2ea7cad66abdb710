// As little of a driver as cuDNN needs to compile a plan: it pretends to load kernels, and fails at everything else.

namespace {

constexpr int success = 0;
constexpr int stub_library = 34;

int pretend_to_load(void** handle) {
    static char anything;
    *handle = &anything;
    return success;
}

}  // namespace

// Arguments that are not looked at are not declared.
extern "C" {

int cuLibraryLoadData(void** library) { return pretend_to_load(library); }
int cuLibraryGetKernel(void** kernel) { return pretend_to_load(kernel); }
int cuLibraryUnload() { return success; }

int cuInit() { return stub_library; }
int cuGetErrorName() { return stub_library; }
int cuGetErrorString() { return stub_library; }
int cuDriverGetVersion() { return stub_library; }
int cuDeviceGet() { return stub_library; }
int cuDeviceGetCount() { return stub_library; }
int cuCtxGetCurrent() { return stub_library; }
int cuCtxGetLimit() { return stub_library; }
int cuCtxPushCurrent() { return stub_library; }
int cuCtxPopCurrent() { return stub_library; }
int cuStreamGetCtx() { return stub_library; }
int cuLinkCreate() { return stub_library; }
int cuLinkAddData() { return stub_library; }
int cuLinkComplete() { return stub_library; }
int cuLinkDestroy() { return stub_library; }
int cuLibraryLoadFromFile() { return stub_library; }
int cuKernelGetAttribute() { return stub_library; }
int cuKernelSetAttribute() { return stub_library; }
int cuLaunchKernel() { return stub_library; }
int cuLaunchKernelEx() { return stub_library; }
int cuLaunchCooperativeKernel() { return stub_library; }
int cuOccupancyMaxPotentialClusterSize() { return stub_library; }
}
