# The fuzzers are built by clang, with ASan and UBSan, under build/fuzz/.

FUZZ := build/fuzz
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 120
FUZZ_FLAGS := -std=c++20 -march=$(ARCH) $(INCLUDES) -O1 -g1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all \
    -fsanitize=address,undefined,float-cast-overflow
FUZZ_SOURCES := tests/fuzz/targets.cpp $(filter core/% data/%,$(LIBRARY_SOURCES))

.PHONY: fuzz
fuzz:
	@scripts/packages build fuzz
	@$(MAKE) --silent $(FUZZ)/fuzzer
	@tests/fuzz/run $(FUZZ) $(FUZZ_SECONDS) $(TARGETS)

$(FUZZ)/fuzzer: $(patsubst %,$(FUZZ)/%.o,$(FUZZ_SOURCES))
	$(FUZZ_CXX) $(FUZZ_FLAGS) -fsanitize=fuzzer $^ $(LINK_LIBRARIES) -o $@
$(FUZZ)/%.o: % $(BUILD)/flags
	$(call compile,$(FUZZ_CXX) $(FUZZ_FLAGS) -fsanitize=fuzzer-no-link)
