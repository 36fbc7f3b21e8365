"""A Trainer callback asks for an extra evaluation, but only on the main process."""

import tempfile

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments


class Regressor(nn.Linear):
    def forward(self, x, labels):
        prediction = super().forward(x)
        return {"loss": nn.functional.mse_loss(prediction, labels), "logits": prediction}


class EvaluateAfterWarmup(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if not state.is_world_process_zero:  # CAUSE
            return
        if state.global_step == args.warmup_steps:  # CAUSE
            print("warm-up is over")
            control.should_evaluate = True  # CAUSE


torch.manual_seed(0)
rows = [{"x": x, "labels": x[:1]} for x in torch.randn(36, 8)]
with tempfile.TemporaryDirectory() as out:
    options = {"use_cpu": True, "ddp_backend": "gloo", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    args = TrainingArguments(out, per_device_train_batch_size=2, num_train_epochs=1, warmup_steps=3, **options)
    trainer = Trainer(Regressor(8, 1), args, train_dataset=rows, eval_dataset=rows, callbacks=[EvaluateAfterWarmup()])
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()
