import copy

import pytest
import torch
from cases import CASES, assert_steps_agree, error, every_case, step
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import tileweld
from tileweld import functional


@every_case
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_size(case, gpu):
    _, fused = case.pair(gpu)
    twin = copy.deepcopy(fused)
    compiled = torch.compile(fused, backend="inductor", fullgraph=True, dynamic=True)
    for batch, more in ((7, 2), (11, 5), (13, 9)):
        inputs = case.inputs(gpu, batch=batch, length=case.length + 20 + more)
        assert_steps_agree(step(fused, inputs, compiled), step(twin, inputs), 1e-5)
    assert error(fused.state_dict().values(), twin.state_dict().values()) <= 1e-6


@every_case
@pytest.mark.parametrize("frozen", [False, True])
def test_layers_of_one_kind_compile_once(case, device, frozen):
    counter = CompileCounterWithBackend("aot_eager")
    inputs = case.inputs(device)
    for _ in range(50 if device == "cuda" else 3):
        fused = case.pair(device)[1].eval()
        if frozen:
            tileweld.freeze(fused)
        with torch.no_grad():
            assert error(torch.compile(fused, backend=counter, fullgraph=True)(*inputs), fused(*inputs)) <= 1e-6
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{}, {"fullgraph": True, "mode": "reduce-overhead"}], ids=["default", "graphs"])
@pytest.mark.parametrize("name", ["gru", "convolutions"])
def test_training_under_other_modes(name, gpu, options):
    _, fused = CASES[name].pair(gpu)
    twin, compiled = copy.deepcopy(fused), torch.compile(fused, **options)
    for _ in range(4):
        inputs = CASES[name].inputs(gpu)
        torch.compiler.cudagraph_mark_step_begin()
        assert_steps_agree(step(fused, inputs, compiled), step(twin, inputs), 1e-5)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tileweld":
            self.seen.append((operator, args))
        return operator(*args, **(kwargs or {}))


def as_leaf(x):
    return x.detach().requires_grad_(x.requires_grad)


def check_operators(run):
    with Calls() as calls:
        run()
    for operator, args in calls.seen:
        fresh = torch.utils._pytree.tree_map_only(
            torch.Tensor, as_leaf if "_forward" in operator.name() else torch.detach, args
        )
        torch.library.opcheck(operator, fresh)
    return {operator.name() for operator, _ in calls.seen}


@every_case
def test_opcheck(case, gpu):
    _, fused = case.pair(gpu)
    inputs = case.inputs(gpu)

    def run():
        step(fused, inputs)
        with torch.no_grad():
            fused.eval()(*inputs)
            tileweld.freeze(fused)(*inputs)

    assert len(check_operators(run)) >= 2


def test_opcheck_of_what_no_module_calls(gpu):
    x, weight = (torch.randn(shape, device=gpu, requires_grad=True) for shape in ((2, 4, 9), (4, 4, 3)))
    layers = [(torch.randn(shape, device=gpu), None) for shape in ((8, 10), (9, 8))]

    def run():
        functional.dilated_conv(x, functional.Block(weight), residual=x).sum().backward()
        with torch.no_grad():
            functional.dilated_conv(x, functional.Block(weight))
            functional.ode_field(x[0], layers, 0.5)

    assert len(check_operators(run)) == 4
