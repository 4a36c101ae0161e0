"""Repeats a read that failed on the network."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

import tenacity

from abreast.errors import JobError
from abreast.notices import logger
from abreast.redaction import redact

T = TypeVar("T")

PAUSES = (0.5, 1, 2, 4, 8, 16, 30, 60)
"""The seconds before each further attempt."""

# By name, since those of botocore, urllib3, httpx, requests and aiohttp share no base.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "Timeout", "TimeoutException", "NetworkError", "ProtocolError"),
    *("HTTPClientError", "IncompleteRead", "IncompleteReadError", "ClientConnectionError", "gaierror"),
    *("ClientPayloadError", "ChunkedEncodingError"),
}


class ReadError(JobError):
    """A source could not be reached."""


def retried(read: Callable[[], T], name: str) -> T:
    """Return `read()`, which is called again after an error that may pass."""

    def cause(state: tenacity.RetryCallState) -> str:
        error = state.outcome and state.outcome.exception()
        return redact(f"{type(error).__name__}: {error}").rstrip(".")

    def announce(state: tenacity.RetryCallState) -> None:
        logger.warning(
            f"{name} could not be read ({cause(state)}). Trying again in {state.upcoming_sleep:g} s."
        )

    def give_up(state: tenacity.RetryCallState) -> NoReturn:
        raise ReadError(
            f"{name} could not be read in {state.attempt_number} attempts: {cause(state)}. Check the network."
        ) from (state.outcome.exception() if state.outcome else None)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        before_sleep=announce,
        retry_error_callback=give_up,
    )(read)


def _is_transient(error: BaseException | None) -> bool:
    if not isinstance(error, Exception) or isinstance(error, ReadError):  # the latter has had its retries
        return False
    return _may_pass(error) or _is_transient(error.__cause__ or error.__context__)


def _may_pass(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
