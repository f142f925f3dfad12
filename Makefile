# Each target makes its own environment in .venv, from requirements.txt.
PYTHON ?= python3
BIN := .venv/bin
OUT := out/demo-$(shell date +%Y%m%d-%H%M%S)
SEED := 0
FLAGS :=

.PHONY: demo test test-gpu lint install

demo: export HF_HUB_DISABLE_PROGRESS_BARS := 1
demo: export OMP_NUM_THREADS := 1
demo: install
	@echo "Training a tiny Qwen2.5-VL to follow a trail of arrows, for about three minutes"
	@$(BIN)/python train.py --preset toy --seed $(SEED) --save-every 0 --out $(OUT) $(FLAGS)
	@echo
	@$(BIN)/python -m experiments.demo $(OUT)
	@echo
	@question=$$($(BIN)/python prepare.py scene --seed $(SEED) --out $(OUT)/scene.png) && \
	answer=$$($(BIN)/python infer.py --checkpoint $(OUT) --image $(OUT)/scene.png --question "$$question" --probe $(OUT)/probe.png) && \
	echo "The model says $$answer. See where each of its steps looked: $(OUT)/probe.png"

test: install
	$(BIN)/python -m pytest -q -rs -n 2 --dist worksteal $(if $(SLOW),,-m "not slow")

test-gpu: install
	TEST_ON_GPU=1 $(BIN)/python -m pytest -q -rs tests/test_gpu.py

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
