"""The options of Algorithms 1-3. `fit_problem` describes them."""

from typing import Any

from certify.dice.divergence_ball import DIVERGENCES
from certify.dice.lagrangian import LAGRANGIANS
from certify.options import Keywords, Options, require_choice
from offline_agents import InputError
from offline_agents.training import static_field

RESAMPLE_COUNT = 160  # over all fits and draws
SOLVE_OPTIONS = {"confidence", "correction", "dice", "draws", "divergence", "weights", "draw_bound"}


class DiceKeywords(Keywords, total=False):
    dice: str
    correction: float
    divergence: str
    weights: str
    draw_bound: str


class DiceOptions(Options):
    dice: str = static_field("coindice")
    correction: Any = 0.0
    draws: int = static_field(32)
    divergence: str = static_field("kl")
    weights: str = static_field("episode")
    draw_bound: str = static_field("student")

    def check(self) -> None:
        require_choice("dice", self.dice, ("coindice", *LAGRANGIANS))
        require_choice("divergence", self.divergence, tuple(DIVERGENCES))
        require_choice("weights", self.weights, ("episode", "transition"))
        require_choice("draw_bound", self.draw_bound, ("student", "hoeffding"))
        if self.dice != "coindice" and self.weights != "episode":
            raise InputError(f"weights must be 'episode' for {self.dice}; got {self.weights!r}.")
        if self.draws < 1:
            raise InputError(f"draws must be at least 1; got {self.draws}.")
