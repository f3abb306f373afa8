"""`python -m tests.gpu.kernels NAME...` runs and checks kernels on CUDA, for compute-sanitizer to watch.

Each rule for GPUs is among them. Most sizes are odd, since that is where an access strays.
"""

import sys
from dataclasses import replace

import kernelgen as kg
from benchmarks.compare import check
from benchmarks.rows.chains import half_attention
from benchmarks.rows.convolutions import convolution, depthwise
from benchmarks.rows.images import edges, stencil, transpose
from benchmarks.rows.products import attention, half_matmul, matmul
from benchmarks.rows.streams import chain, layer_norm, softmax, sums
from kernelgen.backends.cuda import compiler

KERNELS = {
    workload.name: workload
    for workload in (
        half_matmul("tensor-cores", 192),
        half_matmul("tensor-cores-odd", 101),
        # These two get the largest tiles, and are too much for the double.
        replace(matmul("tensor-cores-large", 2048, 2048, 512), dtype="float16"),
        matmul("matmul-large", 2040, 2044, 252),
        matmul("matmul", 131, 70, 99),
        matmul("matmul-in-pieces", 24, 20, 4100),
        convolution("convolution", 9, 20, size=15, window=3, stride=2),
        depthwise("depthwise", 5, size=19),
        attention("attention", 2, 100, 32),
        half_attention("attention-tensor-cores", 1, 150, 32, causal=True),
        softmax("softmax", 9, 1003),
        layer_norm("layer-norm", 9, 1024),
        sums("sum-all", 301, 1003, axis=None),
        sums("sum-columns", 301, 70, axis=0),
        transpose("transpose", 70, 101),
        stencil("stencil", 37, 70),
        edges("image-edges", 40, 132),
        chain("chain", 10007),
    )
}
# A fault for each tool. One that it does not report shows that it is not watching.
PLANTED = {
    "memcheck": "x[threadIdx.x + 1] = 1;",
    "racecheck": "__shared__ volatile float s[64]; s[threadIdx.x] = 1; x[threadIdx.x] = s[63 - threadIdx.x];",
}


def run(name):
    workload = KERNELS[name]
    arrays, function = workload.arrays(), kg.jit(workload.spelled_for("kernelgen")[0])
    *inputs, output = (kg.nd.array(array, kg.cuda()) for array in arrays)
    function(*inputs, out=output)
    check(name, output.numpy(), workload.reference(arrays[:-1]), workload.scale)
    has_tensor_cores = kg.target.Target.from_device("cuda").attrs.get("supports_float16_matrices")
    assert ("mma.sync" in function.source(*inputs)) == bool(has_tensor_cores and workload.dtype == "float16")
    print(f"{name}: matches NumPy")


def run_planted(tool):
    from pycuda import driver

    source = f'extern "C" __global__ void planted(float* x) {{ {PLANTED[tool]} }}'
    cubin = compiler.compile_cubin(source, kg.target.Target.from_device("cuda").arch)
    context = driver.Device(0).retain_primary_context()
    context.push()
    try:
        x = driver.mem_alloc(64 * 4)
        driver.module_from_buffer(cubin).get_function("planted")(x, block=(64, 1, 1))
        driver.Context.synchronize()
    finally:
        driver.Context.pop()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run_planted(name) if name in PLANTED else run(name)
