"""The matrix kernel on PyTorch: the one for bfloat16 on a CPU."""

import torch
from torch import Tensor

from paceline.arrays import Floats


class TorchKernel:
    def __init__(self, precision: str) -> None:
        torch.set_num_threads(1)  # The worker's own threads share out the rows.
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    def upload(self, values: Floats) -> Tensor:
        # A single column is the output layer's. It stays float32: bfloat16 logits would tie in the AUC.
        dtype = torch.float32 if values.shape[1] == 1 else self._dtype
        return torch.from_numpy(values).to(dtype)

    def download(self, values: Tensor) -> Floats:
        return values.float().numpy()

    def layer(self, weight: Floats, bias: Floats) -> tuple[Tensor, Tensor]:
        dtype = torch.float32 if len(bias) == 1 else self._dtype
        return torch.from_numpy(weight).to(dtype), torch.from_numpy(bias).to(dtype)

    def forward(self, layer: tuple[Tensor, Tensor], inputs: Tensor, relu: bool) -> Tensor:
        weight, bias = layer
        outputs = torch.nn.functional.linear(inputs.to(weight.dtype), weight, bias)
        return outputs.relu_() if relu else outputs

    def backward(self, layer: tuple[Tensor, Tensor], grads: Tensor, inputs: Tensor, relu: bool) -> Tensor:
        passed = (grads @ layer[0]).to(inputs.dtype)
        if relu:
            torch.ops.aten.threshold_backward(passed, inputs, 0, grad_input=passed)
        return passed

    def gradients(self, grads: Tensor, inputs: Tensor) -> tuple[Floats, Floats]:
        return self.download(grads.T @ inputs.to(grads.dtype)), self.download(grads.sum(dim=0))
