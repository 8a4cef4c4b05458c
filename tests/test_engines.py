"""The engines: a step's life cycle, loading an optimizer's state, and the example in docs/adding-an-engine.md."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import run_ranks
from scripts import script
from tensorflow_scripts import fit, loop

import samestep
from samestep.engines.lifecycle import Lifecycle
from samestep.engines.protocol import Listener

PAGE = Path(__file__).parent.parent / "docs" / "adding-an-engine.md"
TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TINY_UPDATE = {
    "optimizer": "import tinyupdate\nupdater = tinyupdate.Updater(net.parameters(), 0.1)",
    "backward": "net.zero_grad()\nloss.backward()",
    "step": "updater.apply()",
}


@pytest.fixture
def with_example(tmp_path, monkeypatch, cli):
    """Runs the command line from a copy of the package that has the page's files, and returns the JSON report."""
    package = tmp_path / "src" / "samestep"
    shutil.copytree(Path(samestep.__file__).parent, package)
    for path, text in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (tmp_path / path if path.startswith("src/") else Path(path)).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))

    def run(text, command, *words):
        Path("train.py").write_text(text)
        done = cli(command, "--json", "report.json", *words, "train.py")
        assert Path("report.json").exists(), done.stderr
        return json.loads(Path("report.json").read_text())

    return run


def test_a_new_engine_finds_a_sound_script_the_same(with_example):
    report = with_example(script(**TINY_UPDATE), "check", "--device", "cpu", "--steps", "3")
    assert (report["verdict"], report["findings"]) == ("same", [])
    assert report["steps_compared"] >= 3


def test_a_new_engine_finds_a_fault_at_its_line(with_example):
    text = script(**TINY_UPDATE, loss="loss = F.cross_entropy(net(x), y)")
    report = with_example(text, "check", "--device", "cpu", "--steps", "3")
    [finding] = report["findings"]
    assert (report["verdict"], finding["cause"]) == ("different", "gradient-not-synced")
    assert "loss.backward()" in finding["locations"][0]["text"]


def test_a_new_engine_is_watched(with_example):
    text = script(**TINY_UPDATE, epoch_end="updater.rate /= 1 + rank")
    report = with_example(text, "watch", *TORCHRUN, "--nproc-per-node=2")
    [finding] = report["findings"]
    assert (report["steps_compared"], finding["cause"], finding["step"]) == (18, "hyperparameter-differs", 7)


class Heard(Listener):
    def __init__(self):
        self.calls = []

    def update_begins(self, engine):
        self.calls.append(f"{engine} begins")

    def gradients_ready(self, engine):
        self.calls.append(f"{engine} ready")

    def update_ends(self, engine):
        self.calls.append(f"{engine} ends")

    def update_fails(self, engine):
        self.calls.append(f"{engine} fails")

    def update_skipped(self, engine):
        self.calls.append(f"{engine} skipped")


def test_of_nested_updates_only_the_outermost_is_heard():
    lifecycle = Lifecycle(heard := Heard(), naming=dict)
    with lifecycle.update_or_skip("outer"), lifecycle.update("outer"), lifecycle.update("inner"):
        pass
    assert heard.calls == ["outer begins", "outer ready", "outer ends"]


def test_gradients_are_ready_after_a_closures_first_call():
    lifecycle = Lifecycle(heard := Heard(), naming=dict)
    closure = lifecycle.begin("search", lambda: heard.calls.append("closure"))
    closure()
    closure()
    lifecycle.end()
    assert heard.calls == ["search begins", "closure", "search ready", "closure", "search ends"]


def test_updates_are_still_heard_after_a_failed_one_and_a_skipped_one():
    lifecycle = Lifecycle(heard := Heard(), naming=dict)
    with pytest.raises(ValueError), lifecycle.update("a"):
        raise ValueError
    with lifecycle.update_or_skip("b"):
        pass
    with lifecycle.update("c"):
        pass
    assert heard.calls == ["a begins", "a ready", "a fails", "b skipped", "c begins", "c ready", "c ends"]


def by_position(engine):
    return {f"Model:{index}": parameter for index, parameter in enumerate(engine.parameters())}


def loads_and_steps_alike(sharded):
    import numpy as np
    import torch
    from torch.distributed.fsdp import fully_shard

    from samestep.engines.torch.optimizer import TorchOptimizer
    from samestep.probes.torch.tensors import to_array

    def trained(num_steps, dtype, **settings):
        torch.manual_seed(0)
        net = torch.nn.Linear(4, 5, dtype=dtype)
        if sharded:
            fully_shard(net)
        engine = TorchOptimizer(torch.optim.AdamW(net.parameters(), **settings), by_position)
        for _ in range(num_steps):
            step(net, engine)
        return net, engine

    def step(net, engine):
        net.zero_grad()
        net(torch.ones(2, 4, dtype=net.weight.dtype)).square().sum().backward()
        engine.optimizer.step()

    def saved(tensor, whole):
        return to_array(tensor.full_tensor() if whole and hasattr(tensor, "full_tensor") else tensor).copy()

    for num_steps, whole, dtype in [(0, False, torch.float32), (0, True, torch.bfloat16), (1, True, torch.float32)]:
        net, engine = trained(3, dtype, lr=0.1, betas=(0.5, 0.6))
        state = {name: {k: saved(v, whole) for k, v in slots.items()} for name, slots in engine.state().items()}
        other_net, other = trained(num_steps, dtype)
        other_net.load_state_dict(net.state_dict())
        before = other.state()
        assert other.load(state, engine.settings())
        assert all(other.state()[name][slot] is before[name][slot] for name in before for slot in before[name])
        step(net, engine)
        step(other_net, other)
        assert np.array_equal(to_array(net.weight), to_array(other_net.weight))

    assert not other.load({"Model:0": {"exp_avg": np.zeros((7, 7), np.float32)}}, engine.settings())
    assert not other.load({"Model:9": {}}, engine.settings())
    assert len(other.state()) == 2
    assert other.load({}, engine.settings()) and not other.state()


@pytest.mark.parametrize("sharded", [False, True])
def test_an_optimizer_with_loaded_state_takes_the_same_step(sharded):
    run_ranks(2, loads_and_steps_alike, sharded)


def refuses_a_history():
    import torch

    from samestep.engines.torch.optimizer import TorchOptimizer

    weight = torch.nn.Parameter(torch.ones(3))
    engine = TorchOptimizer(torch.optim.LBFGS([weight]), by_position)

    def closure():
        weight.grad = 4 * weight.detach() ** 3
        return (weight.detach() ** 4).sum()

    engine.optimizer.step(closure)
    assert not engine.load(engine.state(), engine.settings())


def test_state_that_is_no_tensor_or_number_is_never_said_to_be_loaded():
    run_ranks(1, refuses_a_history)


KERAS_LOAD = """
import keras, numpy as np, tensorflow as tf, tf_keras
from samestep.engines.tensorflow.optimizer import KerasOptimizer

def trained(kind, rate, num_steps):
    weight = tf.Variable([1.0, 2.0])
    engine = KerasOptimizer(kind(rate), lambda _: {"Model:w": weight})
    for _ in range(num_steps):
        engine.optimizer.apply_gradients([(weight * weight, weight)])
    return weight, engine

for kind in (keras.optimizers.Adam, tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam):
    (weight, engine), (other_weight, other) = trained(kind, 0.1, 3), trained(kind, 0.5, 1)
    state = {name: {k: v.numpy() for k, v in slots.items()} for name, slots in engine.state().items()}
    assert other.load(state, engine.settings()), kind
    other_weight.assign(weight)
    for variable, each in ((weight, engine), (other_weight, other)):
        each.optimizer.apply_gradients([(variable * variable, variable)])
    assert np.array_equal(weight, other_weight), kind
    assert not trained(kind, 0.1, 0)[1].load(state, engine.settings()), kind
"""


def test_a_keras_optimizer_with_loaded_state_takes_the_same_step():
    done = subprocess.run([sys.executable, "-c", KERAS_LOAD], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def running_mean(name):
    return loop(
        model="model = keras.Sequential([keras.layers.Dense(4)])\n"
        f"centre = tf.Variable(tf.zeros(10), trainable=False, name='{name}', aggregation=tf.VariableAggregation.MEAN,"
        " synchronization=tf.VariableSynchronization.ON_READ)",
        forward="logits = model(x - centre)\ncentre.assign(0.9 * centre + 0.1 * tf.reduce_mean(x, 0))",
    )


def noise_on_weights(name):
    return loop(
        before=f"@tf.function\ndef {name}():\n    return tf.random.normal([10, 16])",
        forward=f"logits = model(x) + tf.reduce_mean(x @ {name}())",
    )


def scaled_gradients(name):
    return loop(
        before=f"def {name}(gradients):\n    return [gradient * 2 for gradient in gradients]",
        loss="loss = tf.reduce_mean(each)",
        update=f"optimizer.apply_gradients(zip({name}(gradients), model.trainable_variables))",
    )


def noise_layer(name):
    return fit(layers=f"keras.layers.GaussianNoise(0.1, name='{name}'),")


@pytest.mark.parametrize("framework", ["tensorflow"])
@pytest.mark.parametrize(
    "build, telling_name",
    [
        (running_mean, "moving_mean"),
        (noise_on_weights, "backdrop"),
        (scaled_gradients, "clip_by_hand"),
        (noise_layer, "raindrops"),
    ],
)
def test_a_name_in_a_tensorflow_script_decides_nothing(check, build, telling_name):
    def outcome(name):
        report = check(build(name), "python train.py", steps=3, n=2)
        assert report.verdict != "inconclusive", report.reason
        found = [(f.cause, f.severity, f.message.replace(name, ""), f.locations[0].line) for f in report.findings]
        return report.verdict, found

    assert outcome(telling_name) == outcome("plain_name")
