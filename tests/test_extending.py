"""Each type of component is added to a copy of the source with one new file and one line."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.fixtures import PACKAGES, ROOT

AGENT = """
from offline_agents.agents.bc import DiscreteBC

class Scaled(DiscreteBC):
    weight: float = 1.0

    def compute_loss(self, actor, batch):
        return self.weight * super().compute_loss(actor, batch)
"""
ATTACK = """
from offline_agents.attacks import Scaled

class Bias(Scaled):
    def __call__(self, key, policy, memory, observation):
        return self.shift(observation, 1.0)
"""
READER = """
import json

from offline_agents.datasets.readers.columns import parse_columns

def recognises(path):
    return path.suffix == ".json"

def read(context):
    return parse_columns(context, json.loads(context.path.read_bytes()))
"""
ESTIMATOR = """
from certify import fqe

def lowered_fqe(key, policy, dataset, *, slack, **options):
    interval = fqe(key, policy, dataset, **options)
    return interval.replace(lower=interval.lower - slack)
"""
METHOD_ENTRY = '"lowered": Method("lowered:lowered_fqe", {"slack": 0.5})'
COMPONENTS = {
    "AGENTS": ("offline_agents/agents/scaled.py", AGENT, 'discrete_scaled="scaled:Scaled"'),
    "ATTACKS": ("offline_agents/bias.py", ATTACK, 'bias="bias:Bias"'),
    "READERS": ("offline_agents/datasets/readers/json_file.py", READER, 'json="json_file"'),
    "ESTIMATORS": ("certify/lowered.py", ESTIMATOR, METHOD_ENTRY),
}
COMMANDS = """
import pytest
from experiments import certify, evaluate, train

def run(module, preset, *fields):
    module.command.main([f"--config={preset}", *(f"--config.{field}" for field in fields)])

dataset = "dataset=dataset.json"
run(train, "scaled", dataset, "agent.weight=2", "steps=200", "train_share=0.5", "out=agent")
inputs = dataset, "policy=agent", "discount=0", "slack=0.25"
run(certify, "custom", *inputs, "method=lowered,fqe", "out=bound")
with pytest.raises(SystemExit, match="slack=0.25 does not apply to the method fqe"):
    run(certify, "custom", *inputs, "method=fqe")
run(evaluate, "cartpole", "policy=cartpole-expert", "attack=bias", "scale=1", "out=evaluation")
"""


def test_commands_use_a_new_agent_attack_reader_and_estimator(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    for registry_name, (file, source, line) in COMPONENTS.items():
        (tmp_path / file).write_text(source)
        registry = tmp_path / file.partition("/")[0] / "registry.py"
        lines = registry.read_text(encoding="utf-8").splitlines()
        start = next(i for i, text in enumerate(lines) if text.startswith(f"{registry_name} = "))
        lines.insert(start + 1 + ("Registry" in lines[start]), f"    {line},")
        registry.write_text("\n".join(lines), encoding="utf-8")
    uniforms = np.random.default_rng(0).random(2000)
    actions = 1 * (uniforms < 0.8)
    rewards = actions + uniforms / 100  # all episodes differ
    columns = {"actions": actions.tolist(), "rewards": rewards.tolist(), "timeouts": [0] * 2000}
    columns |= dict.fromkeys(("observations", "terminals"), [1] * 2000)
    (tmp_path / "dataset.json").write_text(json.dumps(columns))

    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", COMMANDS], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    settings, bound, evaluation = (
        json.loads((tmp_path / file).read_bytes())
        for file in ("agent/settings.json", "bound/result.json", "evaluation/result.json")
    )
    assert settings["hyperparameters"]["weight"] == 2
    fqe_lower = bound["second_opinions"][0]["clean"]["lower"]
    assert bound["certificates"][0]["lower"] == pytest.approx(fqe_lower - 0.25) and fqe_lower > 0.9
    assert evaluation["mean_return"] < 50
