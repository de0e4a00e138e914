"""Keeping the warnings that were logged, for the page and the terminal chat."""

import logging


class LoggedWarnings(logging.Handler):
    """The different warnings that a logger and those under it give from now on."""

    def __init__(self, logger: str) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        logging.getLogger(logger).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())
