#!/bin/sh
# Usage: make_kit.sh PYTHON FOLDER
# Gathers what `make gpu-check` needs and a machine with PyTorch and the CUDA toolkit lacks. That machine must have this
# version of Python, this kind of processor, and C and C++ libraries that are no older than this one's.
set -eu
usage="usage: make_kit.sh PYTHON FOLDER"
python=${1:?$usage} kit=$(realpath --canonicalize-missing "${2:?$usage}")
most_mib=30
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ -n "$(ls -A "$kit" 2>/dev/null)" ] && [ ! -f "$kit/kit.json" ]; then
    echo "error: $kit holds something other than a kit, and would be replaced." >&2
    exit 1
fi
if ! "$python" -m venv "$work/builder"; then
    echo "error: the kit is made by the GPU machine's version of Python. Name one: make gpu-kit KIT_PYTHON=PATH" >&2
    exit 1
fi
mkdir "$work/kit" "$work/kit/bin" "$work/kit/lib" "$work/debian"

site=$work/kit/site
"$(dirname "$0")/../backends/cuda_double/install_pycuda.sh" "$work/builder/bin/python" --no-compile --target "$site" \
    'pyopencl>=2025.1' 'vulkan>=1.3.275,<2' 'threadpoolctl>=3.5'
# The machine keeps the NumPy that its PyTorch was made for. What is built against one NumPy 2 runs on every other.
rm -rf "$site"/numpy* "$site/bin"

# Vulkan's loader and shader compiler, and the EGL without which NVIDIA's Vulkan driver does not start.
if (cd "$work/debian" && apt-get -qq download glslang-tools libegl1 libgl1 libglvnd0 libglx0 libvulkan1); then
    for package in "$work"/debian/*.deb; do dpkg-deb --extract "$package" "$work/debian"; done
    cp --dereference "$work/debian/usr/bin/glslangValidator" "$work/kit/bin"
    cp --dereference "$work"/debian/usr/lib/*/lib*.so.? "$work/kit/lib"
else
    echo "warning: the kit has no Vulkan loader or shader compiler, which need apt-get and its lists." >&2
fi

"$work/builder/bin/python" >"$work/kit/kit.json" <<'PYTHON'
import json, platform, sys
print(json.dumps({"python": "%d.%d" % sys.version_info[:2], "processor": platform.machine(), "libc": platform.libc_ver()[1]}))
PYTHON

mib=$(du --summarize --apparent-size --block-size=1M "$work/kit" | cut -f 1)
if [ "$mib" -ge $most_mib ]; then
    echo "error: the kit takes $mib MiB, and must stay under $most_mib." >&2
    exit 1
fi
rm -rf "$kit"
mkdir -p "$(dirname "$kit")"
mv "$work/kit" "$kit"
echo "The kit takes $mib MiB. Copy $kit to the GPU machine with the repository, and run make gpu-check there."
