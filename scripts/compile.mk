# Which files make which program, and how they are compiled and linked. scripts/cuda.mk adds the CUDA back end.

# CUDA=0 builds for the CPU alone, and CUDA=1 makes a missing part of CUDA an error.
CUDA_FOUND := $(shell mkdir -p $(BUILD); CUDA_HOME='$(CUDA_HOME)' CUDNN_HOME='$(CUDNN_HOME)' NCCL_HOME='$(NCCL_HOME)' \
    scripts/find_cuda > $(BUILD)/cuda.$$$$ && mv -f $(BUILD)/cuda.$$$$ $(BUILD)/cuda.mk)
include $(BUILD)/cuda.mk
ifeq ($(CUDA),0)
CUDA_MISSING := CUDA=0 was given
else ifneq ($(and $(CUDA),$(CUDA_MISSING)),)
$(error CUDA=$(CUDA), but $(CUDA_MISSING))
endif

ifdef MPI_HOME
MPI_LIBRARY := $(firstword $(wildcard $(MPI_HOME)/lib/libmpi.so $(MPI_HOME)/lib64/libmpi.so))
ifeq ($(and $(MPI_LIBRARY),$(wildcard $(MPI_HOME)/include/mpi.h)),)
$(error MPI_HOME is $(MPI_HOME), which lacks include/mpi.h or lib/libmpi.so)
endif
export PATH := $(MPI_HOME)/bin:$(PATH)
NAMED_INCLUDES += -isystem $(MPI_HOME)/include
NAMED_PATHS += -Wl,-rpath,$(dir $(MPI_LIBRARY))
endif

# What the user has named is searched first, since a folder like conda's may hold another version of it.
LIBRARIES := $(if $(MPI_HOME),,ompi-c) fmt libpcre2-8 libutf8proc libjpeg libpng libwebp libwebpdemux libexif zlib
pkg-config = $(shell pkg-config $(1) $(LIBRARIES) 2>/dev/null)
NAMED_INCLUDES += $(addprefix -isystem ,$(wildcard build/tomlplusplus/include))  # see scripts/packages
INCLUDES := -I. $(strip $(NAMED_INCLUDES)) $(CPPFLAGS) $(patsubst -I%,-isystem %,$(call pkg-config,--cflags)) $(CUDA_INCLUDES)
LINK_LIBRARIES := $(NAMED_PATHS) $(LDFLAGS) $(MPI_LIBRARY) $(call pkg-config,--libs libtiff-4 libarchive) -lgif -ldnnl -ldl $(LDLIBS)
DEFINES := -DOMPI_SKIP_MPICXX $(if $(CUDA_MISSING),,-DTITANITE_CUDA)
# fmt 8, which Ubuntu 22.04 has, cannot include its format.h once a string has been formatted.
OLD_FMT := $(shell pkg-config --max-version=8.99 fmt && echo ' -include fmt/format.h')
LANGUAGE := -std=c++20 -march=$(ARCH) -fopenmp $(DEFINES) $(INCLUDES)$(OLD_FMT)
# g++ 12 reports overlaps that are not there in std::string (its bug 105329), hence -Wno-restrict.
WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-restrict
CXXFLAGS ?= -O2
ASAN_AND_UBSAN := -g1 -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all
SANITIZERS := $(if $(SANITIZE),$(ASAN_AND_UBSAN))
# conda's CXXFLAGS name a processor of 2004, which would override ARCH.
COMPILE := $(CXX) $(LANGUAGE) $(WARNINGS) -fno-math-errno $(filter-out -march=% -mtune=%,$(CXXFLAGS)) $(SANITIZERS)

ROOMS := commands model parallel kernels data core
ALL_CODE := train.cu $(sort $(shell find $(ROOMS) examples peers scripts tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh'))
NEEDS_CUDA := kernels/cuda/% scripts/kit/% parallel/comm/nccl.cpp tests/cuda/% tests/cudnn/% tests/simt/%
SOURCES := train.cu $(filter-out $(NEEDS_CUDA) tests/fuzz/% data/files/arrow/%,$(filter %.cpp,$(ALL_CODE)))
LIBRARY_SOURCES := $(filter-out train.cu examples/fashion_mnist.cpp peers/% tests/%,$(SOURCES))
# Parsing the libraries' headers is most of the work, so the files of each of these folders are compiled as one unit.
# UNITY=0 compiles every file alone: much slower from clean, but quicker after an edit.
UNITY := 1
JOINED := $(if $(filter 1,$(UNITY)),commands model parallel data data/chat data/chat/jinja kernels/bench \
    $(addprefix tests/,commands commands/plan commands/train core cuda data docs kernels model parallel support))
ALONE := commands/version.cpp parallel/comm/nccl.cpp kernels/bench/ladders/% data/files/arrow%
files_in = $(filter-out $(ALONE) $(addsuffix /%,$(filter $(1)/%,$(JOINED))),$(filter $(1)/%.cpp,$(ALL_CODE)))
unit_of = $(or $(firstword $(foreach folder,$(JOINED),$(if $(filter $(1),$(call files_in,$(folder))),$(folder)/all.cpp))),$(1))
units = $(sort $(foreach file,$(1),$(call unit_of,$(file))))
objects = $(patsubst %,$(BUILD)/%.o,$(call units,$(1)))

# Each keeps the compiler's warnings beside the object, for `make lint`.
define compile
	@echo "compile $(patsubst $(BUILD)/%.o,%,$@)"
	@mkdir -p $(@D)
	@$(1) -MMD -MP -c $< -o $@ 2> $@.warnings; status=$$?; cat $@.warnings >&2; exit $$status
endef
define link
	@echo "link $@"
	@$(CXX) -fopenmp $(SANITIZERS) $(filter %.o,$^) $(LINK_LIBRARIES) $(1) -o $@
endef

$(PROGRAM): $(call objects,train.cu $(LIBRARY_SOURCES)) $(BUILD)/link-flags
	$(call link,$(CUDA_LIBS))
$(BUILD)/run_tests: $(call objects,$(filter tests/%,$(SOURCES)) $(LIBRARY_SOURCES))
	$(call link,$(SIMT_LIBS))
$(BUILD)/fashion_mnist: $(call objects,examples/fashion_mnist.cpp core/files.cpp)
	$(call link)

UNOPTIMISED := -O0$(if $(findstring FORTIFY,$(CPPFLAGS)), -U_FORTIFY_SOURCE)
$(BUILD)/tests/%.o: EXTRA := $(UNOPTIMISED)
VECTORISED := -O3 -fno-trapping-math -mprefer-vector-width=512
$(BUILD)/kernels/cpu/%.o $(BUILD)/kernels/bench/ladders/%.o: EXTRA := $(VECTORISED)
$(BUILD)/%.o: % $(BUILD)/flags
	$(call compile,$(COMPILE) $(EXTRA) -x c++)

$(BUILD)/%/all.cpp.o: $(BUILD)/%/all.cpp $(BUILD)/flags
	$(call compile,$(COMPILE) $(EXTRA) -Wno-subobject-linkage)
$(BUILD)/%/all.cpp: FORCE
	@mkdir -p $(@D)
	@printf '#include "%s"  // NOLINT\n' $(call files_in,$*) > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

# The one file that knows the commit.
fact = -DTITANITE_$(1)='"$(strip $(2))"'
FACTS = $(call fact,VERSION,$(VERSION)) $(call fact,COMMIT,$(shell scripts/commit)) $(call fact,ARCH,$(ARCH)) \
    $(call fact,GPUS,$(CUDA_ARCHS:%=sm_%)) $(call fact,LIBEXIF,$(shell pkg-config --modversion libexif))
$(BUILD)/commands/version.cpp.o: EXTRA = $(UNOPTIMISED) $(FACTS)
$(BUILD)/commands/version.cpp.o: $(BUILD)/facts
$(BUILD)/facts: FORCE
	$(call remember,$(subst ',,$(FACTS)))

# Changes when the flags or the processor do, which rebuilds everything.
$(BUILD)/flags: FORCE
	@mkdir -p $(@D)
	@{ echo '$(COMPILE)'; $(CXX) -march=$(ARCH) -dM -E -x c++ /dev/null | sort; } > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
$(BUILD)/link-flags: FORCE
	$(call remember,$(LINK_LIBRARIES) $(CUDA_LIBS))
remember = @echo '$(1)' | cmp -s - $@ || echo '$(1)' > $@
.PHONY: FORCE  # or .SECONDARY would let it be missing without effect
.SECONDARY:

ifndef CUDA_MISSING
include scripts/cuda.mk tests/simt/simt.mk $(wildcard tests/cudnn/*.mk scripts/kit/*.mk)
else
CUDA_LIBS :=
.PHONY: simt gpu-kit gpu-kit-rehearsal test-cute
test-cute:
	@echo "The emulator is left untested: $(CUDA_MISSING)." >&2
simt gpu-kit gpu-kit-rehearsal:
	$(error `make $@` needs CUDA, but $(CUDA_MISSING))
endif

-include $(shell find $(BUILD) -name '*-venv' -prune -o -name '*.c*.d' -type f -print)
