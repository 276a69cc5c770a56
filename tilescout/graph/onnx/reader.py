"""Read an ONNX file and its external weights, or say what is wrong with them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilescout.errors import ModelError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import Size

try:
    import onnx
    from google.protobuf.message import DecodeError
except ImportError:
    raise ModelError("Reading models needs the onnx package. Install it: pip install onnx") from None

# An input's name and its shape, or a dimension's name and its size. A size may be a range, as in "1..512".
Shapes = Mapping[str, int | Sequence[int | str] | str]
# A path, or an onnx.ModelProto.
Source = Any
# Protocol buffers cannot be larger.
_MOST_FILE_BYTES = 2**31


@dataclass(frozen=True)
class OnnxFile:
    proto: Any
    path: Path | None

    @classmethod
    def read(cls, source: Source) -> "OnnxFile":
        if isinstance(source, onnx.ModelProto):
            file = cls(source, None)
        elif isinstance(source, str | os.PathLike):
            file = cls(_parse(Path(source)), Path(source).absolute())
        else:
            raise ModelError(
                f"A model is the path of an .onnx file or an onnx.ModelProto, not {type(source).__name__}."
            )
        if not (file.proto.graph.output and file.proto.opset_import):
            raise ModelError(f"{file.name} is truncated, or is not an ONNX model: it has no outputs or no opset.")
        if not file.proto.functions:
            return file
        from onnx.inliner import inline_local_functions

        try:
            return cls(inline_local_functions(file.proto), file.path)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise ModelError(f"The functions of {file.name} cannot be expanded: {error}") from None

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.proto.graph.name or "The model"

    @property
    def opsets(self) -> dict[str, int]:
        return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in self.proto.opset_import}

    @property
    def inputs(self) -> list[Any]:
        """Old files list their weights as inputs too."""
        weights = {each.name for each in self.proto.graph.initializer}
        return [each for each in self.proto.graph.input if each.name not in weights]

    def declared_shapes(self) -> dict[str, list[Any] | None]:
        return {each.name: _dimensions(each) for each in self.inputs}

    def array(self, tensor: Any) -> np.ndarray:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=self._external(tensor)
            )
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"The weight {tensor.name} of {self.name} is damaged: {error}") from None

    def _external(self, tensor: Any) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        about = f"The weight {tensor.name} is stored in {location!r}"
        if self.path is None:
            raise ModelError(f"{about}. Pass the model's path, so that the file can be found.")
        try:
            file = (self.path.parent / location).resolve()
            # In a model hub's cache both the model and its weights are links into one other folder.
            inside = file.is_relative_to(self.path.parent.resolve()) or file.parent == self.path.resolve().parent
            if not inside or Path(location).is_absolute():
                raise ModelError(f"{about}, outside the model's folder. Move it there, and save the model again.")
            if not file.is_file():
                raise ModelError(f"{about}, which is missing from {self.path.parent}. Copy it there.")
            size, offset = file.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                raise ModelError(f"{about}, which is truncated at {size:,} bytes. Download or export it again.")
            with file.open("rb") as stream:
                stream.seek(offset)
                return stream.read(length)
        except ModelError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise ModelError(f"{about}, which cannot be read: {error}") from None


def parse_shape_options(options: Iterable[str] | None) -> dict[str, str]:
    """The values of `--shape`."""
    shapes = {}
    for option in options or ():
        name, _, value = option.rpartition("=")
        if not name.strip():
            raise ModelError(f"--shape takes INPUT=1x128 or DIMENSION=1, not {option!r}.")
        shapes[name.strip()] = value
    return shapes


def reads(node: Any) -> list[str]:
    """A node's inputs, and what its branches take from the graph around them."""
    names = list(node.input)
    for body in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*body.initializer, *body.input)} | {
            name for inner in body.node for name in inner.output
        }
        wanted = [*(name for inner in body.node for name in reads(inner)), *(each.name for each in body.output)]
        names += [name for name in wanted if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def dtype_of(element_type: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def type_proto(tensor: Any) -> Any:
    """Of a graph's tensor, an array, or None for an input that is left out."""
    if tensor is None:
        return onnx.TypeProto()
    dtype = numpy_type(tensor.dtype) if isinstance(tensor.dtype, str) else tensor.dtype
    shape = [None if isinstance(size, Size) else size for size in tensor.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def _parse(path: Path) -> Any:
    try:
        if path.stat().st_size >= _MOST_FILE_BYTES:
            raise ModelError(f"{path} is over 2 GiB, which no ONNX file can be. Save the weights as external data.")
        content = path.read_bytes()
        return onnx.ModelProto.FromString(content)
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}.") from None
    except DecodeError:
        if content.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not an ONNX model. Run: git lfs pull") from None
        raise ModelError(f"{path} is truncated, or is not an ONNX model. Download or export it again.") from None


def _dimensions(value: Any) -> list[Any] | None:
    """Each a size, a name, or None. None for them all if even their number is unknown."""
    if not value.type.HasField("tensor_type"):
        raise ModelError(f"The input {value.name} is not a tensor. Sequences, maps and optionals are unsupported.")
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
        for each in value.type.tensor_type.shape.dim
    ]
