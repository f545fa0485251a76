PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NEWEST_PYTHON ?= python3.15
WITHOUT_SERVERS := --no-servers -n 8 --dist worksteal -q -rfE
SCHEMA := mqdelay/backends/rocketmq
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: check test test-newest test-lowest newest lint chaos soak demo bench lock proto images

check: $(INSTALLED)
	$(MAKE) lint & $(BIN)/pytest $(WITHOUT_SERVERS) --ignore tests/processes $(ARGS); tests=$$?; wait $$! && exit $$tests

# Tests mostly wait, so it takes this many processes to keep two cores busy.
test: $(INSTALLED)
	$(BIN)/pytest -n 9 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-newest: newest
	.venv-newest/bin/pytest $(WITHOUT_SERVERS) $(ARGS)
	.venv-newest/bin/pytest $(WITHOUT_SERVERS) --eager $(ARGS)

# It has Django 6 too, which needs Python 3.12 or later.
newest: .venv-newest/.installed

.venv-newest/.installed: pyproject.toml requirements-dev.txt
	test -x .venv-newest/bin/pip || $(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	@touch $@

test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/python -m pytest @tests/lowest/selection.txt $(ARGS)

# It takes the test tools from .venv, and has only the oldest releases that we allow of its own.
.venv-lowest/.installed: $(INSTALLED) tests/lowest/pins.py
	$(BIN)/python -m venv --clear --without-pip .venv-lowest
	$(BIN)/python -c '$(SITE_PACKAGES)' > "$$(.venv-lowest/bin/python -c '$(SITE_PACKAGES)')/tools.pth"
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
		$$($(BIN)/python tests/lowest/pins.py)
	@touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(INSTALLED)
	$(BIN)/python -m chaos $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m chaos --soak $(ARGS)

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py

bench: $(INSTALLED) .venv-bench/.installed benchmarks/node/node_modules/.package-lock.json
	@$(BIN)/python -m benchmarks $(ARGS)

.venv-bench/.installed: benchmarks/requirements.txt
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check --no-deps -r $<
	@touch $@

benchmarks/node/node_modules/.package-lock.json: benchmarks/node/package-lock.json
	cd benchmarks/node && npm ci --silent --ignore-scripts

lock: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --group dev --universal \
		--python-version 3.11 --no-header --no-annotate -o requirements-dev.txt
	$(BIN)/uv pip compile pyproject.toml benchmarks/requirements.in --quiet --all-extras --universal \
		--python-version 3.11 --no-header --no-annotate -o benchmarks/requirements.txt
	cd benchmarks/node && npm install --silent --package-lock-only

proto: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -I$(SCHEMA) -o$(SCHEMA)/schema.binpb schema.proto

images:
	docker/build-images

$(INSTALLED): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mqdelay needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	@touch $@
