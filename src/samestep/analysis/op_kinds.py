"""What kind of work an op does, from the name that its framework gives it. Names are matched by whole words."""

from samestep.recording.events import Op

Kind = frozenset[str]

COUNTS_ROWS = frozenset({"arange", "eye", "range"})
ADDS = frozenset({"add", "addcmul", "addcdiv"})
SUBTRACTS = frozenset({"sub"})
MULTIPLIES = frozenset({"mul"})
DIVIDES = frozenset({"div", "divide"})
AVERAGES = frozenset({"mean", "nanmean", "loss", "loss2d", "entropy"})
SPREADS = frozenset({"std", "var"})
MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "addbmm", "baddbmm", "matmul", "cdist"})
SOFTMAXES = frozenset({"softmax", "logsumexp", "logcumsumexp"})
# One row of the output can depend on other rows of the input.
MIXES_ROWS = MATRIX_PRODUCTS | SOFTMAXES | {"cumsum", "sort", "argsort", "topk", "flip", "roll", "index", "gather"}
# Finite inputs can give a NaN or Inf, with no faulty kernel.
CAN_OVERFLOW = (
    DIVIDES
    | MULTIPLIES
    | AVERAGES
    | SOFTMAXES
    | {"log", "log2", "log10", "log1p", "logit", "xlogy", "sqrt", "rsqrt", "pow", "exp", "exp2", "expm1"}
    | SPREADS
    | {"reciprocal", "addcmul", "addcdiv", "matmul", "attention"}
)


def is_a(op: Op, kind: Kind) -> bool:
    return not kind.isdisjoint(op.name.split("_"))
