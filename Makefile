PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: serve test install lint

serve: $(INSTALLED)
	exec $(BIN)/python -m supervisor --conf conf/epd.toml $(ARGS)

# Three at a time even on two cores, since the fault tests mostly wait for time-outs.
test: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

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
