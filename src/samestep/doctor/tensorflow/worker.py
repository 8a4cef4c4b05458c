"""The process that tests every device through TensorFlow. Its arguments are a file for JSON lines, and a stage."""

import itertools
import os
import sys
from functools import partial

import tensorflow as tf

from samestep.doctor import machine
from samestep.doctor.messages import Attempt, Finished, Survey
from samestep.doctor.protocol import Reporter
from samestep.doctor.tensorflow import ops, transport


def test(reporter: Reporter) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    software = {"TensorFlow": tf.__version__}
    if gpus:
        software["GPUs"] = ", ".join(tf.config.experimental.get_device_details(gpu)["device_name"] for gpu in gpus)
    reporter.say(Survey(reporter.rank, {**software, **machine.describe()}, len(gpus)))
    devices = [f"GPU:{index}" for index in range(len(gpus))] or ["CPU:1"]
    for device, name in itertools.product(devices, ops.BATTERY):
        reporter.attempt(Attempt("op", name, f"TensorFlow's {device}"), partial(ops.problems, name, device))
    together = devices if len(gpus) > 1 else ["CPU:0", *devices]
    for source, target in itertools.permutations(together, 2):
        trial = Attempt("copy", "copy", f"TensorFlow's {source} to {target}")
        reporter.attempt(trial, partial(transport.wrong_copies, source, target))
    reductions = {"MirroredStrategy's default": None, "ReductionToOneDevice": tf.distribute.ReductionToOneDevice}
    if len(gpus) > 1:
        reductions["NcclAllReduce"] = tf.distribute.NcclAllReduce
    for name, reduction in reductions.items():
        trial = Attempt("collective", "all_reduce", name)
        reporter.attempt(trial, partial(transport.wrong_sums, together, reduction), connects=bool(gpus))


def main(path: str, stage: str) -> None:
    with open(path, "a") as output:
        reporter = Reporter(output)
        test(reporter)
        reporter.say(Finished(reporter.rank, stage))
    os._exit(0)  # a sick transport may hang while it shuts down


if __name__ == "__main__":
    main(*sys.argv[1:])
