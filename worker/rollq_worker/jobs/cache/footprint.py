"""A job's tokens in the KV cache: how many it has now, and how many the engine had to compute for it."""

from collections import OrderedDict
from itertools import takewhile

import numpy as np

from rollq_schemas.results import Tokens
from rollq_worker.engines.prefixes import block_hashes
from rollq_worker.jobs.cache.forecast import Forecast
from rollq_worker.jobs.cache.pauses import Pause
from rollq_worker.jobs.cache.working_set import Context, WorkingSet
from rollq_worker.jobs.held_job import HeldJob

_REMEMBERED_CHUNKS = 65_536


class Prefills:
    """Counts prefill, and knows which prefixes the engine has computed before."""

    def __init__(self) -> None:
        self.computed = self.recomputed = 0
        self._seen: OrderedDict[int, None] = OrderedDict()

    def see(self, chunks: list[int]) -> int:
        """Returns how many of the first were known."""
        known = len([*takewhile(self._seen.__contains__, chunks)])
        for name in reversed(chunks):
            self._seen[name] = None
            self._seen.move_to_end(name)
        while len(self._seen) > _REMEMBERED_CHUNKS:
            self._seen.popitem(last=False)
        return known


class Footprint:
    def __init__(
        self, held: HeldJob, context: Context, block: int, room: WorkingSet, forecast: Forecast, prefills: Prefills
    ) -> None:
        self.held, self.context = held, context
        self.after: Pause | None = None
        self.is_guessed = held.call is not None
        """An API request's prompt is known only once the engine has rendered it."""
        self.was_awaited = False
        """Whether it came while room was still being kept for it."""
        self._block, self._set, self._forecast, self._prefills = block, room, forecast, prefills
        self._prompt = held.prompt
        self._known = 0
        self._stored: dict[int, int | None] = {}
        """For each sample, its tokens from another engine. None stands for one that ended there."""
        if not self.is_guessed:
            self._read(held.prompt)

    def follow(self, pause: Pause | None) -> None:
        """Take the place of the earlier turn, if there is one."""
        context, forecast, self.after = self.context, self._forecast, pause
        if pause is not None:
            context.arrival, context.turn = pause.context.arrival, pause.context.turn + 1
            self.was_awaited = self._set.discard(pause.context) and not pause.context.is_provisional
        if self.is_guessed and pause is not None:
            context.chunks = pause.context.chunks
            context.prompt_tokens = pause.context.prompt_tokens + int(forecast.turn_tokens)
        elif self.is_guessed:
            context.prompt_tokens = int(forecast.newcomer_tokens)
        self._resize()
        if self.was_awaited:
            self._set.add(context)
        else:
            context.borrowed = self._set.overlap(context.chunks)
        if not self.is_guessed:
            self._teach()
        context.is_provisional = forecast.growth.value is None

    def start(self) -> None:
        self.context.is_running = True
        self._stored = {one.index: None if one.is_finished else one.count() for one in self.held.samples}
        if not self.is_guessed:
            self._known = self._set.chunk * self._prefills.see(self.context.chunks)

    def refresh(self) -> None:
        if self.is_guessed and self.held.call is not None and self.held.call.samples:
            self.is_guessed = False
            self._read(next(iter(self.held.call.samples.values())).prompt)
            self._known = self._set.chunk * self._prefills.see(self.context.chunks)
            self._resize()
            self._teach()
        else:
            self._resize()

    def finish(self) -> tuple[int, int]:
        """Leave the context as the next turn will find it. Returns the hits and the misses of a prefix seen before."""
        self.refresh()
        context, samples = self.context, self.held.samples
        if not samples:
            # It was refused, or makes no tokens. Without this, such requests would always seem large.
            self._forecast.first_tokens.add(self._block)
            return 0, 0
        cached = self._count_prefill()
        chunked = self._set.chunk * len(context.chunks)
        rest = np.concatenate([self._prompt[chunked:], samples[0].kept.token_ids[:-1]])
        new = block_hashes(rest, self._set.chunk, context.chunks[-1] if context.chunks else context.salt)
        self._prefills.see(new)
        if context.session is not None:
            self._set.set_chunks(context, context.chunks + new)
            self._set.set_rest(context, len(rest) % self._set.chunk)
        known = min(self._known, self._whole_blocks(context.prompt_tokens - 1))
        return min(cached, known), max(0, known - cached)

    def _count_prefill(self) -> int:
        """Returns how many tokens the first sample found in the cache."""
        held, prompt, found = self.held, self.context.prompt_tokens, list[int]()
        # An earlier turn may have run on another worker. Its last token was never computed.
        known = max(self._known, held.continuation.shared - 1 if held.continuation else 0)
        for sample in held.samples:
            if (stored := self._stored.get(sample.index, 0)) is None or not sample.count():
                continue
            given, cached, timing = prompt + stored, sample.kept.cached_tokens, sample.kept.timing
            reusable = self._whole_blocks(given - 1 if stored or found else min(known, given - 1))
            self._prefills.computed += max(0, given - cached)
            self._prefills.recomputed += max(0, reusable - cached)
            if timing.first_token is not None and timing.engine_queue is not None:
                self._forecast.note_prefill(given - cached, timing.first_token - timing.engine_queue)
            found.append(cached)
        return found[0] if found else known

    def _read(self, prompt: Tokens) -> None:
        self._prompt, self.context.prompt_tokens = prompt, len(prompt)
        self._set.set_chunks(self.context, block_hashes(prompt, self._set.chunk, self.context.salt))

    def _teach(self) -> None:
        context, forecast = self.context, self._forecast
        forecast.prompt_tokens.add(context.prompt_tokens)
        if self.after is None:
            forecast.first_tokens.add(self._set.own_tokens(context))
        else:
            forecast.growth.add(max(0, context.prompt_tokens - self.after.context.prompt_tokens))

    def _resize(self) -> None:
        context, held = self.context, self.held
        tail = max(0, context.prompt_tokens - self._set.chunk * len(context.chunks))
        counts = [0] * held.claim.n if self.is_guessed else [sample.count() for sample in held.unfinished()]
        self._set.set_rest(context, sum(self._whole_blocks(tail + count) + self._block for count in counts))

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._block
