"""A test double of NVIDIA's driver library, which runs CUDA C on the host. docs/testing.md describes it."""
