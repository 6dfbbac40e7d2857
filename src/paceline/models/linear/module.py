"""The definition of the linear model. `compiled.py` computes the same without PyTorch."""

import torch
from torch import Tensor, nn

from paceline.models.rows.autograd import Inputs


class LogisticRegression(nn.Module):
    """Each id's weight is its one value in the table."""

    def __init__(self) -> None:
        super().__init__()
        self.intercept = nn.Parameter(torch.zeros(1))

    def forward(self, inputs: Inputs) -> Tensor:
        return inputs.sum_by_row(inputs.embeddings[:, 0] * inputs.values) + self.intercept
