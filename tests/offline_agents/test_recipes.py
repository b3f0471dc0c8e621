"""Runs the export recipes of docs/data.md under PEER_PYTHON, which has the exporting libraries."""

import os
import re
import subprocess

import pytest

from offline_agents import load_policy
from tests.fixtures import ROOT

EXPORT_SCRIPT = """
import d3rlpy
import stable_baselines3 as sb3

rng = np.random.default_rng(0)
for name, env, size in [("PPO", "CartPole-v1", 4), ("DQN", "CartPole-v1", 4)] + [
    (name, "Pendulum-v1", 3) for name in ("A2C", "SAC", "TD3")
]:
    export_sb3(getattr(sb3, name)("MlpPolicy", env), np.float32(rng.normal(size=(32, size))), name)

states = np.float32(rng.normal(size=(100, 3)))
for name in ("TD3PlusBC", "CQL", "DiscreteCQL", "DiscreteBCQ"):
    actions = rng.integers(0, 3, 100) if "Discrete" in name else rng.uniform(-1, 1, (100, 1))
    for activation in ("swish", "gelu"):
        layers = d3rlpy.models.VectorEncoderFactory(
            [8, 8], activation, activation == "gelu", dropout_rate=0.1, use_layer_norm=True
        )
        field = "encoder_factory" if "Discrete" in name else "actor_encoder_factory"
        algo = getattr(d3rlpy.algos, f"{name}Config")(**{field: layers}).create()
        dataset = d3rlpy.dataset.MDPDataset(states, actions, states[:, 0], np.ones(100))
        algo.build_with_dataset(dataset)
        export_d3rlpy(algo, states, f"{name}-{activation}")
"""


@pytest.mark.slow
@pytest.mark.skipif("PEER_PYTHON" not in os.environ, reason="PEER_PYTHON is not set")
def test_export_recipes_give_loadable_policies(tmp_path):
    text = (ROOT / "docs/data.md").read_text(encoding="utf-8")
    script = "\n".join([*re.findall(r"```python\n(.*?)```", text, re.DOTALL), EXPORT_SCRIPT])
    subprocess.run([os.environ["PEER_PYTHON"], "-I", "-c", script], cwd=tmp_path, check=True)
    graphs = list(tmp_path.glob("*.onnx"))
    assert len(graphs) == 13
    for graph in graphs:
        bounds = (-2, 2) if graph.stem in ("A2C", "SAC", "TD3") else None
        load_policy(graph, action_bounds=bounds, check=graph.with_suffix(".npz"))
