# The comparisons and measurements in peers/, and the Python environments that they and their linters run in.

.PHONY: bench-dpo bench-generate test-chakra parity parity-tuning parity-adapters parity-templates bench bench-data bench-memory bench-checkpoint bench-lora bench-muon bench-plan
test-chakra:
	@scripts/packages build python $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM) build/chakra-venv/installed
	build/chakra-venv/bin/python -m peers.read_chakra --binary $(PROGRAM)

MODULE = peers.$(if $(filter bench%,$@),benchmarks.)$(subst -,_,$@)
PEERS_VENV ?= build/peers-venv
parity parity-tuning parity-adapters parity-templates bench-data bench-dpo bench-generate:
	@scripts/packages build python
	@$(MAKE) --silent $(PROGRAM) $(PEERS_VENV)/installed
	$(PEERS_VENV)/bin/python -m $(MODULE) --binary $(PROGRAM) $(ARGS)

bench:
	@scripts/packages build python
	@$(MAKE) --silent $(PROGRAM) $(BUILD)/onednn_limit $(PEERS_VENV)/installed
	$(PEERS_VENV)/bin/python -m peers.benchmarks.bench --binary $(PROGRAM) --limit $(BUILD)/onednn_limit $(ARGS)
$(BUILD)/onednn_limit: $(call objects,peers/onednn_limit.cpp)
	$(call link)

bench-memory bench-checkpoint bench-lora bench-muon bench-plan:
	@scripts/packages build python $(if $(filter bench-muon,$@),text) $(CUDA_PACKAGES)
	@$(MAKE) --silent $(PROGRAM)
	python3 -m $(MODULE) --binary $(PROGRAM) $(ARGS)

.PHONY: bench-recommender parity-recommender
parity-recommender: demo-recommender
bench-recommender parity-recommender:
	@scripts/packages build python
	@$(MAKE) --silent $(PROGRAM) $(PEERS_VENV)/torchrec-installed
	$(PEERS_VENV)/bin/python -m $(MODULE) --binary $(PROGRAM) $(ARGS)
$(PEERS_VENV)/torchrec-installed: peers/requirements-torchrec.txt $(PEERS_VENV)/installed
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	@touch $@

$(PEERS_VENV)/installed: peers/requirements.txt
build/lint-venv/installed: peers/requirements-lint.txt
build/chakra-venv/installed: peers/requirements-chakra.txt
build/chakra-venv/installed: PIP_FLAGS := --no-deps
$(PEERS_VENV)/installed build/lint-venv/installed build/chakra-venv/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) --requirement $<
	@touch $@
