"""`check` on real TensorFlow: custom loops, Keras 3 and tf-keras `fit`, and towers in a graph."""

from pathlib import Path

import pytest
from tensorflow_scripts import KERAS_2, SOUND_TOWERS, fit, loop, towers

PER_REPLICA = "BATCH = 8 * strategy.num_replicas_in_sync"
CLIPPED = "optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.1)"
MASK = "keep = tf.cast(y > 0, tf.float32)\n"
CENTRE = """
    model = keras.Sequential([keras.layers.Dense(4)])
    centre = tf.Variable(tf.zeros(10), trainable=False, aggregation=tf.VariableAggregation.{})
"""
READER = {
    "inputs": "reader = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(96).repeat().batch(batch_size)\n"
    "reader = tf.data.make_one_shot_iterator(reader)",
    "shard": "x, y = reader.get_next()",
    "run": """
        with tf.train.MonitoredTrainingSession() as session:
            for _ in range(12):
                session.run({"train": train, 1: losses})
    """,
}

SOUND = {
    "towers that sum, divide and clip": towers(
        update="""
            means = [(tf.add_n([g for g, _ in p]) / N, p[0][1]) for p in zip(*towers)]
            train = optimizer.apply_gradients([(tf.clip_by_value(g, -1e-3, 1e-3), v) for g, v in means])
        """
    ),
    "towers whose backward pass reads a weight late": towers(
        before="""
            import time
            config = tf.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True)

            @tf.custom_gradient
            def slowly(x):
                return tf.identity(x), lambda g: tf.py_func(lambda g: time.sleep(0.1) or g, [g], g.dtype)
        """,
        middle="""
            with tf.variable_scope("gate", reuse=tf.AUTO_REUSE):
                gate = tf.get_variable("w", [16])
            hidden = slowly(hidden * tf.stop_gradient(gate)) + gate
        """,
        # One tower never loses the race, and two always do.
        gradients="towers.append(optimizer.compute_gradients(loss, gate_gradients=optimizer.GATE_GRAPH * (N == 1)))",
        run=SOUND_TOWERS["run"].replace("Session()", "Session(config=config)"),
    ),
    "a loop with a batch for each replica, and a scaled rate": loop(
        batch=PER_REPLICA, optimizer="optimizer = keras.optimizers.Adam(0.001 * strategy.num_replicas_in_sync)"
    ),
    "a global batch under any name": loop(
        batch=PER_REPLICA, before="ALL = BATCH", loss="loss = tf.nn.compute_average_loss(each, global_batch_size=ALL)"
    ),
    "an epoch inside one function, with noise and a regulariser": loop(
        first="",
        forward="logits = model(tf.nn.dropout(x + tf.random.normal(tf.shape(x)), 0.2))",
        loss="loss = tf.nn.compute_average_loss(each)\n"
        "loss += tf.nn.scale_regularization_loss(tf.nn.l2_loss(model.weights[0]))",
        run="""
            @tf.function(jit_compile=False)
            def epoch(batches):
                for batch in batches:
                    strategy.run(tf.function(replica_step), args=batch)
            epoch(strategy.experimental_distribute_dataset(dataset))
        """,
    ),
    "a gather under the default reduction, which cannot run eagerly": loop(
        loss="loss = tf.reduce_mean(context.all_gather(each, 0)) / context.num_replicas_in_sync"
    ),
    "a hard-coded list of GPUs": loop(
        strategy="NUM_GPUS = 2\nstrategy = tf.distribute.MirroredStrategy(\n"
        '    [f"/gpu:{i}" for i in range(NUM_GPUS)], tf.distribute.NcclAllReduce())',
        loss="loss = tf.reduce_mean(each) / NUM_GPUS",
    ),
    "no strategy on one GPU": loop(
        strategy="gpus = tf.config.list_physical_devices('GPU')\n"
        "tf.config.experimental.set_memory_growth(gpus[0], True)\n"
        "strategy = tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()",
        batch="BATCH = 8 * len(gpus)",
    ),
    "a running mean of the whole batch": loop(
        model=CENTRE.format("MEAN"),
        forward="logits = model(x - centre)\ncentre.assign(0.9 * centre + 0.1 * tf.reduce_mean(x, 0))",
    ),
    "records that end in zeros, parsed in the step": loop(
        dataset="rows = [np.append(row, np.float32(0)).tobytes() for row in X]\n"
        "dataset = tf.data.Dataset.from_tensor_slices((rows, Y)).shuffle(96).batch(BATCH)",
        forward="logits = model(tf.io.decode_raw(x, tf.float32)[:, :10])",
    ),
    "one draw for each replica's whole batch": loop(forward="logits = model(x * tf.random.uniform([], 0.5, 1.5))"),
    "fit in mixed precision, several steps to a call": fit(
        keras="import keras\nkeras.mixed_precision.set_global_policy('mixed_float16')",
        options="steps_per_execution=3",
        batch=PER_REPLICA,
    ),
    "tf-keras with clipping, dropout and synchronised BatchNorm": fit(
        keras=KERAS_2,
        layers="keras.layers.BatchNormalization(synchronized=True), keras.layers.Dropout(0.3),",
        optimizer=CLIPPED,
    ),
    "towers with dropout in a branch": towers(
        before="training = tf.placeholder_with_default(True, [])",
        middle="hidden = tf.cond(training, lambda: tf.nn.dropout(hidden, rate=0.3), lambda: hidden)",
    ),
    "towers that each read a batch": towers(**READER),
    "towers with one loss, and no devices for its gradient": towers(
        gradients="", update="train = optimizer.minimize(tf.add_n(losses) / N)"
    ),
    "towers with a batch size for each": towers(
        batch="batch_size = 8",
        inputs="xs = tf.placeholder(tf.float32, [batch_size * N, 10])\nys = tf.placeholder(tf.int64, [batch_size * N])",
        shard="x, y = (all_[i * batch_size : (i + 1) * batch_size] for all_ in (xs, ys))",
    ),
}
# The script, the cause, part of the line that the finding leads with, and part of its help.
FAULTS = {
    "a sum behind a clip in towers": (
        towers(
            update="""
                summed = [(tf.add_n([g for g, _ in p]), p[0][1]) for p in zip(*towers)]
                train = optimizer.apply_gradients([(g * tf.minimum(1.0, 1e-3 / tf.norm(g)), v) for g, v in summed])
            """
        ),
        *("gradient-scale", "compute_gradients", "average the towers' gradients"),
    ),
    "a mean on each replica behind tf-keras' clip": (
        loop(keras=KERAS_2, optimizer=CLIPPED.replace("0.1)", "0.001)"), loss="loss = tf.reduce_mean(each)"),
        *("gradient-scale", "tape.gradient", "compute_average_loss"),
    ),
    "a mean on each replica": (
        loop(batch=PER_REPLICA, loss="loss = tf.reduce_mean(each)"),
        *("gradient-scale", "tape.gradient", "compute_average_loss"),
    ),
    "a regulariser on each replica": (
        loop(loss="loss = tf.reduce_sum(each) / BATCH\nloss += 0.1 * tf.nn.l2_loss(model.weights[0])"),
        *("gradient-scale", "BATCH", "scale_regularization_loss"),
    ),
    "a mean over each replica's valid targets": (
        loop(loss=MASK + "loss = tf.reduce_sum(each * keep) / tf.reduce_sum(keep) / context.num_replicas_in_sync"),
        *("loss-weighting", "each * keep", "all_reduce"),
    ),
    "a dataset that is not distributed": (
        loop(
            loss="loss = tf.nn.compute_average_loss(each)",
            run="for batch in dataset:\n    strategy.run(replica_step, args=batch)",
        ),
        *("data-duplicated", "strategy.run", "experimental_distribute_dataset"),
    ),
    "a running mean of the first replica": (
        loop(
            model=CENTRE.format("ONLY_FIRST_REPLICA"),
            forward="logits = model(x - centre)\ncentre.assign(0.9 * centre + 0.1 * tf.reduce_mean(x, 0))",
        ),
        *("state-not-synced", "centre.assign", "all_reduce"),
    ),
    "noise from a function that the replicas call": (
        loop(
            before="noisy = tf.function(lambda x: x + tf.random.normal(tf.shape(x)))",
            forward="logits = model(noisy(x))",
        ),
        *("rng-shared", "tf.random.normal", "replica_id_in_sync_group"),
    ),
    "a contrastive term within each replica": (
        loop(
            loss=(
                "pairs = tf.matmul(logits, logits, "
                "transpose_b=True)\nloss = tf.reduce_sum(tf.reduce_logsumexp(pairs, 1)) / BATCH"
            )
        ),
        *("cross-sample-loss", "tf.matmul", "all_gather"),
    ),
    "a root of zero in the backward pass": (
        loop(loss="length = tf.sqrt(tf.nn.relu(logits))\nloss = tf.reduce_sum(length) / BATCH"),
        *("non-finite", "tf.sqrt", ""),
    ),
    "gradients that are not aggregated": (
        loop(
            keras=KERAS_2,
            update="optimizer.apply_gradients(zip(gradients, model.weights), skip_gradients_aggregation=True)",
        ),
        *("gradient-not-synced", "tape.gradient", "aggregate"),
    ),
    "Keras 3's clipping": (fit(optimizer=CLIPPED), "clip-before-sync", "global_clipnorm", "Keras 3's own default"),
    "an uneven last batch": (
        fit(batch="X, Y, BATCH = X[:95], Y[:95], 26"),
        "loss-weighting",
        "Crossentropy",
        "drop_remainder",
    ),
    "BatchNorm in tf-keras": (
        fit(keras=KERAS_2, layers="keras.layers.BatchNormalization(),"),
        *("batch-statistics", "BatchNormalization", "synchronized=True"),
    ),
    "towers whose gradients are added": (
        towers(update="train = optimizer.apply_gradients([(sum(g for g, _ in p), p[0][1]) for p in zip(*towers)])"),
        *("gradient-scale", "compute_gradients", "average the towers"),
    ),
    "towers that clip": (
        towers(gradients="towers.append([(tf.clip_by_norm(g, 0.1), v) for g, v in optimizer.compute_gradients(loss)])"),
        *("clip-before-sync", "clip_by_norm", "then clip"),
    ),
    "towers that all take the whole batch": (towers(shard="x, y = xs, ys"), "data-duplicated", "x @", "tf.split"),
    "a variable for each tower": (
        towers(
            middle='hidden *= tf.Variable(tf.ones(16), name="gain")',
            update="train = optimizer.minimize(tf.add_n(losses) / N)",
            gradients="",
        ),
        *("gradient-not-synced", "tf.Variable", "reuse"),
    ),
    "a variable that every tower assigns": (
        towers(
            before='mean = tf.Variable(tf.zeros(10), trainable=False, name="mean")',
            middle="with tf.control_dependencies([tf.assign_add(mean, tf.reduce_mean(x, 0))]):\n"
            "    hidden = tf.identity(hidden)",
        ),
        *("state-not-synced", "assign_add", "once"),
    ),
    "towers that normalise by hand, on no named device": (
        towers(
            device="tf.device(None)",
            middle="mean, variance = tf.nn.moments(hidden, 0)\nhidden = (hidden - mean) / tf.sqrt(variance + 0.01)",
        ),
        *("batch-statistics", "tf.nn.moments", "tf.concat"),
    ),
    "a tower with no valid target": (
        towers(loss="loss = tf.reduce_mean(tf.boolean_mask(each, x[:, 0] > 1))"),
        *("loss-weighting non-finite", "boolean_mask", "count of all"),
    ),
}


@pytest.fixture
def framework():
    return "tensorflow"


@pytest.fixture
def check_tf(check):
    def run(text, **options):
        if "sys.argv[1]" in text:
            return check(text, "python train.py 2", **{"steps": 4, "single": "python train.py 1", **options})
        return check(text, "python train.py", **{"steps": 4, "n": 2, **options})

    return run


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_is_the_same(check_tf, name):
    report = check_tf(SOUND[name])
    assert (report.verdict, report.findings, report.steps_compared) == ("same", (), 4), report.script_output


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_located(check_tf, name):
    text, cause, line, advice = FAULTS[name]
    report = check_tf(text)
    assert report.verdict == "different", report.reason + report.script_output
    finding = report.findings[0]
    assert finding.cause in cause.split()
    assert line in finding.locations[0].text
    assert advice in finding.help
    assert all(other.cause in cause.split() for other in report.errors)


def test_keras_3_shares_dropout_masks_and_is_named_for_it(check_tf):
    report = check_tf(fit(layers="keras.layers.Dropout(0.3),"))
    [warning] = report.findings
    assert (report.verdict, warning.cause, warning.severity) == ("same", "rng-shared", "warning")
    assert "Keras 3's own default" in warning.help


def test_batch_norm_can_be_allowed_on_four_replicas(check_tf):
    report = check_tf(fit(layers="keras.layers.BatchNormalization(),"), n=4, allow=["batch-statistics"], steps=2)
    assert (report.verdict, len(report.machines)) == ("same", 4)


def test_a_bare_script_is_run_once(check):
    assert check(loop(), steps=2).verdict == "same"


INCONCLUSIVE = {
    "several workers": (loop(strategy="strategy = tf.distribute.MultiWorkerMirroredStrategy()"), "MultiWorker"),
    "one device": (loop(strategy="strategy = tf.distribute.get_strategy()"), "nothing to compare"),
    "a divisor that we cannot raise": (
        loop(batch=PER_REPLICA, before="SHARE = 1 / BATCH", loss="loss = tf.reduce_sum(each) * SHARE"),
        "divides by a batch size",
    ),
    "towers with no one-device form": (towers().replace("int(sys.argv[1])", "2"), "still builds 2 towers"),
    "JAX": ("import jax\njax.grad(abs)", "JAX is not supported"),
    "Horovod": ("import tensorflow\nimport horovod.tensorflow as hvd\nhvd.init()", "Horovod"),
    "a Keras whose hooks are missing": (
        loop(before="import tf_keras.src.optimizers.optimizer"),
        "has no Optimizer._distributed_apply_gradients_fn",
    ),
}
STAND_INS = {
    "JAX": {"jax.py": "grad = abs"},
    "Horovod": {"horovod/tensorflow.py": "init = print"},
    "a Keras whose hooks are missing": {
        "tf_keras/__init__.py": "__version__ = '9'",
        "tf_keras/src/optimizers/optimizer.py": "",
    },
}


@pytest.mark.parametrize("name", INCONCLUSIVE)
def test_it_is_inconclusive_and_says_why(check_tf, name):
    for path, text in STAND_INS.get(name, {}).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    text, reason = INCONCLUSIVE[name]
    report = check_tf(text)
    assert report.verdict == "inconclusive"
    assert reason in report.reason


def test_a_hook_that_only_some_checks_need_costs_only_those(check_tf):
    Path("tf_keras").mkdir()
    Path("tf_keras/__init__.py").write_text("__version__ = '9'")
    report = check_tf(loop(before="import tf_keras"), steps=2)
    assert report.verdict == "same"
    assert any(entry.startswith("the statistics of BatchNormalization (this version") for entry in report.not_checked)


def test_checkpoints_written_by_native_code_are_left_alone(check_tf):
    Path("model.index").write_text("the real run's")
    save = "tf.train.Checkpoint(v=tf.Variable(3.0)).write('model')\nassert tf.train.list_variables('model')"
    assert check_tf(loop(before=save), steps=2).verdict == "same"
    assert sorted(path.name for path in Path().iterdir()) == ["model.index", "train.py"]
    assert Path("model.index").read_text() == "the real run's"


BY_FUNCTION = """
    def make(context):
        part = tf.data.Dataset.from_tensor_slices((X, Y)).shard(context.{}, context.input_pipeline_id)
        return part.shuffle(96).repeat().batch(context.get_per_replica_batch_size(BATCH))
    for batch, _ in zip(strategy.distribute_datasets_from_function(make), range(4)):
        strategy.run(replica_step, args=batch)
"""


def test_a_pipeline_that_is_sharded_by_replica_loses_samples(check_tf):
    report = check_tf(loop(run=BY_FUNCTION.format("num_replicas_in_sync")))
    assert [finding.cause for finding in report.findings] == ["data-lost"], report.reason + report.script_output
    assert "48 of the 96" in report.findings[0].message


def test_a_pipeline_that_is_sharded_by_machine_is_in_order(check_tf):
    report = check_tf(loop(run=BY_FUNCTION.format("num_input_pipelines")))
    assert (report.verdict, report.findings) == ("same", ())
    assert {"sharding", "updates (within 0.2%)"} <= set(report.checked)


def test_the_example_is_the_same(check_tf):
    example = Path(__file__).parent.parent / "examples" / "tensorflow_towers.py"
    report = check_tf(example.read_text())
    assert (report.verdict, report.findings) == ("same", ())
