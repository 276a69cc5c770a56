"""Hopper's instructions for cuda_emulator: what each one means, in NumPy.

Each warpgroup is a thread of its own, in lock step over all blocks, and they run in turn. Whatever is asynchronous
happens as late as it may, so a missing wait or an early release gives a wrong result, and a lost arrival a deadlock.
"""

import collections
import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cuda_emulator
import numpy as np
from cuda_emulator import POISON, PTX_TYPES, SPACING, Grid, Instruction

from tilescout.ir.dtypes import numpy_type

# A shared address holds the rank of a block of the cluster, plus one, above this many bits.
RANK = 24


def run(program, work, inputs, sizes=None):
    with mock.patch.object(cuda_emulator, "Grid", Machine):
        return cuda_emulator.run(program, work, inputs, sizes)


def swizzled(address, width):
    return address ^ (address // 128 % (width // 16) * 16)


class Barrier:
    def __init__(self, arrivals):
        self.arrivals = self.missing = arrivals
        self.bytes, self.phase, self.copies = 0, 0, []
        # The last phase in which another block arrived, and the phases that its own block has seen end.
        self.remote_phase, self.seen = -1, 0

    def count(self, arrivals, size):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + size
        assert self.missing >= 0, "too many arrivals"
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.arrivals, self.phase + 1

    def ended(self, parity):
        while self.copies:
            shared, places, data = self.copies.pop()
            shared[places] = data
            self.count(0, -data.size)
        self.seen = self.phase if self.phase % 2 != parity else self.seen
        return self.phase % 2 != parity


class Machine:
    def __init__(self, function, launch, memories):
        self.launch, self.memories = launch, memories
        self.shared = np.full((launch.grid[0], launch.shared_bytes), POISON, np.uint8)
        self.barriers, self.arrived, self.phases = {}, collections.Counter(), collections.Counter()
        groups = [Warpgroup(self, function, first) for first in range(0, launch.block[0], 128)]
        self.queue, self.stalls = collections.deque(groups), 0
        groups[0].baton.release()
        with ThreadPoolExecutor(len(groups)) as pool:
            errors = [error for error in pool.map(self.run, groups) if error]
        if errors:
            raise min(errors, key=lambda error: "deadlock" in str(error))
        assert not any(self.arrived.values()), "a barrier is left part full"
        early = any(each.remote_phase >= each.seen for each in self.barriers.values())
        assert not early, "a block ends while another's arrival may be on its way"

    def run(self, group):
        group.baton.acquire()
        try:
            with np.errstate(all="ignore"):
                group.body(np.ones(group.thread.size, bool))
            assert not any(group.stores.values()), "a block ends while TMA reads its shared memory"
        except Exception as error:
            return error
        finally:
            self.queue.popleft()
            if self.queue:
                self.queue[0].baton.release()

    def wait_until(self, condition):
        """The others run first, even if the condition holds."""
        while True:
            own = self.queue[0]
            self.queue.rotate(-1)
            self.queue[0].baton.release()
            own.baton.acquire()
            if condition():
                self.stalls = 0
                return
            self.stalls += 1
            assert self.stalls < 20, "deadlock"

    def meet(self, keys, threads, waits):
        """Each key is a thread's barrier."""
        phases = {key: self.phases[key] for key in keys}
        self.arrived.update(keys)
        for key in phases:
            assert self.arrived[key] <= threads, "too many threads at a barrier"
            if self.arrived[key] == threads:
                self.arrived[key], self.phases[key] = 0, self.phases[key] + 1
        self.wait_until(lambda: not waits or all(self.phases[key] > phase for key, phase in phases.items()))

    def resolve(self, block, address):
        rank = address >> RANK
        return np.where(rank, block - block % self.launch.cluster[0] + rank - 1, block), address % (1 << RANK)

    def box(self, tensor_map, corner, address, tap=None):
        """The tensor's bits, the box's places in it, which are inside it, and the box's bytes in shared memory."""
        view = self.launch.arguments[(int(tensor_map) >> SPACING) - 1]
        size = numpy_type(view.dtype).itemsize
        assert max(view.box) <= 256 and not any(each % 16 for each in (*view.strides, corner[0] * size))
        assert address % 128 == 0 and view.box[0] * size == view.swizzle >= 32
        if tap is None:
            index = np.indices(view.box[::-1])[::-1].reshape(len(corner), -1) + np.array(corner)[:, None]
        else:
            pixel, pixels = list(corner[1:]), []
            for _ in range(view.box[1]):
                pixels.append(np.add(pixel, [*tap, 0]))
                for axis in range(len(pixel)):
                    pixel[axis] += view.steps[axis + 1]
                    if axis == len(tap) or pixel[axis] < view.shape[axis + 1] + view.upper_corner[axis]:
                        break
                    pixel[axis] = view.lower_corner[axis]
            channels = np.tile(corner[0] + np.arange(view.box[0]), view.box[1])
            index = np.vstack([channels, np.repeat(pixels, view.box[0], axis=0).T])
        inside = ((index >= 0) & (index < np.array(view.shape)[:, None])).all(axis=0)
        places = np.array([size, *view.strides]) // size @ index[:, inside] + view.offset // size
        assert view.offset % 16 == 0 and len(view.shape) == len(corner) <= 5
        in_shared = swizzled(address + np.arange(size * inside.size), view.swizzle)
        return self.memories[view.memory].view(f"u{size}"), places, inside, in_shared


class Warpgroup(Grid):
    def __init__(self, machine, function, first):
        launch = machine.launch
        threads = np.arange(first, min(first + 128, launch.block[0]), dtype=np.int32)
        self.block = np.arange(launch.grid[0], dtype=np.int32).repeat(threads.size)
        self.thread = np.tile(threads, launch.grid[0])
        self.arrays = [machine.memories.get(getattr(each, "memory", each)) for each in launch.arguments]
        self.machine, self.shared, self.cells = machine, machine.shared, {}
        self.baton, self.products, self.stores = threading.Semaphore(0), [[]], collections.defaultdict(list)
        self.pass_arguments(function, launch)
        self.body = self.translate(function.body)

    def Call(self, node):
        name = node.op.name.rpartition(".")[2]
        if name == "address_of":
            return self.translate(node.args[0])
        if name != "func_call":
            return super().Call(node)
        text = re.search(r'asm(?: volatile)?\("(.*?)"', node.args[-1].value)[1]
        meaning = next((meaning for pattern, meaning in MEANINGS.items() if pattern in text), None)
        return Instruction(self, node) if meaning is None else Named(self, node, text, meaning)


class Named:
    """An instruction whose meaning takes its operands by name, each as an array by thread and member."""

    def __init__(self, group, node, text, meaning):
        self.group, self.machine, self.text, self.meaning = group, group.machine, text, meaning
        _, *arguments, source = node.args
        self.operands, self.registers = collections.defaultdict(list), []
        for (written, name), argument in zip(re.findall(r"(&?) (\w+)_\d+[,)]", source.value), arguments, strict=True):
            if written:
                self.registers.append((group.cell(argument.source), group.translate(argument.indices[0])))
            else:
                self.operands[name].append(group.translate(argument))

    def __call__(self, mask):
        self.blocks = self.group.block[mask]
        operands = {
            name: np.stack([self.group.everyone(each(mask))[mask] for each in members], axis=1)
            for name, members in self.operands.items()
        }
        if (values := self.meaning(self, mask, **operands)) is None:
            return None
        result = np.zeros(mask.size, values.dtype)
        result[mask] = values.reshape(-1)
        return result

    def barriers(self, addresses):
        blocks, addresses = self.machine.resolve(self.blocks, addresses[:, 0])
        return [self.machine.barriers[key] for key in zip(blocks.tolist(), addresses.tolist(), strict=True)]

    def initialise(self, mask, barrier, arrivals):
        for key in zip(self.blocks.tolist(), barrier[:, 0].tolist(), strict=True):
            self.machine.barriers[key] = Barrier(int(arrivals[0, 0]))

    def arrive(self, mask, barrier, size=0):
        for each, expected in zip(self.barriers(barrier), np.broadcast_to(size, barrier.shape).flat, strict=True):
            each.remote_phase = each.phase if "shared::cluster" in self.text else each.remote_phase
            each.count(1, int(expected))
        self.machine.wait_until(lambda: True)

    def try_wait(self, mask, barrier, parity):
        waits = set(zip(self.barriers(barrier), parity[:, 0].tolist(), strict=True))
        self.machine.wait_until(lambda: all(each.ended(parity) for each, parity in waits))

    def bar(self, mask, number=None):
        threads = self.machine.launch.block[0] if number is None else int(re.search(r"(\d+);", self.text)[1])
        numbers = [0] * self.blocks.size if number is None else number[:, 0].tolist()
        self.machine.meet(list(zip(self.blocks.tolist(), numbers, strict=True)), threads, "sync" in self.text)

    def meet_cluster(self, mask):
        size = self.machine.launch.cluster[0]
        self.machine.meet((self.blocks // size).tolist(), size * self.machine.launch.block[0], waits=True)

    def load_box(self, mask, destination, map, corner, barrier, tap=None, blocks=None, policy=None):
        for issuer, block in enumerate(self.blocks.tolist()):
            offsets = None if tap is None else tap[issuer].tolist()
            box = self.machine.box(map[issuer, 0], corner[issuer].tolist(), int(destination[issuer, 0]), offsets)
            tensor, places, inside, in_shared = box
            data = np.zeros(inside.size, tensor.dtype)
            data[inside] = tensor[places]
            count = 1 if blocks is None else int(blocks[issuer, 0]).bit_length()
            for receiver in range(block - block % count, block - block % count + count):
                shared = self.machine.shared[receiver]
                shared[in_shared] = POISON
                self.machine.barriers[receiver, barrier[issuer, 0]].copies.append((shared, in_shared, data.view("u1")))

    def store_box(self, mask, map, corner, source):
        for issuer, thread in enumerate(np.flatnonzero(mask)):
            self.group.stores[thread].append(self.machine.box(map[issuer, 0], corner[issuer], source[issuer, 0]))

    def wait_for_stores(self, mask):
        for thread, stores in self.group.stores.items():
            while mask[thread] and len(stores) > int(self.text.split()[1][:-1]):
                tensor, places, inside, in_shared = stores.pop(0)
                tensor[places] = self.machine.shared[self.group.block[thread], in_shared].view(tensor.dtype)[inside]

    def stmatrix(self, mask, address, words):
        matrices = words.reshape(-1, 8, 4, 4).transpose(0, 3, 1, 2).copy().view(np.uint16)
        rows = (matrices.swapaxes(2, 3) if ".trans" in self.text else matrices).reshape(-1, 8).copy().view(np.uint8)
        self.machine.shared[self.blocks[:, None], address + np.arange(16)] = rows

    def operand(self, words, lines, transposed, dtype):
        """[block, line, term] from the lower words of descriptors."""
        start, panel = (words[::128, :, None] >> shift & 0x3FFF for shift in (0, 16))
        line, term = np.indices((lines, 32 // dtype.itemsize))
        term *= 1 if transposed else dtype.itemsize
        offset = line // 64 * panel * 16 + term * 128 + line % 64 * 2 if transposed else line * 128 + term
        places, blocks = swizzled(start * 16 + offset, 128) // dtype.itemsize, self.blocks[::128, None, None]
        return lambda: self.machine.shared.view(dtype)[blocks, places].astype(np.float32)

    def multiply(self, mask, left, right, add):
        assert (mask.reshape(-1, 128) == mask[::128, None]).all(), "part of a warpgroup runs wgmma"
        names = re.search(r"k\d+\.(\w+)\.(\w+)\.(\w+)", self.text).groups()
        total, dtype, right_dtype = (numpy_type(PTX_TYPES[each]) for each in names)
        # What follows the operands' signs, which only halves have.
        transposed = [each == "1" for each in re.findall(r"\d", self.text.rpartition("adding")[2])[2:]] or [False]
        read_right = self.operand(right, 2 * len(self.registers), transposed[-1], right_dtype)
        if left.shape[1] == 1:
            read_left = self.operand(left, 64, transposed[0], dtype)
        else:
            fragments = left.view(dtype).reshape(-1, 4, 8, 4, 2, 2, 2).transpose(0, 1, 5, 2, 4, 3, 6)
            read_left = functools.partial(fragments.reshape(-1, 64, 16).astype, np.float32)
        registers = [cell[0][int(place(mask))] for cell, place in self.registers]

        def finish():
            product = (read_left() @ read_right().swapaxes(1, 2)).reshape(-1, 4, 2, 8, len(registers) // 4, 4, 2)
            by_register = product.transpose(4, 2, 6, 0, 1, 3, 5).reshape(len(registers), -1)
            for register, sums in zip(registers, by_register, strict=True):
                register[mask] = np.where(add[:, 0], register[mask], 0) + sums.astype(total)
                if dtype.name.startswith("float8"):
                    # Only 13 bits of the sum's fraction are kept.
                    register.view(np.uint32)[mask] &= 0xFFFFFC00

        self.group.products[-1].append(finish)

    def wait_for_products(self, mask):
        while len(self.group.products) - 1 > int(self.text.split()[1][:-1]):
            for finish in self.group.products.pop(0):
                finish()

    def load_remote(self, mask, address):
        blocks, addresses = self.machine.resolve(self.blocks[:, None], address)
        words = self.machine.shared[blocks, addresses + np.arange(16)].view(self.registers[0][0][0].dtype)
        for (cell, place), values in zip(self.registers, words.T, strict=True):
            cell[0][int(place(mask))][mask] = values

    def counters(self, addresses):
        return self.group.arrays[(int(addresses[0, 0]) >> SPACING) - 1].view(np.uint32), addresses[
            :, 0
        ] % 2**SPACING // 4

    def count(self, mask, counter):
        np.add.at(*self.counters(counter), 1)

    def wait_for_count(self, mask, counter, count):
        values, places = self.counters(counter)
        self.machine.wait_until(lambda: (values[places] >= count[:, 0]).all())

    def shuffle(self, mask, x, lane=0):
        return np.take_along_axis(x.reshape(-1, 32), np.broadcast_to(lane, x.shape).reshape(-1, 32), axis=1)

    def load_pair(self, mask, valid, address):
        size, active, addresses = 2 if ".u16" in self.text else 4, mask.copy(), np.zeros(mask.size, np.uint64)
        active[mask], addresses[mask] = valid[:, 0], address[:, 0]
        return self.group.read("global", addresses, size, active)[mask].view(f"u{size}").astype(np.uint32)


MEANINGS = {
    "mbarrier.init": Named.initialise,
    "mbarrier.arrive": Named.arrive,
    "mbarrier.try_wait": Named.try_wait,
    "bar.sync": Named.bar,
    "bar.arrive": Named.bar,
    "barrier.cluster.wait": Named.meet_cluster,
    "complete_tx": Named.load_box,
    "bulk_group": Named.store_box,
    "bulk.wait_group": Named.wait_for_stores,
    "stmatrix": Named.stmatrix,
    "wgmma.mma_async": Named.multiply,
    "wgmma.commit_group": lambda self, mask: self.group.products.append([]),
    "wgmma.wait_group": Named.wait_for_products,
    "ld.shared::cluster": Named.load_remote,
    "@valid ld.global": Named.load_pair,
    "createpolicy": lambda self, mask: np.zeros(mask.sum(), np.uint64),
    "mapa": lambda self, mask, address, rank: address + (rank + 1 << RANK),
    "elect.sync": lambda self, mask: (self.group.thread[mask] % 32 == 0).astype(np.int32),
    "shfl.sync.idx": Named.shuffle,
    "red.release": Named.count,
    "ld.acquire": Named.wait_for_count,
    "vote.sync.any": lambda self, mask, x: x.reshape(-1, 32).max(axis=1).repeat(32),
    "rcp.approx": lambda self, mask, x: 1 / x,
    "tanh.approx": lambda self, mask, x: np.tanh(x),
} | dict.fromkeys(
    ("fence", "prefetch", "setmaxnreg", "griddepcontrol", "barrier.cluster.arrive"), lambda self, mask, **operands: None
)
