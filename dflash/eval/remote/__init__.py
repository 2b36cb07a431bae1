"""Measures a running server over HTTP. Nothing here imports torch."""

from dflash.eval.remote.client import ServerError
from dflash.eval.remote.server import Server

__all__ = ["Server", "ServerError"]
