"""Writes a small checkpoint of every learner, a result for each, and their outputs.

It uses only documented names, so it runs under any release: `python write_samples.py DIRECTORY`.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np

import denoiser
import offline_agents as agents
from experiments import certify
from experiments.configs.certify import get_config

STEP_COUNT = 1003  # each run is interrupted at its first checkpoint, after 1,000 steps
SIZES = {"hidden": (4,), "batch_size": 8}
# Each learner, with the environment of its dataset.
AGENTS = {
    "bc": (agents.BC(**SIZES), "Pendulum-v1"),
    "bcq": (agents.BCQ(**SIZES, vae_hidden=(4,)), "Pendulum-v1"),
    "cql": (agents.CQL(**SIZES), "Pendulum-v1"),
    "diffusion_ql": (agents.DiffusionQL(**SIZES, diffusion_steps=2), "Pendulum-v1"),
    "rorl": (agents.RORL(**SIZES, critics=2), "Pendulum-v1"),
    "td3_bc": (agents.TD3BC(**SIZES, averaging_rate=1.0), "Pendulum-v1"),
    "adversarial": (agents.Adversarial(agents.TD3BC(**SIZES), steps=1), "Pendulum-v1"),
    "discrete_bc": (agents.DiscreteBC(**SIZES), "CartPole-v1"),
    "discrete_bcq": (agents.DiscreteBCQ(**SIZES), "CartPole-v1"),
    "discrete_cql": (agents.DiscreteCQL(**SIZES), "CartPole-v1"),
    "adversarial_bcq": (agents.Adversarial(agents.DiscreteBCQ(**SIZES), steps=1), "CartPole-v1"),
}
DENOISERS = {
    "tracker": (denoiser.Tracker(**SIZES), "Pendulum-v1"),
    "dmbp": (denoiser.DMBP(**SIZES, history=2, loss_steps=2, chains=2), "Pendulum-v1"),
    "memoryless": (denoiser.Memoryless(**SIZES), "Pendulum-v1"),
}


def compute_outputs(name, directory, dataset):
    """A denoiser's states, or an agent's actions or scores and its Q-values, on a few rows."""
    key, observations, actions = jax.random.key(0), dataset.observation[:4], dataset.action[:4]
    if name in DENOISERS:
        model = denoiser.load_denoiser(directory)
        return denoiser.clean_log(key, model, observations, actions, noise=0.1)
    policy, critic = agents.load_policy(directory), agents.load_critic(directory)

    def evaluate_row(observation, action):
        is_discrete = dataset.num_actions
        output = policy.scores(observation) if is_discrete else policy.act(key, (), observation)[0]
        return jax.numpy.append(output, critic(observation, action) if critic else 0)

    return jax.jit(jax.vmap(evaluate_row))(observations, actions)


def interrupt_training(step):
    raise KeyboardInterrupt


def write_result(name, **fields):
    config = get_config("custom")
    config.update(method="policy_smoothing", episodes=20, horizon=5, discount=1.0, radii=(0,))
    config.update(out="temporary", **fields)
    certify.run(config)
    text = Path("temporary/result.json").read_text()
    text = text.replace(f"{Path.cwd()}/", "").replace(f"{Path.cwd().parent}/", "../")
    Path(f"result-{name}.json").write_text(json.dumps(json.loads(text)) + "\n")
    shutil.rmtree("temporary")


def write_samples():
    for env in ("Pendulum-v1", "CartPole-v1"):
        environments = agents.Environments(env, time_limit=12)
        policy = agents.behaviour_mixture(None, environments, action_noise=[0])
        dataset = agents.rollout(jax.random.key(0), policy, environments, episodes=10)
        agents.save_dataset(f"{env}.hdf5", dataset)
    outputs = {}
    for name, (learner, env) in (AGENTS | DENOISERS).items():
        dataset = agents.load_dataset(f"{env}.hdf5", at_time_limit="terminated")
        with contextlib.suppress(KeyboardInterrupt):
            agents.train(learner, dataset, name, steps=STEP_COUNT, progress=interrupt_training)
        outputs[name] = np.asarray(compute_outputs(name, name, dataset)).tolist()
        parts = {"policy": name} if name in AGENTS else {"policy": "bc", "denoiser": name}
        write_result(name, env=env, **parts)
        if name == "td3_bc":
            agents.train(learner, dataset, shutil.copytree(name, "temporary"), steps=STEP_COUNT)
            outputs["td3_bc finished"] = compute_outputs(name, "temporary", dataset).tolist()
            shutil.rmtree("temporary")
    write_result("named", policy="pendulum-expert", env="Pendulum-v1")
    bounds = {"action_low": (-2.0,), "action_high": (2.0,), "observation_clip": 5.0}
    write_result("onnx", policy="../linear.onnx", env="Pendulum-v1", **bounds)
    Path("outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write_samples()
