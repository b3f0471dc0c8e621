"""Diffusion Model-Based Predictor (Yang and Xu, ICLR 2024), as the authors' slides define it.

It is a DDPM of the state in raw units, conditioned on the last action and the last N state
estimates. States are centred on the dataset's mean. Level k is the result of k diffusion steps, and
the step with index k lies between levels k and k + 1.
"""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from denoiser.base import Denoiser
from denoiser.learner import DenoiserLearner
from denoiser.networks import MLPPredictor, UNetPredictor
from offline_agents import Dataset
from offline_agents.diffusion import NoiseSchedule
from offline_agents.normalisation import TransitionEncoder
from offline_agents.training import static_field

STEP_COUNT = 100  # of the diffusion process
PASS_COUNT = 2  # of infilling, at each step


def make_schedule() -> NoiseSchedule:
    """Returns βᵢ = exp(−24.552/(i + 3.0651) − 3.1702), for i from 1 to 100."""
    return NoiseSchedule(jnp.exp(-24.552 / (jnp.arange(1, STEP_COUNT + 1) + 3.0651) - 3.1702))


def compute_sigmas() -> Array:
    """Returns σₖ for k from 0: the standard deviation, in raw units, of the noise at level k."""
    return jnp.append(0, jnp.sqrt(1 / make_schedule().alpha_bars - 1))


class History(struct.PyTreeNode):
    states: Array  # [N, observation_size], oldest first; initially the dataset's mean start state
    action: Array  # encoded; initially 0

    def append_state(self, state: Array) -> "History":
        return self.replace(states=jnp.vstack([self.states[1:], state]))


class DiffusionDenoiser(Denoiser):
    params: Any
    initial_history: History
    network: nn.Module = struct.field(pytree_node=False)
    chains: int = struct.field(pytree_node=False)
    standardise: bool = struct.field(pytree_node=False)

    def initial_belief(self) -> History:
        return self.initial_history

    def predict_noise(self, noisy: Array, history: History, step: Array) -> Array:
        """Returns ε_θ. With `standardise`, the network corrects the optimum for Gaussian states."""
        if not self.standardise:
            output = self.network.apply(self.params, noisy, history.action, history.states, step)
            return jnp.asarray(output)
        sigma, state_std = compute_sigmas()[step + 1], self.encoder.states.scale
        total_std = jnp.hypot(state_std, sigma)
        observation = noisy * jnp.hypot(1, sigma)
        inputs = observation / total_std, history.action, history.states / total_std, step
        correction = jnp.asarray(self.network.apply(self.params, *inputs))
        return (sigma * observation / total_std + state_std * correction) / total_std

    def _reverse_step(self, noisy: Array, history: History, step: Array, noise: Array) -> Array:
        clean = make_schedule().remove_noise(noisy, step, self.predict_noise(noisy, history, step))
        return make_schedule().reverse_step(noisy, clean, step, noise)

    def _infill(
        self, key: Array, history: History, observation: Array, end_level: Array, is_observed: Array
    ) -> Array:
        """Samples the missing values by a reverse chain from the last level to `end_level`."""
        sigmas, betas = compute_sigmas(), make_schedule().betas

        def diffuse_to(level: Array, noise: Array) -> Array:
            added_std = jnp.sqrt(jnp.maximum(sigmas[level] ** 2 - sigmas[end_level] ** 2, 0))
            return (observation + added_std * noise) / jnp.hypot(1, sigmas[level])

        def run_pass(index: Array, noisy: Array) -> Array:
            step = STEP_COUNT - 1 - index // PASS_COUNT
            noises = jax.random.normal(jax.random.fold_in(key, index + 1), (3, len(noisy)))
            denoised = self._reverse_step(noisy, history, step, noises[0])
            denoised = jnp.where(is_observed, diffuse_to(step, noises[1]), denoised)
            renoised = jnp.sqrt(1 - betas[step]) * denoised + jnp.sqrt(betas[step]) * noises[2]
            return jnp.where(index % PASS_COUNT == PASS_COUNT - 1, denoised, renoised)

        noise = jax.random.normal(jax.random.fold_in(key, 0), observation.shape)
        noisy = diffuse_to(jnp.array(STEP_COUNT), noise)
        total_pass_count = jnp.where(is_observed.all(), 0, PASS_COUNT * (STEP_COUNT - end_level))
        return jax.lax.fori_loop(0, total_pass_count, run_pass, noisy)

    def recover(
        self, key: Array, belief: History, observation: Array, noise: Array | None
    ) -> tuple[Array, History]:
        """Averages `chains` reverse chains from the level k whose σₖ is nearest to `noise`."""
        assert noise is not None
        is_observed, sigmas = jnp.isfinite(observation), compute_sigmas()
        centred = jnp.where(is_observed, observation - self.encoder.states.mean, 0)
        level = jnp.abs(sigmas - jnp.sqrt(jnp.mean(noise**2))).argmin()

        def run_chain(key: Array) -> Array:
            infill_key, chain_key = jax.random.split(key)
            # The loop's dynamic length makes it free if nothing is missing, but not differentiable.
            model, inputs = jax.lax.stop_gradient((self, (belief, centred, level)))
            infilled = model._infill(infill_key, *inputs, is_observed)

            def run_step(noisy: Array, step: Array) -> tuple[Array, None]:
                def denoise(noisy: Array) -> Array:
                    noise = jax.random.normal(jax.random.fold_in(chain_key, step), noisy.shape)
                    return self._reverse_step(noisy, belief, step, noise)

                return jax.lax.cond(step < level, denoise, lambda noisy: noisy, noisy), None

            noisy = jnp.where(is_observed, centred / jnp.hypot(1, sigmas[level]), infilled)
            return jax.lax.scan(run_step, noisy, jnp.arange(STEP_COUNT), reverse=True)[0]

        state = jax.vmap(run_chain)(jax.random.split(key, self.chains)).mean(axis=0)
        return state + self.encoder.states.mean, belief.append_state(state)

    def advance(self, belief: History, action: Array) -> History:
        return belief.replace(action=self.encoder.encode_action(action))


class DMBP(DenoiserLearner):
    """Trains the diffusion denoiser of Yang and Xu (ICLR 2024), which requires a known noise level.

    Loss: Σₘ ‖ε_θ(√ᾱᵢ·sₘ + √(1 − ᾱᵢ)·εₘ, aₘ₋₁, historyₘ, i) − εₘ‖², over M consecutive states.
    The first history holds true states. Each later one ends with the reconstructions of the earlier
    noisy states, and the gradient flows through them.

    Attributes:
        history: The number N of earlier states that the network is conditioned on.
        loss_steps: The number M of consecutive states in the loss.
        highest_step: The diffusion step i is uniform on 1 to `highest_step` in training. A value of
            10 denoises better, but cannot infill missing values.
        chains: The number of reverse chains that an estimate averages.
        unet: Whether to use the authors' U-Net in place of an MLP.
        standardise_observations: Whether to standardise the network's inputs and output.
    """

    NAME = "dmbp"

    batch_size: int = static_field(64)
    history: int = static_field(4)
    loss_steps: int = static_field(6)
    highest_step: int = static_field(STEP_COUNT)
    chains: int = static_field(8)
    unet: bool = static_field(False)
    standardise_observations: bool = static_field(True)

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        """Returns the learner with the hyperparameters of the method's authors.

        Args:
            dataset_name: A name such as "hopper-medium". `loss_steps` depends on it.
        """
        has_prefix = dataset_name.startswith
        loss_steps = 2 if has_prefix("halfcheetah") else 4 if has_prefix("walker2d") else 6
        learner = cls(hidden=(512, 512, 512), steps=300_000, loss_steps=loss_steps, chains=50)
        learner = learner.replace(muon=False, learning_rate=3e-4, averaging_rate=0.001)
        return learner.replace(unet=True, standardise_observations=False)

    @property
    def window_length(self) -> int:
        return self.history + self.loss_steps

    def init_denoiser(self, key: Array, dataset: Dataset) -> DiffusionDenoiser:
        encoder = TransitionEncoder.fit(dataset, is_robust=False)
        start_state = dataset.observation[dataset.episode_start].mean(axis=0) - encoder.states.mean
        zero_action = 0 * encoder.encode_action(dataset.action[0])
        history = History(jnp.tile(start_state, (self.history, 1)), zero_action)
        network = (UNetPredictor if self.unet else MLPPredictor)(self.hidden)
        params = network.init(key, start_state, history.action, history.states, jnp.array(0))
        return DiffusionDenoiser(
            encoder, params, history, network, self.chains, self.standardise_observations
        )

    def compute_window_loss(
        self, model: DiffusionDenoiser, dataset: Dataset, row: Array, step: Array, noises: Array
    ) -> Array:
        """Returns the loss of the M states from `row`, excluding those after its episode's end."""
        episode = jnp.searchsorted(dataset.episode_start, row, side="right") - 1
        first_row = dataset.episode_start[episode]
        rows = row + jnp.arange(-self.history, self.loss_steps)
        states = dataset.observation[rows.clip(first_row)] - model.encoder.states.mean
        states = jnp.where((rows >= first_row)[:, None], states, model.initial_history.states[0])
        loss_rows = rows[self.history :]
        actions = model.encoder.encode_action(dataset.action[loss_rows - 1])
        actions = (loss_rows > first_row)[:, None] * actions

        def compute_state_loss(history: History, inputs: tuple) -> tuple[History, Array]:
            state, action, noise = inputs
            noisy = make_schedule().add_noise(state, step, noise)
            predicted = model.predict_noise(noisy, history.replace(action=action), step)
            reconstruction = make_schedule().remove_noise(noisy, step, predicted)
            return history.append_state(reconstruction), jnp.mean((predicted - noise) ** 2)

        true_history = History(states[: self.history], actions[0])
        inputs = states[self.history :], actions, noises
        _, losses = jax.lax.scan(compute_state_loss, true_history, inputs)
        return losses @ (loss_rows < first_row + dataset.lengths[episode])

    def compute_loss(self, key: Array, model: DiffusionDenoiser, dataset: Dataset) -> Array:
        row_key, step_key, noise_key = jax.random.split(key, 3)
        shape = (self.batch_size,)
        rows = jax.random.randint(row_key, shape, 0, dataset.num_transitions)
        steps = jax.random.randint(step_key, shape, 0, min(self.highest_step, STEP_COUNT))
        noises = jax.random.normal(noise_key, (*shape, self.loss_steps, dataset.observation_size))
        compute_losses = jax.vmap(self.compute_window_loss, (None, None, 0, 0, 0))
        return compute_losses(model, dataset, rows, steps, noises).mean()
