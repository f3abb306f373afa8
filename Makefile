# Each goal but gpu-check makes the environment that it needs. None needs root.
PYTHON ?= python3
VENV ?= .venv
# Set it to nothing to use only the OpenCL drivers that the system has.
OPENCL_EXTRA ?= pocl
KIT ?= build/gpu-kit
KIT_PYTHON ?= python3.12
REPORT ?= build/gpu-check

BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest
# Drivers start threads of their own, so more workers than this gain little.
WORKERS = --numprocesses auto --maxprocesses 8
extras = $(addprefix $(VENV)/.extra-,$(1))

.PHONY: environment demo test slow-test fuzz lint docs docs-test bench cuda-test rocm-metal-test oclgrind-test vulkan-test opengl-test tune-test onnx-test onnx-conformance intel-test clang-test gpu-kit gpu-check
.NOTPARALLEL:

demo: $(call extras,$(OPENCL_EXTRA) bench)
	$(BIN)/python examples/demo.py

# Where pip has no PoCL, the doctor says which driver to install.
test: $(call extras,$(OPENCL_EXTRA) test)
	$(BIN)/python -m kernelgen doctor opencl c
	$(PYTEST) $(WORKERS) -m "not slow"

slow-test: $(call extras,$(OPENCL_EXTRA) test)
	$(PYTEST) $(WORKERS) -m slow

# For example FUZZ="sim=500 opencl=100 --seed 7 --workers 4".
fuzz: $(call extras,$(OPENCL_EXTRA) test)
	$(BIN)/python -m tests.properties.jit_run $(JIT_FUZZ)
	$(BIN)/python -m tests.properties.jit_run --kind writing $(JIT_FUZZ)
	$(BIN)/python -m tests.properties.jit_run --kind looping $(JIT_FUZZ)
	$(BIN)/python -m tests.properties.long_run $(FUZZ)

lint: $(call extras,test dev)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(call extras,test docs)
	$(BIN)/python -m mkdocs build --config-file docs/mkdocs/mkdocs.yml

# The tests that read the built manual, and its slower snippets.
docs-test: docs $(call extras,dask)
	$(PYTEST) --with manual --with dask -m needs tests/docs tests/test_examples.py

# For example BENCH="matmul --target c" BENCH_EXTRAS="torch peers plot".
bench: $(call extras,$(OPENCL_EXTRA) bench $(BENCH_EXTRAS))
	$(BIN)/python -m benchmarks $(BENCH)

# Needs g++ and nvcc, and no GPU.
cuda-test: $(call extras,test nvrtc nvrtc12 sass) $(VENV)/.pycuda-without-driver
	$(PYTEST) $(WORKERS) --target cuda --with cuda-double --with nvrtc --with nvcc -m "on_target or needs"

# Needs g++ and Debian's hipcc, which brings clang, and no GPU. Only shuffles differ between AMD's architectures.
rocm-metal-test: $(call extras,test rocm)
	$(PYTEST) $(WORKERS) --target rocm --target metal --with rocm-double --with metal-double -m "on_target or needs" \
		tests/conformance tests/backends/rocm_double tests/backends/metal_double
	$(PYTEST) --target "rocm -from_device=1" --with rocm-double tests/conformance/test_thread_reductions.py

# Needs Oclgrind, which runs some of what its own optimiser emits wrongly.
oclgrind-test: $(call extras,test)
	PYOPENCL_NO_CACHE=1 oclgrind --build-options -cl-opt-disable --data-races --uninitialized --max-errors 1000000 \
		$(PYTEST) $(WORKERS) --target opencl --with oclgrind tests/conformance tests/test_oclgrind.py \
		tests/properties/test_checks_bite.py::test_oclgrind_fails

# On Intel's OpenCL for x86-64 processors, which is kept apart, so that no other goal finds it.
INTEL = $(abspath $(VENV))/intel
ON_INTEL = OCL_ICD_VENDORS="$(INTEL)/vendors" LD_LIBRARY_PATH="$(INTEL)/lib"
intel-test: $(call extras,test) $(VENV)/.intel
	$(ON_INTEL) $(BIN)/python -c 'import kernelgen as kg; \
		assert "Intel" in (name := kg.nd.empty(1, device="opencl").to_pyopencl().queue.device.platform.name), name'
	$(ON_INTEL) $(PYTEST) $(WORKERS) --target opencl -m on_target tests/conformance

# Where clang has no OpenMP, as on Debian without libomp-dev, this also runs kernelgen's own threads.
clang-test: $(call extras,test)
	CC=clang $(PYTEST) $(WORKERS) --target c tests/conformance tests/runtime/test_host.py

tune-test: $(call extras,test dask)
	$(PYTEST) --with dask --with long-tuning -m needs tests/tune tests/compat/test_compat.py tests/tools/cli

# Most of these tests' time is llvmpipe's LLVM, which this spares its optimiser.
SHADER_PYTEST = GALLIVM_PERF=nopt $(PYTEST) $(WORKERS) -m "on_target or needs"
SHADER_TESTS ?= tests/docs tests/backends/shaders tests/conformance tests/graph/test_running.py

# Needs a Vulkan driver, glslang and the validation layers. With shaderc it takes a quarter less time.
vulkan-test: $(call extras,test vulkan)
	$(SHADER_PYTEST) --target vulkan --with vulkan-layers $(SHADER_TESTS)

# Needs an OpenGL driver with EGL.
opengl-test: $(call extras,test opengl)
	$(SHADER_PYTEST) --target opengl $(SHADER_TESTS)

# Downloads two models from Hugging Face.
onnx-test: $(call extras,$(OPENCL_EXTRA) test models)
	OMP_WAIT_POLICY=passive $(PYTEST) $(WORKERS) --with models -m needs tests/graph/onnx tests/compiler/emit
	$(BIN)/python -m tests.graph.onnx.conformance --every 7

onnx-conformance: $(call extras,test)
	$(BIN)/python -m tests.graph.onnx.conformance

# Needs g++, and the Python of the GPU machine. pyenv runs that only when told its version.
gpu-kit:
	PYENV_VERSION=$(KIT_PYTHON:python%=%) tests/gpu/make_kit.sh "$(KIT_PYTHON)" "$(KIT)"

# Installs nothing: it uses the machine's Python, and the kit. For example CHECK="speed sweep" REPORT=results.
gpu-check:
	$(PYTHON) -m tests.gpu --kit "$(KIT)" --report "$(REPORT)" $(CHECK)

# For example EXTRAS="test docs". One call of pip is quicker than one for each goal.
environment: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$$(echo $(EXTRAS) | tr ' ' ,)]"
	touch $(call extras,$(EXTRAS))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The driver's own .icd names a wrong folder.
$(VENV)/.intel: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --ignore-installed --prefix "$(INTEL)" \
		'intel-opencl-rt==2026.*' 'intel-cmplr-lib-rt==2026.*' 'tbb==2023.*'
	mkdir -p "$(INTEL)/vendors"
	echo "$(INTEL)/lib/libintelocl.so" >"$(INTEL)/vendors/intel.icd"
	touch $@

$(VENV)/.pycuda-without-driver: | $(BIN)/python
	tests/backends/cuda_double/install_pycuda.sh $(BIN)/python
	touch $@
