"""Checks each loss against its paper's formula, computed row by row in float64."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from offline_agents import (
    BC,
    BCQ,
    CQL,
    RORL,
    TD3BC,
    DiffusionQL,
    DiscreteBC,
    DiscreteCQL,
    make_dataset,
)
from offline_agents.behaviour.ppo import PPO, RolloutBuffer
from offline_agents.environments.rollouts import TransitionBatch
from offline_agents.normalisation import ActionRange
from tests.fixtures import KEY

pytestmark = pytest.mark.usefixtures("without_optimisations")
ROWS = range(8)
SMALL = {"hidden": (6, 5), "layer_norm": False, "discount": 0.9}


def relu(x):
    return np.maximum(x, 0)


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


def apply_mlp(params, *inputs, activation=relu):
    x, layers = np.hstack(inputs).astype(float), params["params"]
    for index, name in enumerate(sorted(layers)):
        x = (activation(x) if index else x) @ layers[name]["kernel"] + layers[name]["bias"]
    return x


def compute_q(members, s, a, activation=relu):
    return np.array([apply_mlp(member, s, a, activation=activation)[0] for member in members])


class LossCase:
    """Eight rows with a termination and a truncation without successor, and randomised networks.

    `s`, `a`, `r` and `next_s` are the observations, actions, rewards and next observations.
    `actor`, `critics`, `target_actor` and `target_critics` are parameters, if the agent has them.
    """

    def __init__(self, agent, is_discrete=False):
        rng = np.random.default_rng(0)
        actions = np.arange(8) % 3 if is_discrete else rng.uniform(-1, 1, (8, 2))
        flags = np.arange(8) == 2, np.isin(np.arange(8), [5, 7])
        self.batch = make_dataset(rng.normal(size=(8, 3)), actions, rng.normal(size=8), *flags)
        networks = agent.init(KEY, self.batch).networks
        self.networks = jax.tree.map(
            lambda x: (x + rng.normal(0, 0.2, x.shape)).astype(x.dtype), jax.device_get(networks)
        )
        self.noise = jax.device_get(agent.sample_noise(KEY, self.batch))
        batch = jax.device_get(self.batch)
        self.s, self.a, self.next_s = batch.observation, batch.action, batch.next_observation
        self.r = batch.reward
        for name in self.networks.keys() & {"actor", "critics"}:
            setattr(self, name, self.networks[name].params)
            setattr(self, f"target_{name}", self.networks[name].target)

    def compute_td_target(self, row, value):
        return self.r[row] + (0 if row == 2 else 0.9 * value)

    def compute_td_loss(self, compute_next_value, activation=relu):
        critics, total = self.critics, 0
        for row in set(ROWS) - {5, 7}:
            values = compute_q(critics, self.s[row], self.a[row], activation)
            total += np.sum((values - self.compute_td_target(row, compute_next_value(row))) ** 2)
        return total / 8

    def compute_gaussian(self, s):
        mean, log_std = np.split(apply_mlp(self.actor, s), 2)
        return mean, np.exp(log_std.clip(-20, 2))

    def sample(self, s, noise):
        mean, std = self.compute_gaussian(s)
        pre_tanh_action = mean + std * noise
        density = stats.norm.pdf(pre_tanh_action, mean, std) * np.cosh(pre_tanh_action) ** 2
        return np.tanh(pre_tanh_action), np.log(density).sum()

    def compute_soft_value(self, row):
        action, log_density = self.sample(self.next_s[row], self.noise["target"][row])
        min_q = compute_q(self.target_critics, self.next_s[row], action).min()
        return min_q - np.exp(self.networks["log_temperature"].params) * log_density

    def compute_soft_actor_loss(self, cloning_weight):
        samples = [self.sample(self.s[row], self.noise["actor"][row]) for row in ROWS]
        values = np.array([compute_q(self.critics, self.s[i], samples[i][0]).min() for i in ROWS])
        entropy = -np.mean([log_density for _, log_density in samples])
        cloning = np.mean(
            [(np.tanh(self.compute_gaussian(self.s[i])[0]) - self.a[i]) ** 2 for i in ROWS]
        )
        loss = -np.exp(self.networks["log_temperature"].params) * entropy - values.mean()
        return loss + cloning_weight * np.abs(values).mean() * cloning, entropy


def approx(expected):
    return pytest.approx(expected, rel=2e-4)


def test_bc_loss_matches_reference():
    case = LossCase(agent := BC(hidden=(6,)))
    expected = np.mean([(np.tanh(apply_mlp(case.actor, case.s[i])) - case.a[i]) ** 2 for i in ROWS])
    assert agent.compute_loss(case.actor, case.batch) == approx(expected)


def test_discrete_bc_loss_matches_reference():
    case = LossCase(agent := DiscreteBC(hidden=(6,)), is_discrete=True)
    probabilities = [special.softmax(apply_mlp(case.actor, case.s[i]))[case.a[i]] for i in ROWS]
    assert agent.compute_loss(case.actor, case.batch) == approx(-np.log(probabilities).mean())


def test_td3_bc_losses_match_reference():
    case = LossCase(
        agent := TD3BC(**SMALL, target_noise=0.6, value_weight=2.5, follow_spread=False)
    )

    def compute_next_value(i):
        action = np.tanh(apply_mlp(case.target_actor, case.next_s[i]))
        action = np.clip(action + np.clip(0.6 * case.noise["target"][i], -0.5, 0.5), -1, 1)
        return compute_q(case.target_critics, case.next_s[i], action).min()

    loss = agent.compute_critic_loss(case.critics, case.networks, case.batch, case.noise)
    assert loss == approx(case.compute_td_loss(compute_next_value))

    actions = np.array([np.tanh(apply_mlp(case.actor, case.s[i])) for i in ROWS])
    values = np.array([compute_q(case.critics, case.s[i], actions[i])[0] for i in ROWS])
    expected = -2.5 / np.abs(values).mean() * values.mean() + np.mean((actions - case.a) ** 2)
    assert agent.compute_actor_loss(case.actor, case.critics, case.batch) == approx(expected)
    error = np.mean((actions - case.a) ** 2)
    loss = agent.replace(follow_spread=True).compute_actor_loss(
        case.actor, case.critics, case.batch
    )
    assert loss == approx(error + (expected - error) * error**0.5)


def test_bcq_losses_match_reference():
    case = LossCase(agent := BCQ(**SMALL, vae_hidden=(7,), max_nudge=0.3))
    vae = case.networks["vae"].params

    def propose(actor, s, latent):
        action = np.tanh(apply_mlp(vae["decoder"], s, latent.clip(-0.5, 0.5)))
        return np.clip(action + 0.3 * np.tanh(apply_mlp(actor, s, action)), -1, 1)

    def compute_vae_loss(i):
        mean, log_std = np.split(apply_mlp(vae["encoder"], case.s[i], case.a[i]), 2)
        std = np.exp(log_std.clip(-4, 15))
        decoded = np.tanh(
            apply_mlp(vae["decoder"], case.s[i], mean + std * case.noise["encoder"][i])
        )
        kl = -0.5 * np.mean(1 + np.log(std**2) - mean**2 - std**2)
        return np.mean((decoded - case.a[i]) ** 2) + 0.5 * kl

    def compute_next_value(i):
        s = case.next_s[i]
        proposals = [propose(case.target_actor, s, z) for z in case.noise["target"][:, i]]
        return max(np.sort(compute_q(case.target_critics, s, a)) @ [0.75, 0.25] for a in proposals)

    actions = [propose(case.actor, case.s[i], case.noise["actor"][i]) for i in ROWS]
    value = np.mean([compute_q(case.critics, case.s[i], actions[i])[0] for i in ROWS])
    args = case.networks, case.batch, case.noise
    assert agent.compute_vae_loss(vae, case.batch, case.noise) == approx(
        np.mean([compute_vae_loss(i) for i in ROWS])
    )
    assert agent.compute_critic_loss(case.critics, *args) == approx(
        case.compute_td_loss(compute_next_value)
    )
    assert agent.compute_actor_loss(case.actor, *args) == approx(-value)


def test_cql_losses_match_reference():
    settings = {"samples": 2, "conservatism": 5.0, "initial_temperature": 0.3}
    case = LossCase(agent := CQL(**SMALL, **settings, entropy_in_target=True, cloning_weight=0.7))

    def compute_penalty(i):
        samples = [(action, np.log(1 / 4)) for action in case.noise["uniform"][:, i]]
        samples += [case.sample(case.s[i], noise) for noise in case.noise["current"][:, i]]
        samples += [case.sample(case.next_s[i], noise) for noise in case.noise["next"][:, i]]
        total = sum(np.exp(compute_q(case.critics, case.s[i], a) - log_q) for a, log_q in samples)
        return np.sum(np.log(total) - compute_q(case.critics, case.s[i], case.a[i]))

    args = case.networks, case.batch, case.noise
    expected = case.compute_td_loss(case.compute_soft_value) + 5 * np.mean(
        [compute_penalty(i) for i in ROWS]
    )
    assert agent.compute_critic_loss(case.critics, *args, 0) == approx(expected)
    expected, entropy = case.compute_soft_actor_loss(0.7)
    assert agent.compute_actor_loss(case.actor, *args) == approx(expected)
    gradient = jax.grad(agent.compute_temperature_loss)(0.0, case.actor, case.batch, case.noise)
    assert gradient == approx(entropy + 2)


def test_discrete_cql_loss_matches_reference():
    case = LossCase(agent := DiscreteCQL(**SMALL, conservatism=0.7), is_discrete=True)
    [online], [target] = case.critics, case.target_critics

    def compute_row_loss(i):
        values = apply_mlp(online, case.s[i])
        next_value = apply_mlp(target, case.next_s[i])[apply_mlp(online, case.next_s[i]).argmax()]
        huber = special.huber(1, values[case.a[i]] - case.compute_td_target(i, next_value))
        return (i not in (5, 7)) * huber + 0.7 * (special.logsumexp(values) - values[case.a[i]])

    assert agent.compute_loss([online], case.networks, case.batch) == approx(
        np.mean([compute_row_loss(i) for i in ROWS])
    )


@pytest.mark.parametrize(("step", "penalty"), [(100, 1.9), (10_000, 0.4)])
def test_rorl_losses_match_reference(step, penalty):
    agent = RORL(
        **SMALL,
        **{"policy_radius": 0.3, "value_radius": 0.4, "ood_radius": 0.5, "offsets": 3},
        **{"policy_weight": 2.0, "value_weight": 30.0, "ood_weight": 0.5, "cloning_weight": 0.0},
        **{"penalty_start": 2.0, "penalty_floor": 0.4, "penalty_decay": 1e-3},
        entropy_in_target=True,
    )
    case = LossCase(agent)
    critics = case.critics

    def compute_kl(first, second):
        (m1, s1), (m2, s2) = case.compute_gaussian(first), case.compute_gaussian(second)
        return np.sum(np.log(s2 / s1) + (s1**2 + (m1 - m2) ** 2) / (2 * s2**2) - 0.5)

    def compute_policy_term(i):
        perturbed = case.s[i] + 0.3 * case.noise["policy"][:, 0]
        return max(compute_kl(case.s[i], s) + compute_kl(s, case.s[i]) for s in perturbed)

    def compute_value_term(i):
        perturbed = case.s[i] + 0.4 * case.noise["value"][:, 0]
        changes = [
            compute_q(critics, s, case.a[i]) - compute_q(critics, case.s[i], case.a[i])
            for s in perturbed
        ]
        return max(np.mean(0.8 * relu(d) ** 2 + 0.2 * relu(-d) ** 2) for d in changes)

    def compute_ood_term(i, j):
        s = case.s[i] + 0.5 * case.noise["ood"][j, 0]
        values = compute_q(critics, s, case.sample(s, case.noise["ood_action"][j, i])[0])
        return (penalty * values.std(ddof=1)) ** 2

    args = case.networks, case.batch, case.noise
    expected = case.compute_td_loss(case.compute_soft_value) + 30 * np.mean(
        [compute_value_term(i) for i in ROWS]
    )
    expected += 0.5 * np.mean([compute_ood_term(i, j) for i in ROWS for j in range(3)])
    assert agent.compute_critic_loss(critics, *args, step) == approx(expected)
    expected = case.compute_soft_actor_loss(0)[0] + 2 * np.mean(
        [compute_policy_term(i) for i in ROWS]
    )
    assert agent.compute_actor_loss(case.actor, *args) == approx(expected)


def test_rorl_ood_loss_lowers_q_values():
    case = LossCase(agent := RORL(**SMALL))
    gradients = jax.grad(agent.compute_ood_loss)(
        case.critics, case.actor, case.batch, case.noise, 0
    )
    assert all(member["params"]["Dense_2"]["bias"] > 0 for member in gradients)


def test_diffusion_ql_losses_match_reference():
    case = LossCase(
        agent := DiffusionQL(**SMALL, diffusion_steps=4, target_samples=2, value_weight=0.7)
    )
    alphas = np.exp(-0.1 / 4 - 4.95 * (2 * np.arange(1, 5) - 1) / 16)
    alpha_bars = np.cumprod(alphas)

    def predict(actor, s, noisy, t):
        angles = t * 10_000 ** -(np.arange(8) / 7)
        embedding = apply_mlp(actor["step"], np.sin(angles), np.cos(angles), activation=mish)
        return apply_mlp(actor["noise"], noisy, embedding, s, activation=mish)

    def sample(actor, s, normals):
        x = normals[0]
        for t in (3, 2, 1, 0):
            noise = predict(actor, s, x, t)
            clean = (x - (1 - alpha_bars[t]) ** 0.5 * noise) / alpha_bars[t] ** 0.5
            if t == 0:
                return clean.clip(-1, 1)
            # The posterior, as the product of q(x_t | x_{t-1}) and q(x_{t-1} | x_0).
            variance = 1 / (alphas[t] / (1 - alphas[t]) + 1 / (1 - alpha_bars[t - 1]))
            prior_term = alpha_bars[t - 1] ** 0.5 * clean.clip(-1, 1) / (1 - alpha_bars[t - 1])
            x = variance * (alphas[t] ** 0.5 * x / (1 - alphas[t]) + prior_term)
            x = x + variance**0.5 * normals[1 + t]
        raise AssertionError

    def compute_next_value(i):
        s = case.next_s[i]
        actions = [sample(case.target_actor, s, case.noise["target"][:, j, i]) for j in range(2)]
        return np.max([compute_q(case.target_critics, s, a, mish) for a in actions], axis=0).min()

    def compute_cloning_loss(i):
        t, noise = case.noise["step"][i], case.noise["cloning"][i]
        noisy = alpha_bars[t] ** 0.5 * case.a[i] + (1 - alpha_bars[t]) ** 0.5 * noise
        return (predict(case.actor, case.s[i], noisy, t) - noise) ** 2

    loss = agent.compute_critic_loss(case.critics, case.networks, case.batch, case.noise)
    assert loss == approx(case.compute_td_loss(compute_next_value, mish))
    actions = [sample(case.actor, case.s[i], case.noise["actor"][:, i]) for i in ROWS]
    values = np.array([compute_q(case.critics, case.s[i], actions[i], mish) for i in ROWS])
    for critic_index in (0, 1):
        value_term = values[:, critic_index].mean() / np.abs(values[:, 1 - critic_index]).mean()
        noise = case.noise | {"first_critic": critic_index}
        loss = agent.compute_actor_loss(case.actor, case.critics, case.batch, noise)
        assert loss == approx(np.mean([compute_cloning_loss(i) for i in ROWS]) - 0.7 * value_term)


def test_ppo_targets_and_loss_match_reference():
    rng = np.random.default_rng(0)
    ppo = PPO(ActionRange(-np.ones(2), np.ones(2)), 2, discount=0.9, trace_decay=0.5)
    state = jax.device_get(ppo.init(KEY, np.zeros(3, "f")))
    s, next_s, raw_actions = rng.normal(size=(3, 4, 1, 3))
    raw_actions, rewards = raw_actions[..., :2], rng.normal(size=(4, 1))
    terminated, truncated = np.array([[0, 1, 0, 0], [0, 0, 1, 0]], bool)[..., None]
    experience = ppo.compute_advantages(
        state, TransitionBatch(s, None, rewards, terminated, truncated, next_s, raw_actions)
    )

    value, next_value = (
        [apply_mlp(state.critic.params, x[0])[0] for x in xs] for xs in (s, next_s)
    )
    errors = rewards[:, 0] + 0.9 * np.array([1, 0, 1, 1]) * next_value - value
    assert experience.target == approx(errors + value + [0.45 * errors[1], 0, 0, 0])

    means = np.array(
        [apply_mlp(state.actor.params["network"], x[0], activation=np.tanh) for x in s]
    )
    log_density = stats.norm.logpdf(raw_actions[:, 0], means, 0.6).sum(axis=1)
    ratios, advantages = np.array([0.5, 0.5, 1.5, 1.5]), np.array([1.0, -1, 1, -1])
    batch = RolloutBuffer(
        s[:, 0], raw_actions[:, 0], log_density - np.log(ratios), advantages, None
    )
    assert ppo.compute_actor_loss(state.actor.params, state, batch) == approx(
        -(0.5 - 0.8 + 1.2 - 1.5) / 4
    )
