"""A test double of PyObjC's Metal, which runs its shading language on the host. docs/testing.md describes it."""
