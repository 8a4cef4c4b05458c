"""Lets Lightning end a shortened epoch as it ends a whole one. It counts batches to find the last."""

from typing import Any

from samestep.probes.pacing import Pacer
from samestep.probes.patch import Original, Patch


def lightning_epochs(pacer: Pacer) -> list[Patch]:
    def fetch(original: Original, fetcher: Any) -> Any:
        batch = original(fetcher)
        skipped = pacer.latest.skipped if pacer.latest else 0
        if skipped and fetcher.length is not None and fetcher.fetched + skipped >= fetcher.length:
            fetcher.done = True
        return batch

    def should_validate(original: Original, loop: Any, *args: Any, **kwargs: Any) -> bool:
        if original(loop, *args, **kwargs):
            return True
        trainer, progress = loop.trainer, loop.batch_progress
        cut_short = progress.is_last_batch and progress.current.ready < trainer.num_training_batches
        return cut_short and trainer.val_check_batch == trainer.num_training_batches and loop._should_check_val_epoch()

    patches = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches += [
            Patch(f"{package}.loops.fetchers", "_PrefetchDataFetcher.__next__", fetch, optional=True),
            Patch(f"{package}.loops", "_TrainingEpochLoop._should_check_val_fx", should_validate, optional=True),
        ]
    return patches
