# Installing the program, and packing it for other machines. See docs/building.md.

PREFIX ?= /usr/local
# Not every shell expands the ~ of PREFIX=~/.local.
DESTINATION = $(DESTDIR)$(if $(filter ~/%,$(firstword $(PREFIX))),$(subst ~/,$(HOME)/,$(PREFIX)),$(PREFIX))

.PHONY: install uninstall dist test-dist
# sudo drops the user's environment, so building again under it could lose CUDA, and would leave root's files in build/.
install: $(if $(and $(SUDO_USER),$(wildcard $(PROGRAM))),,all)
	scripts/install $(PROGRAM) '$(DESTINATION)'

uninstall:
	rm -rf '$(DESTINATION)/bin/titanite' '$(DESTINATION)/lib/titanite' '$(DESTINATION)/share/doc/titanite'

# A program with the CUDA back end does not start without NVIDIA's libraries, so the archive has it only if CUDA=1 asks.
DIST_CUDA := $(if $(filter-out 0,$(CUDA)),-cuda)
DIST_NAME := titanite-$(VERSION)-x86_64$(DIST_CUDA)
DIST_BUILD := build/dist$(DIST_CUDA)
DIST_ARCHS := $(if $(filter file,$(origin CUDA_ARCHS)),$(KIT_ARCHS),$(CUDA_ARCHS))
dist:
	@scripts/packages build $(if $(DIST_CUDA),$(CUDA_PACKAGES))
	@$(MAKE) --silent BUILD=$(DIST_BUILD) ARCH=x86-64-v3 SANITIZE= BUNDLED=1 \
	    $(if $(DIST_CUDA),CUDA_ARCHS='$(DIST_ARCHS)',CUDA=0) $(DIST_BUILD)/titanite
	@CUDNN_FRONTEND_HOME='$(CUDNN_FRONTEND_HOME)' \
	    scripts/dist $(DIST_BUILD)/titanite $(DIST_BUILD)/$(DIST_NAME) build/$(DIST_NAME).tar.gz

test-dist: dist
	@scripts/packages build test qemu $(CUDA_PACKAGES) $(SIMT_PACKAGES)
	@$(MAKE) --silent $(BUILD)/run_tests
	TITANITE_ARCHIVE=build/$(DIST_NAME).tar.gz $(BUILD)/run_tests --no-skip --test-case='archive:*'

# The archive's program looks in its own lib/, and in no folder of this machine. The old kind of search path also serves
# what those libraries load in their turn.
ifdef BUNDLED
SEARCH_PATHS := -Wl,-rpath,%
LINK_LIBRARIES := -Wl,--disable-new-dtags,-rpath,\$$ORIGIN/../lib/titanite $(filter-out $(SEARCH_PATHS),$(LINK_LIBRARIES))
CUDA_LIBS := $(filter-out $(SEARCH_PATHS),$(CUDA_LIBS))
endif
