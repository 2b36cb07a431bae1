"""Kernels for the H100 and H200 alone, in Gluon, which is Triton with barriers and shared memory left to us.

Each is a faster form of a kernel in the package above, whose launcher calls it where `launch.has_gluon` allows.
Triton's interpreter cannot run them, so their tests need the card.
"""

from triton.experimental.gluon import language as gl

# The barrier among the threads of one partition, which Triton 3.7 renamed.
thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
