# Each target sets up the virtual environment it needs. Pass options as ARGS="...".
PYTHON ?= python3

.PHONY: test lint demo bench chaos fairness fuzz test-postgres test-real test-clients test-deploy test-browser

test: .venv/installed
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

demo: .venv-demo/installed
	@.venv-demo/bin/python -m loadtest.demo $(ARGS)

bench chaos fairness: .venv-bench/installed
	.venv-bench/bin/python -m loadtest.$@ $(ARGS)

fuzz: .venv-fuzz/installed
	.venv-fuzz/bin/python -m tests.fuzz $(ARGS)

test-postgres: .venv/installed
	.venv/bin/python -m pytest -m postgres tests/jobs $(ARGS)

test-real: .venv/installed
	.venv/bin/python -m tests.real $(ARGS)

test-clients: .venv-clients/installed
	.venv-clients/bin/python -m pytest -o testpaths=tests/clients $(ARGS)

test-deploy: .venv/installed
	.venv/bin/python -m pytest tests/deploy $(ARGS)

test-browser: .venv/installed
	.venv/bin/python -m pytest tests/browser $(ARGS)

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo
.venv-bench/installed: EXTRA = bench
.venv-fuzz/installed: EXTRA = fuzz
.venv-clients/installed: EXTRA = clients

# What is shown of pip's output, besides its errors. A pipe hides pip's status, so the file tells.
STEPS = ^(Collecting [[:alnum:]._-]+|Installing collected packages|Successfully installed)

%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("batchgate needs Python 3.11 or later: run make PYTHON=python3.11")'
	@echo "Setting up $*, once. This can take a few minutes ..."
	@$(PYTHON) -m venv $*
	@rm -f $@
	@($*/bin/python -m pip install --editable '.[$(EXTRA)]' && touch $@) \
		| tee $*/pip.log | grep --line-buffered -oE '$(STEPS)' || true
	@test -f $@ || { echo "The installation failed. pip's output is in $*/pip.log."; exit 1; }
