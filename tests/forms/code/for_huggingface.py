"""A Trainer with its own `compute_loss`, and ten samples in batches of four, so that the last is short."""

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, ViTConfig, ViTForImageClassification
from visits import visit

import tunekit

IMAGES = torch.arange(160.0).sin().reshape(10, 1, 4, 4)
LABELS = torch.arange(10) % 2


def make_model():
    """A ViT, because transformers saves its weights under other names than it has in memory."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = ViTConfig(image_size=4, patch_size=2, num_channels=1, hidden_dropout_prob=0.2, **sizes)
    return ViTForImageClassification(config)


def error(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, label_smoothing=0.1)


def train(config, trial):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if model.training and len(inputs["labels"]) < self.args.per_device_train_batch_size:
                visit(config, int(self.state.epoch) + 1)
            outputs = model(inputs["pixel_values"])
            loss = error(outputs, inputs["labels"]) * config.get("scale", 1)
            return (loss, outputs) if return_outputs else loss

    usual = {"num_train_epochs": 50, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    usual |= {"learning_rate": 0.01, "seed": trial.seed, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(trial.dir, **usual | config.get("trainer", {}))
    rows = [{"pixel_values": image, "labels": label} for image, label in zip(IMAGES, LABELS, strict=True)]
    trainer = OwnLoss(model_init=make_model, args=arguments, train_dataset=rows, eval_dataset=rows)
    if "patience" in config:  # No epoch improves by 100, so this stops `train` after 1 + patience epochs.
        trainer.add_callback(EarlyStoppingCallback(config["patience"], early_stopping_threshold=100))
    trainer.add_callback(tunekit.HuggingFaceCallback(trainer))
    trainer.train(config.get("start"))
    trial.report(steps=trainer.state.global_step)
