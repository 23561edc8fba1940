"""Write a Triton model repository around model.py. Usage: python make_repo.py DIR"""

import shutil
import sys
from pathlib import Path

# name, type, dims, optional
INPUTS = [
    ("text_input", "STRING", 1, False),
    ("max_tokens", "INT32", 1, False),
    ("stream", "BOOL", 1, True),
    ("min_length", "INT32", 1, True),
    ("min_tokens", "INT32", 1, True),
    ("temperature", "FP32", 1, True),
    ("end_id", "INT32", 1, True),
    ("exclude_input_in_output", "BOOL", 1, True),
    ("bad_words", "STRING", -1, True),
    ("stop_words", "STRING", -1, True),
]
IO = (
    "".join(
        f'input {{ name: "{n}" data_type: TYPE_{t} dims: {d} optional: {str(o).lower()} }}\n' for n, t, d, o in INPUTS
    )
    + 'output { name: "text_output" data_type: TYPE_STRING dims: -1 }\n'
)
# As TensorRT-LLM's ensemble has them.
COUNTS = "".join(
    f'input {{ name: "return_{n}" data_type: TYPE_BOOL dims: 1 optional: true }}\n'
    f'output {{ name: "{n}" data_type: TYPE_INT32 dims: 1 }}\n'
    for n in ("num_input_tokens", "num_output_tokens")
)


def write(name, config, python=True):
    folder = Path(sys.argv[1], name)
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(f'name: "{name}"\nmax_batch_size: 1\n{IO}{config}\n')
    if python:
        shutil.copy(Path(__file__).with_name("model.py"), folder / "1")


def model(name, decoupled, capacity=0, extra=""):
    write(
        name,
        f"""backend: "python"
instance_group {{ kind: KIND_CPU count: 1 }}
model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}
parameters {{ key: "token_delay_s" value {{ string_value: "0.02" }} }}
parameters {{ key: "capacity" value {{ string_value: "{capacity}" }} }}
{extra}""",
    )


def ensemble(name, step):
    maps = "".join(f'  input_map {{ key: "{n}" value: "{n}" }}\n' for n, *_ in INPUTS)
    write(
        name,
        f"""platform: "ensemble"
ensemble_scheduling {{ step {{
  model_name: "{step}" model_version: -1
{maps}  output_map {{ key: "text_output" value: "text_output" }}
}} }}""",
        python=False,
    )


model("decoupled", True)
model("plain", False)
model("counting", True, extra=COUNTS)
model("capacity8", True, capacity=8)
model("queue_full", False, extra="dynamic_batching { default_queue_policy { max_queue_size: 2 } }")
model(
    "queue_timeout",
    False,
    extra="dynamic_batching { default_queue_policy { timeout_action: REJECT default_timeout_microseconds: 300000 } }",
)
ensemble("ensemble", "decoupled")
ensemble("ensemble_plain", "plain")
ensemble("ensemble_queue_full", "queue_full")
