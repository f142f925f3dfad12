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
	@echo "1. Training a tiny Qwen2.5-VL on drawn scenes, for about seven minutes"
	@$(BIN)/python train.py --preset toy --seed $(SEED) --out $(OUT) $(FLAGS)
	@printf '\n2. Held-out questions: with its own latent steps, and with those of another question\n'
	@$(BIN)/python eval.py --checkpoint $(OUT) --out $(OUT)/predictions --latent-steps 4 8 16 --intervene none swap \
		--max-new-tokens 8 --batch-size 128
	@printf '\n3. A new scene, and a latent step for each of three hops\n'
	@question=$$($(BIN)/python prepare.py scene --seed $(SEED) --out $(OUT)/scene.png) && \
	$(BIN)/python infer.py --checkpoint $(OUT) --image $(OUT)/scene.png --question "$$question" --latent-steps 3 \
		--probe $(OUT)/probe.png
	@printf '\nLook at where each step looked: %s\n' $(OUT)/probe.png
	@echo "Then ask your own question, with more steps or fewer:"
	@echo "  $(BIN)/python infer.py --checkpoint $(OUT) --image $(OUT)/scene.png --question '...' --latent-steps 8 --probe steps.png"
	@echo "or train with the paper's random targets, and compare the pictures:"
	@echo "  make demo FLAGS='--assign sample'"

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
