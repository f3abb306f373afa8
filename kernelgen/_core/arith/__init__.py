"""Index algebra: polynomials, proofs about them, and the regions that they cover."""
