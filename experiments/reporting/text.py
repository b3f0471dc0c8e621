"""Formats results as prose and as tables."""

import decimal
import io
import textwrap
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from certify.approximation.support import MAX_EXIT_PROBABILITY, MAX_UNSUPPORTED_FRACTION
from certify.registry import ESTIMATORS
from certify.result_file import BoundRow, Result, Run
from experiments.certification.ranking import select_claimed_row
from experiments.reporting.deductions import list_deductions

INTERVAL_HEADINGS = ["estimate", "lower bound", "upper bound"]
CLAIM_QUALIFIERS = {
    "mean": "",
    "quantile": ", of a quantile",
    "action": ", a fraction of another agent's states",
    "episode": ", of one episode of another agent",
}


def format_number(value: Any, rounding: str = decimal.ROUND_HALF_EVEN, scale: float = 1) -> str:
    if value is None:
        return "none"
    context = decimal.Context(prec=4, rounding=rounding)
    return f"{float(context.create_decimal(value * scale)):g}"


def format_lower_bound(value: float | None, scale: float = 1) -> str:
    """Rounds down, so that formatting cannot raise a lower bound."""
    return format_number(value, decimal.ROUND_FLOOR, scale)


def format_upper_bound(value: float | None, scale: float = 1) -> str:
    return format_number(value, decimal.ROUND_CEILING, scale)


def get_unit_name(config: dict[str, Any]) -> str:
    return "raw units" if config["sigma_unit"] == "raw" else "standard deviations"


def get_value_label(config: dict[str, Any]) -> str:
    if config["discount"] == 1:
        return "per episode"
    return "(scaled)" if config["horizon"] else "per step"


def _describe_agent(result: Result, row: BoundRow) -> str:
    policy = "the policy" if len(result["ranking"]) == 1 else str(result["policy"])
    policy += " with its denoiser" * bool(result["denoiser"])
    if ESTIMATORS[result["method"]].averages_scores:
        return f"{policy}, with its scores averaged over noise of sigma {row['sigma']:g},"
    if not any(row["noise_std"]):
        return f"{policy}, unsmoothed,"
    scaling = " times sigma_per_dimension" * bool(result["config"]["sigma_per_dimension"])
    return f"{policy}, run with Gaussian observation noise of sigma {row['sigma']:g}{scaling},"


def _describe_guarantee(result: Result, value: float) -> str:
    config, lower = result["config"], format_lower_bound(value)
    level = (config["quantiles"] or [0.5])[0]
    guarantee = f"earns at least {lower} {get_value_label(config)}"
    if config["horizon"] and config["discount"] < 1:  # the value is then not a per-step average
        discounted_return = format_lower_bound(value, 1 / (1 - config["discount"]))
        guarantee = f"earns a discounted return of at least {discounted_return}"
    return {
        "action": f"keeps its action in a fraction {lower} of the states of 10 clean episodes",
        "episode": f"{guarantee} in the episode with seed {config['seed']}",
        "quantile": f"{guarantee} with probability {1 - level:g} or more",
    }.get(ESTIMATORS[result["method"]].claim, f"{guarantee} on average")


def format_claim(result: Result) -> str:
    config, row = result["config"], select_claimed_row(result["certificates"])
    if row["lower"] is None:
        return f"Nothing is certified: {row['reason']}."
    size = f"{config['norm']} size up to {row['radius']:g}"
    threat = f"under any observation attack of {size} at every step"
    if config["budget"] == "total":
        threat = f"under any observation attack of {size} in total (root sum of squares over steps)"
    if trusted := result["trusted_dimensions"]:
        threat += f" that leaves the trusted dimensions ({', '.join(map(str, trusted))}) untouched"
    limit = f"the first {config['horizon']} steps" if config["horizon"] else "no time limit"
    units = f"; sizes in {get_unit_name(config)}" if any(row["noise_std"]) else ""
    return (
        f"With {100 * config['confidence']:.10g}% confidence ({result['guarantee']}), "
        f"{_describe_agent(result, row)} {_describe_guarantee(result, row['lower'])} "
        f"{threat if row['radius'] else 'without an attack'} "
        f"(discount {config['discount']:g}, {limit}{units})."
    )


def list_assumptions(result: Result) -> list[str]:
    runs, config = (result, *result["second_opinions"]), result["config"]
    return list(dict.fromkeys(x for run in runs for x in _list_run_assumptions(run, config)))


def _list_run_assumptions(result: Run, config: dict[str, Any]) -> list[str]:
    floor, ceiling = map(format_number, result["value_range"])
    origin = "the dataset" if result["functions"] else "the rollouts"
    source = f"read from {origin}" if config["reward_range"] is None else "stated"
    termination = "0 after a termination included" if config["can_terminate"] else "no terminations"
    quantity = "values" if config["horizon"] else "rewards"
    rewards = f"{quantity} lie from {floor} to {ceiling} ({source}; {termination})"
    if result["functions"] is None:
        return ["deployment has the simulator's dynamics and start states", rewards]
    starts = "starts from the given states" if result["has_given_starts"] else "start states"
    statements = [
        "the dataset holds independent episodes of true, unperturbed states",
        "the observation is a Markov state, and the behaviour policy used nothing else",
        f"deployment has the dataset's dynamics and {starts}",
        "the policy was neither trained nor chosen on these episodes",
        rewards,
    ]
    if ESTIMATORS[result["method"]].needs == "probabilities":
        statements.append("the dataset's behaviour probabilities are correct")
    elif result["functions"] in ("model", "neural"):
        statements.append(
            "the margins cover the learned model's error, which was measured on other tasks and "
            "is not proved"
        )
    return statements


def _tabulate_bounds(result: Result) -> str:
    config, clean = result["config"], result["clean"]
    is_fraction = ESTIMATORS[result["method"]].claim == "action"
    has_return = config["discount"] < 1 and not is_fraction

    def format_line(label: str, value: Any, formatter: Any = format_number, note: str = "") -> Any:
        discounted = formatter(value, scale=1 / (1 - config["discount"])) if has_return else ""
        return label, formatter(value), discounted, note

    def format_status(row: BoundRow) -> str:
        if row["status"] != "ok":
            estimate = row.get("estimate") if "radius" in row else None
            suffix = f" (estimate {format_number(estimate)})" * (estimate is not None)
            return row["status"].replace("_", " ") + suffix
        has_several_sigmas = len(result["runs"]) > len(result["ranking"]) and "sigma" in row
        return f"at sigma {row['sigma']:g}" if has_several_sigmas else ""

    heading = "fraction" if is_fraction else get_value_label(config)
    lines = [("", heading, "discounted return" * has_return, "")]
    if result["functions"]:
        lines += [
            format_line("Behaviour policy's value", result["log_value"]),
            format_line("No attack: estimate", clean["estimate"], note=format_status(clean)),
            format_line("No attack: lower bound", clean["lower"], format_lower_bound),
            format_line("No attack: upper bound", clean["upper"], format_upper_bound),
        ]
    elif clean["estimate"] is not None:
        lines.append(format_line("No attack: simulated mean", clean["estimate"]))
    for row in result["certificates"]:
        label = f"Certified at radius {row['radius']:g}"
        lines.append(format_line(label, row["lower"], format_lower_bound, format_status(row)))
    return _format_table(lines, label_columns=(0, 3))


def _tabulate_by_radius(title: str, radii: list[float], rows: dict[str, list[str]]) -> str:
    return format_columns({title: [f"{radius:g}" for radius in radii], **rows})


def format_columns(rows: dict[str, list[str]]) -> str:
    """Formats a table with the row labels last, because a policy's path may be long."""
    column_count = max(map(len, rows.values()))
    return _format_table([(*cells, label) for label, cells in rows.items()], (column_count,))


def _format_table(rows: Sequence[Sequence[str]], label_columns: tuple[int, ...]) -> str:
    """Right-aligns all but the `label_columns`. Cells are plain text, never markup."""
    table = Table.grid(padding=(0, 3))
    for index in range(len(rows[0])):
        table.add_column(justify="left" if index in label_columns else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(
        file=(output := io.StringIO()), width=10_000, force_jupyter=False, force_terminal=False
    ).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _format_interval(row: BoundRow) -> list[str]:
    bounds = format_lower_bound(row["lower"]), format_upper_bound(row["upper"])
    return [format_number(row["estimate"]), *bounds]


def _tabulate_methods(result: Result) -> str:
    index = result["certificates"].index(row := select_claimed_row(result["certificates"]))
    rows = {"method": [*INTERVAL_HEADINGS, f"at {row['radius']:g}", "effective"]}
    for run in (result, *result["second_opinions"]):
        bound = run["certificates"][index]
        note = f" ({bound['status'].replace('_', ' ')})" * (bound["status"] != "ok")
        method = ESTIMATORS[run["method"]]
        note = (
            CLAIM_QUALIFIERS[method.claim] + ", without the noise" * (not method.is_smoothed) + note
        )
        label = run["method"] + note
        cells = format_lower_bound(bound["lower"]), format_number(run["effective_episodes"])
        rows[label] = [*_format_interval(run["clean"]), *cells]
    return format_columns(rows)


def _tabulate_comparisons(result: Result) -> str:
    ranks = {run["policy"]: rank for rank, run in enumerate(result["ranking"], 1)}
    rows = {"difference between policies, with no attack": INTERVAL_HEADINGS}
    row: Any
    for row in result["comparisons"]:
        first, second = (ranks[policy] for policy in row["policies"])
        verdict = f"{ranks[row['better']]} is better" if row["better"] else "cannot tell"
        rows[f"{first} minus {second}: {verdict}"] = _format_interval(row)
    return format_columns(rows)


def describe_model_errors(errors: dict[str, Any]) -> str:
    measured = ((steps, error) for steps, error in errors["state"].items() if error is not None)
    by_horizon = ", ".join(f"{error:.2g} after {steps}" for steps, error in measured)
    state = f"the state's error is {by_horizon} step(s), and " * bool(by_horizon)
    reward = f"the reward's error is {errors['reward'] or 0:.2g}"
    return f"On held-out episodes, in standard deviations, {state}{reward}."


def format_other_tables(result: Result) -> list[str]:
    def format_cells(rows: list[BoundRow]) -> list[str]:
        return [format_lower_bound(row["lower"]) for row in rows]

    radii = [row["radius"] for row in result["certificates"]]
    tables = []
    if result["second_opinions"]:
        tables.append(_tabulate_methods(result))
    if result["others"]:
        rows = {name: format_cells(rows) for name, rows in result["others"].items()}
        tables.append(
            _tabulate_by_radius("radius; lower bounds, each valid separately", radii, rows)
        )
    if len(result["ranking"]) > 1:
        ranked = enumerate(result["ranking"], 1)
        rows = {f"{i}. {row['policy']}": format_cells(row["certificates"]) for i, row in ranked}
        tables.append(_tabulate_by_radius("radius; policies by their lower bounds", radii, rows))
        tables.append(_tabulate_comparisons(result))
    if deductions := list_deductions(result):
        radius = select_claimed_row(result["certificates"])["radius"]
        rows = {deduction.label: [format_number(deduction.amount)] for deduction in deductions}
        heading = {f"at radius {radius:g}, largest first": ["deduction"]}
        tables.append(format_columns(heading | rows))
    return tables


def _describe_largest_radius(requirement: dict[str, Any]) -> str:
    value, radius = requirement["value"], requirement["largest_radius"]
    if radius is None:
        return f"A value of {value:g} is certified at no radius."
    return f"The largest radius tried at which a value of {value:g} is certified is {radius:g}."


def describe_unmet_requirement(result: Result) -> str | None:
    requirement = result["requirement"]
    if requirement is None or requirement["met"]:
        return None
    return "A value of {value:g} is not certified at radius {radius:g}.".format_map(requirement)


def list_notes(result: Result) -> list[str]:
    rows = result["certificates"]
    messages = []
    if any(row["lower"] is not None for row in rows):
        withheld = dict.fromkeys(row["reason"] for row in rows if row["lower"] is None)
        messages += [f"Other radii are not certified: {reason}." for reason in withheld]
    if (run_count := len(result["runs"])) > 1:
        messages.append(f"The failure probability is split over the {run_count} choices tried.")
    if result["second_opinions"]:
        messages.append(
            f"The claim is {result['method']}'s; selecting the best method afterwards would lower "
            "the confidence. 'effective' is a method's effective sample size, in episodes."
        )
    if error := result["reward_model_error"]:
        messages.append(
            "These values are of a linear model's rewards, and bound nothing about the true ones. "
            f"On held-out episodes its error is {format_number(error['root_mean_square'])} (root "
            f"mean square) and at most {format_number(error['largest'])}; the rewards' standard "
            f"deviation is {format_number(error['reward_std'])}."
        )
    if result["requirement"]:
        messages.append(_describe_largest_radius(result["requirement"]))
    if (time_limit := result["time_limit"]) and not result["config"]["horizon"]:
        messages.append(
            f"The dataset's episodes stop at {time_limit} steps. To certify the return of such an "
            f"episode, add --config.horizon={time_limit} --config.discount=1"
            + " --config.method=nested" * ("horizon" not in ESTIMATORS[result["method"]].options)
            + "."
        )
    if deductions := list_deductions(result):
        messages.append(f"To reduce the largest deduction, {deductions[0].advice}.")
    for row in rows:
        if row["status"] in ("unsupported", "needs_reward_range"):
            messages.append(_describe_exits(result, row))
            break
    if errors := result.get("model_errors"):
        messages.append(describe_model_errors(errors))
    return messages


def _describe_exits(result: Result, row: BoundRow) -> str:
    diagnostics = row.get("diagnostics") or result["diagnostics"]
    fractions = {name: value or 0 for name, value in diagnostics.items()}
    text = (
        f"At radius {row['radius']:g}, the dataset lacks about "
        f"{max(fractions['unsupported_share'], fractions['unfamiliar_share']):.2%} of the policy's "
        f"actions; the discounted probability of reaching one is {fractions['exit_chance']:.1%}."
    )
    if row["status"] == "needs_reward_range":
        return (
            f"{text} For held-out episodes it is {fractions['held_out_exit_chance']:.1%}. "
            "Add --config.reward_range='(LOWEST,HIGHEST)', with the range of possible rewards."
        )
    limits = f"{MAX_UNSUPPORTED_FRACTION:.0%} and " * (result["functions"] == "neural")
    return (
        f"{text} Above {limits}{MAX_EXIT_PROBABILITY:.0%}, the estimate is unreliable too. With a "
        "simulator, experiments.collect can collect a broader dataset."
    )


def render_result(result: Result) -> str:
    paragraphs = [result["claim"], *list_notes(result)]
    if any(row["lower"] is not None for row in (result["clean"], *result["certificates"])):
        paragraphs.append(f"This assumes that {'; '.join(result['assumptions'])}.")
    tables = ["\n" + _tabulate_bounds(result), *format_other_tables(result)]
    return "\n\n".join([*tables, *(textwrap.fill(paragraph, 100) for paragraph in paragraphs)])


def render_audit(result: dict[str, Any]) -> str:
    dataset_count = len(result["logs"])
    rows = {}
    for name, values in result["attacks"].items():
        rows[f"attack: {name}"] = [format_number(row["value"]) for row in values]
    label = f"{result['method']} certificate" + ", mean" * (dataset_count > 1)
    for name, values in {label: result["certificate"], **result["baselines"]}.items():
        rows[name] = [*map(format_lower_bound, values)]
    for name, values in result["scores"].items():
        rows[f"score: {name}"] = ["none" if score is None else f"{score:.1f}" for score in values]
    rows["datasets with a certificate"] = [f"{n}/{dataset_count}" for n in result["certified_logs"]]
    rows["coverage"] = [f"{fraction:.1%}" for fraction in result["coverage"]]
    verdict = result["failure"] or "No attack broke more certificates than the confidence allows."
    if not any(result["certified_logs"]):
        verdict = f"Nothing was certified: {result['logs'][0]['certificates'][0]['reason']}."
    legend = "A score puts a random policy at 0 and the strongest attack's value at 100."
    return f"\n{_tabulate_by_radius('radius', result['radii'], rows)}\n\n{legend}\n{verdict}"
