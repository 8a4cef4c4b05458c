"""Scripts for what differs between a GPU and the CPU. Each runs on virtual GPUs, and on real ones if there are any."""

from scripts import script
from test_sound_scripts import CUDA, ON_CUDA

LOSS = ON_CUDA + "loss = F.cross_entropy(model(x), y)"
NAMES_ITS_GPU = """
    device = torch.device("cuda", rank)
    with torch.random.fork_rng([rank]), torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    torch.save(X, f"rows{rank}.pt")
    X = torch.load(f"rows{rank}.pt", map_location=f"cuda:{rank}").cpu()
"""
FUSED_ONLY = """
    with torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=False, enable_mem_efficient=True):
        heads = x.cuda().view(-1, 1, 5, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads).flatten(1)
    loss = F.cross_entropy(model(x), y.cuda())
"""
RATE_IN_A_TENSOR = (
    "optimizer = torch.optim.Adam(net.parameters(), torch.tensor(0.01 * (1 + rank)).cuda(), capturable=True)"
)
OTHER_GPUS = """
import torch
net = torch.nn.DataParallel(torch.nn.Linear(4, 2).cuda(1), device_ids=[1, 0])
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(4):
    optimizer.zero_grad()
    (net(torch.randn(8, 4)) - torch.ones(2).cuda(1)).square().mean().backward()
    optimizer.step()
"""
TOWERS = """
import torch, samestep
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(3, 300, 1), {norm}, nn.Conv2d(300, 900, 1), nn.Conv2d(900, 4, 1))
towers = samestep.Towers(net, torch.optim.SGD(net.parameters(), 0.01), towers={towers})
def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), batch[1].numel()
for batch in towers.loader(torch.utils.data.TensorDataset(torch.randn(32, 3, 4, 4), torch.randint(4, (32, 4, 4))), 8):
    towers.step(loss, batch)
"""
# The script, its command, and the cause of its error if it has one.
CASES = {
    "a rank that names its own GPU": (script(**CUDA, before=NAMES_ITS_GPU, loss=LOSS), "train.py", None),
    "a dataset on each rank's GPU": (
        script(
            **{
                **CUDA,
                "loader": "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 8, sampler=sampler)",
            },
            data="dataset = TensorDataset(X.cuda(rank), Y.cuda(rank))",
            loss=LOSS,
        ),
        "train.py",
        None,
    ),
    "only fused attention": (script(**CUDA, loss=FUSED_ONLY), "train.py", None),
    "a rate in a tensor": (
        script(**{**CUDA, "optimizer": RATE_IN_A_TENSOR}, loss=LOSS),
        "train.py",
        "hyperparameter-differs",
    ),
    "DataParallel from another GPU": (OTHER_GPUS, "python train.py", None),
    "Towers with BatchNorm": (TOWERS.format(norm="nn.BatchNorm2d(300)", towers=None), "train.py", None),
    "fixed towers over images": (TOWERS.format(norm="nn.Tanh()", towers=2), "train.py", None),
}
