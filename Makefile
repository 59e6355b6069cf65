PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Programs that we only compare with, and that have no build for our Python. Snap ML has none past 3.12.
PEER_PYTHON ?= >=3.11,<3.13
PEER_PIP := $(BIN)/pip --python .venv-peers/bin/python install --quiet
ONNXRUNTIME := .venv-peers/.onnxruntime
PEERS := .venv-peers/.ready

.PHONY: figures test lint docs bench guest kills fuzz setup peers

figures: $(READY)
	$(BIN)/underwood reproduce --out out/quick

test: $(READY) $(ONNXRUNTIME)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py

# Outside CI: every feature beside its peer. See docs/benchmarks.md.
bench: $(READY) $(PEERS)
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/features.py

# Outside CI: checks cgroup v2, 512 MiB of RAM, swap and MGLRU in a Debian guest under QEMU. See CONTRIBUTING.md.
guest: $(READY)
	$(BIN)/python tests/guest/guest.py
	$(BIN)/python -m tests.guest.small_machine
	$(BIN)/python tests/guest/validate.py off
	$(BIN)/python tests/guest/validate.py on

# Outside CI: 200 seeded kills of `train`, `predict` and sweeps. See CONTRIBUTING.md.
kills: $(READY)
	$(BIN)/python -m tests.faults.kills

# Outside CI: each fuzzer for FUZZ_S seconds. An input that fails stays in out/fuzz, and is tried first next time.
FUZZ_S ?= 60
fuzz: $(READY)
	set -e; for name in $(basename $(notdir $(wildcard tests/fuzz/fuzz_*.py))); do \
		$(BIN)/python -m tests.fuzz.$$name out/fuzz/$$name $(FUZZ_S); \
	done

setup: $(READY)

peers: $(PEERS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# uv finds such a Python on this machine, or else downloads one.
$(ONNXRUNTIME): | $(READY)
	$(BIN)/uv venv --quiet --clear --no-project --python '$(PEER_PYTHON)' .venv-peers
	$(PEER_PIP) 'onnxruntime>=1.32'
	touch $@

$(PEERS): benchmarks/isolated/requirements.txt $(ONNXRUNTIME)
	$(PEER_PIP) --requirement $<
	touch $@
