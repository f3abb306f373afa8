"""`make gpu-check`, and the tests that only it runs on a GPU. docs/gpus.md describes it."""
