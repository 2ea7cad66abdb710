# The CUDA back end. scripts/find_cuda has looked for its libraries, first in CUDA_HOME, CUDNN_HOME and NCCL_HOME.
#
# CUDA_ARCHS='80 90' names the GPUs to build for. The default is those of this machine, and with none sm_80 and sm_90.
# CUDNN_FRONTEND_HOME=DIR uses DIR/include/cudnn_frontend.h instead of fetching it.

CUDA_ARCHS ?= $(or $(strip $(GPUS_PRESENT)),80 90)
CUDNN_FRONTEND_HOME ?= build/cudnn-frontend
FRONTEND_HEADER := $(CUDNN_FRONTEND_HOME)/include/cudnn_frontend.h
CUDA_PACKAGES := $(if $(wildcard $(FRONTEND_HEADER)),,pip)

KERNEL_SOURCES := $(filter kernels/%.cu,$(ALL_CODE))
FRONTEND_SOURCE := $(wildcard kernels/cuda/cudnn_graph.cpp)
CUBLAS_LOADER := kernels/cuda/cublas_loader.cpp
CUDA_HOST_SOURCES := $(filter-out $(FRONTEND_SOURCE) $(CUBLAS_LOADER),$(filter kernels/cuda/%.cpp parallel/comm/nccl.cpp,$(ALL_CODE)))
SOURCES += $(CUDA_HOST_SOURCES) $(CUBLAS_LOADER)

$(PROGRAM): $(call objects,$(CUDA_HOST_SOURCES) $(KERNEL_SOURCES) $(FRONTEND_SOURCE) $(CUBLAS_LOADER))

# One PTX for sm_80 serves all GPUs. It is kept too, for a driver to compile for any other. Files named *_sm90.cu have
# empty kernels in that PTX, and their real ones only for sm_90a, whose instructions no other GPU has.
gencode = -gencode 'arch=compute_80,code=[compute_80$(shell for arch in $(1); do printf ,sm_$$arch; done)]'
GENCODE = $(call gencode,$(CUDA_ARCHS))
$(BUILD)/%_sm90.cu.o: GENCODE = $(call gencode,$(filter-out 90,$(CUDA_ARCHS))) \
    $(if $(filter 90,$(CUDA_ARCHS)),-gencode arch=compute_90a$(comma)code=sm_90a) -diag-suppress 177  # what empty kernels leave unused
# Likewise, the instruction that rounds to FP8 is only in the PTX for sm_89 and later.
$(BUILD)/kernels/cuda/fp8.cu.o: GENCODE = $(call gencode,$(filter 80 86 87,$(CUDA_ARCHS))) \
    -gencode 'arch=compute_89,code=[compute_89,sm_89$(shell for arch in $(filter-out 80 86 87 89,$(CUDA_ARCHS)); do printf ,sm_$$arch; done)]'
comma := ,
# fmt 9 turns constexpr off under nvcc, and then cannot compile its own check of format strings.
NVCC_COMPILE := $(NVCC) -ccbin $(lastword $(CXX)) -std=c++20 -O2 --expt-relaxed-constexpr -Xptxas -warn-spills \
    $(addprefix -Xcompiler=,$(WARNINGS)) $(DEFINES) -DFMT_USE_CONSTEXPR=1 $(filter -I% -isystem /%,$(INCLUDES))
$(BUILD)/kernels/%.cu.o: kernels/%.cu $(BUILD)/nvcc-flags
	$(call compile,$(NVCC_COMPILE) $(GENCODE))

$(BUILD)/nvcc-flags: FORCE
	$(call remember,$(NVCC_COMPILE) $(CUDA_ARCHS))

$(call objects,$(FRONTEND_SOURCE)): EXTRA := $(UNOPTIMISED) -isystem $(CUDNN_FRONTEND_HOME)/include
$(call objects,$(FRONTEND_SOURCE)): $(BUILD)/frontend-flags | $(FRONTEND_HEADER)
$(BUILD)/frontend-flags: FORCE
	$(call remember,$(CUDNN_FRONTEND_HOME))

$(FRONTEND_HEADER):
ifeq ($(CUDNN_FRONTEND_HOME),build/cudnn-frontend)
	@scripts/fetch_cudnn_frontend $(CUDNN_FRONTEND_HOME)
else
	$(error CUDNN_FRONTEND_HOME is $(CUDNN_FRONTEND_HOME), which lacks include/cudnn_frontend.h)
endif

# The old kind of search path also serves what the libraries load in their turn. Without it, an NVRTC that the system does
# not know cannot find its other half, and cuDNN builds no attention. It outranks LD_LIBRARY_PATH, so the kit does without.
CUDA_LIBS += $(if $(RELOCATABLE),,-Wl,--disable-new-dtags)

# `make lint` reads the machine code of Hopper's kernels, with tools that not every toolkit has.
.PHONY: lint-sass
lint-tidy: $(if $(filter 90,$(CUDA_ARCHS)),lint-sass)
lint-sass: $(call objects,$(filter %_sm90.cu,$(KERNEL_SOURCES))) | build/cuobjdump build/nvdisasm
	PATH="build/cuobjdump/nvidia/cu13/bin:build/nvdisasm/nvidia/cu13/bin:$$PATH" scripts/check_sass $^
build/cuobjdump:
	@scripts/fetch_wheel nvidia-cuda-cuobjdump==13.5.76 192bc5e073d6cf5cb9d56a93802b00824bae5900cebcc43060a1416c3da7647a $@
	@chmod +x $@/nvidia/cu13/bin/*
build/nvdisasm:
	@scripts/fetch_wheel nvidia-cuda-nvdisasm==13.5.76 f6e22737afa228b6db22cb91d3208c16b9abaf24c1b099d28ef49110722a65e8 $@
	@chmod +x $@/nvidia/cu13/bin/*
