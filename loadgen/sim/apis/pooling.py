"""What the routes share that read several inputs and generate nothing."""

from loadgen.sim.apis.base import Call, Event, Json
from loadgen.sim.generation import Flaw, Generation, Refusal

_MISCOUNT = 3  # times too many, which no tokenizer explains


class PoolingCall(Call):
    def __init__(self, inputs: list[list[str]], fields: Json, window: int) -> None:
        """Each input must fit the window. To the engine and its triggers they are one prompt."""
        if not inputs or not all(inputs):
            raise Refusal(400, "Input content cannot be empty")
        longest = max(map(len, inputs))
        if longest > window:
            raise Refusal(
                400,
                f"This model's maximum context length is {window} tokens. However, you requested "
                f"{longest} tokens in the input for embedding generation.",
            )
        words = [word for one in inputs for word in one]
        super().__init__(Generation(words, len(words), 0, fields, inputs=inputs, fitted=True), stream=False)

    def token(self, index: int, step: int) -> list[Event]:
        return []

    def unfinished(self) -> list[Event]:
        return self.ending()  # which lacks the results that were cut off

    def usage(self) -> Json:
        tokens = self.generation.prompt_tokens
        if Flaw.USAGE in self.generation.flaws:
            tokens *= _MISCOUNT
        return {"prompt_tokens": tokens, "total_tokens": tokens}
