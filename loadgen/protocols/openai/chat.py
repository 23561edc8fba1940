"""/v1/chat/completions"""

import re

from msgspec.structs import replace

from loadgen.model.endpoint import Dialect
from loadgen.model.record import Record
from loadgen.protocols.openai.completions import Completions
from loadgen.protocols.openai.family import OpenAi

_NO_SUCH_MODEL = re.compile("model.*(exist|found)", re.I)
_NO_TEMPLATE = re.compile("chat.template|not a chat model", re.I)


class Chat(OpenAi):
    name = "chat"
    suffix = "/chat/completions"
    example_path = "/v1/chat/completions"
    prompt_field = "messages"
    has_roles = True
    logprob_fields = {"logprobs": True, "top_logprobs": 5}

    def prompt(self, text: str) -> object:
        return [{"role": "user", "content": text}]

    def adapted(self, dialect: Dialect, refused: Record, named: bool) -> Dialect | None:
        if respelt := super().adapted(dialect, refused, named):
            return respelt
        if not named and _is_base_model(refused):
            return replace(dialect, api=Completions.name)
        return None


def _is_base_model(refused: Record) -> bool:
    """It has no chat template, so servers leave the route out or refuse it. A wrong name gives a 404 as well."""
    if _NO_SUCH_MODEL.search(refused.said):
        return False
    return refused.status in (404, 405) or bool(_NO_TEMPLATE.search(refused.said))
