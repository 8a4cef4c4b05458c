"""Training libraries: how many devices they use, and their settings."""

import os
from typing import Any

from samestep.analysis.user_code import UserCode
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.recording.events import Setting
from samestep.recording.plan import WORLD_VARIABLE

TOKEN_AVERAGE = "average_tokens_across_devices"


def libraries(session: Session) -> list[Patch]:
    def used(name: str) -> Any:
        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            session.note("library", name)
            return original(*args, **kwargs)

        return around

    def lightning(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
        session.note("library", "lightning")
        devices = kwargs.get("devices", "auto")
        requested = len(devices) if isinstance(devices, (list, tuple)) else devices
        for option, default in (("sync_batchnorm", False), ("use_distributed_sampler", True)):
            if hasattr(trainer, "fit"):  # Fabric has neither
                session.state(option, kwargs.get(option, default))
        num_nodes = kwargs.get("num_nodes", 1)
        if requested != 1 or num_nodes > 1:
            if isinstance(requested, int) and requested > 1:
                os.environ.setdefault(WORLD_VARIABLE, str(requested))
            layout = session.num_devices // session.num_nodes, session.num_nodes
            if not session.is_reference and session.num_nodes == 1 and (requested, num_nodes) != layout:
                session.note("altered", f"Lightning ran {session.num_devices} devices on one machine")
            kwargs.update(devices=layout[0], num_nodes=layout[1])
            if kwargs.get("strategy", "auto") == "auto":  # or one device would take another code path
                kwargs["strategy"] = "ddp"
        original(trainer, *args, **kwargs)

    def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        for owner, option in ((trainer.args, TOKEN_AVERAGE), (trainer, "model_accepts_loss_kwargs")):
            if hasattr(owner, option):
                session.state(option, getattr(owner, option))
        return original(trainer, *args, **kwargs)

    def arguments_made(original: Original, arguments: Any) -> None:
        if getattr(arguments, TOKEN_AVERAGE, None) is False:
            site = UserCode().keyword_line(session.sites.here(), TOKEN_AVERAGE)
            session.emit(Setting(session.step, TOKEN_AVERAGE, "False", site, role="local-count"))
        original(arguments)

    def learn_shapes(original: Original, *args: Any, **kwargs: Any) -> Any:
        """A pipeline's first step begins with a trial pass."""
        with session.mute():
            return original(*args, **kwargs)

    def schedule_made(original: Original, schedule: Any, /, *args: Any, **kwargs: Any) -> None:
        original(schedule, *args, **kwargs)
        session.note("library", "pipelining")
        if hasattr(schedule, "scale_grads"):
            session.emit(Setting(session.step, "scale_grads", str(schedule.scale_grads), session.sites.here()))

    def engine_made(original: Original, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        session.note("library", "deepspeed")
        original(engine, *args, **kwargs)
        session.state("deepspeed steps the scheduler", engine.lr_scheduler is not None)

    trials = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")
    return [
        *(Patch("torch.distributed.pipelining.stage", f"PipelineStage.{name}", learn_shapes, True) for name in trials),
        Patch("torch.distributed.pipelining.schedules", "_PipelineSchedule.__init__", schedule_made, optional=True),
        Patch("torch.distributed.fsdp", "FullyShardedDataParallel.__init__", used("fsdp1")),
        Patch("deepspeed.runtime.engine", "DeepSpeedEngine.__init__", engine_made),
        Patch("lightning.pytorch", "Trainer.__init__", lightning),
        Patch("pytorch_lightning", "Trainer.__init__", lightning),
        Patch("lightning.fabric", "Fabric.__init__", lightning),
        Patch("accelerate", "Accelerator.__init__", used("accelerate")),
        Patch("transformers.trainer", "Trainer.__init__", used("trainer")),
        Patch("transformers.trainer", "Trainer.train", train),
        Patch("transformers.training_args", "TrainingArguments.__post_init__", arguments_made),
    ]
