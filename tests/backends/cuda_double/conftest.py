import importlib

import pytest

from tests.backends.cuda_double.build import package_folder, with_host_build


@pytest.fixture(scope="session")
def primary_context():
    """Kept to the end: pycuda leaves a context current when it lets go of it, which would hide a missing push."""
    driver = importlib.import_module("pycuda.driver")
    driver.init()
    return driver.Device(0).retain_primary_context()


@pytest.fixture
def cuda(primary_context):
    """pycuda's driver module, with a current context."""
    primary_context.push()
    yield importlib.import_module("pycuda.driver")
    primary_context.pop()


@pytest.fixture
def gpuarray(cuda):
    return importlib.import_module("pycuda.gpuarray")


@pytest.fixture
def load(cuda):
    """Compiles a kernel named `k` without kernelgen's help, and gives its pycuda function."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    headers = package_folder("nvidia.cu13") / "include"

    def load_kernel(parameters, body, *, preamble="", bounds="", arch="sm_80", finish=with_host_build):
        source = f'{preamble}extern "C" __global__ void {bounds} k({parameters}) {{ int t = threadIdx.x; {body} }}'
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
        [status] = nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={arch}".encode(), f"-I{headers}".encode()])
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        nvrtc.nvrtcDestroyProgram(program)
        return cuda.module_from_buffer(finish(bytes(cubin), source)).get_function("k")

    return load_kernel
