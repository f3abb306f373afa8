#!/bin/sh
# Usage: install_pycuda.sh PYTHON [MORE ARGUMENTS FOR PIP INSTALL]
# Installs the real pycuda on a machine with no NVIDIA driver. The wheel works with a real driver too. It takes minutes
# to make, so it is kept in build/.
set -eu
python=$(realpath --no-symlinks "$(command -v "${1:?usage: install_pycuda.sh PYTHON}")")
shift
version=2026.1
tag=$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
wheels=$(realpath "$(dirname "$0")/../../..")/build/pycuda-$version-$tag

build() (
    work=$(mktemp -d)
    trap 'rm -r "$work"' EXIT
    cd "$work"
    # Each release of the headers renames some functions, so these decide the oldest driver that loads the wheel.
    "$python" -m pip install --quiet --no-deps --target . \
        'nvidia-cuda-runtime-cu12==12.0.*' 'nvidia-cuda-profiler-api-cu12==12.0.*'
    mkdir include && cp nvidia/*/include/cuda.h nvidia/*/include/cudaProfiler.h include
    "$python" -m pip download --quiet --no-deps --no-binary pycuda "pycuda==$version"
    tar --extract --file pycuda-*.tar.gz
    cd "pycuda-$version"

    # The linker only has to record the driver's name: its symbols are looked up when pycuda is imported.
    cc -shared -Wl,-soname,libcuda.so.1 -o "$work/libcuda.so" -x c /dev/null
    cat >siteconf.py <<CONF
CUDA_ROOT = "$work"
CUDA_ENABLE_CURAND = False
CUDADRV_LIB_DIR = ["$work"]
CXXFLAGS = ["-O2", "-g0", "-w"]
LDFLAGS = ["-s", "-L$work", "-Wl,--no-as-needed", "-lcuda"]
CONF
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work/wheels" .
    mkdir -p "$(dirname "$wheels")"
    mv "$work/wheels" "$wheels"
)

if [ ! -d "$wheels" ]; then build; fi
"$python" -m pip install --quiet "$wheels"/pycuda-*.whl "$@"
