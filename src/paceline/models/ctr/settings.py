"""The click job's settings."""

from paceline.config import kinds
from paceline.config.kinds import list_of, one_of, whole
from paceline.config.options import LAUNCH, MODEL, RUN, options_class, setting
from paceline.errors import InputError
from paceline.models.rows.settings import EmbeddingSettings


# fmt: off
@options_class
class CtrSettings(EmbeddingSettings):
    model: str = setting(
        "dnn", kinds.model("dnn", "deepfm", "dcn", "din", "mmoe", file="MODEL.py"), MODEL,
        "The network: dnn, deepfm, dcn, din, mmoe, or a MODEL.py of your own.", flag="NAME")
    hidden: tuple[int, ...] = setting(
        (400, 400, 400), list_of(whole(1, 16384)), MODEL,
        "The widths of the ReLU layers. By default they are 400,400,400.", flag="N,N,...", automatic=True,
        derived_from=("model",))
    experts: int = setting(
        4, whole(2, 64), MODEL, "The number of experts in --model mmoe.", flag="N", derived_from=("model",))
    cross_layers: int = setting(
        2, whole(1, 16), MODEL, "The number of cross layers in --model dcn.", flag="N", derived_from=("model",))
    precision: str = setting(
        "fp32", one_of("fp32", "bf16"), RUN, "The precision of the hidden layers' matrix products.", flag="fp32|bf16")
    kernel: str = setting(
        "auto", one_of("auto", "native", "amx", "blas", "torch", "autograd"), LAUNCH,
        "The matrix kernel: auto, native, amx, blas or torch. With autograd, the PyTorch module computes the model.",
        derived_from=("device", "precision", "aggregator"))
# fmt: on

    @property
    def has_own_model(self) -> bool:
        return self.model.endswith(".py")

    def check(self) -> None:
        super().check()
        if self.model == "din" and not self.sequence:
            raise InputError("--model din attends to a history. Name one, as in --sequence history:movie_id.")

    def why_inapplicable(self, name: str) -> str | None:
        if name == "experts" and self.model != "mmoe":
            return "applies only with --model mmoe"
        if name in ("hidden", "dropout") and self.has_own_model:
            return "is for MODEL.py to define"
        if name == "cross_layers" and self.model != "dcn":
            return "applies only with --model dcn"
        return super().why_inapplicable(name)
