PYTHON ?= python3
BIN := .venv/bin
PEER := dflash==0.1.0

.PHONY: demo test lint gate baseline test-gpu gate-qwen clean

# The default pair answers a question, and is then timed against plain decoding on a maths, a code and a chat prompt.
demo: .venv/runtime
	@echo "==> Loading SmolLM2-135M-Instruct and its drafter. The first run downloads 270 MB, and on a GPU compiles kernels."
	$(BIN)/dflash generate "Write a Python function that checks whether a number is prime."
	@echo "==> Timing three prompts, with the drafter and without."
	$(BIN)/dflash eval --limit 3 --max-batch 1 --speedup

test: lint .peer/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m "not gpu"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gate: .venv/installed
	$(BIN)/dflash check --config configs/gate-default.yaml

# After a change that is meant to move the default pair's acceptance.
baseline: .venv/installed
	$(BIN)/dflash eval --config configs/gate-default.yaml --out configs/gate-default-baseline.json

# These two need a GPU. They run in the environment of PYTHON, which must have a CUDA build of torch.
test-gpu:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --require-gpu -m "gpu or kernel" $(ARGS)

gate-qwen:
	$(PYTHON) -m dflash check --config configs/gate-qwen.yaml $(ARGS)

.venv/runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or later: make PYTHON=python3.12")'
	@echo "==> Installing the engine into .venv. On Linux, torch and its CUDA libraries are a download of about 3 GB."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/installed: .venv/runtime
	@echo "==> Installing the extras, and the tools that lint and test."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@

# The authors' package also imports as `dflash`, so it gets a folder of its own and runs in other processes.
.peer/installed: | .venv/installed
	$(BIN)/pip install --quiet --quiet --no-deps --upgrade --target .peer $(PEER)
	touch $@

clean:
	rm -rf .venv .peer build dist *.egg-info .hypothesis .*_cache
