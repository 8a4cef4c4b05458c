"""Ways of training that no probe can follow. Meeting one ends the check, with the reason."""

from typing import Any

from samestep.probes.patch import Patch
from samestep.probes.session import Session

ONE_MACHINE = "is not supported. Check the script with MirroredStrategy, which takes the same step on one machine"
DISTRIBUTE = "tensorflow.python.distribute"
REASONS = {
    ("torch.cuda", "CUDAGraph.capture_begin"): "a CUDA graph replays ops out of samestep's sight",
    **{
        (f"horovod.{module}", "init"): "Horovod communicates outside the framework, out of samestep's sight"
        for module in ("torch", "tensorflow", "tensorflow.keras", "keras")
    },
    **{
        (f"{DISTRIBUTE}.{module}", f"{name}.__init__"): f"{shown} {ONE_MACHINE}"
        for module, name, shown in (
            ("collective_all_reduce_strategy", "CollectiveAllReduceStrategy", "MultiWorkerMirroredStrategy"),
            ("collective_all_reduce_strategy", "CollectiveAllReduceStrategyV1", "MultiWorkerMirroredStrategy"),
            ("parameter_server_strategy_v2", "ParameterServerStrategyV2", "ParameterServerStrategy"),
            ("central_storage_strategy", "CentralStorageStrategy", "CentralStorageStrategy"),
        )
    },
    ("tensorflow_estimator.python.estimator.estimator", "Estimator.__init__"): "Estimator is not supported",
    **{
        ("jax", name): "JAX is not supported: samestep checks PyTorch and TensorFlow"
        for name in ("grad", "value_and_grad")
    },
}


def refusals(session: Session) -> list[Patch]:
    def refuse(reason: str) -> Any:
        return lambda *args, **kwargs: session.refuse(reason)

    return [Patch(module, name, refuse(reason), optional=True) for (module, name), reason in REASONS.items()]
