# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch==2.13.0", "gymnasium[mujoco]>=1.1,<1.5", "mujoco<4.3", "numpy", "tyro>=1.0", "tensorboard", "tqdm",
#     "filelock", "wandb", "imageio[ffmpeg]", "onnxscript",
# ]
# ///
"""PPO for continuous control, fast: the maths of ppo_continuous.py, compiled and on every core.

    python ppo_fast.py --env-id HalfCheetah-v5 --target-kl 0.02
    python ppo_fast.py --env-backend maniskill --env-id PushCube-v1 --target-kl 0.02
    torchrun --nproc-per-node 2 ppo_fast.py --env-id Humanoid-v5

Read `train`, then on down: envs, normalization, `Agent`, `collect_rollout`, `compute_gae`, `ppo_loss`, `update`, the
learning rate and the metrics. Edit them as in any PyTorch program: what the compiler cannot follow runs eager or is
refused, with a line that says so. Below the banner "THE FOLD" are the compiler, workers, plumbing and ranks.

Shapes: T steps, N envs, B = T * N samples, M samples in a minibatch, A actions, D observed numbers.
"""

import ast
import contextlib
import copy
import ctypes
import dataclasses
import difflib
import functools
import hashlib
import importlib.util
import io
import itertools
import json
import logging
import math
import multiprocessing
import operator
import os
import platform
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
import warnings
import weakref
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cloudpickle
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import TMonitor, tqdm


@dataclasses.dataclass
class Args:
    """Train a policy with PPO. Intervals count updates, and an interval of 0 means never."""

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

    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, or module:Env-v0 for your own
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    num_envs: int = 16  # parallel envs (N)
    actor_obs: tuple[str, ...] = ()  # the observation keys that the actor sees, dots for nesting
    critic_obs: tuple[str, ...] = ()  # the observation keys that the critic sees
    norm_obs: bool = True  # normalize observations by their running mean and deviation
    norm_reward: bool = True  # scale rewards by the running deviation of the discounted return

    total_timesteps: int = 1_000_000  # the budget in env steps, rounded down to whole updates
    num_steps: int = 128  # steps per env in a rollout (T)
    num_minibatches: int = 16  # minibatches in an epoch
    update_epochs: int = 3  # passes over an update's samples
    learning_rate: float = 3e-3  # Adam's learning rate at the start
    anneal_lr: bool = True  # decay the learning rate and --desired-kl linearly to zero
    desired_kl: float | None = 0.03  # adapt the actor's rate instead, so that an update moves the policy by this KL
    scale_lr: bool = True  # let the actor's layers with many inputs or few outputs learn more slowly
    target_kl: float | None = None  # end an update at the first minibatch whose approximate KL is over this
    gamma: float = 0.995  # the discount
    gae_lambda: float = 0.92  # the decay of GAE's trace
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's change by --clip-coef too
    norm_adv: bool = True  # standardize the advantages of each minibatch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    bound_coef: float = 0.01  # weight of the penalty on action means outside the bounds
    max_grad_norm: float = 0.5  # gradients are scaled down to this norm
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths, of actor and critic alike
    activation: Literal["tanh", "relu", "elu", "silu", "rms-elu"] = "rms-elu"  # the hidden layers' nonlinearity
    init_std: float = 0.4  # the policy's deviation at the start, where the action bounds are -1 and 1

    compile: bool = True  # compile the policy and the update (on a CPU this needs a C++ compiler)
    cudagraphs: bool = False  # on a GPU, replay them as CUDA graphs
    bf16: bool = False  # multiply the hidden layers in bfloat16, where the hardware has it
    num_workers: int | None = None  # processes that step envs, this one included (default: one for each core)
    env_backend: Literal["gymnasium", "envpool", "maniskill", "mjlab"] = "gymnasium"  # where --env-id comes from
    capture_rollout: bool = False  # with --cudagraphs, record a GPU env's steps too (this has never run on a GPU)
    batch_envs: bool = True  # train on batched_mujoco's form of a Gymnasium task, where it has one

    env_wrappers: str = "{}"  # a JSON object of wrappers and their arguments: Gymnasium's by name, or module:Wrapper
    eval_sample: bool = False  # evaluate with sampled actions, not the mean
    watch: bool = False  # with --evaluate: show one env in a window, at real speed
    check: bool = False  # only check the flags and the env, and write nothing

    reuse: int | None = None  # rollouts that an update learns from (None: 4, or as many as fit in 32,768 samples)
    kl_coef: float = 0.5  # weight of the exact KL in the loss
    adv_floor: float = 0.05  # added to the advantages' deviation, so that --norm-adv does not blow up mere noise
    std_bonus: float = 0.01  # weight of a bonus for the mean log-deviation: --ent-coef, over the number of actions

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_rollouts(self) -> int:
        return self.reuse or max(1, min(4, 2**15 // self.batch_size))


def train(args: Args) -> dict[str, Any]:
    """Train, or go on training, and return what summary.json holds (on rank 0)."""
    check_args(args)
    with contextlib.ExitStack() as stack:
        device, machine, spare = _set_up(args, stack)  # `machine` says how this rank works; the maths reads `args`
        envs = make_envs(machine, share_out(machine)[0], training=True)  # this process's share: workers have the rest
        stack.callback(envs.close)
        _check_env(envs, args)
        agent = Agent(envs.layout, envs.action_space, args).to(device)
        if machine.bf16:
            use_bf16(agent)
        optimizer = FlatAdam(agent, machine)  # any of torch.optim's will do here, more slowly
        scale_rewards = RewardScaler(args.gamma, args.norm_reward).to(device)
        parts = {"agent": agent, "optimizer": optimizer, "reward_scaler": scale_rewards}  # saved, and resumed

        with _open_shared_run(args, parts, envs) as run, _start_workers(run, machine, spare) as workers:
            episodes, primed = _EpisodesOfAllRanks(), run.num_updates > 0
            recent: list[Rollout] = []
            while run.has_budget:
                with run.collecting():  # a signal or an error in here finds the learner whole, and saves it
                    rollout = workers.collect_rollout(draw_noise(agent, args.num_steps, machine.num_envs))
                    run.check(rollout)
                    metrics = rollout_metrics(rollout, episodes, envs)
                rewards = scale_rewards(rollout.rewards, rollout.done)
                if not primed:  # the very first rollout only fills the normalizers
                    agent.update_normalizers(rollout.obs)
                    primed = True
                    continue

                batch = batch_with_reuse(agent, rollout, rewards, recent, args)
                set_learning_rates(optimizer, run.last_update, run.global_step, args)
                metrics |= update(agent, optimizer, batch, args, run.last_update)
                agent.update_normalizers(rollout.obs)  # only now, so that the update's first ratio was 1

                run.count_and_log(metrics)
                run.evaluate_if_due()
                run.save_if_due()
    return run.summary


# ------------------------------------------ Envs, normalization and networks ------------------------------------------


def make_envs(args: Args, num_envs: int, training: bool = False, **extra: Any) -> "Envs":
    """N envs as one, with `obs` (N, D) and `step(actions) -> Step`. `extra` goes to the form that renders.

    Each worker calls this for its share, so a change that all envs need belongs here or in --env-wrappers.
    """
    if args.env_backend != "gymnasium":
        return _make_on_backend(args, num_envs, **extra)
    if training and _batched_mujoco(args):  # evaluation always plays Gymnasium's own
        return _BatchedEnvs(args, num_envs)  # type: ignore[return-value]
    envs = (None if extra else make_vector_envs(args, num_envs)) or make_single_envs(args, num_envs, **extra)
    _stop_mujoco_s_profiler()
    return envs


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
    """Count, mean and variance of the rows of x on all ranks, which hold equally many."""
    mean = average(x.mean(0))
    return len(x) * world_size(), mean, average((x - mean).square().mean(0))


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


def update(agent: Agent, optimizer: Any, batch: Batch, args: Args, last: LastUpdate | None = None) -> dict[str, float]:
    """Epochs of minibatch steps, until they run out or the policy has moved too far."""
    propose, measured, stopped_at = _proposer(agent, optimizer), [], None
    for epoch in range(args.update_epochs):
        order = torch.randperm(len(batch.actions), device=batch.actions.device)
        for i, indices in enumerate(order.tensor_split(args.num_minibatches)):
            metrics, take_step = propose(batch, indices, args)  # one graph: `ppo_loss`, its gradient, clipping and Adam
            measured.append(metrics)
            approx_kl, kl = metrics["approx_kl"], metrics["mean_kl_divergence"]
            if args.target_kl is not None and approx_kl > args.target_kl:
                stopped_at = (epoch + i / args.num_minibatches) / args.update_epochs
                break  # before the step: the policy is already too far from the one that made the data
            metrics["grad_norm"] = take_step()  # which changes nothing if the gradient is not finite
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


def rollout_metrics(rollout: Rollout, episodes: "Episodes", envs: "Envs") -> dict[str, float]:
    """Raw rewards, the episodes that ended, and whatever the env put in info["log"]."""
    metrics = episode_means(episodes.finished(rollout)) | envs.log.means()
    metrics["charts/reward_per_step"] = rollout.rewards.mean().item()
    metrics["charts/action_std"] = rollout.log_stds.exp().mean().item()
    return metrics


# ====================================================== THE FOLD ======================================================
# A change to the algorithm needs nothing from here on. This is all that the plumbing knows of the agent: calling it
# gives the deployed action, and `sample(...)[0]` a noisy one; it is a Module with `layout` and `action_space`; and
# `set_std` serves a run that goes on with another --init-std.

# ---------------------------------------------- Machinery: the compiler -----------------------------------------------

COMPILER_OPTIONS = {"cpp.vec_isa_ok": True, "aot_inductor.precompile_headers": False}  # both shorten a first compile


def call_with(agent: Agent, tensors: dict[str, Tensor], function: Callable, *inputs: Any) -> Any:
    """function(*inputs), with `tensors` standing in for the agent's own: a compiled graph takes weights as inputs."""
    holder: Any = nn.ModuleDict({"agent": agent})
    holder.forward = function
    result = torch.func.functional_call(holder, after := {f"agent.{name}": x for name, x in tensors.items()}, inputs)
    for x, new in zip(tensors.values(), after.values(), strict=True):
        if new is not x:  # as after `agent.my_buffer = ...`
            x.data.copy_(new.detach())
    return result


def _cpu_features() -> Any:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {"host": platform.node(), "bf16": torch.cpu._is_avx512_bf16_supported()}  # all that an older torch can tell


class Fingerprint(TorchDispatchMode):
    """Hashes the operations that run inside it. As a cache key it notices any edit, and needs no compiler loaded."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.seen = {id(x): (i, x) for i, x in enumerate(inputs)}  # holding x keeps its id from being used again
        machine = torch.__version__, _cpu_features(), torch.get_num_threads()
        self.hash = hashlib.sha256(repr((machine, COMPILER_OPTIONS, [(x.shape, x.dtype) for x in inputs])).encode())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds, to tell it to look away

    def add(self, value: Any) -> None:
        def name(x: Tensor) -> Any:  # a tensor that was neither given nor computed is a constant
            return self.seen[id(x)][0] if id(x) in self.seen else x.tolist()

        self.hash.update(repr(tree_map_only(Tensor, name, value)).encode())

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.add((str(op), args, kwargs))
        result = op(*args, **kwargs or {})
        tree_map_only(Tensor, lambda x: self.seen.setdefault(id(x), (len(self.seen), x)), result)
        return result


class _Recipe(torch.overrides.TorchFunctionMode):
    """Lists the torch calls inside it, with every argument that a graph would keep as a constant. It is cheap enough
    to ask at each update whether a graph is out of date."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.known = {id(x): x for x in inputs}
        self.calls: list[Any] = [[x.requires_grad for x in inputs]]

    def describe(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return None if id(x) in self.known else repr(x.sum().item())
        return [self.describe(each) for each in x] if isinstance(x, list | tuple) else repr(x)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.calls.append([function.__name__, self.describe(args), kwargs and self.describe(list(kwargs.items()))])
        result = function(*args, **kwargs or {})
        self.known.update((id(x), x) for x in (result if isinstance(result, list | tuple) else [result]))
        return result


def _recipe(function: Callable[[], Any], inputs: Sequence[Tensor], agent: Agent) -> list[Any]:
    """Running `function` for this leaves no trace in the agent's buffers or the random stream."""
    buffers = [(m, name, x, x.clone()) for m in agent.modules() for name, x in m._buffers.items() if x is not None]
    try:
        with torch.random.fork_rng(list({x.device for x in inputs if x.is_cuda})), _Recipe(inputs) as recipe:
            function()
    finally:
        for module, name, x, before in buffers:
            module._buffers[name] = x.copy_(before)
    return recipe.calls


# torch's own compiler takes half a minute over PPO's few hundred small operations, and spends as long between them as
# in them. So the usual ones are written out as plain C, and it gets only the functions that use any other.
_FORMULAS = {  # torch's name -> C, in the names of its arguments
    "add": "self + alpha * other", "sub": "self - alpha * other", "rsub": "other - alpha * self", "neg": "-self",
    "mul": "self * other", "div": "self / other", "reciprocal": "1 / self", "abs": "fabsf(self)",
    "addcmul": "self + value * tensor1 * tensor2", "sgn": "(self > 0) - (self < 0)",
    "sqrt": "sqrtf(self)", "rsqrt": "1 / sqrtf(self)", "log": "logf(self)", "log1p": "log1pf(self)",
    "exp": "exp_less(self, 0)", "expm1": "exp_less(self, 1)",
    "pow": "exponent == 2 ? self * self : exponent == 1 ? self : powf(self, exponent)",
    "eq": "self == other", "ne": "self != other", "lt": "self < other", "le": "self <= other", "gt": "self > other",
    "ge": "self >= other", "logical_and": "(self != 0) & (other != 0)", "bitwise_and": "(self != 0) & (other != 0)",
    "where": "condition != 0 ? self : other", "masked_fill": "mask != 0 ? value : self", "bitwise_not": "self == 0",
    "minimum": "(self < other) | (self != self) ? self : other",
    "maximum": "(self > other) | (self != self) ? self : other",
    "clamp": "(self < min ? min : self) > max ? max : self < min ? min : self",  # a bound that is left out is NaN
    "nan_to_num": "self != self ? 0 : self > FLT_MAX ? FLT_MAX : self < -FLT_MAX ? -FLT_MAX : self",
    "relu": "self < 0 ? 0 : self", "threshold_backward": "self <= threshold ? 0 : grad_output",
    "elu": "self > 0 ? self : exp_less(self, 1)",
    "elu_backward": "grad_output * (self_or_result > 0 ? 1 : exp_less(self_or_result, 0))",
    "tanh": "hyperbolic(self)", "tanh_backward": "grad_output * (1 - output * output)",
    "sigmoid": "logistic(self)", "sigmoid_backward": "grad_output * output * (1 - output)",
    "silu": "self * logistic(self)",
    "silu_backward": "grad_output * logistic(self) * (1 + self * (1 - logistic(self)))",
    "clone": "self", "_to_copy": "self", "copy": "src", "fill": "value", "scalar_tensor": "s",
    "zeros": "0", "zeros_like": "0", "ones_like": "1",
}  # fmt: skip
_PLAIN = dict(alpha=1, beta=1, scale=1, input_scale=1, is_result=False)  # of the arguments that a formula leaves out
_C_TYPES = {torch.float32: "float", torch.bool: "unsigned char"}
_PRELUDE = r"""
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#define INLINE static inline __attribute__((always_inline))
#define FOR(i, n) for (long i = 0; i < (n); i++)
#define EACH(i, n) _Pragma("GCC unroll 6") FOR(i, n)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES))), Four __attribute__((vector_size(16)));

INLINE float exp_less(float x, float less) {  // e^x - less = 2^n e^r - less, in a form that vectorizes
    float y = x < -87 ? -87 : x > 88 ? 88 : x, shifted = y * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
    float r = y - n * 0.693359375f + n * 2.12194440e-4f;
    float p = r + r * r * (.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))))));
    union { float f; unsigned bits; } power = {shifted};
    power.bits = (power.bits + 127) << 23;
    return x > 88 ? INFINITY : power.f * p + (power.f - less);
}
INLINE float logistic(float x) { return 1 / (1 + exp_less(-x, 0)); }
INLINE float hyperbolic(float x) { float e = exp_less(2 * (x > 20 ? 20 : x), 1); return e / (e + 2); }

// c (m, n) = a (m, k) b (k, n), where a and b have any strides. Six rows of `width` vectors stay in registers.
#define MATRICES long m, long n, long k, float *a, long ai, long ak, float *b, long bk, long bj, float *c
#define COLUMNS _Pragma("omp simd") for (int j = 0; j < width * LANES; j++) if (j < columns)
INLINE void tiles(const int width, MATRICES) {
    Vector panel[128 * VECTORS], tile[6][VECTORS], sums[6][VECTORS];
    for (long k0 = 0; k0 < k; k0 += 128) for (long j0 = 0; j0 < n; j0 += width * LANES) {
        int depth = LEAST(128, k - k0), columns = LEAST(width * LANES, n - j0);
        float *from = b + k0 * bk + j0 * bj, *rows[6];
        if (columns < width * LANES) memset(panel, 0, depth * width * sizeof(Vector));
        if (bj == 1) FOR(l, depth) { COLUMNS ((float *)(panel + l * width))[j] = from[l * bk + j]; }
        else for (long j = 0; j < columns; j += 4) {
            EACH(i, 4) rows[i] = from + LEAST(j + i, columns - 1) * bj;
            FOR(l, depth) ((Four *)(panel + l * width))[j / 4] =
                (Four){rows[0][l * bk], rows[1][l * bk], rows[2][l * bk], rows[3][l * bk]};
        }
        for (long i0 = 0; i0 < m; i0 += 6) {
            EACH(i, 6) { rows[i] = a + LEAST(i0 + i, m - 1) * ai + k0 * ak; EACH(v, width) sums[i][v] = (Vector){0}; }
            FOR(l, depth) EACH(i, 6) EACH(v, width) sums[i][v] += rows[i][l * ak] * panel[l * width + v];
            EACH(i, 6) EACH(v, width) tile[i][v] = sums[i][v];
            FOR(i, LEAST(6, m - i0)) {
                float *to = c + (i0 + i) * n + j0;
                if (k0) { COLUMNS to[j] += ((float *)tile[i])[j]; } else { COLUMNS to[j] = ((float *)tile[i])[j]; }
            }
        }
    }
}
__attribute__((noinline, noclone))
static void product(MATRICES) {
    if (n > 2 * LANES) tiles(VECTORS, m, n, k, a, ai, ak, b, bk, bj, c);
    else if (n > LANES) tiles(2, m, n, k, a, ai, ak, b, bk, bj, c);
    else tiles(1, m, n, k, a, ai, ak, b, bk, bj, c);
}

// A large operation is cut into pieces that any thread may claim. Nobody waits for a thread that has claimed none, so
// busy cores cost little, and the cuts depend on sizes alone, so the result does not depend on the threads.
static void (*task)(void **, long), **buffers;
static _Atomic long unclaimed, unfinished;
static int helpers, bad_index;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t call = PTHREAD_COND_INITIALIZER;
static int claim(void) {
    long left = unclaimed;
    if (left <= 0 || !__atomic_compare_exchange_n((long *)&unclaimed, &left, left - 1, 0, 5, 5)) return left > 0;
    task(buffers, left - 1);
    unfinished--;
    return 1;
}
static void *help(void *unused) {
    for (;;) {
        for (long idle = 1; idle < 400000; idle = claim() ? 1 : idle + 1) if (idle % 20000 == 0) sched_yield();
        pthread_mutex_lock(&lock), pthread_cond_wait(&call, &lock), pthread_mutex_unlock(&lock);
    }
}
static void share(void (*function)(void **, long), long pieces) {
    task = function, unfinished = pieces - 1, unclaimed = pieces - 1;
    if (helpers) pthread_cond_broadcast(&call);
    function(buffers, pieces - 1);
    for (long idle = 1; unfinished; idle++) if (!claim() && idle % 20000 == 0) sched_yield();
}
static void begin(void **pointers, int threads) {
    pthread_t thread;
    for (buffers = pointers, bad_index = 0; helpers + 1 < threads; helpers++) pthread_create(&thread, 0, help, 0);
}
"""


class _View(NamedTuple):
    """Where a tensor's elements are, broadcast to the shape of the operation that uses it."""

    buffer: int
    offset: int
    strides: tuple[int, ...]


class _Operation(NamedTuple):
    kind: str  # "each", "sum", "mm" or "index"
    shape: tuple[int, ...]
    views: list[_View]  # the result's, then the operands'
    formula: str = ""  # with x1, x2, ... for the operands


class _Transcript(TorchDispatchMode):
    """Notes what runs inside it as `_Operation`s on numbered buffers. A view costs nothing: it is only strides."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.numbers: Any = weakref.WeakKeyDictionary()  # of the storages that are alive
        self.buffers: list[tuple[int, torch.dtype]] = []  # bytes and type
        self.constants: dict[int, Any] = {}
        self.operations: list[_Operation] = []
        self.lacks: set[str] = set()
        self.elus: dict[_View, _View] = {}  # from input to result, while neither has been written over
        for x in inputs:
            self.view(x, new=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def view(self, x: Tensor, shape: Sequence[int] | None = None, new: bool = False) -> _View:
        if (storage := x.untyped_storage()) not in self.numbers:
            self.constants |= {} if new else {len(self.buffers): storage}
            self.numbers[storage] = len(self.buffers)
            self.buffers.append((storage.nbytes(), x.dtype))
        if x.dtype != self.buffers[self.numbers[storage]][1] or not x.numel():
            self.lacks.add("such a view")
        strides = [stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
        return _View(
            self.numbers[storage], int(x.storage_offset()), (0,) * (len(shape or x.shape) - x.ndim) + (*strides,)
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = op.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        given = {x.name: x.default_value for x in op._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        with self:
            if not op._schema.is_mutable and (result := _in_simpler_steps(name, given)) is not None:
                return result
        result = op(*args, **kwargs)
        if name in ("empty", "new_empty"):
            self.view(result, new=True)
        elif not (op.is_view or name == "_unsafe_view") and not self.note(name, given, result):
            self.lacks.add(str(op))
        return result

    def note(self, name: str, given: dict[str, Any], result: Any) -> bool:
        if not isinstance(result, Tensor) or result.dtype not in _C_TYPES or "out" in given:
            return False
        out, shape = self.view(result, new=True), tuple(result.shape)
        x: Any = given.get("self")
        if (
            name == "index"
            and len(rows := given["indices"]) == 1
            and rows[0].dtype == torch.int64
            and rows[0].ndim == 1
        ):
            self.operations.append(_Operation(name, shape, [out, self.view(x), self.view(rows[0])], str(len(x))))
            return True
        if any(isinstance(each, Tensor) and each.dtype not in _C_TYPES for each in given.values()):
            return False
        if name == "mm":
            self.operations.append(
                _Operation(name, (*shape, x.shape[1]), [out, self.view(x), self.view(given["mat2"])])
            )
        elif name == "sum":
            summed, kept = [i % max(x.ndim, 1) for i in given.get("dim") or range(x.ndim)], iter(out.strides)
            strides = out.strides if given.get("keepdim") else [0 if i in summed else next(kept) for i in range(x.ndim)]
            self.operations.append(_Operation("each", shape, [out], "0"))
            self.operations.append(_Operation(name, tuple(x.shape), [out._replace(strides=(*strides,)), self.view(x)]))
        elif name in _FORMULAS:
            formula, views = _FORMULAS[name], [out]
            for key, value in given.items():
                if re.search(rf"\b{key}\b", formula):
                    views += [self.view(value, shape)] if isinstance(value, Tensor) else []
                    number = (
                        f"(float){math.nan if value is None else float(value)!r}"
                        if not isinstance(value, Tensor)
                        else ""
                    )
                    text = number.replace("nan", "NAN").replace("inf", "INFINITY") or f"x{len(views) - 1}"
                    formula = re.sub(rf"\b{key}\b", f"({text})", formula)
                elif key not in "self size dtype layout device pin_memory memory_format non_blocking".split():
                    if value != _PLAIN.get(key):
                        return False
            if name == "elu_backward" and (output := self.elus.get(views[-1])):  # e^x is the ELU's result plus 1
                formula, views = "x1 * (x2 > 0 ? 1 : x2 + 1)", [*views[:2], output]
            self.elus = {x: y for x, y in self.elus.items() if out.buffer not in (x.buffer, y.buffer)}
            self.elus |= {views[1]: out} if name == "elu" else {}
            self.operations.append(_Operation("each", shape, views, formula))
        return name in ("mm", "sum", *_FORMULAS)


def _in_simpler_steps(name: str, given: dict[str, Any]) -> Tensor | None:
    x: Any = given.get("self")
    reduce = {"dim": given.get("dim"), "keepdim": given.get("keepdim", False)}
    if name == "addmm" and given["alpha"] == given["beta"] == 1:
        return given["mat1"].mm(given["mat2"]) + x
    if name == "mean" and given["dtype"] is None:
        return (total := x.sum(**reduce)) / (x.numel() // total.numel())
    if name in ("std", "var"):
        total = ((x - x.mean(given["dim"], keepdim=True)) ** 2).sum(**reduce)
        variance = total / (x.numel() // total.numel() - (1 if given["correction"] is None else given["correction"]))
        return variance.sqrt() if name == "std" else variance
    if name == "linalg_vector_norm" and given["ord"] == 2 and given["dtype"] is None:
        return (x * x).sum(**reduce).sqrt()
    if name in ("cat", "stack") and len({each.dtype for each in given["tensors"]}) == 1:
        dim, parts = (
            given["dim"],
            [each.unsqueeze(given["dim"]) if name == "stack" else each for each in given["tensors"]],
        )
        shape, sizes = list(parts[0].shape), [part.shape[dim] for part in parts]
        shape[dim] = sum(sizes)
        for place, part in zip((whole := parts[0].new_empty(shape)).split_with_sizes(sizes, dim), parts, strict=True):
            place.copy_(part)
        return whole
    return None


def _overlap(a: _View, b: _View, shape: tuple[int, ...]) -> bool:
    ends = [x.offset + sum((size - 1) * stride for size, stride in zip(shape, x.strides, strict=False)) for x in (a, b)]
    return a.buffer == b.buffer and a != b and a.offset <= ends[1] and b.offset <= ends[0]


def _fuse(operations: list[_Operation]) -> list[list[_Operation]]:
    """Neighbouring elementwise operations share a loop, unless one needs elements that another has yet to reach."""
    groups: list[list[_Operation]] = []
    for operation in operations:
        joined = [*groups[-1], operation] if groups else []
        views = {view for each in joined for view in each.views}
        clash = any(_overlap(each.views[0], view, operation.shape) for each in joined for view in views)
        if {(each.kind, each.shape) for each in joined} == {("each", operation.shape)} and not clash:
            groups[-1] = joined
        else:
            groups.append([operation])
    return groups


def _loop(group: list[_Operation], types: list[str], local: set[int]) -> tuple[str, int]:
    """The C of one piece of a group of operations, and the number of pieces. `local` buffers become variables."""
    kind, shape, (out, *operands), limit = group[0]
    if kind == "mm":
        (m, n, k), (a, b) = shape, operands
        pieces = max(m // 512, 2) if m >= 24 and m * max(n, 16) * k >= 2**17 else 1
        rows = f"long first = {m} * piece / {pieces}, rows = {m} * (piece + 1) / {pieces} - first;"
        left = f"b{a.buffer} + {a.offset} + first * {a.strides[0]}, {a.strides[0]}, {a.strides[1]}"
        right = f"b{b.buffer} + {b.offset}, {b.strides[0]}, {b.strides[1]}"
        return f"{rows} product(rows, {n}, {k}, {left}, {right}, b{out.buffer} + first * {n});", pieces
    views = list(dict.fromkeys(view for each in group for view in each.views[: 2 if kind == "index" else None]))
    loops: list[tuple[int, list[int]]] = []  # the length of each, and every view's stride along it
    for axis, size in enumerate(shape):
        strides = [view.strides[axis] for view in views]
        if loops and loops[-1][1] == [size * stride for stride in strides] and (kind != "index" or len(loops) > 1):
            size *= loops.pop()[0]
        loops += [(size, strides)] * (size > 1 or kind == "index")
    loops = loops or [(1, [0] * len(views))]

    def at(view: _View) -> str:
        indices = ["row" if kind == "index" and view != out and not i else f"i{i}" for i in range(len(loops))]
        terms = [f"{index} * {strides[views.index(view)]}" for index, (_, strides) in zip(indices, loops, strict=True)]
        return f"v{view.buffer}" if view.buffer in local else f"b{view.buffer}[{view.offset} + {' + '.join(terms)}]"

    work = math.prod(shape) * len(group)
    pieces = min(max(work >> 18, 2), loops[0][0]) if work >= 2**14 and loops[0][1][0] else 1
    heads = [f"FOR(i{i}, {size})" for i, (size, _) in enumerate(loops)]
    if pieces > 1:
        heads[0] = (
            f"for (long i0 = {loops[0][0]} * piece / {pieces}; i0 < {loops[0][0]} * (piece + 1) / {pieces}; i0++)"
        )
    outer, inner, simd = " ".join(heads[:-1]), heads[-1], '_Pragma("omp simd") '
    if kind == "index":
        rows = f"b{operands[1].buffer}[{operands[1].offset} + i0 * {operands[1].strides[0]}]"
        check = f"long row = {rows} + ({rows} < 0) * {limit}; if (row < 0 || row >= {limit}) bad_index = 1, row = 0;"
        rest = " ".join([*heads[1:-1], simd + inner]) if len(heads) > 1 else ""
        return f"{heads[0]} {{ {check} {rest} {at(out)} = {at(operands[0])}; }}", pieces
    if kind == "sum" and not loops[-1][1][0]:
        total = f'float sum = 0; _Pragma("omp simd reduction(+: sum)") {inner} sum += {at(operands[0])};'
        return f"{outer} {{ {total} long i{len(loops) - 1} = 0; {at(out)} += sum; }}", pieces
    lines = [f"float v{buffer};" for buffer in sorted(local)]
    for each in group:  # with every operand loaded first, a choice between them needs no branch
        loads = " ".join(f"float x{i} = {at(view)};" for i, view in enumerate(each.views) if i or kind == "sum")
        truth = " != 0" * (types[each.views[0].buffer] != "float")
        lines.append(f"{{ {loads} {at(each.views[0])} = ({each.formula or 'x0 + x1'}){truth}; }}")
    return f"{outer} {{ {simd}{inner} {{\n" + "\n".join(lines) + "\n} }", pieces


def _compile_to_c(function: Callable, inputs: Sequence[Tensor], threads: int) -> Callable | None:
    """None if `function` does anything that is not in `_Transcript`'s repertoire."""
    with _Transcript(copies := [x.clone(memory_format=torch.contiguous_format) for x in inputs]) as transcript:
        outputs: list[Tensor] = []
        for x in function(*copies):  # each must be a new buffer, and the whole of it
            taken = [transcript.view(each).buffer for each in (*copies, *outputs)]
            own = transcript.view(x).buffer not in (*taken, *transcript.constants)
            own &= x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
            outputs.append(x if own else x.clone(memory_format=torch.contiguous_format))
    if transcript.lacks:
        return None
    groups, results = _fuse(transcript.operations), [transcript.view(x).buffer for x in outputs]
    types = [_C_TYPES.get(dtype, "long") for _, dtype in transcript.buffers]
    used = [{view.buffer for each in group for view in each.views} for group in groups]
    places = {*range(len(inputs)), *results, *transcript.constants}  # the other buffers are ours to lay out
    last, uses = {buffer: i for i, each in enumerate(used) for buffer in each}, Counter(itertools.chain(*used))
    memory, source, calls, most = dict(transcript.constants), _PRELUDE, "", 1
    free: dict[int, list[Tensor]] = defaultdict(list)  # by size
    for i, (group, buffers) in enumerate(zip(groups, used, strict=True)):
        ways = Counter(view.buffer for view in {view for each in group for view in each.views})
        local = {buffer for buffer in buffers - places if uses[buffer] == ways[buffer] == 1 and group[0].kind == "each"}
        for buffer in sorted(
            buffers - places - local - memory.keys()
        ):  # memory is used again, and so stays in the cache
            size = transcript.buffers[buffer][0]
            memory[buffer] = free[size].pop() if free[size] else torch.empty(size, dtype=torch.uint8)
        for buffer in sorted(buffer for buffer in buffers - places - local if last[buffer] == i):
            free[transcript.buffers[buffer][0]].append(memory[buffer])
        body, pieces = _loop(group, types, local)
        pointers = " ".join(f"{types[buffer]} *b{buffer} = p[{buffer}];" for buffer in sorted(buffers - local))
        source += f"static void step{i}(void **p, long piece) {{\n{pointers}\n{body}\n}}\n"
        calls, most = calls + (f"share(step{i}, {pieces});\n" if pieces > 1 else f"step{i}(p, 0);\n"), max(most, pieces)
    source += f"int run(void **p, int threads) {{\nbegin(p, LEAST(threads, {most}));\n{calls}return bad_index;\n}}\n"
    flags = "-x c -O2 -march=native -fopenmp-simd -shared -fPIC -pthread".split()
    flags += ["-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"]
    flags += ["-fno-thread-jumps", "-fno-tree-pre"] * (
        "g++" in _compiler().replace("clang++", "")
    )  # they make branches
    flags += ["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")

    def build(folder: str) -> Path:
        command = [_compiler(), *flags, "-", "-lm", "-o", str(library := Path(folder, "graph.so"))]
        subprocess.run(command, input=source.encode(), capture_output=True, check=True)
        return library

    key = hashlib.sha256(repr((source, flags, _cpu_features())).encode()).hexdigest()
    run = ctypes.PyDLL(str(_cached(key, function.__name__, build))).run
    table = (ctypes.c_void_p * len(types))(*(memory[i].data_ptr() if i in memory else 0 for i in range(len(types))))
    kinds, blanks = [(x.shape, x.dtype) for x in inputs], [torch.empty_like(x) for x in outputs]
    given: list[Any] = [None] * len(inputs)  # most inputs are the same tensors at every call

    def call(*xs: Tensor, keep_alive: object = memory) -> list[Tensor]:
        for i, x in enumerate(xs):
            if x is not given[i]:
                if (x.shape, x.dtype) != kinds[i]:
                    raise ValueError(f"{function.__name__} was compiled for {kinds[i]}, not for {x.shape, x.dtype}")
                given[i] = x.contiguous()
                table[i] = given[i].data_ptr()
        made = [torch.empty_like(x) for x in blanks]
        for buffer, x in zip(results, made, strict=True):
            table[buffer] = x.data_ptr()
        if run(table, threads):
            raise IndexError(f"an index in {function.__name__} is out of range")
        return made

    return call


def _compiler() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def _cached(key: str, name: str, build: Callable[[str], Path]) -> Path:
    """The library for `key`, built if it is missing or damaged: loading a damaged one would kill the process."""
    library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ppo_fast", f"{key[:32]}.so")
    calls, seal = library.with_suffix(".json"), library.with_suffix(".sum")  # `calls` lists the ops left to torch
    library.parent.mkdir(parents=True, exist_ok=True)

    def checksum() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in (library, calls) if path.exists())).digest()

    with filelock.FileLock(library.with_suffix(".lock")):  # of the runs of a sweep, one compiles and the rest wait
        if not seal.exists() or seal.read_bytes() != checksum():
            _note(f"Compiling {name}, once for these sizes (--no-compile skips it)")
            with tempfile.TemporaryDirectory() as folder:
                built = build(folder)
                for path in (library, calls):
                    if built.with_suffix(path.suffix).exists():
                        write_file(path, built.with_suffix(path.suffix).read_bytes())
            write_file(seal, checksum())
    return library


def compile_function(function: Callable, inputs: Sequence[Tensor], threads: int = 1) -> Callable:
    """Trace `function`, backward pass and all, into one graph. On a CPU that becomes a library, kept on disk."""

    def copies() -> list[Tensor]:
        return [x.clone() for x in inputs]

    def trace() -> Any:
        fast_tanh: Any = {torch.ops.aten.tanh.default: lambda x: 2 * torch.sigmoid(2 * x) - 1}
        graph = make_fx(lambda *xs: function(*xs), fast_tanh)(*copies())
        for node in graph.graph.nodes:
            node.meta.clear()  # the compiler works out shapes itself, and trips over the tracer's notes
        return graph

    def build(_: str) -> Path:
        with warnings.catch_warnings(action="ignore"):
            inductor = importlib.import_module("torch._inductor")
            options = {name: x for name, x in COMPILER_OPTIONS.items() if name in inductor.list_options()}
            return Path(inductor.aot_compile(trace(), tuple(copies()), options=options))

    if inputs[0].is_cuda:
        compiled = torch.compile(trace(), fullgraph=True, dynamic=False)
        compiled(*copies())  # it compiles at the first call: fail here, where eager can take over
        return compiled
    with contextlib.suppress(subprocess.CalledProcessError):  # a compiler that is unlike gcc
        if plain := _compile_to_c(function, inputs, threads):
            return plain
    with Fingerprint(examples := copies()) as fingerprint:
        fingerprint.add(function(*examples))
    library = _cached(fingerprint.hash.hexdigest(), f"{function.__name__} with torch's compiler", build)
    runner: Any = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)  # type: ignore[call-arg]
    runner.run(copies())  # fail here, where eager can take over
    return lambda *xs: runner.run(xs)


def _note(text: str) -> None:
    _Output(sys.stderr).write(f"{text}\n")


def capture(function: Callable, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> Callable:
    """Record `function` as a CUDA graph. It works on `state` where that lies, and on copies of the inputs."""
    before, slots = [x.clone() for x in state], [x.clone() for x in inputs]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # compilers and libraries set themselves up outside the recording
            function(*state, *slots)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        outputs = function(*state, *slots)
    torch._foreach_copy_(list(state), before)

    def replay(*xs: Tensor) -> list[Tensor]:
        torch._foreach_copy_(slots, xs[len(state) :])
        graph.replay()
        return [x.clone() for x in outputs]

    return replay


def _record(function: Callable[[], Any], generators: list[torch.Generator]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        outputs = function()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


def _capture_rollout(policy: Agent, envs: "Envs", example: Tensor) -> Callable[[Tensor], Rollout] | None:
    """A whole rollout as one CUDA graph, if replaying it gives what stepping does. That takes an env that never waits
    for the device, and whose state is the tensors and generators among its attributes."""
    holders, noise = [vars(layer) for layer in _layers(envs)], example.clone()
    before = [holder.copy() for holder in holders]
    tensors = [(holder, name, x) for holder in holders for name, x in holder.items() if isinstance(x, Tensor)]
    generators = [x for holder in holders for x in holder.values() if isinstance(x, torch.Generator)]
    values, states, rng = [x.clone() for *_, x in tensors], [x.get_state() for x in generators], rng_states()

    def play() -> Rollout:  # a replay reads the first state's places, so the last state must go back there
        rollout = collect_rollout(policy, envs, noise)
        for (holder, name, place), last in zip(
            tensors, [holder[name].clone() for holder, name, _ in tensors], strict=True
        ):
            holder[name] = place.copy_(last)
        return rollout

    def plain(holder: dict[str, Any]) -> list[Any]:
        return [x for x in tree_leaves(holder) if isinstance(x, int | float)]

    def rewind() -> None:
        for holder, attributes in zip(holders, before, strict=True):
            holder.update(attributes)
        torch._foreach_copy_([x for *_, x in tensors], values)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        set_rng_states(rng)

    try:
        expected = [collect_rollout(policy, envs, noise)]
        with contextlib.ExitStack() as stack:
            if noise.is_cuda:  # a wait for the device must fail here: a recording that fails leaves CUDA unusable
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
            expected.append(collect_rollout(policy, envs, noise))
        if envs.log.means() or list(map(plain, holders)) != list(map(plain, before)):
            raise RuntimeError("the env counts or logs in Python")
        rewind()
        replay = _record(play, generators)
        rewind()
        for rollout in expected:
            torch.testing.assert_close(replay(), rollout, equal_nan=True, msg="a replay differs from the env's steps")
    except Exception as error:
        warnings.warn(f"--capture-rollout is off, and the env runs eager: {error}", stacklevel=1)
        return None
    finally:
        rewind()

    def collect(fresh: Tensor) -> Rollout:
        noise.copy_(fresh)
        return Rollout(*(x.clone() for x in replay()))

    return collect


class Fast:
    """function(*state, *inputs) -> tensors, compiled for each shape of input and captured as the flags say."""

    def __init__(self, function: Callable, state: Sequence[Tensor], args: Args, threads: int = 1) -> None:
        self.function, self.state, self.args, self.threads = function, state, args, threads
        self.versions: dict[torch.Size, Callable] = {}

    def prepare(self, *inputs: Tensor) -> Callable:
        if (shape := inputs[0].shape) not in self.versions:
            function = self.function
            if self.args.compile:
                try:
                    with torch.random.fork_rng(devices=[]):
                        function = compile_function(function, [*self.state, *inputs], self.threads)
                except Exception as error:  # if the fault is in the function, running it will show where
                    warnings.warn(f"{function.__name__} runs eager, as it did not compile: {error}", stacklevel=1)
            if self.args.cudagraphs and inputs[0].is_cuda:
                function = capture(function, self.state, inputs)
            self.versions[shape] = function
        return self.versions[shape]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.prepare(*inputs)(*self.state, *inputs)


def _policy_tensors(agent: Agent) -> dict[str, Tensor]:
    named = itertools.chain(agent.named_parameters(), agent.named_buffers())
    return {name: x for name, x in named if not name.startswith(("critic.", "critic_norm."))}


def _fast_method(agent: Agent, method: Callable, args: Args) -> Callable:
    weights = {name: x.detach() for name, x in _policy_tensors(agent).items()}

    def policy(*xs: Tensor) -> list[Tensor]:
        outputs = call_with(agent, dict(zip(weights, xs[:-2], strict=True)), method, *xs[-2:])
        return [x.clone(memory_format=torch.contiguous_format) for x in outputs]  # none may be a view of a weight

    threads = _count_threads() if args.num_workers == 1 else 1
    return Fast(policy, list(weights.values()), args, threads) if args.compile or args.cudagraphs else method


def fast_act(agent: Agent, args: Args) -> Callable:
    return _fast_method(agent, agent.act, args)  # type: ignore[arg-type]


class HalfLinear(nn.Linear):
    """Multiplies in bfloat16 during training. The casts are spelled out, not left to autocast, so that rollout and
    update round at the same places, compiled or not, and no false KL appears between them."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return nn.functional.linear(x.bfloat16(), self.weight.bfloat16()).float() + self.bias


def use_bf16(agent: Agent) -> None:
    for layer in [*agent.actor][:-1] + [*agent.critic][:-1]:  # means and values come out of float32 layers
        if isinstance(layer, nn.Linear):
            layer.__class__ = HalfLinear


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(has for name, has in _cpu_features().items() if name.endswith("bf16"))


# ----------------------------------------------- Machinery: the update ------------------------------------------------


def blank_batch(agent: Agent, args: Args) -> Batch:
    """A batch of the right shapes, so that the update can be compiled before there is any data."""
    sizes = (len(agent.layout.keys),), (agent.num_actions,), ()
    obs, actions, zeros = (torch.zeros(args.num_steps, args.num_envs, *size, device=_device(agent)) for size in sizes)
    rollout = Rollout(obs, actions, actions, actions, obs, zeros, zeros.bool(), zeros.bool(), zeros)
    return make_batch(agent, rollout, zeros, args)


class FlatAdam:
    """Gather, loss, gradient, clipping and Adam as one graph over one flat vector of all the weights.

    A small PPO step is nearly all overhead, so this is several times faster. It takes its options from
    `param_groups`, and saves and loads, as torch.optim.Adam does. Those options, the flags that are floats and the
    agent's buffers are inputs of the graph. If anything else that the loss reads changes, the graph is built again.
    """

    def __init__(self, agent: Agent, args: Args) -> None:
        self.agent, self.args, self.loss_args = agent, args, args
        defaults = dict(lr=args.learning_rate, betas=(0.9, 0.999), eps=1e-5, weight_decay=0)
        self.param_groups: list[Any] = [defaults | x | {"params": list(x["params"])} for x in parameter_groups(agent)]
        self.parameters = self._check_groups()
        self.shapes = {name: weight.shape for name, weight in self.parameters.items()}
        self.weights = nn.utils.parameters_to_vector(self.parameters.values()).detach()
        self.moments = self.weights.new_zeros(3, len(self.weights))
        self.mean, self.square, self.count = self.moments
        self.lr, self.decay, self.live = self.rates = torch.zeros_like(self.moments)  # of each weight; 0 if frozen
        self.floats = [f.name for f in dataclasses.fields(args) if f.type in (float, float | None)]
        self.numbers = self.weights.new_zeros(4 + len(self.floats))  # Adam's, then those flags
        self.views = self.unflatten(self.weights)
        self._tie()
        self.recipes: list[Any] = []
        self.seen: Any = None
        self.calls, self.wary = 0, False

    def _check_groups(self) -> dict[str, Tensor]:
        names = {weight: name for name, weight in self.agent.named_parameters()}
        weights = [weight for group in self.param_groups for weight in group["params"]]
        unknown = set().union(*self.param_groups) - {"params", "name", "lr", "betas", "eps", "weight_decay"}
        for lacks, what in (
            (unknown, f"the option {', '.join(unknown)}"),
            (len({(*x["betas"], x["eps"]) for x in self.param_groups}) > 1, "betas or eps that differ between groups"),
            (set(weights) - set(names), "weights that are not the agent's"),
            (any(x.requires_grad for x in set(names) - set(weights)), "weights of the agent that are in no group"),
            (any(x._backward_hooks or x._post_accumulate_grad_hooks for x in weights), "hooks on gradients"),
        ):
            if lacks:
                raise UserError(f"FlatAdam cannot serve {what}. In `train`, build one of torch.optim's in its place.")
        return {names[weight]: weight for weight in weights}

    def _tie(self) -> None:
        """The agent's weights are views of the vector, also after an edit has given one new data."""
        for weight, view in zip(self.parameters.values(), self.views.values(), strict=True):
            if weight.data_ptr() != view.data_ptr():
                weight.data = view.copy_(weight.detach())

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([shape.numel() for shape in self.shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def _others(self) -> dict[str, Tensor]:
        named = itertools.chain(self.agent.named_buffers(), self.agent.named_parameters())
        return {name: x for name, x in named if name not in self.shapes}

    def _args_of(self, numbers: Tensor) -> Args:
        """The flags, with a tensor for each float."""
        args = copy.copy(self.loss_args)
        vars(args).update((k, x) for k, x in zip(self.floats, numbers[4:], strict=True) if vars(args)[k] is not None)
        return args

    def gradient(self, vector: Tensor, *batch_and_indices: Tensor, given: Sequence[Tensor] = ()) -> tuple[Tensor]:
        """The gradient with the metrics behind it, so that ranks average both in one message."""
        *batch, indices = batch_and_indices
        pieces = self.unflatten(vector).items()
        weights = {name: x.detach().requires_grad_(self.parameters[name].requires_grad) for name, x in pieces}
        args = self._args_of(given[0]) if given and self.symbolic else self.loss_args
        tensors, minibatch = (
            weights | dict(zip(self.others, given[1:], strict=False)),
            Batch(*(x[indices] for x in batch)),
        )
        with torch.enable_grad():
            loss, metrics = call_with(self.agent, tensors, ppo_loss, self.agent, minibatch, args)
        found = iter(
            torch.autograd.grad(loss, [x for x in weights.values() if x.requires_grad], materialize_grads=True)
        )
        gradients = [next(found) if x.requires_grad else torch.zeros_like(x) for x in weights.values()]
        self.names = list(metrics)
        return (torch.cat([x.detach().flatten() for x in (*gradients, *metrics.values())]),)

    def _adam(self, state: Sequence[Tensor], rates: Sequence[Tensor], numbers: Tensor, x: Tensor) -> list[Tensor]:
        """The metrics and the gradient's norm, then the state after a step. A graph cannot branch, so a step that must
        not be taken is computed and not kept."""
        (weights, mean, square, count), (lr, decay, live) = state, rates
        rest1, rest2, eps, max_norm = numbers[:4]  # the rests are 1 - beta
        gradient, norm = x[: len(weights)], x[: len(weights)].norm()
        metrics, log_beta1, log_beta2 = torch.cat([x[len(weights) :], norm[None]]), (-rest1).log1p(), (-rest2).log1p()
        clip = (max_norm / (norm + 1e-6)).clamp(max=1)
        keep = norm.isfinite() & (live > 0)
        gradient, count = gradient * clip + decay * weights, count + keep
        mean = torch.where(keep, mean + rest1 * (gradient - mean), mean)
        square = torch.where(keep, square + rest2 * (gradient.square() - square), square)
        step = lr / -(count * log_beta1).expm1() * mean / ((square / -(count * log_beta2).expm1()).sqrt() + eps)
        return [metrics, torch.where(keep, weights - step, weights), mean, square, count]

    def adam(
        self, weights: Tensor, mean: Tensor, square: Tensor, count: Tensor, lr: Tensor, x: Tensor
    ) -> tuple[Tensor]:
        """One step in place, from what `gradient` gave. Returns the metrics, the norm and whether the KL forbade it."""
        metrics, *after = self._adam((weights, mean, square, count), (lr, self.decay, self.live), self.numbers, x)
        if not (stop := metrics[self.names.index("approx_kl")] > (self.loss_args.target_kl or math.inf)):
            torch._foreach_copy_([weights, mean, square, count], after)
        return (torch.cat([metrics, stop[None]]),)

    def _flags(self, args: Args) -> list[Any]:
        """The plain values that are quick to look at before every minibatch."""
        holders = [vars(args), vars(self.agent), *self.param_groups]
        return [x for holder in holders for x in holder.values() if isinstance(x, int | float | str | tuple | None)]

    def prepare(self, batch: Batch) -> None:
        """Put everything as it is now where the graphs read it, and build them if they are out of date."""
        args = self.loss_args
        self.seen, self.others = (batch, self._flags(args)), self._others()
        self._check_groups()
        self._tie()
        scales, sizes = lr_scales(self.agent, args), [shape.numel() for shape in self.shapes.values()]
        rates = [
            (group["lr"] * scales.get(weight, 1), group["weight_decay"], weight.requires_grad)
            for group in self.param_groups
            for weight in group["params"]
        ]
        self.rates.copy_(torch.from_numpy(np.repeat(np.array(rates, np.float32).T, sizes, axis=1)))
        (beta1, beta2), eps = self.param_groups[0]["betas"], self.param_groups[0]["eps"]
        floats = [vars(args)[name] or 0 for name in self.floats]
        self.numbers.copy_(torch.tensor([1 - beta1, 1 - beta2, eps, args.max_grad_norm, *floats]))

        recipe = self._recipe(batch, args)
        recipe.append([list(self.others), [(x.shape, x.dtype) for x in (*self.others.values(), *batch)]])
        data = [x.detach().contiguous() for x in (*self.others.values(), *batch)]
        if not self.recipes or recipe != self.recipes[-1] and len(self.recipes) < 3:
            self.recipes.append(recipe)
            self._build(data, len(batch.actions), args)
        if self.args.cudagraphs and len(self.recipes) < 3:  # these read the places where they were recorded
            torch._foreach_copy_(self.state[4:], data)
        else:
            self.state[4:] = data

    def _recipe(self, batch: Batch, args: Args) -> list[Any]:
        """Also settles whether the float flags can be tensors, which they cannot in `if args.my_coef > 0`."""
        self.symbolic = False
        if not (self.args.compile or self.args.cudagraphs) or len(self.recipes) == 3:
            return []
        sizes = 2, len(batch.actions) // args.num_minibatches  # two rows are cheap, and nearly always will do
        for symbolic, size in itertools.product((True, False), sizes):
            rows, flags = Batch(*(x[:size] for x in batch)), self._args_of(self.numbers) if symbolic else args
            inputs = [*self.parameters.values(), *self.others.values(), *rows, *vars(flags).values()]
            loss = torch.enable_grad()(functools.partial(ppo_loss, self.agent, rows, flags))
            with contextlib.suppress(Exception):  # if nothing works, the step itself will show why
                recipe = _recipe(loss, [x for x in inputs if isinstance(x, Tensor)], self.agent)
                if not (
                    symbolic and any(call[0] in ("__bool__", "__float__", "__int__", "item") for call in recipe[1:])
                ):
                    self.symbolic = symbolic
                    return recipe
        return [object()]

    def _build(self, data: list[Tensor], samples: int, args: Args) -> None:
        machine = self.args
        if len(self.recipes) == 3 and (machine.compile or machine.cudagraphs):
            machine = dataclasses.replace(machine, compile=False, cudagraphs=False)
            _note("The update runs eager and slower: its loss reads a changing value that is no float flag or buffer.")
        self.symbolic &= machine.compile or machine.cudagraphs
        places = [x.clone() if machine.cudagraphs and i >= len(self.others) else x for i, x in enumerate(data)]
        self.state = [self.weights, self.moments, self.rates, self.numbers, *places]

        def gradient(weights: Tensor, _: Tensor, __: Tensor, numbers: Tensor, *xs: Tensor) -> tuple[Tensor]:
            return self.gradient(weights, *xs[len(self.others) :], given=(numbers, *xs[: len(self.others)]))

        def adam(weights: Tensor, moments: Tensor, rates: Tensor, numbers: Tensor, x: Tensor) -> list[Tensor]:
            return self._adam((weights, *moments), rates.unbind(), numbers, x)

        def minibatch_step(*xs: Tensor) -> list[Tensor]:
            return adam(xs[0], xs[1], xs[2], xs[3], gradient(*xs)[0])

        self.graphs = [Fast(minibatch_step if world_size() == 1 else gradient, self.state, machine, _count_threads())]
        if world_size() > 1:  # two halves, with the ranks' average between them
            self.graphs.append(Fast(adam, self.state[:4], machine))
        for size in {samples // args.num_minibatches, math.ceil(samples / args.num_minibatches)}:
            self.graphs[0].prepare(torch.arange(size, device=self.weights.device))

    def _propose(self, batch: Batch, indices: Tensor, args: Args) -> tuple[dict[str, Any], Callable[[], Any]]:
        self.calls, builds = self.calls + 1, len(self.recipes)
        audit = self.wary or (self.calls - 1).bit_count() == 1 or self.calls % 997 == 0  # for changes within an update
        if (new := not self.seen or batch is not self.seen[0]) or audit or self._flags(args) != self.seen[1]:
            self.loss_args = args
            self.prepare(batch)
            self.wary = len(self.recipes) < 3 and (self.wary or not new and len(self.recipes) > builds)
        results = self.graphs[0](indices)
        metrics, *after = self.graphs[1](average(*results)) if world_size() > 1 else results
        *values, norm = metrics.tolist() if metrics.is_cpu else metrics.unbind()  # a GPU is not waited for

        def take_step() -> Any:
            torch._foreach_copy_([self.weights, self.mean, self.square, self.count], after)
            return norm

        return dict(zip(self.names, values, strict=True)), take_step

    def step(self, indices: Tensor) -> tuple[dict[str, float], bool]:
        """Learn from one minibatch, unless its KL is over the target. Returns its metrics, and whether it was."""
        metrics, take_step = self._propose(self.seen[0], indices, self.loss_args)
        stop = bool(metrics["approx_kl"] > (self.loss_args.target_kl or math.inf))
        return {name: float(x) for name, x in (metrics if stop else metrics | {"grad_norm": take_step()}).items()}, stop

    def state_dict(self) -> dict[str, Any]:
        pieces = zip(*(self.unflatten(x).values() for x in self.moments), strict=True)
        state = [{"step": n.max(), "exp_avg": m.clone(), "exp_avg_sq": s.clone()} for m, s, n in pieces]
        numbers = itertools.count()
        groups = [x | {"fused": True, "params": [next(numbers) for _ in x["params"]]} for x in self.param_groups]
        return {"state": dict(enumerate(state)), "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            ours["lr"] = theirs["lr"]
        for vector, key in zip(self.moments.zero_(), ("exp_avg", "exp_avg_sq", "step"), strict=True):
            for i, piece in enumerate(self.unflatten(vector).values()):
                if i in saved["state"]:  # torch keeps nothing for a weight that never had a gradient
                    piece.copy_(saved["state"][i][key])


# For torch.optim's optimizers alone: FlatAdam applies `lr_scales` inside its graph.
@torch.no_grad()
def scaled_step(optimizer: torch.optim.Optimizer, scales: dict[Tensor, float]) -> None:
    """A step is proportional to its rate, so keeping part of a weight's step is the same as a lower rate."""
    before = {weight: weight.clone() for weight in scales}
    optimizer.step()
    for weight, scale in scales.items():
        weight.lerp_(before[weight], 1 - scale)


def _proposer(agent: Agent, optimizer: Any) -> Callable:
    """What `update` calls for each minibatch: the compiled graph for FlatAdam, and the reference's steps otherwise."""
    if isinstance(optimizer, FlatAdam):
        optimizer.seen = None  # anything may have changed since the last update
        return optimizer._propose
    if not vars(optimizer).get("_announced"):
        optimizer._announced = True
        _note(f"The update runs eager and slower, as its optimizer is {type(optimizer).__name__} and not FlatAdam.")

    def take_step(loss: Tensor, args: Args) -> Tensor:
        optimizer.zero_grad()
        loss.backward()
        for weight in (x for group in optimizer.param_groups for x in group["params"] if x.grad is not None):
            weight.grad = average(weight.grad)
        if (grad_norm := nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)).isfinite():
            scaled_step(optimizer, lr_scales(agent, args))
        return grad_norm

    def propose(batch: Batch, indices: Tensor, args: Args) -> tuple[dict[str, Any], Callable[[], Any]]:
        loss, metrics = ppo_loss(agent, Batch(*(x[indices] for x in batch)), args)
        return {name: average(x) for name, x in metrics.items()}, lambda: take_step(loss, args)

    return propose


# ---------------------------------------------- Machinery: simulators -------------------------------------------------


def _batched_mujoco(args: Args) -> Any:
    """That package, if it is here and has the very task that the flags name."""
    if args.batch_envs and args.env_backend == "gymnasium" and importlib.util.find_spec("batched_mujoco"):
        package = importlib.import_module("batched_mujoco")
        if not json.loads(args.env_wrappers) and package.supports(args.env_id, **json.loads(args.env_kwargs)):
            return package
    return None


class _BatchedEnvs:
    """A task of batched_mujoco. It is known to keep the contract, so a step needs none of VectorEnvs' care."""

    def __init__(self, args: Args, num_envs: int) -> None:
        find_spec(args.env_id)
        self.env = _batched_mujoco(args).make(args.env_id, num_envs, **json.loads(args.env_kwargs))
        self.num_envs, self.action_space, self.log = num_envs, self.env.single_action_space, _EnvLog()
        self.layout = layout_of(self.env.single_observation_space, self.action_space, args)
        self.device, self.success = None, torch.full((num_envs,), math.nan)

    def reset(self, seed: int) -> None:
        self.obs = self.layout.flatten(self.env.reset(seed=seed)[0])

    def step(self, actions: Tensor) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(actions.numpy(force=True))
        self.obs = final = torch.from_numpy(obs.astype(np.float32))
        if info["final_obs"] is not obs:
            final = torch.from_numpy(info["final_obs"].astype(np.float32))
        reward, terminated, truncated = map(torch.from_numpy, (reward.astype(np.float32), terminated, truncated))
        return Step(final, reward, terminated, truncated, self.success)

    def close(self) -> None:
        self.env.close()


def _stop_mujoco_s_profiler() -> None:
    """MuJoCo's Python bindings leave it on, and it reads the clock dozens of times a step."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        ctypes.c_void_p.in_dll(ctypes.CDLL(sys.modules["mujoco._functions"].__file__), "mjcb_time").value = None


class EnvPool:
    """EnvPool as a vector env. It takes its seed when it is built, so a reset builds it again."""

    def __init__(self, args: Args, num_envs: int) -> None:
        import envpool

        if args.env_id not in envpool.list_all_envs():
            close = difflib.get_close_matches(args.env_id, envpool.list_all_envs(), cutoff=0)
            raise UserError(f"--env-backend envpool has no --env-id {args.env_id}. Try {', '.join(close)}.")
        threads = min(num_envs, count_cores())
        self.build = functools.partial(
            construct, envpool.make_gymnasium, args, args.env_id, num_envs=num_envs, num_threads=threads
        )
        self.pool, self.num_envs = self.build(), num_envs
        self.single_observation_space, self.single_action_space = self.pool.observation_space, self.pool.action_space

    def reset(self, seed: int) -> Any:
        self.pool.close()
        self.pool = self.build(seed=seed)
        return self.pool.reset()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)


def make_envpool(args: Args, num_envs: int, **extra: Any) -> "Envs":
    if extra:
        raise UserError("EnvPool cannot render safely")
    env = EnvPool(args, num_envs)
    layout = layout_of(env.single_observation_space, env.single_action_space, args)
    return VectorEnvs(env, layout, lambda done: env.pool.reset(done.nonzero()[0].astype(np.int32))[0])


class _EndOnFailure(gym.Wrapper):
    """ManiSkill terminates on success too, which would cost the policy the rewards that follow it."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated & info.get("fail", False), truncated, info


def make_maniskill(args: Args, num_envs: int, **extra: Any) -> "Envs":
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    find_spec(args.env_id)
    if args.cuda and torch.cuda.is_available() and not extra:
        backend = f"physx_cuda:{os.environ['LOCAL_RANK']}" if world_size() > 1 else "physx_cuda"
        task = _EndOnFailure(construct(gym.make, args, args.env_id, num_envs=num_envs, sim_backend=backend))
        env = ManiSkillVectorEnv(task, ignore_terminations=True)  # or it would refuse any reconfiguration_freq
        env.ignore_terminations = False
        return VectorEnvs(env, layout_of(env.single_observation_space, env.single_action_space, args))
    singles = [construct(gym.make, args, args.env_id, sim_backend="physx_cpu", **extra) for _ in range(num_envs)]
    singles = [CPUGymWrapper(_EndOnFailure(env)) for env in singles]  # on a CPU each holds one env
    return SingleEnvs(singles, layout_of(singles[0].observation_space, singles[0].action_space, args))


def _configure(config: Any, settings: dict[str, Any], above: str = "") -> None:
    """Set fields of nested dataclasses and dicts, named by dots or by nested objects."""
    for path, value in settings.items():
        fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
        name, _, rest = (path, "", "") if path in fields else path.partition(".")  # a key may be a pattern with dots
        if name not in fields:
            raise UserError(f"--env-kwargs: the task has no '{above}{name}'. There it has: {', '.join(fields)}.")
        if rest or isinstance(value, dict) and value and fields[name]:  # {} empties a field, as in `curriculum`
            _configure(fields[name], {rest: value} if rest else value, f"{above}{name}.")
        else:
            fields[name] = tuple(value) if isinstance(fields[name], tuple) and isinstance(value, list) else value


def make_mjlab(args: Args, num_envs: int, **extra: Any) -> "Envs":
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import list_tasks, load_env_cfg

    if args.env_id not in list_tasks():
        raise UserError(f"--env-id {args.env_id}: mjlab has no such task. It has {', '.join(list_tasks())}.")
    config = load_env_cfg(args.env_id)
    _configure(config, json.loads(args.env_kwargs) | {"auto_reset": False, "scene.num_envs": num_envs})
    device = f"cuda:{torch.cuda.current_device()}" if args.cuda and torch.cuda.is_available() else "cpu"
    env = ManagerBasedRlEnv(config, device=device, **extra)
    env.state_dict = lambda: {"common_step_counter": env.common_step_counter}  # its curricula go by this
    env.load_state_dict = vars(env).update

    def as_gym(space: Any) -> Any:  # mjlab's spaces only look like Gymnasium's
        if hasattr(space, "spaces"):
            return gym.spaces.Dict({key: as_gym(part) for key, part in space.spaces.items()})
        return gym.spaces.Box(space.low, space.high, space.shape)

    def reset_done(done: Tensor) -> Any:  # a reset begins a new log, in the very dict that the step returned
        log, (obs, info) = env.extras["log"], env.reset(env_ids=done.nonzero()[:, 0])
        info["log"] = log | info["log"]
        return obs

    env.single_action_space = as_gym(env.single_action_space)
    layout = layout_of(as_gym(env.single_observation_space), env.single_action_space, args)
    return VectorEnvs(env, layout, reset_done)


def _make_on_backend(args: Args, num_envs: int, **extra: Any) -> "Envs":
    require(args, "env_wrappers", lambda x: not json.loads(x), "given with --env-backend gymnasium")
    package = args.env_backend.replace("maniskill", "mani_skill")
    if not importlib.util.find_spec(package):
        raise UserError(f"--env-backend {args.env_backend} needs a package: pip install {package}")
    make = {"envpool": make_envpool, "maniskill": make_maniskill, "mjlab": make_mjlab}[args.env_backend]
    try:
        return make(args, num_envs, **extra)
    except RuntimeError as error:
        if not str(error).startswith("vk::"):
            raise
        raise UserError(
            f"--env-backend {args.env_backend} needs a Vulkan device, even to train without pictures ({error}). "
            "With no GPU, install mesa-lavapipe from conda-forge and set VK_ICD_FILENAMES to its lvp_icd.*.json."
        ) from None


# ------------------------------------------------ Machinery: workers --------------------------------------------------


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def _cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that this process's cgroup and those above it allow, as a container sets it."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for _, controllers, group in re.findall("(.*?):(.*?):/(.*)", (root / "proc/self/cgroup").read_text()):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # no such controller, or a quota of "max"
                    texts = [(root / "sys/fs/cgroup" / controllers / folder / name).read_text() for name in files]
                    quota, period = map(int, " ".join(texts).split())
                    quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def count_cores() -> int:
    """This rank's share of the cores that the process may use."""
    return max(1, math.ceil(min(len(usable_cores()), _cpu_quota())) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _count_threads() -> int:
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else count_cores()


def fit_to_machine(args: Args, device: torch.device) -> Args:
    """The flags as this rank works by them: its share of the envs, and only what its machine can do."""
    ranks = world_size()
    require(args, "num_envs", lambda x: x % ranks == 0, f"a multiple of the {ranks} ranks")
    local = dataclasses.replace(args, num_envs=args.num_envs // ranks, reuse=args.num_rollouts)
    require(
        args,
        "num_minibatches",
        lambda x: 2 * x <= local.batch_size * args.num_rollouts,
        "at most half of a rank's samples",
    )
    require(args, "num_workers", lambda x: x >= 1, "1 or more")
    compiler = shutil.which(_compiler())
    for name, possible, reason in (
        ("compile", compiler, "there is no C++ compiler (install g++, or set CXX), so this run is eager and slower"),
        ("cudagraphs", device.type == "cuda", "there is no GPU in use"),
        ("capture_rollout", device.type == "cuda" and args.cudagraphs, "it needs a GPU and --cudagraphs"),
        ("bf16", has_bf16(device), "this hardware has no bfloat16, so the run is in float32"),
    ):
        if getattr(args, name) and not possible:
            warnings.warn(f"{flag(name, True)} is off: {reason}.", stacklevel=1)
            setattr(local, name, False)
    single = args.env_backend == "maniskill" and device.type == "cpu"  # batched envs use the cores in their own way
    single |= args.env_backend == "gymnasium" and (
        find_spec(args.env_id).vector_entry_point is None or bool(json.loads(args.env_wrappers))
    )
    local.num_workers = min(args.num_workers or (count_cores() if single else 1), local.num_envs)
    return local


def share_out(args: Args) -> list[int]:
    """How many envs each process steps, this one first."""
    return [len(share) for share in torch.arange(args.num_envs).tensor_split(args.num_workers or 1)]


def _set_up(args: Args, stack: contextlib.ExitStack) -> tuple[torch.device, Args, list["_Worker"]]:
    """The device, the flags as this machine can serve them, and workers. Those are forked before the env's module is
    imported: a thread or a connection that it opens would be broken in a fork."""
    count = min(args.num_workers or count_cores(), args.num_envs) - 1 if _can_fork(args) and not args.check else 0
    threads_forbid = sys.platform == "linux" and args.env_backend == "gymnasium" and _needs_threads(args)
    spare = [stack.enter_context(_Worker("fork")) for _ in range(count)]
    device = set_up_torch(args)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), count_cores()))
    stack.enter_context(join_ranks(device))
    machine = fit_to_machine(args, device)
    if len(share_out(machine)) > 1 and args.num_workers is None and threads_forbid:
        machine.num_workers = 1
        _note("This program has threads, so it cannot fork workers. --num-workers N spawns them instead.")
    while len(spare) >= len(share_out(machine)):
        spare.pop().close()
    if _batched_mujoco(args):
        _say(f"Training on batched_mujoco's {args.env_id} (--no-batch-envs for Gymnasium's, which evaluation plays)")
    return device, machine, spare


def _needs_threads(args: Args) -> bool:
    """A fork has none of its parent's threads, and an env that counts on one would wait for ever."""
    stock = str(getattr(gym.registry.get(args.env_id), "entry_point", "")).startswith("gymnasium.")
    threads = [x for x in threading.enumerate() if not isinstance(x, TMonitor)]
    return len(threads) > 1 and not (stock and not json.loads(args.env_wrappers))


def _can_fork(args: Args) -> bool:
    plain = sys.platform == "linux" and args.env_backend == "gymnasium"
    return plain and not torch.cuda.is_initialized() and not _needs_threads(args)


def _serve(pipe: Any, trainer: int) -> None:
    """A worker leads a process group, so that the terminal's signals pass it by and its env's children end with it."""

    def follow_trainer() -> None:
        while os.getppid() == trainer and (parent := multiprocessing.parent_process()) and parent.is_alive():
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL) if sys.platform != "win32" else os._exit(1)

    if sys.platform != "win32":
        os.setpgid(0, 0)
        os.set_inheritable(pipe.fileno(), False)  # the pipe must break when we die, whatever our children do
        os.register_at_fork(after_in_child=pipe.close)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=follow_trainer, daemon=True).start()
    try:
        if job := pipe.recv():
            specs, *arguments = cloudpickle.loads(job)
            gym.registry.update(specs | gym.registry)  # a spawned worker lacks what a notebook has registered
            work(pipe, *arguments)
    except KeyboardInterrupt:
        pass
    except UserError as error:
        sys.exit(f"error: {error}")


def work(pipe: Any, policy: Agent, args: Args, num_envs: int, seed: int, env_state: dict | None = None) -> None:
    """A worker's life: noise in, a whole rollout out. Meeting the others at every step would cost all that it gains."""
    torch.set_num_threads(1)
    seed_everything(seed)
    with contextlib.closing(make_envs(args, num_envs, training=True)) as envs:
        _set_env_state(envs, env_state)
        envs.reset(seed)
        weights, policy.sample = _policy_tensors(policy), _fast_method(policy, policy.sample, args)  # type: ignore[method-assign]
        with torch.no_grad():  # compile the policy now, while the trainer compiles the update
            policy.sample(envs.obs.cpu(), torch.zeros(num_envs, policy.num_actions))
        while (request := pipe.recv()) is not None:
            noise, *arrays = request if isinstance(request, list) else [request]  # without weights, they are shared
            for weight, array in zip(weights.values(), arrays, strict=False):
                weight.data.copy_(torch.from_numpy(array))
            columns = [x.cpu().numpy() for x in collect_rollout(policy, envs, torch.from_numpy(noise))]
            log = {key: (float(total), count) for key in list(envs.log) for total, count in [envs.log.pop(key)]}
            pipe.send(columns + [log] * bool(arrays))


class _Worker(contextlib.AbstractContextManager):
    """A process that runs `_serve`. No wait for it outlasts its life."""

    def __init__(self, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.process, self.busy = context.Process(target=_serve, args=(theirs, os.getpid())), False
        self.spawned, self.deadline = method == "spawn", 0.0
        if self.spawned and (folder := str(Path(__file__).parent)) not in sys.path:
            sys.path.append(folder)  # it imports this script by name, also one that was loaded by its path
        self.process.start()
        theirs.close()

    def send(self, message: Any) -> None:
        self.busy = True
        self.pipe.send(message)

    def receive(self) -> Any:
        while not self.pipe.poll(0.5):
            if not self.process.is_alive():
                raise EOFError
        message, self.busy = self.pipe.recv(), False
        return message

    def ask_to_stop(self) -> None:
        if not self.deadline:
            self.deadline = time.monotonic() + 5
            with contextlib.suppress(OSError):
                os.kill(self.process.pid, signal.SIGINT) if self.busy and self.process.is_alive() else self.send(None)

    def close(self) -> None:
        """Let it close its envs, then end whatever is left."""
        if not self.pipe.closed:
            self.ask_to_stop()
            while self.process.is_alive() and time.monotonic() < self.deadline:  # `join` waits for its children too
                time.sleep(0.005)
            with contextlib.suppress(OSError, AttributeError):  # the group is empty, or this is Windows
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.pipe.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class Workers(contextlib.AbstractContextManager):
    """Collects rollouts: the first share of the envs here, and the others in worker processes."""

    def __init__(
        self, agent: Agent, envs: "Envs", args: Args, seed: int, run: Any = None, spare: Sequence = ()
    ) -> None:
        self.agent, self.envs, self.args, self.run, self.shares = agent, envs, args, run, share_out(args)
        self.workers, self.borrowed = [*spare], len(spare)
        while len(self.workers) < len(self.shares) - 1:
            self.workers.append(_Worker("fork" if _can_fork(args) and not run else "spawn"))
        self.pipes, self.processes = [x.pipe for x in self.workers], [x.process for x in self.workers]
        self.seed, self.recipe = seed, None
        self.play: Callable[[Tensor], Rollout] | None = None
        envs.reset(seed)
        # Linux wakes a process on the core of the one that wrote to it, and there they would take turns.
        self.cores = (
            sorted(usable_cores()) if sys.platform == "linux" and len(self.shares) == len(usable_cores()) else []
        )
        for process, core in zip(self.processes, self.cores[1:], strict=False):
            os.sched_setaffinity(process.pid, [core])

    def _start(self) -> None:
        """Give everyone a copy of the policy, beside their envs."""
        self.policy = copy.deepcopy(self.agent).to("cpu" if self.workers else self.envs.obs.device)
        specs = {name: spec for name, spec in gym.registry.items() if name == self.args.env_id}
        for worker, first, share in zip(self.workers, itertools.accumulate(self.shares), self.shares[1:], strict=False):
            with self.watching():
                job = (
                    specs if worker.spawned else {},
                    self.policy,
                    self.args,
                    share,
                    self.seed + first,
                    self.run and self.run.env_state,
                )
                worker.send(cloudpickle.dumps(job))
        self.weights = list(_policy_tensors(self.policy).values())
        method, inner = self.policy.sample, dataclasses.replace(self.args, cudagraphs=False)
        if self.args.capture_rollout and not self.workers:
            self.policy.sample = _fast_method(self.policy, method, inner)  # type: ignore[method-assign]
            noise = self.weights[0].new_full((self.args.num_steps, self.shares[0], self.policy.num_actions), 0.5)
            self.play = _capture_rollout(self.policy, self.envs, noise)
        if not self.play:
            self.policy.sample = _fast_method(self.policy, method, self.args)  # type: ignore[method-assign]

    @torch.no_grad()
    def _current_policy(self, noise: Tensor) -> Agent:
        if not (self.workers or self.args.compile or self.args.cudagraphs):
            here = self.envs.obs.device
            return self.agent if here == noise.device else copy.deepcopy(self.agent).to(here)
        inputs, weights = [self.envs.obs[:1].to(noise.device), noise[0, :1]], _policy_tensors(self.agent).values()
        recipe = _recipe(lambda: self.agent.sample(*inputs), [*inputs, *weights], self.agent)[1:]
        if self.recipe is None:
            self._start()
        elif recipe != self.recipe:
            raise UserError(
                "`Agent.sample` reads a value that has changed, which workers and the compiled policy cannot see. Keep "
                "it in a buffer of the agent, or add --no-compile --num-workers 1."
            )
        self.recipe = recipe  # type: ignore[assignment]
        torch._foreach_copy_(self.weights, list(weights))
        return self.policy

    def collect_rollout(self, noise: Tensor) -> Rollout:
        policy = self._current_policy(noise)
        ours, *theirs = (x.contiguous() for x in noise.to(_device(policy)).split(self.shares, dim=1))
        with self.on_one_core() if self.workers else contextlib.nullcontext():
            for worker, share in zip(self.workers, theirs, strict=True):
                with self.watching():
                    worker.send([x.detach().numpy() for x in (share, *self.weights)])
            parts: list[Any] = [self.play(ours) if self.play else collect_rollout(policy, self.envs, ours)]
        for worker in self.workers:
            with self.watching():
                *columns, log = worker.receive()
            parts.append(map(torch.from_numpy, columns))
            for key, (total, count) in log.items():
                self.envs.log.add(key, total, count)
        if self.run and world_size() > 1 and any(gather(self.run.interrupts.received)):
            raise KeyboardInterrupt  # on all ranks at once
        joined = (torch.cat(xs, dim=1) if self.workers else xs[0] for xs in zip(*parts, strict=True))
        return Rollout(*(x.to(noise.device) for x in joined))

    @contextlib.contextmanager
    def on_one_core(self) -> Iterator[None]:
        """The other cores are the workers' during a rollout."""
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            if self.cores:
                stack.callback(os.sched_setaffinity, 0, self.cores)
                os.sched_setaffinity(0, self.cores[:1])
            yield

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise UserError(
                "An env worker died: its traceback is above, unless it crashed or was killed (out of memory?). "
                "--num-workers 1 steps all envs in this process."
            ) from None

    def __exit__(self, error: object, *_: object) -> None:
        for worker in self.workers:
            worker.ask_to_stop()
        for worker in self.workers[self.borrowed :]:  # the others' owner waits for them, once the run is saved
            worker.close()


def _start_workers(run: Any, machine: Args, spare: list[_Worker]) -> Workers:
    seed = derive_seed(machine.seed, 0, run.num_updates) + _rank() * machine.num_envs
    if not run.has_budget:
        return Workers(run.agent, run.envs, dataclasses.replace(machine, num_workers=1), seed)
    with contextlib.ExitStack() as on_error:
        workers = on_error.enter_context(Workers(run.agent, run.envs, machine, seed, run, spare))
        if machine.compile and isinstance(optimizer := run.parts["optimizer"], FlatAdam):
            with run.interrupts.allowed():  # a first compile is too long to keep Ctrl-C waiting
                workers._current_policy(optimizer.weights.new_zeros(1, 1, run.agent.num_actions))
                with contextlib.suppress(Exception):  # a blank may not suit an edit: then the first update compiles
                    optimizer.loss_args = run.args
                    reused = dataclasses.replace(machine, num_envs=machine.num_envs * machine.num_rollouts)
                    optimizer.prepare(blank_batch(run.agent, reused))
        on_error.pop_all()
    return workers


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


# -------------------------------------------------- Machinery: ranks --------------------------------------------------


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def average(x: Tensor) -> Tensor:
    """The mean over ranks, the same to the last bit on each, so that all take the same decisions from it."""
    if 1 < world_size() <= 4 and x.is_cpu:  # among a few, gloo gathers in half the time that it takes to reduce
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(world_size())], x)
        return torch.stack(parts).mean(0)
    if world_size() > 1:
        dist.all_reduce(x := x / world_size())
    return x


def gather(value: Any) -> list[Any]:
    """Every rank's value, rank 0's first."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def join_ranks(device: torch.device) -> Iterator[int]:
    """Yield this process's rank. torchrun describes the job in the environment."""
    with contextlib.ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if device.type == "cuda":
                if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
                    raise UserError("There are more ranks than GPUs here. Lower --nproc-per-node, or add --no-cuda.")
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield _rank()


class _EpisodesOfAllRanks(Episodes):
    def finished(self, rollout: Rollout) -> Tensor:
        return torch.cat(gather(super().finished(rollout).cpu()))


class Follower(Run):
    """The run as the other ranks see it: they count along, while rank 0 logs, evaluates and saves."""

    def __enter__(self) -> "Follower":
        return self

    def log(self, metrics: dict[str, float]) -> None:
        self.metrics |= metrics

    def evaluate(self) -> None:
        pass

    def save(self, *also: str) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.summary = {}


def follow_rank_0(run: Run, rank: int) -> None:
    """Start every rank from rank 0's state, which only it need be able to read, with random numbers of its own."""
    names = "global_step", "num_updates", "metrics", "last_update", "env_state", "already_finished"
    counters, parts = {name: vars(run)[name] for name in names}, {k: x.state_dict() for k, x in run.parts.items()}
    try:
        counters, parts = gather((counters, tree_map_only(Tensor, Tensor.cpu, parts)))[0]
    except RuntimeError as error:
        raise UserError(f"Another rank stopped before training: see its message. ({error})") from None
    vars(run).update(counters)
    for name, part in run.parts.items():
        part.load_state_dict(parts[name])
    if run.envs:
        _set_env_state(run.envs, run.env_state)
    seed_everything(derive_seed(run.args.seed, 3, run.num_updates, rank))


class SharedInterrupts(Interrupts):
    """Ranks must stop together or wait for one another for ever, so they stop only where they compare notes."""

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self.whole = True
        yield
        self.whole = False


@contextlib.contextmanager
def _open_shared_run(args: Args, parts: dict[str, Any], envs: Envs) -> Iterator[Run]:
    """`_open_run`, on one rank or on several."""
    rank = _rank()
    if rank == 0:
        check_outputs(parts["agent"], args)
    with SharedInterrupts() if world_size() > 1 else Interrupts() as interrupts:
        with (Follower if rank else Run)(args, parts, interrupts, envs) as run:
            if world_size() > 1:
                follow_rank_0(run, rank)
            yield run


if __name__ == "__main__":
    main()
