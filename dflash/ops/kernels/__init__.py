"""The Triton kernels. A module here mirrors the module of the same name one level up, which states the contract."""
