"""A contrastive sentence encoder. Every other answer in the global batch is a negative, on any number of workers.

    paceline train sentence_encoder.py --workers 2 --batch 128 --micro-batch 32 --out run

It learns synthetic pairs, and needs the package transformers.
"""

import torch
import transformers
from sentences import pairs
from torch.nn import functional

import paceline


class Encoder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        without_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.text = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False, **without_dropout).train()
        self.log_scale = torch.nn.Parameter(torch.tensor(20.0).log())

    def forward(self, tokens):
        mask = tokens["attention_mask"].unsqueeze(-1)
        return functional.normalize((self.text(**tokens).last_hidden_state * mask).sum(1))


def loss(model, batch):
    questions, answers = (paceline.gather(model(tokens)) for tokens in batch)
    scores = questions @ answers.T * model.log_scale.exp()
    return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def job(name: str = "sentence-transformers/all-MiniLM-L6-v2", lr: float = 2e-5, rows: int = 1000):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return paceline.Job(
        model=lambda: Encoder(name),
        data=pairs(rows),
        collate=lambda items: [
            tokenizer(list(texts), padding=True, return_tensors="pt") for texts in zip(*items, strict=True)
        ],
        loss=loss,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=lr, eps=1e-6),
        drop_last=True,  # A short batch would have few negatives.
    )
