"""The Triton kernels. A module here mirrors the module of the same name one level up, which states the contract.

Triton's interpreter cannot join a scalar condition and a block's mask with `&`, so such a condition sets a bound.
"""
