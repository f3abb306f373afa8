"""What the tests ask of PyTorch and CuPy, in the same words for both. Each takes the module, or a stand-in for it."""

# About half a second of a GPU's clock, which is far longer than the host takes to queue a few calls.
STALL_CYCLES = 10**9


class Torch:
    def __init__(self, torch):
        self.torch, self.array_type = torch, torch.Tensor

    def array(self, values):
        return self.torch.tensor(values, device="cuda")

    def numpy(self, array):
        """Waits for the current stream alone."""
        return array.numpy(force=True)

    def assign(self, array, source):
        array.copy_(source)

    def from_dlpack(self, array):
        return self.torch.from_dlpack(array)

    def new_stream(self):
        """It waits for no other stream, so all that was queued before is finished first."""
        self.torch.cuda.synchronize()
        return self.torch.cuda.Stream()

    def on(self, stream):
        return self.torch.cuda.stream(stream)

    def stall(self):
        self.torch.cuda._sleep(STALL_CYCLES)

    def is_busy(self):
        return not self.torch.cuda.current_stream().query()

    def capture(self, function):
        """Gives the function's result, and what replays its work on the current stream."""
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            result = function()
        return result, graph.replay


class CuPy:
    def __init__(self, cupy):
        self.cupy, self.array_type = cupy, cupy.ndarray
        body = f"for (long long start = clock64(); clock64() - start < {STALL_CYCLES}LL;) {{}}"
        self._stall = cupy.RawKernel(f'extern "C" __global__ void stall() {{ {body} }}', "stall")

    def array(self, values):
        return self.cupy.asarray(values)

    def numpy(self, array):
        return array.get()

    def assign(self, array, source):
        self.cupy.copyto(array, source)

    def from_dlpack(self, array):
        return self.cupy.from_dlpack(array)

    def new_stream(self):
        self.cupy.cuda.runtime.deviceSynchronize()
        return self.cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def stall(self):
        self._stall((1,), (1,), ())

    def is_busy(self):
        return not self.cupy.cuda.get_current_stream().done

    def capture(self, function):
        with self.new_stream() as stream:
            stream.begin_capture()
            try:
                result = function()
            finally:
                graph = stream.end_capture()
        return result, graph.launch
