"""The definition of the linear model. `compiled.py` computes the same without PyTorch."""

import torch
from torch import Tensor, nn

from paceline.models.rows.autograd import Inputs


class LinearModule(nn.Module):
    """Each id's weight for each output is in its row of the table."""

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        self.intercept = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Inputs) -> Tensor:
        return inputs.sum_by_row(inputs.embeddings * inputs.values[:, None]) + self.intercept
