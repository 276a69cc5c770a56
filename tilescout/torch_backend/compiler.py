"""The backend that Dynamo calls with each graph that it captures."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilescout.errors import ModelError
from tilescout.torch_backend.decompositions import decompositions
from tilescout.torch_backend.options import Options
from tilescout.torch_backend.partition import REGION, partition, tensors_of
from tilescout.torch_backend.region import Region
from tilescout.torch_backend.report import REPORTS, Report

_GRADIENTS = "it needs gradients. For inference, call it under torch.no_grad() or torch.inference_mode()"


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The backend that `torch.compile` finds by the name "tilescout".

    Parameters
    ----------
    module : GraphModule
        A graph that Dynamo captured.
    inputs : list
        Its example inputs.
    options : dict, optional
        `logs`, `threads`, `require`, `winograd` and `check`, as for `tilescout.compile`. With `seconds` or `trials`,
        each region is tuned before it is built. `fallback=False` makes it an error to leave work to PyTorch.
    mode : str, optional
        Inductor's modes are refused.
    """
    if mode is not None:
        raise ModelError(f"The tilescout backend has no mode {mode!r}. To tune, give the option seconds.")
    settings = Options.read(options or {})
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
        return _for_training(settings, module)
    return aot_autograd(
        inference_compiler=lambda graph, _: make_boxed_func(_for_inference(settings, graph)),
        # A graph may turn gradients on by itself.
        fw_compiler=lambda graph, _: make_boxed_func(_for_training(settings, graph)),
        bw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        decompositions=decompositions(),
    )(module, inputs)


# `torch.compiler.reset` calls it.
backend.reset = REPORTS.clear  # type: ignore[attr-defined]


def _for_training(options: Options, module: GraphModule) -> Callable[..., Any]:
    _report(options, [("graph", _GRADIENTS)])
    warnings.warn(f"PyTorch runs this graph, and not tilescout, since {_GRADIENTS}.", stacklevel=2)
    return module.forward


def _report(options: Options, left: Sequence[tuple[str, str]]) -> Report:
    report = Report()
    report.left.update(left)
    if left and not options.fallback:
        raise ModelError(f"With fallback=False, nothing may be left to PyTorch.\n{report}")
    REPORTS.append(report)
    return report


def _for_inference(options: Options, module: GraphModule) -> Callable[..., Any]:
    """The graph is functional: AOTAutograd writes to mutated inputs after it, and rebuilds views of inputs."""
    on_gpu = any(each.is_cuda for each in tensors_of(module.graph.nodes))
    device = torch.device("cuda:0" if on_gpu else "cpu")
    values = {name: node.meta["val"].node for name, node in _symbols(module).items()}
    left = partition(module, {name: int(value.hint) for name, value in values.items()}, device)
    report = _report(options, [(str(node.target), reason) for node, reason in left])
    symbols, weights = _symbols(module), _weights(module)
    bounds = {name: _bounds(value) for name, value in values.items()}
    for node in module.graph.nodes:
        if node.op == "call_module" and node.target.startswith(REGION):
            constants = [place for place, each in enumerate(node.args) if each in weights]
            region = Region(module.get_submodule(node.target), constants, bounds, device, options, report)
            setattr(module, node.target, region)
            node.args = (*node.args, *symbols.values())
    # The plain method leaves it until later, and then every call looks whether it has been done.
    module.recompile()
    _LazyGraphModule.force_recompile(module)
    return module.forward


def _symbols(module: GraphModule) -> dict[str, Node]:
    """Dynamo passes each dynamic size as an argument."""
    numbers = (
        (node, value.node)
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.SymInt)
    )
    return {value.expr.name: node for node, value in numbers if value.expr.is_Symbol and value.hint is not None}


def _bounds(value: Any) -> tuple[float, float]:
    bounds = value.shape_env.bound_sympy(value.expr)
    return float(bounds.lower), float(bounds.upper)


def _weights(module: GraphModule) -> set[Node]:
    """Parameters, buffers and constants, unless the graph writes to them."""
    facts, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    # Tensor subclasses and effects add inputs, and then the places do not match.
    places = facts.static_input_indices if len(facts.input_info) == len(inputs) else ()
    kept = (inputs[place] for place in places if not facts.input_info[place].mutates_data)
    nodes = (*kept, *module.graph.find_nodes(op="get_attr"))
    return {node for node in nodes for each in tensors_of([node]) if not free_symbols(each)}
