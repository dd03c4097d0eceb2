"""The errors that a client can get. Each dialect writes them in its own shape."""

from actors.messages import Failed
from supervisor.ipc.messages import Identity


class ApiError(Exception):
    """Ends one request. The message is for the client, and names the cause."""

    # The actor in which the error arose, if that is not the API.
    actor = ""
    # For the header of a 429 or a 503.
    retry_after_s = 1

    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param


class Fault(ApiError):
    """The server is to blame, so the request is worth sending again."""

    def __init__(self, failed: Failed, death: Identity | None = None) -> None:
        """`death` is the actor that died first: the request's replica, or one that it needs."""
        super().__init__(503, failed.message, code=failed.code)
        self.store_down = failed.store_down
        self.actor = failed.actor
        self.death = death


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param=param)


def unsupported(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", code="unsupported_parameter", param=param)
