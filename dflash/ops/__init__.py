"""Tensor operations. Each has a plain torch form here, a Triton kernel in `kernels`, and one rule that chooses."""
