"""How rank 0 reads the shares of a sharded model's other ranks. Imports torch.

Rank 0 also writes checkpoints between two calls, while the other ranks train or wait for it. So they answer on a
thread, and over a gloo group of their own, which keeps clear of the trainer's collectives and of its GPUs. A wait in
gloo cannot be interrupted, and ends the process if it ends during exit. The thread therefore listens there only while
rank 0 says, through torch's store, that it reads.
"""

import atexit
import contextlib
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rollq.weights.share import Share
from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe

# Between two calls, a rank looks this often whether rank 0 wants to read.
_LOOK_SECONDS = 1.0
# A process that exits gives its thread this long to leave gloo.
_EXIT_SECONDS = 5.0

_made: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.shares = weakref.WeakValueDictionary[int, Share]()
        """Those that rank 0 may read from this rank, by the id of their weights."""
        self._store = dist.group.WORLD.get_group_store()
        try:
            self._group = dist.new_group(backend="gloo", timeout=self._store.timeout)
        except RuntimeError as error:
            remedy = "set GLOO_SOCKET_IFNAME to the network interface that they share"
            raise RollqError(f"the ranks cannot reach each other over gloo ({describe(error)}); {remedy}") from error
        self._turn, self._is_reading = threading.RLock(), False
        self._wanted, self._has_ended = threading.Event(), False
        # A store can outlive a restart of the ranks.
        self._key = self.from_first(f"rollq/readings/{os.urandom(6).hex()}")
        self._thread = threading.Thread(target=self._serve, name="rollq", daemon=True)
        if self.rank:
            self._thread.start()
        atexit.register(self._end)

    @classmethod
    def of_this_world(cls) -> "Ranks":
        """The first call is collective."""
        if dist.group.WORLD not in _made:
            _made[dist.group.WORLD] = cls()
        return _made[dist.group.WORLD]

    def from_first(self, message: Any = None) -> Any:
        """Every rank gets the message of rank 0."""
        dist.broadcast_object_list(box := [message], src=0, group=self._group)
        self._wanted.set()
        return box[0]

    def to_first(self, message: Any) -> list[Any]:
        """Rank 0 gets the messages of all."""
        messages = [None] * self.count
        dist.gather_object(message, None if self.rank else messages, dst=0, group=self._group)
        return messages

    def begin_reading(self) -> None:
        with self._turn:
            if not self._is_reading:
                self._store.add(self._key, 1)
                self._is_reading = True

    def read(self, rank: int, id: int, piece: int, start: int, size: int) -> memoryview:
        """What `Share.read` gives on that rank, for the weights `id`."""
        is_there, data = np.zeros(1, np.int64), np.empty(size, np.uint8)
        with self._turn:
            if not self._is_reading:
                raise RollqError("the write that wanted these weights has been given up")
            self._move(self._group.send, np.array([id, piece, start, size], np.int64), rank)
            self._move(self._group.recv, is_there, rank)
            if not is_there[0]:
                raise RollqError(f"rank {rank} no longer has its share of the weights; close its client last")
            self._move(self._group.recv, data, rank)
        return data.data

    def end_reading(self) -> None:
        """The thread of a cancelled upload may still call `read`, which must not make the ranks listen again."""
        with self._turn:
            was_reading, self._is_reading = self._is_reading, False
            for rank in range(1, self.count) if was_reading else ():
                with contextlib.suppress(RuntimeError):
                    self._move(self._group.send, np.zeros(4, np.int64), rank)

    def _serve(self) -> None:
        served, request = 0, np.zeros(4, np.int64)
        # Once rank 0 has gone, nobody is left to answer.
        with contextlib.suppress(RuntimeError):
            while not self._has_ended:
                self._wanted.clear()
                if self._store.add(self._key, 0) == served:
                    self._wanted.wait(_LOOK_SECONDS)
                    continue
                while self._move(self._group.recv, request, 0)[0]:
                    self._answer(*request.tolist())
                served += 1

    def _answer(self, id: int, piece: int, start: int, size: int) -> None:
        data = None
        with contextlib.suppress(LookupError, OSError, ValueError):
            data = self.shares[id].read(piece, start, size)
        self._move(self._group.send, np.array([data is not None], np.int64), 0)
        if data is not None:
            self._move(self._group.send, np.frombuffer(data, np.uint8), 0)

    @staticmethod
    def _move(call: Any, array: Any, rank: int) -> Any:
        call([torch.from_numpy(array)], rank, 0).wait()
        return array

    def _end(self) -> None:
        self._has_ended = True
        self._wanted.set()
        if self.rank:
            self._thread.join(_EXIT_SECONDS)
