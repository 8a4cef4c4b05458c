"""Figures and lists as the findings word them."""

from collections.abc import Iterable, Sequence

from samestep.analysis.evidence import WhatIf
from samestep.analysis.gradients import Gap

MAX_SUBJECTS = 12
MAX_SHARDS_SHOWN = 4
SEE_THE_DOCTOR = (
    "the script is not at fault: `samestep doctor` tests the links between the devices, and tries the known workarounds"
)


def percent(share: float) -> str:
    value = 100 * share
    if value >= 10:
        return f"{value:.0f}%"
    two_digits = float(f"{value:.2g}")
    return f"{two_digits:.8f}".rstrip("0").rstrip(".") + "%"


def factor_text(factor: float, digits: int = 4) -> str:
    """With more digits if it would read as 1."""
    return f"{factor:.{digits}g}" if f"{factor:.{digits}g}" != "1" else f"{factor:.7g}"


def rank_list(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers[:-1])} and {numbers[-1]}"


def some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def subjects(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in names if name))[:MAX_SUBJECTS]


def per_shard(values: Sequence[float], word: str = "rank") -> str:
    shown = [f"{value:.6g} on {word} {index}" for index, value in enumerate(values[:MAX_SHARDS_SHOWN])]
    return ", ".join(shown) + (", ..." if len(values) > MAX_SHARDS_SHOWN else "")


def gap_note(gap: Gap) -> str:
    limit = percent(gap.tolerance.share(gap.expected))
    return f"gradients differ from the 1-rank run by {percent(gap.size)}; rounding explains up to {limit}"


def proof(remedy: str, before: float, after: float) -> str:
    return f"{remedy} takes the difference from {percent(before)} to {percent(after)}"


def proofs(remedy: str, what_if: WhatIf | None) -> tuple[str, ...]:
    return (proof(remedy, what_if.before, what_if.after),) if what_if else ()


def effect(remedy: str, what_if: WhatIf, closed_later: bool) -> str:
    """What a what-if showed. Its figures are quoted only if it closed the gap."""
    if what_if.closed:
        return proof(remedy, what_if.before, what_if.after)
    rest = "removing the other causes too closes the gap" if closed_later else "that alone does not close the gap"
    return f"gradients differ from the 1-rank run by {percent(what_if.before)}; {remedy} changes them, and {rest}"
