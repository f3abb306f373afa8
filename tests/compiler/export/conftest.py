import ctypes
import re
import subprocess
from pathlib import Path

import pytest

import kernelgen as kg


@pytest.fixture(scope="session")
def opencl_loader(tmp_path_factory):
    """A folder in which libOpenCL.so.1 leads to the loader that pyopencl uses. It is loaded in this process too.

    pyopencl's wheel has a loader under another name, and that may be the only one on the machine.
    """
    folder = tmp_path_factory.mktemp("opencl")
    kg.opencl().sync()
    for path in set(re.findall(r"/\S*/libOpenCL-\S*", Path("/proc/self/maps").read_text())):
        # The loader finds pip's PoCL through this path too, if it is an old-style one.
        link = [f"-Wl,-soname,libOpenCL.so.1,--no-as-needed,--disable-new-dtags,-rpath,{Path(path).parent}", path]
        subprocess.run(["cc", "-shared", *link, "-o", folder / "libOpenCL.so.1"], check=True)
        ctypes.CDLL(str(folder / "libOpenCL.so.1"))
    return folder
