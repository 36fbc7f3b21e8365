"""A Trainer script, which trains alone unless a launcher starts it."""

import tempfile

import torch
from torch import nn
from transformers import Trainer, TrainingArguments


class Regressor(nn.Linear):
    def forward(self, features):
        return {"loss": super().forward(features).pow(2).mean()}


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, use_cpu=True, num_train_epochs=1, save_strategy="no", disable_tqdm=True)
    trainer = Trainer(Regressor(16, 1), arguments, train_dataset=[{"features": row} for row in torch.randn(64, 16)])
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()
