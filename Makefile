# make          builds ./titanite
# make demo     trains a small Qwen3-VL from scratch on Fashion-MNIST
# make test     builds and runs the tests; TESTS='*tokenizer*' picks some by name
# make lint     checks format, includes, clang-tidy, ruff and mypy; `make format` mends the format
# make parity   fine-tunes a published model beside transformers (needs the network)
# make bench    times training beside PyTorch (needs the network)
#
# ARCH=x86-64-v3 builds for any processor with AVX2. SANITIZE=1 adds ASan and UBSan, under build/sanitize/.

ARCH ?= native
BUILD ?= build$(if $(SANITIZE),/sanitize)
PROGRAM := $(if $(filter build,$(BUILD)),./titanite,$(BUILD)/titanite)
MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))

# --- Goals. Each installs what it lacks first, then starts make again so that pkg-config sees it.

ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:  # goals take turns; the work inside each is parallel
endif

.PHONY: all demo test lint format parity bench clean
all:
	@scripts/packages build
	@$(MAKE) --silent $(PROGRAM)

demo:
	@scripts/packages build demo
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/fashion_mnist
	@scripts/demo $(PROGRAM) $(BUILD)

test:
	@scripts/packages build test
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/fashion_mnist $(BUILD)/run_tests
	TITANITE=$(PROGRAM) $(BUILD)/run_tests $(if $(TESTS),--test-case='$(TESTS)')

lint:
	@scripts/packages build test python lint
	@$(MAKE) lint-format lint-includes lint-python lint-tidy

format:
	@scripts/packages lint
	@clang-format -i $(SOURCES) $(HEADERS)

PEERS_VENV ?= build/peers-venv
parity bench:
	@scripts/packages build python
	@$(MAKE) --silent $(PROGRAM) $(PEERS_VENV)/installed
	$(PEERS_VENV)/bin/python -m peers.$@ --binary $(PROGRAM) $(ARGS)

clean:
	rm -rf build titanite

# --- Compiling

LIBRARIES := ompi-c fmt libpcre2-8 libutf8proc libjpeg libpng libwebp libwebpdemux libexif zlib
INCLUDES := -I. $(CPPFLAGS) $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(LIBRARIES) 2>/dev/null))
LDLIBS += $(shell pkg-config --libs $(LIBRARIES) 2>/dev/null) -ldnnl
LANGUAGE := -std=c++20 -march=$(ARCH) -fopenmp -DOMPI_SKIP_MPICXX $(INCLUDES)
# g++ 12 reports overlaps that are not there in std::string (its bug 105329), hence -Wno-restrict.
WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-restrict
CXXFLAGS ?= -O2
SANITIZERS := $(if $(SANITIZE),-g -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all)
COMPILE := $(CXX) $(LANGUAGE) $(WARNINGS) -fno-math-errno $(CXXFLAGS) $(SANITIZERS)

ROOMS := commands model parallel kernels data core
LIBRARY_SOURCES := $(filter-out data/fashion_mnist.cpp,$(sort $(shell find $(ROOMS) -name '*.cpp')))
TEST_SOURCES := $(sort $(shell find tests -name '*.cpp'))
SOURCES := train.cu data/fashion_mnist.cpp $(LIBRARY_SOURCES) $(TEST_SOURCES)
HEADERS := $(sort $(shell find $(ROOMS) tests -name '*.h'))
objects = $(patsubst %,$(BUILD)/%.o,$(1))

$(PROGRAM): $(call objects,train.cu $(LIBRARY_SOURCES))
$(BUILD)/run_tests: $(call objects,$(TEST_SOURCES) $(LIBRARY_SOURCES))
$(BUILD)/fashion_mnist: $(call objects,data/fashion_mnist.cpp core/files.cpp)
$(PROGRAM) $(BUILD)/run_tests $(BUILD)/fashion_mnist:
	@echo "link $@"
	@$(CXX) -fopenmp $(SANITIZERS) $(LDFLAGS) $^ $(LDLIBS) -o $@

$(BUILD)/tests/%.o: EXTRA := -O0
$(BUILD)/kernels/%.o: EXTRA := -O3 -fno-trapping-math -mprefer-vector-width=512
$(BUILD)/%.o: % $(BUILD)/flags
	@echo "compile $<"
	@mkdir -p $(@D)
	@$(COMPILE) $(EXTRA) -MMD -MP -x c++ -c $< -o $@ 2> $@.warnings; status=$$?; cat $@.warnings >&2; exit $$status

# Changes when the flags or the processor do, which rebuilds everything.
$(BUILD)/flags: FORCE
	@mkdir -p $(@D)
	@{ echo '$(COMPILE)'; $(CXX) -march=$(ARCH) -dM -E -x c++ /dev/null | sort; } > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
FORCE:

-include $(patsubst %,$(BUILD)/%.d,$(SOURCES))

# --- Lint

.PHONY: lint-format lint-includes lint-python lint-tidy
lint-format:
	@echo clang-format
	@clang-format --dry-run --Werror $(SOURCES) $(HEADERS)

lint-includes:
	scripts/check_includes

lint-python: build/lint-venv/installed
	build/lint-venv/bin/ruff check --no-cache peers
	build/lint-venv/bin/ruff format --no-cache --check peers
	build/lint-venv/bin/mypy --cache-dir build/mypy peers

# A stamp depends on the file's object, and so on every header that it includes. The compiler's warnings fail it too.
lint-tidy: $(patsubst %,$(BUILD)/%.tidy,$(SOURCES))
$(BUILD)/%.tidy: $(BUILD)/%.o .clang-tidy
	@echo "lint $*"
	@! grep . $<.warnings
	@clang-tidy --quiet $* -- -x c++ $(LANGUAGE) > $@.log 2>&1 || { cat $@.log; exit 1; }
	@mv $@.log $@
.SECONDARY: $(call objects,$(SOURCES))

$(PEERS_VENV)/installed: peers/requirements.txt
build/lint-venv/installed: peers/requirements-lint.txt
$(PEERS_VENV)/installed build/lint-venv/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	@touch $@
