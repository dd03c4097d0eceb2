"""What both ports keep out of the log."""

import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError


def without_the_clients_bytes(record: logging.LogRecord) -> bool:
    """A log filter: aiohttp quotes a header line that it cannot parse, which may hold the key."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args = "refused a malformed request: %s", (type(error).__name__,)
        record.exc_info = None
    return True
