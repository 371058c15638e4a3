"""Writes gru_recipes.safetensors: small random GRUs in ONNX's and Keras's own layouts, and those projects' outputs.

KERAS_BACKEND=jax python gru_recipes.py
"""

from pathlib import Path

import keras
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper
from safetensors.numpy import save_file

STEPS, BATCH, INPUTS, HIDDEN = 5, 3, 2, 4
RANDOM = np.random.default_rng(0)
Tensors = dict[str, NDArray[np.generic]]


def normal(*shape: int) -> NDArray[np.float32]:
    return RANDOM.normal(0, 0.7, shape).astype(np.float32)


def onnx_case(direction: str, linear_before_reset: int) -> Tensors:
    count = 2 if direction == "bidirectional" else 1
    given: Tensors = {
        "X": normal(STEPS, BATCH, INPUTS),
        "W": normal(count, 3 * HIDDEN, INPUTS),
        "R": normal(count, 3 * HIDDEN, HIDDEN),
        "B": normal(count, 6 * HIDDEN),
        "sequence_lens": np.array([STEPS, 2, 4], np.int32),
        "initial_h": normal(count, BATCH, HIDDEN),
    }
    results = ["Y", "Y_h"]
    node = helper.make_node(
        "GRU", list(given), results, hidden_size=HIDDEN, direction=direction, linear_before_reset=linear_before_reset
    )
    graph = helper.make_graph(
        [node],
        "gru",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t.dtype), t.shape) for n, t in given.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    return given | dict(zip(results, outputs, strict=True))


def keras_case(layer: keras.Layer) -> Tensors:
    x = normal(BATCH, STEPS, INPUTS)
    layer.build(x.shape)
    weights = [normal(*weight.shape) for weight in layer.get_weights()]
    layer.set_weights(weights)
    names = [side + name for side in ("", "backward.") for name in ("kernel", "recurrent_kernel", "bias")]
    return dict(zip(names, weights, strict=False)) | {"x": x, "y": np.asarray(layer(x))}


def keras_gru(**options: bool) -> keras.Layer:
    return keras.layers.GRU(HIDDEN, return_sequences=True, **options)


def main() -> None:
    cases = {
        "onnx.bidirectional": onnx_case("bidirectional", 0),
        "onnx.reverse_linear": onnx_case("reverse", 1),
        "keras.default": keras_case(keras_gru()),
        "keras.reset_before": keras_case(keras_gru(reset_after=False)),
        "keras.go_backwards": keras_case(keras_gru(go_backwards=True)),
        "keras.bidirectional": keras_case(keras.layers.Bidirectional(keras_gru())),
    }
    tensors = {f"{case}.{name}": np.ascontiguousarray(t) for case, each in cases.items() for name, t in each.items()}
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
