"""The click job's settings."""

from dataclasses import dataclass

from paceline.config.kinds import list_of, one_of, whole
from paceline.config.options import LAUNCH, MODEL, RUN, setting
from paceline.models.rows.settings import EmbeddingSettings


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CtrSettings(EmbeddingSettings):
    model: str = setting("dnn", one_of("dnn", "deepfm", "dcn"), MODEL, "The network: dnn, deepfm or dcn.", flag="NAME")
    hidden: tuple[int, ...] = setting(
        (400, 400, 400), list_of(whole(1, 16384)), MODEL, "Widths of the ReLU layers.", flag="N,N,...",
        derived_from=("model",))
    cross_layers: int = setting(
        2, whole(1, 16), MODEL, "The cross layers of --model dcn.", flag="N", derived_from=("model",))
    precision: str = setting("fp32", one_of("fp32", "bf16"), RUN, "Of the hidden layers' products.", flag="fp32|bf16")
    kernel: str = setting(
        "auto", one_of("auto", "native", "blas", "torch", "autograd"), LAUNCH,
        "The matrix kernel: auto, native, blas or torch. With autograd, the PyTorch module computes the model.",
        derived_from=("device", "precision", "aggregator"))
# fmt: on

    def why_inapplicable(self, name: str) -> str | None:
        if name == "cross_layers" and self.model != "dcn":
            return "applies only with --model dcn"
        return super().why_inapplicable(name)
