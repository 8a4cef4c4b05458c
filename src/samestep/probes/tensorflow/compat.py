"""Every private part of TensorFlow and Keras that the probes rely on."""

import sys
import threading
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.client import session as client
from tensorflow.python.distribute import values
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.util import tf_stack


def _keras_is_2() -> bool:
    """Up to TensorFlow 2.15, `keras` is what later became `tf_keras`. Importing it now would be too early."""
    spec = PathFinder.find_spec("keras")
    return bool(spec and spec.origin and Path(spec.origin).with_name("src").joinpath("engine").is_dir())


KERAS_2 = ("tf_keras", "keras") if _keras_is_2() else ("tf_keras",)
KERAS_3 = () if "keras" in KERAS_2 else ("keras",)


def _in_keras_2(module: str, name: str) -> list[tuple[str, str]]:
    return [(f"{package}.src.{module}", name) for package in KERAS_2]


def _in_keras_3(module: str, name: str) -> list[tuple[str, str]]:
    return [(f"{package}.src.{module}", name) for package in KERAS_3]


# Places to patch, as (module, name).
STRATEGY_RUN = "tensorflow.python.distribute.distribute_lib", "StrategyBase.run"
DISTRIBUTE_DATASET = STRATEGY_RUN[0], "StrategyBase.experimental_distribute_dataset"
DISTRIBUTE_FUNCTION = STRATEGY_RUN[0], "StrategyBase.distribute_datasets_from_function"
MIRRORED = [
    ("tensorflow.python.distribute.mirrored_strategy", f"{name}.__init__")
    for name in ("MirroredStrategy", "MirroredStrategyV1")
]
FUNCTION_CALL = polymorphic_function.__name__, "Function.__call__"
VARIABLE_CREATION = "tensorflow.python.ops.variables", "VariableMetaclass.__call__"
TAPE_ENTER = "tensorflow.python.eager.backprop", "GradientTape.__enter__"
TAPE_GRADIENT = "tensorflow.python.eager.backprop", "GradientTape.gradient"
GRAPH_GRADIENTS = "tensorflow.python.ops.gradients_util", "_GradientsHelper"
GRAPH_APPLY = "tensorflow.python.training.optimizer", "Optimizer.apply_gradients"
SESSION_INIT = client.__name__, "BaseSession.__init__"
SESSION_RUN = client.__name__, "BaseSession.run"
PLACEHOLDER = "tensorflow.python.ops.gen_array_ops", "placeholder"
BATCHING = [("tensorflow.python.data.ops.dataset_ops", f"DatasetV2.{name}") for name in ("batch", "padded_batch")]
GET_SEED = "tensorflow.python.framework.random_seed", "get_seed"
LOCAL_DEVICES = "tensorflow.python.client.device_lib", "list_local_devices"
CONTEXT = context.__name__
# Each takes (optimizer, strategy, gradients and variables), once all reducing and clipping is done.
UPDATES = [
    *_in_keras_3("backend.tensorflow.optimizer", "TFOptimizer._distributed_tf_update_step"),
    *_in_keras_2("optimizers.optimizer", "Optimizer._distributed_apply_gradients_fn"),
    *_in_keras_2("optimizers.legacy.optimizer_v2", "OptimizerV2._distributed_apply"),
]
OPTIMIZER_CREATION = [
    *_in_keras_3("optimizers.base_optimizer", "BaseOptimizer.__init__"),
    *_in_keras_2("optimizers.optimizer", "_BaseOptimizer.__init__"),
    *_in_keras_2("optimizers.legacy.optimizer_v2", "OptimizerV2.__init__"),
    ("tensorflow.python.training.optimizer", "Optimizer.__init__"),
]
LOSS_SCALERS = [
    *_in_keras_3("optimizers.loss_scale_optimizer", "LossScaleOptimizer.__init__"),
    *_in_keras_2("mixed_precision.loss_scale_optimizer", "LossScaleOptimizer.__init__"),
    *_in_keras_2("mixed_precision.loss_scale_optimizer", "LossScaleOptimizerV3.__init__"),
]
LAYER_CREATION = [*_in_keras_3("layers.layer", "Layer.__init__"), *_in_keras_2("engine.base_layer", "Layer.__init__")]
LOSS_CREATION = [*_in_keras_3("losses.loss", "Loss.__init__"), *_in_keras_2("losses", "Loss.__init__")]
BATCH_NORMS = [
    *_in_keras_3("layers.normalization.batch_normalization", "BatchNormalization.call"),
    *_in_keras_2("layers.normalization.batch_normalization", "BatchNormalizationBase.call"),
]
POLICIES = [
    *_in_keras_3("dtype_policies.dtype_policy", "DTypePolicy._parse_name"),
    *_in_keras_3("mixed_precision.dtype_policy", "DTypePolicy._parse_name"),  # where its first releases had it
    *_in_keras_2("mixed_precision.policy", "Policy._parse_name"),
]
RANDOM_OPS = [
    (f"tensorflow.python.ops.{module}", name)
    for module, names in {
        "gen_random_ops": "random_uniform random_uniform_int random_standard_normal truncated_normal "
        "multinomial random_gamma random_poisson_v2",
        "gen_stateless_random_ops_v2": "stateless_random_uniform_v2 stateless_random_uniform_int_v2 "
        "stateless_random_normal_v2 stateless_truncated_normal_v2 stateless_random_gamma_v3",
        "gen_stateless_random_ops": "stateless_multinomial stateless_random_binomial stateless_random_poisson",
    }.items()
    for name in names.split()
]

PACKAGES = ("tensorflow", "keras", "tf_keras")
# Functions and classes of those packages. The script's own may have any name, and say nothing by it.
DROPOUT_FUNCTIONS = {"dropout", "dropout_v2", "stateless_dropout", "general_dropout"}
DROPOUT_LAYERS = {"Dropout", "AlphaDropout", "GaussianDropout", "DropoutWrapper"}
CLIP_FUNCTIONS = {
    "clip_by_value",
    "clip_by_norm",
    "clip_by_global_norm",
    "clip_by_average_norm",
    "_clip_by_norm",
    "_clip_gradients",
}

EagerTensor = ops.EagerTensor
Function = polymorphic_function.Function
MirroredVariable = values.MirroredVariable
PerReplica = values.PerReplica
stop_recording = record.stop_recording


def listen(callback: Any) -> None:
    """Has each op of this thread, and of the replica threads that it starts, passed to `callback`."""
    if callback not in context.context().op_callbacks:
        op_callbacks.add_op_callback(callback)


def number_of(item: Any) -> int:
    """Of an eager tensor or a graph's op. Later ones have higher numbers."""
    return item._id


def copies_of(variable: Any) -> list[Any]:
    return list(variable.values) if isinstance(variable, values.DistributedVariable) else [variable]


def replica_values(value: Any) -> list[Any]:
    """One for each replica, or one for all."""
    return list(value.values) if isinstance(value, values.DistributedValues) else [value]


def batch_norm_classes() -> tuple[type, ...]:
    """Of the Keras packages that are loaded."""
    loaded = [(sys.modules[module], method) for module, method in BATCH_NORMS if module in sys.modules]
    return tuple(getattr(module, method.removesuffix(".call")) for module, method in loaded)


def metric_classes() -> tuple[type, ...]:
    """Before Keras 3.8, a metric's variables are mirrored ones, though each replica keeps its own sums in them."""
    module = sys.modules.get("keras.src.metrics.metric")
    return (module.Metric,) if module else ()


def faults_of_keras(optimizer: Any) -> list[str]:
    """Those that the optimizer's release has under MirroredStrategy, by their names in the advice."""
    if not any(kind.__module__.partition(".")[0] in KERAS_3 for kind in type(optimizer).__mro__):
        return []
    optimizers, losses = (
        sys.modules.get(f"keras.src.{name}") for name in ("backend.tensorflow.optimizer", "losses.loss")
    )
    found = []
    update = optimizers and getattr(optimizers.TFOptimizer, "_backend_update_step", None)
    if update and "_all_reduce_sum_gradients" not in update.__code__.co_names:
        found.append("keras-no-sum")
    if losses and not hasattr(losses, "scale_loss_for_distribution"):
        found.append("keras-no-scaling")
    return found


def running_statistics(batch_norm: Any) -> list[Any]:
    """The variables in which a batch-normalisation layer keeps figures of the rows that it has seen."""
    attributes = ("moving_mean", "moving_variance", "moving_stddev", "renorm_mean", "renorm_stddev")
    held = (plain_variable(getattr(batch_norm, attribute, None)) for attribute in attributes)
    return [variable for variable in held if variable is not None]


def plain_variable(variable: Any) -> Any:
    """The tf.Variable inside Keras' wrappers."""
    if not isinstance(variable, tf.Variable):
        return getattr(variable, "_value", None)
    return variable._variable if type(variable).__name__.startswith("AutoCast") else variable


def stands_for_another(variable: Any) -> bool:
    """An assignment returns such a variable, and a restored function makes them."""
    return type(variable).__name__ in ("_UnreadVariable", "UninitializedVariable")


def is_colocated(op: Any) -> bool:
    return "_class" in op.node_def.attr


def spans_machines(strategy: Any) -> bool:
    return strategy.extended._in_multi_worker_mode()


def unmirrored_variable(initial: Any) -> Any:
    """A variable on the current device alone, whatever strategy is in force."""
    return resource_variable_ops.ResourceVariable(initial, trainable=False)


def replica() -> int | None:
    """The replica that this thread runs, or None between replicas."""
    current = tf.distribute.get_replica_context()
    if current is None:
        return None
    number = current._replica_id_in_sync_group
    return number if isinstance(number, int) else 0


def source_lines() -> list[tuple[str, int]]:
    """The call stack, innermost first, with the code that AutoGraph wrote traced back to its source."""
    return [(frame.filename, frame.lineno) for frame in reversed(list(tf_stack.extract_stack()))]


def in_replica_thread() -> bool:
    return hasattr(threading.current_thread(), "replica_id")


def in_session_graph() -> bool:
    """Whether ops are being added to a graph for Session.run, as opposed to run at once or put in a function."""
    return not tf.executing_eagerly() and not tf.inside_function()


def fetched(fetches: Any) -> list[Any]:
    """MonitoredSession passes dictionaries whose keys tf.nest cannot sort."""
    return client._FetchMapper.for_fetch(fetches).unique_fetches()


def learning_rate(optimizer: Any) -> Any:
    """A number or a tensor, whichever generation of optimizer it is."""
    if hasattr(optimizer, "_decayed_lr"):
        return optimizer._decayed_lr(tf.float32) if tf.executing_eagerly() else None  # a graph may be finalized
    names = ("learning_rate", "_learning_rate", "_lr")
    rate = next((found for name in names if (found := getattr(optimizer, name, None)) is not None), None)
    return None if callable(rate) else rate


def set_learning_rate(optimizer: Any, rate: float) -> None:
    with suppress(TypeError):  # Keras refuses if the rate comes from a schedule
        optimizer.learning_rate = rate


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """The variables that an optimizer keeps for one weight."""
    if hasattr(optimizer, "get_slot_names"):
        return {name: optimizer.get_slot(variable, name) for name in optimizer.get_slot_names()}
    # The newer optimizers have a list for each slot, with an entry for each weight.
    indices = getattr(optimizer, "_trainable_variables_indices", None) or getattr(optimizer, "_index_dict", {})
    index = indices.get(optimizer._var_key(variable))
    if index is None:
        return {}
    found = {}
    for attribute, held in vars(optimizer).items():
        is_slot_list = isinstance(held, list) and len(held) == len(indices) and not attribute.endswith("variables")
        if is_slot_list and (slot := plain_variable(held[index])) is not None:
            found[attribute.lstrip("_")] = slot
    return found


def shared_slots(optimizer: Any) -> dict[str, Any]:
    """The variables that an optimizer keeps for all its weights, apart from the learning rate."""
    if hasattr(optimizer, "_non_slot_dict"):
        return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}
    held = {attribute.lstrip("_"): plain_variable(value) for attribute, value in vars(optimizer).items()}
    return {
        name: variable
        for name, variable in held.items()
        if isinstance(variable, tf.Variable) and not name.endswith("learning_rate")
    }


def loss_scale(optimizer: Any) -> float:
    scale = optimizer.dynamic_scale if hasattr(optimizer, "dynamic_scale") else getattr(optimizer, "loss_scale", 1)
    return float(tf.convert_to_tensor(scale))


def runtime() -> Any:
    return context.context()


def runtime_started() -> bool:
    return context.context()._context_handle is not None
