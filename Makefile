BIN := .venv/bin
# Tests often wait, so it takes more processes than cores. tests/conftest.py groups and orders their work.
PYTEST := $(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder
READY := .venv/ready
VLLM_RELEASES := 0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.35.0 0.36.0
TRAINERS := verl tinker areal trl

.PHONY: setup demo test-fast test test-all test-trainers test-slurm lint docs check-vllm chaos chaos-jobs bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt scripts/setup.sh scripts/official_vllm.py
	scripts/setup.sh
	@touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test-fast: $(READY)
	$(PYTEST) -n 4 -m "not (vllm or slow or extra_models)" --ignore tests/vllm

test: $(READY)
	$(PYTEST)

test-all: $(READY)
	$(BIN)/pip install -q soundfile av scipy
	scripts/trainer_clients.sh
	scripts/harnesses.sh
	$(PYTEST) -m ""

test-trainers: $(READY)
	for script in $(wildcard $(TRAINERS:%=scripts/trainers/%.sh)); do $$script || exit 1; done
	scripts/isolated.sh $(BIN)/pytest -s $(TRAINERS:%=tests/whole_runs/test_%.py)

test-slurm: $(READY)
	scripts/slurm.sh
	scripts/isolated.sh --as-root $(BIN)/pytest -s tests/whole_runs/test_slurm.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m scripts.reference

check-vllm: $(READY)
	for release in $(VLLM_RELEASES); do $(BIN)/python scripts/check_vllm_api.py $$release || exit 1; done

chaos: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.chaos.long_run

chaos-jobs: $(READY)
	$(BIN)/python -m tests.chaos.driver

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)
