"""Prints the seconds until d3rlpy's FQE is first within a tolerance of the truth, and its error.

Arguments: the dataset, a seed, the true value, the tolerance, sigma and the controller's gains. It
uses our network, batch size and learning rate, and stops by checking the truth, which favours it.
"""

import sys
import time
import types

import d3rlpy
import h5py
import numpy as np
import torch

TIMEOUT_SECONDS, EVALUATION_INTERVAL = 60, 250
d3rlpy.seed(int(sys.argv[2]))
truth, tolerance, sigma, *gains = map(float, sys.argv[3:])
with h5py.File(sys.argv[1]) as file:
    columns = [file[x][()] for x in ("observations", "actions", "rewards", "terminals", "timeouts")]
dataset = d3rlpy.dataset.MDPDataset(*columns)
start_states = np.stack([episode.observations[0] for episode in dataset.episodes])
start_states = start_states.repeat(16, axis=0)
scaler = d3rlpy.preprocessing.StandardObservationScaler()


def act(states: torch.Tensor) -> torch.Tensor:
    return ((states + sigma * torch.randn_like(states)) @ torch.tensor(gains) > 0).long()


policy = types.SimpleNamespace(predict_best_action=lambda x: act(scaler.reverse_transform(x)))
config = d3rlpy.ope.FQEConfig(
    encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
    observation_scaler=scaler,
    batch_size=256,
    learning_rate=3e-3,
    target_update_interval=10,
)
fqe = d3rlpy.ope.DiscreteFQE(types.SimpleNamespace(impl=policy), config, device="cpu:0")
scaler.fit_with_transition_picker(dataset.episodes, dataset.transition_picker)
fqe.build_with_dataset(dataset)
start_time, error = time.perf_counter(), np.inf
while error > tolerance and time.perf_counter() - start_time < TIMEOUT_SECONDS:
    for _ in range(EVALUATION_INTERVAL):
        fqe.update(dataset.sample_transition_batch(config.batch_size))
    values = fqe.predict_value(start_states, act(torch.tensor(start_states)).numpy())
    error = abs(0.01 * values.mean() / truth - 1)
print(time.perf_counter() - start_time, error)
