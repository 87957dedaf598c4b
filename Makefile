PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

train: .venv/.requirements
	$(BIN)/python train.py $(or $(ARGS),config/equations.py)

test: .venv/.requirements-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py data engine harness pretrained bench examples study

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/.requirements .venv/.requirements-dev: .venv/.%: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -r $<
	@touch $@
