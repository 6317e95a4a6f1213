BIN := .venv/bin
# tests/conftest.py says which tests each of the two processes runs.
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
READY := .venv/ready
VLLM_RELEASES := 0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.35.0

.PHONY: setup demo test test-all lint check-vllm chaos bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt scripts/setup.sh scripts/official_vllm.py
	scripts/setup.sh
	@touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST)

test-all: $(READY)
	$(BIN)/pip install -q soundfile av scipy
	scripts/trainer_clients.sh
	$(PYTEST) -m ""

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

check-vllm: $(READY)
	for release in $(VLLM_RELEASES); do $(BIN)/python scripts/check_vllm_api.py $$release || exit 1; done

chaos: $(READY)
	$(BIN)/python -m tests.chaos.driver

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)
