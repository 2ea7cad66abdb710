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
CUDA_HOST_SOURCES := $(filter-out $(FRONTEND_SOURCE),$(filter kernels/cuda/%.cpp parallel/comm/nccl.cpp,$(ALL_CODE)))
SOURCES += $(CUDA_HOST_SOURCES)

$(PROGRAM): $(call objects,$(CUDA_HOST_SOURCES) $(KERNEL_SOURCES) $(FRONTEND_SOURCE))

# The kernels use nothing newer than sm_80, so one PTX serves all. It is kept too, for a driver to compile for any other.
GENCODE := -arch=compute_80 -code=compute_80$(shell printf ',sm_%s' $(CUDA_ARCHS))
# fmt 9 turns constexpr off under nvcc, and then cannot compile its own check of format strings.
NVCC_COMPILE := $(NVCC) -ccbin $(lastword $(CXX)) -std=c++20 -O2 $(GENCODE) --expt-relaxed-constexpr -Xptxas -warn-spills \
    $(addprefix -Xcompiler=,$(WARNINGS)) $(DEFINES) -DFMT_USE_CONSTEXPR=1 $(filter -I% -isystem /%,$(INCLUDES))
$(BUILD)/kernels/%.cu.o: kernels/%.cu $(BUILD)/nvcc-flags
	$(call compile,$(NVCC_COMPILE))

$(BUILD)/nvcc-flags: FORCE
	$(call remember,$(NVCC_COMPILE))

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
