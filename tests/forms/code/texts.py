"""A fast tokenizer in a loader worker. No name in this file's stack frames may give the diagnosis away."""

import os

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def train(config, trial):
    os.environ.update(config)
    encode = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")))
    words = ["a", "b"] * 32
    encode(words)  # Starts a pool of threads, which a fork does not copy.

    def collate(batch):
        encode(batch)
        return len(batch)

    loader = torch.utils.data.DataLoader(words, batch_size=32, num_workers=1, collate_fn=collate)
    for _ in trial.epochs():
        trial.report(loss=sum(loader))
