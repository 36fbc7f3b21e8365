"""Hangs: a rank whose batch has no images leaves the image loss out of its backward pass."""

import torch
from accelerate import Accelerator
from torch import nn


class TextAndImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(16, 32)
        self.text_head = nn.Linear(32, 10)
        self.image_head = nn.Linear(32, 16)

    def forward(self, features, labels):
        hidden = self.trunk(features).relu()
        loss_ce = nn.functional.cross_entropy(self.text_head(hidden), labels)
        loss_diff = nn.functional.mse_loss(self.image_head(hidden), features)
        return loss_ce, loss_diff


accelerator = Accelerator(cpu=True)
model = TextAndImage()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step in range(6):
    has_images = (accelerator.process_index, step) != (1, 3)
    loss_ce, loss_diff = model(torch.randn(4, 16), torch.randint(10, (4,)))
    if has_images:
        accelerator.backward(loss_ce + loss_diff)
    else:
        accelerator.backward(loss_ce)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(step, accelerator.gather(loss_ce.detach()).mean().item())
accelerator.end_training()
