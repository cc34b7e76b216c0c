"""Fine-tunes a small model in pure bf16, where it hardly learns. `opmatrix scan` says why."""

import sys

import torch
from torch import nn

mixed = "--mixed" in sys.argv  # float32 weights under autocast, as the scan advises

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
model.to(torch.float32 if mixed else torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
x = torch.randn(32, 64).bfloat16()
y = x[:, :1].float()

for step in range(1, 1001):
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        loss = (model(x).float() - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step in (1, 1000):
        print(f"step {step}: loss {loss.item():.3f}")
