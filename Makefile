PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow lint test-cluster

demo: $(VENV)/.ready
	$(BIN)/coseg demo -o results

test: MARKED = not slow
test-slow: MARKED = slow
test test-slow: $(VENV)/.ready-to-test
	$(BIN)/python -m compileall -q src  # or each of some thousand processes may compile it again
	$(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder -m '$(MARKED)'

lint: $(VENV)/.ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint --config out=$$(mktemp -d)

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-cluster: $(VENV)/.ready
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable '.[slurm]'
	PATH="$(abspath $(BIN)):$$PATH" bash tests/cluster/run.sh

$(VENV)/.ready: pyproject.toml envs/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable .
	touch $@

$(VENV)/.ready-to-test: $(VENV)/.ready
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	touch $@
