"""Lines in an engine's log, one for all the layers of which the same is true."""

import logging


class Log:
    def __init__(self, logger_name: str) -> None:
        self.logger = logging.getLogger(logger_name)
        self.said: set[str] = set()

    def once(self, level: int, layer_name: str, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            self.logger.log(level, "narrowmm: %s, and layers like it: %s", layer_name, text)
