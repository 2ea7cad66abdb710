# make          builds ./titanite, with the CUDA back end if there is a CUDA Toolkit (see scripts/cuda.mk)
# make demo     trains a small Qwen3-VL from scratch on Fashion-MNIST
# make demo-recommender   trains a small DLRM-DCNv2 on MovieLens
# make test     builds and runs the tests; TESTS='*tokenizer*' picks some by name, and JOBS says how many run at once
# make quick    runs those that cover most for their time, in under a minute
# make install  copies the program and its manual under PREFIX, by default /usr/local; `make uninstall` removes them
# make dist     packs them for any machine with AVX2 and Open MPI; `make test-dist` tries that archive
# make fuzz     runs libFuzzer on each parser; TARGETS='records exif' picks some, and FUZZ_SECONDS says how long
# make simt     builds build/simt/titanite, whose CUDA back end runs on an emulator
# make microbench   checks and times each kernel, on the GPU if there is one
# make ladder   times some kernels from their naive forms up, an idea at a time (see docs/kernels.md)
# make gpu-kit  packs the program and its checks for a GPU machine without a network (see docs/gpu-kit.md)
# make lint     checks format, includes, clang-tidy, ruff and mypy; `make format` mends the format
# make parity   fine-tunes a published model beside transformers (needs the network)
# make parity-tuning   has PEFT load LoRA adapters, and TensorBoard read the events (needs the network)
# make parity-templates   sets our tokens and labels beside transformers' on TRL's chat templates (needs the network)
# make parity-adapters   passes adapters of every kind both ways between titanite and PEFT (needs the network)
# make bench    times training beside PyTorch and oneDNN, on two ranks, and on long samples (needs the network)
# make bench-memory   measures each rank's peak memory against the degree of each parallelism
# make bench-data     measures how reading data scales, and times tokenizing and images beside transformers
# make bench-recommender, make parity-recommender   set DLRM's speed and AUC beside TorchRec's (need the network)
# make bench-dpo, make bench-generate   time DPO beside TRL, and generate --data beside transformers (need the network)
# make bench-lora     sets the memory and step of LoRA beside those of full training
# make bench-muon     sets the time in which Muon reaches a loss beside AdamW's
# make bench-plan   sets plan's estimates beside measurements, and makes the tables and pictures of its pages
# make test-chakra  reads a graph's traces with the mlc-chakra package (needs the network)
# make test-cute    holds the emulator's rules for Hopper to CUTLASS's (needs the network)
# make bench-checkpoint   times saving and resuming against a step
#
# ARCH=x86-64-v3 builds for any processor with AVX2. SANITIZE=1 adds ASan and UBSan, under build/sanitize/.
# UNITY=0 compiles each file alone, which is quicker while editing.
# CUDA_HOME, CUDNN_HOME, NCCL_HOME and MPI_HOME say where those are installed. See docs/building.md.

# These are not taken from the environment, where conda and module systems give the names other meanings.
VERSION := 0.1.0
ARCH := native
BUILD := build$(if $(SANITIZE),/sanitize)
PROGRAM := $(if $(filter build,$(BUILD)),./titanite,$(BUILD)/titanite)
MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))

# --- Goals. Each installs what it lacks first, then starts make again so that pkg-config sees it.

ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:  # goals take turns; the work inside each is parallel
endif

.PHONY: all demo demo-recommender test quick microbench ladder clean
all:
	@scripts/packages build $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM)
	@$(if $(CUDA_MISSING),echo "Built for the CPU alone: $(CUDA_MISSING)." >&2)

microbench: all
	$(PROGRAM) microbench $(ARGS)

ladder: all
	$(PROGRAM) microbench --ladder all $(ARGS)

demo:
	@scripts/packages build demo $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/fashion_mnist
	@scripts/demo $(PROGRAM) $(BUILD)

demo-recommender:
	@scripts/packages build movielens $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM)
	@scripts/demo_recommender $(PROGRAM) $(BUILD)

test:
	@scripts/packages build test $(if $(filter slow%,$(TESTS)),demo) $(CUDA_PACKAGES) $(SIMT_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/fashion_mnist $(BUILD)/run_tests $(CUDA_TEST_PROGRAMS)
	@$(if $(CUDA_MISSING),echo "The CUDA back end is left untested: $(CUDA_MISSING)." >&2)
	TITANITE=$(PROGRAM) TITANITE_BUILD=$(BUILD) tests/run $(BUILD)/run_tests $(if $(TESTS),--no-skip --test-case='$(TESTS)')

quick:
	@scripts/packages build test $(CUDA_PACKAGES) $(SIMT_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/run_tests $(if $(CUDA_MISSING),,$(SIMT)/titanite)
	TITANITE=$(PROGRAM) TITANITE_BUILD=$(BUILD) $(if $(CUDA_MISSING),,WITH_CUDA=1) tests/quick $(BUILD)/run_tests

clean:
	rm -rf build titanite

include scripts/compile.mk scripts/arrow.mk scripts/install.mk scripts/lint.mk scripts/peers.mk
include tests/fuzz/fuzz.mk tests/kernels/avx2.mk
