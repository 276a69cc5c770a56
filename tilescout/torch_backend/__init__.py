"""`torch.compile(module, backend="tilescout")`. The public interface is the names in `__all__`."""

from tilescout.torch_backend.compiler import backend
from tilescout.torch_backend.report import reports

__all__ = ["backend", "reports"]
