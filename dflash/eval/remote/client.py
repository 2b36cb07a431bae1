"""HTTP to one server: retries within limits, and a key that goes nowhere else."""

import json
import threading
from contextlib import suppress
from typing import Any

import httpx2

from dflash import checks
from dflash.errors import DFlashError, OptionError
from dflash.eval.text import printable

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # seconds between tries; each wait doubles, unless the server names one
_TRANSIENT = (408, 429, 502, 503, 504)
_MAX_REDIRECTS = 3


class ServerError(DFlashError):
    """A server cannot be reached, refuses a request, or gives a reply that cannot be used."""


class StatusError(ServerError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Threads can share it. Paths are relative to the server's root, which is the base URL without its `/v1`."""

    def __init__(self, base_url: str, api_key: str | None, timeout: float, retries: int) -> None:
        self._root, self._key = _root(base_url), _checked_key(api_key)
        self.url = f"{self._root}v1"
        self.retries = checks.integer("retries", retries, 0, 100)
        self._timeout = checks.number("timeout", timeout, 0, 1e6, above=True)
        self._closed = threading.Event()
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=self._timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=self._root.scheme == "https",  # without TLS, the environment's proxy would see the key
        )

    def text(self, path: str) -> str:
        return self._request(path, None).text

    def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Sends a GET, or with a body a POST, and returns the reply's object."""
        response = self._request(path, body)
        with suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(response.content), dict):
                return content
        raise ServerError(f"{self._root}{path} did not answer with a JSON object, but with {self._said(response)}")

    def pause(self, attempt: int, asked: str = "") -> None:
        """Waits before the next try, for the seconds of a `Retry-After` header if there is one."""
        seconds = float(asked) if asked.isdecimal() else FIRST_WAIT * 2**attempt
        if self._closed.wait(min(seconds, LONGEST_WAIT)):
            raise ServerError("the connection was closed")

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _request(self, path: str, body: dict[str, Any] | None) -> httpx2.Response:
        url = f"{self._root}{path}"
        for attempt in range(self.retries + 1):
            asked = ""
            try:
                response = self._send(url, body)
            except httpx2.TimeoutException:
                failure = f"did not answer within the timeout of {self._timeout:g} s"
            except httpx2.RequestError as error:
                failure = (
                    f"cannot be reached, or dropped the connection: {printable(self._without_key(str(error)), 200)}"
                )
            else:
                if response.is_success:
                    return response
                failure = f"answered {response.status_code}: {self._said(response)}"
                if response.status_code == 401:
                    failure += "; give its key with --api-key or DFLASH_API_KEY"
                if response.status_code not in _TRANSIENT:
                    raise StatusError(f"{url} {failure}", response.status_code)
                asked = response.headers.get("retry-after", "")
            if attempt < self.retries:
                self.pause(attempt, asked)
        raise ServerError(f"{url} {failure} ({self.retries + 1} tries)" if self.retries else f"{url} {failure}")

    def _send(self, url: str, body: dict[str, Any] | None) -> httpx2.Response:
        if body is None:
            response = self._http.get(url)
        else:  # ASCII, since a prompt can hold half a surrogate pair
            response = self._http.post(url, content=json.dumps(body), headers={"Content-Type": "application/json"})
        for _ in range(_MAX_REDIRECTS):
            if (following := response.next_request) is None:
                break
            if (following.url.scheme, following.url.netloc) != (self._root.scheme, self._root.netloc):
                other = printable(self._without_key(str(following.url)), 200)
                raise ServerError(f"{url} redirects to another host, which is not followed: {other}")
            response = self._http.send(following)
        return response

    def _said(self, response: httpx2.Response) -> str:
        """Returns the message of an error in OpenAI's shape, or else the body's start."""
        said = response.text
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            content = json.loads(said)
            said = str(content.get("error", content)["message"])
        return printable(self._without_key(said), 400) or "an empty body"

    def _without_key(self, text: str) -> str:
        """Some servers repeat a wrong key in their message, which would then reach a log or a file."""
        return text.replace(self._key, "[the key]") if self._key else text


def _root(base_url: str) -> httpx2.URL:
    """Checks the URL. No message shows it, since one that is refused may hold a password."""
    try:
        url = httpx2.URL(base_url)
    except (httpx2.InvalidURL, TypeError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
        raise OptionError("base_url must be a URL such as http://127.0.0.1:8000/v1")
    if url.userinfo or url.query or url.fragment:
        raise OptionError("base_url is written to the run file, so it cannot hold a password or a query; use api_key")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") + "/")


def _checked_key(key: str | None) -> str | None:
    if key is not None and not (isinstance(key, str) and key and all("!" <= letter <= "~" for letter in key)):
        raise OptionError("api_key must be ASCII text that is not empty and has no spaces")
    return key
