# make          builds ./titanite, with the CUDA back end if there is a CUDA Toolkit (see scripts/cuda.mk)
# make demo     trains a small Qwen3-VL from scratch on Fashion-MNIST
# make test     builds and runs the tests; TESTS='*tokenizer*' picks some by name
# make test-parquet   tries the recipe for converting Parquet (needs the network)
# make fuzz     runs libFuzzer on each parser; TARGETS='records exif' picks some, and FUZZ_SECONDS says how long
# make simt     builds build/simt/titanite, whose CUDA back end runs on an emulator
# make microbench   checks and times each kernel, on the GPU if there is one
# make gpu-kit  packs the program and its checks for a GPU machine without a network (see docs/gpu-kit.md)
# make lint     checks format, includes, clang-tidy, ruff and mypy; `make format` mends the format
# make parity   fine-tunes a published model beside transformers (needs the network)
# make parity-tuning   has PEFT load LoRA adapters, and TensorBoard read the events (needs the network)
# make bench    times training beside PyTorch and oneDNN, on two ranks, and on long samples (needs the network)
# make bench-memory   measures each rank's peak memory against the degree of each parallelism
# make bench-data     measures how reading data scales, and times tokenizing and images beside transformers
# make bench-lora     sets the memory and step of LoRA beside those of full training
# make bench-plan   sets plan's estimates beside measurements, and makes the tables and pictures of its pages
# make test-chakra  reads a graph's traces with the mlc-chakra package (needs the network)
# make bench-checkpoint   times saving and resuming against a step
#
# ARCH=x86-64-v3 builds for any processor with AVX2. SANITIZE=1 adds ASan and UBSan, under build/sanitize/.
# UNITY=0 compiles each file alone, which is quicker while editing.
# CUDA_HOME, CUDNN_HOME, NCCL_HOME and MPI_HOME say where those are installed. See docs/building.md.

# These are not taken from the environment, where conda and module systems give the names other meanings.
ARCH := native
BUILD := build$(if $(SANITIZE),/sanitize)
PROGRAM := $(if $(filter build,$(BUILD)),./titanite,$(BUILD)/titanite)
MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))

# --- Goals. Each installs what it lacks first, then starts make again so that pkg-config sees it.

ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:  # goals take turns; the work inside each is parallel
endif

.PHONY: all demo test test-parquet test-chakra microbench lint format clean
.PHONY: parity parity-tuning bench bench-data bench-memory bench-checkpoint bench-lora bench-plan
all:
	@scripts/packages build $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM)
	@$(if $(CUDA_MISSING),echo "Built for the CPU alone: $(CUDA_MISSING)." >&2)

microbench: all
	$(PROGRAM) microbench $(ARGS)

demo:
	@scripts/packages build demo $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/fashion_mnist
	@scripts/demo $(PROGRAM) $(BUILD)

test:
	@scripts/packages build test $(CUDA_PACKAGES) $(SIMT_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/fashion_mnist $(BUILD)/run_tests $(CUDA_TEST_PROGRAMS)
	@$(if $(CUDA_MISSING),echo "The CUDA back end is left untested: $(CUDA_MISSING)." >&2)
	TITANITE=$(PROGRAM) TITANITE_BUILD=$(BUILD) $(BUILD)/run_tests $(if $(TESTS),--no-skip --test-case='$(TESTS)')

test-parquet:
	@scripts/packages build python $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) build/parquet-venv/installed
	build/parquet-venv/bin/python -m peers.parquet_recipe --binary $(PROGRAM)

test-chakra:
	@scripts/packages build python $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) build/chakra-venv/installed
	build/chakra-venv/bin/python -m peers.read_chakra --binary $(PROGRAM)

lint:
	@scripts/packages build test python lint $(SIMT_PACKAGES)
	@$(MAKE) lint-format lint-includes lint-python lint-tidy

format:
	@scripts/packages lint
	@clang-format -i $(ALL_CODE)

PEERS_VENV ?= build/peers-venv
parity parity-tuning bench-data:
	@scripts/packages build python
	@$(MAKE) --silent $(PROGRAM) $(PEERS_VENV)/installed
	$(PEERS_VENV)/bin/python -m peers.$(subst -,_,$@) --binary $(PROGRAM) $(ARGS)

bench:
	@scripts/packages build python
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/onednn_limit $(PEERS_VENV)/installed
	$(PEERS_VENV)/bin/python -m peers.bench --binary $(PROGRAM) --limit $(BUILD)/onednn_limit $(ARGS)

bench-memory bench-checkpoint bench-lora bench-plan:
	@scripts/packages build python $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM)
	python3 -m peers.$(subst -,_,$@) --binary $(PROGRAM) $(ARGS)

clean:
	rm -rf build titanite

# --- Compiling

# CUDA=0 builds for the CPU alone, and CUDA=1 makes a missing part of CUDA an error.
CUDA_FOUND := $(shell mkdir -p $(BUILD); CUDA_HOME='$(CUDA_HOME)' CUDNN_HOME='$(CUDNN_HOME)' NCCL_HOME='$(NCCL_HOME)' \
    scripts/find_cuda > $(BUILD)/cuda.$$$$ && mv $(BUILD)/cuda.$$$$ $(BUILD)/cuda.mk)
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
INCLUDES := -I. $(NAMED_INCLUDES) $(CPPFLAGS) $(patsubst -I%,-isystem %,$(call pkg-config,--cflags)) $(CUDA_INCLUDES)
LINK_LIBRARIES := $(NAMED_PATHS) $(LDFLAGS) $(MPI_LIBRARY) $(call pkg-config,--libs) -ldnnl -ldl $(LDLIBS)
DEFINES := -DOMPI_SKIP_MPICXX $(if $(CUDA_MISSING),,-DTITANITE_CUDA)
LANGUAGE := -std=c++20 -march=$(ARCH) -fopenmp $(DEFINES) $(INCLUDES)
# g++ 12 reports overlaps that are not there in std::string (its bug 105329), hence -Wno-restrict.
WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-restrict
CXXFLAGS ?= -O2
ASAN_AND_UBSAN := -g1 -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all
SANITIZERS := $(if $(SANITIZE),$(ASAN_AND_UBSAN))
# conda's CXXFLAGS name a processor of 2004, which would override ARCH.
COMPILE := $(CXX) $(LANGUAGE) $(WARNINGS) -fno-math-errno $(filter-out -march=% -mtune=%,$(CXXFLAGS)) $(SANITIZERS)

ROOMS := commands model parallel kernels data core
ALL_CODE := train.cu $(sort $(shell find $(ROOMS) kit peers tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh'))
NEEDS_CUDA := kernels/cuda/% kit/% parallel/nccl.cpp tests/cuda/% tests/cudnn/% tests/simt/%
SOURCES := train.cu $(filter-out $(NEEDS_CUDA) tests/fuzz/%,$(filter %.cpp,$(ALL_CODE)))
LIBRARY_SOURCES := $(filter-out train.cu data/fashion_mnist.cpp peers/% tests/%,$(SOURCES))
# Parsing the libraries' headers is most of the work, so the files of each of these folders are compiled as one unit.
# UNITY=0 compiles every file alone: much slower from clean, but quicker after an edit.
UNITY := 1
JOINED := $(if $(filter 1,$(UNITY)),commands model parallel data kernels/bench \
    $(addprefix tests/,commands core cuda data docs kernels layouts model runs support))
files_in = $(filter-out data/fashion_mnist.cpp parallel/nccl.cpp,$(filter $(1)/%.cpp,$(ALL_CODE)))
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
$(BUILD)/fashion_mnist: $(call objects,data/fashion_mnist.cpp core/files.cpp)
	$(call link)
$(BUILD)/onednn_limit: $(call objects,peers/onednn_limit.cpp)
	$(call link)

UNOPTIMISED := -O0$(if $(findstring FORTIFY,$(CPPFLAGS)), -U_FORTIFY_SOURCE)
$(BUILD)/tests/%.o: EXTRA := $(UNOPTIMISED)
VECTORISED := -O3 -fno-trapping-math -mprefer-vector-width=512
$(BUILD)/kernels/cpu/%.o: EXTRA := $(VECTORISED)
$(BUILD)/%.o: % $(BUILD)/flags
	$(call compile,$(COMPILE) $(EXTRA) -x c++)

$(BUILD)/%/all.cpp.o: $(BUILD)/%/all.cpp $(BUILD)/flags
	$(call compile,$(COMPILE) $(EXTRA) -Wno-subobject-linkage)
$(BUILD)/%/all.cpp: FORCE
	@mkdir -p $(@D)
	@printf '#include "%s"  // NOLINT\n' $(call files_in,$*) > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

# Changes when the flags or the processor do, which rebuilds everything.
$(BUILD)/flags: FORCE
	@mkdir -p $(@D)
	@{ echo '$(COMPILE)'; $(CXX) -march=$(ARCH) -dM -E -x c++ /dev/null | sort; } > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
$(BUILD)/link-flags: FORCE
	$(call remember,$(LINK_LIBRARIES) $(CUDA_LIBS))
remember = @echo '$(1)' | cmp -s - $@ || echo '$(1)' > $@
.PHONY: FORCE  # or .SECONDARY would let it be missing without effect

ifndef CUDA_MISSING
include scripts/cuda.mk tests/simt/simt.mk $(wildcard tests/cudnn/*.mk kit/*.mk)
else
CUDA_LIBS :=
.PHONY: simt gpu-kit gpu-kit-rehearsal
simt gpu-kit gpu-kit-rehearsal:
	$(error `make $@` needs CUDA, but $(CUDA_MISSING))
endif

include tests/fuzz/fuzz.mk tests/kernels/avx2.mk
-include $(shell find $(BUILD) -name '*-venv' -prune -o -name '*.c*.d' -type f -print)

# --- Lint

.PHONY: lint-format lint-includes lint-python lint-tidy
lint-format:
	@echo clang-format
	@clang-format --dry-run --Werror $(ALL_CODE)

lint-includes:
	scripts/check_includes

lint-python: build/lint-venv/installed
	build/lint-venv/bin/ruff check --no-cache peers
	build/lint-venv/bin/ruff format --no-cache --check peers
	build/lint-venv/bin/mypy --cache-dir build/mypy peers

# Version 22 is twice as fast as 14, since it skips the libraries' headers. LLVM=19 picks another. It borrows g++'s omp.h.
export LLVM := 22
TIDY_FLAGS = -idirafter $(shell $(CXX) -print-file-name=include) -w

# A stamp depends on the file's object, and so on every header that it includes. The compiler's warnings fail it too.
lint-tidy: $(patsubst %,$(BUILD)/%.tidy,$(call units,$(SOURCES)))
$(BUILD)/%.tidy: $(BUILD)/%.o .clang-tidy
	$(call tidy,$(LANGUAGE))
define tidy
	@echo "lint $*"
	@! grep . $(addsuffix .warnings,$(filter %.o,$^))
	@clang-tidy-$(LLVM) --quiet --config-file=.clang-tidy $(if $(filter %/all.cpp,$*),$(BUILD)/)$* -- -x c++ $(1) $(TIDY_FLAGS) > $@.log 2>&1 || { cat $@.log; exit 1; }
	@mv $@.log $@
endef
.SECONDARY:

$(PEERS_VENV)/installed: peers/requirements.txt
build/lint-venv/installed: peers/requirements-lint.txt
build/parquet-venv/installed: peers/requirements-parquet.txt
build/chakra-venv/installed: peers/requirements-chakra.txt
build/chakra-venv/installed: PIP_FLAGS := --no-deps
$(PEERS_VENV)/installed build/lint-venv/installed build/parquet-venv/installed build/chakra-venv/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) --requirement $<
	@touch $@
