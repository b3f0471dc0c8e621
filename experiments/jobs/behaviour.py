"""Implements the command `experiments.behaviour`."""

from importlib.metadata import version
from typing import Any

import jax
from ml_collections import ConfigDict

from experiments.configs.behaviour import PRESETS, get_config
from experiments.runtime import outputs
from offline_agents import Environments, InputError, Policy, behaviour_mixture, rollout
from offline_agents.behaviour import stages
from offline_agents.behaviour.ppo import train_online
from offline_agents.files import write_json
from offline_agents.progress import report_progress


def run(config: ConfigDict) -> dict[str, Any]:
    files = {name: name + stages.SUFFIX for name in stages.STAGES}
    directory = outputs.choose_directory(config, "behaviour", stages.SUMMARY_FILE, *files.values())
    train_key, choice_key, measure_key = jax.random.split(jax.random.key(config.seed), 3)
    environments = Environments(config.env)
    if not environments.time_limit:
        raise InputError(f"{config.env} may never end an episode. Register it with a time limit.")
    train_envs = Environments(config.env, config.environments, config.training_time_limit)
    options = {name: config[name] for name in ("learning_rate", "discount", "trace_decay")}
    policies, step_counts = [], []
    with report_progress(f"Training PPO on {config.env}", config.steps) as progress:
        for policy, step_count in train_online(train_key, train_envs, config.steps, **options):
            policies.append(policy)
            step_counts.append(step_count)
            progress(step_count)

    def evaluate_policy(policy: Policy) -> dict[str, float]:
        rollouts = rollout(measure_key, policy, environments, episodes=config.episodes)
        returns = rollouts.episode_returns()
        return {"mean_return": returns.mean(), "std_return": returns.std(ddof=1)}

    with report_progress("Choosing the stages, then measuring them on other episodes"):
        stage_indices = stages.choose_stages(choice_key, policies, environments)
        random_policy = behaviour_mixture(None, environments, action_noise=[0])
        stage_returns = {"random": evaluate_policy(random_policy)}
        for name, index in stage_indices.items():
            stage_returns[name] = {"steps": step_counts[index], **evaluate_policy(policies[index])}
    for name, index in stage_indices.items():
        stages.save_stage(directory / files[name], policies[index], config.overwrite)
    summary = {
        "format_version": stages.FORMAT_VERSION,
        "env": config.env,
        "command": _format_command(config),
        "versions": {name: version(name) for name in ("gymnasium", "jax", "mujoco")},
        "episodes": config.episodes,
        "stages": stage_returns,
    }
    write_json(directory / stages.SUMMARY_FILE, summary, overwrite=config.overwrite)
    for name, row in stage_returns.items():
        print(f"{name:<8}{row['mean_return']:>10.1f} +/- {row['std_return']:.1f}")
    print(f"Wrote the policies to {directory}.")
    return summary


def _format_command(config: ConfigDict) -> str:
    preset = next((name for name in PRESETS if get_config(name).env == config.env), "custom")
    flags = [
        f" --config.{name}={value}"
        for name, value in config.items()
        if value != get_config(preset)[name] and name not in ("out", "overwrite")
    ]
    return f"python -m experiments.behaviour --config={preset}{''.join(flags)}"
