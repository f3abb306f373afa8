"""The layers of neural networks, with PyTorch's meanings."""

from kernelgen.ops._math import sigmoid, tanh
from kernelgen.ops.nn._activations import (
    celu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_sigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    silu,
    softplus,
    softsign,
)
from kernelgen.ops.nn._convolution import (
    conv,
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
    conv_transpose,
    depthwise_conv2d,
)
from kernelgen.ops.nn._layers import attention, bias_add, dense, embedding, log_softmax, softmax
from kernelgen.ops.nn._norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from kernelgen.ops.nn._pooling import (
    adaptive_avg_pool,
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    global_avg_pool,
    global_avg_pool2d,
    global_max_pool,
    global_max_pool2d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from kernelgen.ops.nn._quantized import quantize_weights, quantized_dense

__all__ = [
    "adaptive_avg_pool", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "attention", "avg_pool", "avg_pool1d",
    "avg_pool2d", "avg_pool3d", "batch_norm", "bias_add", "celu", "conv", "conv1d", "conv1d_transpose", "conv2d",
    "conv2d_transpose", "conv3d", "conv3d_transpose", "conv_transpose", "dense", "depthwise_conv2d", "elu", "embedding",
    "gelu", "global_avg_pool", "global_avg_pool2d", "global_max_pool", "global_max_pool2d", "glu", "group_norm",
    "hardsigmoid", "hardswish", "hardtanh", "instance_norm", "layer_norm", "leaky_relu", "log_sigmoid", "log_softmax",
    "max_pool", "max_pool1d", "max_pool2d", "max_pool3d", "mish", "prelu", "quantize_weights", "quantized_dense",
    "relu", "relu6", "rms_norm", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "tanh",
]  # fmt: skip
