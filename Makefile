# A front for CMake. Each target installs what it lacks; see docs/testing.md.
MAKEFLAGS += --no-print-directory
JOBS ?= $(shell nproc)
CTEST = ctest --output-on-failure -j $(JOBS)
PYTHON = scripts/python.sh
DEMO = examples/fashion
PREFIX ?= /usr/local
SHARE ?= $(firstword $(shell find src -type f | LC_ALL=C sort | xargs cat | cksum))
FASHION = /usr/share/datasets/fashion-mnist

.PHONY: all demo test test-full test-build test-c test-sanitize test-python test-fashion conformance lint format bench clean
.PHONY: test-rewritten test-executorch accuracy accuracy-fashion figures
.PHONY: install deb python-build test-deb test-packages test-aarch64
.PHONY: test-gpu gpu-check gpu-counts bench-mpi bench-language bench-speech fuzz
.NOTPARALLEL:

all:
	@scripts/install.sh build
	cmake -S . -B build --log-level=WARNING
	cmake --build build -j $(JOBS)

install: all
	cmake --install build --prefix "$(PREFIX)"

deb: all
	@scripts/install.sh deb
	cd build && umask 022 && cpack

demo: all build/demo/train.safetensors build/demo/t10k.safetensors
	@echo
	build/taper quantize $(DEMO)/model.pt2 --data build/demo/train.safetensors --steps 300 --batch 64 \
	    --val build/demo/t10k.safetensors --labels $(DEMO)/labels.txt \
	    -o build/demo/int8.pt2 --report build/demo/report.html
	@echo
	build/taper run build/demo/int8.pt2 $(DEMO)/*.png --mean 0 --std 1 --top 1 --quiet

build/demo/convert: $(DEMO)/convert.c
	@mkdir -p $(@D)
	$(CC) -O2 $< -lz -o $@

build/demo/%.safetensors: build/demo/convert
	@test -d $(FASHION) || scripts/install.sh fashion
	$< $(FASHION)/$*-images-idx3-ubyte.gz $(FASHION)/$*-labels-idx1-ubyte.gz $@.partial
	@mv $@.partial $@

test: test-c test-deb test-sanitize lint test-python

test-full: PYTEST_FLAGS += --full
test-full: export ANALYZER_NODES = 225000
test-full: test

test-build:
	@scripts/install.sh build test gpu mpi
	cmake -S . -B build --log-level=WARNING -DTAPER_TESTS=ON -DTAPER_WERROR=ON
	cmake --build build -j $(JOBS)
	cmake --build build --target gpu_check

python-build: test-build
	cmake -S . -B build --log-level=WARNING -DTAPER_PYTHON_PACKAGE=ON \
	    -DPython_EXECUTABLE="$$($(PYTHON) test -c 'import sys; print(sys.executable)')"
	cmake --build build -j $(JOBS)

test-c: test-build
	cd build && $(CTEST)

test-sanitize:
	@scripts/install.sh build test gpu
	cmake -S . -B build/sanitize --log-level=WARNING -DTAPER_TESTS=ON \
	    -DTAPER_SANITIZE=address,undefined -DTAPER_TEST_CACHE="$(CURDIR)/build/cache"
	cmake --build build/sanitize -j $(JOBS)
	cd build/sanitize && $(CTEST)

test-python: python-build
	@scripts/install.sh aarch64
	OMP_NUM_THREADS=1 $(PYTHON) test -m pytest -q -n $(JOBS) --dist worksteal --share='$(SHARE)' \
	    $(PYTEST_FLAGS)

test-deb: test-build
	@scripts/install.sh deb
	scripts/test_deb.sh

test-packages:
	@scripts/install.sh build deb
	$(PYTHON) test -m pytest -q tests/python/packages.py $(PYTEST_FLAGS)

test-fashion: all
	@scripts/install.sh fashion
	$(PYTHON) test -m pytest -q -s tests/python/fashion_mnist.py

test-rewritten: test-build
	TAPER_TEST_REWRITTEN=1 OMP_NUM_THREADS=1 $(PYTHON) test -m pytest -q -n $(JOBS) $(PYTEST_FLAGS) \
	    $(patsubst %,tests/python/test_%.py,operators mutation dynamic_shapes recurrent subgraphs \
	    quantized pitfalls vision pretrained)

test-executorch: all
	scripts/executorch.sh -m pytest -q tests/python/executorch_lowering.py

accuracy-fashion: all
	@scripts/install.sh fashion
	$(PYTHON) test bench/accuracy_fashion.py

accuracy: all
	@scripts/install.sh bench
	$(PYTHON) bench bench/accuracy.py $(PICTURES) $(BENCH_FLAGS)

# On another kind of machine, under QEMU. The conformance slice and these files cover the operators.
AARCH64_TESTS = test_caches test_functions test_groups test_integers test_layers test_lowering \
    test_random_graphs test_runtime
test-aarch64: test-build
	JOBS=$(JOBS) scripts/aarch64.sh taper $(AARCH64_TESTS)
	cd build/aarch64 && $(CTEST) $(patsubst %,-R '^(%)$$',$(subst $() ,|,$(AARCH64_TESTS)))
	OMP_NUM_THREADS=1 $(PYTHON) test -m pytest -q -n $(JOBS) --full tests/python/test_aarch64.py
	TAPER=build/aarch64/taper-emulated OMP_NUM_THREADS=1 $(PYTHON) test -m pytest -q -n $(JOBS) \
	    $(patsubst %,tests/python/test_%.py,operators conformance recurrent)

test-gpu: test-build
	JOBS=$(JOBS) scripts/test_gpu.sh

fuzz:
	JOBS=$(JOBS) scripts/fuzz.sh $(FUZZ_TARGETS)

gpu-check:
	@scripts/install.sh build test
	cmake -S . -B build --log-level=WARNING -DTAPER_TESTS=ON -DTAPER_PYTHON_PACKAGE=ON \
	    -DPython_EXECUTABLE="$$($(PYTHON) test -c 'import sys; print(sys.executable)')"
	cmake --build build -j $(JOBS) --target gpu_check
	@echo "Copy build/gpu-check to a machine with a GPU and PyTorch, and run its check.py."

gpu-counts: test-build
	$(PYTHON) test tests/python/gpu_counts.py $(BENCH_FLAGS)

conformance: all
	PYTHONPATH=tests/python OMP_NUM_THREADS=1 $(PYTHON) test -m conformance --jobs $(JOBS) \
	    $(CONFORMANCE_FLAGS)

lint: python-build
	@scripts/lint.sh check $(JOBS)

format:
	@scripts/lint.sh format

bench: all
	@scripts/install.sh bench
	$(PYTHON) bench bench/compare.py $(BENCH_FLAGS)

figures: python-build
	@scripts/install.sh bench fashion language speech
	$(PYTHON) bench bench/figures.py $(if $(PICTURES),--pictures "$(PICTURES)") $(BENCH_FLAGS)

bench-language: python-build
	@scripts/install.sh bench language
	$(PYTHON) bench bench/language.py $(BENCH_FLAGS)

bench-speech: python-build
	@scripts/install.sh bench speech
	$(PYTHON) bench bench/speech.py $(BENCH_FLAGS)

bench-mpi:
	@scripts/install.sh mpi
	@$(MAKE) all
	$(PYTHON) bench bench/data_parallel.py $(BENCH_FLAGS)

clean:
	rm -rf build
