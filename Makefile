# Each target makes its own environment in .venv, from requirements.txt.
PYTHON ?= python3
BIN := .venv/bin
OUT := out/demo-$(shell date +%Y%m%d-%H%M%S)
SEED := 0
FLAGS :=

.PHONY: demo test lint install

demo: install
	$(BIN)/python train.py --preset toy --seed $(SEED) --out $(OUT) $(FLAGS)
	$(BIN)/python eval.py --checkpoint $(OUT)
	question=$$($(BIN)/python prepare.py scene --seed $(SEED) --out $(OUT)/scene.png) && \
	$(BIN)/python infer.py --checkpoint $(OUT) --image $(OUT)/scene.png --question "$$question" --probe $(OUT)/probe.png
	@echo "Where each latent step looked: $(OUT)/probe.png"

test: install
	$(BIN)/python -m pytest -q -rs -n 2 --dist worksteal $(if $(SLOW),,-m "not slow")

lint: install
	$(BIN)/python -m pip install -q ruff mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

install: .venv/installed

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements.txt
	touch $@
