"""Fine-tuning a Hugging Face language model on lines of text, padded to the longest of each slice.

    paceline train language_model.py --arg text=lines.txt --workers 2 --batch 16 --holdout 0.1 --out run

Without `text`, it learns synthetic sentences. It needs the packages transformers and datasets.
"""

from pathlib import Path

import datasets
import torch
import transformers
from sentences import sentences

import paceline


def job(name: str = "distilbert/distilgpt2", text: Path | None = None, lr: float = 5e-5, longest: int = 128):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = text.read_text().splitlines() if text else sentences(400)
    tokens = tokenizer([line for line in lines if line.strip()], truncation=True, max_length=longest)["input_ids"]

    def collate(items):
        batch = tokenizer.pad(items, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return paceline.Job(
        # Dropout would draw anew for each slice. Without it, every cluster gives one model.
        model=lambda: transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        ),
        data=datasets.Dataset.from_dict({"input_ids": tokens}),
        collate=collate,
        lengths=list(map(len, tokens)),  # Lines of about one length share a batch, so little of it is padding.
        # The model's own loss is a mean over tokens, and it never predicts the first.
        loss=lambda model, batch: paceline.token_loss(model(**batch).loss, batch["labels"][:, 1:]),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=lr, eps=1e-6),
        clip_norm=1.0,
    )
