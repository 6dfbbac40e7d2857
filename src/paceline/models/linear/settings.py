"""The linear job's settings."""

from paceline.config import kinds
from paceline.config.kinds import list_of, number, one_of, switch
from paceline.config.options import LAUNCH, MODEL, options_class, setting
from paceline.models.rows.settings import RowSettings


# fmt: off
@options_class
class LinearSettings(RowSettings):
    optimizer: str = setting(
        "ftrl", one_of("ftrl", "sgd"), MODEL, "The optimiser: ftrl, whose rate is --alpha, or sgd.", flag="NAME")
    alpha: float = setting(
        0.1, number("a number from 1e-12 to 1e12", lambda value: 1e-12 <= value <= 1e12), MODEL,
        "FTRL's learning rate.", flag="X", automatic=True, derived_from=("optimizer",))
    beta: float = setting(
        1.0, kinds.strength, MODEL, "Damps FTRL's first steps on each weight.", flag="X", derived_from=("optimizer",))
    l1: float = setting(
        0.0, kinds.strength, MODEL, "FTRL's L1 penalty, which keeps weights at zero.", flag="X",
        derived_from=("optimizer",))
    l2: float = setting(
        0.0, kinds.strength, MODEL, "FTRL's L2 penalty.", flag="X", automatic=True, derived_from=("optimizer",))
    learn_blanks: bool = setting(
        False, switch, MODEL, "Give a table's blank cells weights of their own.", automatic=True,
        derived_from=("optimizer",))
    cross: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL,
        "Add a feature for each combination of values in columns A and B. With all, every pair of columns is crossed.",
        flag="A:B,...")
    device: str = setting(
        "auto", one_of("auto", "cpu"), LAUNCH, "Where to compute: auto or cpu.", flag="NAME", derived_from=("kernel",))
# fmt: on

    def why_inapplicable(self, name: str) -> str | None:
        if name in ("alpha", "beta", "l1", "l2") and self.optimizer != "ftrl":
            return "applies only with --optimizer ftrl"
        if name == "lr" and self.optimizer == "ftrl":
            return "does not apply to FTRL, whose rate is --alpha"
        return super().why_inapplicable(name)
