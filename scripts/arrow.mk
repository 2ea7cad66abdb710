# read_table, the second program, through which titanite reads Parquet and Arrow. See data/files/table.h.
#
# It uses the system's Apache Arrow if pkg-config knows one, and else that of Arrow's own wheel, which needs no Python to run.
# ARROW=0 leaves it out.

ARROW_FOLDER := build/arrow
TABLE_READER := $(if $(filter 0,$(ARROW)),,$(ARROW_FOLDER)/read_table)
ARROW_SOURCE := data/files/arrow/main.cpp

ifeq ($(shell pkg-config --atleast-version=21 parquet && echo found),found)
ARROW_FLAGS := $(patsubst -I%,-isystem %,$(shell pkg-config --cflags parquet))
ARROW_LIBS := $(LDFLAGS) $(shell pkg-config --libs parquet)
else
ARROW_WHEEL := $(ARROW_FOLDER)/include
ARROW_FLAGS := -isystem $(ARROW_WHEEL)
ARROW_LIBS = $(ARROW_FOLDER)/libparquet.so.* $(ARROW_FOLDER)/libarrow.so.* -Wl,-rpath,\$$ORIGIN
endif

# Those who have no network still get the rest.
$(PROGRAM) $(BUILD)/run_tests $(BUILD)/simt/titanite: | $(if $(TABLE_READER),table-reader)
.PHONY: table-reader
table-reader: $(if $(wildcard $(ARROW_WHEEL))$(if $(ARROW_WHEEL),,system),$(TABLE_READER))
	@test -e $(TABLE_READER) || $(MAKE) $(TABLE_READER) || echo "Built without Parquet and Arrow; see docs/building.md." >&2

$(ARROW_FOLDER)/read_table: $(ARROW_FOLDER)/main.cpp.o
	@echo "link $@"
	@$(CXX) $< $(ARROW_LIBS) -o $@
$(ARROW_FOLDER)/main.cpp.o: $(ARROW_SOURCE) | $(ARROW_WHEEL)
	$(call compile,$(CXX) -std=c++20 -O2 $(WARNINGS) $(ARROW_FLAGS))

$(ARROW_FOLDER)/include:
	@scripts/packages pip
	@scripts/fetch_wheel pyarrow==27.0.0 0502f77ea3847a587be5733d53be2e6ddc5ebebea47e75bd0803b62fc2c0df94 $(ARROW_FOLDER)/wheel \
	    --only-binary=:all: --platform manylinux_2_28_x86_64 --python-version 3.11
	@cd $(ARROW_FOLDER) && mv wheel/*.dist-info/licenses wheel/pyarrow/libarrow.so.* wheel/pyarrow/libparquet.so.* . && \
	    mv wheel/pyarrow/include . && rm -r wheel

# Where that is, for a titanite that has not been installed. The archive's knows no folder of this machine.
KNOWN_ARROW_FOLDER := $(if $(BUNDLED),,$(abspath $(ARROW_FOLDER)))
$(BUILD)/data/files/arrow_folder.cpp.o: EXTRA = $(call fact,ARROW_FOLDER,$(KNOWN_ARROW_FOLDER))
$(BUILD)/data/files/arrow_folder.cpp.o: $(BUILD)/arrow-folder
$(BUILD)/arrow-folder: FORCE
	$(call remember,in $(KNOWN_ARROW_FOLDER))

lint-tidy: $(if $(TABLE_READER),$(ARROW_FOLDER)/main.cpp.tidy)
$(ARROW_FOLDER)/main.cpp.tidy: $(ARROW_FOLDER)/main.cpp.o .clang-tidy
	$(call tidy,-std=c++20 $(ARROW_FLAGS),$(ARROW_SOURCE))
