"""/v1/completions"""

from loadgen.protocols.openai.family import OpenAi


class Completions(OpenAi):
    name = "completions"
    suffix = "/completions"
    example_path = "/v1/completions"
    prompt_field = "prompt"
    logprob_fields = {"logprobs": 5}
