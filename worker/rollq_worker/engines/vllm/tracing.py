"""Where a load puts each value of a checkpoint, learnt by watching the operations of one load.

Every storage that holds such values is a `Node`, and every strided copy from one into another is a `Move`. Views need
no record, because a move's own strides say which values it takes. The graph tells a rank where a delta's changed values
belong, and which tensors a trainer may round, with no code for particular models or kinds of parallelism.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from rollq_schemas.text import describe

Positions = NDArray[np.intp]

IS_PACKING_A_COPY = ContextVar("rollq_is_packing_a_copy", default=False)
"""True while a kernel makes its own copy of a weight, which is made again after each change."""

# These read no values, or only to compare them.
_HARMLESS = {"_unsafe_view", "empty_like", "new_empty", "new_zeros", "new_full", "equal"}
# These move values in ways that strides cannot describe.
_SHUFFLES = {"index", "index_select", "constant_pad_nd"}


class Move(NamedTuple):
    to: "Node"
    start: int
    to_start: int
    axes: tuple[tuple[int, int, int], ...] | None
    """Each is a size, a stride and a stride in `to`, from the outermost. It is None if the move cannot be repeated."""
    cast: Any = None
    is_load: bool = False
    """Whether it is a `copy_`, which is how values enter a model's own tensors."""
    order: Positions | None = None
    """Where each value goes, within every block of this length."""

    def carry(self, positions: Positions) -> tuple[Positions, Any]:
        """Where it puts those of these positions that it takes, and which they are."""
        if self.order is not None:
            within = positions % len(self.order)
            return positions - within + self.order[within], slice(None)
        rest = positions - self.start
        match self.axes:
            case ((size, 1, 1),):
                # Read without its sign, a position before the start lies beyond the end.
                is_taken, moved = rest.view(np.uintp) < size, rest + self.to_start
            case axes:
                is_taken, moved = rest >= 0, np.full_like(rest, self.to_start)
                for size, stride, to_stride in axes or ():
                    index = rest // stride
                    rest -= index * stride
                    is_taken &= index < size
                    moved += index * to_stride
                is_taken &= rest == 0
        taken = slice(None) if is_taken.all() else is_taken
        return moved[taken], taken

    @property
    def end(self) -> int:
        return self.start + 1 + sum((size - 1) * stride for size, stride, _ in self.axes or ())


@dataclass(eq=False, slots=True)
class Node:
    storage: Any
    """A weak reference, which also keeps another storage from getting the same address."""
    dtype: Any
    size: int
    moves: list[Move] = field(default_factory=list)
    is_computed_with: bool = False
    is_loaded_into: bool = False


class Trace(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[int, Node] = {}
        self.roots: dict[str, Node] = {}
        """The node of each tensor of the checkpoint."""
        self.problem: str | None = None
        """Why the graph is not the whole story."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.follow(func, args, kwargs or {}, result)
        return result

    def enter(self, name: str, tensor: Any) -> None:
        is_alone = storage_of(tensor) not in self.nodes and tensor.is_contiguous() and not tensor.storage_offset()
        if name in self.roots or not is_alone:
            self.problem = f"its load format gave {name} twice, or as a part of a larger tensor"
        self.roots[name] = self._node(tensor)

    def follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        try:
            self._follow(func, args, kwargs, result)
        except Exception as error:
            # A load that cannot be followed is still a good load.
            self.problem = f"its first load could not be followed through {func} ({describe(error)})"

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if func.is_view or (name := func.overloadpacket.__name__) in _HARMLESS:
            return
        read = [one for one in _tensors([*args[name == "copy_" :], *kwargs.values()]) if storage_of(one) in self.nodes]
        if not read:
            return
        if name == "zeros_like":
            # A loader may put these in the place of a bias, and then no change of that bias reaches this rank.
            self._node(result)
        elif name in ("zero_", "fill_") and read[-1] is args[0]:
            self._fill(args[0])
        elif name == "copy_":
            self.add_move(args[1], args[0], cast=args[0].dtype, is_load=True)
        elif name in ("clone", "_to_copy"):
            self.add_move(args[0], result, cast=kwargs.get("dtype"))
        elif name in ("cat", "stack"):
            axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            parts = [one for one in args[0] if one.numel()]
            places = result.split([one.shape[axis] for one in parts], axis) if name == "cat" else result.unbind(axis)
            for part, place in zip(parts, places, strict=False):
                self.add_move(part, place)
        elif name == "prepack_moe_weight" and args[0].is_contiguous() and not args[0].storage_offset():
            order = _packing_order(func, tuple(args[0].shape[1:]), args[0].dtype, *args[2:])
            self._node(args[0]).moves.append(Move(self._node(args[1]), 0, 0, ((args[0].numel(), 1, 1),), order=order))
        elif name in _SHUFFLES:
            self._node(read[0]).moves.append(Move(self._node(result), 0, 0, None))
        elif not IS_PACKING_A_COPY.get():
            for tensor in (*read, *_tensors([result])):
                self._node(tensor).is_computed_with = True

    def _fill(self, tensor: Any) -> None:
        """Loaders fill a model's padding, and some zero a checkpoint's bias on every rank but the first."""
        if (node := self._node(tensor)).is_loaded_into:
            return
        if tensor.numel() == node.size:
            self.nodes[storage_of(tensor)] = Node(node.storage, node.dtype, node.size)
        else:
            node.is_computed_with = True

    def add_move(self, source: Any, target: Any, *, into: Node | None = None, **details: Any) -> None:
        """`into` stands for the storage of `target`."""
        node, to, axes = self._node(source), into or self._node(target), _axes(source, target)
        starts = source.storage_offset(), target.storage_offset()
        if not target.numel() or (to is node and starts[0] == starts[1] and source.stride() == target.stride()):
            return
        # A storage that was read and is now written whole, as when a kernel's form is copied back, holds new values.
        if into is None and to.moves and to is not node and target.numel() == to.size:
            to = self.nodes[storage_of(target)] = Node(to.storage, to.dtype, to.size)
        # Changes take all moves at once, which would be wrong for a storage that is written again in part.
        is_in_order = into is not None or not (to.moves or to is node)
        is_plain = source.dtype == node.dtype and (into is not None or target.dtype == to.dtype)
        node.moves.append(Move(to, *starts, axes if is_in_order and is_plain else None, **details))
        if details.get("is_load"):
            to.is_loaded_into = True

    def rounding(self) -> dict[str, Any]:
        """The half precision that each loaded tensor ends in, or None if it ends wider or is computed with."""

        def ends(node: Node) -> Iterator[Any]:
            if node.is_computed_with:
                yield None
            for move in node.moves:
                yield from [move.cast if move.cast.itemsize == 2 else None] if move.is_load else ends(move.to)

        found = {name: set(ends(root)) for name, root in self.roots.items()}
        return {name: None if None in dtypes else dtypes.pop() for name, dtypes in found.items() if dtypes}

    def _node(self, tensor: Any) -> Node:
        if (key := storage_of(tensor)) not in self.nodes:
            storage = tensor.untyped_storage()
            self.nodes[key] = Node(StorageWeakRef(storage), tensor.dtype, storage.nbytes() // tensor.element_size())
        return self.nodes[key]


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(list(value))
        elif torch.is_tensor(value) and value.layout == torch.strided:
            yield value


def _axes(source: Any, target: Any) -> tuple[tuple[int, int, int], ...] | None:
    """Neighbouring axes are merged where they can be, so that most moves have one. None if a value is taken twice."""
    own, theirs = ([one for one in zip(t.shape, t.stride(), strict=True) if one[0] != 1] for t in (source, target))
    if [size for size, _ in own] != [size for size, _ in theirs]:
        return None
    axes: list[tuple[int, int, int]] = []
    reach = 0
    for (size, stride), (_, to_stride) in sorted(zip(own, theirs, strict=True), key=lambda pair: pair[0][1]):
        if stride <= reach:
            return None
        reach += (size - 1) * stride
        if axes and (stride, to_stride) == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
            axes[0] = (axes[0][0] * size, *axes[0][1:])
        else:
            axes.insert(0, (size, stride, to_stride))
    return tuple(axes)


@cache
def _packing_order(pack: Any, shape: tuple[int, ...], dtype: Any, *options: Any) -> Positions:
    """vLLM's CPU kernel reorders each expert's matrix. It is given the bytes of the positions, to show how."""
    numbers = torch.arange(torch.Size(shape).numel())
    digits = torch.stack([numbers >> shift & 255 for shift in (0, 8, 16, 24)]).to(dtype).view(4, *shape)
    pack(digits, packed := torch.empty_like(digits), *options)
    came_from = sum(digit.long() << 8 * place for place, digit in enumerate(packed.view(4, -1)))
    return np.argsort(np.asarray(came_from))
