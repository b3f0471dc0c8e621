"""Prints the milliseconds of a d3rlpy update. It runs standalone, in an environment with d3rlpy.

Arguments: the agent, the update count and the repeat count. Sizes match our `published` settings.
"""

import sys
import time

import d3rlpy
import numpy as np
from d3rlpy import algos
from d3rlpy.models import VectorEncoderFactory as Layers

name, steps, repeats = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
encoder, bcq_encoder, vae_encoder = Layers([256, 256]), Layers([400, 300]), Layers([750, 750])
shared = {"actor_encoder_factory": encoder, "critic_encoder_factory": encoder, "batch_size": 256}
config = {
    "bc": algos.BCConfig(encoder_factory=encoder, batch_size=256),
    "td3_bc": algos.TD3PlusBCConfig(**shared),
    "cql": algos.CQLConfig(**shared, n_action_samples=10, alpha_learning_rate=0.0),
    "bcq": algos.BCQConfig(
        actor_encoder_factory=bcq_encoder,
        critic_encoder_factory=bcq_encoder,
        imitator_encoder_factory=vae_encoder,
        batch_size=256,
        n_action_samples=10,
    ),
    "discrete_cql": algos.DiscreteCQLConfig(encoder_factory=encoder, batch_size=64),
    "discrete_bcq": algos.DiscreteBCQConfig(encoder_factory=encoder, batch_size=64),
}[name]
rng, size = np.random.default_rng(0), 20_000
actions = rng.integers(0, 2, size) if "discrete" in name else rng.uniform(-1, 1, (size, 3))
observations = rng.normal(size=(size, 11))
rewards = rng.normal(size=size)
dataset = d3rlpy.dataset.MDPDataset(observations, actions, rewards, np.arange(size) % 100 == 99)
agent = config.create(device="cpu:0")
agent.build_with_dataset(dataset)
times = []
for _ in range(1 + repeats):
    start_time = time.perf_counter()
    for _ in range(steps):
        agent.update(dataset.sample_transition_batch(config.batch_size))
    times.append(1000 * (time.perf_counter() - start_time) / steps)
print(np.median(times[1:]))
