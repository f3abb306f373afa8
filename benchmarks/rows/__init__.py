"""The rows of the table. Each says how every contestant spells it."""

from dataclasses import replace

from benchmarks.models.quantized import minilm_file, resnet18_file
from benchmarks.rows.chains import half_attention, log_sum_exp, long_attention
from benchmarks.rows.convolutions import convolution, convolution_in_te, depthwise, in_a_batch
from benchmarks.rows.gradients import attention_backward, convolution_backward, matmul_backward
from benchmarks.rows.images import edges, stencil, transpose
from benchmarks.rows.models import minilm, quantized, resnet18
from benchmarks.rows.narrow import (
    half_matrix_vector,
    in_bfloat16,
    int8_convolution,
    int8_matmul,
    quantized_matrix_vector,
)
from benchmarks.rows.products import attention, batched_matmul, half_matmul, matmul, matmul_in_te, matrix_vector
from benchmarks.rows.programs import programs
from benchmarks.rows.scheduled import scheduled_add, scheduled_matmul, scheduled_row_sums
from benchmarks.rows.simulations import distances, k_means, lattice_boltzmann, n_body
from benchmarks.rows.streams import chain, layer_norm, softmax, sums

# It takes these sizes to fill a large GPU. A processor sits them out.
GPU_WORKLOADS = (
    matmul("matmul-4096", 4096, 4096, 4096),
    in_a_batch(convolution("conv-batch", 64, 64, size=56, window=3), 32),
    attention("attention-batch", 96, 512, 64),
    half_attention("attention-float16", 16, 4096, 128),
    half_attention("attention-float16-causal", 16, 4096, 128, causal=True),
)

WORKLOADS = (
    *(matmul(f"matmul-{size}", size, size, size) for size in (256, 512, 1024, 2048)),
    matmul("matmul-primes", 1009, 1013, 997),
    matmul("matmul-few-rows", 16, 4096, 1024),
    matmul("matmul-few-columns", 4096, 16, 1024),
    matmul("matmul-transposed-a", 1024, 1024, 1024, transposed="a"),
    matmul("matmul-transposed-b", 1024, 1024, 1024, transposed="b"),
    batched_matmul("matmul-batched", 64, 128),
    matmul_in_te("matmul-te", 1024),
    half_matmul("matmul-float16", 4096),
    matrix_vector("matrix-vector", 4096, 4096),
    convolution("conv-stem", 3, 64, size=224, window=7, stride=2),
    convolution("conv-3x3-56", 64, 64, size=56, window=3),
    convolution("conv-3x3-28", 128, 128, size=28, window=3),
    convolution("conv-3x3-14", 256, 256, size=14, window=3),
    convolution("conv-3x3-7", 512, 512, size=7, window=3),
    convolution("conv-3x3-strided", 64, 128, size=56, window=3, stride=2),
    convolution("conv-1x1-56", 256, 64, size=56, window=1),
    convolution("conv-1x1-14", 256, 1024, size=14, window=1),
    convolution("conv-1x1-strided", 128, 256, size=28, window=1, stride=2),
    convolution_in_te("conv-te", 64, size=56),
    depthwise("depthwise", 128, size=56),
    softmax("softmax", 4096, 4096),
    layer_norm("layer-norm", 4096, 4096),
    sums("sum-rows", 4096, 4096, axis=1),
    sums("sum-columns", 4096, 4096, axis=0),
    sums("sum-all", 4096, 4096, axis=None),
    transpose("transpose", 4096, 4096),
    stencil("stencil", 4096, 4096),
    edges("image-edges", 3000, 4000),
    attention("attention", 12, 512, 64),
    long_attention("attention-causal", 12, 512, 64, causal=True),
    long_attention("attention-grouped-2048", 8, 2048, 64, groups=2),
    long_attention("attention-grouped-causal-4096", 8, 4096, 128, groups=2, causal=True),
    long_attention("attention-16384", 2, 16384, 64),
    long_attention("attention-causal-16384", 2, 16384, 64, groups=1, causal=True),
    long_attention("attention-decoding", 8, 32768, 128, groups=1, queries=1),
    log_sum_exp("log-sum-exp", 1024, 32000, 256),
    chain("chain", 2**24),
    *GPU_WORKLOADS,
    n_body("n-body", 4096),
    n_body("n-body-xyz", 4096, is_by_coordinate=True),
    distances("distances", 4096, 3),
    k_means("k-means", 2**18, 3, clusters=32),
    k_means("k-means-64", 2**16, 64, clusters=32),
    lattice_boltzmann("lattice-boltzmann", 1000, 1200),
    lattice_boltzmann("lattice-boltzmann-push", 1000, 1200, streams_first=False),
    lattice_boltzmann("lattice-boltzmann-last", 1000, 1200, axis=-1),
    *programs(),
    int8_matmul("int8-matmul-1024", 1024, 1024, 1024),
    int8_matmul("int8-matmul-primes", 1009, 1013, 997),
    int8_matmul("int8-matmul-dense", 128, 1536, 384),
    int8_convolution("int8-conv-3x3-56", 64, 64, size=56, window=3),
    int8_convolution("int8-conv-3x3-14", 256, 256, size=14, window=3),
    int8_convolution("int8-conv-1x1-56", 256, 64, size=56, window=1),
    int8_convolution("int8-conv-odd", 67, 93, size=37, window=3, stride=2),
    in_bfloat16(matmul("bfloat16-matmul-1024", 1024, 1024, 1024)),
    in_bfloat16(matmul("bfloat16-matmul-primes", 1009, 1013, 997)),
    in_bfloat16(matmul("bfloat16-matmul-dense", 128, 1536, 384)),
    in_bfloat16(convolution("bfloat16-conv-3x3-56", 64, 64, size=56, window=3)),
    in_bfloat16(convolution("bfloat16-conv-3x3-14", 256, 256, size=14, window=3)),
    in_bfloat16(convolution("bfloat16-conv-1x1-56", 256, 64, size=56, window=1)),
    in_bfloat16(convolution("bfloat16-conv-odd", 67, 93, size=37, window=3, stride=2)),
    # Each has 128 MiB of weights.
    half_matrix_vector("weights-float16", 8192, 8192, "float16"),
    half_matrix_vector("weights-bfloat16", 8192, 8192, "bfloat16"),
    quantized_matrix_vector("weights-8-bit", 16384, 8192, bits=8, group=8192),
    quantized_matrix_vector("weights-8-bit-groups", 16384, 8192, bits=8, group=32),
    quantized_matrix_vector("weights-4-bit-32", 32768, 8192, bits=4, group=32),
    quantized_matrix_vector("weights-4-bit-128", 32768, 8192, bits=4, group=128),
    quantized_matrix_vector("weights-4-bit-spelled", 32768, 8192, bits=4, group=32, is_spelled_out=True),
    attention_backward("backward-attention", 8, 512, 64),
    attention_backward("backward-attention-grouped-causal", 8, 2048, 64, groups=2, causal=True),
    attention_backward("backward-attention-16384", 2, 16384, 64, causal=True),
    *matmul_backward("backward-matmul", 1024, 1024, 1024),
    *matmul_backward("backward-dense", 128, 3072, 768),
    *convolution_backward("backward-conv-stem", 8, 3, 64, size=224, window=7, stride=2),
    *convolution_backward("backward-conv-3x3-56", 8, 64, 64, size=56, window=3),
    *convolution_backward("backward-conv-3x3-14", 8, 256, 256, size=14, window=3),
    *convolution_backward("backward-conv-strided", 8, 64, 128, size=56, window=3, stride=2),
    *convolution_backward("backward-conv-1x1", 8, 256, 64, size=56, window=1),
    *convolution_backward("backward-conv-dilated", 8, 128, 128, size=28, window=3, dilation=2),
    *convolution_backward("backward-conv-grouped", 8, 256, 256, size=28, window=3, groups=8),
    *convolution_backward("backward-depthwise", 8, 128, 128, size=56, window=3, groups=128),
    scheduled_matmul("scheduled-matmul-1024", 1024),
    scheduled_matmul("scheduled-matmul-1000", 1000),
    scheduled_add("scheduled-add", 2**24),
    scheduled_row_sums("scheduled-sum-rows", 4096, 4096),
    resnet18("model-resnet18"),
    minilm("model-minilm", 128),
    minilm("model-minilm-short", 16),
    quantized(resnet18("model-int8-resnet18"), resnet18_file),
    quantized(minilm("model-int8-minilm", 128), minilm_file),
)

# Every spelling once, at a size that only shows whether it works.
SMALL_WORKLOADS = tuple(
    replace(workload, name=f"small-{workload.name}")
    for workload in (
        matmul("matmul", 13, 24, 17),
        matmul("matmul-transposed-a", 13, 24, 17, transposed="a"),
        matmul("matmul-transposed-b", 13, 24, 17, transposed="b"),
        batched_matmul("matmul-batched", 3, 8),
        matmul_in_te("matmul-te", 16),
        half_matmul("matmul-float16", 32),
        matrix_vector("matrix-vector", 19, 40),
        convolution("conv-3x3-strided", 3, 4, size=9, window=3, stride=2),
        convolution("conv-1x1-strided", 3, 4, size=8, window=1, stride=2),
        in_a_batch(convolution("conv-batch", 3, 4, size=6, window=3), 2),
        convolution_in_te("conv-te", 4, size=8),
        depthwise("depthwise", 3, size=8),
        softmax("softmax", 5, 40),
        layer_norm("layer-norm", 5, 40),
        sums("sum-rows", 19, 40, axis=1),
        sums("sum-columns", 19, 40, axis=0),
        sums("sum-all", 19, 40, axis=None),
        transpose("transpose", 16, 24),
        stencil("stencil", 12, 34),
        edges("image-edges", 12, 68),
        attention("attention", 2, 16, 8),
        long_attention("attention-grouped-causal", 4, 16, 8, groups=2, causal=True),
        half_attention("attention-float16", 1, 64, 16),
        log_sum_exp("log-sum-exp", 5, 40, 8),
        chain("chain", 1001),
        n_body("n-body", 70),
        k_means("k-means", 200, 3, clusters=5),
        lattice_boltzmann("lattice-boltzmann", 6, 16),
        int8_matmul("int8-matmul", 13, 24, 17),
        int8_convolution("int8-conv", 3, 4, size=9, window=3, stride=2),
        in_bfloat16(matmul("bfloat16-matmul", 13, 24, 17)),
        in_bfloat16(convolution("bfloat16-conv", 3, 4, size=9, window=3, stride=2)),
        half_matrix_vector("weights-bfloat16", 19, 40, "bfloat16"),
        quantized_matrix_vector("weights-8-bit", 16, 64, bits=8, group=64),
        quantized_matrix_vector("weights-8-bit-groups", 16, 64, bits=8, group=32),
        quantized_matrix_vector("weights-4-bit-spelled", 16, 64, bits=4, group=32, is_spelled_out=True),
        attention_backward("backward-attention", 4, 16, 8, groups=2, causal=True),
        *matmul_backward("backward-matmul", 13, 24, 17),
        *convolution_backward("backward-conv", 2, 4, 6, size=7, window=3, stride=2, dilation=2, groups=2),
        scheduled_matmul("scheduled-matmul", 40),
        scheduled_add("scheduled-add", 1001),
        scheduled_row_sums("scheduled-sum-rows", 19, 300),
    )
)

SMALL_PROGRAMS = tuple(replace(row, name=f"small-{row.name}") for row in programs(is_small=True))

BY_NAME = {workload.name: workload for workload in (*WORKLOADS, *SMALL_WORKLOADS, *SMALL_PROGRAMS)}
