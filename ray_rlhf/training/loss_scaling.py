"""Dynamic loss scaling, which keeps small gradients from rounding to zero in float16."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor

# Every scale is a power of two, so scaling and unscaling round nothing.
_FIRST, _LOWEST, _HIGHEST = 2.0**16, 2.0**-12, 2.0**24
_BACKOFF = 4.0
GROWTH_INTERVAL = 100  # updates; an overflow only repeats one, so trying a higher scale is cheap


@dataclass
class LossScaler:
    """The factor on the loss. It falls after an overflow, and doubles after a run of updates."""

    scale: float = _FIRST
    clean_updates: int = 0  # since the scale last changed

    @contextmanager
    def unscaling(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """In the block, each float32 gradient is divided by the scale before it is accumulated.

        ZeRO, clipping and Adam then see only true gradients, at every stage.
        """
        with ExitStack() as hooks:
            for parameter in parameters:
                hooks.enter_context(parameter.register_hook(self._unscaled))
            yield

    def back_off(self) -> bool:
        """Lower the scale. Returns false if it is too low for an overflow to be the cause."""
        if self.scale <= _LOWEST:
            return False
        self.scale, self.clean_updates = self.scale / _BACKOFF, 0
        return True

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates == GROWTH_INTERVAL:
            self.scale, self.clean_updates = min(2 * self.scale, _HIGHEST), 0

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return gradient / self.scale
