PYTHON ?= python3
BIN := .venv/bin
# Extras to install beside dev, such as EXTRAS=liger,cce
EXTRAS ?=
# The reports to render, such as NOTEBOOKS=prefill_attention; by default all
NOTEBOOKS ?=
COMMA := ,
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: report test lint install

report: install
	$(BIN)/workbench run $(NOTEBOOKS)
	$(BIN)/workbench dashboard

test: install
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/workbench dashboard --check

install: $(INSTALLED)

# uv picks the torch for this machine's driver (CUDA, ROCm or none) from PyTorch's own index. A torch for ROCm brings
# its own Triton under another name, which the package named triton would overwrite.
$(INSTALLED): pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install --python $(BIN)/python --torch-backend auto torch || { \
		echo "PyTorch's index is out of reach: installing the default torch, for CUDA and the CPU but not ROCm."; \
		$(BIN)/pip install -q torch; }
	echo triton > .venv/excluded.txt
	$(BIN)/uv pip install --python $(BIN)/python -e '.[dev$(if $(EXTRAS),$(COMMA)$(EXTRAS))]' \
		$$($(BIN)/python -W ignore -c 'import torch; print("--excludes .venv/excluded.txt" * bool(torch.version.hip))')
	touch $@
