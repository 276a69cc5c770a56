"""What a kind of target gives the rest of the toolkit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from tilescout.backends.target import Target
from tilescout.errors import ScheduleError, TargetError

if TYPE_CHECKING:
    from tilescout.deploy.artifact import Artifact
    from tilescout.family import Family, Program
    from tilescout.ir.builder import Condition
    from tilescout.ir.operand import Operand
    from tilescout.ir.routine import Routine
    from tilescout.logs.record import Record
    from tilescout.logs.store import Store
    from tilescout.measure.runner import Runner
    from tilescout.measure.timing import Call
    from tilescout.ops import Workload
    from tilescout.search.build import Choice

TargetT = TypeVar("TargetT", bound=Target)
Compiler = Callable[["Program", "Workload", TargetT], "Artifact"]


class Peer(NamedTuple):
    """A library that kernels are compared with."""

    # `module:function`. See `tilescout.peers` for what the function does.
    prepare: str
    packages: tuple[str, ...] = ()
    # Whether it is offered a matmul with `weights=int4` or `int8` too.
    decodes_weights: bool = False


class PlanOptions(NamedTuple):
    """The arguments of `explain` that shape a model's plan."""

    dtype: str | None = None
    state: Any = None
    objective: str | None = None
    split: Any = None


class Backend(ABC, Generic[TargetT]):
    """Each method imports what it needs when it is called.

    Every process loads the registry, but the one that times kernels must not load the compiler, and `tune` starts its
    workers before it loads TVM itself.
    """

    peers: ClassVar[Mapping[str, Peer]] = {}
    # Whether kernels are timed on the CPU that builds them, and read its memory. Building and timing then take turns.
    uses_host_cpu: ClassVar[bool] = False
    # Where a kernel builds about as fast as it is timed, more builders than this would idle.
    most_builders: ClassVar[int] = 4
    # The target that runs a model's other layers, if this one takes only the kernels that it has families for.
    host: ClassVar[str | None] = None
    # If so, a cluster's nodes resolve the target, and each reserves a GPU.
    needs_gpu: ClassVar[bool] = False
    # Whether knobs that were tuned for one shape suit the shapes near it.
    knobs_carry_over: ClassVar[bool] = True
    has_profiler: ClassVar[bool] = False
    has_block_floats: ClassVar[bool] = False
    # Whether `link` takes routines with bundles. If not, a constant that parts need in several forms stays as it is.
    links_bundles: ClassVar[bool] = False
    # Knobs that say where an operand lies: "dram", unless the user pins them. The parts of a function have none.
    placement_knobs: ClassVar[tuple[str, ...]] = ()
    # A range is cut into bands, with a schedule each, where the result has so many rows. With none, sizes are fixed.
    band_tops: ClassVar[tuple[int, ...]] = ()

    def placement(self, knobs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of these knobs that put an operand elsewhere than in DRAM."""
        return {name: knobs[name] for name in self.placement_knobs if knobs.get(name, "dram") != "dram"}

    @abstractmethod
    def names(self) -> list[str]:
        """The built-in targets, as `kind` or `kind:variant`."""

    @abstractmethod
    def resolve(self, variant: str, threads: int | None) -> TargetT:
        """The target that is written `kind:variant`. The variant may be empty."""

    @abstractmethod
    def load_families(self) -> None:
        """Import the schedule families, which registers them."""

    @abstractmethod
    def compiler(self) -> Compiler[TargetT]:
        """What turns a program into machine code. A builder asks for it early, to load it."""

    @abstractmethod
    def runner_class(self) -> type[Runner]:
        """What checks and times kernels."""

    @abstractmethod
    def explain(self, choice: Choice, records: Sequence[Record], profile: bool) -> dict[str, Any]:
        """The fields to add to a kernel's explanation. `records` are its workload's trials on this target."""

    def name_for(self, tvm_target: Any) -> str | None:
        """The name of the target that a `tvm.target.Target` describes, if it is of this backend's kind."""
        return None

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps other searches off the device while a model is timed."""
        return nullcontext()

    def limit_probes(self, work: Workload, target: TargetT) -> dict[str, tuple[Call, float]]:
        """For `bench`: a call that runs at each of the machine's limits, and how many the workload amounts to."""
        return {}

    def modelled_seconds(self, program: Program, work: Workload, target: TargetT) -> float | None:
        """The time that a trial of this program would log. None where times are measured."""
        return None

    def largest_weight(self, target: TargetT) -> int:
        """The largest int8 weight that the target multiplies at its full rate."""
        return 127

    def layer_details(self, choice: Choice) -> dict[str, Any]:
        """The fields to add to a kernel's entry in a model's `layers`."""
        return {}

    def plan_model(
        self, model: Any, shapes: Mapping[str, Any] | None, target: TargetT, store: Store, options: PlanOptions
    ) -> dict[str, Any] | None:
        """An ONNX model's explanation, with `seconds`, `layers` and `memory`. None to compile and time it instead."""
        return None

    def merge(self, modules: Mapping[str, Any]) -> Any:
        """One IRModule that has the `main` of each of these under its name. None of them lays an operand out."""
        import tvm

        return tvm.IRModule({name: each["main"].with_attr("global_symbol", name) for name, each in modules.items()})

    def join_bands(self, work: Workload, bands: Sequence[tuple[Condition, Any]]) -> Any:
        """One IRModule that takes the sizes at each call, and runs the `main` of the first module whose condition
        holds. The modules lay their operands out alike, each condition implies the next, and the last is True.
        """
        raise NotImplementedError

    def preparation(self, module: Any) -> Any:
        """A value that is equal for two programs if they lay their operands out alike."""
        import tvm_ffi

        functions = {name.name_hint: each for name, each in module.functions.items()}
        return {name: tvm_ffi.structural_hash(each) for name, each in functions.items() if name != "main"}

    def objects(self, choices: Mapping[str, Choice], target: TargetT) -> list[bytes]:
        """Object files with a packed function for each NAME, and NAME_prepareN for its input N if it is laid out."""
        raise TargetError(f"The kernels of {target} cannot be linked into another program.")

    def standalone(self, program: Program, work: Workload, target: TargetT) -> Any:
        """An IRModule that stock TVM can compile, whose `main` runs the program."""
        return program.module

    def shared_library(self, artifact: Artifact) -> bytes:
        """One that stock TVM can load, whose `main` runs the kernel."""
        return artifact.library

    def schedule_function(self, function: Any, target: TargetT) -> Any:
        """Schedule a model's PrimFunc that no family takes. By default it stays plain loops."""
        return function

    def fallback_family(self) -> Family[Any, Any] | None:
        """The family for the stages of a user's function that no other takes."""
        return None

    def laid_out(self, module: Any, work: Workload) -> dict[str, Operand]:
        """The form in which a program's `main` takes each operand that it lays out ahead."""
        from tilescout.ir.routine import laid_out

        return laid_out(module, work.inputs)

    def link(self, routines: Mapping[str, Routine], target: TargetT) -> Any:
        """One IRModule with a function of each name, for the parts of a user's function."""
        raise ScheduleError(f"{target} cannot link the parts of a function. Register a family for the op function.")
