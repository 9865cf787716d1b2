PYTHON ?= python3
BIN := .venv/bin

.PHONY: gpu-check install demo test examples notebooks lint

install: .venv/.installed

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed: .venv/.core
	$(BIN)/pip install --quiet --editable '.[maps,sumo,render,ray,gym,notebooks,dev]'
	touch $@

demo: .venv/.core
	$(BIN)/odyssey eval --planner log --traffic nr

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not examples'

examples: install
	$(BIN)/pytest --numprocesses 2 -m examples tests/test_manual.py

# The executed copies go to build/notebooks. Copy one back to refresh its stored outputs.
notebooks: install
	$(BIN)/jupyter-nbconvert --execute --ExecutePreprocessor.record_timing=False --to notebook \
		--output-dir build/notebooks notebooks/*.ipynb

gpu-check:
	$(BIN)/python -m render_bridge.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
