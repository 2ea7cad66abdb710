# The linters. Each file's result is kept, so that only what has changed is read again.

.PHONY: lint format lint-format lint-includes lint-python lint-tidy
lint:
	@scripts/packages build test python lint $(SIMT_PACKAGES)
	@$(MAKE) lint-format lint-includes lint-python lint-tidy

format:
	@scripts/packages lint
	@clang-format -i $(ALL_CODE)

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
	$(call tidy,$(LANGUAGE) $(if $(filter commands/version.cpp,$*),$(FACTS)))
define tidy
	@echo "lint $*"
	@! grep . $(addsuffix .warnings,$(filter %.o,$^))
	@clang-tidy-$(LLVM) --quiet --config-file=.clang-tidy $(or $(2),$(if $(filter %/all.cpp,$*),$(BUILD)/)$*) -- -x c++ $(1) $(TIDY_FLAGS) > $@.log 2>&1 || { cat $@.log; exit 1; }
	@mv $@.log $@
endef
