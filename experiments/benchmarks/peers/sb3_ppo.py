"""Prints the seconds that Stable-Baselines3's PPO takes for a given step count, at our settings."""

import sys
import time

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

model = PPO("MlpPolicy", make_vec_env("Hopper-v5", 32), n_steps=128, batch_size=256, device="cpu")
start_time = time.perf_counter()
model.learn(int(sys.argv[1]))
print(time.perf_counter() - start_time)
