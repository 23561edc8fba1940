"""Triton over gRPC. Bodies, paths and events are those of generate: `net/grpc/` turns them into calls and back."""

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.model.endpoint import Tensor
from loadgen.protocols.discovery import NOT_UP_YET, Discovery, NotReady, Pages, Route, field, objects, some_of, words_of
from loadgen.protocols.triton.generate import Generate

_NO_SUCH_SERVICE = 501
_UNKNOWN_MODEL = (400, 404)
# For a server that tells nothing of its models: the inputs of TensorRT-LLM's ensemble.
_CLASSIC_TENSORS = {
    "text_input": Tensor("BYTES", (-1, 1)),
    "max_tokens": Tensor("INT32", (-1, 1)),
    "stream": Tensor("BOOL", (-1, 1)),
}


class GenerateOverGrpc(Generate):
    name = "triton-grpc"
    family = "triton-grpc"  # it has a port of its own
    example_path = "grpc://HOST:8001"
    over_http = Generate.name
    schemes = ("grpc", "grpcs")

    def read_path(self, path: str) -> Route | None:
        return None  # only a URL's scheme can name it

    def read_own_path(self, path: str) -> Route:
        """Of a URL that is known to be for gRPC. It may name the model, as it does over HTTP."""
        return super().read_path(path) or Route(path)

    async def is_served(self, pages: Pages, route: Route) -> bool:
        return False

    async def discover(self, pages: Pages, route: Route, model: str | None) -> Discovery:
        about = await pages.needed("/v2")
        if about.status == _NO_SUCH_SERVICE and not (model or route.model):
            message = f"No Triton answers over gRPC here ({words_of(about)})."
            raise UsageError(message, "Check the port. If a gateway passes only inference, add --model.")
        found = await super().discover(pages, route, model)
        return found._replace(dialect=replace(found.dialect, tensors=await _tensors(pages, found)))


async def _tensors(pages: Pages, found: Discovery) -> dict[str, Tensor]:
    """The metadata has each shape as a request must give it, with the dimension that `max_batch_size` adds."""
    dialect = found.dialect
    page = await pages.needed(dialect.root)
    if page.status in _UNKNOWN_MODEL and found.models and dialect.model not in found.models:
        hint = f"Name one with --model. It lists: {some_of(found.models)}."
        raise UsageError(f"The server does not know the model: {words_of(page)}", hint)
    if page.status in NOT_UP_YET:
        raise NotReady(words_of(page))
    declared = objects(field(page.json(), "inputs"))
    if not declared and dialect.inputs.keys() - _CLASSIC_TENSORS.keys():  # they would pass for parameters, unnoticed
        message = f"The server does not tell the types of the model's inputs ({words_of(page)})."
        raise UsageError(message, "Have the gateway pass the ModelMetadata call.")
    return {entry["name"]: Tensor(entry["datatype"], tuple(entry["shape"])) for entry in declared} or _CLASSIC_TENSORS
