"""An `onnx.backend` for the CPU: `prepare(model).run(inputs)`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tilescout.deploy.model import Model
from tilescout.errors import ModelError, OperandError, TargetError
from tilescout.graph.compile import compile as compile_model
from tilescout.graph.onnx.importer import require_supported
from tilescout.graph.onnx.reader import OnnxFile

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    """Compiles the model for each set of input shapes that it meets."""

    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        file = OnnxFile.read(source)
        require_supported(file)
        file.declared_shapes()
        self._source, self._options = source, options
        self._names = [each.name for each in file.inputs]
        self._models: dict[Any, Model] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a list in the model's order, a dict by name, or one array. Give a tuple that names index too."""
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._names):
                raise OperandError(f"This model takes ({', '.join(self._names)}), and got {len(values)} inputs.")
            inputs = dict(zip(self._names, values, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        if (key := frozenset(shapes.items())) not in self._models:
            self._models[key] = compile_model(self._source, shapes=shapes, **self._options)
        outputs = self._models[key](**arrays)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except (ModelError, TargetError):
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> _Prepared:
        """`threads`, `logs` and `check` are those of `tilescout.compile`."""
        if not cls.supports_device(device):
            raise TargetError(f"This backend is for the CPU, not {device}. Use tilescout.compile for other targets.")
        return _Prepared(model, {name: kwargs[name] for name in ("threads", "logs", "check") if name in kwargs})

    @classmethod
    def run_node(cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any) -> Any:
        helper = onnx.helper
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
