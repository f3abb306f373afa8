"""A test double of AMD's HIP runtime, which runs HIP on the host. docs/testing.md describes it."""
