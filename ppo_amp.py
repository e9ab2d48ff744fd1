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
Read `train`, then on down, in the order of its loop. Copied alone, this file trains an env that has an `amp` key, on
clips of its features. `amp_kit` adds bodies and clips of poses, and `ppo_kit` vector envs, check-ups, video and export.

Shapes: T steps, N envs, B samples in an update, M samples in a minibatch, A actions, D observed numbers,
F motion features, K frames in a window, which is what the discriminator sees.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import io
import itertools
import json
import math
import operator
import os
import random
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

kit: Any = importlib.util.find_spec("ppo_kit") and importlib.import_module("ppo_kit")  # its parts load as they are used


@dataclasses.dataclass
class Args:
    """Train a policy with PPO and AMP. Intervals count updates, and an interval of 0 means never."""

    # Everyday
    env_id: str = "amp_kit:Humanoid2D-v0"  # a Gymnasium id, or module:Env-v0 for your own
    motions: tuple[str, ...] = ()  # .npz clips to move like (none: the env's own, such as the humanoids' walk)
    total_timesteps: int = 1_000_000  # the budget in env steps, rounded down to whole updates
    stop_early: bool = False  # cut that budget once the evaluations succeed, or no longer improve
    stop_success: float = 0.9  # the share of an evaluation's episodes that must succeed for that, on every clip
    seed: int = 1  # seeds the weights, the noise and every env
    target_kl: float | None = None  # end an update at the first minibatch whose approximate KL is over this
    run_dir: str | None = None  # where output goes (None: a new folder in runs/); a run found there is resumed
    checkpoint: str | None = None  # start from this file; its saved flags become the defaults
    evaluate: bool = False  # do not train: evaluate --checkpoint and print the result as JSON
    capture_video: bool = False  # film evaluation episodes into videos/
    export: str | None = None  # write the policy to this .onnx, or .pt for TorchScript (alone: the run's policy.onnx)
    track: bool = False  # log to Weights & Biases too

    # The env
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    env_wrappers: str = "{}"  # a JSON object of wrappers and their arguments: Gymnasium's by name, or module:Wrapper
    num_envs: int = 64  # parallel envs (N)
    actor_obs: tuple[str, ...] = ()  # the observation keys that the actor sees, dots for nesting
    critic_obs: tuple[str, ...] = ()  # the observation keys that the critic sees
    action_bounds: Literal["auto", "real", "none"] = "auto"  # whether wide bounds give the actions' size, or only clip
    stagger: bool = True  # cut some first episodes short, so that the envs are not all in the same stage
    norm_obs: bool = True  # normalize observations by their running mean and deviation
    norm_reward: bool = True  # scale rewards by the running deviation of the discounted return

    # Style
    style_weight: float = 0.8  # w in: reward = (1 - w) task + w style
    motion_weights: tuple[float, ...] = ()  # how often each clip is drawn, whatever its length (none: equally)
    motion_reset_prob: float = 0.8  # the share of episodes that start from a frame of a qpos clip
    motion_fps: float | None = None  # the env's steps a second, which clips are resampled to, if it has no `dt`
    mirror: bool = False  # also learn from the mirror images of rollouts and clips, as the env's `mirror` gives them
    smooth_coef: float = 0.002  # weight of a penalty on the jump of the mean action from one step to the next
    best_by_style: bool = True  # choose best.pt by its likeness to the clips too, and not by the task's return alone

    # The discriminator
    disc_frames: int = 4  # successive frames that it sees (K)
    disc_loss: Literal["least-squares", "bce"] = "least-squares"  # its loss, and with it the style reward
    disc_hidden_sizes: tuple[int, ...] = (256, 128)  # its layer widths
    disc_learning_rate: float = 3e-4  # its Adam's learning rate
    disc_grad_penalty: float = 60.0  # w in: w / 2 * |gradient|^2
    disc_penalty_at: Literal["clips", "policy"] = "clips"  # at whose windows that gradient is taken
    disc_steps: int = 6  # its steps in each update; 0 does without it
    disc_batch_size: int = 256  # windows from each side in a step; half of the policy's come from the replay buffer
    disc_replay_size: int = 50_000  # windows in the replay buffer

    # The networks
    hidden_sizes: tuple[int, ...] = (128, 128)  # layer widths, of actor and critic alike
    activation: Literal["tanh", "relu", "elu", "silu", "rms-elu"] = "rms-elu"  # the hidden layers' nonlinearity
    init_std: float = 0.09  # the policy's deviation at the start, where the action bounds are -1 and 1
    max_std: float = 10.0  # and its ceiling, since a bonus widens an action that hardly matters without end

    # PPO
    num_steps: int = 32  # steps per env in a rollout (T)
    reuse: int | None = None  # rollouts that an update learns from (None: 4, or as many as fit in 32,768 samples)
    num_minibatches: int = 8  # minibatches in an epoch
    update_epochs: int = 2  # passes over an update's samples
    gamma: float = 0.95  # the discount
    gae_lambda: float = 0.9  # the decay of GAE's trace
    value_lambda: float = 0.0  # the critic's targets decay by the greater of this and --gae-lambda
    norm_adv: bool = True  # standardize the advantages of each minibatch
    adv_floor: float = 0.0  # added to the advantages' deviation, so that --norm-adv does not blow up mere noise
    clip_coef: float = 0.3  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's change by --clip-coef too
    vf_coef: float = 0.5  # weight of the value loss
    ent_coef: float = 0.0  # weight of the entropy bonus
    std_bonus: float = 0.1  # weight of a bonus for the mean log-deviation: --ent-coef, over the number of actions
    kl_coef: float = 0.1  # weight of the exact KL in the loss
    bound_coef: float = 0.01  # weight of the penalty on action means outside the bounds
    max_grad_norm: float = 0.5  # gradients are scaled down to this norm

    # The learning rate
    learning_rate: float = 3e-3  # Adam's learning rate at the start
    anneal_lr: bool = True  # decay the learning rate and --desired-kl linearly to zero
    desired_kl: float | None = 0.05  # adapt the actor's rate instead, so that an update moves the policy by this KL
    scale_lr: bool = True  # let the actor's layers with many inputs or few outputs learn more slowly
    muon: bool = False  # make each step of the weights between hidden layers equally large in all directions

    # Evaluation
    eval_interval: int = 200  # updates between evaluations
    eval_episodes: int = 10  # episodes in an evaluation; 0 turns evaluation off
    eval_sample: bool = False  # evaluate with sampled actions, not the mean
    edited_policy: bool = False  # evaluate although this script computes other actions than the checkpoint's own did
    watch: bool = False  # with --evaluate: show one env in a window, at real speed

    # The run
    exp_name: str = Path(__file__).stem  # the experiment's name, for the run folder and W&B
    compile: bool = True  # compile the networks and their updates, with ppo_kit and a C++ compiler
    cuda: bool = True  # use a GPU if there is one
    torch_deterministic: bool = True  # ask cuDNN for deterministic kernels
    save_model: bool = True  # write checkpoints
    save_interval: int = 50  # updates between checkpoints
    keep_checkpoints: bool = False  # also keep each of those as update_N.pt
    renew: tuple[str, ...] = ()  # init_std, learning_rate: replace --checkpoint's values, as typing them does
    check: bool = False  # only check the flags and the env, and write nothing
    wandb_project_name: str = "ppo"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    wandb_group: str | None = None  # the W&B group

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_rollouts(self) -> int:
        return self.reuse or max(1, min(4, 2**15 // self.batch_size))


def train(args: Args) -> dict[str, Any]:
    """Train, or go on training, and return what summary.json holds."""
    check_args(args := copy.copy(args))  # --stop-early changes the budget
    require(args.disc_steps or not (args.style_weight or args.best_by_style), NEEDS_DISCRIMINATOR)
    require(not args.stop_early or args.eval_interval * args.eval_episodes, "--stop-early needs evaluations.")
    require(kit or args.motions, f"Name a task and its clips, with --env-id and --motions. The defaults need {THE_KIT}")
    device = set_up_torch(args)
    with contextlib.closing(make_envs(args, args.num_envs)) as envs:
        add_amp_group(envs, args)
        mirror = amp_kit("mirror").Mirror(envs, args).to(device) if args.mirror else None
        prior = MotionPrior(Motions(envs, args), mirror, args, device)
        agent = Agent(envs.layout, envs.action_space, args).to(device)
        collect_rollout, make_batch, with_mirror_images, update = speed_up(prior, args)  # the functions below, compiled
        optimizer = adam()(parameter_groups(agent), lr=args.learning_rate, eps=1e-5, fused=True)
        scale_rewards = RewardScaler(args.gamma, args.norm_reward).to(device)
        parts = dict(agent=agent, optimizer=optimizer, reward_scaler=scale_rewards, motion_prior=prior)  # saved

        with open_run(args, parts, envs) as run:
            primed = is_loaded = run.num_updates > 0
            if run.has_budget and not is_loaded:
                read_bounds(agent, envs, collect_rollout, args)
            seed = derive_seed(args.seed, 0, run.num_updates)
            envs.reset(seed)
            episodes = Episodes(args.stagger, seed)
            recent: collections.deque[tuple[Rollout, Tensor]] = collections.deque(maxlen=args.num_rollouts)
            while run.has_budget:
                noise, cut = draw_noise(agent, args.num_steps, envs.num_envs), episodes.to_cut(envs.num_envs)
                rollout = run.end_rollout(collect_rollout(agent, envs, noise, cut))
                metrics = rollout_metrics(rollout, episodes.finished(rollout), envs)
                windows = prior.windows_of(rollout)
                metrics |= prior.learn_from(windows, rollout)
                scale_rewards.update(rollout._replace(rewards=prior.mix(rollout, windows)))
                if not primed:  # the very first rollout only fills the normalizers
                    agent.update_normalizers(rollout.obs)
                    primed = True
                    continue

                recent.extend([(rollout, windows)] * (1 if recent else args.num_rollouts))  # the first stands in
                scored = [x._replace(rewards=scale_rewards(prior.mix(x, seen))) for x, seen in recent]
                batch = make_batch(agent, scored, args)
                if mirror:
                    batch = with_mirror_images(agent, batch, mirror)
                set_learning_rates(optimizer, run.last_move, run.global_step, args)
                measured, move = update(agent, optimizer, batch, args, rollout, mirror)
                agent.update_normalizers(rollout.obs, is_loaded)  # only now, so that the update's first ratio was 1

                run.end_update(move, metrics | update_metrics(measured, batch, optimizer, args))
                if run.is_due(args.save_interval):
                    run.save()
                if run.is_due(args.eval_interval) and run.has_budget:
                    run.keep_if_best(*evaluate_with_style(agent, prior, args, run.env_state))
                    if args.stop_early:
                        cut_budget(run, args)
            if not run.finished:
                run.keep_if_best(*evaluate_with_style(agent, prior, args, run.env_state))
    return run.summary


# -------------------------------------------------------- Envs --------------------------------------------------------


def make_envs(args: Args, num_envs: int, **extra: Any) -> "Envs":
    """N envs as one. `extra` goes to each env's constructor, as `render_mode` does for a video."""
    wrappers = kit.wrappers.named_by(args) if kit else []  # add your own here, as functions from an env to an env
    if kit and (vector := kit.simulators.make(globals(), args, num_envs, wrappers, extra)):
        return vector  # a natively vectorized env, with the methods of Envs
    make, kwargs = (kit.registry.make, kit.registry.arguments(args)) if kit else (gym.make, json.loads(args.env_kwargs))
    envs = [make(args.env_id, disable_env_checker=True, **kwargs | extra) for _ in range(num_envs)]
    for wrap in wrappers:
        envs = [wrap(env) for env in envs]
    return Envs(envs, Layout(envs[0].observation_space, args))


class Envs:
    """Ordinary envs, stepped in turn. One that ends is reset within that step, so every transition is real."""

    def __init__(self, envs: list[Any], layout: "Layout") -> None:
        self.envs, self.layout, self.num_envs, self.action_space = envs, layout, len(envs), envs[0].action_space
        self.log: dict[str, list[float]] = collections.defaultdict(list)  # the numbers in info["log"]

    def reset(self, seed: int) -> None:
        rows = np.empty((self.num_envs, len(self.layout.keys)), np.float32)
        for i, env in enumerate(self.envs):
            obs, _ = env.reset(seed=seed + i)
            self.layout.write(rows[i], obs)
        self.obs, self.in_torch = torch.from_numpy(rows), isinstance(tree_leaves(obs)[0], Tensor)

    def step(self, actions: Any, cut: Tensor | None = None) -> dict[str, Tensor]:
        """Some fields of a Rollout. `cut` (N,) truncates those episodes. Afterwards, `obs` is what to act on next."""
        final_obs, rewards = np.empty(self.obs.shape), np.empty(self.num_envs)
        terminated, truncated = np.empty((2, self.num_envs), bool)
        actions = actions.cpu() if self.in_torch else actions.cpu().numpy().astype(self.action_space.dtype)
        self.infos = []
        for i, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            obs, rewards[i : i + 1], terminated[i], truncated[i], info = env.step(action)  # a reward may be of (1,)
            self.layout.write(final_obs[i], obs)
            self.infos.append(dict(info))
            for key, value in info["log"].items() if isinstance(info.get("log"), dict) else ():
                with contextlib.suppress(TypeError, ValueError):  # it is no number
                    self.log[key] += np.ravel(value).astype(float).tolist()
        truncated |= False if cut is None else cut.numpy()
        self.exact_obs, next_obs = final_obs, final_obs.astype(np.float32)
        for i in np.flatnonzero(terminated | truncated).tolist():
            self.layout.write(next_obs[i], self.envs[i].reset()[0])
        self.obs = torch.from_numpy(next_obs)
        step = dict(final_obs=final_obs.astype(np.float32), rewards=rewards, terminated=terminated, truncated=truncated)
        return {name: torch.from_numpy(x) for name, x in step.items()}

    def info(self, key: str, synonym: str | None = None) -> Tensor:
        """(N,) a number from the last step's `info`, or NaN where an env gave none."""
        values = [info.get(key, info.get(synonym or key, math.nan)) for info in self.infos]
        return torch.from_numpy(np.array(values, np.float32))

    def close(self) -> None:
        for env in self.envs:
            env.close()


def leaves(space: gym.Space, path: tuple = ()) -> dict[str, tuple[tuple, gym.Space]]:
    """Dotted key -> (path, space) for each array in an observation. A bare array has the key "obs"."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)) or "obs": (path, space)}
    keys: Any = sorted(space.keys()) if isinstance(space, gym.spaces.Dict) else range(len(space))
    return {name: leaf for key in keys for name, leaf in leaves(space[key], (*path, key)).items()}


class Layout:
    """Flattens an observation into one row. Actor and critic see the keys that flags name, or a usual pair, or all."""

    USUAL_PAIRS = [("policy", "critic"), ("actor", "critic"), ("state", "privileged_state")]

    def __init__(self, space: gym.Space, args: Args) -> None:
        self.leaves = leaves(space)
        self.keys: list[str] = []  # the key of each column
        self.parts: list[tuple[tuple, gym.Space, slice]] = []  # each array's path, space and columns
        self.groups: dict[str, dict[str, int]] = {}  # each group's keys and their sizes
        self.columns: dict[str, slice] = {}
        for name in (*args.actor_obs, *args.critic_obs):
            require(self.under(name), f"{args.env_id} has no observation '{name}'. It has: {', '.join(self.leaves)}.")
        actor, critic = next((pair for pair in self.USUAL_PAIRS if all(map(self.under, pair))), ("", ""))
        self.add_group("actor", self.under(*args.actor_obs) or self.under(actor) or list(self.leaves))
        self.add_group("critic", self.under(*args.critic_obs) or self.under(critic) or list(self.leaves))

    def under(self, *names: str) -> list[str]:
        return [key for key in self.leaves if any(f"{key}.".startswith(f"{name}.") for name in names)]

    def add_group(self, group: str, keys: list[str]) -> None:
        if keys == list(self.groups.get("actor", ())):
            self.groups[group], self.columns[group] = self.groups["actor"], self.columns["actor"]
            return
        start = len(self.keys)
        for key in keys:
            path, leaf = self.leaves[key]
            is_state = leaf.shape is not None and len(leaf.shape) + (leaf.dtype == np.uint8) < 3
            require(is_state, f"Observation '{key}' is an image or has no fixed shape. Name others with --actor-obs.")
            self.parts.append((path, leaf, slice(len(self.keys), len(self.keys) + gym.spaces.flatdim(leaf))))
            self.keys += [key] * gym.spaces.flatdim(leaf)
        self.groups[group] = dict(collections.Counter(self.keys[start:]))
        self.columns[group] = slice(start, len(self.keys))

    def write(self, row: np.ndarray, obs: Any) -> None:
        """Copy one env's observation into `row`. Discrete parts become one-hot."""
        for path, leaf, columns in self.parts:
            value = functools.reduce(operator.getitem, path, obs)
            flat = np.asarray(value).ravel() if type(leaf) is gym.spaces.Box else gym.spaces.flatten(leaf, value)
            if len(flat) != (size := columns.stop - columns.start):  # NumPy would broadcast it
                raise UserError(f"Observation '{self.keys[columns.start]}' has size {len(flat)}, and its space {size}.")
            row[columns] = flat

    def select(self, obs: Tensor, group: str) -> Tensor:
        return obs[..., self.columns[group]]


# --------------------------------------------- Adversarial Motion Priors ----------------------------------------------


NEEDS_DISCRIMINATOR = "--disc-steps 0 needs --style-weight 0 and --no-best-by-style."


def amp_kit(module: str) -> Any:
    require(kit, f"This needs amp_kit, which comes with {THE_KIT}")
    return importlib.import_module(f"amp_kit.{module}")


def add_amp_group(envs: Envs, args: Args) -> None:
    """The motion features are a third group of the observation. amp_kit has some for a MuJoCo env that lacks them."""
    if kit:
        amp_kit("posing").prepare(envs, args)
    require(envs.layout.under("amp"), f"--env-id {args.env_id} needs an 'amp' observation key.")
    for group in filter(envs.layout.under, ("amp", "style_share")):
        envs.layout.add_group(group, envs.layout.under(group))


class Motions:
    """The clips as windows of successive features, and as states for episodes to start from."""

    def __init__(self, envs: Envs, args: Args) -> None:
        sim, size = envs.envs[0].unwrapped, sum(envs.layout.groups["amp"].values())
        dt: Any = getattr(sim, "dt", getattr(sim, "step_dt", args.motion_fps and 1 / args.motion_fps))
        require(dt, f"--env-id {args.env_id} has no `dt`. Give its steps a second with --motion-fps.")
        require(abs((args.motion_fps or 1 / dt) * dt - 1) < 1e-3, f"--motion-fps must be the env's rate, {1 / dt:g}.")
        # amp_kit checks each clip, and reads one of poses through the simulator, as the policy's states are read.
        clips = amp_kit("posing").load_clips(envs, args, dt) if kit else [dict(np.load(path)) for path in args.motions]
        self.names = amp_kit("posing").feature_names(envs) if kit else getattr(sim, "amp_names", None)
        self.layout, windows, chances = envs.layout, [], []  # clip by clip, so that no window spans two
        for clip in clips:
            frames = clip.get("features", np.empty((0, 0)))
            is_whole = frames.shape[1] == size and np.isfinite(frames).all()
            require(is_whole, f"Each of --motions must hold {size} finite 'features'. Poses need {THE_KIT}")
            if self.names and "feature_names" in clip:
                frames = frames[:, [list(clip["feature_names"]).index(name) for name in self.names]]
            times = np.arange(len(frames)) / np.ravel(clip["fps"])[0]
            steps = np.arange(math.floor(times[-1] / dt + 1e-6) + 1) * dt
            features = torch.tensor(np.array([np.interp(steps, times, column) for column in frames.T]).T).float()
            require(len(features) >= args.disc_frames, f"--disc-frames is more than a clip's {len(features)} frames.")
            windows.append(features.unfold(0, args.disc_frames, 1).mT)
            count = len(windows[-1])  # an env with commands says how well each frame suits them
            chances.append(clip["suits"][-count:] if "suits" in clip else np.full(count, 1 / count))
        weights = np.array(args.motion_weights or [1.0] * len(clips))
        weighted = np.concatenate([weight * each for weight, each in zip(weights, chances, strict=True)])
        self.windows, self.chances = torch.cat(windows), torch.tensor(weighted / weighted.sum()).float()  # (all, K, F)

        self.starts, self.reset_prob = [clip.get("starts", []) for clip in clips], args.motion_reset_prob
        self.start_weights = weights * [bool(starts) for starts in self.starts]
        if self.reset_prob and self.start_weights.any():
            amp_kit("posing").start_with(envs, self.draw_start)

    def draw_start(self, rng: np.random.Generator) -> Any:
        if rng.random() >= self.reset_prob:
            return None  # the env's own start, from which evaluation begins too
        starts = self.starts[rng.choice(len(self.starts), p=self.start_weights / self.start_weights.sum())]
        return starts[rng.integers(len(starts))]

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.windows[torch.multinomial(self.chances, count, replacement=True, generator=generator)]


class MotionPrior:
    """The discriminator with its normalizer, optimizer, replay buffer and random stream. It leaves PPO's alone."""

    def __init__(self, motions: Motions, mirror: Any, args: Args, device: torch.device) -> None:
        self.motions, self.mirror, self.args, self.device = motions, mirror, args, device
        size = motions.windows.shape[-1]
        with torch.random.fork_rng(devices=[]):
            self.net = mlp([args.disc_frames * size, *args.disc_hidden_sizes, 1], "relu", last_gain=1.0).to(device)
        self.norm = RunningNorm(size).to(device)  # one for both sides: two would hide a difference in the means
        self.optimizer = adam()([{"params": self.net.parameters()}], lr=args.disc_learning_rate, fused=True)
        self.fit, self.reward = fit_discriminator, style_reward  # `speed_up` compiles them
        self.generator = torch.Generator().manual_seed(derive_seed(args.seed, 4))
        self.replay = torch.empty(0, args.disc_frames, size, device=device)
        self.last_window, self.ended = torch.zeros(1, args.disc_frames, size, device=device), torch.tensor([True])
        self.units: dict[str, Any] = {}
        self.diagnose = kit and amp_kit("diagnosis").Diagnosis(motions, args)

    def learn_from(self, windows: Tensor, rollout: "Rollout") -> dict[str, float]:
        """Train on one rollout's windows. The first also shows the units of the task's reward and of the features."""
        if not self.args.disc_steps:
            return {}
        counts, task_rewards = self.shares(rollout).flatten() >= self.shares(rollout).max() / 2, rollout.rewards
        is_first, metrics = self.norm.count == 0, self.learn(windows[counts])
        if is_first:
            size = task_rewards.abs().amax(1).median().item()
            self.units = dict(task=size if size > 5 or 0 < size < 0.05 else 1.0, features=self.norm.scale.clone())
        self.newest = windows, (style := self.score(windows))
        metrics |= dict(style_reward=style[counts].mean().item(), task_reward=task_rewards.mean().item())
        metrics |= self.diagnose(windows[counts], self.units["features"], metrics) if self.diagnose else {}
        return {f"amp/{name}": x for name, x in metrics.items()}

    @torch.no_grad()
    def score(self, windows: Tensor) -> Tensor:
        return self.reward(self.net, self.norm, windows.to(self.device), self.args)

    def shares(self, rollout: "Rollout") -> Tensor:
        """(T, N): how much the style counts, from 0 to 1. An env may waive it, as for a command that no clip has."""
        if "style_share" not in (layout := self.motions.layout).groups:
            return torch.ones_like(rollout.rewards)
        return layout.select(rollout.obs, "style_share").view_as(rollout.rewards).to(rollout.rewards.dtype)

    def mix(self, rollout: "Rollout", windows: Tensor) -> Tensor:
        """Style is within [0, 1]. For a task whose rewards are of another size, it is brought to theirs."""
        if not self.args.disc_steps:
            return rollout.rewards
        style = self.newest[1] if windows is self.newest[0] else self.score(windows)
        style = self.units["task"] * style.view_as(rollout.rewards).to(rollout.rewards.dtype)
        return torch.lerp(rollout.rewards, style, self.args.style_weight * self.shares(rollout))

    def windows_of(self, rollout: "Rollout") -> Tensor:
        """(T N, K, F). A window ends in the observation from before any reset, and an episode's first frame stands in
        for those before it, so none spans a reset."""
        frames = (self.motions.layout.select(obs, "amp")[:, :, None] for obs in (rollout.obs, rollout.final_obs))
        windows = []
        for before, after, done in zip(*frames, rollout.done, strict=True):
            past = torch.where(self.ended.to(self.device)[:, None, None], before, self.last_window[:, 1:-1])
            self.last_window, self.ended = torch.cat([past, before, after], 1), done
            windows.append(self.last_window)
        return torch.cat(windows)

    def either_way(self, windows: Tensor) -> Tensor:
        """With --mirror, every second one becomes its image."""
        return torch.cat([windows[::2], self.mirror("amp", windows[1::2])]) if self.mirror else windows

    def inputs(self, windows: Tensor) -> Tensor:
        return self.norm(self.either_way(windows.to(self.device))).flatten(-2)

    def draw(self, windows: Tensor, count: int) -> Tensor:
        return windows[torch.randint(len(windows), (count,), generator=self.generator)]

    def learn(self, windows: Tensor) -> dict[str, float]:
        args, minibatches = self.args, []
        both = torch.cat([windows, self.motions.sample(len(windows), self.generator).to(self.device)])
        self.norm.update(self.either_way(both[:, -1]))
        if (room := args.disc_replay_size - len(self.replay)) > 0:
            self.replay = torch.cat([self.replay, windows[:room]])
        else:  # at random places, so that a few old windows live long: the policy's past tricks are not forgotten
            places = torch.randperm(len(self.replay), generator=self.generator)[: len(windows)]
            self.replay[places] = self.draw(windows, len(places))
        for _ in range(args.disc_steps):
            old = args.disc_batch_size // 2
            policy = torch.cat([self.draw(windows, args.disc_batch_size - old), self.draw(self.replay, old)])
            expert = self.motions.sample(args.disc_batch_size, self.generator)
            minibatches.append((self.inputs(policy), self.inputs(expert)))
        return self.fit(self.net, self.optimizer, minibatches, args)

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in ("net", "norm", "optimizer")}
        return parts | {"replay": self.replay, "units": self.units, "rng": self.generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in ("net", "norm", "optimizer"):
            getattr(self, name).load_state_dict(saved[name])
        self.optimizer.param_groups[0]["lr"] = self.args.disc_learning_rate
        self.replay = saved["replay"][: self.args.disc_replay_size].to(self.device)
        self.generator.set_state(saved["rng"])
        self.units = saved["units"]


def style_reward(net: nn.Module, norm: nn.Module, windows: Tensor, args: Args) -> Tensor:
    scores = net(norm(windows).flatten(-2)).squeeze(-1)
    if args.disc_loss == "bce":
        return nn.functional.softplus(scores).clamp(max=CLIP)  # -log(1 - sigmoid(D))
    return (1 - 0.25 * (scores - 1).square()).clamp(min=0)


def discriminator_loss(net: nn.Module, policy: Tensor, expert: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on (M, KF) normalized windows from each side, and scalars to log under amp/."""
    sides = {"policy": policy.detach(), "clips": expert.detach()}
    sides[args.disc_penalty_at].requires_grad_()
    scores = {side: net(windows) for side, windows in sides.items()}
    policy_scores, expert_scores = scores["policy"], scores["clips"]
    if args.disc_loss == "bce":
        loss = 0.5 * (nn.functional.softplus(policy_scores).mean() + nn.functional.softplus(-expert_scores).mean())
    else:
        loss = 0.5 * ((policy_scores + 1).square().mean() + (expert_scores - 1).square().mean())
    # A discriminator that is flat at the clips slopes gently toward them, which is what the policy needs to climb.
    (slope,) = torch.autograd.grad(scores[args.disc_penalty_at].sum(), sides[args.disc_penalty_at], create_graph=True)
    penalty = slope.square().sum(-1).mean()
    return loss + args.disc_grad_penalty / 2 * penalty, {
        "disc_loss": loss,
        "grad_penalty": penalty,
        "policy_pred": policy_scores.mean(),
        "expert_pred": expert_scores.mean(),
        "accuracy_policy": (policy_scores < 0).float().mean(),
        "accuracy_expert": (expert_scores > 0).float().mean(),
    }


def discriminator_backward(net: nn.Module, optimizer: Any, sides: tuple[Tensor, Tensor], args: Args) -> dict:
    loss, metrics = discriminator_loss(net, *sides, args)
    optimizer.zero_grad()
    loss.backward(inputs=list(net.parameters()))
    return {name: x.detach() for name, x in metrics.items()}


def fit_discriminator(
    net: nn.Module, optimizer: Any, minibatches: list, args: Args, backward: Any = discriminator_backward
) -> dict[str, float]:
    measured = []
    for sides in minibatches:
        measured.append(backward(net, optimizer, sides, args))
        if nn.utils.get_total_norm([x.grad for x in net.parameters() if x.grad is not None]).isfinite():
            optimizer.step()
    return {name: torch.stack([row[name] for row in measured]).mean().item() for name in measured[0]}


# --------------------------------------------------- Normalization ----------------------------------------------------

CLIP = 10.0  # normalized observations, and the spikes among scaled rewards, stay within this
SPIKE = 100  # a value is a simulator's accident if it is this many times as far out as anything usual


class RunningNorm(nn.Module):
    """Standardizes by the mean and variance of all that it has been shown, in whatever units."""

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.mean, self.var, self.count = map(nn.Buffer, (torch.zeros(size), torch.ones(size), torch.tensor(0)))
        self.enabled, self.scale = enabled, nn.Buffer(torch.ones(size))  # 1 / deviation

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale).clamp(-CLIP, CLIP) if self.enabled else x

    def without_spikes(self, x: Tensor) -> Tensor:
        """x (T, N, D), with its median in place of each spike. What happens in one step of eight is no accident."""
        least = SPIKE * self.var.sqrt() * (self.count > 0)
        steps = x.reshape(len(x), -1, len(least)) if len(x) >= 4 else x.reshape(-1, 1, len(least))
        wide = steps.amax((0, 1)) - steps.amin((0, 1)) > least if x.is_cpu else slice(None)  # medians are slow
        clean, steps, least = steps.clone(), steps[..., wide], least[wide]
        if steps.numel():
            median = steps.median(1).values.median(0).values
            gaps = (steps - median).abs()
            limit = least.maximum(SPIKE * gaps.amax(1).kthvalue(len(steps) - (len(steps) + 4) // 8, dim=0).values)
            clean[..., wide] = torch.where((gaps > limit) & (limit > 0), median, steps)
        return clean.reshape(x.shape)

    def merge(self, x: Tensor) -> None:
        rows = x.reshape(-1, len(self.mean)).double()
        count, mean = len(rows), rows.mean(0)
        var = (rows - mean).square().mean(0)
        self.count.add_(count)
        share, delta = count / self.count.double(), mean - self.mean  # Chan's formula for merging two samples
        self.var.copy_((1 - share) * self.var + share * var + share * (1 - share) * delta.square())
        self.mean.add_(share * delta)
        # What varies by rounding alone is measured against its own size. A zero has none, and is left out.
        size = torch.where(self.var.sqrt() > 2e-7 * self.mean.abs(), self.var.sqrt(), self.mean.abs())
        self.scale.copy_(torch.where(size > 1e-12, 1 / size, 0))

    @torch.no_grad()
    def update(self, x: Tensor, readers: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """The layers in `readers`, each a weight and a bias, are changed so that they compute what they did."""
        mean, scale = self.mean.clone(), self.scale.clone()
        self.merge(self.without_spikes(x))
        for weight, bias in readers if self.enabled else ():
            bias += weight[:, : len(mean)] @ ((self.mean - mean) * scale).clamp(-CLIP, CLIP)
            weight[:, : len(mean)] *= (scale / self.scale).nan_to_num(1).clamp(max=2)  # but for a range that explodes


def running_sum(x: Tensor, done: Tensor, carry: Tensor | float, gamma: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each episode's discounted sum of x so far, at every step, and what to carry into the next rollout."""
    sums, keep = [x[0] + carry], gamma * ~done
    for x_t, keep_t in zip(x[1:], keep, strict=False):
        sums.append(torch.addcmul(x_t, keep_t, sums[-1]))
    return torch.stack(sums), keep[-1] * sums[-1]


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return.

    Where episodes can terminate, a constant in the reward pays for staying alive. Elsewhere it only hides the rest, so
    it is cut down to two deviations. A spike is far beyond what has been seen four times, and once in 100,000 steps.
    """

    def __init__(self, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self.gamma, self.enabled = gamma, enabled
        self.peaks = nn.Buffer(torch.zeros(1024))  # the largest gaps from the mean, in order
        self.norm, self.raw = RunningNorm(1), RunningNorm(2).double()  # of returns; of rewards and terminations
        self.carry: Tensor | float = 0.0

    def update(self, rollout: "Rollout") -> None:
        self.center = torch.where(self.raw.count > 0, self.raw.mean[0], rollout.rewards.median())
        gaps = (rollout.rewards - self.center).abs()
        self.peaks.copy_(torch.cat([self.peaks, gaps.amax(1)]).topk(len(self.peaks)).values)
        usual = self.peaks[(3 + self.raw.count // 100_000).clamp(max=len(self.peaks) - 1)]
        self.limit = torch.where(usual > 0, SPIKE * usual, math.inf)
        rewards = torch.where(gaps > self.limit, self.center, rollout.rewards)
        self.raw.merge(torch.stack([rewards, rollout.terminated], dim=-1))
        (mean, terminations), reach = self.raw.mean, 2 * self.raw.var[0].sqrt()
        self.shift = (mean - mean.clamp(-reach, reach)) * (terminations == 0)
        returns, self.carry = running_sum(rewards - self.shift, rollout.done, self.carry, self.gamma)
        self.norm.merge(returns)

    def forward(self, rewards: Tensor) -> Tensor:
        scaled, is_spike = (rewards - self.shift) * self.norm.scale, (rewards - self.center).abs() > self.limit
        return torch.where(is_spike, scaled.clamp(-CLIP, CLIP), scaled) if self.enabled else rewards


# ------------------------------------------------------ Networks ------------------------------------------------------

MIN_STD = 1e-4  # the policy's deviation stays above this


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


class ActionMap(nn.Module):
    """From the policy's units to the env's, clipped to its bounds.

    As `real`, bounds span [-1, 1], and a lone bound gives its size as the unit. As `none`, they only clip.
    """

    def __init__(self, space: Any, reading: str) -> None:
        super().__init__()
        is_box = isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)
        require(is_box, f"The env has {space} actions. Choose an --env-id with continuous Box actions.")
        exact_low, exact_high = torch.tensor(space.low).flatten(), torch.tensor(space.high).flatten()
        low, high = exact_low.float(), exact_high.float()  # where float32 rounds a bound outward, step back in
        self.low = nn.Buffer(low.where(low >= exact_low, low.nextafter(high)), persistent=False)
        self.high = nn.Buffer(high.where(high <= exact_high, high.nextafter(low)), persistent=False)
        reach, nearest = (exact_high / 2 - exact_low / 2).float(), low.abs().minimum(high.abs())
        real = reach.where(reach <= 1e9, nearest.where((nearest > 0) & (nearest <= 1e9), 1))  # no unit is larger
        self.shape, self.units = space.shape, dict(real=real, none=reach.clamp(max=1))
        self.center, self.scale = nn.Buffer(torch.zeros_like(low)), nn.Buffer(torch.ones_like(low))
        self.set_unit(self.units.get(reading, real))

    def set_unit(self, unit: Tensor) -> None:
        self.scale.copy_(unit)
        self.center.zero_().clamp_(self.low + self.scale, self.high - self.scale)

    def forward(self, actions: Tensor) -> Tensor:
        return torch.addcmul(self.center, self.scale, actions).clamp(self.low, self.high).view(-1, *self.shape)

    def excess(self, actions: Tensor) -> Tensor:
        """How far they are outside the bounds, in the policy's units."""
        low, high = (((bound - self.center) / self.scale).nan_to_num() for bound in (self.low, self.high))
        return (low - actions).relu() + (actions - high).relu()


def read_bounds(agent: "Agent", envs: Envs, collect: Callable, args: Args) -> None:
    """Bounds of +-100 may be a motor's, or mean "no bounds". So both units are tried. The smaller wins if the larger
    does far worse, unless that is because the reward is only a cost of acting."""
    real, none = agent.to_env.units["real"], agent.to_env.units["none"]
    is_doubtful = (real >= 10 * none) & (none > 0) | (none >= 10 * real) & (real > 0)
    if args.action_bounds != "auto" or not is_doubtful.any():
        return
    units, found = [real.minimum(none).where(is_doubtful, real), real.maximum(none).where(is_doubtful, real)], []
    for unit in units:
        agent.to_env.set_unit(unit)
        envs.reset(derive_seed(args.seed, 5))
        rollout = collect(agent, envs, draw_noise(agent, args.num_steps, envs.num_envs))
        rewards, effort = rollout.rewards.double(), rollout.actions.square().sum(-1)
        found.append(RunningNorm(3).to(effort.device, torch.float64))
        found[-1].merge(torch.stack([rewards, effort, rewards * effort], dim=-1))
    small, large = found
    correlation = (small.mean[2] - small.mean[0] * small.mean[1]) * (small.var[0] * small.var[1]).rsqrt()
    is_too_large = correlation > -0.9 and not large.mean[0] > small.mean[0] - 7 * small.var[0].sqrt()
    agent.to_env.set_unit(units[0 if is_too_large else 1])
    print(f"An action of 1 is {agent.to_env.scale.max():.3g} in the env's units (--action-bounds overrides that)")


class Agent(nn.Module):
    """A Gaussian actor and a critic, each with its own normalizer. Calling it gives the deployed policy."""

    def __init__(self, layout: Layout, action_space: Any, args: Args) -> None:
        super().__init__()
        self.layout, self.action_space = layout, action_space
        self.to_env, self.num_actions = ActionMap(action_space, args.action_bounds), gym.spaces.flatdim(action_space)
        actor_size, critic_size = (sum(layout.groups[group].values()) for group in ("actor", "critic"))
        self.actor_norm = RunningNorm(actor_size, args.norm_obs)
        self.critic_norm = RunningNorm(critic_size, args.norm_obs)
        self.actor = mlp([actor_size, *args.hidden_sizes, self.num_actions], args.activation, last_gain=0.01)
        self.critic = mlp([critic_size, *args.hidden_sizes, 1], args.activation, last_gain=1.0)
        self.log_std = nn.Parameter(torch.full((self.num_actions,), math.log(args.init_std)))

    def policy(self, actor_obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-deviation of the actions, for normalized observations."""
        return self.actor(actor_obs), self.log_std

    def value(self, critic_obs: Tensor) -> Tensor:
        return self.critic(critic_obs).squeeze(-1)

    def forward(self, obs: Tensor) -> Tensor:
        """The env's action, for the actor's raw observations."""
        mean, _ = self.policy(self.actor_norm(obs))
        return self.to_env(mean)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """The env's action, the sample that it was clipped from, and that sample's log-probability."""
        mean, log_std = self.policy(self.actor_norm(self.layout.select(obs, "actor")))
        actions = mean + noise * log_std.exp()
        env_actions = self.to_env(actions.nan_to_num())  # a NaN is ours to report, and not the env's
        return env_actions, actions, gaussian_log_prob(actions, mean, log_std)

    def set_std(self, std: float) -> None:
        self.log_std.data.fill_(math.log(std))

    def update_normalizers(self, obs: Tensor, keep_policy: bool = False) -> None:
        """New statistics move the policy, outside any KL. One that has been loaded is kept as it is."""
        readers: Any = [(self.actor[0].weight, self.actor[0].bias)] if keep_policy else []
        self.actor_norm.update(self.layout.select(obs, "actor"), readers)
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
    log_probs: Tensor  # (T, N) under the policy that took them
    final_obs: Tensor  # (T, N, D) where each action led, before any reset
    rewards: Tensor  # (T, N) like the rest; in float64, where a large constant leaves room for the signal
    terminated: Tensor
    truncated: Tensor
    success: Tensor  # NaN where the env does not say

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


def draw_noise(agent: Agent, num_steps: int, num_envs: int) -> Tensor:
    return torch.randn(num_steps, num_envs, agent.num_actions, device=agent.actor_norm.mean.device)


@torch.no_grad()
def collect_rollout(agent: Agent, envs: Envs, noise: Tensor, cut: Tensor | None = None) -> Rollout:
    """One step for each row of `noise` (T, N, A). The last one truncates the episodes in `cut` (N,)."""
    steps = []
    for t, noise_t in enumerate(noise, start=1):
        obs = envs.obs.to(noise.device)
        env_actions, actions, log_probs = agent.sample(obs, noise_t)
        step = envs.step(env_actions, cut if t == len(noise) else None)
        step["success"] = envs.info("success", "is_success")
        steps.append(Rollout(obs=obs, actions=actions, log_probs=log_probs, **step))
    return Rollout(*(torch.stack(column).to(noise.device) for column in zip(*steps, strict=True)))


def without_nans(rollout: Rollout) -> tuple[Rollout, int]:
    """An env may end an episode that has blown up, and those are counted. Any other NaN would spoil a normalizer."""
    if (rollout.obs.sum() + rollout.final_obs.sum() + rollout.rewards.sum()).isfinite():
        return rollout, 0
    is_bad = ~(rollout.final_obs.isfinite().all(-1) & rollout.rewards.isfinite())
    is_ended = rollout.obs.isfinite().all() and rollout.done[is_bad].all()
    require(is_ended, "The env gave a NaN or an infinity, and went on.")
    final_obs = torch.where(is_bad[..., None], rollout.obs, rollout.final_obs)
    rewards = torch.where(is_bad, rollout.rewards[~is_bad].median().nan_to_num(), rollout.rewards)
    return rollout._replace(final_obs=final_obs, rewards=rewards), int(is_bad.sum())


def compute_gae(rollout: Rollout, values: Tensor, next_values: Tensor, traces: Tensor, gamma: float) -> Tensor:
    """Advantages, (T, N). `traces`, from 0 to lambda, say how much of each step's goes back to the step before.

    A timeout is not the end of the world, so only termination drops the next value. Either one cuts the trace.
    """
    deltas = rollout.rewards.float() + gamma * torch.where(rollout.terminated, 0, next_values) - values
    decays = gamma * ~rollout.done * traces.roll(-1, 0)
    advantages = [torch.zeros_like(deltas[0])]
    for delta, decay in zip(deltas.flip(0), decays.flip(0), strict=True):
        advantages.append(torch.addcmul(delta, decay, advantages[-1]))  # A_t = delta_t + decay_t * A_{t+1}
    return torch.stack(advantages[1:]).flip(0)


class Batch(NamedTuple):
    """B samples, or M of them. Observations are normalized: the normalizers stand still until after the update."""

    actor_obs: Tensor
    critic_obs: Tensor
    actions: Tensor
    means: Tensor  # this and the next three are of the networks as the update begins
    log_stds: Tensor
    log_probs: Tensor
    values: Tensor
    rho: Tensor  # how much likelier each action is now than it was when it was taken
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def make_batch(agent: Agent, recent: Sequence[Rollout], args: Args) -> Batch:
    """The recent rollouts, corrected to the present policy as in V-trace (Queeney et al., 2021), so that the ratio,
    the clip and the KL measure this update's move alone. With one rollout rho is 1, as in textbook PPO."""
    rollout = Rollout(*(torch.cat(column, dim=1) for column in zip(*recent, strict=True)))  # as if of more envs
    actor_obs = agent.actor_norm(agent.layout.select(rollout.obs, "actor"))
    means, log_stds = agent.policy(actor_obs)
    log_probs = gaussian_log_prob(rollout.actions, means, log_stds)
    rho = (log_probs - rollout.log_probs).exp()

    critic_obs = agent.critic_norm(agent.layout.select(rollout.obs, "critic"))
    values = agent.value(critic_obs)
    next_values, unseen = values.roll(-1, 0), rollout.done  # the next row's, unless a reset is between
    unseen[-1] = True  # or the rollout's end
    next_values[unseen] = agent.value(agent.critic_norm(agent.layout.select(rollout.final_obs[unseen], "critic")))
    lambdas = args.gae_lambda, max(args.gae_lambda, args.value_lambda)  # a short trace spares the actor noise
    advantages, errors = (compute_gae(rollout, values, next_values, x * rho.clamp(max=1), args.gamma) for x in lambdas)
    batch = Batch(
        actor_obs=actor_obs,
        critic_obs=critic_obs,
        actions=rollout.actions,
        means=means,
        log_stds=log_stds.expand_as(means).clone(),
        log_probs=log_probs,
        values=values,
        rho=rho,
        advantages=advantages,
        returns=values + rho.clamp(max=1) * errors,
    )
    return Batch(*(x.flatten(0, 1) for x in batch))  # (T, N, ...) -> (B, ...)


# -------------------------------------------------- Loss and update ---------------------------------------------------


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch, and what was measured on it. All of that is logged under losses/."""
    mean, log_std = agent.policy(batch.actor_obs)
    log_ratio = gaussian_log_prob(batch.actions, mean, log_std) - batch.log_probs
    ratio = log_ratio.exp()
    weights = batch.rho.clamp(max=2)  # so that an older policy's samples stand for the present one's
    advantages = weights * batch.advantages
    if args.norm_adv:
        advantages = advantages - weights * advantages.sum() / weights.sum().clamp(min=1e-8)
        advantages = advantages / (advantages.std() + args.adv_floor + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(advantages * ratio, advantages * clipped_ratio).mean()

    values = agent.value(batch.critic_obs)
    value_error = (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        value_error = torch.max(value_error, (clipped_values - batch.returns).square())
    value_loss = 0.5 * value_error.mean()

    entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()
    kl = gaussian_kl(batch.means, batch.log_stds, mean, log_std).mean()
    # Far outside the bounds every sample clips to the same action, and nothing else would bring the mean back.
    bound_loss = agent.to_env.excess(mean).square().sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss + args.kl_coef * kl + args.bound_coef * bound_loss
    loss = loss - (args.ent_coef + args.std_bonus / agent.num_actions) * entropy

    shares = batch.rho.clamp(1e-8, 10) / batch.rho.clamp(1e-8, 10).sum()  # an estimate bears a looser limit
    metrics = dict(
        policy_loss=policy_loss,
        value_loss=value_loss,
        entropy=entropy,
        bound_loss=bound_loss,
        mean_kl_divergence=kl,  # the learning rate follows this one
        approx_kl=(shares * (ratio - 1 - log_ratio)).sum(),  # and --target-kl this one
        old_approx_kl=-(shares * log_ratio).sum(),
        clipfrac=(shares * (ratio != clipped_ratio)).sum(),
    )
    return loss, {name: x.detach() for name, x in metrics.items()}


def roughness(agent: Agent, rollout: Rollout, chosen: Tensor) -> Tensor:
    """The squared jump of the mean action over a step, in deviations, at the `chosen` steps (Mysore et al., 2021).

    Noisy updates add up to a jitter that the rewards are too coarse to take out again. This has an exact gradient.
    """
    obs = torch.cat([rollout.obs.flatten(0, 1)[chosen], rollout.final_obs.flatten(0, 1)[chosen]])
    means, log_std = agent.policy(agent.actor_norm(agent.layout.select(obs, "actor")))
    before, after = (means / log_std.detach().exp()).chunk(2)
    return (after - before).square().sum(-1).mean()


@torch.no_grad()
def with_mirror_images(agent: Agent, batch: Batch, mirror: Any) -> Batch:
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


def asymmetry(agent: Agent, actor_obs: Tensor, mirror: Any) -> Tensor:
    """The squared gap, in deviations, between the mean action at an image and the mirrored one (Yu et al., 2018).

    Images move both sides alike, so nothing in them closes a gap. Without this it grows until the policy falls.
    """
    means, log_std = agent.policy(torch.cat([actor_obs, mirror.normalized("actor", actor_obs, agent.actor_norm)]))
    here, there = means.chunk(2)
    return ((mirror("action", here) - there) / log_std.detach().exp()).square().sum(-1).mean()


Move = tuple[float, float | None]  # an update's last exact KL, and the share of its epochs done if they were stopped


def backward(
    agent: Agent, optimizer: Any, batch: Batch, indices: Tensor, args: Args, steps: tuple, mirror: Any
) -> dict[str, Tensor]:
    """One minibatch's gradients and metrics. This and `take_step` are compiled."""
    loss, metrics = ppo_loss(agent, Batch(*(x[indices] for x in batch)), args)
    if steps:
        jumps = roughness(agent, *steps)
        loss, metrics["roughness"] = loss + args.smooth_coef * jumps, jumps.detach()
    if mirror:
        gaps = asymmetry(agent, batch.actor_obs[indices[:128]], mirror)
        loss, metrics["asymmetry"] = loss + 0.01 * gaps, gaps.detach()
    optimizer.zero_grad()
    loss.backward()
    return metrics


def take_step(agent: Agent, optimizer: Any, args: Args) -> Tensor:
    """Clip and step, unless the gradient's norm, which it returns, is not finite."""
    grad_norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    if is_fused := optimizer.defaults.get("fused"):  # it skips the step itself, and no GPU is waited for
        optimizer.found_inf = (~grad_norm.isfinite()).float()
    if is_fused or grad_norm.isfinite():
        scaled_step(agent, optimizer, args)
    return grad_norm


def update(
    agent: Agent,
    optimizer: Any,
    batch: Batch,
    args: Args,
    rollout: Rollout | None = None,
    mirror: Any = None,
    backward: Any = backward,
    take_step: Any = take_step,
) -> tuple[list[dict[str, Tensor]], Move]:
    """Epochs of minibatch steps, until they run out or the policy has moved too far. Returns each one's metrics."""
    measured, stopped_at = [], None
    for epoch in range(args.update_epochs):
        order = torch.randperm(len(batch.actions), device=batch.actions.device)
        for i, indices in enumerate(order.tensor_split(args.num_minibatches)):
            steps: tuple = ()
            if args.smooth_coef and rollout:
                steps = rollout, torch.randint(rollout.rewards.numel(), (128,), device=order.device)
            metrics = backward(agent, optimizer, batch, indices, args, steps, mirror)
            measured.append(metrics)
            if args.target_kl is not None and metrics["approx_kl"] > args.target_kl:
                stopped_at = (epoch + i / args.num_minibatches) / args.update_epochs
                break  # before the step: the policy is already too far from the one that made the data
            metrics["grad_norm"] = take_step(agent, optimizer, args)
        else:
            continue  # no minibatch stopped, so on to the next epoch
        break  # one did, which ends the epochs too
    agent.log_std.data.clamp_(math.log(MIN_STD), math.log(args.max_std))
    return measured, (float(metrics["mean_kl_divergence"]), stopped_at)


# ------------------------------------------------- The learning rate --------------------------------------------------


def parameter_groups(agent: Agent) -> list[dict[str, Any]]:
    """The actor's weights and the critic's, which learn at different rates."""
    actor = [weight for name, weight in agent.named_parameters() if not name.startswith("critic.")]
    return [{"params": actor}, {"params": list(agent.critic.parameters())}]


def set_learning_rates(optimizer: Any, last: Move | None, global_step: int, args: Args) -> None:
    """The KL says nothing about the critic, so only the actor's rate follows it."""
    left = 1 - global_step / (args.total_timesteps // args.batch_size * args.batch_size) if args.anneal_lr else 1
    actor, critic = optimizer.param_groups
    critic["lr"] = args.learning_rate * left
    if args.desired_kl is None:
        actor["lr"] = critic["lr"]
    elif last is not None:
        actor["lr"] = adapt_lr(actor["lr"], args.desired_kl * left, *last)


def adapt_lr(lr: float, desired_kl: float, kl: float, stopped_at: float | None) -> float:
    """A stop caps the KL that we see, so one in the first half counts as too high, and none raises the rate."""
    if kl > 2 * desired_kl or (stopped_at is not None and stopped_at < 0.5):
        lr /= 1.5
    elif kl < desired_kl / 2 and stopped_at is None:
        lr *= 1.5
    return min(max(lr, 1e-5), 1e-2)


@torch.no_grad()
def scaled_step(agent: Agent, optimizer: Any, args: Args) -> None:
    """A step of the optimizer, evened out between hidden layers. The actor's wide and narrowing ones keep a part.

    Adam moves all weights about equally far, so a layer's output moves in proportion to its inputs. At one rate for
    all, such a layer uses up the update's KL and leaves the others little. 64 and 3 are tuned.
    """
    actor, critic = ([weight for weight in net.parameters() if weight.ndim == 2] for net in (agent.actor, agent.critic))
    before = {weight: weight.clone() for weight in actor + critic}
    optimizer.step()
    for weight in actor[1:-1] + critic[1:-1] if args.muon else ():  # the first would chase rare inputs
        start = before[weight]
        if any(group.get("weight_decay") for group in optimizer.param_groups):  # keep it out, or it would be magnified
            start = start * ((weight * start).sum() / (start.square().sum() + 1e-12))
        weight.copy_(start + orthogonalized(weight - start))
    for weight in actor if args.scale_lr else ():
        outputs, inputs = weight.shape
        weight.lerp_(before[weight], 1 - min(inputs, 64, 3 * outputs) / inputs)


def orthogonalized(step: Tensor) -> Tensor:
    """A few directions make up most of a gradient, and the others would hardly learn. So, as in Muon (Jordan et al.,
    2024), a polynomial brings all singular values near each other, at about their root mean square."""
    if step.shape[0] > step.shape[1]:
        return orthogonalized(step.T).T
    length = step.square().sum().sqrt()
    x = step / (length + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x * (length / math.sqrt(len(x)))


# ------------------------------------------------------- Speed --------------------------------------------------------


def speed_up(prior: MotionPrior, args: Args) -> tuple[Callable, ...]:
    """The kit compiles these functions, and checks them against eager at each update."""
    if not (kit and args.compile and kit.compiler.is_installed()):
        return collect_rollout, make_batch, with_mirror_images, update
    prior.fit = kit.compiler.checked(fit_discriminator, dict(backward=discriminator_backward))
    prior.reward = kit.compiler.RowByRow(style_reward)
    return (
        kit.workers.Collector(collect_rollout),
        kit.compiler.with_methods(make_batch, ["policy", "value"]),
        kit.compiler.with_methods(with_mirror_images, ["policy"]),
        kit.compiler.checked(update, dict(backward=backward, take_step=take_step)),
    )


def adam() -> Any:
    return kit.adam.Adam if kit else torch.optim.Adam  # the kit's is torch's own kernel, and starts sooner


# ----------------------------------------------- Metrics and evaluation -----------------------------------------------

MAX_EVAL_STEPS = 10_000  # an evaluation episode is cut here, unless the env declares a time limit


class Episodes:
    """Adds up raw rewards into episodes, which run on from one rollout to the next, and staggers the first ones."""

    def __init__(self, stagger: bool = False, seed: int = 0) -> None:
        self.stagger, self.rng, self.rollouts = stagger, np.random.default_rng(seed), 0
        self.carry: Tensor | float = 0.0
        self.cut: Tensor | None = None

    def to_cut(self, num_envs: int) -> Tensor | None:
        """Envs that start together would all be in the same stage of a long episode, for ever. So until the first
        timeout, the k-th rollout cuts one episode in k, which leaves their ages spread evenly."""
        self.rollouts += 1
        is_on = self.stagger and self.rollouts > 1 and num_envs > 1
        self.cut = torch.from_numpy(self.rng.random(num_envs) < 1 / self.rollouts) if is_on else None
        return self.cut

    def finished(self, rollout: Rollout) -> Tensor:
        """Return, length and success (at any step; NaN if the env never says) of each whole episode that ended."""
        counted = [rollout.rewards, torch.ones_like(rollout.rewards), rollout.success > 0, ~rollout.success.isnan()]
        sums, self.carry = running_sum(torch.stack(counted, dim=-1).double(), rollout.done[..., None], self.carry)
        is_whole = rollout.done
        if self.cut is not None:
            is_whole[-1, self.cut] = False
        self.stagger = self.stagger and not (is_whole & rollout.truncated).any()
        returns, lengths, successes, reports = sums[is_whole].unbind(1)
        return torch.stack([returns, lengths, torch.where(reports > 0, successes.sign(), math.nan)], dim=1)


def episode_means(episodes: Tensor) -> dict[str, float]:
    means = zip(("episodic_return", "episodic_length", "success_rate"), episodes.nanmean(0).tolist(), strict=True)
    return {name: mean for name, mean in means if not math.isnan(mean)}


def rollout_metrics(rollout: Rollout, episodes: Tensor, envs: Envs) -> dict[str, float]:
    metrics = {f"charts/{name}": mean for name, mean in episode_means(episodes).items()}
    metrics |= {f"env/{key}": float(np.mean(values)) for key, values in envs.log.items() if len(values)}
    envs.log.clear()
    return metrics | {"charts/reward_per_step": rollout.rewards.mean().item()}


def update_metrics(measured: list[dict[str, Tensor]], batch: Batch, optimizer: Any, args: Args) -> dict[str, float]:
    """Means over the minibatches. The one at which the update stopped has no gradient norm."""
    columns = {name: torch.stack([row[name] for row in measured if name in row]).cpu() for name in measured[0]}
    taken = columns.get("grad_norm", torch.empty(0)).isfinite()
    metrics = {f"losses/{name}": column[column.isfinite()].mean().item() for name, column in columns.items()} | {
        "losses/explained_variance": (1 - (batch.returns - batch.values).var() / batch.returns.var()).item(),
        "charts/learning_rate": optimizer.param_groups[0]["lr"],
        "charts/action_std": batch.log_stds.exp().mean().item(),
        "update/epochs": len(taken) / args.num_minibatches,
        "update/optimizer_steps": int(taken.sum()),
        "update/rejected_steps": int((~taken).sum()),
        "update/early_stopped": len(measured) - len(taken),
        "update/last_kl": columns["mean_kl_divergence"][-1].item(),
    }
    if len(taken) < len(measured):
        metrics["update/stop_epoch"], metrics["update/stop_minibatch"] = divmod(len(taken), args.num_minibatches)
        metrics["update/stop_kl"] = columns["approx_kl"][-1].item()
    return metrics


@contextlib.contextmanager
def own_envs(args: Args, num_envs: int, **extra: Any) -> Iterator[Envs]:
    """Envs on a random stream of their own, the same every time. Training's stream is put back afterwards."""
    gpu = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpu), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        seed_everything(derive_seed(args.seed, 1))
        yield stack.enter_context(contextlib.closing(make_envs(args, num_envs, **extra)))


@torch.no_grad()
def play(agent: Agent, envs: Envs, args: Args, env_state: dict, seed: int = 0) -> Iterator[tuple[dict, Tensor]]:
    """One episode in each env: what each step gives, and which envs are still in that episode."""
    agent, playing = copy.deepcopy(agent).eval(), torch.ones(envs.num_envs, dtype=torch.bool)
    if env_state:
        kit.env_state.load(envs, env_state)
    envs.reset(derive_seed(args.seed, 2, seed))
    limit = getattr(getattr(envs.envs[0], "spec", None), "max_episode_steps", None) or MAX_EVAL_STEPS
    for _ in range(limit):
        obs = envs.obs.to(agent.actor_norm.mean.device)
        if args.eval_sample:
            actions, *_ = agent.sample(obs, draw_noise(agent, 1, len(obs))[0])
        else:
            actions = agent(envs.layout.select(obs, "actor"))
        step = {name: x.cpu() for name, x in envs.step(actions).items()}
        yield step, playing
        playing = playing & ~(step["terminated"] | step["truncated"])
        if not playing.any():
            return
    warnings.warn(f"Evaluation episodes were cut after {limit} steps.", stacklevel=1)


def evaluate(agent: Agent, args: Args, env_state: dict[str, Any]) -> dict[str, float]:
    """Each env counts one episode a round: taking the first N episodes to end would favour short ones."""
    if not args.eval_episodes:
        return {"episodes": 0}
    rounds, results = math.ceil(args.eval_episodes / args.num_envs), []
    with own_envs(args, math.ceil(args.eval_episodes / rounds)) as envs:
        for seed in range(rounds):
            returns, lengths, success = torch.tensor([[0], [0], [math.nan]]).repeat(1, envs.num_envs).double()
            for step, playing in play(agent, envs, args, env_state, seed):
                returns, lengths = returns + step["rewards"].where(playing, 0), lengths + playing
                success = success.fmax(envs.info("success", "is_success").cpu().where(playing, math.nan))
            results.append(torch.stack([returns, lengths, success], dim=1))
    episodes = torch.cat(results)[: args.eval_episodes]
    episodes = episodes[episodes[:, 0].isfinite()]
    require(len(episodes), "Every evaluation episode had a reward that is not finite. Mend the env.")
    return episode_means(episodes) | {"episodes": len(episodes)}


def evaluate_with_style(agent: Agent, prior: MotionPrior, args: Args, env_state: dict) -> tuple[dict, dict]:
    """An evaluation, and its score with style mixed in. The discriminator keeps changing, so it cannot compare two
    policies. Here a frame's style is 1 / (1 + its mean squared distance to the clips' nearest), in their deviations."""
    result = evaluate(agent, args, env_state)
    if not (args.best_by_style and args.eval_episodes):
        return result, {}
    with own_envs(args, min(args.eval_episodes, args.num_envs)) as envs:
        add_amp_group(envs, args)
        frames = torch.cat([step["final_obs"][playing] for step, playing in play(agent, envs, args, env_state)])
    clips = prior.either_way(prior.motions.sample(4096, torch.Generator().manual_seed(0))[:, -1])
    first_scale = prior.units["features"].cpu()  # a tenth of the first deviation stands for what a clip holds still
    scale = (clips.std(0) + 0.1 / first_scale) * clips.shape[1] ** 0.5
    gaps = [torch.cdist(x / scale, clips / scale).amin(1) for x in envs.layout.select(frames, "amp").split(1024)]
    likeness = (1 / (1 + torch.cat(gaps).square())).mean().item()
    task, style = result["episodic_return"], prior.units["task"] * likeness * result["episodic_length"]
    return result, dict(likeness=likeness, score=(1 - args.style_weight) * task + args.style_weight * style)


def cut_budget(run: "Run", args: Args) -> None:
    """Leave a fifth as many steps again, in which the rates decay to zero, once enough of an evaluation's episodes
    succeed, or once the later half of 12 or more evaluations is under 2% better than the earlier half."""
    result = run.record["eval"]
    returns = run.record["returns"] = [*run.record.get("returns", []), result["episodic_return"]]
    earlier, later = max(returns[: len(returns) // 2], default=0), max(returns[len(returns) // 2 :])
    failures = (1 - result.get("success_rate", 0)) * len(args.motions or [0])  # as if they were all of one clip
    is_learned = 1 - failures >= args.stop_success
    is_stuck = len(returns) >= 12 and later < earlier + 0.02 * abs(earlier)
    if (is_learned or is_stuck) and (budget := math.ceil(1.2 * run.global_step)) < args.total_timesteps:
        args.total_timesteps = run.flags["total_timesteps"] = run.bar.total = budget
        run.bar.write(f"It has {'learned the task' if is_learned else 'stopped improving'}: ending at step {budget:,}")


# ----------------------------------------------- The run and its folder -----------------------------------------------

FORMAT_VERSION = 2
NETWORK_FLAGS = ["hidden_sizes", "activation", "norm_obs", "action_bounds"]  # these give the weights their meaning
NETWORK_FLAGS += ["disc_loss", "disc_hidden_sizes", "disc_frames"]
RUN_FLAGS = ["env_id", "env_kwargs", "env_wrappers", "seed", "actor_obs", "critic_obs", "norm_reward"]
RUN_FLAGS += ["motions", "best_by_style"]


def open_run(args: Args, parts: dict[str, Any], envs: Envs) -> "Run":
    """The kit stands around the run: it checks the env first, and adds an env's state, W&B, video and export."""
    require(kit or not envs.envs[0].has_wrapper_attr("state_dict"), f"An env with a state_dict needs {THE_KIT}")
    return kit.runs.attend(globals(), Run(args, parts), envs) if kit else Run(args, parts)


class Run:
    """A run's counters, log and folder. Whatever ends it, the snapshot of its last whole update is saved."""

    def __init__(self, args: Args, parts: dict[str, Any]) -> None:
        self.args, self.parts, self.flags = args, parts, dict(vars(args))  # flags are saved as the run began
        name = f"{args.env_id[-100:]}__{args.exp_name[:100]}__{args.seed}__{time.time():.6f}"
        self.folder = Path(args.run_dir or Path("runs", re.sub(r"[^\w.+-]", "-", name)))
        self.record: dict[str, Any] = dict(run_id=os.urandom(6).hex(), elapsed_s=0.0, blown_up=0, train={}, eval=None)
        self.global_step = self.num_updates = self.bad_updates = 0
        self.last_move: Move | None = None
        self.env_state: dict[str, Any] = {}
        self.finished = False  # whether it had ended before, so that there is nothing to do

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=1))
            if path := starting_point(self.args):
                self.load(path, is_own=path == self.folder / "latest.pt")
            require(self.last_move or not (self.folder / "best.pt").exists(), "Copy the run's best.pt to latest.pt.")
            self.record.setdefault("first_step", self.global_step)
            self.record.setdefault("script", Path(__file__).name)
            self.record["device"] = str(self.parts["agent"].actor_norm.mean.device)
            self.started = time.perf_counter() - self.record["elapsed_s"]
            print(f"Run folder: {self.folder}\ndevice: {self.record['device']}")
            print(f"{'Resuming' if self.last_move else 'Starting'} at step {self.global_step}")
            if not (copy_of_script := self.folder / Path(__file__).name).exists():
                write_file(copy_of_script, Path(__file__).read_bytes())
            events = self.folder / f"events.out.tfevents.{time.time():.6f}"
            self.events = RecordWriter(stack.enter_context(open(events, "wb", buffering=0)))
            self.write_event(file_version="brain.Event:2")
            self.write_event(step=self.global_step + 1, session_log={"status": "START"})  # hides a killed run's end
            look: Any = dict(unit="step", unit_scale=True, miniters=1, mininterval=0.2 if sys.stderr.isatty() else 30)
            self.bar = stack.enter_context(tqdm(total=self.args.total_timesteps, initial=self.global_step, **look))
            self.take_snapshot()
            self.write([])
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self.cleanup:
            status = "finished" if kind is None else "failed" if issubclass(kind, Exception) else "interrupted"
            self.write(["latest.pt"], status)
        score = f", with a return of {self.record['eval']['episodic_return']:.4g}" if self.record["eval"] else ""
        print(f"{status.title()} after {self.global_step:,} steps{score}. See {self.folder}")

    def load(self, path: Path, is_own: bool) -> None:
        """Saved values win over starting ones, unless their flag has changed or been typed for a new run."""
        args, optimizer = self.args, self.parts["optimizer"]
        options = [group.copy() for group in optimizer.param_groups]
        saved = restore(self.parts, path, args, NETWORK_FLAGS + RUN_FLAGS * is_own)
        for group, ours in zip(optimizer.param_groups, options, strict=True):
            group.update(ours, lr=group["lr"])  # torch has put the saved options over this script's
        self.global_step, self.num_updates = saved["global_step"], saved["num_updates"]
        require(is_own or self.has_budget, f"Raise --total-timesteps beyond {self.global_step}, or add --evaluate.")
        if is_own:
            self.record, self.last_move = saved["run"], saved["run"]["last"]
        seed_everything(derive_seed(args.seed, 3, self.num_updates))
        if args.seed == saved["args"]["seed"]:
            torch.set_rng_state(saved["rng"]["torch"])
        anew = {name for name, x in saved["args"].items() if not is_same(name, x, getattr(args, name, x))}
        if not is_own:  # in another task, what is left of the deviation would not find the way
            anew |= {"init_std", "learning_rate"} if anew & {"env_id", "env_kwargs", "env_wrappers"} else {*args.renew}
        if "learning_rate" in anew:
            optimizer.param_groups[0]["lr"] = args.learning_rate
        if "init_std" in anew:
            self.parts["agent"].set_std(args.init_std)

    @property
    def has_budget(self) -> bool:
        return self.global_step + self.args.batch_size <= self.args.total_timesteps

    def is_due(self, interval: int) -> bool:
        return not self.has_budget or (interval > 0 and self.num_updates % interval == 0)

    def end_rollout(self, rollout: Rollout) -> Rollout:
        rollout, count = without_nans(rollout)
        self.record["blown_up"] += count
        return rollout

    def end_update(self, move: Move, metrics: dict[str, float]) -> None:
        self.global_step, self.num_updates = self.global_step + self.args.batch_size, self.num_updates + 1
        self.last_move, self.record["elapsed_s"] = move, time.perf_counter() - self.started
        self.record["sps"] = (self.global_step - self.record["first_step"]) / self.record["elapsed_s"]
        self.log(metrics | {"charts/SPS": self.record["sps"], "charts/blown_up": self.record["blown_up"]})
        self.take_snapshot()
        if "charts/episodic_return" in metrics:
            self.bar.set_postfix_str(f"return {metrics['charts/episodic_return']:.4g}", refresh=False)
        self.bar.update(self.args.batch_size)
        is_bad = metrics["update/rejected_steps"] > metrics["update/optimizer_steps"]
        self.bad_updates = self.bad_updates + 1 if is_bad else 0
        require(self.bad_updates < 5, "Gradients were not finite for 5 updates. Check the loss and --learning-rate.")

    def keep_if_best(self, result: dict[str, float], scores: dict[str, float] | None = None) -> None:
        """Log an evaluation. A "score" among `scores` ranks it in place of its return."""
        scores = result | (scores or {})
        self.log({f"eval/{name}": x for name, x in scores.items() if name != "episodes"})
        self.record["eval"] = self.snapshot["run"]["eval"] = result if result["episodes"] else None
        score = scores.get("score", result.get("episodic_return", -math.inf))
        if score > self.record.get("best_return", -math.inf):
            self.write(["latest.pt"])  # so that no kill leaves best.pt alone
            self.write(["best.pt", "latest.pt"], best_return=score)
            self.record["best_return"] = self.snapshot["run"]["best_return"] = score

    def log(self, metrics: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": x} for tag, x in metrics.items()]
        self.write_event(step=self.global_step, summary={"value": values})  # SummaryWriter takes ten times as long
        self.record["train"] |= {tag: float(x) for tag, x in metrics.items()}

    def write_event(self, **event: Any) -> None:
        self.events.write(Event(wall_time=time.time(), **event).SerializeToString())

    def take_snapshot(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        replay = state["motion_prior"].pop("replay")  # too large to copy at each update, and no worse for being newer
        state = tree_map_only(Tensor, Tensor.clone, state)
        state["motion_prior"]["replay"] = replay
        state |= dict(format_version=FORMAT_VERSION, args=self.flags)
        state |= dict(global_step=self.global_step, num_updates=self.num_updates, rng={"torch": torch.get_rng_state()})
        self.snapshot = state | dict(run=self.record | dict(last=self.last_move, env=self.env_state))

    def save(self) -> None:
        is_kept = self.args.keep_checkpoints and self.num_updates % (self.args.save_interval or math.inf) == 0
        self.write(["latest.pt", f"update_{self.num_updates}.pt"] if is_kept else ["latest.pt"])

    def write(self, names: list[str], status: str = "running", **news: float) -> None:
        """The snapshot under each of these names, once it holds something learned, and summary.json."""
        state = self.snapshot | dict(run=self.snapshot["run"] | news)
        for name in names if self.args.save_model and state["run"]["last"] else []:
            torch.save(tree_map_only(Tensor, Tensor.cpu, state), buffer := io.BytesIO())
            write_file(self.folder / name, buffer.getvalue())
        self.summary = {key: state[key] for key in ("format_version", "global_step", "num_updates", "args")}
        keys = ("run_id", "elapsed_s", "sps", "device", "versions", "train", "eval")
        self.summary |= {"status": status} | {key: self.record.get(key) for key in keys}
        strict = json.loads(json.dumps(self.summary), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        write_file(self.folder / "summary.json", json.dumps(strict, indent=2).encode())


def write_file(path: Path, data: bytes) -> None:
    """Atomic: whenever the process dies or the disk fills, `path` is the old file or the new one, whole."""
    try:
        with open(partial := path.with_name(f".{path.name}.partial"), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from None


def starting_point(args: Args) -> Path | None:
    """The run's own last checkpoint or, until it has one, --checkpoint."""
    if args.run_dir and not args.evaluate and (latest := Path(args.run_dir, "latest.pt")).exists():
        return latest
    return Path(args.checkpoint) if args.checkpoint else None


def load_checkpoint(path: str | Path, agent: Agent | None = None) -> dict[str, Any]:
    """Plain data only: nothing in the file can run."""
    if kit:
        return kit.upgrade.upgrade(kit.checkpoints.load(Path(path), FORMAT_VERSION), agent)  # it looks for damage too
    saved = torch.load(path, map_location="cpu", weights_only=True)
    require(saved["format_version"] == FORMAT_VERSION, f"{path} is of another release, and needs {THE_KIT}")
    return saved


def restore(parts: dict[str, Any], path: Path, args: Args, fixed_flags: list[str]) -> dict[str, Any]:
    """Load the parts (agent, optimizer, ...) that the checkpoint has, if they are for this env and these flags."""
    saved = load_checkpoint(path, parts["agent"])
    for name in filter(saved["args"].__contains__, fixed_flags):
        before, now = saved["args"][name], getattr(args, name)
        problem = f"{path} was made with {flag(name, before)}, not {flag(name, now)}. Keep that, or start anew."
        require(is_same(name, before, now), problem)
    if kit:
        kit.checkpoints.check_fit(saved, parts, path)
    for name in filter(saved.__contains__, parts):
        parts[name].load_state_dict(saved[name])
    return saved


def load_policy(path: str | Path) -> Any:
    """The deployed policy, from an observation as the env gives it (or a batch of them) to the env's action."""
    require(kit, f"load_policy needs {THE_KIT}")
    return kit.policy.load(globals(), Path(path))


# ------------------------------------------------- Flags and start-up -------------------------------------------------

THE_KIT = "ppo_kit. To get it, run `pip install .` in a checkout of the project."
KIT_FLAGS = ["env_wrappers", "capture_video", "watch", "export", "track", "check", "mirror"]


class UserError(gym.error.Error):
    """Something that the user can mend. `main` prints it without a traceback."""


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise UserError(problem)


def flag(name: str, value: Any) -> str:
    """A flag and its value, as they are typed."""
    words = value if isinstance(value, tuple) else [] if isinstance(value, bool) else [value]
    return " ".join([("--no-" if value is False else "--") + name.replace("_", "-"), *map(str, words)])


def is_same(name: str, before: Any, now: Any) -> bool:
    """Whether two values of a flag mean the same. JSON's spacing does not matter, but the wrappers' order does."""
    if name in ("env_kwargs", "env_wrappers"):
        before, now = json.loads(before), json.loads(now)
    return before == now and (name != "env_wrappers" or list(before) == list(now))


def check_args(args: Args) -> None:
    """The kit knows the range of each flag."""
    if kit:
        kit.limits.check(args)
    for name in KIT_FLAGS:
        require(kit or getattr(args, name) == getattr(Args, name), f"{flag(name, getattr(args, name))} needs {THE_KIT}")
    for name in ("gamma", "gae_lambda", "value_lambda"):
        require(0 <= getattr(args, name) <= 1, f"{flag(name, getattr(args, name))} must be from 0 to 1.")
    require(1 <= args.batch_size <= args.total_timesteps, "--total-timesteps must be --num-envs x --num-steps or more.")
    require(1 <= args.num_minibatches <= args.batch_size * args.num_rollouts / 2, "--num-minibatches is out of range.")
    require(args.learning_rate > 0 or not args.desired_kl, "--learning-rate 0.0 needs --desired-kl None.")
    require(args.checkpoint or not args.evaluate, "--evaluate needs --checkpoint FILE.")


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Typed flags win over those of --run-dir, --checkpoint or else the task, and those over the defaults."""
    words = kit.flags.read(Args, argv) if kit else argv  # it knows more spellings, such as W&B's, and groups --help
    args, ours = tyro.cli(Args, args=words), "run_dir|evaluate|watch|check|edited_policy"
    if (path := starting_point(args)) and args.checkpoint and path == Path(args.checkpoint):
        ours += "|exp_name|save_model|keep_checkpoints|checkpoint|export|capture_video|track|cuda|wandb.*"  # a new run
    saved = load_checkpoint(path)["args"] if path else kit.flags.without_checkpoint(args) if kit else {}
    defaults = {name: x for name, x in saved.items() if name in vars(args) and not re.fullmatch(ours, name)}
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in (sys.argv if words is None else words)}
    defaults["renew"] = tuple(name for name in ("init_std", "learning_rate") if name in typed and args.checkpoint)
    args = tyro.cli(Args, args=words, default=Args(**defaults)) if saved else args
    return kit.upgrade.in_its_task(args, saved) if kit else args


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


def evaluate_checkpoint(args: Args) -> dict[str, float]:
    check_args(args)
    device = set_up_torch(args)
    with own_envs(args, 1) as envs:
        agent = Agent(envs.layout, envs.action_space, args).to(device)
    saved = restore({"agent": agent}, Path(str(args.checkpoint)), args, NETWORK_FLAGS)
    return kit.runs.show(globals(), agent, envs, saved, args) if kit else evaluate(agent, args, {})


def main(argv: Sequence[str] | None = None) -> None:
    for number in () if kit else signal.Signals:  # each leaves as Ctrl-C does, through `Run`
        if number.name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        args = parse_args(argv)
        summary = {"eval": evaluate_checkpoint(args)} if args.evaluate else train(args)
    except gym.error.Error as error:
        sys.exit(f"error: {error}")
    except filelock.Timeout:
        sys.exit(f"error: --run-dir {args.run_dir} is in use by another process. Name another.")
    except KeyboardInterrupt:
        sys.exit(130)
    if summary.get("eval"):
        print(json.dumps(summary["eval"]))


if __name__ == "__main__":
    main()
