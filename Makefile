PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo bench lint test

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[heic,mat,onnx,slurm,tensorboard,dev]"
	touch $@

demo: install
	$(BIN)/segdepth demo --out runs/demo

bench: install
	$(BIN)/python -m benchmarks.speed

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile
