"""Every Python example on an explain page runs: on two gloo ranks, or on two replicas if it is TensorFlow's.

An example is a fragment of a training step. If a new one needs a name, add it to TORCH_NAMES or TENSORFLOW_NAMES.
"""

import json
import re
import subprocess
import sys
import traceback
from pathlib import Path
from textwrap import indent

from ranks import run_ranks

import samestep

PAGES = sorted(Path(samestep.__file__).parent.rglob("*.md"))
TORCH_NAMES = """
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, get_worker_info

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 4)
        self.register_buffer("codebook", torch.zeros(4, 3))
    def forward(self, x):
        return self.head(self.norm(x)).square().mean()

def average_gradients(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world_size

rank, world_size = dist.get_rank(), dist.get_world_size()
seed, epochs, base_lr, global_batch, max_norm, decay, limit = 0, 2, 0.1, 12, 1.0, 0.9, 10.0
is_last_micro_batch = False
torch.manual_seed(rank)

all_labels = ["cat", "dog", "cat", "owl"]
records = list(range(12))
dataset = whole_dataset = TensorDataset(torch.arange(12))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, 2, sampler=sampler)
batch, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, 3, -100, 0])
valid = labels >= 0
mask = attention_mask = torch.tensor([[0, 1, 1], [1, 1, 1]])

self = model = Model()
whole_model, towers = Model(), [Model(), Model()]
model(batch).backward()
p = model.head.weight
mesh = dist.init_device_mesh("cpu", (1, world_size), mesh_dim_names=("dp", "tp"))
optimizer = torch.optim.SGD(model.parameters(), lr=base_lr)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

logits, queries, passages, local_keys = (model.head(batch) for _ in range(4))
losses = F.cross_entropy(logits, labels, reduction="none")
loss, summed_loss = losses.mean(), losses.sum()
states, totals, counts, sums = torch.randn(2, 3, 4), torch.tensor([3.0, 6.0]), torch.ones(4), torch.randn(4, 3)
"""
TENSORFLOW_NAMES = """
GLOBAL_BATCH = 12
features, mask = tf.random.normal((6, 3)), tf.ones((6, 5))
per_sample, per_token, penalty = tf.ones(6), tf.ones((6, 5)), tf.constant(0.1)
"""
ON_REPLICAS = """
import json, sys, traceback
import keras, tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

def run(code):
    defined = {}
    def step():
        names = {"tf": tf, "keras": keras}
        exec(code, names)
        defined.update(names)
    tf.function(lambda: strategy.run(step), autograph=False)()
    # The methods of an optimizer run only when it takes a step.
    for value in defined.values():
        if isinstance(value, type) and issubclass(value, keras.optimizers.Optimizer):
            with strategy.scope():
                model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
                model.compile(value(), "mse")
            model.fit(tf.ones((4, 3)), tf.ones((4, 1)), verbose=0)

errors = {}
for place, code in json.load(sys.stdin).items():
    try:
        run(code)
        errors[place] = None
    except Exception:
        errors[place] = traceback.format_exc()
print(json.dumps(errors))
"""


def examples(tensorflow):
    """Each example's code by its page and line. TensorFlow's are those under a heading that names it."""
    found = {}
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.S | re.M):
            before = text[: block.start(1)]
            heading = re.findall(r"^##+ .*", before, re.M)[-1]
            if ("TensorFlow" in heading) == tensorflow:
                found[f"{page.name}:{len(before.splitlines()) + 1}"] = block[1]
    return found


def run_each(blocks):
    """Each example's traceback, or None."""
    errors = dict.fromkeys(blocks)
    for place, code in blocks.items():
        try:
            exec(f"{TORCH_NAMES}\nfor step in range(1):\n{indent(code, '    ')}", {})  # it may `continue` the loop
        except Exception:
            errors[place] = traceback.format_exc()
    return errors


def assert_all_ran(blocks, errors):
    assert errors == dict.fromkeys(blocks), "".join(f"{place}\n{error}" for place, error in errors.items() if error)


def test_no_example_is_passed_over():
    num_fences = sum(page.read_text(encoding="utf-8").count("```py") for page in PAGES)
    assert len(examples(tensorflow=False)) + len(examples(tensorflow=True)) == num_fences > 0


def test_the_torch_examples_run_on_two_ranks():
    blocks = examples(tensorflow=False)
    for errors in run_ranks(2, run_each, blocks):
        assert_all_ran(blocks, errors)


def test_the_tensorflow_examples_run_on_two_replicas():
    blocks = {place: TENSORFLOW_NAMES + code for place, code in examples(tensorflow=True).items()}
    done = subprocess.run([sys.executable, "-c", ON_REPLICAS], input=json.dumps(blocks), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_all_ran(blocks, json.loads(done.stdout.splitlines()[-1]))
