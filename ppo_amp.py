# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch==2.13.0", "gymnasium[mujoco]>=1.1,<1.5", "mujoco<4.3", "numpy", "tyro>=1.0", "tensorboard", "tqdm",
#     "filelock", "scipy", "wandb", "imageio[ffmpeg]", "onnxscript",
# ]
# ///
"""PPO with Adversarial Motion Priors (Peng et al., 2021): ppo_continuous.py, plus a reward for moving like a clip.

    python ppo_amp.py
    python ppo_amp.py --env-id amp_kit:Humanoid3D-v0 --motions walk.npz

A discriminator learns to tell a few successive states of the clips from the policy's, and fooling it is rewarded.
Read `train`, then on down: all of PPO, from the envs to the metrics, and then `MotionPrior`. Below the banner
"THE FOLD" are the clips' loading, the motion features and the plumbing.

Shapes: T steps, N envs, B = T * N samples, M samples in a minibatch, A actions, D observed numbers, F motion features,
K frames in a "pair", which is what the discriminator sees: two, or --disc-frames.
"""

import ast
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import io
import itertools
import json
import logging
import math
import operator
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm


@dataclasses.dataclass
class Args:
    """Train a policy with PPO and AMP. Intervals count updates, and an interval of 0 means never."""

    exp_name: str = Path(__file__).stem  # the experiment's name, for the run folder and W&B
    seed: int = 1  # seeds the weights, the noise and every env
    cuda: bool = True  # use a GPU if there is one
    torch_deterministic: bool = True  # ask cuDNN for deterministic kernels
    run_dir: str | None = None  # where output goes (default: a new folder in runs/); a run found there is resumed
    save_model: bool = True  # write checkpoints
    save_interval: int = 50  # updates between checkpoints
    keep_checkpoints: bool = False  # also keep each of those as update_N.pt
    checkpoint: str | None = None  # start from this file; its saved flags become the defaults
    evaluate: bool = False  # do not train: evaluate --checkpoint and print the result as JSON
    export: str | None = None  # write the policy to this ONNX file at the end
    eval_interval: int = 200  # updates between evaluations
    eval_episodes: int = 10  # episodes in an evaluation; 0 turns evaluation off
    capture_video: bool = False  # film evaluation episodes into videos/
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "ppo"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    wandb_group: str | None = None  # the W&B group

    env_id: str = "amp_kit:Humanoid2D-v0"  # a Gymnasium id, or module:Env-v0 for your own
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    num_envs: int = 64  # parallel envs (N)
    actor_obs: tuple[str, ...] = ()  # the observation keys that the actor sees, dots for nesting
    critic_obs: tuple[str, ...] = ()  # the observation keys that the critic sees
    norm_obs: bool = True  # normalize observations by their running mean and deviation
    norm_reward: bool = True  # scale rewards by the running deviation of the discounted return

    total_timesteps: int = 1_000_000  # the budget in env steps, rounded down to whole updates
    num_steps: int = 32  # steps per env in a rollout (T)
    num_minibatches: int = 8  # minibatches in an epoch
    update_epochs: int = 2  # passes over an update's samples
    learning_rate: float = 3e-3  # Adam's learning rate at the start
    anneal_lr: bool = True  # decay the learning rate and --desired-kl linearly to zero
    desired_kl: float | None = 0.05  # adapt the actor's rate instead, so that an update moves the policy by this KL
    scale_lr: bool = True  # let the actor's layers with many inputs or few outputs learn more slowly
    target_kl: float | None = None  # end an update at the first minibatch whose approximate KL is over this
    gamma: float = 0.95  # the discount
    gae_lambda: float = 0.9  # the decay of GAE's trace
    clip_coef: float = 0.3  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's change by --clip-coef too
    norm_adv: bool = True  # standardize the advantages of each minibatch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    bound_coef: float = 0.01  # weight of the penalty on action means outside the bounds
    max_grad_norm: float = 0.5  # gradients are scaled down to this norm
    hidden_sizes: tuple[int, ...] = (128, 128)  # layer widths, of actor and critic alike
    activation: Literal["tanh", "relu", "elu", "silu", "rms-elu"] = "rms-elu"  # the hidden layers' nonlinearity
    init_std: float = 0.09  # the policy's deviation at the start, where the action bounds are -1 and 1

    motions: tuple[str, ...] = ()  # .npz clips to move like (default: amp_kit's synthetic walk, on its humanoids)
    motion_weights: tuple[float, ...] = ()  # how often each clip is drawn, whatever its length (default: equally)
    motion_reset_prob: float = 0.8  # the share of episodes that start from a frame of a qpos clip
    motion_fps: float | None = None  # the env's steps a second, which clips are resampled to, if it has no `dt`
    style_weight: float = 0.8  # w in: reward = (1 - w) task + w style
    disc_loss: Literal["least-squares", "bce"] = "least-squares"  # the discriminator's loss, and with it the reward
    disc_hidden_sizes: tuple[int, ...] = (256, 128)  # its layer widths
    disc_learning_rate: float = 3e-4  # its Adam's learning rate
    disc_grad_penalty: float = 60.0  # w in: w / 2 * |gradient at the clips' pairs|^2
    disc_steps: int = 6  # its steps in each update
    disc_batch_size: int = 256  # pairs from each side in a step; half of the policy's come from the replay buffer
    disc_replay_size: int = 50_000  # pairs in the replay buffer

    env_wrappers: str = "{}"  # a JSON object of wrappers and their arguments: Gymnasium's by name, or module:Wrapper
    eval_sample: bool = False  # evaluate with sampled actions, not the mean
    watch: bool = False  # with --evaluate: show one env in a window, at real speed
    check: bool = False  # only check the flags and the env, and write nothing

    reuse: int | None = None  # rollouts that an update learns from (None: 4, or as many as fit in 32,768 samples)
    kl_coef: float = 0.1  # weight of the exact KL in the loss
    adv_floor: float = 0.0  # added to the advantages' deviation, so that --norm-adv does not blow up mere noise
    std_bonus: float = 0.1  # weight of a bonus for the mean log-deviation: --ent-coef, over the number of actions

    disc_frames: int = 2  # successive frames that the discriminator sees (K)
    mirror: bool = False  # also learn from the mirror images of rollouts and clips, as the env's `mirror` gives them
    best_by_style: bool = True  # choose best.pt by its likeness to the clips too, and not by the task's return alone
    smooth_coef: float = 0.002  # weight of a penalty on the jump of the mean action from one step to the next

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_rollouts(self) -> int:
        return self.reuse or max(1, min(4, 2**15 // self.batch_size))


def train(args: Args) -> dict[str, Any]:
    """Train, or go on training, and return what summary.json holds."""
    check_args(args)
    check_amp_args(args)
    device = set_up_torch(args)
    with contextlib.closing(make_envs(args, args.num_envs)) as envs:
        _check_env(envs, args)
        add_amp_group(envs, args)
        mirror = Mirror(envs, args) if args.mirror else None
        prior = MotionPrior(Motions(envs, args), args, device, mirror)
        agent = Agent(envs.layout, envs.action_space, args).to(device)
        optimizer = torch.optim.Adam(parameter_groups(agent), args.learning_rate, eps=1e-5, fused=True)
        scale_rewards = RewardScaler(args.gamma, args.norm_reward).to(device)
        parts = {"agent": agent, "optimizer": optimizer, "reward_scaler": scale_rewards, "motion_prior": prior}

        with _open_run(args, parts, envs) as run:
            run.judge = functools.partial(_judge, agent, prior, args) if args.best_by_style else None
            envs.reset(derive_seed(args.seed, 0, run.num_updates))
            episodes, primed = Episodes(), run.num_updates > 0
            recent: list[Rollout] = []
            while run.has_budget:
                with run.collecting():  # a signal or an error in here finds the learner whole, and saves it
                    rollout = collect_rollout(agent, envs, draw_noise(agent, args.num_steps, args.num_envs))
                    run.check(rollout)
                metrics = rollout_metrics(rollout, episodes, envs)
                rewards, amp_metrics = prior.rewards(rollout, envs.layout)  # it learns first, and then scores
                rewards = scale_rewards(rewards, rollout.done)
                if not primed:  # the very first rollout only fills the normalizers
                    agent.update_normalizers(rollout.obs)
                    primed = True
                    continue

                batch = batch_with_reuse(agent, rollout, rewards, recent, args)
                if mirror:
                    batch = with_mirror_images(agent, batch, mirror)
                set_learning_rates(optimizer, run.last_update, run.global_step, args)
                metrics |= update(agent, optimizer, batch, args, run.last_update, rollout, mirror)
                agent.update_normalizers(rollout.obs)  # only now, so that the update's first ratio was 1

                run.count_and_log(metrics | amp_metrics)
                run.evaluate_if_due()
                run.save_if_due()
    return run.summary


# ------------------------------------------ Envs, normalization and networks ------------------------------------------


def make_envs(args: Args, num_envs: int, **extra: Any) -> "Envs":
    """N envs as one, with `obs` (N, D) and `step(actions) -> Step`. `extra` goes to the form that renders."""
    if not extra and (envs := make_vector_envs(args, num_envs)):
        return envs
    return make_single_envs(args, num_envs, **extra)


class Step(NamedTuple):
    """A real transition of every env, never a reset step. Afterwards `envs.obs` is what to act on next."""

    final_obs: Tensor  # (N, D) where the action led, before any reset
    reward: Tensor  # (N,)
    terminated: Tensor  # (N,)
    truncated: Tensor  # (N,)
    success: Tensor  # (N,) NaN where the env does not say


CLIP = 10.0  # normalized observations and scaled rewards stay within this
MIN_STD, MAX_STD = 1e-4, 10.0  # the policy's deviation stays within these, whatever the entropy bonus wants


def moments(x: Tensor) -> tuple[int, Tensor, Tensor]:
    """Count, mean and variance of the rows of x."""
    mean = x.mean(0)
    return len(x), mean, (x - mean).square().mean(0)


class RunningNorm(nn.Module):
    """Standardizes by the mean and variance of all that `update` has been shown, but for a simulator's spikes."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int, enabled: bool = True, least_spike: float = 0.0) -> None:
        super().__init__()
        self.enabled, self.least_spike = enabled, least_spike
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.tensor(0))

    def scale(self) -> Tensor:
        """1 / deviation. An input that never varied has none, and is measured against its own size."""
        size = 1 + self.mean.abs()
        return torch.where(self.var > (1e-6 * size).square(), (self.var + 1e-8).rsqrt(), 1 / size)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale()).clamp(-CLIP, CLIP) if self.enabled else x

    def without_spikes(self, x: Tensor) -> Tensor:
        return _without_spikes(x, least=(_SPIKE / self.scale()).clamp(min=self.least_spike))

    def update(self, x: Tensor) -> None:
        count, mean, var = moments(self.without_spikes(x).reshape(-1, len(self.mean)))
        self.count += count
        share, delta = count / self.count, mean - self.mean  # Chan's formula for merging two samples
        self.var.copy_((1 - share) * self.var + share * var + share * (1 - share) * delta.square())
        self.mean += share * delta


def running_sum(x: Tensor, done: Tensor, carry: Tensor | float, gamma: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each episode's discounted sum of x so far, at every step, and what to carry into the next rollout."""
    sums, keep = [x[0] + carry], gamma * ~done
    for x_t, keep_t in zip(x[1:], keep, strict=False):
        sums.append(torch.addcmul(x_t, keep_t, sums[-1]))
    return torch.stack(sums), keep[-1] * sums[-1]


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return. It does not shift them: signs matter."""

    def __init__(self, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self.gamma, self.norm = gamma, RunningNorm(1, enabled, least_spike=_LARGEST_BONUS)
        self.carry: Tensor | float = 0.0

    def forward(self, rewards: Tensor, done: Tensor) -> Tensor:
        if not self.norm.enabled:
            return rewards
        self.returns, self.carry = running_sum(self.norm.without_spikes(rewards), done, self.carry, self.gamma)
        self.norm.update(self.returns)
        return (rewards * (self.norm.var + 1e-8).rsqrt()).clamp(-CLIP, CLIP)


class RmsElu(nn.Module):
    """ELU, after a row is scaled to a root mean square of 1. It keeps a network learning at a high rate."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.elu(nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6))


def mlp(sizes: Sequence[int], activation: str, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    kinds = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU, "rms-elu": RmsElu}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        linear = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, last_gain if i == len(sizes) - 2 else math.sqrt(2))
        nn.init.zeros_(linear.bias)
        layers += [linear, kinds[activation]()]
    return nn.Sequential(*layers[:-1])


class Agent(nn.Module):
    """A Gaussian actor and a critic, each with its own normalizer. Calling it gives the deployed policy."""

    center: Tensor  # (A,) like the next three: the env's actions are center + scale * ours, within low and high
    scale: Tensor
    low: Tensor
    high: Tensor
    bounded: Tensor  # (A,) 1 where the env has bounds

    def __init__(self, layout: "Layout", action_space: Any, args: Args) -> None:
        super().__init__()
        self.layout, self.action_space, self.action_shape = layout, action_space, action_space.shape
        for name, value in _box_bounds(action_space, args).items():
            self.register_buffer(name, value, persistent=False)
        self.num_actions = gym.spaces.flatdim(action_space)
        actor_size, critic_size = (sum(layout.groups[group].values()) for group in ("actor", "critic"))
        self.actor_norm = RunningNorm(actor_size, args.norm_obs)
        self.critic_norm = RunningNorm(critic_size, args.norm_obs)
        self.actor = mlp([actor_size, *args.hidden_sizes, self.num_actions], args.activation, last_gain=0.01)
        self.critic = mlp([critic_size, *args.hidden_sizes, 1], args.activation, last_gain=1.0)
        self.log_std = nn.Parameter(torch.full((self.num_actions,), math.log(args.init_std)))

    def policy(self, actor_obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-deviation of the actions, for normalized observations."""
        return self.actor(actor_obs), self.log_std

    def to_env(self, actions: Tensor) -> Tensor:
        """From [-1, 1] to the env's bounds, clipped. Unbounded dimensions pass through."""
        return torch.addcmul(self.center, self.scale, actions).clamp(self.low, self.high).view(-1, *self.action_shape)

    def forward(self, obs: Tensor) -> Tensor:
        mean, _ = self.policy(self.actor_norm(obs))
        return self.to_env(mean)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """The env's action, then the sample that it was clipped from and that sample's distribution."""
        mean, log_std = self.policy(self.actor_norm(self.layout.select(obs, "actor")))
        action = mean + noise * log_std.exp()
        return self.to_env(action.nan_to_num()), action, mean, log_std.expand_as(mean)  # a NaN is ours to report

    def set_std(self, std: float) -> None:
        self.log_std.data.fill_(math.log(std))

    def update_normalizers(self, obs: Tensor) -> None:
        self.actor_norm.update(self.layout.select(obs, "actor"))
        self.critic_norm.update(self.layout.select(obs, "critic"))


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * ((actions - mean) * (-log_std).exp()).square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def gaussian_kl(mean_old: Tensor, log_std_old: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The exact KL(old, new) of diagonal Gaussians, summed over the last dimension."""
    log_var_ratio = 2 * (log_std_old - log_std)
    return 0.5 * (log_var_ratio.expm1() - log_var_ratio + ((mean - mean_old) * (-log_std).exp()).square()).sum(-1)


# -------------------------------------------------- Rollout and GAE ---------------------------------------------------


class Rollout(NamedTuple):
    obs: Tensor  # (T, N, D) raw, with the columns of every group
    actions: Tensor  # (T, N, A) as sampled, before mapping and clipping
    means: Tensor  # (T, N, A)
    log_stds: Tensor  # (T, N, A)
    final_obs: Tensor  # (T, N, D); this and the rest as in Step
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    success: Tensor

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


def draw_noise(agent: Agent, num_steps: int, num_envs: int) -> Tensor:
    return torch.randn(num_steps, num_envs, agent.num_actions, device=_device(agent))


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", noise: Tensor, act: Callable | None = None) -> Rollout:
    """One step for each row of `noise` (T, N, A). Values and log-probabilities wait, to be computed all at once."""
    sample, steps = _sampler(agent, act) if act else agent.sample, []
    for noise_t in noise:
        obs = envs.obs.to(noise.device)
        env_action, action, mean, log_std = sample(obs, noise_t)
        step = envs.step(env_action)._asdict()
        steps.append(Rollout(obs=obs, actions=action, means=mean, log_stds=log_std, rewards=step.pop("reward"), **step))
    return Rollout(*(torch.stack(column).to(noise.device) for column in zip(*steps, strict=True)))


def compute_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
    cuts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, all (T, N). `next_values` are those of the observations before any reset.

    A timeout is not the end of the world, so only termination drops the next value. Either one cuts the trace.
    `cuts`, from 0 to 1, say how much of each step's advantage goes into returns and earlier steps, as in V-trace.
    """
    cuts = torch.ones_like(values) if cuts is None else cuts
    deltas = rewards + gamma * torch.where(terminated.bool(), 0, next_values) - values
    decays = gamma * gae_lambda * ~(terminated.bool() | truncated.bool()) * cuts.roll(-1, 0)
    advantages, following = torch.empty_like(deltas), torch.zeros_like(deltas[0])
    for t in reversed(range(len(deltas))):
        advantages[t] = following = torch.addcmul(deltas[t], decays[t], following)  # delta_t + decay_t * A_{t+1}
    return advantages, cuts * advantages + values


class Batch(NamedTuple):
    """B samples, or M of them. Observations are normalized: the normalizers stand still until after the update."""

    actor_obs: Tensor
    critic_obs: Tensor
    actions: Tensor
    means: Tensor
    log_stds: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, rewards: Tensor, args: Args, rho: Tensor | None = None) -> Batch:
    """`rho` (T, N) is how much likelier each action is now than it was when it was taken."""
    rho = torch.ones_like(rewards) if rho is None else rho
    critic_obs = agent.critic_norm(agent.layout.select(rollout.obs, "critic"))
    values = agent.critic(critic_obs).squeeze(-1)
    next_values, unseen = values.roll(-1, 0), rollout.done.clone()  # the next row's, unless a reset is between
    unseen[-1] = True  # or the rollout's end
    final_obs = agent.critic_norm(agent.layout.select(rollout.final_obs[unseen], "critic"))
    next_values[unseen] = agent.critic(final_obs).squeeze(-1)
    advantages, returns = compute_gae(
        rewards,
        values,
        next_values,
        rollout.terminated,
        rollout.truncated,
        args.gamma,
        args.gae_lambda,
        rho.clamp(max=1),
    )
    batch = Batch(
        actor_obs=agent.actor_norm(agent.layout.select(rollout.obs, "actor")),
        critic_obs=critic_obs,
        actions=rollout.actions,
        means=rollout.means,
        log_stds=rollout.log_stds,
        log_probs=gaussian_log_prob(rollout.actions, rollout.means, rollout.log_stds),
        values=values,
        advantages=rho.clamp(max=2) * advantages,
        returns=returns,
    )
    return Batch(*(x.flatten(0, 1) for x in batch))  # (T, N, ...) -> (B, ...)


@torch.no_grad()
def batch_with_reuse(agent: Agent, rollout: Rollout, rewards: Tensor, recent: list[Rollout], args: Args) -> Batch:
    """A batch of this rollout and the `recent` ones, which it joins (Queeney et al., 2021). All are presented as the
    present policy's, so the ratio, the clip and the KL measure this update's move alone."""
    if args.num_rollouts == 1:
        return make_batch(agent, rollout, rewards, args)
    recent.append(rollout._replace(rewards=rewards))
    recent[:] = (recent[:1] * args.num_rollouts + recent)[-args.num_rollouts :]  # the first stands in for any missing
    old = Rollout(*(torch.cat(column, dim=1) for column in zip(*recent, strict=True)))  # side by side, as more envs
    means, log_stds = agent.policy(agent.actor_norm(agent.layout.select(old.obs, "actor")))
    log_rho = gaussian_log_prob(old.actions, means, log_stds) - gaussian_log_prob(old.actions, old.means, old.log_stds)
    now = old._replace(means=means, log_stds=log_stds.expand_as(means).clone())
    return make_batch(agent, now, old.rewards, args, log_rho.exp())


# -------------------------------------------------- Loss and update ---------------------------------------------------


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch, and what was measured on it. All of that is logged under losses/."""
    mean, log_std = agent.policy(batch.actor_obs)
    values = agent.critic(batch.critic_obs).squeeze(-1)
    log_ratio = gaussian_log_prob(batch.actions, mean, log_std) - batch.log_probs
    ratio = log_ratio.exp()

    advantages = batch.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + args.adv_floor + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(advantages * ratio, advantages * clipped_ratio).mean()

    value_error = (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        value_error = torch.max(value_error, (clipped_values - batch.returns).square())
    value_loss = 0.5 * value_error.mean()

    entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()
    # Far outside the bounds every sample clips to the same action, and nothing else would bring the mean back.
    bound_loss = (agent.bounded * (mean.abs() - 1).relu().square()).sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy + args.bound_coef * bound_loss
    kl = gaussian_kl(batch.means, batch.log_stds, mean, log_std).mean()  # the learning rate follows this too
    loss = loss + args.kl_coef * kl - args.std_bonus * log_std.mean()

    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()  # `update` stops on this one
        logged = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, bound_loss=bound_loss)
        logged |= dict(old_approx_kl=-log_ratio.mean(), clipfrac=(ratio != clipped_ratio).float().mean())
    return loss, {name: x.detach() for name, x in (dict(approx_kl=approx_kl, mean_kl_divergence=kl) | logged).items()}


@dataclasses.dataclass
class LastUpdate:
    """What `update` leaves for the next learning rate to follow."""

    kl: float | None = None  # the exact KL at the last minibatch
    stopped_at: float | None = None  # the share of the epochs that was done when --target-kl stopped them
    mostly_rejected: bool = False  # whether most gradients were not finite


def update(
    agent: Agent,
    optimizer: Any,
    batch: Batch,
    args: Args,
    last: LastUpdate | None = None,
    rollout: Rollout | None = None,
    mirror: "Mirror | None" = None,
) -> dict[str, float]:
    """Epochs of minibatch steps, until they run out or the policy has moved too far. --smooth-coef needs `rollout`."""
    scales, measured, stopped_at = lr_scales(agent, args), [], None
    for epoch in range(args.update_epochs):
        order = torch.randperm(len(batch.actions), device=batch.actions.device)
        for i, indices in enumerate(order.tensor_split(args.num_minibatches)):
            loss, metrics = ppo_loss(agent, Batch(*(x[indices] for x in batch)), args)
            if args.smooth_coef and rollout is not None:
                jumps = roughness(agent, rollout)
                loss, metrics["roughness"] = loss + args.smooth_coef * jumps, jumps.detach()
            if mirror:
                gaps = asymmetry(agent, batch.actor_obs[indices[:128]], mirror)
                loss, metrics["asymmetry"] = loss + ASYMMETRY_COEF * gaps, gaps.detach()
            measured.append(metrics)
            approx_kl, kl = metrics["approx_kl"], metrics["mean_kl_divergence"]
            if args.target_kl is not None and approx_kl > args.target_kl:
                stopped_at = (epoch + i / args.num_minibatches) / args.update_epochs
                break  # before the step: the policy is already too far from the one that made the data
            optimizer.zero_grad()
            loss.backward()
            metrics["grad_norm"] = grad_norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            if grad_norm.isfinite():
                scaled_step(optimizer, scales)
        else:
            continue  # no minibatch stopped, so on to the next epoch
        break  # one did, which ends the epochs too
    agent.log_std.data.clamp_(math.log(MIN_STD), math.log(MAX_STD))
    if last is not None:
        last.kl, last.stopped_at, last.mostly_rejected = float(kl), stopped_at, _mostly_rejected(measured)
    return update_metrics(measured, batch, args)


# ------------------------------------------------- The learning rate --------------------------------------------------


def parameter_groups(agent: Agent) -> list[dict[str, Any]]:
    """The actor's weights and the critic's, which learn at different rates."""
    actor = [weight for name, weight in agent.named_parameters() if not name.startswith("critic.")]
    return [{"params": actor}, {"params": list(agent.critic.parameters())}]


def set_learning_rates(optimizer: Any, last: LastUpdate, global_step: int, args: Args) -> None:
    """The KL says nothing about the critic, so only the actor's rate follows it."""
    left = 1 - global_step / (args.total_timesteps // args.batch_size * args.batch_size) if args.anneal_lr else 1
    actor, critic = optimizer.param_groups
    critic["lr"] = args.learning_rate * left
    if args.desired_kl is None:
        actor["lr"] = critic["lr"]
    elif last.kl is not None:
        actor["lr"] = adapt_lr(actor["lr"], last.kl, args.desired_kl * left, last.stopped_at)


def adapt_lr(lr: float, kl: float, desired_kl: float, stopped_at: float | None = None) -> float:
    """A stop caps the KL that we see, so an early one counts as too high and no stopped update raises the rate."""
    if kl > 2 * desired_kl or (stopped_at is not None and stopped_at < 0.5):
        lr /= 1.5
    elif kl < desired_kl / 2 and stopped_at is None:
        lr *= 1.5
    return min(max(lr, 1e-5), 1e-2)


def lr_scales(agent: Agent, args: Args) -> dict[Tensor, float]:
    """The fraction of the actor's rate at which each of its weight matrices (outputs, inputs) learns.

    Adam moves all weights about equally far, so a layer's output moves in proportion to its inputs. At one rate for
    all, a wide or a sharply narrowing layer uses up the update's KL and leaves the others little. 64 and 3 are tuned.
    """
    matrices = [weight for weight in agent.actor.parameters() if weight.ndim == 2 and args.scale_lr]
    return {weight: min(weight.shape[1], 64, 3 * weight.shape[0]) / weight.shape[1] for weight in matrices}


@torch.no_grad()
def scaled_step(optimizer: torch.optim.Optimizer, scales: dict[Tensor, float]) -> None:
    """A step is proportional to its rate, so keeping part of a weight's step is the same as a lower rate."""
    before = {weight: weight.clone() for weight in scales}
    optimizer.step()
    for weight, scale in scales.items():
        weight.lerp_(before[weight], 1 - scale)


def rollout_metrics(rollout: Rollout, episodes: "Episodes", envs: "Envs") -> dict[str, float]:
    """Raw rewards, the episodes that ended, and whatever the env put in info["log"]."""
    metrics = episode_means(episodes.finished(rollout)) | envs.log.means()
    metrics["charts/reward_per_step"] = rollout.rewards.mean().item()
    metrics["charts/action_std"] = rollout.log_stds.exp().mean().item()
    return metrics


# --------------------------------------------- Adversarial Motion Priors ----------------------------------------------


class MotionPrior:
    """The discriminator with its normalizer, optimizer, replay buffer and random stream. It leaves PPO's alone."""

    def __init__(self, motions: "Motions", args: Args, device: torch.device, mirror: "Mirror | None" = None) -> None:
        self.motions, self.args, self.device, self.mirror, size = motions, args, device, mirror, motions.pairs.shape[-1]
        with torch.random.fork_rng(devices=[]):
            self.net = mlp([args.disc_frames * size, *args.disc_hidden_sizes, 1], "relu", last_gain=1.0).to(device)
        self.norm = RunningNorm(size).to(device)  # one for both sides: two would hide a difference in the means
        self.optimizer = torch.optim.Adam(self.net.parameters(), args.disc_learning_rate, fused=True)
        self.generator = torch.Generator().manual_seed(derive_seed(args.seed, 4))
        self.replay = torch.empty(0, args.disc_frames, size, device=device)
        self.last_pair, self.ended = torch.zeros(1, args.disc_frames, size, device=device), torch.tensor([True])
        self.diagnose = _Diagnosis(motions, args)

    def rewards(self, rollout: Rollout, layout: "Layout") -> tuple[Tensor, dict[str, float]]:
        """The mix of task and style."""
        pairs = self.pairs_of(rollout, layout)
        style, metrics = self.learn(pairs)
        rewards = torch.lerp(rollout.rewards, style.view_as(rollout.rewards), self.args.style_weight)
        return rewards, self.diagnose(pairs, style, rollout.rewards, metrics)

    def pairs_of(self, rollout: Rollout, layout: "Layout") -> Tensor:
        """(B, K, F). A pair ends in the observation from before any reset, and an episode's first frame stands in for
        those before it, so none spans a reset."""
        pairs, frames = [], (layout.select(obs, "amp")[:, :, None] for obs in (rollout.obs, rollout.final_obs))
        for before, after, done in zip(*frames, rollout.done, strict=True):
            past = torch.where(self.ended.to(self.device)[:, None, None], before, self.last_pair[:, 1:-1])
            self.last_pair, self.ended = torch.cat([past, before, after], 1), done
            pairs.append(self.last_pair)
        return torch.cat(pairs)

    def either_way(self, pairs: Tensor) -> Tensor:
        """With --mirror, every second pair becomes its image."""
        return torch.cat([pairs[::2], self.mirror("amp", pairs[1::2])]) if self.mirror else pairs

    def inputs(self, pairs: Tensor) -> Tensor:
        return self.norm(pairs.to(self.device)).flatten(-2)

    def draw(self, pairs: Tensor, count: int) -> Tensor:
        return pairs[torch.randint(len(pairs), (count,), generator=self.generator)]

    def learn(self, pairs: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Train on the policy's (B, K, F) pairs, and give the style reward of each."""
        args, measured = self.args, []
        both = torch.cat([pairs, self.motions.sample(len(pairs), self.generator).to(self.device)])
        self.norm.update(self.either_way(both[:, -1]))
        room = args.disc_replay_size - len(self.replay)
        if room > 0:
            self.replay = torch.cat([self.replay, pairs[:room]])
        else:  # at random places, so that a few old pairs live long: the policy's past tricks are not forgotten
            places = torch.randperm(len(self.replay), generator=self.generator)[: len(pairs)]
            self.replay[places] = self.draw(pairs, len(places))
        for _ in range(args.disc_steps):
            old = args.disc_batch_size // 2
            policy = torch.cat([self.draw(pairs, args.disc_batch_size - old), self.draw(self.replay, old)])
            expert = self.motions.sample(args.disc_batch_size, self.generator)
            policy, expert = self.inputs(self.either_way(policy)), self.inputs(self.either_way(expert))
            loss, metrics = discriminator_loss(self.net, policy, expert, args)
            measured.append(torch.stack(list(metrics.values())).detach())
            self.optimizer.zero_grad()
            loss.backward()
            if nn.utils.get_total_norm([p.grad for p in self.net.parameters() if p.grad is not None]).isfinite():
                self.optimizer.step()
        with torch.no_grad():
            style = style_reward(self.net(self.inputs(pairs)).squeeze(-1), args.disc_loss)
        return style, dict(zip(metrics, torch.stack(measured).mean(0).tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in ("net", "norm", "optimizer")}
        return parts | {"replay": self.replay, "rng": self.generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in ("net", "norm", "optimizer"):
            getattr(self, name).load_state_dict(saved[name])
        self.optimizer.param_groups[0]["lr"] = self.args.disc_learning_rate
        self.replay = saved["replay"][: self.args.disc_replay_size].to(self.device)
        self.generator.set_state(saved["rng"])


def style_reward(scores: Tensor, disc_loss: str) -> Tensor:
    if disc_loss == "bce":
        return nn.functional.softplus(scores).clamp(max=CLIP)  # -log(1 - sigmoid(D))
    return (1 - 0.25 * (scores - 1).square()).clamp(min=0)


def discriminator_loss(net: nn.Module, policy: Tensor, expert: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on (M, KF) normalized pairs from each side, and scalars to log under amp/."""
    expert = expert.detach().requires_grad_()
    policy_scores, expert_scores = net(policy), net(expert)
    if args.disc_loss == "bce":
        loss = 0.5 * (nn.functional.softplus(policy_scores).mean() + nn.functional.softplus(-expert_scores).mean())
    else:
        loss = 0.5 * ((policy_scores + 1).square().mean() + (expert_scores - 1).square().mean())
    # A discriminator that is flat at the clips slopes gently toward them, which is what the policy needs to climb.
    (slope,) = torch.autograd.grad(expert_scores.sum(), expert, create_graph=True)
    penalty = slope.square().sum(-1).mean()
    return loss + args.disc_grad_penalty / 2 * penalty, {
        "disc_loss": loss,
        "grad_penalty": penalty,
        "policy_pred": policy_scores.mean(),
        "expert_pred": expert_scores.mean(),
        "accuracy_policy": (policy_scores < 0).float().mean(),
        "accuracy_expert": (expert_scores > 0).float().mean(),
    }


def roughness(agent: Agent, rollout: Rollout, count: int = 128) -> Tensor:
    """The squared jump of the mean action over a step, in deviations, at `count` of the steps (Mysore et al., 2021).

    Noisy updates add up to a jitter that the rewards are too coarse to take out again. This has an exact gradient.
    """
    chosen = torch.randint(rollout.rewards.numel(), (count,), device=rollout.obs.device)
    obs = torch.cat([rollout.obs.flatten(0, 1)[chosen], rollout.final_obs.flatten(0, 1)[chosen]])
    means, log_std = agent.policy(agent.actor_norm(agent.layout.select(obs, "actor")))
    before, after = (means / log_std.detach().exp()).chunk(2)
    return (after - before).square().sum(-1).mean()


@torch.no_grad()
def with_mirror_images(agent: Agent, batch: Batch, mirror: "Mirror") -> Batch:
    """Each sample, and its image with left and right exchanged, which has the same return. It is the action's noise
    that is mirrored: an asymmetric policy would never take the mirrored action, and its ratio would explode."""
    actor_obs = mirror.normalized("actor", batch.actor_obs, agent.actor_norm)
    means, log_stds = agent.policy(actor_obs)
    actions = means + log_stds.exp() * mirror("action", (batch.actions - batch.means) / batch.log_stds.exp())
    images = batch._replace(
        actor_obs=actor_obs,
        critic_obs=mirror.normalized("critic", batch.critic_obs, agent.critic_norm),
        actions=actions,
        means=means,
        log_stds=log_stds.expand_as(means),
        log_probs=gaussian_log_prob(actions, means, log_stds),
    )
    return Batch(*map(torch.cat, zip(batch, images, strict=True)))


ASYMMETRY_COEF = 0.01


def asymmetry(agent: Agent, actor_obs: Tensor, mirror: "Mirror") -> Tensor:
    """The squared gap, in deviations, between the mean action at an image and the mirrored one (Yu et al., 2018).

    Images move both sides alike, so nothing in them closes a gap. Without this it grows until the policy falls.
    """
    means, log_std = agent.policy(torch.cat([actor_obs, mirror.normalized("actor", actor_obs, agent.actor_norm)]))
    here, there = means.chunk(2)
    return ((mirror("action", here) - there) / log_std.detach().exp()).square().sum(-1).mean()


# ====================================================== THE FOLD ======================================================
# A change to the algorithm needs nothing from here on. This is all that the plumbing knows of the agent: calling it
# gives the deployed action, and `sample(...)[0]` a noisy one; it is a Module with `layout` and `action_space`; and
# `set_std` serves a run that goes on with another --init-std.

# ------------------------------------------ Machinery: clips and features -------------------------------------------

MAX_MOTION_BYTES, MAX_MOTION_FRAMES = 2**30, 1_000_000  # in one file; nine hours at 30 frames a second
MAX_MOTION_FPS, QUATERNION_SLACK = 10_000, 0.2  # the slack is in length: Gymnasium's own resets are 0.1 off
FREE, BALL, SLIDE, HINGE = range(4)  # MuJoCo's joint types
QPOS_WIDTH, QVEL_WIDTH = np.array([7, 4, 1, 1]), np.array([6, 3, 1, 1])


def check_amp_args(args: Args) -> None:
    require(args, "style_weight motion_reset_prob", lambda x: 0 <= x <= 1, "from 0 to 1")
    require(
        args, "disc_learning_rate disc_grad_penalty smooth_coef", lambda x: 0 <= x < math.inf, "a number, 0 or more"
    )
    require(args, "disc_steps disc_replay_size motion_fps", lambda x: 1 <= x < math.inf, "1 or more")
    require(args, "disc_batch_size", lambda x: x >= 2, "2 or more")
    require(args, "disc_frames", lambda x: 2 <= x <= 100, "from 2 to 100")
    require(args, "motion_weights", lambda x: len(x) in (0, len(args.motions)), "one number for each of --motions")
    require(args, "motion_weights", lambda x: all(0 < weight < math.inf for weight in x), "numbers above 0")
    if not args.motions and args.env_id == Args.env_id and not importlib.util.find_spec("amp_kit"):
        raise UserError("Name a task and its clips: --env-id ID --motions FILE.npz. The default ones need amp_kit.")


def robot_root(model: Any) -> int:
    """The robot's base body, in a scene that may hold other things. The robot is the tree with driven joints, or else
    with the most. Its base is the body that travels, or the top of the tree if the robot is fixed in place."""
    driven, trees = model.actuator_trnid[model.actuator_trntype == 0, 0], model.body_rootid[model.jnt_bodyid]
    top = trees[driven[0]] if len(driven) else np.bincount(trees).argmax()
    first = model.jnt_bodyid[trees == top][0]
    undriven = np.setdiff1d(np.flatnonzero(model.jnt_bodyid == first), driven)
    return int(first if SLIDE in model.jnt_type[undriven] else top)  # a free joint is always at the top


def default_motion(env: Any) -> tuple[str, dict[str, Any]]:
    """A name and a clip for when there are no --motions: what the env's `default_motion()` gives, as a file's keys."""
    if not hasattr(env.unwrapped, "default_motion"):
        raise UserError("This env has no clip of its own. Give --motions FILE.npz.")
    return "(the env's own clip)", env.unwrapped.default_motion()


def read_motion(path: str) -> dict[str, np.ndarray]:
    """The arrays of a motion file. Pickles are refused, so nothing in it can run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_MOTION_BYTES:
                raise UserError(f"--motions {path} holds more than {MAX_MOTION_BYTES >> 30} GB. Cut it into clips.")
        with np.load(path, allow_pickle=False) as file:
            return {key: file[key] for key in "fps qpos joint_names features feature_names".split() if key in file}
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"--motions {path} is not a readable .npz of plain arrays ({error}). "
            "`python -m amp_kit convert` makes one from other formats."
        ) from None


def check_frames(name: str, clip: dict[str, Any], key: str, dt: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A clip's frames, their times, and the times of the env's steps along it."""
    if key not in clip or "fps" not in clip:
        raise UserError(f"--motions {name} needs 'fps' and '{key}'. `python -m amp_kit convert` reads other layouts.")
    frames, fps = np.asarray(clip[key]), np.ravel(clip["fps"])
    if fps.shape != (1,) or fps.dtype.kind not in "fiu" or not 1 <= fps[0] <= MAX_MOTION_FPS:
        raise UserError(f"--motions {name}: fps is {clip['fps']}. Give frames a second, from 1 to {MAX_MOTION_FPS:,}.")
    if frames.ndim != 2 or frames.dtype.kind not in "fiu":
        raise UserError(f"--motions {name}: '{key}' is {frames.dtype} {frames.shape}, not one row of numbers a frame.")
    if len(bad := np.argwhere(~np.isfinite(frames))):
        frame, column = bad[0]
        raise UserError(f"--motions {name}: '{key}' is {frames[frame, column]} at frame {frame}, column {column}.")
    steps = math.floor((len(frames) - 1) / float(fps[0]) / dt + 1e-6) + 1
    if not 3 <= steps <= MAX_MOTION_FRAMES:
        raise UserError(f"--motions {name} lasts {steps} of the env's steps. A clip needs 3 to {MAX_MOTION_FRAMES:,}.")
    times = np.arange(len(frames)) / float(fps[0])
    return frames.astype(float), times, np.minimum(np.arange(steps) * dt, times[-1])


def in_model_order(name: str, qpos: np.ndarray, joint_names: Any, model: Any) -> np.ndarray:
    """Sort a clip's columns into the model's order. The names may leave out a leading free joint."""
    ours = [model.joint(j).name for j in range(model.njnt)]
    theirs = ours if joint_names is None else np.ravel(joint_names).astype(str).tolist()
    if model.jnt_type[0] == FREE and ours[0] not in theirs and len(theirs) < len(ours):
        theirs = [ours[0], *theirs]
    if theirs != ours and (sorted(theirs) != sorted(ours) or len(set(theirs)) < len(theirs)):
        missing, extra = [j for j in ours if j not in theirs], [j for j in theirs if j not in ours]
        raise UserError(
            f"--motions {name} must name each joint of the model once. It lacks {missing} and has {extra} besides. "
            "Convert it for this --env-id."
        )
    if qpos.shape[1] != model.nq:
        raise UserError(f"--motions {name} has {qpos.shape[1]} columns of qpos, but the model has {model.nq}.")
    if theirs == ours:
        return qpos
    widths = [QPOS_WIDTH[model.jnt_type[ours.index(joint)]] for joint in theirs]
    columns = dict(zip(theirs, np.split(qpos, np.cumsum(widths)[:-1], axis=1), strict=True))
    return np.hstack([columns[joint] for joint in ours])


def looks_like_xyzw(root: np.ndarray, times: np.ndarray) -> bool:
    """Whether a free joint's (T, 7) is more upright, and faces more where it goes, with the scalar read last."""
    velocity = np.gradient(root[:, :3], times, axis=0)
    travel = velocity / np.maximum(np.linalg.norm(velocity, axis=1, keepdims=True), 0.3)

    def sense(scalar_first: bool) -> float:
        rotation = Rotation.from_quat(root[:, 3:], scalar_first=scalar_first)
        upright, forward = rotation.apply([0, 0, 1])[:, 2], (rotation.apply([1, 0, 0]) * travel).sum(1)
        return np.mean(upright + forward + 0.6 * np.cos(rotation.magnitude() / 2))

    return sense(scalar_first=False) > sense(scalar_first=True) + 0.5


def check_radians(joint: str, angles: np.ndarray, low: float, high: float) -> float:
    """The angle that is farthest from the middle of a hinge's range."""
    worst = angles.flat[np.abs(angles - (low + high) / 2).argmax()]
    if not low - math.pi <= worst <= high + math.pi:
        raise UserError(f"{joint} reaches {worst:.1f}, which cannot be radians. Is the clip in degrees?")
    return worst


def fit_qpos(name: str, clip: dict[str, Any], model: Any, dt: float) -> np.ndarray:
    """Check a clip against the model, and give its qpos in the model's order, one row for each step of the env."""
    qpos, times, steps = check_frames(name, clip, "qpos", dt)
    qpos, columns = in_model_order(name, qpos, clip.get("joint_names"), model), []
    for j, values in enumerate(np.split(qpos, model.jnt_qposadr[1:], axis=1)):
        joint, kind = f"--motions {name}: joint '{model.joint(j).name or j}'", model.jnt_type[j]
        if kind == HINGE and model.jnt_limited[j]:
            low, high = model.jnt_range[j]
            worst = check_radians(joint, values, low, high)
            if not low - 0.3 <= worst <= high + 0.3:
                warnings.warn(f"{joint} reaches {worst:.2f}, outside its range {low:.2f} to {high:.2f}.", stacklevel=1)
        elif kind == HINGE:
            values = np.unwrap(values, axis=0)  # a wheel that passes pi has not jumped
        if kind != BALL:
            columns.append(make_interp_spline(times, values[:, :3], k=1)(steps))
        if kind in (FREE, BALL):
            lengths = np.linalg.norm(values[:, -4:], axis=1)
            if len(bad := np.flatnonzero(np.abs(lengths - 1) > QUATERNION_SLACK)):
                frame = bad[0]
                raise UserError(
                    f"{joint} needs a unit quaternion, but its length is {lengths[frame]:.2f} at frame {frame}."
                )
            if kind == FREE and model.jnt_bodyid[j] == robot_root(model) and looks_like_xyzw(values, times):
                warnings.warn(f"{joint} has quaternions that look like xyzw. MuJoCo's order is wxyz.", stacklevel=1)
            rotations = Slerp(times, Rotation.from_quat(values[:, -4:], scalar_first=True))(steps)
            columns.append(rotations.as_quat(canonical=True, scalar_first=True))
    return np.hstack(columns)


def load_motion(path: str, model: Any, dt: float) -> np.ndarray:
    return fit_qpos(path, read_motion(path), model, dt)


class MujocoFeatures:
    """Motion features for any MuJoCo body, blind to where it is and which way it faces: everything is measured in the
    root's frame. They are height, the up direction, joint angles, velocities and the positions of the limbs' ends."""

    def __init__(self, model: Any) -> None:
        import mujoco

        self.mujoco, self.model, self.data = mujoco, model, mujoco.MjData(model)  # its own: the env's is left alone
        self.root = robot_root(model)
        bodies = np.flatnonzero(model.body_rootid == model.body_rootid[self.root])
        ours, at_root = np.isin(model.jnt_bodyid, bodies), model.jnt_bodyid == self.root
        travels = at_root & np.isin(model.jnt_type, (FREE, SLIDE))
        angles = ours & ~(at_root & travels.any())  # a root that travels has its pose in the height and up direction
        self.angles = np.repeat(angles, QPOS_WIDTH[model.jnt_type])
        self.balls = model.jnt_qposadr[model.jnt_type == BALL]
        linear = travels[model.dof_jntid] & (np.arange(model.nv) < model.jnt_dofadr[model.dof_jntid] + 3)
        self.rates = ours[model.dof_jntid] & ~linear
        free = model.jnt_type[model.dof_jntid[linear]] == FREE
        self.linear, self.axes = linear, np.eye(3) if free.any() else model.jnt_axis[model.dof_jntid[linear]]
        self.ends = bodies[~np.isin(bodies, model.body_parentid)]

        joints = np.array([model.joint(j).name or f"joint {j}" for j in range(model.njnt)])
        self.names = ["root height", *(f"root {what} {axis}" for what in ("up", "velocity") for axis in "xyz")]
        self.names += [f"{joint} angle" for joint in np.repeat(joints, QPOS_WIDTH[model.jnt_type])[self.angles]]
        self.names += [f"{joint} velocity" for joint in joints[model.dof_jntid][self.rates]]
        self.names += [f"{model.body(end).name or end} {axis}" for end in self.ends for axis in "xyz"]

    def __call__(self, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        data = self.data
        data.qpos[:] = qpos
        for start in self.balls:
            data.qpos[start : start + 4] *= math.copysign(1, qpos[start])  # q and -q are one rotation
        self.mujoco.mj_kinematics(self.model, data)
        position, frame = data.xpos[self.root], data.xmat[self.root].reshape(3, 3)
        velocity, ends = qvel[self.linear] @ self.axes @ frame, (data.xpos[self.ends] - position) @ frame
        return np.concatenate(
            [position[2:], frame[2], velocity, data.qpos[self.angles], qvel[self.rates], ends.ravel()]
        )


def velocity_between(model: Any, before: np.ndarray, after: np.ndarray, dt: float) -> np.ndarray:
    """Clips have no velocities but these. So the policy's are measured alike, or the difference would give it away."""
    sys.modules["mujoco"].mj_differentiatePos(model, qvel := np.empty(model.nv), dt, before, after)
    return qvel


class MotionEnv(gym.Wrapper):
    """A MuJoCo env that has an `amp` observation, its own or the default, and can start from a given state."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        sim: Any = env.unwrapped
        self.sim, self.leaves = sim, leaves(env.observation_space)
        self.features = None if amp_keys(env.observation_space) else MujocoFeatures(sim.model)
        if self.features:
            spaces = {key: leaf for key, (_, leaf) in self.leaves.items()}
            amp = gym.spaces.Box(-np.inf, np.inf, (len(self.features.names),))
            self.observation_space = gym.spaces.Dict(spaces | {"amp": amp})
        self.draw_start: Callable[[np.random.Generator], Any] = lambda _: None
        self.own_reset, sim.reset_model = sim.reset_model, self.reset_model  # beneath the user's wrappers

    def reset_model(self) -> Any:
        """A clip's state replaces the first one that the env sets, so that a history which it then fills is right."""
        sim = self.sim
        start = functools.cache(lambda: self.draw_start(sim.np_random))  # drawn once, after the env's own draws

        def set_state(*own: Any, **named: Any) -> None:
            del sim.set_state  # the env's own method again
            sim.set_state(*own, **named)
            if start():
                sim.set_state(*start())

        sim.set_state = set_state
        obs = self.own_reset()
        vars(sim).pop("set_state", None)
        if not start() or np.array_equal(np.r_[sim.data.qpos, sim.data.qvel], np.concatenate(start())):
            return obs
        sim.set_state(*start())  # the env wrote its state in another way, or moved on from it
        return sim._get_obs()

    def with_features(self, obs: Any, qvel: np.ndarray) -> dict[str, Any]:
        assert self.features
        parts = {key: functools.reduce(operator.getitem, path, obs) for key, (path, _) in self.leaves.items()}
        return parts | {"amp": self.features(self.sim.data.qpos, qvel)}

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return self.with_features(obs, self.sim.data.qvel) if self.features else obs, info

    def step(self, action: Any) -> Any:
        if not self.features:
            return self.env.step(action)
        before = self.sim.data.qpos.copy()
        obs, *rest = self.env.step(action)
        return self.with_features(obs, velocity_between(self.sim.model, before, self.sim.data.qpos, self.sim.dt)), *rest


def amp_keys(space: gym.Space) -> list[str]:
    return [key for key in leaves(space) if key.split(".")[0] == "amp"]


def add_amp_group(envs: "Envs", args: Args) -> None:
    """Have the envs' observations carry the motion features, as a third group beside the actor's and the critic's."""
    _box_bounds(envs.action_space, args)  # a clip is tried with the middle of them
    space = envs.layout.space
    if json.loads(args.env_wrappers):
        bare = envs.env.unwrapped.observation_space
        wrapped, own = ([leaves(x)[key][1].shape for key in amp_keys(x)] for x in (space, bare))
        if (own and wrapped != own) or any(getattr(x, "num_repeats", 1) > 1 for x in _layers(envs.env)):
            raise UserError("--env-wrappers repeats actions or changes the 'amp' key, so no clip could match a policy.")
    if isinstance(envs, SingleEnvs) and hasattr(envs.env.unwrapped, "reset_model"):
        envs.envs = [MotionEnv(env) for env in envs.envs]
        envs.env, space = envs.envs[0], envs.envs[0].observation_space
    if not amp_keys(space):
        raise UserError(f"--env-id {args.env_id} is no Gymnasium MuJoCo env, so it needs an 'amp' observation key.")
    envs.layout = Layout(
        space, {group: list(keys) for group, keys in envs.layout.groups.items()} | {"amp": amp_keys(space)}
    )


def _start_with(envs: "Envs", draw_start: Callable[[np.random.Generator], Any]) -> None:
    for layer in _layers(envs):
        if "draw_start" in dir(layer):
            layer.draw_start = draw_start


def _takes_qpos(env: Any) -> bool:
    if isinstance(env, MotionEnv):
        return hasattr(env.unwrapped, "_get_obs")
    return hasattr(env.unwrapped, "draw_start") and hasattr(env.unwrapped, "model")


def pose_clip(env: Any, layout: "Layout", qpos: np.ndarray) -> tuple[Tensor, list[tuple[np.ndarray, np.ndarray]]]:
    """Put each frame into the simulator, an env or VectorEnvs, and read it as the policy's states are read. Also
    returns the states that an episode can start from: those that do not end it on the first step."""
    envs = env if isinstance(env, VectorEnvs) else SingleEnvs([env], layout)
    sim, space, rows, ended = envs.env.unwrapped, envs.action_space, [], []
    states = [(after, velocity_between(sim.model, before, after, sim.dt)) for before, after in itertools.pairwise(qpos)]
    low, high = np.nan_to_num([space.low, space.high]) / 2
    idle = torch.tensor(np.where(np.isfinite(space.high - space.low), high + low, 0)).expand(
        envs.num_envs, *space.shape
    )
    for first in range(0, len(states), envs.num_envs):
        waiting = [states[i % len(states)] for i in range(first, first + envs.num_envs)]
        _start_with(envs, lambda _, waiting=waiting: waiting.pop(0) if waiting else None)  # type: ignore[misc]
        envs.reset(seed=0)
        if waiting:
            raise UserError("The env's reset must call `draw_start` once for each env, in their order.")
        rows.append(layout.select(envs.obs, "amp").cpu())
        ended += envs.step(idle.float()).terminated.tolist()
    envs.log.clear()
    return torch.cat(rows)[: len(states)], [state for state, over in zip(states, ended, strict=False) if not over]


def _fit_features(name: str, clip: dict[str, Any], names: Sequence[str] | None, size: int, dt: float) -> Tensor:
    """A clip's features in the env's order, one row for each of its steps."""
    frames, times, steps = check_frames(name, clip, "features", dt)
    if frames.shape[1] != size:
        raise UserError(f"--motions {name} has {frames.shape[1]} features, but the env's 'amp' has {size}.")
    if names and (theirs := np.ravel(clip.get("feature_names", names)).astype(str).tolist()) != list(names):
        if sorted(theirs) != sorted(set(names)):
            lacks = sorted({*names} - {*theirs})[:5]
            raise UserError(f"--motions {name} must name each of the env's amp_names once. It lacks {lacks}.")
        frames = frames[:, [theirs.index(each) for each in names]]
    return torch.tensor(make_interp_spline(times, frames, k=1)(steps)).float()


class Motions:
    """The clips as pairs of successive features, and as states for episodes to start from."""

    def __init__(self, envs: "Envs", args: Args) -> None:
        env, sim, size = envs.env, envs.env.unwrapped, sum(envs.layout.groups["amp"].values())
        dt = getattr(sim, "dt", getattr(sim, "step_dt", args.motion_fps and 1 / args.motion_fps))
        if dt is None:
            raise UserError(f"--env-id {args.env_id} has no `dt`. Give its steps a second with --motion-fps.")
        require(args, "motion_fps", lambda x: abs(x * dt - 1) < 1e-3, f"the env's rate, {1 / dt:g}, not a clip's")
        clips = [(path, read_motion(path)) for path in args.motions] or [default_motion(env)]
        weights = np.array(args.motion_weights or [1.0] * len(clips))
        pairs, self.starts = [], []
        for name, clip in clips:
            if "qpos" in clip and _takes_qpos(env):
                posed = envs if isinstance(envs, VectorEnvs) else env
                features, starts = pose_clip(posed, envs.layout, fit_qpos(name, clip, sim.model, dt))
                if args.motion_reset_prob and len(starts) < len(features):
                    bad = f"{len(features) - len(starts)} of {len(features)} frames"
                    warnings.warn(
                        f"--motions {name}: {bad} end an episode at once, so none starts there.", stacklevel=1
                    )
            elif "qpos" in clip and "features" not in clip:
                needs = "a MujocoEnv with _get_obs(), or an env with `model` and `draw_start`"
                raise UserError(f"--motions {name}: qpos needs {needs}. Give a 'features' clip (convert --features).")
            else:
                features, starts = _fit_features(name, clip, getattr(sim, "amp_names", None), size, dt), []
            require(args, "disc_frames", len(features).__ge__, f"at most the {len(features)} frames of {name}")
            pairs.append(features.unfold(0, args.disc_frames, 1).mT)  # clip by clip, so no pair spans two
            self.starts.append(starts)
        self.pairs = torch.cat(pairs)  # (all pairs, K, F)
        shares = weights / weights.sum()
        self.chances = torch.cat([torch.full((len(p),), s / len(p)) for p, s in zip(pairs, shares, strict=True)])
        default = env.features if isinstance(env, MotionEnv) else None
        self.names = default.names if default else getattr(sim, "amp_names", [f"amp[{i}]" for i in range(size)])

        usable = weights * [bool(starts) for starts in self.starts]
        if args.motion_reset_prob and usable.any():
            self.reset_prob, self.start_chances = args.motion_reset_prob, usable / usable.sum()
            _start_with(envs, self.draw_start)

    def draw_start(self, rng: np.random.Generator) -> Any:
        if rng.random() >= self.reset_prob:
            return None  # the env's own start, from which evaluation begins too
        starts = self.starts[rng.choice(len(self.starts), p=self.start_chances)]
        return starts[rng.integers(len(starts))]

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.pairs[torch.multinomial(self.chances, count, replacement=True, generator=generator)]

    def fits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Gaussians fitted to each feature, the policy's and the clips', as (2, F, 1): mean and log-deviation."""
        clip_mean = self.chances @ self.pairs[:, -1]
        clip_var = self.chances @ (self.pairs[:, -1] - clip_mean).square()

        def fit(mean: Tensor, var: Tensor) -> Tensor:  # the floor keeps the KL finite where a joint is held still
            return torch.stack([mean, (var + 1e-4).log() / 2])[..., None]

        return fit(*moments(features)[1:]), fit(clip_mean, clip_var)

    def culprits(self, policy: Tensor, clips: Tensor, gaps: Tensor) -> str:
        """The three features with the widest gaps."""

        def spread(fit: Tensor, i: int) -> str:
            return f"{fit[0, i, 0]:.2f} +- {fit[1, i, 0].exp():.2f}"

        worst = gaps.argsort(descending=True)[:3].tolist()
        return "; ".join(f"{self.names[i]} ({spread(policy, i)} against {spread(clips, i)})" for i in worst)


class Mirror:
    """Exchanges left and right. The env's `mirror` has, for each observation key and for "action", an order and signs:
    the image of x is signs * x[order]."""

    def __init__(self, envs: "Envs", args: Args) -> None:
        require(
            args, "env_wrappers", lambda x: not json.loads(x), "given without --mirror, as wrappers change the keys"
        )
        try:
            given = getattr(envs.env.unwrapped, "mirror", {})
        except gym.error.Error as error:
            raise UserError(f"--mirror: {error}") from None
        bounds, self.maps = _box_bounds(envs.action_space, args), {}
        for group, sizes in (envs.layout.groups | {"action": {"action": len(bounds["low"])}}).items():
            orders: list[Tensor] = []
            signs = []
            for key, size in sizes.items():
                order, sign = map(torch.as_tensor, given.get(key, ([], [])))
                whole = sorted(order.tolist()) == list(range(size)) and sign.shape == (size,)
                if not (whole and order[order].tolist() == list(range(size)) and (sign * sign[order] == 1).all()):
                    wanted = f"an order and signs for the {size} numbers of '{key}', which undo themselves"
                    raise UserError(f"--mirror: the env's `mirror` needs {wanted}.")
                orders.append(order + sum(len(x) for x in orders))
                signs.append(sign)
            self.maps[group] = torch.cat(orders), torch.cat(signs).float()
        center, scale = bounds["center"], bounds["scale"]
        if not (self("action", center).allclose(center) and self("action", scale).abs().allclose(scale)):
            raise UserError("--mirror: the bounds of the actions differ between left and right.")

    def __call__(self, group: str, x: Tensor) -> Tensor:
        order, signs = self.maps[group]
        return x[..., order] * signs.to(x.device)

    def normalized(self, group: str, x: Tensor, norm: RunningNorm) -> Tensor:
        """For an x that has been through `norm`, whose statistics need not be symmetric."""
        return norm(self(group, x / norm.scale() + norm.mean if norm.enabled else x))


def _judge(agent: Agent, prior: MotionPrior, args: Args, result: dict, env_state: dict) -> dict[str, float]:
    """An evaluation's return with style mixed in. The discriminator keeps changing, so its reward cannot compare two
    policies. Here a frame's style is 1 / (1 + its mean squared distance to the clips' nearest), in their deviations."""
    frames, playing = [], torch.tensor(True)
    with own_envs(args, min(args.eval_episodes, args.num_envs)) as envs:
        add_amp_group(envs, args)
        _set_env_state(envs, env_state)
        for step in itertools.islice(_play(agent, envs, args, seed=0), time_limit(envs)):
            frames.append(envs.layout.select(step.final_obs, "amp")[playing.expand(envs.num_envs)])
            if not (playing := playing & ~(step.terminated | step.truncated)).any():
                break
    clips = prior.either_way(prior.motions.sample(4096, torch.Generator().manual_seed(0))[:, -1])
    scale = (clips.std(0) + 0.1) * clips.shape[1] ** 0.5  # the 0.1 is for what a clip holds still
    gaps = torch.cat([torch.cdist(x / scale, clips / scale).amin(1) for x in torch.cat(frames).split(1024)])
    likeness = (1 / (1 + gaps.square())).mean().item()
    task, style = result.get("episodic_return", -math.inf), likeness * result["episodic_length"]
    return {"likeness": likeness, "score": (1 - args.style_weight) * task + args.style_weight * style}


class _Diagnosis:
    """The tags under amp/, and a warning when the discriminator has won."""

    def __init__(self, motions: Motions, args: Args) -> None:
        self.motions, self.warned = motions, not args.style_weight
        self.recent_kls: list[float] = []

    def __call__(self, pairs: Tensor, style: Tensor, task: Tensor, metrics: dict[str, float]) -> dict[str, float]:
        policy, clips = self.motions.fits(pairs[:, -1].cpu())
        kl = gaussian_kl(*policy, *clips)
        gaps = kl.minimum(gaussian_kl(*clips, *policy))  # the lesser of the two ways forgives mere jitter
        metrics["style_reward"], metrics["task_reward"] = style.mean().item(), task.mean().item()
        metrics["policy_expert_kl"] = kl.sum().item()

        # A discriminator is right nearly always even when all goes well. It has won if the policy comes no nearer.
        self.recent_kls = [*self.recent_kls[-99:], metrics["policy_expert_kl"]]
        stuck = len(self.recent_kls) == 100 and sum(self.recent_kls[50:]) > 0.8 * sum(self.recent_kls[:50])
        beaten = metrics["accuracy_policy"] > 0.98 and (gaps.max() > 6 or metrics["style_reward"] < 0.05)
        if stuck and beaten and not self.warned:
            self.warned = True
            warnings.warn(
                "The discriminator is saturated, so the style reward says little. The policy is given away by: "
                f"{self.motions.culprits(policy, clips, gaps)}. Check the clips for an offset, a sign or a unit.",
                stacklevel=1,
            )
        return {f"amp/{name}": value for name, value in metrics.items()}


# -------------------------------------------------- Plumbing: flags ---------------------------------------------------

# The weights need the first flags to stay as they are, and a run needs the second too.
NETWORK_FLAGS = ("hidden_sizes", "activation", "norm_obs", "disc_loss", "disc_hidden_sizes", "disc_frames")
RUN_FLAGS = ("env_id", "env_backend", "env_kwargs", "seed", "actor_obs", "critic_obs", "norm_reward", "motions")
# What a flag is worth to a run that was saved without it, and the last two to a script that lacks them.
_FORMER: dict[str, Any] = {"scale_lr": False, "env_wrappers": "{}", "reuse": 1, "kl_coef": 0.0}
_FORMER |= {"adv_floor": 0.0, "std_bonus": 0.0}
_FORMER_AMP = {"disc_frames": 2, "mirror": False, "best_by_style": False, "smooth_coef": 0.0}
_ABSENT = _FORMER | {"env_backend": "gymnasium", "style_weight": 0}


class UserError(Exception):
    """Something that the user can mend. `main` prints it without a traceback."""


def flag(name: str, value: Any) -> str:
    """A flag and its value, as they are typed."""
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {' '.join(map(str, value)) if isinstance(value, tuple) else value}".rstrip()


def require(args: Args, names: str, holds: Callable[[Any], bool], wanted: str) -> None:
    for name in names.split():
        if (value := getattr(args, name, None)) is not None and not holds(value):
            raise UserError(f"{flag(name, value)} will not do: it must be {wanted}.")


def _is_json_object(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False


def check_args(args: Args) -> None:
    require(args, "num_envs num_steps num_minibatches update_epochs", lambda x: 1 <= x <= 2**20, "from 1 to 1,048,576")
    require(args, "num_steps", lambda _: args.batch_size <= 2**27, "at most 2^27 samples an update, over all envs")
    require(args, "save_interval eval_interval eval_episodes", lambda x: x >= 0, "0 or more")
    require(args, "seed", lambda x: 0 <= x < 2**32, "from 0 to 2^32 - 1")
    require(
        args, "learning_rate vf_coef bound_coef kl_coef adv_floor", lambda x: 0 <= x < math.inf, "a number, 0 or more"
    )
    require(args, "reuse", lambda x: 1 <= x <= 1024 and x * args.batch_size <= 2**27, "1 to 1,024, within 2^27 samples")
    require(args, "desired_kl target_kl clip_coef max_grad_norm", lambda x: x > 0, "above 0")
    require(args, "learning_rate", lambda x: x > 0 or not args.desired_kl, "above 0, or given with --desired-kl None")
    require(args, "ent_coef std_bonus", math.isfinite, "a finite number")
    require(args, "gamma gae_lambda", lambda x: 0 <= x <= 1, "from 0 to 1")
    require(args, "init_std", lambda x: MIN_STD <= x <= MAX_STD, f"from {MIN_STD} to {MAX_STD}")
    require(args, "hidden_sizes disc_hidden_sizes", lambda x: all(1 <= n <= 2**14 for n in x), "widths of 1 to 16,384")
    batch = f"{args.batch_size} samples (--num-envs x --num-steps)"
    half = args.batch_size * args.num_rollouts // 2
    require(args, "num_minibatches", lambda x: x <= half, f"at most half of an update's {batch}, times --reuse")
    require(args, "total_timesteps", lambda x: x >= args.batch_size, f"at least one update of {batch}")
    require(args, "evaluate", lambda x: not x or bool(args.checkpoint), "given with --checkpoint FILE")
    require(args, "watch", lambda x: not x or args.evaluate and args.eval_episodes > 0, "given with --evaluate")
    require(args, "keep_checkpoints", lambda x: not x or args.save_model, "given without --no-save-model")
    require(args, "export", lambda x: not (Path(x).is_dir() or x.endswith(".pt")), "a file name such as policy.onnx")
    require(args, "env_kwargs", _is_json_object, """a JSON object, such as '{"g": 9.8}'""")
    require(args, "env_wrappers", _is_json_object, """a JSON object, such as '{"RepeatAction": {"num_repeats": 2}}'""")
    pairs = json.loads(args.env_wrappers, object_pairs_hook=list)
    require(args, "env_wrappers", lambda _: len(pairs) == len(dict(pairs)), "free of names that come twice")


def _respell(argv: Sequence[str]) -> Iterator[str]:
    """Flags as W&B's agent and people write them (--norm_adv=False, [256, 256], 1e6), in tyro's spelling."""
    kinds = {field.name: str(field.type) for field in dataclasses.fields(Args)}
    starts = [i for i, word in enumerate(argv) if i == 0 or word.startswith("--")]
    for words in (argv[start:end] for start, end in itertools.pairwise([*starts, len(argv)])):
        option, text = re.split("[= ]", " ".join(words) + " ", maxsplit=1)
        name, text = option[2:].replace("-", "_"), text.strip()
        with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):  # then tyro has the last word
            kind, value = kinds[name], ast.literal_eval(text.title() if text.isalpha() else text)
            if "bool" in kind and value in (True, False):
                words = [flag(name, bool(value))]
            elif "tuple" in kind and isinstance(value, list | tuple):
                words = [option, *map(str, value)]
            elif "int" in kind and isinstance(value, float) and value.is_integer():
                words = [option, str(int(value))]
            elif "None" in kind and "str" not in kind and value is None:
                words = [option, "None"]
            elif name in ("env_kwargs", "env_wrappers") and not _is_json_object(text):
                words = [option, json.dumps(value)]
        yield from words


def starting_point(args: Args) -> Path:
    """--checkpoint, until the run that it began has saved. From then on that file may change or go."""
    latest = Path(args.run_dir or "", "latest.pt")
    return latest if args.run_dir and latest.exists() and not args.evaluate else Path(str(args.checkpoint))


def _completed(saved: dict[str, Any]) -> dict[str, Any]:
    """A run's flags, and for each that is newer than the run, the value under which it goes on as it was."""
    return _FORMER | (_FORMER_AMP if "motions" in saved else {}) | saved


def _read_summary(folder: str | Path) -> dict[str, Any]:
    """A run's summary.json, if it has one, with its flags as they were before JSON dropped tuples and infinity."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        summary = json.loads(Path(folder, "summary.json").read_bytes())
        for name, x in summary["args"].items():
            infinite = x is None and Args.__annotations__.get(name) is float
            summary["args"][name] = tuple(x) if isinstance(x, list) else math.inf if infinite else x
        return summary | {"args": _completed(summary["args"])}
    return {}


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Typed flags win over those of the run in --run-dir or --checkpoint, and those over the defaults."""
    words = list(_respell(sys.argv[1:] if argv is None else argv))
    args, own = tyro.cli(Args, args=words), "run_dir|evaluate|watch|check"
    if args.run_dir and not args.evaluate and (latest := Path(args.run_dir, "latest.pt")).exists():
        saved = load_checkpoint(latest)["args"]
    elif args.checkpoint:  # a new run, with an output of its own
        saved = load_checkpoint(args.checkpoint)["args"]
        own += "|exp_name|save_model|keep_checkpoints|checkpoint|export|capture_video|track|cuda|wandb.*"
    elif args.run_dir and not args.evaluate and _read_summary(args.run_dir).get("status", "failed") != "failed":
        saved = _read_summary(args.run_dir)["args"]
    else:
        return args
    for name in saved.keys() & _ABSENT.keys() - vars(args).keys():
        if saved[name] != _ABSENT[name]:
            warnings.warn(f"The checkpoint has {flag(name, saved[name])}, which this script lacks.", stacklevel=1)
    defaults = {name: x for name, x in saved.items() if name in vars(args) and not re.fullmatch(own, name)}
    return tyro.cli(Args, args=words, default=Args(**defaults))


def derive_seed(*numbers: int) -> int:
    """Unrelated seeds from related numbers: with seed + i, runs 1 and 2 would share all their envs but one."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) % 2**30


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def set_up_torch(args: Args) -> torch.device:
    seed_everything(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    work = args.batch_size * args.num_rollouts // args.num_minibatches * sum(width**2 for width in args.hidden_sizes)
    if work < 2**26 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # small products gain nothing from threads, and crawl when cores are shared
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def _device(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


# --------------------------------------------------- Plumbing: envs ---------------------------------------------------


def leaves(space: gym.Space, path: tuple = ()) -> dict[str, tuple[tuple, gym.Space]]:
    """Dotted key -> (path, space) for each array in an observation. A bare array has the key "obs"."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)) or "obs": (path, space)}
    keys: Any = sorted(space.keys()) if isinstance(space, gym.spaces.Dict) else range(len(space))
    return {name: leaf for key in keys for name, leaf in leaves(space[key], (*path, key)).items()}


def choose_groups(space: gym.Space, args: Args) -> dict[str, list[str]]:
    """The keys that actor and critic see: those named by flags, else one of the usual pairs, else everything."""
    spaces = {key: leaf for key, (_, leaf) in leaves(space).items()}

    def under(name: str) -> list[str]:
        return [key for key in spaces if key == name or key.startswith(name + ".")]

    pairs = [("policy", "critic"), ("actor", "critic"), ("state", "privileged_state")]
    defaults = next(([[a], [c]] for a, c in pairs if under(a) and under(c)), [list(spaces)] * 2)
    groups = {}
    for group, names in (("actor", args.actor_obs or defaults[0]), ("critic", args.critic_obs or defaults[1])):
        if unknown := [name for name in names if not under(name)]:
            raise UserError(f"--{group}-obs {unknown[0]}: no such key. {args.env_id} has: {', '.join(spaces)}.")
        groups[group] = [key for key in spaces if any(key in under(name) for name in names)]
        for key in groups[group]:
            leaf = spaces[key]
            if leaf.shape is None or len(leaf.shape) + (leaf.dtype == np.uint8) >= 3:
                raise UserError(
                    f"--env-id {args.env_id}: observation '{key}' is an image or has no fixed shape ({leaf}). "
                    "Use an env with state observations, or name its state keys with --actor-obs and --critic-obs."
                )
    return groups


class Layout:
    """Flattens the keys that are in use into one float32 row, and knows each group's columns in it."""

    def __init__(self, space: gym.Space, groups: dict[str, list[str]]) -> None:
        self.space = space
        self.parts: list[tuple[tuple, gym.Space, slice]] = []
        self.keys: list[str] = []  # the key of each column
        for key in dict.fromkeys(itertools.chain(*groups.values())):
            path, leaf = leaves(space)[key]
            start = len(self.keys)
            self.keys += [key] * gym.spaces.flatdim(leaf)
            self.parts.append((path, leaf, slice(start, len(self.keys))))
        self.groups = {group: {key: self.keys.count(key) for key in keys} for group, keys in groups.items()}
        self.columns: dict[str, Any] = {}
        for group, keys in groups.items():
            found = [i for key in keys for i, owner in enumerate(self.keys) if owner == key]
            side_by_side = found == list(range(found[0], found[-1] + 1))
            self.columns[group] = slice(found[0], found[-1] + 1) if side_by_side else found  # a slice copies nothing

    def select(self, obs: Tensor, group: str) -> Tensor:
        return obs[..., self.columns[group]]

    def _fit(self, values: Any, columns: slice) -> Any:
        if (size := values.shape[-1]) != (declared := columns.stop - columns.start):  # else it might be broadcast
            raise UserError(f"Observation '{self.keys[columns.start]}' has size {size}, but its space has {declared}.")
        return values

    def write(self, row: np.ndarray, obs: Any) -> None:
        """Copy one env's observation into `row`. Discrete parts become one-hot."""
        for path, leaf, columns in self.parts:
            value = functools.reduce(operator.getitem, path, obs)
            is_box = type(leaf) is gym.spaces.Box  # the usual case, which gym.spaces.flatten is slow at
            row[columns] = self._fit(np.asarray(value).ravel() if is_box else gym.spaces.flatten(leaf, value), columns)

    def flatten(self, obs: Any) -> Tensor:
        """Copy a vector env's observation into an (N, D) tensor, on the device where it is."""
        parts = []
        for path, leaf, columns in self.parts:
            values = functools.reduce(operator.getitem, path, obs)
            if not isinstance(leaf, gym.spaces.Box):
                values = np.array([gym.spaces.flatten(leaf, value) for value in values])
            parts.append(self._fit(torch.as_tensor(values, dtype=torch.float32).reshape(len(values), -1), columns))
        return torch.cat(parts, dim=1)

    def torch_device(self, obs: Any) -> torch.device | None:
        """Where a torch env lives. None for a NumPy env."""
        value = functools.reduce(operator.getitem, self.parts[0][0], obs)
        return value.device if isinstance(value, Tensor) else None


class _EnvLog(dict[str, tuple[Any, Any]]):
    """The sum and the count of each number that envs have put in info["log"]."""

    def add(self, key: str, total: Any, count: Any) -> None:
        before = self.get(key, (0.0, 0))
        self[key] = before[0] + total, before[1] + count

    def read(self, log: Any) -> None:
        for key, value in log.items() if isinstance(log, dict) else ():
            if isinstance(value, np.ndarray) and f"_{key}" in log:  # Gymnasium's mask of the envs that gave one
                value = value[log[f"_{key}"]]
            with contextlib.suppress(TypeError):  # it is no number
                if not str(key).startswith("_"):
                    self.add(key, *(value.sum(), math.prod(value.shape)) if hasattr(value, "sum") else (value, 1))

    def means(self) -> dict[str, float]:
        """Since the last call."""
        return {f"env/{key}": float(total) / n for key in list(self) for total, n in [self.pop(key)] if n}


def success_of(info: dict) -> Any:
    return info.get("success", info.get("is_success", math.nan))


class SingleEnvs:
    """Ordinary envs, stepped in turn and reset as they end."""

    def __init__(self, envs: list[gym.Env], layout: Layout) -> None:
        self.envs, self.layout, self.num_envs, self.log = envs, layout, len(envs), _EnvLog()
        self.env: Any = envs[0]  # speaks for all
        self.action_space: Any = self.env.action_space

    def reset(self, seed: int) -> None:
        rows = np.empty((self.num_envs, len(self.layout.keys)), np.float32)
        for i, env in enumerate(self.envs):
            obs, _ = env.reset(seed=seed + i)
            self.layout.write(rows[i], obs)
        self.obs, self.device = torch.from_numpy(rows), self.layout.torch_device(obs)

    def step(self, actions: Tensor) -> Step:
        final, after = np.empty((2, *self.obs.shape), np.float32)
        reward, success = np.empty((2, self.num_envs), np.float32)
        terminated, truncated = np.empty((2, self.num_envs), bool)
        for i, (env, action) in enumerate(zip(self.envs, for_env(actions, self), strict=True)):
            obs, reward[i : i + 1], terminated[i], truncated[i], info = env.step(action)  # a reward may be of (1,)
            success[i] = success_of(info)
            self.layout.write(final[i], obs)
            if "log" in info:
                self.log.read(info["log"])
        after[:] = final
        for i in (terminated | truncated).nonzero()[0].tolist():
            self.layout.write(after[i], self.envs[i].reset()[0])
        self.obs = torch.from_numpy(after)
        return Step(*map(torch.from_numpy, (final, reward, terminated, truncated, success)))

    def close(self) -> None:
        for env in self.envs:
            env.close()


class VectorEnvs:
    """A natively vectorized env. Either it resets itself within the step, or `reset_done(mask)` does it for us."""

    def __init__(self, env: Any, layout: Layout, reset_done: Callable[[Any], Any] | None = None) -> None:
        self.env, self.layout, self.num_envs, self.reset_done = env, layout, env.num_envs, reset_done
        self.action_space, self.warned, self.log = env.single_action_space, False, _EnvLog()

    def reset(self, seed: int) -> None:
        obs, _ = self.env.reset(seed=seed)
        self.obs, self.device = self.layout.flatten(obs), self.layout.torch_device(obs)

    def step(self, actions: Tensor) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(for_env(actions, self))
        before, self.obs = self.obs, self.layout.flatten(obs)

        def own(value: Any, dtype: torch.dtype) -> Tensor:  # a copy, because envs write over what they returned
            value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float32))
            return value.to(before.device, dtype, copy=True).reshape(-1).expand(self.num_envs)

        if (rewards := math.prod(np.shape(reward))) != self.num_envs:  # else it would be broadcast
            raise UserError(f"The env gave {rewards} rewards for {self.num_envs} envs. It must give one for each.")
        reward = own(reward, torch.float)
        terminated, truncated = own(terminated, torch.bool), own(truncated, torch.bool)
        done, final = terminated | truncated, self.obs
        success = own(success_of(info), torch.float) if {"success", "is_success"} & set(info) else reward * math.nan
        if isinstance(info.get("final_info"), dict):
            success = torch.where(done, own(success_of(info["final_info"]), torch.float), success)
            self.log.read(info["final_info"].get("log"))

        given = info.get("final_obs", info.get("final_observation"))
        if self.reset_done:
            if done.any():
                fresh = self.layout.flatten(self.reset_done(done if self.device else done.numpy()))
                self.obs = final.index_put((done,), fresh[done] if len(fresh) == len(done) else fresh)
        elif isinstance(given, np.ndarray) and given.dtype == object:  # Gymnasium's form: None where not done
            final = final.clone()
            for i in done.nonzero()[:, 0].tolist():
                self.layout.write(final.numpy()[i], given[i])
        elif given is not None:
            final = torch.where(done[:, None], self.layout.flatten(given), final)
        else:
            final = torch.where(done[:, None], before, final)
            if not self.warned and done.any():
                self.warned = True
                warnings.warn("The env gives no info['final_obs'], so timeouts bootstrap from V(s_t).", stacklevel=1)
        self.log.read(info.get("log"))
        return Step(final, reward, terminated, truncated, success)

    def close(self) -> None:
        self.env.close()


Envs = SingleEnvs | VectorEnvs


def for_env(actions: Tensor, envs: Envs) -> Any:
    """Actions as the env takes them: tensors on its device, or an array of its dtype."""
    return actions.to(envs.device) if envs.device else actions.cpu().numpy().astype(envs.action_space.dtype)


def _any_actions(envs: Envs) -> Tensor:
    return torch.tensor(np.stack([envs.action_space.sample()] * envs.num_envs))


def _import(module: str, option: str) -> Any:
    if re.search(r"[/\\]|^\.|\.py$", module):
        raise UserError(f"{option}: name a module, not a file, as in my_module:Name, and run from its folder.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not have it
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and fails
        raise UserError(f"{option}: no module '{module}' here. Run from its folder, or install it.") from None


_warn_once = functools.cache(warnings.warn)


def find_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    warnings.filterwarnings("ignore", ".*settotalmass")  # about Gymnasium's own models: nothing a user can mend
    with contextlib.suppress(ImportError):  # MuJoCo's warnings once each, not at every time and into MUJOCO_LOG.TXT
        mujoco = importlib.import_module("mujoco")
        mujoco.set_mju_user_warning(lambda text: _warn_once(re.sub(r" at DOF \d+| Time = .*", "", text)))
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            _import(module, f"--env-id {env_id}")
        return gym.spec(name)
    except gym.error.Error as error:
        hint = "For an env of your own, write module:Env-v0. ManiSkill's, mjlab's and EnvPool's need --env-backend."
        raise UserError(f"--env-id {env_id}: {error} {hint}") from None


def construct(make: Callable, args: Args, *positional: Any, **extra: Any) -> Any:
    """Call an env's constructor with --env-kwargs, and tell the user's slips from bugs in the env."""
    kwargs = json.loads(args.env_kwargs)
    try:
        return make(*positional, **kwargs | extra)
    except (gym.error.Error, ImportError, OSError) as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not isinstance(error, gym.error.Error) and not raised_in.is_relative_to(Path(gym.__file__).parent):
            raise
        raise UserError(f"--env-id {args.env_id} with --env-kwargs {args.env_kwargs}: {error}") from None
    except TypeError as error:
        if unknown := [key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)]:
            raise UserError(f"--env-kwargs: {args.env_id} takes no '{unknown[0]}'. Respell it or drop it.") from None
        raise


def _wrap(env: gym.Env, args: Args) -> gym.Env:
    for name, kwargs in json.loads(args.env_wrappers).items():
        module, _, kind = name.rpartition(":")
        source = _import(module or "gymnasium.wrappers", f"--env-wrappers {name}")
        try:
            if not issubclass(getattr(source, kind), gym.Wrapper):  # a checkpoint may name it, so nothing else is run
                raise TypeError("it is not a gymnasium.Wrapper")
            env = getattr(source, kind)(env, **kwargs)
        except (AttributeError, TypeError, ValueError, AssertionError, gym.error.Error) as error:
            raise UserError(f"--env-wrappers {name} with {json.dumps(kwargs)}: {error}") from None
    return env


def layout_of(observation_space: gym.Space, action_space: gym.Space, args: Args) -> Layout:
    return Layout(observation_space, choose_groups(observation_space, args))


def _box_bounds(space: gym.Space, args: Args) -> dict[str, Tensor]:
    if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise UserError(f"--env-id {args.env_id} has {space} actions. Choose one with continuous Box actions.")
    exact_low, exact_high = torch.tensor(space.low).flatten(), torch.tensor(space.high).flatten()
    low, high = exact_low.float(), exact_high.float()  # where float32 rounds a bound outward, step back in
    low = low.where(low >= exact_low, low.nextafter(high))
    high = high.where(high <= exact_high, high.nextafter(low))
    bounded = high - low < 1e9  # some envs spell "no bound" as a huge number
    center, scale = torch.where(bounded, (high + low) / 2, 0), torch.where(bounded, (high - low) / 2, 1)
    return dict(center=center, scale=scale, low=low, high=high, bounded=bounded.float())


def make_vector_envs(args: Args, num_envs: int) -> VectorEnvs | None:
    """The env's natively vectorized form, or None if it has none or its single form is the safer one."""
    spec = find_spec(args.env_id)
    if spec.vector_entry_point is None or json.loads(args.env_wrappers):
        return None
    env = construct(gym.make_vec, args, spec, num_envs=num_envs)
    layout = layout_of(env.single_observation_space, env.single_action_space, args)
    mode, modes = env.metadata.get("autoreset_mode"), gym.vector.AutoresetMode
    if type(env) is gym.vector.SyncVectorEnv:  # its own reset would write over a final observation that is reused
        env.autoreset_mode = mode = modes.DISABLED
    if (mode is None and spec.entry_point is None) or mode in (modes.SAME_STEP, modes.SAME_STEP.value):
        return VectorEnvs(env, layout)  # GPU simulators do not declare their mode, and reset within the step
    if mode is not None and num_envs > 1:
        envs = VectorEnvs(env, layout, lambda mask: env.reset(options={"reset_mask": mask})[0])
        envs.reset(seed=0)  # an env may ignore the mask: try whether resetting env 0 leaves the others alone
        envs.action_space.seed(0)
        envs.step(_any_actions(envs))
        mask = torch.arange(num_envs, device=envs.device) == 0
        fresh = layout.flatten(env.reset(options={"reset_mask": mask if envs.device else mask.numpy()})[0])
        if torch.equal(fresh[1:], envs.obs[1:]):
            return envs
    elif mode is not None:  # with one env, every reset is a partial one
        return VectorEnvs(env, layout, lambda mask: env.reset()[0])
    env.close()
    if spec.entry_point is None:
        raise UserError(
            f"--env-id {args.env_id} resets on the step after an episode ends, which would put false transitions in "
            "the data. Give it reset(options={'reset_mask': mask}), same-step resets or a single-env entry_point."
        )
    return None


def make_single_envs(args: Args, num_envs: int, **extra: Any) -> SingleEnvs:
    spec = find_spec(args.env_id)
    require(
        args, "env_wrappers", lambda x: bool(spec.entry_point or not json.loads(x)), "for an env with a single form"
    )
    require(args, "num_envs", lambda _: num_envs <= 2**14, "at most 16,384 a process, for an env without a vector form")
    envs = [_wrap(construct(gym.make, args, spec, disable_env_checker=True, **extra), args) for _ in range(num_envs)]
    return SingleEnvs(envs, layout_of(envs[0].observation_space, envs[0].action_space, args))


def _layers(env: Any) -> list[Any]:
    """An env, and every wrapper and env inside it."""
    if isinstance(env, SingleEnvs | gym.vector.SyncVectorEnv):
        return [layer for each in env.envs for layer in _layers(each)]
    return [env, *_layers(env.env)] if isinstance(env, VectorEnvs | gym.Wrapper | gym.vector.VectorWrapper) else [env]


def _stateful(env: Any) -> list[tuple[str, Any]]:
    found = [layer for layer in _layers(env) if "load_state_dict" in dir(layer)]
    return [(type(x).__name__ if isinstance(x, gym.Wrapper | gym.vector.VectorWrapper) else "env", x) for x in found]


def _env_state(envs: Envs) -> dict[str, Any]:
    """A copy of what the first env and its wrappers keep in `state_dict()`, such as a curriculum's level."""
    if not (state := {name: layer.state_dict() for name, layer in _stateful(envs.env)}):
        return {}
    try:
        state = tree_map_only(np.generic, np.generic.item, tree_map_only(np.ndarray, torch.tensor, state))
        torch.save(state, buffer := io.BytesIO())
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True, map_location="cpu")
    except Exception:
        raise UserError("The env's state_dict() may hold only numbers, text, arrays, lists and dicts.") from None


def _set_env_state(envs: Envs, state: dict[str, Any] | None) -> None:
    def like(own: Any, saved: Any) -> Any:  # an array comes back as the kind that the env has under that key
        if isinstance(saved, Tensor):
            return saved.numpy() if isinstance(own, np.ndarray) else saved.to(getattr(own, "device", "cpu"))
        both = isinstance(own, dict) and isinstance(saved, dict)
        return {key: like(own.get(key), x) for key, x in saved.items()} if both else saved

    for name, layer in _stateful(envs):
        if state and name in state:
            layer.load_state_dict(like(layer.state_dict(), copy.deepcopy(state[name])))


def _check_env(envs: Envs, args: Args) -> None:
    """Try the env's contract before training, on a second instance unless there may be none."""
    name, state = f"--env-id {args.env_id}", _env_state(envs)
    if isinstance(envs.action_space, gym.spaces.Box):
        reach = _box_bounds(envs.action_space, args)["scale"]
        if stuck := (reach == 0).nonzero().flatten().tolist():
            problem = f"{name}: actions {stuck} have equal bounds, so they cannot move. A servo needs a ctrlrange."
            if len(stuck) == len(reach):
                raise UserError(problem)
            warnings.warn(problem, stacklevel=1)
        if reach.max() >= 50 and (noise := getattr(args, "init_std", 0) * reach.max()) > 2:
            fix = f"""--env-wrappers '{{"ClipAction": {{}}}}' or --init-std {max(0.4 / reach.max(), MIN_STD):.2g}"""
            warnings.warn(f"{name}: its bounds make the noise {noise:.0f} wide. If they mean none: {fix}", stacklevel=1)
    for wrapper in {type(x).__name__ for x in _layers(envs)} & {"NormalizeObservation", "NormalizeReward"}:
        harm = "whose statistics are not saved, and under which returns are not the task's. Take it off"
        warnings.warn(f"{name} is wrapped in {wrapper}, {harm}: this script normalizes by itself.", stacklevel=1)
    with contextlib.ExitStack() as stack:
        stack.callback(set_rng_states, rng_states())
        try:
            another = args.eval_episodes or isinstance(envs, SingleEnvs) and envs.num_envs > 1
            trial = stack.enter_context(own_envs(args, 1)) if another else envs
        except Exception as error:
            raise UserError(f"{name}: evaluation needs a second instance ({error!r}). Add --eval-episodes 0.") from None
        _set_env_state(trial, state)
        if isinstance(trial, SingleEnvs):
            try:
                result, one = trial.env.reset(), SingleEnvs([trial.env], trial.layout)
                if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                    raise ValueError("reset has no two values to unpack")
                one.obs, one.device = torch.zeros(1, len(one.layout.keys)), one.layout.torch_device(result[0])
                one.step(_any_actions(one))
            except (TypeError, ValueError) as error:
                if not re.search("values to unpack|keyword argument '(seed|options)'", str(error)):
                    raise
                raise UserError(
                    f"{name}: {error}. reset(*, seed=None, options=None) must return (obs, info), and step(action) "
                    "must return (obs, reward, terminated, truncated, info)."
                ) from None
        _set_env_state(trial, state)


_SPIKE = 100  # times as far out as anything usual
_LARGEST_BONUS = 1e3  # a reward up to this is taken as meant, however rare


def _without_spikes(x: Tensor, least: Tensor) -> Tensor:
    """x (T, N, D), with its median in place of each value that is off by more than `least` (D,) and by _SPIKE times
    more than anything in seven steps of eight. What happens more often than that is no accident."""
    steps = x.reshape(len(x), -1, len(least)) if len(x) >= 4 else x.reshape(-1, 1, len(least))
    if x.is_cpu and (steps.amax((0, 1)) - steps.amin((0, 1)) <= least).all():  # as nearly always
        return x
    median = steps.mean(1).median(0).values
    gaps = (steps - median).abs()
    usual = gaps.amax(1).kthvalue(len(steps) - (len(steps) + 4) // 8, dim=0).values
    return torch.where(gaps > torch.maximum(_SPIKE * usual, least), median, steps).reshape(x.shape)


def _find(rollout: Rollout, layout: Layout, global_step: int, is_bad: Callable[[Tensor], Tensor]) -> str | None:
    """Name the first bad number that the envs gave."""
    values = torch.cat([rollout.obs, rollout.final_obs, rollout.rewards[..., None]], dim=-1)
    names = [f"observation '{key}'" for key in layout.keys] * 2 + ["reward"]
    for t, env, column in is_bad(values).nonzero()[:1].tolist():
        where = f"step {t} of the rollout that began at global step {global_step}"
        return f"The {names[column]} of env {env} is {values[t, env, column]:g} at {where}."
    return None


def check_finite(rollout: Rollout, layout: Layout, global_step: int) -> None:
    """Stop before a NaN or an infinity reaches a normalizer, where it would stay for good."""
    if found := _find(rollout, layout, global_step, lambda values: ~values.isfinite()):
        raise UserError(f"{found} Mend the env: nothing of this rollout was learned or saved.")


# ----------------------------------------- Plumbing: metrics and evaluation -------------------------------------------

MAX_EVAL_STEPS = 10_000  # an evaluation episode is cut here, unless the env declares a time limit
VIDEO_SECONDS, VIDEO_FPS = 10, 20  # at most


class Episodes:
    """Adds up raw rewards into episodes, which run on from one rollout to the next."""

    carry: Tensor | float = 0.0

    def finished(self, rollout: Rollout) -> Tensor:
        """Return, length and success (at any step; NaN if the env never says) of each episode that ended."""
        steps, succeeded, reported = torch.ones_like(rollout.rewards), rollout.success > 0, ~rollout.success.isnan()
        counted = torch.stack([rollout.rewards, steps, succeeded, reported], dim=-1)  # (T, N, 4)
        sums, self.carry = running_sum(counted.double(), rollout.done[..., None], self.carry)
        returns, lengths, successes, reports = sums[rollout.done].unbind(1)
        return torch.stack([returns, lengths, torch.where(reports > 0, successes.sign(), math.nan)], dim=1)


def episode_means(episodes: Tensor, prefix: str = "charts/") -> dict[str, float]:
    means = zip(("episodic_return", "episodic_length", "success_rate"), episodes.nanmean(0).tolist(), strict=True)
    return {prefix + name: mean for name, mean in means if not math.isnan(mean)}


def _floats(values: list[Any]) -> list[float]:
    return torch.stack(values).flatten().tolist() if values and isinstance(values[0], Tensor) else values


def update_metrics(measured: list[dict[str, Any]], batch: Batch, args: Args) -> dict[str, float]:
    """Averages of what the minibatches measured, for the log alone. One that took no step has no gradient norm."""
    columns = {name: _floats([row[name] for row in measured if name in row]) for name in measured[0]}
    finite = {name: [x for x in column if math.isfinite(x)] for name, column in columns.items()}
    tried, steps = len(columns.get("grad_norm", [])), len(finite.get("grad_norm", []))
    metrics = {f"losses/{name}": sum(xs) / len(xs) if xs else math.nan for name, xs in finite.items()} | {
        "losses/explained_variance": (1 - (batch.returns - batch.values).var() / batch.returns.var()).item(),
        "update/epochs": tried / args.num_minibatches,
        "update/optimizer_steps": steps,
        "update/rejected_steps": tried - steps,
        "update/early_stopped": len(measured) - tried,
        "update/last_kl": columns["mean_kl_divergence"][-1],
    }
    if tried < len(measured):
        metrics["update/stop_epoch"], metrics["update/stop_minibatch"] = divmod(tried, args.num_minibatches)
        metrics["update/stop_kl"] = columns["approx_kl"][-1]
    return metrics


def _mostly_rejected(measured: list[dict[str, Any]]) -> bool:
    norms = _floats([row["grad_norm"] for row in measured if "grad_norm" in row])
    return 2 * sum(map(math.isfinite, norms)) < len(norms)


def rng_states() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    cuda = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    numpy = kind, np.asarray(keys).tolist(), *rest
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state(), "cuda": cuda}


def set_rng_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"][0])


@contextlib.contextmanager
def own_envs(args: Args, num_envs: int, **extra: Any) -> Iterator[Envs]:
    """Envs on a random stream of their own, the same every time. Training's stream is put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(set_rng_states, rng_states())
        seed_everything(derive_seed(args.seed, 1))
        yield stack.enter_context(contextlib.closing(make_envs(args, num_envs, **extra)))


def time_limit(envs: Envs) -> int:
    return getattr(getattr(envs.env, "spec", None), "max_episode_steps", None) or MAX_EVAL_STEPS


def _steps_a_second(envs: Envs) -> float:
    sim, repeats = envs.env.unwrapped, math.prod(getattr(x, "num_repeats", 1) for x in _layers(envs.env))
    return (sim.metadata.get("render_fps") or 1 / getattr(sim, "dt", 1 / VIDEO_FPS)) / repeats


@torch.no_grad()
def _play(agent: Agent, envs: Envs, args: Args, seed: int) -> Iterator[Step]:
    """The steps of the deployed policy, or with --eval-sample of the noisy one, without end."""
    agent = copy.deepcopy(agent).eval()
    envs.reset(derive_seed(args.seed, 2, seed))
    while True:
        obs, began = envs.obs.to(_device(agent)), time.perf_counter()
        if args.eval_sample:
            actions = agent.sample(obs, draw_noise(agent, 1, len(obs))[0])[0]
        else:
            actions = agent(envs.layout.select(obs, "actor"))
        yield Step(*(x.cpu() for x in envs.step(actions)))
        if args.watch:
            time.sleep(max(0, began + 1 / _steps_a_second(envs) - time.perf_counter()))


def evaluate(agent: Agent, args: Args, env_state: dict[str, Any] | None = None) -> dict[str, float]:
    """Each env counts its first episode alone: the first N to end would favour short ones."""
    rounds, results = math.ceil(args.eval_episodes / (1 if args.watch else args.num_envs)), []
    with own_envs(
        args, math.ceil(args.eval_episodes / rounds), **{"render_mode": "human"} if args.watch else {}
    ) as envs:
        for i in range(rounds):
            _set_env_state(envs, env_state)
            playing, totals = torch.ones(envs.num_envs, dtype=torch.bool), torch.zeros(envs.num_envs, 3).double()
            totals[:, 2] = math.nan  # return, length, success
            for step in itertools.islice(_play(agent, envs, args, seed=i), time_limit(envs)):
                totals[:, 0] += step.reward.where(playing, 0)
                totals[:, 1] += playing
                totals[:, 2] = totals[:, 2].fmax(step.success.where(playing, math.nan))
                playing &= ~(step.terminated | step.truncated)
                if not playing.any():
                    break
            else:
                warnings.warn(f"Evaluation episodes were cut after {time_limit(envs)} steps.", stacklevel=1)
            results.append(totals)
    episodes = torch.cat(results)[: args.eval_episodes]
    if broken := int(episodes[:, 0].isnan().sum()):
        warnings.warn(f"The mean return leaves out {broken} evaluation episodes with a NaN reward.", stacklevel=1)
    return episode_means(episodes, prefix="") | {"episodes": args.eval_episodes}


def film(agent: Agent, args: Args, seconds: float = VIDEO_SECONDS, env_state: dict[str, Any] | None = None) -> bytes:
    """The start of the first evaluation episode as an mp4, small and without effects: software rendering is slow."""
    with own_envs(args, 1, render_mode="rgb_array") as envs:
        _set_env_state(envs, env_state)
        env, fps = envs.env.unwrapped, _steps_a_second(envs)
        frames: list[np.ndarray] = []
        if renderer := getattr(env, "mujoco_renderer", None):
            renderer.width, renderer.height = min(renderer.width, 320), min(renderer.height, 240)
            env.model.vis.quality.offsamples = env.model.light_castshadow[:] = env.model.mat_reflectance[:] = 0
        stride = math.ceil(fps / VIDEO_FPS)
        for t, step in enumerate(_play(agent, envs, args, seed=0)):
            if frames and (step.terminated | step.truncated or t >= seconds * fps):
                break
            if t % stride == 0:
                frame = env.render()  # ManiSkill's is a batch of one, on the GPU if there is one
                frames.append(np.array(frame.squeeze(0).cpu() if isinstance(frame, Tensor) else frame))
    imwrite = importlib.import_module("imageio.v3").imwrite
    return imwrite("<bytes>", frames, extension=".mp4", plugin="FFMPEG", fps=fps / stride, macro_block_size=2)


def _deployment(envs: Envs, args: Args) -> dict[str, Any]:
    """What the env has for a robot's controller, such as its gains. Under wrappers that may no longer hold."""
    given = {} if json.loads(args.env_wrappers) else getattr(_layers(envs)[-1], "deployment", {})
    return json.loads(strict_json(given))


def _compare_deployment(checkpoint: dict[str, Any], now: dict[str, Any], source: Any) -> None:
    if changed := [key for key, x in checkpoint["run"].get("deployment", {}).items() if now.get(key, x) != x]:
        warnings.warn(f"{source} was trained with another {', '.join(changed)} than the env has now.", stacklevel=1)


def export_onnx(agent: Agent, path: str | Path, deployment: dict[str, Any] | None = None) -> None:
    """One file from raw actor observations to the env's actions. Its metadata has their layout, and `deployment`."""
    policy, sizes = copy.deepcopy(agent).cpu().eval(), agent.layout.groups["actor"]
    options: Any = dict(input_names=["obs"], output_names=["actions"], dynamic_shapes=[{0: "batch"}], verbose=False)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(policy, (torch.zeros(2, sum(sizes.values())),), dynamo=True, **options)
    metadata = (deployment or {}) | {"obs_layout": [{"key": key, "size": n} for key, n in sizes.items()]}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    write_file(Path(path), program.model_proto.SerializeToString())


def check_outputs(agent: Agent, args: Args) -> None:
    """Find out now, not after training, whether the export, the video and W&B can work."""
    for name, package in (("export", "onnxscript"), ("capture_video", "imageio_ffmpeg"), ("track", "wandb")):
        if getattr(args, name) and not importlib.util.find_spec(package):
            raise UserError(f"{flag(name, True)} needs a package: pip install {package.replace('_', '-')}")
    if args.export:
        write_file(trial := Path(f"{args.export}.trial"), b"")
        trial.unlink()
    if args.capture_video:
        try:
            film(agent, args, seconds=0)
        except Exception as error:
            raise UserError(
                f"--capture-video cannot film {args.env_id}: {error}. The env needs render_mode='rgb_array' and, for "
                "MuJoCo without a display, EGL (apt install libegl1 libgl1-mesa-dri). Or drop the flag."
            ) from None


# ----------------------------------------------- Plumbing: checkpoints ------------------------------------------------

FORMAT_VERSION = 1
MAX_CHECKPOINT_BYTES = 8 * 2**30
_HOW_TO_MEND = "Copy it again, or put a copy of another checkpoint of that run, such as best.pt, under its name."


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from None


def write_file(path: Path, data: bytes) -> None:
    """Atomic: whenever the process dies or the disk fills, `path` is the old file or the new one, whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def save_checkpoint(path: str | Path, checkpoint: dict[str, Any]) -> None:
    for name, part in checkpoint.items():
        if name != "run" and not all(x.isfinite().all() for x in tree_leaves(part) if isinstance(x, Tensor)):
            raise UserError(f"The {name} holds a NaN or an infinity, so {path} is left as it was.")
    torch.save(checkpoint, buffer := io.BytesIO())
    write_file(Path(path), buffer.getvalue())


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read plain data only: nothing in the file can run."""
    problem = "is not a checkpoint of these scripts. Use a run's latest.pt or best.pt."
    foreign, damaged = problem, f"is cut off or damaged. {_HOW_TO_MEND}"
    try:  # at each step, `problem` is what it would mean if that step failed
        with open(path, "rb") as file:
            problem = damaged if file.read(2) in (b"PK", b"P", b"", b"\0\0") else foreign
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_CHECKPOINT_BYTES:
                problem = f"holds more than the {MAX_CHECKPOINT_BYTES >> 30} GB that a checkpoint may."
            elif not archive.testzip():  # torch.load does not look at the checksums
                problem = foreign
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
                if (version := checkpoint["format_version"]) > FORMAT_VERSION:
                    problem = f"has the newer format {version}. This script reads up to {FORMAT_VERSION}: upgrade it."
                elif {"spaces", "agent"} <= checkpoint.keys():
                    return checkpoint | {"args": _completed(checkpoint["args"])}
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Name a run's .pt file.") from None
    except Exception:
        pass
    raise UserError(f"{path} {problem}")


def spaces_of(agent: Agent) -> dict[str, Any]:
    sizes = {f"{group} observations": agent.layout.groups[group] for group in ("actor", "critic")}
    return sizes | {"actions": agent.action_space.shape}


def _describe(space: Any) -> Any:
    """An array's space as plain data, which `_space` builds it from again."""
    fields = {name: getattr(space, name) for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)}
    return {name: np.asarray(value).tolist() for name, value in fields.items()} | {"dtype": str(space.dtype)}


def _space(described: dict[str, Any]) -> gym.Space:
    fields: Any = {name: np.array(x, described["dtype"])[()] for name, x in described.items() if name != "dtype"}
    if "low" in fields:
        return gym.spaces.Box(**fields, shape=fields["low"].shape, dtype=described["dtype"])
    discrete = gym.spaces.MultiDiscrete if "nvec" in fields else gym.spaces.Discrete
    return discrete(**fields) if "start" in fields else gym.spaces.MultiBinary(described["n"])


@torch.no_grad()
def _deployed(agent: Agent, obs: Tensor) -> Tensor:
    return copy.deepcopy(agent).cpu().eval()(obs).float()


def _interface(agent: Agent, obs: Tensor) -> dict[str, Any]:
    """The spaces, and the actions for a few observations: they show whether a reader has the writer's policy."""
    layout, obs = agent.layout, agent.layout.select(obs, "actor").to("cpu", copy=True)
    seen = {key: (path, _describe(leaf)) for key, (path, leaf) in leaves(layout.space).items() if key in layout.keys}
    return {"interface": json.dumps([seen, _describe(agent.action_space)]), "example": (obs, _deployed(agent, obs))}


def refuse_changes(args: Args, saved: dict[str, Any], names: Sequence[str], source: Any, fix: str) -> None:
    for name in filter(saved.__contains__, names):
        before, now = saved[name], getattr(args, name, _ABSENT.get(name, saved[name]))
        if now != before and not (name == "env_kwargs" and json.loads(str(now)) == json.loads(before)):
            raise UserError(f"{source} was made with {flag(name, before)}, not {flag(name, now)}. {fix}")


def restore(parts: dict[str, Any], checkpoint: dict[str, Any], args: Args, source: Any) -> None:
    """Load the parts (agent, optimizer, ...) that the checkpoint has, if they are for this env and this network."""
    agent, run = parts["agent"], checkpoint.get("run", {})
    fix = f"If the script was edited, use the run's own copy: {Path(str(source)).parent / run.get('script', '*.py')}"
    refuse_changes(args, checkpoint["args"], NETWORK_FLAGS, source, "Keep that value, or train from scratch.")
    for name, size in spaces_of(agent).items():
        if (saved := checkpoint["spaces"].get(name)) != size:
            raise UserError(f"{source} is for {name} of size {saved}, but --env-id {args.env_id} has {size}.")
    for name in filter(checkpoint.__contains__, parts):
        try:
            parts[name].load_state_dict(checkpoint[name])
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"The {name} in {source} does not fit this script's: {error}\n{fix}") from None
    if "example" in run:  # older checkpoints have none
        (obs, actions), space = run["example"], _space(json.loads(run["interface"])[1])
        if gym.spaces.flatten_space(space) != gym.spaces.flatten_space(_space(_describe(agent.action_space))):
            problem = (
                f"was trained with the action bounds {space}, and its actions are rescaled to {agent.action_space}"
            )
            warnings.warn(f"{source} {problem}.", stacklevel=1)
        elif not torch.allclose(_deployed(agent, obs), actions, rtol=1e-3, atol=1e-4 * actions.abs().max() + 1e-6):
            warnings.warn(f"This script computes other actions than the one that wrote {source}. {fix}", stacklevel=1)


def load_policy(path: str | Path) -> Callable[[Any], Any]:
    """The deployed policy, from an observation as the env gives it (or a batch of them) to the env's action."""
    checkpoint = load_checkpoint(path)
    args = Args(**{name: x for name, x in checkpoint["args"].items() if name in Args.__annotations__})
    with torch.random.fork_rng(devices=[]):
        if "interface" in checkpoint["run"]:
            seen, actions = json.loads(checkpoint["run"]["interface"])
            found, action_space = {key: (route, _space(leaf)) for key, (route, leaf) in seen.items()}, _space(actions)
        else:  # only the env can say what an older checkpoint is for
            with own_envs(args, 1) as envs:
                found, action_space = leaves(envs.layout.space), envs.action_space
        groups = {group: list(checkpoint["spaces"][f"{group} observations"]) for group in ("actor", "critic")}
        space = gym.spaces.Dict({key: leaf for key, (_, leaf) in found.items()})
        agent, layout = Agent(Layout(space, groups), action_space, args).eval(), Layout(space, {"": groups["actor"]})
        restore({"agent": agent}, checkpoint, args, path)

    @torch.no_grad()
    def policy(obs: Any) -> Any:
        values = {key: functools.reduce(operator.getitem, found[key][0], obs) for key in groups["actor"]}
        key, first = next(iter(values.items()))
        arrays = {key: x.numpy(force=True) if isinstance(x, Tensor) else np.array(x) for key, x in values.items()}
        one = arrays[key].ndim <= len(found[key][1].shape or ())
        actions = agent(layout.flatten({key: x[None] if one else x for key, x in arrays.items()}))[0 if one else ...]
        return actions.to(first.device) if isinstance(first, Tensor) else actions.numpy().astype(action_space.dtype)[()]

    return policy


# -------------------------------------------------- Plumbing: a run ---------------------------------------------------


def strict_json(value: Any, **options: Any) -> str:
    """JSON has no NaN or infinity: they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **options)


def new_run_dir(args: Args) -> Path:
    name = re.sub(r"[^\w.+-]", "-", f"{args.env_id[-100:]}__{args.exp_name[:100]}__{args.seed}__{int(time.time())}")
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


class Interrupts(contextlib.AbstractContextManager):
    """Holds back signals while the learner is half updated, and lets them through inside `allowed`."""

    received, open = 0, False
    whole = False  # whether an error came from inside `allowed`

    def __enter__(self) -> "Interrupts":
        rare = [getattr(signal, f"SIG{name}", None) for name in ("HUP", "QUIT", "USR1", "USR2", "XCPU", "BREAK")]
        signals = [signal.SIGINT, signal.SIGTERM, *(n for n in rare if n and signal.getsignal(n) == signal.SIG_DFL)]
        is_main = threading.current_thread() is threading.main_thread()
        self.before = {number: signal.signal(number, self.handle) for number in signals if is_main}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def handle(self, number: int, _: object) -> None:
        self.received = self.received or number
        if self.open:
            self.open = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self.open = self.whole = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self.open = False
        self.whole = False


class _Output:
    """A stream. When nobody reads it any more, as after `| head`, the run ends as it would on SIGTERM."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self.stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            signal.raise_signal(signal.SIGTERM)


def _say(*lines: str) -> None:
    _Output(sys.stdout).write("\n".join(lines) + "\n")


class Logger:
    """Sends metrics to TensorBoard, to W&B and to the progress bar."""

    def __init__(self, args: Args, folder: Path, run_id: str, global_step: int) -> None:
        self.tracking = args.track
        if args.track:
            try:
                names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "group": args.wandb_group}
                self.wandb = importlib.import_module("wandb").init(
                    **names, name=folder.resolve().name, id=run_id, resume="allow", dir=folder, config=vars(args)
                )
                self.wandb.define_metric("*", step_metric="global_step")  # W&B's own step cannot go back on resume
            except Exception as error:
                raise UserError(f"--track: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from None
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        with writing(self.path):
            self.events = RecordWriter(open(self.path, "wb", buffering=0))
        self.write(file_version="brain.Event:2")
        self.write(step=global_step + 1, session_log={"status": "START"})  # hides what a killed run logged past here
        look = dict(unit="step", unit_scale=True, miniters=1, file=_Output(sys.stderr), dynamic_ncols=True)
        pause = 0.2 if sys.stderr.isatty() else 30
        self.bar = tqdm(total=args.total_timesteps, initial=global_step, mininterval=pause, delay=1e-9, **look)

    def write(self, **event: Any) -> None:
        with writing(self.path):  # one event for all tags: SummaryWriter's one for each costs ten times as much
            self.events.write(Event(wall_time=time.time(), **event).SerializeToString())

    def log(self, metrics: dict[str, float], global_step: int) -> None:
        self.write(step=global_step, summary={"value": [{"tag": k, "simple_value": v} for k, v in metrics.items()]})
        self.track(lambda: metrics, global_step)
        if "charts/episodic_return" in metrics:
            self.bar.set_postfix_str(f"return {metrics['charts/episodic_return']:.1f}", refresh=False)
        self.bar.update(global_step - self.bar.n)

    def log_video(self, path: Path, global_step: int) -> None:
        self.track(lambda: {"video": sys.modules["wandb"].Video(str(path), format="mp4")}, global_step)

    def track(self, make_data: Callable[[], dict], global_step: int) -> None:
        try:
            if self.tracking:
                self.wandb.log(make_data() | {"global_step": global_step})
        except Exception as error:
            warnings.warn(f"W&B failed, and training goes on without it: {error}", stacklevel=1)
            self.tracking = False

    def close(self, failed: bool) -> None:
        self.events.close()
        self.bar.close()
        with contextlib.suppress(Exception):  # there is no W&B run, or it has failed: the results are on disk
            self.wandb.finish(exit_code=int(failed))


class Run:
    """A run's folder and counters. It resumes on entry, and whatever ends it, it leaves through `__exit__`."""

    def __init__(self, args: Args, parts: dict[str, Any], interrupts: Interrupts, envs: Envs | None = None) -> None:
        self.args, self.parts, self.agent, self.interrupts, self.envs = args, parts, parts["agent"], interrupts, envs
        self.flags = dict(vars(args))  # as the run began, whatever the loop anneals
        self.global_step = self.num_updates = self.first_step = self.bad_updates = 0
        self.best_return, self.started, self.filming = -math.inf, time.perf_counter(), 0.0
        self.run_id, self.already_finished, self.last_update = uuid.uuid4().hex[:12], args.check, LastUpdate()
        self.metrics: dict[str, float] = {}  # the last value of each tag
        self.eval: dict[str, float] | None = None
        self.summary: dict[str, Any] = {}
        self.env_state: dict[str, Any] = {}
        self.judge: Callable[[dict, dict], dict[str, float]] | None = None  # gives a "score" to choose best.pt by
        self._deployment = _deployment(envs, args) if envs else {}
        self._example, self._warned = torch.zeros(1, len(self.agent.layout.keys)), False

    def __enter__(self) -> "Run":
        args = self.args
        if args.checkpoint and args.run_dir and Path(args.run_dir).resolve() == Path(args.checkpoint).resolve().parent:
            raise UserError(f"--run-dir {args.run_dir} holds --checkpoint. Name another, or drop --checkpoint.")
        if args.checkpoint and starting_point(args) == Path(args.checkpoint):
            self.load(load_checkpoint(args.checkpoint), args.checkpoint)
            self.first_step = self.global_step
            more = f"an update more than the checkpoint's {self.global_step} steps (or add --evaluate)"
            require(args, "total_timesteps", lambda x: x >= self.global_step + args.batch_size, more)
        if args.check:
            return self
        self.folder = Path(args.run_dir) if args.run_dir else new_run_dir(args)
        with writing(self.folder), contextlib.ExitStack() as on_error:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = filelock.FileLock(self.folder / ".lock")  # the system frees it when its process dies
            try:
                on_error.enter_context(self.lock.acquire(timeout=1))
            except filelock.Timeout:
                raise UserError(f"--run-dir {self.folder} is in use by another process. Name another.") from None
            self.resume()
            if not self.already_finished:
                self.begin()
            on_error.pop_all()
        return self

    @property
    def has_budget(self) -> bool:
        return not self.already_finished and self.global_step + self.args.batch_size <= self.args.total_timesteps

    def load(self, checkpoint: dict[str, Any], source: Any) -> None:
        """Go on from a checkpoint. Starting values give way to saved ones, unless their flag has changed."""
        args, optimizer, saved = self.args, self.parts["optimizer"], checkpoint["args"]
        options = [group.copy() for group in optimizer.param_groups]
        restore(self.parts, checkpoint, args, source)
        _compare_deployment(checkpoint, self._deployment, source)
        for group, ours in zip(optimizer.param_groups, options, strict=True):
            group.update(ours, lr=group["lr"])  # torch has put the saved options over this script's
        set_rng_states(checkpoint["rng"])
        self.global_step, self.num_updates = checkpoint["global_step"], checkpoint["num_updates"]
        if self.envs and args.env_id == saved["env_id"]:
            self.env_state = checkpoint["run"].get("env", {})
            _set_env_state(self.envs, self.env_state)
        if args.seed != saved["seed"]:
            seed_everything(args.seed)
        if args.learning_rate != saved["learning_rate"]:
            optimizer.param_groups[0]["lr"] = args.learning_rate
        if hasattr(args, "init_std") and args.init_std != saved.get("init_std"):
            self.agent.set_std(args.init_std)

    def resume(self) -> None:
        args, latest, self.summary = self.args, self.folder / "latest.pt", _read_summary(self.folder)
        self.run_id, finished = self.summary.get("run_id", self.run_id), self.summary.get("status") == "finished"
        if latest.exists():
            checkpoint = load_checkpoint(latest)
            if checkpoint.keys() - {*self.parts, *"format_version args spaces global_step num_updates rng run".split()}:
                owner = checkpoint["run"].get("script", "another script")
                raise UserError(f"The run in {self.folder} is {owner}'s. Resume it with that, or use a new --run-dir.")
            self.compare_flags(checkpoint["args"])
            self.load(checkpoint, latest)
            run = checkpoint["run"]
            self.run_id, self.first_step, self.metrics, self.eval = map(
                run.get, ("run_id", "first_step", "train", "eval")
            )
            self.best_return = -math.inf if run["best_return"] is None else run["best_return"]
            self.last_update = LastUpdate(*run["last"]) if "last" in run else _from_tags(run["train"], args)
            self.started -= run["elapsed_s"]
            self.already_finished = finished and not self.has_budget
            if self.already_finished and args.export:
                export_onnx(self.agent, args.export, run.get("deployment"))
            done = f"The run in {self.folder} is finished. Raise --total-timesteps to go on."
            _say(done if self.already_finished else f"Resuming at step {self.global_step}, update {self.num_updates}")
        elif finished or (self.folder / "best.pt").exists():
            self.global_step = self.summary.get("global_step", 0)
            if not finished or self.has_budget or args.export not in (None, self.summary["args"]["export"]):
                raise UserError(f"--run-dir {self.folder} holds a run, but no latest.pt to resume. {_HOW_TO_MEND}")
            self.compare_flags(self.summary["args"])  # it ran with --no-save-model
            self.already_finished = True
            _say(f"The run in {self.folder} is finished.")

    def compare_flags(self, saved: dict[str, Any]) -> None:
        """Refuse the changes that would make this another run, and print the others."""
        fixed = [*RUN_FLAGS, *NETWORK_FLAGS, "env_wrappers", "best_by_style"]
        fixed += ["checkpoint"] * bool(self.args.checkpoint)
        refuse_changes(self.args, _ABSENT | saved, fixed, f"The run in {self.folder}", "Use a new --run-dir.")
        for name, before in saved.items():
            if name != "run_dir" and (value := getattr(self.args, name, before)) != before:
                _say(f"Changed: {flag(name, before)} is now {flag(name, value)}")

    def begin(self) -> None:
        _say(f"Run folder: {self.folder}", *(f"{name}: {size}" for name, size in spaces_of(self.agent).items()))
        source, self._script = Path(__file__).read_bytes(), self.folder / Path(__file__).name
        if self._script.exists() and self._script.read_bytes() != source:  # edited since the run began: keep both
            self._script = self._script.with_stem(f"{self._script.stem}_from_step_{self.global_step}")
        write_file(self._script, source)
        self.first_update = self.num_updates
        with self.interrupts.allowed():  # W&B may wait for a login or for the network
            self.logger = Logger(self.args, self.folder, self.run_id, self.global_step)
        self.write_summary("running")

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        self._began = time.perf_counter()
        with self.interrupts.allowed():
            yield
        self._collected = time.perf_counter()

    def check(self, rollout: Rollout) -> None:
        """Refuse a NaN or an infinity from the env, and warn of its first spike."""
        self._example, layout = rollout.obs[-1, :8], self.agent.layout
        peak = torch.stack([bound for x in (rollout.obs, rollout.final_obs, rollout.rewards) for bound in x.aminmax()])
        if not peak.isfinite().all():
            check_finite(rollout, layout, self.global_step)
        if not self._warned and (peak[:4].abs().max() > 10 * _LARGEST_BONUS or peak[4:].abs().max() > _LARGEST_BONUS):
            least = peak.new_tensor([10] * 2 * len(layout.keys) + [1]) * _LARGEST_BONUS
            if found := _find(rollout, layout, self.global_step, lambda x: x != _without_spikes(x, least)):
                self._warned = True
                warnings.warn(f"{found} Normalizers clip such spikes and leave them out. Check the env.", stacklevel=1)

    def count_and_log(self, metrics: dict[str, float]) -> None:
        """An update is done."""
        self.global_step, self.num_updates = self.global_step + self.args.batch_size, self.num_updates + 1
        if self.envs:
            metrics["time/rollout"] = self._collected - self._began
            metrics["time/update"] = time.perf_counter() - self._collected
        metrics["charts/learning_rate"] = self.parts["optimizer"].param_groups[0]["lr"]
        self.log(metrics | {"charts/SPS": self.progress()["sps"]})
        self.bad_updates = self.bad_updates + 1 if self.last_update.mostly_rejected else 0
        if self.bad_updates >= 5:
            culprits = [tag for tag, value in metrics.items() if not math.isfinite(value)] or ["losses/grad_norm"]
            raise UserError(
                f"Gradients were not finite for {self.bad_updates} updates in a row, nor {', '.join(culprits)}. "
                "Check the loss and the size of observations and rewards, or lower --learning-rate."
            )
        self.env_state = _env_state(self.envs) if self.envs else {}

    def evaluate_if_due(self) -> None:
        if self.args.eval_interval and self.num_updates % self.args.eval_interval == 0 and self.has_budget:
            self.evaluate()

    def save_if_due(self) -> None:
        if self.args.save_interval and self.num_updates % self.args.save_interval == 0:
            self.save(*[f"update_{self.num_updates}.pt"] * self.args.keep_checkpoints)

    def record(self, metrics: dict[str, float]) -> None:
        """The last three steps of `train` in one, for a loop that has only an update's tags."""
        self.last_update = _from_tags(metrics, self.args)
        spread = self.agent.sample(self._example.to(_device(self.agent)), draw_noise(self.agent, 0, 1).sum(0))[3]
        self.count_and_log(metrics | {"charts/action_std": spread.exp().mean().item()})
        self.evaluate_if_due()
        self.save_if_due()

    def log(self, metrics: dict[str, float]) -> None:
        self.metrics |= metrics
        self.logger.log(metrics, self.global_step)

    def evaluate(self) -> None:
        with self.interrupts.allowed():
            result = evaluate(self.agent, self.args, self.env_state) if self.args.eval_episodes else None
            judged = self.judge(result, self.env_state) if result and self.judge else {}
            began = time.perf_counter()  # until the closing one, videos get a twentieth of the time
            if self.args.capture_video and (not self.has_budget or self.filming < (began - self.started) / 20):
                path = self.folder / "videos" / f"step_{self.global_step}.mp4"
                write_file(path, film(self.agent, self.args, env_state=self.env_state))
                self.logger.log_video(path, self.global_step)
                self.filming += time.perf_counter() - began
        if result:
            self.eval = result
            self.log({f"eval/{name}": value for name, value in (result | judged).items() if name != "episodes"})
            if (score := judged.get("score", result.get("episodic_return", -math.inf))) > self.best_return:
                self.save()  # so that no kill leaves best.pt alone, or latest.pt with a best that is not on disk
                self.best_return = score
                self.save("best.pt")

    def progress(self) -> dict[str, Any]:
        elapsed = time.perf_counter() - self.started
        sps = (self.global_step - self.first_step) / elapsed
        return {"run_id": self.run_id, "elapsed_s": elapsed, "sps": sps, "train": self.metrics, "eval": self.eval}

    def save(self, *also: str) -> None:
        if self.args.save_model:
            run = self.progress() | {"first_step": self.first_step, "best_return": self.best_return}
            run |= {"last": dataclasses.astuple(self.last_update), "script": self._script.name}
            run |= {"deployment": self._deployment}
            checkpoint = {name: part.state_dict() for name, part in self.parts.items()} | {
                "format_version": FORMAT_VERSION,
                "args": self.flags,
                "spaces": spaces_of(self.agent),
                "global_step": self.global_step,
                "num_updates": self.num_updates,
                "rng": rng_states(),
                "run": json.loads(strict_json(run)) | {"env": self.env_state} | _interface(self.agent, self._example),
            }
            for name in (*also, "latest.pt"):
                save_checkpoint(self.folder / name, checkpoint)
        self.write_summary("running")

    def write_summary(self, status: str) -> None:
        packages = [name for name in ("torch", "gymnasium", "numpy", "mujoco") if name in sys.modules]
        versions = {"python": sys.version.split()[0]} | {name: str(sys.modules[name].__version__) for name in packages}
        counters = {"status": status, "global_step": self.global_step, "num_updates": self.num_updates}
        self.summary = counters | self.progress() | {"args": self.flags, "versions": versions}
        write_file(self.folder / "summary.json", strict_json(self.summary, indent=2).encode())

    def end(self, error: BaseException | None) -> str:
        """Save the learner if it is whole, finish if nothing is in the way, and give the status."""
        stopped = isinstance(error, KeyboardInterrupt) or error is not None and self.interrupts.received > 0
        if (
            error is None or self.interrupts.whole or type(error) is KeyboardInterrupt
        ) and self.num_updates > self.first_update:
            self.save()
        if error is None:
            with contextlib.suppress(KeyboardInterrupt):
                self.evaluate()
                self.save()
                if self.args.export:
                    export_onnx(self.agent, self.args.export, self._deployment)
                return "finished"
        return "interrupted" if stopped or error is None else "failed"

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        status = "failed"
        with contextlib.ExitStack() as stack:  # these run last to first, each even if the one before it fails
            if not self.args.check:
                stack.callback(self.lock.release)
            if not self.already_finished:
                stack.callback(lambda: self.logger.close(failed=status == "failed"))
                stack.callback(lambda: self.write_summary(status))
                status = self.end(error)
        if status == "interrupted":
            _say(f"Interrupted at step {self.global_step}. To go on, add: --run-dir {shlex.quote(str(self.folder))}")
            sys.exit(128 + (self.interrupts.received or signal.SIGINT))


def evaluate_checkpoint(args: Args, device: torch.device) -> dict[str, Any]:
    checkpoint = load_checkpoint(str(args.checkpoint))
    env_state = checkpoint["run"].get("env") if args.env_id == checkpoint["args"]["env_id"] else None
    with own_envs(args, 1) as envs:
        agent = Agent(envs.layout, envs.action_space, args).to(device)
        _compare_deployment(checkpoint, _deployment(envs, args), args.checkpoint)
        can_show = "human" in getattr(envs.env, "metadata", {}).get("render_modes", ())
        require(args, "watch", lambda x: not x or can_show, "for an env that has render_mode='human'")
        blind = sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & os.environ.keys()
        if args.watch and blind and hasattr(envs.env.unwrapped, "mujoco_renderer"):  # its window would abort us
            raise UserError("--watch needs a display. Without one, use --capture-video.")
        if args.watch and blind:
            warnings.warn("There is no display for --watch. Without one, use --capture-video.", stacklevel=1)
    restore({"agent": agent}, checkpoint, args, args.checkpoint)
    check_outputs(agent, args)
    if args.check:
        return {"eval": None}
    if args.capture_video:
        path = Path(args.run_dir or Path(str(args.checkpoint)).parent, "videos", f"evaluate_{time.time_ns()}.mp4")
        write_file(path, film(agent, args, env_state=env_state))
        print(f"Video: {path}")
    if args.export:
        export_onnx(agent, args.export, checkpoint["run"].get("deployment"))
    return {"eval": evaluate(agent, args, env_state) if args.eval_episodes else {"episodes": 0}}


@contextlib.contextmanager
def _open_run(args: Args, parts: dict[str, Any], envs: Envs) -> Iterator[Run]:
    check_outputs(parts["agent"], args)
    with Interrupts() as interrupts, Run(args, parts, interrupts, envs) as run:
        yield run


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse_args(argv)
        if args.capture_video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        if args.evaluate:
            check_args(args)
            summary = evaluate_checkpoint(args, set_up_torch(args))
        else:
            summary = train(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if summary and summary["eval"]:
        print(strict_json(summary["eval"]))


# -------------------------- Plumbing: names that programs may call, though `train` does not ---------------------------


def _from_tags(tags: dict[str, float], args: Args) -> LastUpdate:
    if not tags:
        return LastUpdate()
    stopped_at = tags["update/epochs"] / args.update_epochs if tags["update/early_stopped"] else None
    return LastUpdate(
        tags["update/last_kl"], stopped_at, tags["update/rejected_steps"] > tags["update/optimizer_steps"]
    )


def schedule_lr(optimizer: Any, last: dict[str, float], global_step: int, args: Args) -> None:
    set_learning_rates(optimizer, _from_tags(last, args), global_step, args)


def _act(self: Agent, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the env's action with `noise` added, which the caller has scaled."""
    mean = self.sample(obs, noise)[2]
    return mean, self.to_env((mean + noise).nan_to_num())


def _sampler(agent: Agent, act: Callable) -> Callable:
    def sample(obs: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        spread = agent.sample(obs, noise)[3]
        mean, env_action = act(obs, noise * spread.exp())
        return env_action, mean + noise * spread.exp(), mean, spread

    return sample


Agent.act = _act  # type: ignore[attr-defined]

if __name__ == "__main__":
    main()
