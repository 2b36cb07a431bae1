"""Quantised weights: what a config says of them, how each format is stored, and the modules that hold them."""
