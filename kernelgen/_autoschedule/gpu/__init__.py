"""The rules for GPUs."""

from kernelgen._autoschedule.gpu.contractions import contraction
from kernelgen._autoschedule.gpu.fusing import fused, fusion_limits
from kernelgen._autoschedule.gpu.maps import elementwise
from kernelgen._autoschedule.gpu.reductions import reduction

__all__ = ["contraction", "elementwise", "fused", "fusion_limits", "reduction"]
