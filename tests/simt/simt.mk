# The emulator. The host's code is compiled once, and only linked to the stand-ins instead of NVIDIA's libraries.
# The kernels and the cuDNN graph are compiled again by the host's compiler, with tests/simt/include searched first.

SIMT := $(BUILD)/simt
SIMT_PACKAGES := simt
SIMT_LIBS := -lboost_context
CUDA_TEST_PROGRAMS += $(SIMT)/titanite $(SIMT)/sanitized/titanite $(SIMT)/sanitized/faults

.PHONY: simt
simt:
	@scripts/packages build simt
	@$(MAKE) --silent $(SIMT)/titanite

FAULT_SOURCES := $(filter tests/simt/faults/%.cpp tests/simt/faults/%.cu,$(ALL_CODE))
BANNER_SOURCE := tests/simt/banner.cpp
EMULATED_SOURCES := $(KERNEL_SOURCES) $(FRONTEND_SOURCE) $(filter-out $(BANNER_SOURCE),$(wildcard tests/simt/*.cpp))
CUDA_TEST_SOURCES := $(filter tests/cuda/%.cpp,$(ALL_CODE))
SOURCES += $(CUDA_TEST_SOURCES) $(BANNER_SOURCE)

emulated = $(patsubst %,$(SIMT)/%.o,$(1))
sanitized = $(patsubst %,$(SIMT)/sanitized/%.o,$(1))

$(SIMT)/titanite $(BUILD)/run_tests: $(call objects,$(CUDA_HOST_SOURCES)) $(call emulated,$(EMULATED_SOURCES))
$(BUILD)/run_tests: $(call objects,$(CUDA_TEST_SOURCES))
$(SIMT)/titanite: $(call objects,train.cu $(LIBRARY_SOURCES) $(BANNER_SOURCE))
	$(call link,$(SIMT_LIBS))

# ASan and UBSan for just the kernels, the emulator and the arena, which is quick enough to build for every `make test`.
$(SIMT)/sanitized/titanite: $(call objects,train.cu $(BANNER_SOURCE))
$(SIMT)/sanitized/faults: $(call sanitized,$(FAULT_SOURCES))
$(SIMT)/sanitized/titanite $(SIMT)/sanitized/faults: $(call sanitized,$(EMULATED_SOURCES) core/arena.cpp) \
    $(call objects,$(filter-out core/arena.cpp,$(LIBRARY_SOURCES)) $(CUDA_HOST_SOURCES))
	$(call link,$(SIMT_LIBS) $(ASAN_AND_UBSAN))

# As nvcc does, give each .cu file CUDA's built-in names before its first line.
EMULATE = -Itests/simt/include $(if $(filter %.cu,$*),-include tests/simt/builtins.h -Wno-unknown-pragmas) -fno-strict-aliasing \
    $(if $(filter %_sm90.cu,$*),-Wno-psabi)
$(SIMT)/sanitized/%.o: % $(BUILD)/flags
	$(call compile,$(subst -I. ,$(EMULATE) -I. ,$(COMPILE)) -O1 $(ASAN_AND_UBSAN) -x c++)
$(SIMT)/%.o: % $(BUILD)/flags
	$(call compile,$(subst -I. ,$(EMULATE) -I. ,$(COMPILE)) -x c++)

# clang-tidy reads the kernels as the emulator does. The warnings of nvcc, among them spilled registers, count too.
lint-tidy: $(patsubst %,$(SIMT)/%.tidy,$(EMULATED_SOURCES)) $(patsubst %,$(SIMT)/sanitized/%.tidy,$(FAULT_SOURCES))
$(patsubst %,$(SIMT)/%.tidy,$(KERNEL_SOURCES) $(FRONTEND_SOURCE)): $(SIMT)/%.tidy: $(SIMT)/%.o $(BUILD)/%.o .clang-tidy
	$(call tidy,$(EMULATE) $(LANGUAGE))
$(SIMT)/sanitized/%.tidy: $(SIMT)/sanitized/%.o .clang-tidy
	$(call tidy,$(EMULATE) $(LANGUAGE))
$(SIMT)/%.tidy: $(SIMT)/%.o .clang-tidy
	$(call tidy,$(EMULATE) $(LANGUAGE))

# The emulator's rules for Hopper against NVIDIA's, in CUTLASS's headers.
.PHONY: test-cute
test-cute:
	@scripts/packages pip
	@$(MAKE) --silent $(SIMT)/calibrate
	$(SIMT)/calibrate
$(SIMT)/calibrate: tests/simt/cute/calibrate.cpp tests/simt/hopper_layout.h | build/cutlass
	@mkdir -p $(@D)
	$(CXX) -std=c++20 $(WARNINGS) $(INCLUDES) -isystem build/cutlass/cutlass_library/source/include -idirafter $(dir $(NVCC))../include/cccl $< -o $@
build/cutlass:
	@scripts/fetch_wheel nvidia-cutlass==4.2.0.0 f9599ada45c7bcb6bf53f7d3f0a7d154183e53451c01bfa59eecd37dd4a693f6 $@
