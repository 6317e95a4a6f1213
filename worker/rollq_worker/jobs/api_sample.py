"""A sample of an API request, whose prompt is known only once vLLM's serving code has rendered it."""

from msgspec.structs import replace

from rollq_schemas.codec.checkpoints import Place, Tail
from rollq_schemas.results import NO_TOKENS, Rollout
from rollq_worker.jobs.sample import Sample


class ApiSample(Sample):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.prompt, self.prompt_checksum = NO_TOKENS, ""
        self.can_continue = False
        self.steps: list[int] = []
        """The counts of tokens at which the stream passed its output on."""
        self._stored_steps = 0

    @property
    def is_stored_as_far_as_streamed(self) -> bool:
        """The token that ends a sample is stored only with its whole outcome, which may come a moment later."""
        return not (self.can_continue and self.steps) or self.steps[-1] <= self._stored[0]

    def note_step(self, count: int) -> None:
        if count > (self.steps[-1] if self.steps else 0):
            self.steps.append(count)

    def restore(self, place: Place, tail: Rollout) -> None:
        before = self._chain
        super().restore(place, tail)
        if self._chain == place.chain:
            self.steps = self.steps if before == place.chain and place.token_start else []
            for count in place.steps:
                self.note_step(count)
            self.prompt_checksum, self._stored_steps = place.prompt, len(self.steps)

    def restart(self) -> None:
        super().restart()
        self.steps = []

    def forget_stored(self) -> None:
        super().forget_stored()
        self._stored_steps = 0

    def unstored_tail(self) -> Tail | None:
        if not self.can_continue or (tail := super().unstored_tail()) is None:
            return None
        steps, self._stored_steps = self.steps[self._stored_steps :], len(self.steps)
        return replace(tail[0], prompt=self.prompt_checksum, steps=steps), tail[1]
