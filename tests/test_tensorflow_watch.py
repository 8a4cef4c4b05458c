"""`watch` on real TensorFlow graphs, with two logical CPUs as replicas."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tensorflow_scripts import KERAS_2, fit, loop

TWO_CPUS = """
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
"""
LONG_RUN = """
    step = tf.function(lambda batch: strategy.run(replica_step, args=batch))
    for batch in strategy.experimental_distribute_dataset(dataset.repeat(8)):
        step(batch)
"""
FIRST_MODEL = """
    class Tiny(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(1.0)
        @tf.function(input_signature=[])
        def slope(self):
            with tf.GradientTape() as tape:
                loss = self.weight**2
            return tape.gradient(loss, self.weight)
    tiny = Tiny()
    tiny.slope()
    tf.saved_model.save(tiny, "saved")
    with strategy.scope():
        first = keras.Sequential([keras.Input((10,)), keras.layers.Dense(1)])
        first.compile("sgd", "mse")
    first.fit(dataset, verbose=0)
"""


@pytest.fixture
def watch(cli):
    def run(text, *options):
        Path("train.py").write_text(text)
        done = cli("watch", "--json", "report.json", *options, "python", "train.py")
        assert "no longer watching" not in done.stderr
        return done, json.loads(Path("report.json").read_text())

    return run


@pytest.mark.slow
def test_a_sound_fit_raises_nothing_logs_each_replica_and_keeps_its_bits(watch):
    text = fit(
        keras="import keras\nkeras.utils.set_random_seed(0)",
        strategy=TWO_CPUS,
        layers="keras.layers.BatchNormalization(), keras.layers.Dropout(0.1),",
        run="model.fit(dataset, epochs=2, verbose=0)\nprint([w.tobytes().hex() for w in model.get_weights()])",
    )
    done, report = watch(text)
    assert (done.returncode, report["verdict"], report["findings"], report["steps_compared"]) == (0, "same", [], 12)
    rows = [json.loads(line) for line in Path("samestep-watch.jsonl").read_text().splitlines()]
    assert [row["rank"] for row in rows] == [0, 1] * 12
    assert rows[0]["local_grad_norm"] != rows[1]["local_grad_norm"]
    assert rows[0]["grad_norm"] == rows[1]["grad_norm"] > 0
    assert done.stdout == subprocess.run([sys.executable, "train.py"], capture_output=True, text=True).stdout


def test_the_replica_where_a_nan_was_born_between_two_checks_is_named(watch):
    poison = "bad = (optimizer.iterations == 26) & (context.replica_id_in_sync_group == 1)\n"
    text = loop(strategy=TWO_CPUS, loss=poison + "loss = tf.reduce_sum(each) / tf.where(bad, 0.0, 16.0)", run=LONG_RUN)
    _, report = watch(text, "--every", "16")
    assert [(f["cause"], f["step"], f["ranks"]) for f in report["findings"]] == [("non-finite", 27, [1])]
    assert "tape.gradient(loss" in report["findings"][0]["locations"][0]["text"]


def test_replicas_that_drift_in_a_second_model_stop_the_job(watch):
    update = "optimizer.apply_gradients(zip(gradients, model.weights), skip_gradients_aggregation=True)"
    text = loop(keras=KERAS_2, strategy=TWO_CPUS, update=update, before=FIRST_MODEL, run=LONG_RUN)
    done, report = watch(text + "print('finished')", "--on-fault", "stop")
    assert (done.returncode, "finished" in done.stdout) == (1, False)
    [finding] = report["findings"]
    assert (finding["cause"], finding["step"]) == ("gradient-not-synced", 7)
    assert "strategy.scope()" in finding["help"]
