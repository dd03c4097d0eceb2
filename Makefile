PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test install lint

serve: $(INSTALLED)
	exec $(BIN)/python -m supervisor --conf conf/epd.toml $(ARGS)

# ALL=1 adds the tests that are marked heavy.
# Four workers even on two cores, since the fault tests mostly wait: see tests/scheduling.py.
test: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest --numprocesses 4 --dist loadgroup \
		$(if $(ALL),,-m "not heavy") $(ARGS)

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
