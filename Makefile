# Each target makes its own environment in .venv, from requirements.txt.
PYTHON ?= python3
BIN := .venv/bin
OUT := out/demo-$(shell date +%Y%m%d-%H%M%S)
SEED := 0
FLAGS :=
SCORE = $(BIN)/python eval.py --checkpoint $(OUT) --out $(OUT)/predictions --max-new-tokens 3 --batch-size 256

.PHONY: demo test test-gpu lint install

demo: export HF_HUB_DISABLE_PROGRESS_BARS := 1
demo: export OMP_NUM_THREADS := 1
demo: install
	@echo "1. Training a tiny Qwen2.5-VL to follow a trail of arrows, for about four minutes"
	@$(BIN)/python train.py --preset toy --seed $(SEED) --out $(OUT) $(FLAGS)
	@printf '\n2. Held-out questions, by the number of latent steps T and the length of the trail\n'
	@$(SCORE) --latent-steps 2 4 6 10 16
	@printf '\n3. Does the answer use the steps? Under swap, the model is fed those of another question\n'
	@$(SCORE) --intervene none swap
	@printf '\n4. A new scene, with a trail of eight hops\n'
	@question=$$($(BIN)/python prepare.py scene --seed $(SEED) --out $(OUT)/scene.png) && \
	$(BIN)/python infer.py --checkpoint $(OUT) --image $(OUT)/scene.png --question "$$question" --probe $(OUT)/probe.png && \
	printf '\nSee where each step looked: %s\n' $(OUT)/probe.png && \
	echo "Then ask again with too few steps. The picture shows how far they get, and the reply may go on with the next cells, A to Y:" && \
	echo "  $(BIN)/python infer.py --checkpoint $(OUT) --image $(OUT)/scene.png --question '$$question' --latent-steps 4 --probe $(OUT)/too-few.png"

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
