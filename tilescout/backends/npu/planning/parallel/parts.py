"""One chip's part of a network whose layers are cut, with the collectives between them."""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.network import Layer, Network, Value
from tilescout.backends.npu.planning.parallel.axes import Axis, part_of
from tilescout.backends.npu.planning.parallel.propagation import Collective, Cut
from tilescout.ir.expression import apply
from tilescout.ir.operand import Operand
from tilescout.ops import layers
from tilescout.ops.rows import StridedRead


@dataclass(frozen=True)
class Part:
    """Where the chips do not divide an axis, this is the largest part, for which the others wait."""

    network: Network
    # The tensors of which each chip has a different piece.
    pieces: frozenset[Value] = frozenset()
    # The name of the axis along which each layer is cut.
    axes: Mapping[Layer, str] = field(default_factory=dict)


class Shares:
    """Axes that hand cut tensors to each other are cut at the same places: between heads, say, and not within one."""

    def __init__(self, network: Network, cuts: Mapping[Layer, Cut], chips: int) -> None:
        self._chips = chips
        self._leaders: dict[Hashable, Hashable] = {}
        self._pieces: dict[Hashable, int] = {}
        self._least: dict[Hashable, Fraction] = {}
        # For each layer, the inputs that are gathered first.
        self.gathered: dict[Layer, list[Value]] = {}
        held: dict[Value, int | None] = {}
        for layer in network.layers:
            axis, result = cut = cuts[layer]
            wrong = (
                layer.inputs[n] for n, period in cut.needs(layer) if held.get(layer.inputs[n]) not in (None, period)
            )
            self.gathered[layer] = list(dict.fromkeys(wrong))
            held |= dict.fromkeys(self.gathered[layer]) | {layer.output: result}
            if axis is None:
                continue
            self._add(layer, axis.extent if axis.repeats_keys(chips) else axis.kv_heads or axis.extent)
            self._add(layer.output, result or 1)
            self._add((layer, "keys"), axis.kv_heads)
            if not axis.summed:
                self._join(layer, layer.output)
            for number, _ in cut.needs(layer):
                if held.get(layer.inputs[number]):
                    self._join(self.owner(layer, axis, number), layer.inputs[number])
        for layer, (axis, _) in cuts.items():
            if axis and axis.repeats_keys(chips):
                leader = self._leader(layer)
                share = axis.largest_share(chips, self._pieces[leader])
                self._least[leader] = max(self._least.get(leader, share), share)

    def owner(self, layer: Layer, axis: Axis, operand: int) -> Hashable:
        """What decides an input's share."""
        return (layer, "keys") if operand in (1, 2) and axis.repeats_keys(self._chips) else layer

    def pieces(self, member: Hashable) -> int:
        return self._pieces[self._leader(member)]

    def of(self, member: Hashable) -> Fraction:
        """The largest share of a layer's axis, or of a tensor."""
        pieces = self.pieces(member)
        return self._least.get(self._leader(member)) or Fraction(-(-pieces // self._chips), pieces)

    def _add(self, member: Hashable, pieces: int) -> None:
        self._leaders[member], self._pieces[member] = member, pieces

    def _leader(self, member: Hashable) -> Hashable:
        while (above := self._leaders[member]) != member:
            self._leaders[member] = self._leaders[above]
            member = above
        return member

    def _join(self, new: Hashable, old: Hashable) -> None:
        new, old = self._leader(new), self._leader(old)
        self._leaders[new], self._pieces[old] = old, math.gcd(self._pieces[new], self._pieces[old])


def cut_network(
    network: Network, cuts: Mapping[Layer, Cut], chips: int, floats: FloatFormat, collective: Collective | None = None
) -> Part:
    """`collective` is for cuts that communicate."""
    cutter = _Cutter(network, Shares(network, cuts, chips), chips, floats, collective)
    for layer in network.layers:
        cutter.add(layer, cuts[layer])
    outputs = tuple(cutter.written.get(each, each) for each in network.outputs)
    kept = {cutter.written[each] for each in network.state if each in cutter.written}
    kept |= {part for (whole, _), part in cutter.given.items() if whole in network.state}
    own = Network(network.name, tuple(cutter.layers), outputs, frozenset(kept), network.sizes)
    return Part(own, frozenset(cutter.pieces), cutter.axes)


class _Cutter:
    def __init__(
        self, network: Network, shares: Shares, chips: int, floats: FloatFormat, collective: Collective | None
    ) -> None:
        self._network, self._shares, self._chips, self._floats = network, shares, chips, floats
        self._collective, self._part_of = collective, functools.cache(part_of)
        self.layers: list[Layer] = []
        self.pieces: set[Value] = set()
        self.axes: dict[Layer, str] = {}
        # The chip's own tensor for each of the network's: as it is written, as it is read, and as it is given.
        self.written: dict[Value, Value] = {}
        self._current: dict[Value, Value] = {}
        self.given: dict[tuple[Value, tuple[int, Fraction] | None], Value] = {}

    def add(self, layer: Layer, cut: Cut) -> None:
        axis, shares, work = cut.axis, self._shares, layer.work
        for value in shares.gathered[layer]:
            self._current[value] = self._exchanged("all_gather", self._current[value], _whole(value), value)
        inputs = []
        for number, value in enumerate(layer.inputs):
            period = axis and axis.periods[number]
            piece = (period, shares.of(shares.owner(layer, axis, number))) if axis and period else None
            inputs.append(self._current.get(value) or self._given(value, piece))
        output = self._piece(layer.output, (cut.period, shares.of(layer.output)) if cut.period else None)
        if not (axis and work):
            self.layers.append(Layer(layer.name, work, tuple(inputs), output, layer.op))
        else:
            result = _whole(layer.output) if axis.summed else output
            self.layers.append(Layer(layer.name, self._part_of(work, axis, shares.of(layer)), tuple(inputs), result))
            self.axes[self.layers[-1]] = axis.name
            if axis.summed:
                self._summed(result, output, "reduce_scatter" if cut.period else "all_reduce", getattr(work, "act", ""))
        self.written[layer.output] = self._current[layer.output] = output

    def _summed(self, partial: Value, output: Value, op: str, activation: str) -> None:
        total = self._exchanged(op, partial, output if activation == "none" else _whole(output), partial)
        if total is not output:
            read = StridedRead(Operand("x0", (total.size,), total.dtype), (1,))
            value = apply(activation, read.element)
            work = layers.Elementwise(shape=(total.size,), reads=(read,), value=value, dtype=total.dtype)
            self.layers.append(Layer(output.name, work, (total,), output))

    def _exchanged(self, op: str, before: Value, after: Value, whole: Value) -> Value:
        assert self._collective is not None
        seconds = self._collective(op, self._floats.size(whole))
        self.layers.append(Layer(f"{op} {whole.name}", None, (before,), after, op, seconds))
        return after

    def _given(self, value: Value, piece: tuple[int, Fraction] | None) -> Value:
        """A weight, or an input. The host deals out one that all chips need whole, if they can gather it faster."""
        if (value, piece) not in self.given:
            own = self.given[value, piece] = self._piece(value, piece)
            if self._collective and not (piece or value.constant or value in self._network.state):
                size = self._floats.size(value)
                if (
                    self._collective("all_gather", size)
                    < (self._chips - 1) * size / 1e9 / self._floats.chip.host_gb_per_s
                ):
                    dealt = self._piece(value, (value.size, Fraction(-(-value.size // self._chips), value.size)))
                    self._current[value] = self._exchanged("all_gather", dealt, own, value)
        return self.given[value, piece]

    def _piece(self, value: Value, piece: tuple[int, Fraction] | None) -> Value:
        if piece is None:
            return _whole(value)
        (period, share), shape = piece, list(value.shape)
        cut = max(number for number in range(len(shape)) if math.prod(shape[number:]) >= period)
        if shape[cut] % share.denominator:
            cut, shape = 0, [value.size]
        shape[cut] = shape[cut] * share.numerator // share.denominator
        self.pieces.add(own := Value(value.name, tuple(shape), value.dtype, value.constant))
        return own


def _whole(value: Value) -> Value:
    """Another tensor like it."""
    return Value(value.name, value.shape, value.dtype, value.constant)
