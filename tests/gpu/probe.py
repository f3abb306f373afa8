"""`python -m tests.gpu.probe TARGET FILE` describes the target's first device, once that has run a kernel."""

import json
import sys
from pathlib import Path

import numpy as np

import kernelgen as kg
from kernelgen._runtime.devices.timing import cache_bytes


def describe(kind):
    try:
        device = kg.device(kind)
        target = kg.target.Target.from_device(device)
    except kg.DeviceError as error:
        return {"absent": str(error)}
    assert kg.jit(lambda x: x + 1, target)(np.arange(3, dtype="float32")).tolist() == [1, 2, 3]
    return {
        "name": device.device_name,
        "version": device.compute_version,
        "cores": device.multi_processor_count,
        "cache_bytes": cache_bytes(device),
        "is_gpu": "opencl_cpu" not in target.keys and "llvmpipe" not in device.device_name,
        "target": str(target),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(describe(sys.argv[1])))
