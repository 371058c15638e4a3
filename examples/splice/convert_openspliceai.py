"""Turns an OpenSpliceAI checkpoint into a model file for splice. It needs PyTorch and safetensors, and no GPU."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

# A checkpoint records neither dilations nor activations. OpenSpliceAI's networks for flanks of 80, 400, 2000 and 10000
# bases have the first one to four of these groups of residual units, as (taps, dilation).
GROUPS = ((11, 1), (11, 4), (21, 10), (41, 25))
UNITS_PER_GROUP = 4
SETTINGS = {"bn_eps": "1e-5", "negative_slope": "0.1"}
EXPECTED = "expected a .pt file with the state_dict of an OpenSpliceAI network"

Shape = tuple[int, ...]


def layout(groups: int, channels: int) -> Iterator[tuple[str, str, Shape]]:
    """Each tensor's name in the checkpoint, its name in the model file, and its shape."""

    def convolution(source: str, target: str, *shape: int) -> Iterator[tuple[str, str, Shape]]:
        yield f"{source}.weight", f"{target}.weight", shape
        yield f"{source}.bias", f"{target}.bias", shape[:1]

    yield from convolution("initial_conv", "stem", channels, 4, 1)
    yield from convolution("initial_skip.conv", "skip.0", channels, channels, 1)
    for group, (taps, _) in enumerate(GROUPS[:groups]):
        # The checkpoint numbers units and skips together.
        first = group * UNITS_PER_GROUP
        for unit in range(first, first + UNITS_PER_GROUP):
            source, target = f"residual_units.{unit + group}", f"unit.{unit}"
            for half in "12":
                yield from convolution(f"{source}.conv{half}", f"{target}.conv{half}", channels, channels, taps)
                for part in ("weight", "bias", "running_mean", "running_var"):
                    yield f"{source}.batchnorm{half}.{part}", f"{target}.bn{half}.{part}", (channels,)
        skip = f"residual_units.{first + UNITS_PER_GROUP + group}.conv"
        yield from convolution(skip, f"skip.{group + 1}", channels, channels, 1)
    yield from convolution("final_conv", "head", 3, channels, 1)


def convert(checkpoint: object) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The model file's tensors and metadata. Any other network raises ValueError: its dilations would be a guess."""
    if not isinstance(checkpoint, dict):
        raise ValueError(f"it holds a {type(checkpoint).__name__}")
    state = {str(name).removeprefix("module."): value for name, value in checkpoint.items()}
    state = {name: value for name, value in state.items() if not name.endswith(".num_batches_tracked")}
    if "initial_conv.bias" not in state:
        raise ValueError(f"it has no tensor 'initial_conv.bias', but starts with {list(state)[:3]}")
    groups = max(1, sum(name.endswith(".conv1.weight") for name in state) // UNITS_PER_GROUP)
    tensors = {}
    for source, target, shape in layout(groups, len(state["initial_conv.bias"])):
        if source not in state:
            raise ValueError(f"it has no tensor '{source}'")
        if state[source].shape != shape:
            raise ValueError(f"tensor '{source}' is {list(state[source].shape)}, not {list(shape)}")
        tensors[target] = state.pop(source).contiguous()
    if state:
        raise ValueError(f"it has an unknown tensor '{next(iter(state))}'")
    dilations = [str(dilation) for _, dilation in GROUPS[:groups] for _ in range(UNITS_PER_GROUP)]
    return tensors, SETTINGS | {"dilations": ",".join(dilations)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as models/openspliceai-mane/10000nt/model_10000nt_rs10.pt")
    parser.add_argument("model", type=Path, help="the file to write, which ends in .safetensors")
    args = parser.parse_args()
    if args.model.suffix != ".safetensors":  # so that a pattern that matches two checkpoints overwrites neither
        parser.error(f"{args.model} is the file to write, and must end in .safetensors")
    if not args.checkpoint.is_file():
        parser.error(f"{args.checkpoint} is not a file")
    try:
        checkpoint = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
    except Exception as fault:  # a file of another kind raises almost anything
        sys.exit(f"error: {args.checkpoint}: PyTorch cannot load it as weights ({type(fault).__name__}); {EXPECTED}")
    try:
        tensors, metadata = convert(checkpoint)
        save_file(tensors, args.model, metadata)
    except ValueError as fault:
        sys.exit(f"error: {args.checkpoint}: {fault}; {EXPECTED}")
    except SafetensorError as fault:
        sys.exit(f"error: {args.model}: {fault}")


if __name__ == "__main__":
    main()
