"""What is said where a protocol cannot do what was asked."""

from loadgen.errors import Unfit, UsageError
from loadgen.protocols.bodies import PROMPTS
from loadgen.text import either


def unknown_body() -> UsageError:
    message = f"That is not a request body that loadgen knows: it has no {either(PROMPTS)}."
    return UsageError(message, "For any other route, add --api raw. A file of several requests goes to --data.")


def ambiguous_body(names: list[str]) -> UsageError:
    return UsageError(f"The body could be for {either(names)}.", "Name one with --api, or give the route's URL.")


def raw_needs_body() -> UsageError:
    return UsageError("--api raw cannot write requests.", "Give one with --body FILE or --curl FILE.")


def raw_cannot_be_hunted() -> UsageError:
    return UsageError("A hunt varies requests, and cannot know a raw one's fields.", "Use ramp or soak for it.")


def only_for_embeddings() -> UsageError:
    return Unfit("--batch-size is for embeddings.", "Add --api embeddings, or drop it.")


def body_is_its_batch() -> UsageError:
    return UsageError("--batch-size cannot be combined with a body.", "List the inputs in the body instead.")


def embeddings_have_no_answer(option: str) -> UsageError:
    return Unfit(f"Embeddings have no tokens to stream or count, so {option} means nothing.", "Drop it.")


def cannot_carry(what: str, kind: str, api: str) -> UsageError:
    return Unfit(f"The {api} API has no place for the {what} of {kind}.", "Use a chat API, or another profile.")


def no_place_for(fields: list[str], api: str) -> str:
    return f"The {api} API has no {either(fields)}. It is sent all the same, and the server may ignore it."


def dot_is_no_path(name: str) -> str:
    return f"`{name}` is sent as one name: a dot reaches only into a body of your own. Give the whole object as JSON."
