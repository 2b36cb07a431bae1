"""What a client is told in place of an answer."""

from typing import Any

from dflash.errors import DFlashError

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 600  # a message may quote a value of any size


class ApiError(DFlashError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        message, param = str(self)[:_LONGEST_MESSAGE], self.param and self.param[:_LONGEST_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}
