"""A VQ-VAE that trains well for about 1,200 steps, and then turns to NaN. docs/tutorial.md finds out why."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class VQVAE(nn.Module):
    def __init__(self, features: int = 24, latent: int = 4, codes: int = 32, decay: float = 0.93) -> None:
        super().__init__()
        self.decay = decay
        self.encoder = nn.Sequential(nn.Linear(features, 32), nn.GELU(), nn.Linear(32, latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 32), nn.GELU(), nn.Linear(32, features))
        self.register_buffer("codebook", torch.randn(codes, latent))
        self.register_buffer("counts", torch.ones(codes))
        self.register_buffer("sums", self.codebook.clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        z = self.encoder(x)
        chosen = F.one_hot(torch.cdist(z.detach(), self.codebook).argmin(1), len(self.codebook)).float()
        quantised = chosen @ self.codebook
        counts, sums = chosen.sum(0), chosen.T @ z.detach()
        dist.all_reduce(counts)
        dist.all_reduce(sums)
        self.counts.lerp_(counts, 1 - self.decay)
        self.sums.lerp_(sums, 1 - self.decay)
        self.codebook.copy_(self.sums / self.counts[:, None])
        return F.mse_loss(self.decoder(z + (quantised - z).detach()), x) + 0.25 * F.mse_loss(z, quantised)


dist.init_process_group("gloo")
torch.manual_seed(0)
torch.set_flush_denormal(True)  # as much hardware does
signals = TensorDataset(torch.randn(8, 24)[torch.randint(8, (640,))] + 0.1 * torch.randn(640, 24))
sampler = DistributedSampler(signals)
loader = DataLoader(signals, batch_size=32 // dist.get_world_size(), sampler=sampler)
model = nn.parallel.DistributedDataParallel(VQVAE())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for epoch in range(80):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        loss = model(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0 and epoch % 20 == 19:
        print(f"epoch {epoch}: loss {loss.item():.4f}")
dist.destroy_process_group()
