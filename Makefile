VERSION := $(shell cat .python-version)
# Interpreters to try, in order. If none has that version, conda-forge's is installed into .python.
PYTHON ?= python$(VERSION) python3
# A directory that `make download` fills, and from which `make install` then works offline.
PACKAGES ?=

BIN = .venv/bin
PYTEST = $(BIN)/pytest --quiet --dist loadfile --no-loadscope-reorder
PYTEST_E2E = $(PYTEST) -o cache_dir=.pytest_cache/e2e tests/e2e
E2E_FAILED = .venv/e2e-failed
VENV = .venv/python-$(VERSION)
PIP = -m pip --quiet --disable-pip-version-check
INSTALL = $(PIP) install $(if $(PACKAGES),--no-index --find-links "$(PACKAGES)/wheels")
FROM = $(if $(PACKAGES),--from "$(PACKAGES)")
HAS_VERSION = -c 'import ensurepip, sys, sysconfig; \
	sys.exit(sysconfig.get_config_var("LDVERSION") != "$(VERSION)")' 2>/dev/null
# Run outside the checkout, where .python-version would make pyenv select a missing version.
PRINT_BOOTSTRAP_PYTHON = -c 'import ensurepip, sys; assert sys.version_info >= (3, 10); \
	print(sys.executable)' 2>/dev/null
LOCK = uv pip compile --quiet --universal --python-version $(VERSION) --generate-hashes \
	--no-header --no-annotate pyproject.toml --group build

.PHONY: run test test-e2e test-non-e2e lint install dev download peers lock

run: install
	@exec $(BIN)/pehchan serve

# End-to-end tests mostly wait on real-time audio, and the others mostly use the CPU. Separate pools
# keep two cores busy, and `nice` stops the CPU-bound processes from delaying a call's audio.
# On a saturated host a call's audio can still stall, so the end-to-end tests that failed run once
# more, after both pools have ended.
test: dev
	@rm -f $(E2E_FAILED)
	@$(MAKE) --no-print-directory --jobs=2 --keep-going test-e2e test-non-e2e \
		ON_FAILURE='|| touch $(E2E_FAILED)'
	@[ ! -e $(E2E_FAILED) ] || $(PYTEST_E2E) -n 2 --last-failed

test-e2e: .venv/dev-installed
	$(PYTEST_E2E) -n 5 $(ON_FAILURE)

test-non-e2e: .venv/dev-installed
	nice $(PYTEST) -n 2 --ignore tests/e2e

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed
	@$(BIN)/pehchan setup $(FROM) >/dev/null

dev: install .venv/dev-installed

# Everything that an offline installation needs, including both interpreters.
download: override INSTALL = $(PIP) install
download: override FROM =
download: .venv/installed
	@[ -n "$(PACKAGES)" ] || { echo "Usage: make download PACKAGES=DIRECTORY" >&2; exit 2; }
	$(BIN)/python $(PIP) download --require-hashes -r requirements.txt --dest "$(PACKAGES)/wheels"
	$(BIN)/python -m agent.runtime.conda $(VERSION) .python --download "$(PACKAGES)"
	$(BIN)/pehchan setup --download "$(PACKAGES)"

# The baseline models for benchmarks.accuracy. Only the weights in their packages are used,
# so senko's upper bound on Python does not matter.
# PyTorch 2.16 refuses to load the old format of Resemblyzer's checkpoint with weights_only.
peers: $(VENV)
	$(BIN)/python -m venv --clear build/peers
	build/peers/bin/pip install --quiet torch==2.13.0 onnx onnxruntime kaldi-native-fbank librosa
	build/peers/bin/pip install --quiet --no-deps --ignore-requires-python \
		senko==0.2.2 resemblyzer==0.1.4

# A .venv of another Python version is replaced. Each candidate is run, not just looked up, since a
# pyenv shim can exist and fail. With none, a temporary environment runs py-rattler.
$(VENV):
	@[ "$$(uname -s)" = Linux ] || { echo "Pehchan runs only on Linux." >&2; exit 2; }
	@set -e; $(BIN)/python $(HAS_VERSION) && exit 0; \
	rm -rf .venv; \
	for python in $(PYTHON); do \
		if $$python $(HAS_VERSION); then exec $$python -m venv .venv; fi; \
	done; \
	for candidate in python3 python3.15 python; do \
		python=$$(cd / && $$candidate $(PRINT_BOOTSTRAP_PYTHON)) && break; \
	done; \
	[ -n "$$python" ] || { echo "Pehchan's installation needs Python 3.10 or later," \
		"with venv and ensurepip (Debian's python3-venv)." >&2; exit 2; }; \
	bootstrap=$$(mktemp -d); trap 'rm -rf "$$bootstrap"' EXIT; \
	"$$python" -m venv "$$bootstrap"; \
	sed -n '/^py-rattler==/,/[^\\]$$/p' requirements.txt >"$$bootstrap/requirements.txt"; \
	"$$bootstrap/bin/python" $(INSTALL) --require-hashes -r "$$bootstrap/requirements.txt"; \
	"$$bootstrap/bin/python" -m agent.runtime.conda $(VERSION) .python/$(VERSION) $(FROM); \
	.python/$(VERSION)/bin/python -m venv .venv
	@$(BIN)/python $(PIP) --version >/dev/null || { rm -rf .venv; exit 2; }
	@touch $@

.venv/installed: requirements.txt pyproject.toml $(VENV)
	@echo "Installing Pehchan into .venv ..." >&2
	@$(BIN)/python $(INSTALL) --require-hashes -r requirements.txt
	@$(BIN)/python $(INSTALL) --no-deps --no-build-isolation --editable .
	@$(BIN)/python -m compileall -q agent
	@touch $@

.venv/dev-installed: requirements-dev.txt .venv/installed
	$(BIN)/python $(INSTALL) --require-hashes -r requirements-dev.txt
	@touch $@

# Needs uv.
lock:
	$(LOCK) --extra report --group dev -o requirements-dev.txt
	$(LOCK) --constraint requirements-dev.txt -o requirements.txt
