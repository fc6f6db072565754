PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs benchmark

install: .venv/installed

# torch goes first, so that a build which is already there (CPU only, or another CUDA) is kept.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/ray-rlhf train demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference.py > docs/settings.md

benchmark: install
	$(BIN)/python benchmarks/versus_trl.py
