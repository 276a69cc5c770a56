"""A pillar network fills its canvas a channel at a time, and the convolution after it reads channels-last."""

from tilescout.graph import algebra
from tilescout.graph.kernels import computed_by
from tilescout.graph.tensor import Tensor
from tilescout.graph.walks import walks
from tilescout.ops.matrix_layout import merged
from tilescout.ops.movement import Scatter


def transposed_scatter(tensor: Tensor) -> Tensor | None:
    """Transpose the updates, and not the much larger result. Transposes after a scatter that cancel go too."""
    source = tensor
    while source.op in ("view", "reshape"):
        source = source.inputs[0]
    if tensor.op != "view" or not isinstance(work := source.attributes.get("work"), Scatter):
        return None
    walk = dict(walks(tensor)).get(source)
    runs = walk and merged(run for side in walk.sides for run in side)
    if runs == ((source.size, 1),):
        return Tensor("reshape", (source,), tensor.shape, tensor.dtype)
    if not work.into_zeros or work.inner != 1 or runs != ((work.extent, 1), (work.outer, work.extent)):
        return None
    indices, updates = source.inputs
    rows = algebra.swap_last(algebra.reshape(updates, (work.outer, work.count)))
    result = computed_by(work.replace(outer=1, inner=work.outer), tensor.shape, indices, rows)
    result.credit(source.source)
    return result
