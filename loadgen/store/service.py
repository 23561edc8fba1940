"""What the server has been seen to do for the requests of a trial, to hold a silent one against."""

import math

from loadgen.model.record import Record


class Service:
    def __init__(self) -> None:
        self.advanced_s = -math.inf  # when any request last got a token
        self.served_start_s = -math.inf  # when the latest request that got one was sent
        # The largest of the ok requests, in tokens. A request with no limit has asked for any number.
        self.prompt = 1
        self.answer = 1
        self.limit = 1.0

    def add(self, record: Record) -> None:
        if record.outcome == "ok":
            self.prompt = max(self.prompt, record.asked_input_tokens)
            self.answer = max(self.answer, record.output_tokens or 0)
            self.limit = max(self.limit, record.asked_output_tokens or math.inf)
        elif record.ttft_ms is None:
            return
        self.advanced_s = max(self.advanced_s, record.onset_s)
        self.served_start_s = max(self.served_start_s, record.start_s)
