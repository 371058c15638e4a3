"""Writes triangle_recipes.safetensors: each model's weights as it stores them, and its own formula's result."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

Array = NDArray[np.float64]

# Square layers, so that a missing transposition is no shape error.
LENGTH, WIDTH = 4, 8
TORCH_SUMS = {"outgoing": "bikh,bjkh->bijh", "incoming": "bkih,bkjh->bijh"}
HAIKU_SUMS = {"outgoing": "bikh,bjkh->bijh", "incoming": "bkjh,bkih->bijh"}

random = np.random.default_rng(1)
tensors: dict[str, NDArray[np.floating]] = {}


def draw(name: str, *shape: int, mean: float = 0) -> Array:
    tensors[name] = random.normal(mean, 0.4, shape).astype(np.float32)
    return tensors[name].astype(np.float64)


class Layers:
    """Draws a layer's weights under the model's names, and applies it."""

    def __init__(self, model: str, haiku: bool, biased: bool) -> None:
        self.model, self.haiku, self.biased = model, haiku, biased

    def norm(self, name: str, x: Array) -> Array:
        scale, offset = ("/scale", "/offset") if self.haiku else (".weight", ".bias")
        unit: Array = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * draw(f"{self.model}.{name}{scale}", WIDTH, mean=1) + draw(f"{self.model}.{name}{offset}", WIDTH)

    def linear(self, name: str, x: Array, outputs: int) -> Array:
        name = f"{self.model}.{name}"
        y = x @ (draw(f"{name}/weights", WIDTH, outputs) if self.haiku else draw(f"{name}.weight", outputs, WIDTH).T)
        return y + draw(name + ("/bias" if self.haiku else ".bias"), outputs) if self.biased else y

    def gated(self, names: tuple[str, str], x: Array, gate_input: Array, outputs: int = WIDTH) -> Array:
        return self.linear(names[0], x, outputs) / (1 + np.exp(-self.linear(names[1], gate_input, outputs)))


def add_model(model: str, z: Array, mask: Array) -> None:
    haiku = model in ("alphafold_2", "multimer_v3", "alphafold_3")
    for direction, equation in (HAIKU_SUMS if haiku else TORCH_SUMS).items():
        layers = Layers(f"{model}.{direction}", haiku, biased=model not in ("boltz", "alphafold_3"))
        if model == "boltz":
            norms, sides, output = ("norm_in", "norm_out"), [("p_in", "g_in")], ("p_out", "g_out")
        elif not haiku:
            norms, output = ("layer_norm_in", "layer_norm_out"), ("linear_z", "linear_g")
            sides = [(f"linear_{side}_p", f"linear_{side}_g") for side in ("ab" if model == "openfold" else ["ab"])]
        elif model == "alphafold_2":
            norms, output = ("layer_norm_input", "center_layer_norm"), ("output_projection", "gating_linear")
            sides = [("left_projection", "left_gate"), ("right_projection", "right_gate")]
        else:
            norms, output = ("left_norm_input", "center_norm"), ("output_projection", "gating_linear")
            sides = [("projection", "gate")]

        x = layers.norm(norms[0], z)
        both = np.concatenate([layers.gated(names, x, x, 2 * WIDTH // len(sides)) for names in sides], -1)
        both *= mask[..., None]
        if model == "alphafold_3":
            left, right = np.moveaxis(both.reshape(*both.shape[:-1], WIDTH, 2), -1, 0)
        else:
            left, right = np.split(both, 2, -1)
        t = layers.norm(norms[1], np.einsum(equation, left, right))
        tensors[f"{model}.{direction}.update"] = np.ascontiguousarray(layers.gated(output, t, x))


def main() -> None:
    z = draw("z", 1, LENGTH, LENGTH, WIDTH)
    mask = (random.random((1, LENGTH, LENGTH)) < 0.8).astype(np.float64)
    tensors["mask"] = mask
    for model in ("openfold", "openfold_fused", "boltz", "alphafold_2", "multimer_v3", "alphafold_3"):
        add_model(model, z, mask)
    save_file(tensors, str(Path(__file__).with_suffix(".safetensors")))


if __name__ == "__main__":
    main()
