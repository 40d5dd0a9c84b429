# A front for CMake. Each target installs what it lacks; see docs/testing.md.
MAKEFLAGS += --no-print-directory
JOBS ?= $(shell nproc)
CTEST = ctest --output-on-failure -j $(JOBS)
PYTHON = scripts/python.sh
DEMO = examples/fashion

.PHONY: all demo test test-full test-build test-c test-sanitize test-python test-fashion conformance lint format bench clean
.NOTPARALLEL:

all:
	@scripts/install.sh build
	cmake -S . -B build --log-level=WARNING
	cmake --build build -j $(JOBS)

demo: all
	@echo
	build/taper run $(DEMO)/model.pt2 $(DEMO)/*.png --mean 0 --std 1 \
	    --labels $(DEMO)/labels.txt --top 2 --quiet
	@echo
	build/taper bench $(DEMO)/model.pt2 $(DEMO)/trouser.png --mean 0 --std 1 --quiet

test: test-c test-sanitize lint test-python

test-full: PYTEST_FLAGS += --full
test-full: test

test-build:
	@scripts/install.sh build test
	cmake -S . -B build --log-level=WARNING -DTAPER_TESTS=ON -DTAPER_WERROR=ON
	cmake --build build -j $(JOBS)

test-c: test-build
	cd build && $(CTEST)

test-sanitize:
	@scripts/install.sh build test
	cmake -S . -B build/sanitize --log-level=WARNING -DTAPER_TESTS=ON \
	    -DTAPER_SANITIZE=address,undefined
	cmake --build build/sanitize -j $(JOBS)
	cd build/sanitize && $(CTEST)

test-python: test-build
	OMP_NUM_THREADS=1 $(PYTHON) test -m pytest -q -n $(JOBS) --dist worksteal $(PYTEST_FLAGS)

test-fashion: all
	@scripts/install.sh fashion
	$(PYTHON) test -m pytest -q -s tests/python/fashion_mnist.py

conformance: all
	PYTHONPATH=tests/python OMP_NUM_THREADS=1 $(PYTHON) test -m conformance --jobs $(JOBS) \
	    $(CONFORMANCE_FLAGS)

lint: test-build
	@scripts/lint.sh check $(JOBS)

format:
	@scripts/lint.sh format

bench: all
	@scripts/install.sh bench
	$(PYTHON) bench bench/compare.py $(BENCH_FLAGS)

clean:
	rm -rf build
