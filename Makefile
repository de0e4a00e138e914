# Every target sets up what it needs in .venv. Paths are relative, so the checkout may be anywhere.
PYTHON ?= python3
BIN := .venv/bin/python -m
INSTALL := $(BIN) pip install --quiet --constraint constraints.txt --editable
NEED_TORCHVISION := tests/inference/test_hearing.py tests/models/test_smolvlm_frames.py

.PHONY: install demo test test-slow lint benchmark gpu-check

install: .venv/.core

demo: .venv/.core
	$(BIN) avdialog demo --out demo

test: .venv/.extras
	OMP_NUM_THREADS=1 $(BIN) pytest -m "not slow" --numprocesses 2 --dist loadgroup

test-slow: .venv/.extras .venv/.nltk .venv/torchvision
	OMP_NUM_THREADS=1 $(BIN) pytest -m slow --numprocesses 2 --dist loadgroup $(addprefix --ignore=,$(NEED_TORCHVISION))
	$(BIN) tests.with_torchvision -m slow $(NEED_TORCHVISION)

lint: .venv/.extras
	$(BIN) ruff check .
	$(BIN) ruff format --check .
	$(BIN) mypy
	.venv/bin/python -c "from importlinter.cli import lint_imports_command; lint_imports_command()" --no-cache

benchmark: .venv/.core
	$(BIN) benchmarks.speed
	$(BIN) benchmarks.operations
	$(BIN) benchmarks.data

# For single parts: make gpu-check ARGS="--only recipe"
gpu-check: .venv/.core
	$(INSTALL) ".[nf4,video]"
	HF_HUB_OFFLINE=1 $(BIN) benchmarks.gpu_check $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) .
	touch $@

.venv/.extras: .venv/.core
	$(INSTALL) ".[meteor,datasets,lora,nf4,video,app,served,dev]"
	touch $@

# Kept apart, as a torchvision that does not match torch stops even BART from importing.
.venv/torchvision: | .venv/pyvenv.cfg
	$(BIN) pip install --quiet --no-deps --target $@ torchvision==0.28.0

.venv/.nltk: .venv/.extras tests/install_nltk_data.py
	.venv/bin/python tests/install_nltk_data.py
	touch $@
