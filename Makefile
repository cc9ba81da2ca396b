PYTHON ?= python3
BIN := .venv/bin
EXTRAS := heic,mat,onnx,slurm,tensorboard,video

.PHONY: install demo bench lint test test-lowest test-newest

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS),dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps openvino  # without its telemetry package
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

# Many tests start a process, which would compile the package anew where PYTHONDONTWRITEBYTECODE is set.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests with the oldest and the newest versions that pyproject.toml allows. Both need uv.
test-lowest:
	uv venv --clear .venv-lowest
	uv pip compile pyproject.toml $$(echo ,$(EXTRAS) | sed 's/,/ --extra /g') --python .venv-lowest \
		--resolution lowest-direct --quiet --output-file .venv-lowest/constraints.txt
	uv pip install --python .venv-lowest --constraint .venv-lowest/constraints.txt --editable ".[$(EXTRAS),dev]"
	.venv-lowest/bin/pytest --numprocesses 2 --dist loadfile

test-newest:
	uv venv --clear .venv-newest
	uv pip install --python .venv-newest --editable ".[$(EXTRAS),dev]"
	.venv-newest/bin/pytest --numprocesses 2 --dist loadfile
