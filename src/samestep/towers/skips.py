"""Tells the user of skipped steps, which would otherwise look like training."""

import warnings

SCALER_SKIPS = 16  # in a row. A float16 loss scale is halved at each, so up to here the scale may be the cause
REPEAT_FACTOR = 10  # a warning comes at the first skip, the tenth, the hundredth, and so on


class Skips:
    def __init__(self, limit: int | None, scales_loss: bool, is_first_rank: bool) -> None:
        if limit is not None and limit < 0:
            raise ValueError(f"max_skips must be 0 or more, not {limit}")
        self.total = 0
        self._limit = limit
        self._scales_loss = scales_loss
        self._warns = is_first_rank
        self._in_a_row = 0
        self._num_faults = 0

    def updated(self) -> None:
        self._in_a_row = 0

    def skipped(self, step: int, towers: tuple[int, ...], loss_is_finite: bool) -> None:
        """Every rank gets here in the same step, so all raise together."""
        self.total += 1
        self._in_a_row += 1
        if self._scales_loss and towers and loss_is_finite and self._in_a_row <= SCALER_SKIPS:
            return
        self._num_faults += 1
        why = "its count is zero"
        if towers:
            what = "gradient" if loss_is_finite else "loss"
            why = f"the {what} is not finite in tower {', '.join(map(str, towers))}"
        text = f"Towers skipped step {step}, since {why}. That makes {self.total}"
        if self._limit is not None and self._num_faults > self._limit:
            raise FloatingPointError(f"{text}, and max_skips is {self._limit}")
        if self._warns and _is_a_power(self._num_faults):
            warnings.warn(text, RuntimeWarning, stacklevel=3)


def _is_a_power(count: int) -> bool:
    while count % REPEAT_FACTOR == 0:
        count //= REPEAT_FACTOR
    return count == 1
