"""What all stored files share. Their values are plain strings, so that a reader accepts ones it does not know."""

from typing import Any

FORMAT = 1
Json = dict[str, Any]  # only for what goes over the wire, and for what users wrote
Metrics = dict[str, int | float]  # the server's own, by their common names
Health = dict[str, int | None]  # the status of each health route; None where it gave no answer
