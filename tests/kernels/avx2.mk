# The kernels' tests once more, with the CPU's kernels built for AVX2, since their vectors' width is chosen at compile time.

CPU_KERNELS := $(filter kernels/cpu/%,$(LIBRARY_SOURCES))
KERNEL_TESTS := $(filter tests/main.cpp tests/kernels/% tests/support/%,$(SOURCES))

$(BUILD)/run_tests: | $(BUILD)/avx2/run_tests
$(BUILD)/avx2/run_tests: $(patsubst %,$(BUILD)/avx2/%.o,$(CPU_KERNELS)) $(call emulated,$(EMULATED_SOURCES)) \
    $(call objects,$(KERNEL_TESTS) $(filter-out $(CPU_KERNELS),$(LIBRARY_SOURCES)) $(CUDA_HOST_SOURCES))
	$(call link,$(SIMT_LIBS))
$(BUILD)/avx2/%.o: % $(BUILD)/flags
	$(call compile,$(subst -march=$(ARCH),-march=x86-64-v3,$(COMPILE)) $(VECTORISED))
