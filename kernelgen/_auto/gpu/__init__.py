"""The rules for GPUs."""

from kernelgen._auto.gpu.contractions import contraction
from kernelgen._auto.gpu.fusing import fused, fusion_limits
from kernelgen._auto.gpu.maps import elementwise
from kernelgen._auto.gpu.reductions import reduction
from kernelgen._auto.gpu.shared_tiles import share_tiles
from kernelgen._auto.gpu.streams import stream

__all__ = ["contraction", "elementwise", "fused", "fusion_limits", "reduction", "share_tiles", "stream"]
