"""Python's loops and tests in a traced function.

`rewriter` turns each into a call of `runtime`, which does what Python does if the values are plain, and otherwise
defines a loop or a branch. Nothing else is interpreted: the function still runs as Python.
"""
