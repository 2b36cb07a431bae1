"""The error that an HTTP client gets in place of an answer."""

from typing import Any

from dflash.errors import DFlashError

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MAX_MESSAGE_LENGTH = 600  # a message may quote a value of any size


class ApiError(DFlashError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        """The response's JSON, in the shape of OpenAI's errors."""
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        message, param = str(self)[:_MAX_MESSAGE_LENGTH], self.param and self.param[:_MAX_MESSAGE_LENGTH]
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}
