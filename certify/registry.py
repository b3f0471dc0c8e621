"""The table of certificate methods. Commands read it without loading JAX."""

import dataclasses
import functools
import pkgutil
from collections.abc import Mapping
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Method:
    """What `experiments.certify` needs to know about a method.

    Attributes:
        function: "module:name" within `certify`. An offline method is called as
            `function(key, policy, dataset, **options)`, and its `Interval` is lifted.
        options: The method's own keywords and their defaults. Each becomes a config field.
        fields: The other optional config fields that it supports.
        functions: The function classes that `--config.functions` may select for it.
        needs: Its input: a dataset, one with behaviour probabilities, or an environment.
        claim: What it bounds. "action" and "episode" are CROP's local claims, which are about an
            agent that averages its scores over the noise.
        takes_radii: Whether it also takes `radii`, and returns a `NestedCertificate`.
        is_smoothed: Whether it evaluates the policy with the smoothing noise.
        min_draws: The lowest valid `draws`.
        solver: For a method that can share `fit_problem`'s fit, its settings for the solve.
        reuses: The field of a nested certificate in the same run that saves it a fit.
    """

    function: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: tuple[str, ...] = ("rewards", "denoiser", "dynamics", "start_states")
    functions: tuple[str, ...] = ("neural", "tabular")
    needs: Literal["dataset", "probabilities", "environment"] = "dataset"
    claim: Literal["mean", "quantile", "action", "episode"] = "mean"
    takes_radii: bool = False
    is_smoothed: bool = True
    min_draws: int = 1
    solver: Mapping[str, Any] | None = None
    reuses: Literal["clean", "critic"] | None = None

    @property
    def is_online(self) -> bool:
        return self.needs == "environment"

    @property
    def averages_scores(self) -> bool:
        return self.claim in ("action", "episode")

    @property
    def accepted_fields(self) -> set[str]:
        return {*self.options, *self.fields}

    def load_function(self) -> Any:
        function = pkgutil.resolve_name(f"certify.{self.function}")
        dice = (self.solver or {}).get("dice")
        return functools.partial(function, dice=dice) if dice else function


_NESTED = {"horizon": None, "norm": "l2", "budget": "step", "budget_levels": 16}
_DICE = {"correction": 0.0, "draw_bound": "student"}
_COINDICE = _DICE | {"divergence": "kl", "weights": "episode"}
_FIELDS_WITHOUT_DENOISER = ("rewards", "dynamics", "start_states")
_ONLINE_FIELDS = ("denoiser", *_NESTED)
_make_dice_method = functools.partial(Method, functions=("neural", "tabular", "linear"))
_make_importance_method = functools.partial(
    Method, options={"interval": "t"}, fields=("rewards", "denoiser"), needs="probabilities"
)
_make_online_method = functools.partial(Method, fields=_ONLINE_FIELDS, needs="environment")

ESTIMATORS = {
    "nested": Method(
        "nested.certificates:nested_certificate",
        _NESTED,
        (*Method.fields, "quantiles", "survival"),
        ("model", "neural", "tabular"),
        takes_radii=True,
        min_draws=2,
    ),
    "coindice": _make_dice_method(
        "dice.algorithms:coindice", _COINDICE, _FIELDS_WITHOUT_DENOISER, is_smoothed=False
    ),
    "algorithm2": _make_dice_method(
        "dice.algorithms:algorithm2", _COINDICE, solver={"algorithm": 2}, min_draws=2
    ),
    "algorithm3": _make_dice_method(
        "dice.algorithms:algorithm3", _COINDICE, solver={"algorithm": 3}
    ),
    **{
        name: _make_dice_method(
            "dice.algorithms:algorithm3", _DICE | {"algorithm": 3}, solver={"dice": name}
        )
        for name in ("dualdice", "gendice", "gradientdice", "bestdice")
    },
    "fqe": Method("nested.certificates:fqe", min_draws=2, reuses="clean"),
    "per_decision_is": _make_importance_method("importance.estimators:per_decision_is"),
    "weighted_is": _make_importance_method("importance.estimators:weighted_is"),
    "doubly_robust": _make_importance_method(
        "importance.estimators:doubly_robust",
        fields=("rewards", "denoiser", "dynamics"),
        min_draws=2,
        reuses="critic",
    ),
    "policy_smoothing": _make_online_method("online:policy_smoothing"),
    "crop_mean": _make_online_method("online:crop_mean"),
    "crop_percentile": _make_online_method(
        "online:crop_percentile", fields=(*_ONLINE_FIELDS, "quantiles"), claim="quantile"
    ),
    "crop_action": _make_online_method(
        "crop_local:action_radius", fields=("horizon", "norm"), claim="action"
    ),
    "crop_tree": _make_online_method(
        "crop_local:tree_search", fields=("horizon", "norm"), claim="episode"
    ),
}
