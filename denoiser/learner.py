"""The base class of the learners that train denoisers."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from denoiser.base import Denoiser
from offline_agents import Dataset, InputError
from offline_agents.train_state import TrainState, update_ema
from offline_agents.training import Metrics, static_field


class DenoiserState(struct.PyTreeNode):
    model: Any  # a Denoiser whose `params` are the moving average of `network.params`
    network: TrainState
    step: Array


class DenoiserLearner(struct.PyTreeNode):
    """A `Learner` that trains a denoiser. A subclass defines `init_denoiser` and `compute_loss`.

    Attributes:
        NAME: The name under which checkpoints record the learner.
        hidden: The widths of the network's hidden layers.
        batch_size: The number of examples in an update.
        steps: The number of updates over which the learning rate decays to 1% of its peak.
        muon: Whether to optimise matrices with Muon in place of Adam.
        learning_rate: The peak learning rate, after a warm-up of 100 updates.
        averaging_rate: The final step size of the exponential moving average of the parameters.
        max_gradient_norm: The limit on the global norm of the gradients.
    """

    NAME: ClassVar[str]

    hidden: tuple[int, ...] = static_field((128, 128, 128))
    batch_size: int = static_field(512)
    steps: int = static_field(10_000)
    muon: bool = static_field(True)
    learning_rate: float = 0.01
    averaging_rate: float = 0.005
    max_gradient_norm: float = 10.0

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        """Raises InputError, except in a subclass that implements a published method."""
        raise InputError(f"{cls.__name__} has no published settings. Omit published, or use dmbp.")

    @property
    def window_length(self) -> int:
        """The number of consecutive states in one training example."""
        return 1

    def init_denoiser(self, key: Array, dataset: Dataset) -> Denoiser:
        """Returns an untrained denoiser, whose `params` field holds the trainable parameters."""
        raise NotImplementedError

    def compute_loss(self, key: Array, model: Any, dataset: Dataset) -> Array:
        """Returns the scalar loss of `model` on a batch that it samples from `dataset`."""
        raise NotImplementedError

    def init(self, key: Array, dataset: Dataset) -> DenoiserState:
        """Initialises training.

        Args:
            key: The PRNG key of the initial parameters.
            dataset: Noise-free episodes.

        Returns:
            The state before the first update.

        Raises:
            InputError: If the mean episode length is below `window_length`.
        """
        if (mean_length := dataset.num_transitions / dataset.num_episodes) < self.window_length:
            raise InputError(
                f"The dataset's episodes have {mean_length:.3g} steps on average, but this "
                f"denoiser needs {self.window_length}. Collect longer episodes, or use memoryless."
            )
        model: Any = self.init_denoiser(key, dataset)
        return DenoiserState(model, TrainState.create(model.params), jnp.zeros((), jnp.int32))

    def update(
        self, key: Array, state: DenoiserState, dataset: Dataset
    ) -> tuple[DenoiserState, Metrics]:
        """Takes one training step, and returns the next state and the metric "loss"."""
        decay = optax.cosine_decay_schedule(1.0, self.steps, 0.01)(state.step)
        network, loss = state.network.apply_gradient_step(
            lambda params: self.compute_loss(key, state.model.replace(params=params), dataset),
            learning_rate=self.learning_rate * decay * jnp.minimum((1 + state.step) / 100, 1),
            max_norm=self.max_gradient_norm,
            muon=self.muon,
        )
        model, rate = state.model, self.averaging_rate
        model = model.replace(params=update_ema(model.params, network.params, state.step, rate))
        return DenoiserState(model, network, state.step + 1), {"loss": loss}

    def denoiser(self, state: DenoiserState) -> Denoiser:
        """Extracts the trained denoiser.

        Args:
            state: The result of `fit`, or a checkpoint's state.

        Returns:
            The denoiser with the moving average of the parameters.
        """
        return state.model
