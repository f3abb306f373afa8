"""From a graph to a model's kernels, its calls and its memory."""
