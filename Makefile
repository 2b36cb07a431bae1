PYTHON ?= python3
BIN := .venv/bin
PEER := dflash==0.1.0

.PHONY: test lint test-gpu clean

# Everything that CI runs.
test: lint .peer/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m "not gpu"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernels and the graphs on a real GPU, in the environment of PYTHON, which must have a CUDA build of torch.
test-gpu:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --require-gpu -m "gpu or kernel" $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# The authors' package also imports as `dflash`, so it gets a folder of its own and runs in other processes.
.peer/installed: | .venv/installed
	$(BIN)/pip install --quiet --quiet --no-deps --upgrade --target .peer $(PEER)
	touch $@

clean:
	rm -rf .venv .peer build dist *.egg-info .hypothesis .*_cache
