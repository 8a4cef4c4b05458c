"""What must hold before the first step."""

import os

import torch
from torch import nn

from samestep.towers import collectives, compat


def check_arguments(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    clip_norm: float | None,
    towers: int | None,
    micro_batch: int | None,
    autocast: torch.dtype | None,
) -> None:
    for module in model.modules():
        if (
            isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel))
            or "FSDP" in type(module).__name__
            or type(module).__name__ == "FullyShardedDataParallel"
        ):
            raise TypeError(
                f"the model is already wrapped in {type(module).__name__}; pass the plain model, "
                "since Towers reduces the gradients itself"
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise TypeError("leave BatchNorm layers unconverted: Towers gives them the global batch, on any device")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS evaluates the loss several times in a step, which Towers does not do")
    for name, value in (("clip_norm", clip_norm), ("towers", towers), ("micro_batch", micro_batch)):
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be more than 0, or None; it is {value}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None; it is {autocast!r}")
    num_ranks = max(collectives.world_size(), int(os.environ.get("WORLD_SIZE", "1")))
    if towers and num_ranks > towers:
        raise ValueError(f"{num_ranks} ranks cannot share {towers} towers: start at most {towers}, or raise `towers`")


def fix_the_bits() -> None:
    """Settings for the whole process. Sums are split among threads, and torchrun's thread count follows the ranks."""
    torch.set_num_threads(1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    compat.leave_new_memory_unfilled()
