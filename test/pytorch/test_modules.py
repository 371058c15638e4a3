"""What every module promises."""

import copy
import io
import pickle

import pytest
import torch
from cases import BOUNDS, assert_steps_agree, error, every_case, in_double, joined, step
from torch.utils.checkpoint import checkpoint

import tileweld

pytestmark = every_case


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_gradients_and_state_are_the_stock_modules(case, device, dtype, training):
    stock, fused = (each.train(training) for each in case.pair(device, dtype))
    for _ in range(2):
        inputs = case.inputs(device, dtype)
        got, want = step(fused, inputs), step(stock, in_double(inputs))
        assert_steps_agree(got, want, BOUNDS[dtype])
    for one, other in zip(got[2], want[2], strict=True):
        assert (one.cpu() - other).norm() <= 30 * BOUNDS[dtype] * (other.norm() + 1)
    assert list(fused.state_dict()) == list(stock.state_dict())
    assert error(fused.state_dict().values(), stock.state_dict().values()) <= BOUNDS[dtype]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert error(fused(*inputs), stock(*in_double(inputs))) <= BOUNDS[dtype]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(case, gpu, dtype):
    stock, fused = case.pair(gpu)
    inputs = case.inputs(gpu)
    with torch.autocast("cuda", dtype):
        got = step(fused, inputs)
    assert all(each.dtype == torch.float32 for each in (*got[1], *got[2]))
    want = step(stock, in_double(inputs))
    assert error(got[0], want[0]) > BOUNDS[torch.float32]
    assert_steps_agree(got, want, 2 * BOUNDS[dtype])  # the inputs and weights are rounded too


def test_the_portable_path_and_keeping_nothing(case, gpu):
    stock, fused = case.pair(gpu)
    for each in fused.modules():
        if hasattr(each, "options"):
            each.options = {"force_portable": True, "keep": "nothing"}
    inputs = case.inputs(gpu)
    assert_steps_agree(step(fused, inputs), step(stock, in_double(inputs)), 1e-5)


def test_results_follow_the_weights(case, device):
    stock, fused = (each.eval() for each in case.pair(device))
    inputs = case.inputs(device)

    def by_optimizer():
        joined(fused(*inputs)).square().mean().backward()
        torch.optim.Adam(fused.parameters(), 0.01, fused=True).step()

    def by_data():
        for each in fused.parameters():
            each.data.copy_(each.data * 0.9)

    for change in (by_optimizer, by_data, lambda: fused.load_state_dict(case.pair("cpu")[0].state_dict())):
        with torch.no_grad():
            before = fused(*inputs)
        change()
        stock.load_state_dict(fused.state_dict())
        with torch.no_grad():
            assert error(fused(*inputs), before) > 1e-4
            assert error(fused(*inputs), stock(*in_double(inputs))) <= 1e-5


def test_layers_of_one_kind_keep_their_own_weights_until_the_backward_pass(case, gpu):
    (stock, fused), (_, other) = case.pair(gpu), case.pair(gpu)
    inputs = case.inputs(gpu)
    got = step(fused, inputs, lambda *given: (fused(*given), step(other, given))[0])
    assert_steps_agree(got, step(stock, in_double(inputs)), 1e-5)


def test_frozen(case, device):
    stock, fused = case.pair("cpu")
    fused = tileweld.freeze(fused).to(device)
    inputs = case.inputs(device)

    def check(module):
        with torch.no_grad():
            assert error(module(*inputs), stock.eval()(*in_double(inputs))) <= 1e-5

    check(fused)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        check(twin)
    stock = case.pair("cpu")[0]
    fused.load_state_dict(stock.state_dict())
    check(fused)
    doubles = in_double(inputs)
    got, want = (torch.autograd.grad(joined(m(*x)).sum(), x[0]) for m, x in ((fused, inputs), (stock, doubles)))
    assert error(got, want) <= 3e-5
    assert_steps_agree(step(fused.train(), inputs), step(stock.train(), doubles), 1e-5)


def test_copies_are_whole_and_apart(case, device):
    _, fused = case.pair(device)
    inputs = case.inputs(device)
    want = step(fused, inputs)
    file = io.BytesIO()
    torch.save(fused, file)
    twins = copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.no_grad():
        for each in fused.parameters():
            each.zero_()
    for twin in twins:
        assert_steps_agree(step(twin, inputs), want, 1e-7)


def test_meta(case):
    stock, fused = case.pair("meta")
    assert joined(fused(*case.inputs("meta"))).shape == joined(stock(*case.inputs("cpu", torch.float64))).shape


def test_an_empty_batch(case, device):
    _, fused = case.pair(device)
    inputs = [each[:, :0] if each.shape[0] == 4 else each[:0] for each in case.inputs(device)]
    assert joined(fused.eval()(*inputs)).numel() == 0


def test_checkpointing_and_offloading(case, device):
    _, fused = case.pair(device)
    inputs = [each.detach().mT.contiguous().mT.requires_grad_(each.requires_grad) for each in case.inputs(device)]
    want = step(fused, inputs)
    assert_steps_agree(step(fused, inputs, lambda *given: checkpoint(fused, *given, use_reentrant=False)), want, 1e-7)
    with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
        assert_steps_agree(step(fused, inputs), want, 1e-6)


def test_side_streams(case, gpu):
    pairs = [(case.pair(gpu)[1].eval(), case.inputs(gpu), torch.cuda.Stream()) for _ in range(3)]
    wants = [step(fused, inputs) for fused, inputs, _ in pairs]
    torch.cuda.synchronize()
    gots = []
    for fused, inputs, stream in pairs:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2_000_000)
            gots.append(step(fused, [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]))
    torch.cuda.synchronize()
    for got, want in zip(gots, wants, strict=True):
        assert_steps_agree(got, want, 1e-7)


@pytest.mark.parametrize("frozen", [False, True])
def test_cuda_graphs_follow_inputs_and_weights(case, gpu, frozen):
    _, fused = case.pair(gpu)
    inputs = case.inputs(gpu)
    if frozen:
        tileweld.freeze(fused)
    run = torch.no_grad()(lambda: [joined(fused(*inputs))]) if frozen else lambda: step(fused, inputs)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        got = run()
    stock = case.pair("cpu")[0].train(not frozen)
    fused.load_state_dict(stock.state_dict())
    inputs[0].data.normal_()
    graph.replay()
    assert_steps_agree(got, step(stock, in_double(inputs))[: len(got)], 1e-5)


def test_gradcheck(case, gpu):
    _, fused = case.pair(gpu, torch.float64)
    inputs = case.inputs(gpu, torch.float64, batch=2)
    names = [name for name, _ in fused.named_parameters()]

    def run(*tensors):
        return torch.func.functional_call(
            fused, dict(zip(names, tensors[len(inputs) :], strict=True)), tensors[: len(inputs)]
        )

    assert torch.autograd.gradcheck(run, (*inputs, *fused.parameters()), fast_mode=True)


def test_a_second_derivative_is_refused(case, gpu):
    _, fused = case.pair(gpu)
    inputs = case.inputs(gpu)
    (gradient,) = torch.autograd.grad(joined(fused(*inputs)).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()
