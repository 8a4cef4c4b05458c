"""What a column holds, judged by its name."""

import re
from functools import cache
from typing import Literal

Role = Literal[
    "step", "epoch", "samples", "rank", "counter", "total", "phase", "ignored", "rate", "norm", "loss", "score", "other"
]

AXES = ("samples", "epoch", "step")
PHASES = ("train", "val", "test")
# Our names for the two numbers of a `50/500` that has none.
COUNTER, TOTAL = "loop_counter", "loop_length"

_PREFIX = r"((train|training|trainer|global|total|num|n|optimizer|cur|current) )*"
# The first that matches decides. Names are matched in lower case, with a space between words.
_ROLES: dict[Role, str] = {
    "step": rf"^{_PREFIX}(steps?|iters?|iterations?|it|itr|updates?|batch|batch idx)$",
    "epoch": rf"^{_PREFIX}(epochs?|ep)$",
    "samples": rf"^{_PREFIX}((consumed|seen|input) )?(samples|examples|images|tokens|kimg)( seen)?$|^seen$",
    "rank": r"^(global )?(rank|replica|tower)$",
    "counter": r"^loop counter$",
    "total": r"^loop length$",
    "phase": r"^(mode|phase|split|stage)$",
    "ignored": r"\b(best|min|max|lowest) .*loss|\b(batch|reader) cost|\bloss (weight|coef)|^(?!.*loss$).*"
    r"\b(time|timestamp|runtime|seconds?|secs?|ms|eta|elapsed|speed|throughput|mem|memory|flos|flops|mfu|"
    r"scale|scaler|parameters|params|best|size|num|hp metric)\b",
    "rate": r"\blr\d*\b|\blearning ?rate\b",
    "norm": r"norm\d*\b",
    "loss": r"loss|\b(nll|ppl|perplexity|cost|error|err|r?mse|mae|bp[cbd]|kld?|wer|cer)\b|entropy",
    "score": r"\b(acc|accuracy|top|prec|precision|recall|f|auc|auroc|bleu|rouge|m?ap|m?iou|dice|psnr|ssim)\d*\b",
}
_TOWER = re.compile(r"[ _/.-]*(?:(?:rank|tower|gpu|replica|device)[ _:]?(\d+)|(?<=[ _/.-])(\d+)$)", re.I)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@cache
def role(name: str) -> Role:
    words = _words(name)
    return next((found for found, pattern in _ROLES.items() if re.search(pattern, words)), "other")


@cache
def identity(name: str) -> str:
    """Equal for two spellings of one column."""
    return _words(name) or name


def is_evaluation(name: str) -> bool:
    return bool(re.search(r"\b(val|valid|validation|eval|evaluation|test|dev)\b", _words(name)))


def is_training(name: str) -> bool:
    return bool(re.search(r"\btrain(ing)?\b", _words(name)))


def phase_of(word: object) -> str | None:
    """Which of PHASES a label such as `Validation` stands for."""
    words = _words(str(word))
    if is_evaluation(words):
        return "test" if "test" in words else "val"
    return "train" if is_training(words) else None


def is_metric(name: str) -> bool:
    return role(name) in ("rate", "norm", "loss", "score", "other")


def tower(name: str) -> tuple[str, int]:
    """The name without its tower's number, and that number. The first tower often has none."""
    match = _TOWER.search(name)
    if not match:
        return name, 0
    return _TOWER.sub("", name, 1).strip(" _/.-"), int(match[1] or match[2])
