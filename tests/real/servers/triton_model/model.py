"""A stand-in language model for Triton's Python backend.

Emits `max_tokens` words. Config parameters: `token_delay_s`, and `capacity`
(decoupled only: requests beyond that many in flight get an error; 0 = no limit).
A prompt that is exactly one of these words triggers a fault:

  !raise        uncaught exception in execute()
  !error_first  error response before any token
  !unavailable  the same, with code UNAVAILABLE
  !error_mid    error response after two tokens
  !exit         the backend process exits after two tokens
  !empty        the request completes with no response (decoupled only)
  !params       replies with the inputs and request parameters that arrived
"""

import json
import os
import threading
import time

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def scalar(request, name, default=None):
    tensor = pb.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy().flat[0]


def text(value, request=None):
    """With the counts that `request` asks for. A word is a token, and a prompt has one more."""
    outputs = [pb.Tensor("text_output", np.array([[value.encode()]], dtype=object))]
    if request and scalar(request, "return_num_output_tokens"):
        counts = {"num_input_tokens": len(scalar(request, "text_input").split()) + 1}
        counts["num_output_tokens"] = len(value.split())
        outputs += [pb.Tensor(name, np.array([[count]], dtype=np.int32)) for name, count in counts.items()]
    return pb.InferenceResponse(outputs)


def error(message, code=None):
    # pb.TritonError does not exist yet at import time, so it cannot be a default argument.
    code = pb.TritonError.INTERNAL if code is None else code
    return pb.InferenceResponse(error=pb.TritonError(message, code))


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        params = {k: v["string_value"] for k, v in config["parameters"].items()}
        self.decoupled = pb.using_decoupled_model_transaction_policy(config)
        self.delay = float(params["token_delay_s"])
        self.slots = threading.Semaphore(int(params["capacity"]) or 1_000_000)

    def execute(self, requests):
        if any(scalar(r, "text_input") == b"!raise" for r in requests):
            raise RuntimeError("simulated uncaught exception")
        if not self.decoupled:
            return [list(self.generate(r, stream=False))[-1] for r in requests]
        for r in requests:
            threading.Thread(target=self.serve, args=(r, r.get_response_sender()), daemon=True).start()
        return None

    def serve(self, request, sender):
        if not self.slots.acquire(blocking=False):
            sender.send(error("simulated out of memory"), flags=FINAL)
            return
        try:
            for response in self.generate(request, bool(scalar(request, "stream", False))):
                if sender.is_cancelled():
                    pb.Logger.log_info("request cancelled")
                    break
                sender.send(response)
        finally:
            self.slots.release()
            sender.send(flags=FINAL)

    def generate(self, request, stream):
        prompt = scalar(request, "text_input").decode()
        if prompt == "!empty":
            return
        if prompt == "!params":
            seen = {
                "inputs": sorted(t.name() for t in request.inputs()),
                "parameters": json.loads(request.parameters()),
            }
            yield text(json.dumps(seen))
            return
        if prompt in ("!error_first", "!unavailable"):
            code = pb.TritonError.UNAVAILABLE if prompt == "!unavailable" else pb.TritonError.INTERNAL
            yield error("simulated failure before the first token", code)
            return
        words = []
        for i in range(int(scalar(request, "max_tokens"))):
            time.sleep(self.delay)
            if i == 2 and prompt == "!exit":
                os._exit(1)
            if i == 2 and prompt == "!error_mid":
                yield error("simulated failure mid-stream")
                return
            words.append(f" w{i}")
            if stream:
                yield text(words[-1], request)
        if not stream:
            yield text("".join(words), request)
