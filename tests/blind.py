"""Sound scripts with one random edit to a line that mentions a rank, the world size or a collective.

The edits know nothing of samestep's causes, and many are harmless. Only plain runs tell which.
"""

import random
import re
from dataclasses import dataclass
from textwrap import dedent

from scripts import script

MENTIONS = re.compile(r"\b(rank|world|dist\.|DDP|DistributedSampler)")
# Without these there is no job, or none with one device's global batch and random start to hold it against.
KEPT = re.compile(r"^(import|from) |process_group|get_rank|^BATCH|manual_seed")
REPLACEMENTS = [
    (r"\bworld\b", "1"),
    (r"\bworld\b", "(2 * world - 1)"),
    (r"\brank\b", "0"),
    (r"\brank\b", "(world - 1 - rank)"),
    (r"\bDDP\(", "("),
    (r"all_reduce\(([\w.]+)\)", r"broadcast(\1, 0)"),
    (r"all_reduce\(([\w.]+)\)", r"all_reduce(\1, dist.ReduceOp.MAX)"),
]


@dataclass(frozen=True)
class Blind:
    text: str
    num_ranks: int
    edit: str


def _start(rng):
    net = f"net = nn.Sequential(nn.Linear(10, 12), nn.{rng.choice(['Tanh', 'GELU'])}(), nn.Linear(12, 4))"
    net += "\nnet.register_buffer('centre', torch.zeros(10))"
    if rng.random() < 0.5:
        return net
    return f"torch.manual_seed(rank)\n{net}\nfor p in net.parameters():\n    dist.broadcast(p.data, 0)"


def _data(rng):
    by_sampler = {
        "loader": "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, BATCH, sampler=sampler)"
    }
    by_stride = {
        "loader": "loader = DataLoader(TensorDataset(X[rank::world], Y[rank::world]), BATCH)",
        "epoch": "",
    }
    by_hand = {"loader": "", "epoch": "", "batches": "for step in range(4):"}
    cut = "first = (step * world + rank) * BATCH\nx, y = X[first : first + BATCH], Y[first : first + BATCH]\n"
    return rng.choice([(by_sampler, ""), (by_sampler, ""), (by_stride, ""), (by_hand, cut)])


def _loss(rng):
    weighted = """
        weights = 1 + y.to(out.dtype)
        count = weights.sum()
        dist.all_reduce(count)
        loss = (F.cross_entropy(out, y, reduction="none") * weights).sum() / count
        loss = loss * world
    """
    return "out = model(x - net.centre)\n" + rng.choice([dedent(weighted).strip(), "loss = F.cross_entropy(out, y)"])


def _update(rng):
    """The optimizer, and the lines that step it."""
    kind = rng.choice(["SGD({}, lr=0.05, momentum=0.9)", "AdamW({}, lr=0.01)"])
    by_hand = "for p in net.parameters():\n    p.data -= 0.05 * p.grad"
    shared_out = "optimizer.step()\nfor i, p in enumerate(net.parameters()):\n    dist.broadcast(p.data, i % world)"
    whole = f"optimizer = torch.optim.{kind.format('net.parameters()')}", "optimizer.step()"
    own_share = f"optimizer = torch.optim.{kind.format('list(net.parameters())[rank::world]')}", shared_out
    return rng.choice([whole, whole, whole, own_share, ("", by_hand)])


def _evaluation(rng):
    combine = rng.choice(
        [
            "dist.all_reduce(total)\nscore = total / len(V)",
            "score = total / len(valid.sampler)\ndist.all_reduce(score)\nscore /= world",
        ]
    )
    return f"""
net.eval()
with torch.no_grad():
    total = sum(F.cross_entropy(net(x), y, reduction="sum") for x, y in valid)
net.train()
{combine}
if rank == 0:
    print(f"val {{score.item():.6f}}")
    torch.save(dict(net=net.state_dict(), average=average), "last.pt")
"""


def sound(rng):
    data, cut = _data(rng)
    optimizer, step = _update(rng)
    by_ddp = rng.random() < 0.6
    reduce = [] if by_ddp else ["for p in net.parameters():\n    dist.all_reduce(p.grad)\n    p.grad /= world"]
    reduce += ["nn.utils.clip_grad_norm_(net.parameters(), 0.5)"] * (rng.random() < 0.3)
    step += "\nfor kept, p in zip(average, net.parameters()):\n    kept.lerp_(p.detach(), 0.1)"
    if rng.random() < 0.5:
        step += "\nmean = x.mean(0)\ndist.all_reduce(mean)\nmean /= world\nnet.centre.lerp_(mean, 0.1)"
    return script(
        data="BATCH = 24 // world\ndataset = TensorDataset(X, Y)\nV = torch.randn(24, 10)",
        net=_start(rng),
        wrap="model = DDP(net)" if by_ddp else "model = net",
        optimizer=optimizer,
        before="average = [p.detach().clone() for p in net.parameters()]\n"
        "valid = DataLoader(TensorDataset(V, V[:, :4].argmax(1)), 3, sampler=range(rank, len(V), world))",
        loss=cut + _loss(rng),
        backward="net.zero_grad()\nloss.backward()",
        reduce="\n".join(reduce),
        step=step,
        epoch_end=_evaluation(rng),
        **data,
    )


def _indent(line):
    return line[: len(line) - len(line.lstrip())]


def _edited(rng, lines, index):
    """The lines, and the name of the edit."""
    before, line, after = lines[:index], lines[index], lines[index + 1 :]
    edit = rng.choice(["drop", "move", "move", "repeat", "guard", "replace", "replace"])
    if edit == "drop":
        return [*before, _indent(line) + "pass", *after], edit
    if edit == "repeat":
        return [*before, line, line, *after], edit
    if edit == "guard":
        return [*before, f"{_indent(line)}if rank == 0: {line.strip()}", *after], edit
    if edit == "replace":
        return [*before, re.sub(*rng.choice(REPLACEMENTS), line, count=1), *after], edit
    rest = [*before, *after]
    place = min(len(rest) - 1, index + rng.choice([-4, -3, -2, -1, 1, 2, 3, 4]))
    return [*rest[:place], _indent(rest[place]) + line.strip(), *rest[place:]], edit


def blind(seed):
    rng = random.Random(f"blind {seed}")
    lines = [line for line in sound(rng).splitlines() if line.strip()]
    candidates = [index for index, line in enumerate(lines) if MENTIONS.search(line) and not KEPT.search(line)]
    while True:
        index = rng.choice(candidates)
        edited, edit = _edited(rng, lines, index)
        text = "\n".join(edited) + "\n"
        try:
            compile(text, "train.py", "exec")
        except SyntaxError:
            continue
        if edited != lines:
            return Blind(text, rng.choice([2, 2, 3, 4]), f"{edit} `{lines[index].strip()}`")
