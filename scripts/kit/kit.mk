# The GPU kit: one archive that checks and times the program on another machine. See docs/gpu-kit.md.
#
# KIT_ARCHS='80 90' names the GPUs to build for. Code for sm_80 also runs on sm_86 and sm_89.

KIT_ARCHS ?= $(filter 80 90 100 120,$(GPUS_KNOWN))
KIT_BUILD := build/kit
KIT := build/titanite-gpu-kit.tar.gz
REHEARSAL := $(BUILD)/rehearsal/titanite-gpu-kit
SOURCES += scripts/kit/judge.cpp
CUDA_TEST_PROGRAMS += $(REHEARSAL)/run

.PHONY: gpu-kit gpu-kit-rehearsal
gpu-kit:
	@scripts/packages build test $(CUDA_PACKAGES)
	@$(MAKE) --silent BUILD=$(KIT_BUILD) ARCH=x86-64-v3 CUDA_ARCHS='$(KIT_ARCHS)' SANITIZE= RELOCATABLE=1 \
	    $(KIT_BUILD)/titanite $(KIT_BUILD)/judge
	@scripts/kit/pack $(KIT_BUILD)/titanite $(KIT_BUILD)/judge "x86-64-v3, $(addprefix sm_,$(KIT_ARCHS))" $(KIT_BUILD)/titanite-gpu-kit $(KIT)

gpu-kit-rehearsal:
	@scripts/packages build test $(SIMT_PACKAGES)
	@$(MAKE) --silent $(REHEARSAL)/run
	$(REHEARSAL)/run --report $(BUILD)/rehearsal/report.md --seconds 3600 $(ARGS)

$(REHEARSAL)/run: $(SIMT)/titanite $(BUILD)/judge $(wildcard scripts/kit/* peers/*.py peers/*/*.py)
	@scripts/kit/pack $(SIMT)/titanite $(BUILD)/judge emulator $(REHEARSAL)

$(BUILD)/scripts/kit/judge.cpp.o: EXTRA := $(UNOPTIMISED)
$(BUILD)/judge: $(call objects,scripts/kit/judge.cpp tests/support/program.cpp tests/support/reference_case.cpp \
    core/files.cpp core/json.cpp core/safetensors.cpp core/text.cpp)
	$(call link)
