"""An ONNX graph as a function of tensors. It runs on the CPU."""

import os
from pathlib import Path

import numpy as np
import torch
from google.protobuf.message import Message
from torch import Tensor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default, and read when the library loads

import onnx
import onnxruntime

NUMPY_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
ERRORS_ONLY = 3


def in_one_piece(path: Path) -> bytes:
    """With the weights that exporters put in a second file."""
    model = onnx.load(path, format="protobuf")
    if _names_a_file(model):  # onnx passes over sparse tensors, and the runtime would seek theirs where it runs
        raise ValueError("a sparse tensor lies in another file")
    return bytes(model.SerializeToString())


def _names_a_file(message: Message) -> bool:
    if isinstance(message, onnx.TensorProto):
        return bool(message.data_location == onnx.TensorProto.EXTERNAL)
    fields = (value for field, value in message.ListFields() if field.message_type)
    return any(_names_a_file(each) for value in fields for each in ([value] if isinstance(value, Message) else value))


class OnnxGraph:
    def __init__(self, data: bytes, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, ERRORS_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding needs the cores too
        self._session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        self._inputs = self._session.get_inputs()
        if odd := [each.type for each in self._inputs if each.type not in NUMPY_TYPES]:
            raise TypeError(f"its input is {odd[0]}; export it with a floating-point input")
        shape = self._inputs[0].shape
        self.batch_size: int | None = shape[0] if shape and isinstance(shape[0], int) else None
        self._channels_last = len(shape) == 4 and shape[3] == 3  # as Keras exports it

    def __call__(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        arrays = [(each.permute(0, 2, 3, 1) if self._channels_last else each).cpu().numpy() for each in inputs]
        feed = {
            spec.name: np.ascontiguousarray(array, NUMPY_TYPES[spec.type])
            for spec, array in zip(self._inputs, arrays, strict=True)
        }
        outputs = tuple(torch.from_numpy(each).to(inputs[0].device) for each in self._session.run(None, feed))
        return outputs[0] if len(outputs) == 1 else outputs
