"""The terms that lower a bound at the claimed radius, with advice for reducing each."""

from typing import Any, NamedTuple

from certify.result_file import Result
from experiments.certification.ranking import select_claimed_row


class Deduction(NamedTuple):
    label: str
    advice: str
    amount: float = 0.0


# The keys are those of `diagnostics`.
_MARGINS = {
    "support_cost": Deduction(
        "Leaving the dataset's support",
        "collect episodes of this policy with noise at and above sigma, or use a smaller sigma",
    ),
    "sampling_error": Deduction(
        "Outcomes missing from the dataset",
        "collect more episodes near this policy, or state a higher lowest reward if it is true",
    ),
    "fitting_error": Deduction(
        "Variation between the fitted networks",
        "collect more episodes, or raise fit_steps or networks",
    ),
    "noise_cost": Deduction(
        "Uncertainty in the model's noise level",
        "collect episodes closer to this policy, or raise fit_steps for a more accurate model",
    ),
    "model_bias": Deduction(
        "Model bias on held-out episodes",
        "raise fit_steps, or collect episodes closer to this policy",
    ),
    "simulation_error": Deduction("Simulation error", "raise environments"),
    "horizon_cost": Deduction(
        "Truncation before the states were stationary", "collect longer episodes, or give a horizon"
    ),
    "model_check_cost": Deduction(
        "Check against the dynamics model", "use method=nested with functions=model to see why"
    ),
}
_DRIFT = Deduction("Unconverged attacker", "raise rounds")
MARGIN_KEYS = (*_MARGINS, "drift")
_ATTACK = Deduction("The attack", "use a smaller radius, or try a larger sigma")


def list_deductions(result: Result) -> list[Deduction]:
    """Returns the positive deductions, largest first. With no bound, uses the first radius."""
    row: Any = select_claimed_row(result["certificates"])
    clean: Any = result["clean"]
    diagnostics = row.get("diagnostics") or result["diagnostics"]
    margins = _MARGINS | ({"drift": _DRIFT} if result["functions"] == "model" else {})
    deductions = [
        margin._replace(amount=diagnostics.get(name) or 0) for name, margin in margins.items()
    ]
    # The lift starts from the clean lower bound, and the nested backup from the clean estimate.
    endpoint = "estimate" if "estimate" in row else "lower"
    if diagnostics and None not in (clean[endpoint], row[endpoint]):
        deductions.append(_ATTACK._replace(amount=clean[endpoint] - row[endpoint]))
    positive = (deduction for deduction in deductions if deduction.amount > 0)
    return sorted(positive, key=lambda deduction: -deduction.amount)
