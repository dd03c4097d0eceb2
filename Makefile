PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test install lint

serve: $(INSTALLED)
	exec $(BIN)/python -m supervisor --conf conf/epd.toml $(ARGS)

# Left out unless ALL=1: other hosts, outside stores, simulated cards, the sanitizer, and the drills.
HEAVY := tests/e2e/test_two_hosts.py tests/supervisor/cluster tests/bench/test_supervision.py \
	$(wildcard tests/e2e/test_stores*.py) tests/actors/transfer/remote/test_backends.py \
	tests/e2e/test_devices.py tests/npu/backends/test_cuda.py $(wildcard tests/npu/backends/test_conformance*.py) \
	tests/npu/backends/cpu/test_kernels_sanitized.py \
	tests/e2e/test_drill.py tests/e2e/test_scenarios.py tests/e2e/test_soaks.py

# Four workers even on two cores, since the fault tests mostly wait: see tests/scheduling.py.
test: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest --numprocesses 4 --dist loadfile \
		$(if $(ALL),,$(addprefix --ignore=,$(HEAVY))) $(ARGS)

install: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installing also builds the kernels, so a change to their source installs again.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(shell find npu -name '*.[ch]*' ! -name '*.pyc' ! -name '*.so')
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
