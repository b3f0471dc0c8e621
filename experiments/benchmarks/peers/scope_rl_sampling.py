"""Times scope-rl's self-normalised per-decision importance sampling.

Prints the seconds to sample the policy's probabilities, the estimator's seconds, and its estimate.
Arguments: the dataset, the draws per transition, sigma and the controller's gains.
"""

import sys
import time

import h5py
import numpy as np
from scope_rl.ope.discrete import SelfNormalizedPDIS

draw_count = int(sys.argv[2])
sigma, *gains = np.array(sys.argv[3:], np.float32)
with h5py.File(sys.argv[1]) as file:
    observations, actions, rewards = (file[x][()] for x in ("observations", "actions", "rewards"))
    is_last = file["terminals"][()] | file["timeouts"][()]
    log_probabilities = file["infos/action_log_probs"][()]

start_time, rng = time.perf_counter(), np.random.default_rng(0)
probabilities = []
for rows in np.array_split(observations, len(observations) // 16):
    noise = rng.standard_normal((len(rows), draw_count, observations.shape[1]), np.float32)
    probabilities.extend(((rows[:, None] + sigma * noise) @ np.array(gains) > 0).mean(axis=1))
sampled_time = time.perf_counter()

episode = np.cumsum(is_last) - is_last
step = np.arange(len(is_last)) - np.flatnonzero(np.append(True, is_last[:-1]))[episode]


def pad_episodes(values: np.ndarray, fill_value: float) -> np.ndarray:
    """Pads every episode to the same length, as scope-rl requires."""
    table = np.full((episode.max() + 1, step.max() + 1), fill_value, values.dtype)
    table[episode, step] = values
    return table.ravel()


right_probability = pad_episodes(np.array(probabilities), 0.5)
inputs = {
    "step_per_trajectory": int(step.max()) + 1,
    "action": pad_episodes(actions, 0),
    "reward": pad_episodes(rewards.astype(float), 0),
    "pscore": pad_episodes(np.exp(log_probabilities.astype(float)), 0.5),
    "evaluation_policy_action_dist": np.c_[1 - right_probability, right_probability],
    "gamma": 0.99,
}
interval = SelfNormalizedPDIS().estimate_interval(**inputs, ci="ttest")
print(sampled_time - start_time, time.perf_counter() - sampled_time, 0.01 * interval["mean"])
