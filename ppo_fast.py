# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch==2.13.0", "gymnasium[mujoco]>=1.1,<2", "mujoco<4.3", "numpy", "tyro>=1.0", "tensorboard", "tqdm",
#     "filelock", "wandb", "imageio[ffmpeg]", "onnxscript",
# ]
# ///
"""PPO for continuous control, fast: the maths of ppo_continuous.py, compiled and on every core.

    python ppo_fast.py --env-id HalfCheetah-v5 --target-kl 0.02
    python ppo_fast.py --env-backend maniskill --env-id PushCube-v1 --target-kl 0.02
    torchrun --nproc-per-node 2 ppo_fast.py --env-id Humanoid-v5

Edit `ppo_loss` and `Agent` as in any PyTorch program: they are compiled again when what they compute changes.

Shapes: T steps, N envs, B = T * N samples, M samples in a minibatch, A actions, D observed numbers.
"""

import contextlib
import copy
import dataclasses
import difflib
import functools
import hashlib
import importlib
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
import shutil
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
import torch.distributed as dist
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

# ---------------------------------------------------- Arguments -----------------------------------------------------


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
    num_minibatches: int = 8  # minibatches in an epoch
    update_epochs: int = 10  # passes over each rollout
    learning_rate: float = 1e-3  # Adam's learning rate at the start
    anneal_lr: bool = True  # decay the learning rate and --desired-kl linearly to zero
    desired_kl: float | None = 0.03  # adapt the actor's rate instead, so that an update moves the policy by this KL
    scale_lr: bool = True  # let the actor's layers with many inputs or few outputs learn more slowly
    target_kl: float | None = None  # end an update at the first minibatch whose approximate KL is over this
    gamma: float = 0.99  # the discount
    gae_lambda: float = 0.95  # the decay of GAE's trace
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's change by --clip-coef too
    norm_adv: bool = True  # standardize the advantages of each minibatch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    bound_coef: float = 0.01  # weight of the penalty on action means outside the bounds
    max_grad_norm: float = 0.5  # gradients are scaled down to this norm
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths, of actor and critic alike
    activation: Literal["tanh", "relu", "elu", "silu"] = "elu"  # the hidden layers' nonlinearity
    init_std: float = 0.4  # the policy's deviation at the start, where the action bounds are -1 and 1

    compile: bool = True  # compile the policy and the update (on a CPU this needs a C++ compiler)
    cudagraphs: bool = False  # on a GPU, replay them as CUDA graphs (not yet verified on a GPU)
    bf16: bool = False  # multiply the hidden layers in bfloat16, where the hardware has it
    num_workers: int | None = None  # processes that step envs, this one included (default: one for each core)
    env_backend: Literal["gymnasium", "envpool", "maniskill", "mjlab"] = "gymnasium"  # where --env-id comes from

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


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
        if (value := getattr(args, name)) is not None and not holds(value):
            raise UserError(f"{flag(name, value)} will not do: it must be {wanted}.")


def check_args(args: Args) -> None:
    require(args, "num_envs num_steps num_minibatches update_epochs", lambda x: x >= 1, "1 or more")
    require(args, "save_interval eval_interval eval_episodes", lambda x: x >= 0, "0 or more")
    require(args, "seed", lambda x: 0 <= x < 2**32, "from 0 to 2^32 - 1")
    require(args, "learning_rate vf_coef bound_coef", lambda x: 0 <= x < math.inf, "a number, 0 or more")
    require(args, "desired_kl target_kl clip_coef max_grad_norm", lambda x: x > 0, "above 0")
    require(args, "learning_rate", lambda x: x > 0 or not args.desired_kl, "above 0, or given with --desired-kl None")
    require(args, "ent_coef", math.isfinite, "a finite number")
    require(args, "gamma gae_lambda", lambda x: 0 <= x <= 1, "from 0 to 1")
    require(args, "init_std", lambda x: MIN_STD <= x <= MAX_STD, f"from {MIN_STD} to {MAX_STD}")
    require(args, "hidden_sizes", lambda x: all(width >= 1 for width in x), "widths of 1 or more")
    batch = f"{args.batch_size} samples (--num-envs x --num-steps)"
    require(args, "num_minibatches", lambda x: 2 * x <= args.batch_size, f"at most half of an update's {batch}")
    require(args, "total_timesteps", lambda x: x >= args.batch_size, f"at least one update of {batch}")
    require(args, "evaluate", lambda x: not x or bool(args.checkpoint), "given with --checkpoint FILE")
    require(args, "keep_checkpoints", lambda x: not x or args.save_model, "given without --no-save-model")
    require(args, "export", lambda x: not (Path(x).is_dir() or x.endswith(".pt")), "a file name such as policy.onnx")
    try:
        dict(**json.loads(args.env_kwargs))
    except (ValueError, TypeError):
        raise UserError(f"""--env-kwargs {args.env_kwargs} must be a JSON object, such as '{{"g": 9.8}}'.""") from None


def starting_point(args: Args) -> Path:
    """--checkpoint, until the run that it began has saved. From then on that file may change or go."""
    latest = Path(args.run_dir or "", "latest.pt")
    return latest if args.run_dir and latest.exists() and not args.evaluate else Path(str(args.checkpoint))


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Typed flags win over those saved in --checkpoint, and those over the defaults."""
    args = tyro.cli(Args, args=argv)
    if args.checkpoint is None:
        return args
    output = "exp_name run_dir save_model keep_checkpoints checkpoint evaluate export capture_video track cuda".split()
    saved = load_checkpoint(starting_point(args))["args"]
    for name, plain in (("env_backend", "gymnasium"), ("style_weight", 0)):
        if name not in vars(args) and saved.get(name, plain) != plain:
            warnings.warn(f"The checkpoint has {flag(name, saved[name])}, which this script lacks.", stacklevel=1)
    defaults = {k: v for k, v in saved.items() if k in vars(args) and k not in output and not k.startswith("wandb")}
    return tyro.cli(Args, args=argv, default=Args(**defaults))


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
    work = args.batch_size // args.num_minibatches * sum(width**2 for width in args.hidden_sizes)
    if work < 2**26 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # small products gain nothing from threads, and crawl when cores are shared
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


# --------------------------------------------------- Environments ---------------------------------------------------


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

    def write(self, row: np.ndarray, obs: Any) -> None:
        """Copy one env's observation into `row`. Discrete parts become one-hot."""
        for path, leaf, columns in self.parts:
            value = functools.reduce(operator.getitem, path, obs)
            is_box = type(leaf) is gym.spaces.Box  # the usual case, which gym.spaces.flatten is slow at
            row[columns] = np.asarray(value).ravel() if is_box else gym.spaces.flatten(leaf, value)

    def flatten(self, obs: Any) -> Tensor:
        """Copy a vector env's observation into an (N, D) tensor, on the device where it is."""
        parts = []
        for path, leaf, _ in self.parts:
            values = functools.reduce(operator.getitem, path, obs)
            if not isinstance(leaf, gym.spaces.Box):
                values = np.array([gym.spaces.flatten(leaf, value) for value in values])
            parts.append(torch.as_tensor(values, dtype=torch.float32).reshape(len(values), -1))
        return torch.cat(parts, dim=1)

    def torch_device(self, obs: Any) -> torch.device | None:
        """Where a torch env lives. None for a NumPy env."""
        value = functools.reduce(operator.getitem, self.parts[0][0], obs)
        return value.device if isinstance(value, Tensor) else None


class Step(NamedTuple):
    """A real transition of every env, never a reset step. Afterwards `envs.obs` is what to act on next."""

    final_obs: Tensor  # (N, D) where the action led, before any reset
    reward: Tensor  # (N,)
    terminated: Tensor  # (N,)
    truncated: Tensor  # (N,)
    success: Tensor  # (N,) NaN where the env does not say


def success_of(info: dict) -> Any:
    return info.get("success", info.get("is_success", math.nan))


class SingleEnvs:
    """Ordinary envs, stepped in turn and reset as they end."""

    def __init__(self, envs: list[gym.Env], layout: Layout) -> None:
        self.envs, self.layout, self.num_envs = envs, layout, len(envs)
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
            obs, reward[i], terminated[i], truncated[i], info = env.step(action)
            success[i] = success_of(info)
            self.layout.write(final[i], obs)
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
        self.action_space, self.warned = env.single_action_space, False

    def reset(self, seed: int) -> None:
        obs, _ = self.env.reset(seed=seed)
        self.obs, self.device = self.layout.flatten(obs), self.layout.torch_device(obs)

    def step(self, actions: Tensor) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(for_env(actions, self))
        before, self.obs = self.obs, self.layout.flatten(obs)

        def own(value: Any, dtype: torch.dtype) -> Tensor:  # a copy, because envs write over what they returned
            value = torch.as_tensor(value, device=before.device).to(dtype, copy=True)
            return value.reshape(-1).expand(self.num_envs)

        reward = own(reward, torch.float)
        terminated, truncated = own(terminated, torch.bool), own(truncated, torch.bool)
        done, final = terminated | truncated, self.obs
        success = own(success_of(info), torch.float) if {"success", "is_success"} & set(info) else reward * math.nan
        if isinstance(info.get("final_info"), dict):
            success = torch.where(done, own(success_of(info["final_info"]), torch.float), success)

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
        return Step(final, reward, terminated, truncated, success)

    def close(self) -> None:
        self.env.close()


Envs = SingleEnvs | VectorEnvs


def for_env(actions: Tensor, envs: Envs) -> Any:
    """Actions as the env takes them: tensors on its device, or an array of its dtype."""
    return actions.to(envs.device) if envs.device else actions.cpu().numpy().astype(envs.action_space.dtype)


def find_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    warnings.filterwarnings("ignore", ".*settotalmass")  # about Gymnasium's own models: nothing a user can mend
    with contextlib.suppress(ImportError):  # MuJoCo's warnings once each, not once an env and into MUJOCO_LOG.TXT
        importlib.import_module("mujoco").set_mju_user_warning(warnings.warn)
    module, _, name = env_id.rpartition(":")
    if re.search(r"[/\\]|^\.|\.py$", module):
        raise UserError(f"--env-id {env_id}: name a module, not a file, as in my_env:Env-v0, and run from its folder.")
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not have it
    try:
        if module:
            importlib.import_module(module)
        return gym.spec(name)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and fails
        raise UserError(f"--env-id {env_id}: no module '{module}' here. Run from its folder, or install it.") from None
    except gym.error.Error as error:
        raise UserError(f"--env-id {env_id}: {error} For an env of your own, write module:Env-v0.") from None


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


def layout_of(observation_space: gym.Space, action_space: gym.Space, args: Args) -> Layout:
    if not isinstance(action_space, gym.spaces.Box) or not np.issubdtype(action_space.dtype, np.floating):
        raise UserError(f"--env-id {args.env_id} has {action_space} actions. Choose one with continuous Box actions.")
    return Layout(observation_space, choose_groups(observation_space, args))


def make_vector_envs(args: Args, num_envs: int) -> VectorEnvs | None:
    """The env's natively vectorized form, or None if it has none or its single form is the safer one."""
    spec = find_spec(args.env_id)
    if spec.vector_entry_point is None:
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
        idle = np.clip(0, envs.action_space.low, envs.action_space.high)
        envs.step(torch.tensor(np.stack([idle] * num_envs), dtype=torch.float32))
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
    envs = [construct(gym.make, args, spec, disable_env_checker=True, **extra) for _ in range(num_envs)]
    return SingleEnvs(envs, layout_of(envs[0].observation_space, envs[0].action_space, args))


class EnvPool:
    """EnvPool as a vector env. It takes its seed when it is built, so a reset builds it again."""

    def __init__(self, args: Args, num_envs: int) -> None:
        import envpool

        if args.env_id not in envpool.list_all_envs():
            close = difflib.get_close_matches(args.env_id, envpool.list_all_envs(), cutoff=0)
            raise UserError(f"--env-id {args.env_id}: EnvPool has no such task. Try {', '.join(close)}.")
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


def make_envpool(args: Args, num_envs: int, **extra: Any) -> Envs:
    if extra:
        raise UserError("EnvPool cannot render safely")
    env = EnvPool(args, num_envs)
    layout = layout_of(env.single_observation_space, env.single_action_space, args)
    return VectorEnvs(env, layout, lambda done: env.pool.reset(done.nonzero()[0].astype(np.int32))[0])


def make_maniskill(args: Args, num_envs: int, **extra: Any) -> Envs:
    """A success does not end an episode, as in ManiSkill's own evaluation: it would cost the policy its rewards."""
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    find_spec(args.env_id)
    if args.cuda and torch.cuda.is_available() and not extra:
        env = construct(gym.make, args, args.env_id, num_envs=num_envs, sim_backend="physx_cuda")
        env = ManiSkillVectorEnv(env, ignore_terminations=True)
        return VectorEnvs(env, layout_of(env.single_observation_space, env.single_action_space, args))
    singles = [construct(gym.make, args, args.env_id, sim_backend="physx_cpu", **extra) for _ in range(num_envs)]
    singles = [CPUGymWrapper(env, ignore_terminations=True) for env in singles]  # on a CPU each holds one env
    return SingleEnvs(singles, layout_of(singles[0].observation_space, singles[0].action_space, args))


def make_mjlab(args: Args, num_envs: int, **extra: Any) -> Envs:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import list_tasks, load_env_cfg

    if args.env_id not in list_tasks():
        raise UserError(f"--env-id {args.env_id}: mjlab has no such task. It has {', '.join(list_tasks())}.")
    config = construct(dataclasses.replace, args, load_env_cfg(args.env_id), auto_reset=False)
    config.scene.num_envs = num_envs
    env = ManagerBasedRlEnv(config, device="cuda" if args.cuda and torch.cuda.is_available() else "cpu", **extra)

    def as_gym(space: Any) -> Any:  # mjlab's spaces only look like Gymnasium's
        if hasattr(space, "spaces"):
            return gym.spaces.Dict({key: as_gym(part) for key, part in space.spaces.items()})
        return gym.spaces.Box(space.low, space.high, space.shape)

    env.single_action_space = as_gym(env.single_action_space)
    layout = layout_of(as_gym(env.single_observation_space), env.single_action_space, args)
    return VectorEnvs(env, layout, lambda done: env.reset(env_ids=done.nonzero()[:, 0])[0])


def make_envs(args: Args, num_envs: int, **extra: Any) -> Envs:
    """`extra` goes to the constructor of the form that renders."""
    if args.env_backend == "gymnasium":
        return (None if extra else make_vector_envs(args, num_envs)) or make_single_envs(args, num_envs, **extra)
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


# -------------------------------------------- Normalization and networks --------------------------------------------

CLIP = 10.0  # normalized observations and scaled rewards stay within this
MIN_STD, MAX_STD = 1e-4, 10.0  # the policy's deviation stays within these, whatever the entropy bonus wants


def moments(x: Tensor) -> tuple[int, Tensor, Tensor]:
    """Count, mean and variance of the rows of x on all ranks, which hold equally many."""
    mean = average(x.mean(0))
    return len(x) * world_size(), mean, average((x - mean).square().mean(0))


class RunningNorm(nn.Module):
    """Standardizes by the mean and variance of all that `update` has been shown."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * (self.var + 1e-8).rsqrt()).clamp(-CLIP, CLIP) if self.enabled else x

    def update(self, x: Tensor) -> None:
        count, mean, var = moments(x.reshape(-1, len(self.mean)))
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
        self.gamma, self.norm = gamma, RunningNorm(1, enabled)
        self.carry: Tensor | float = 0.0

    def forward(self, rewards: Tensor, done: Tensor) -> Tensor:
        if not self.norm.enabled:
            return rewards
        self.returns, self.carry = running_sum(rewards, done, self.carry, self.gamma)
        self.norm.update(self.returns)
        return (rewards * (self.norm.var + 1e-8).rsqrt()).clamp(-CLIP, CLIP)


def mlp(sizes: Sequence[int], activation: str, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        linear = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, last_gain if i == len(sizes) - 2 else math.sqrt(2))
        nn.init.zeros_(linear.bias)
        layers += [linear, {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}[activation]()]
    return nn.Sequential(*layers[:-1])


class Agent(nn.Module):
    """A Gaussian actor and a critic, each with its own normalizer. Calling it gives the deployed policy."""

    center: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    bounded: Tensor

    def __init__(self, layout: Layout, action_space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.layout, self.action_shape = layout, action_space.shape
        actor_size, critic_size = (sum(layout.groups[group].values()) for group in ("actor", "critic"))
        self.actor_norm = RunningNorm(actor_size, args.norm_obs)
        self.critic_norm = RunningNorm(critic_size, args.norm_obs)
        self.actor = mlp([actor_size, *args.hidden_sizes, action_space.low.size], args.activation, last_gain=0.01)
        self.critic = mlp([critic_size, *args.hidden_sizes, 1], args.activation, last_gain=1.0)
        self.log_std = nn.Parameter(torch.full((action_space.low.size,), math.log(args.init_std)))

        exact_low, exact_high = torch.tensor(action_space.low).flatten(), torch.tensor(action_space.high).flatten()
        low, high = exact_low.float(), exact_high.float()  # where float32 rounds a bound outward, step back in
        low = low.where(low >= exact_low, low.nextafter(high))
        high = high.where(high <= exact_high, high.nextafter(low))
        bounded = high - low < 1e9  # some envs spell "no bound" as a huge number
        center, scale = torch.where(bounded, (high + low) / 2, 0), torch.where(bounded, (high - low) / 2, 1)
        for name, value in dict(center=center, scale=scale, low=low, high=high, bounded=bounded.float()).items():
            self.register_buffer(name, value, persistent=False)

    def to_env(self, actions: Tensor) -> Tensor:
        """From [-1, 1] to the env's bounds, clipped. Unbounded dimensions pass through."""
        return torch.addcmul(self.center, self.scale, actions).clamp(self.low, self.high).view(-1, *self.action_shape)

    def forward(self, obs: Tensor) -> Tensor:
        return self.to_env(self.actor(self.actor_norm(obs)))

    def act(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the noisy action for the env. That is never NaN: a bad observation is ours to report."""
        mean = self.actor(self.actor_norm(self.layout.select(obs, "actor")))
        return mean, self.to_env((mean + noise).nan_to_num())

    def update_normalizers(self, obs: Tensor) -> None:
        self.actor_norm.update(self.layout.select(obs, "actor"))
        self.critic_norm.update(self.layout.select(obs, "critic"))


# ------------------------------------------------- Rollout and GAE --------------------------------------------------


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
    return torch.randn(num_steps, num_envs, len(agent.log_std), device=agent.log_std.device)


@torch.no_grad()
def collect_rollout(agent: Agent, envs: Envs, noise: Tensor, act: Callable | None = None) -> Rollout:
    """One step for each row of `noise` (T, N, A). Values and log-probabilities wait, to be computed all at once."""
    noise, act, steps = noise * agent.log_std.exp(), act or agent.act, []
    for noise_t in noise:
        obs = envs.obs.to(noise.device)
        mean, action = act(obs, noise_t)
        steps.append((obs, mean, *envs.step(action)))
    obs, means, *outcomes = (torch.stack(column).to(noise.device) for column in zip(*steps, strict=True))
    return Rollout(obs, means + noise, means, agent.log_std.detach().clone().expand_as(means), *outcomes)


def check_finite(rollout: Rollout, layout: Layout, global_step: int) -> None:
    """Stop before a NaN or an infinity reaches a normalizer, where it would stay for good."""
    if (rollout.obs.sum() + rollout.final_obs.sum() + rollout.rewards.sum()).isfinite():
        return
    values = torch.cat([rollout.obs, rollout.final_obs, rollout.rewards[..., None]], dim=-1)
    names = [f"observation '{key}'" for key in layout.keys] * 2 + ["reward"]
    if len(bad := (~values.isfinite()).nonzero()):  # else only the sum overflowed
        t, env, column = bad[0].tolist()
        raise UserError(
            f"The {names[column]} of env {env} is {values[t, env, column]} at step {t} of the rollout that began at "
            f"global step {global_step}. Mend the env: nothing of this rollout was learned or saved."
        )


def compute_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, all (T, N). `next_values` are those of the observations before any reset.

    A timeout is not the end of the world, so only termination drops the next value. Either one cuts the trace.
    """
    deltas = rewards + gamma * torch.where(terminated.bool(), 0, next_values) - values
    decays = gamma * gae_lambda * ~(terminated.bool() | truncated.bool())
    advantages, following = torch.empty_like(deltas), torch.zeros_like(deltas[0])
    for t in reversed(range(len(deltas))):
        advantages[t] = following = torch.addcmul(deltas[t], decays[t], following)  # delta_t + decay_t * A_{t+1}
    return advantages, advantages + values


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * ((actions - mean) * (-log_std).exp()).square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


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
def make_batch(agent: Agent, rollout: Rollout, rewards: Tensor, args: Args) -> Batch:
    actor_obs = agent.actor_norm(agent.layout.select(rollout.obs, "actor"))
    critic_obs = agent.critic_norm(agent.layout.select(rollout.obs, "critic"))
    values = agent.critic(critic_obs).squeeze(-1)
    next_values, unseen = values.roll(-1, 0), rollout.done  # the next row's value, unless a reset or the end is between
    unseen[-1] = True
    final_obs = agent.critic_norm(agent.layout.select(rollout.final_obs[unseen], "critic"))
    next_values[unseen] = agent.critic(final_obs).squeeze(-1)
    gae = compute_gae(rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda)
    policy = rollout.actions, rollout.means, rollout.log_stds
    return Batch(*(x.flatten(0, 1) for x in (actor_obs, critic_obs, *policy, gaussian_log_prob(*policy), values, *gae)))


class Episodes:
    """Adds up raw rewards into episodes, which run on from one rollout to the next."""

    carry: Tensor | float = 0.0

    def finished(self, rollout: Rollout) -> Tensor:
        """Return, length and success (at any step; NaN if the env never says) of each episode that ended."""
        said = ~rollout.success.isnan()
        counted = torch.stack([rollout.rewards, torch.ones_like(rollout.rewards), rollout.success > 0, said], dim=-1)
        sums, self.carry = running_sum(counted.double(), rollout.done[..., None], self.carry)
        returns, lengths, successes, said = sums[rollout.done].unbind(1)
        return torch.stack([returns, lengths, torch.where(said > 0, successes.sign(), math.nan)], dim=1)


def episode_means(episodes: Tensor, prefix: str = "charts/") -> dict[str, float]:
    means = zip(("episodic_return", "episodic_length", "success_rate"), episodes.nanmean(0).tolist(), strict=True)
    return {prefix + name: mean for name, mean in means if not math.isnan(mean)}


# ---------------------------------------- Speed: compiler, workers and ranks ----------------------------------------


def call_with(agent: Agent, tensors: dict[str, Tensor], function: Callable, *inputs: Any) -> Any:
    """function(*inputs), with `tensors` standing in for the agent's own: a compiled graph takes weights as inputs."""
    holder: Any = nn.ModuleDict({"agent": agent})
    holder.forward = function
    return torch.func.functional_call(holder, {f"agent.{name}": x for name, x in tensors.items()}, inputs)


class Fingerprint(TorchDispatchMode):
    """Hashes the operations that run inside it. As a cache key it notices any edit, and needs no compiler loaded."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.seen = {id(x): (i, x) for i, x in enumerate(inputs)}  # holding x keeps its id from being used again
        machine = torch.__version__, torch.cpu.get_capabilities(), torch.get_num_threads()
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


COMPILER_OPTIONS = {"cpp.vec_isa_ok": True, "aot_inductor.precompile_headers": False}  # both shorten a first compile


def compile_function(function: Callable, inputs: Sequence[Tensor]) -> Callable:
    """Trace `function`, backward pass and all, into one graph. On a CPU that becomes a library, kept on disk."""

    def trace() -> Any:
        fast_tanh: Any = {torch.ops.aten.tanh.default: lambda x: 2 * torch.sigmoid(2 * x) - 1}
        graph = make_fx(lambda *xs: function(*xs), fast_tanh)(*(x.clone() for x in inputs))
        for node in graph.graph.nodes:
            node.meta.clear()  # the compiler works out shapes itself, and trips over the tracer's notes
        return graph

    if inputs[0].is_cuda:
        compiled = torch.compile(trace(), fullgraph=True, dynamic=False)
        compiled(*(x.clone() for x in inputs))  # it compiles at the first call: fail here, where eager can take over
        return compiled
    copies = [x.clone() for x in inputs]
    with Fingerprint(copies) as fingerprint:
        fingerprint.add(function(*copies))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ppo_fast")
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"{fingerprint.hash.hexdigest()[:32]}.so"
    with filelock.FileLock(library.with_suffix(".lock")):  # of the runs of a sweep, one compiles and the rest wait
        if not library.exists():
            tqdm.write(f"Compiling {function.__name__}, once for these settings (--no-compile skips it)", sys.stderr)
            with warnings.catch_warnings(action="ignore"):
                inductor = importlib.import_module("torch._inductor")
                built = inductor.aot_compile(trace(), tuple(inputs), options=dict(COMPILER_OPTIONS))
            write_file(library, Path(built).read_bytes())
    runner: Any = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)  # type: ignore[call-arg]
    return lambda *xs: runner.run(xs)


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


class Fast:
    """function(*state, *inputs) -> tensors, compiled for each shape of input and captured as the flags say."""

    def __init__(self, function: Callable, state: Sequence[Tensor], args: Args) -> None:
        self.function, self.state, self.args = function, state, args
        self.versions: dict[torch.Size, Callable] = {}

    def prepare(self, *inputs: Tensor) -> Callable:
        if (shape := inputs[0].shape) not in self.versions:
            function = self.function
            if self.args.compile:
                try:
                    with torch.random.fork_rng(devices=[]):
                        function = compile_function(function, [*self.state, *inputs])
                except Exception as error:  # if the fault is in the function, running it will show where
                    warnings.warn(f"{function.__name__} runs eager, as it did not compile: {error}", stacklevel=1)
            if self.args.cudagraphs and inputs[0].is_cuda:
                function = capture(function, self.state, inputs)
            self.versions[shape] = function
        return self.versions[shape]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.prepare(*inputs)(*self.state, *inputs)


def fast_act(agent: Agent, args: Args) -> Callable:
    named = itertools.chain(agent.named_parameters(), agent.named_buffers())
    weights = {name: x.detach() for name, x in named if not name.startswith("critic")}

    def policy(*xs: Tensor) -> tuple[Tensor, Tensor]:
        return call_with(agent, dict(zip(weights, xs[:-2], strict=True)), agent.act, *xs[-2:])

    return Fast(policy, list(weights.values()), args) if args.compile or args.cudagraphs else agent.act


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
    return any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def count_cores() -> int:
    """This rank's share of the cores that the process may use."""
    return max(1, len(usable_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def fit_to_machine(args: Args, device: torch.device) -> Args:
    """The flags as this rank works by them: its share of the envs, and only what its machine can do."""
    ranks = world_size()
    require(args, "num_envs", lambda x: x % ranks == 0, f"a multiple of the {ranks} ranks")
    local = dataclasses.replace(args, num_envs=args.num_envs // ranks)
    require(args, "num_minibatches", lambda x: 2 * x <= local.batch_size, "at most half of a rank's samples")
    require(args, "num_workers", lambda x: x >= 1, "1 or more")
    compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    for name, possible, reason in (
        ("compile", compiler, "there is no C++ compiler (install g++, or set CXX), so this run is eager and slower"),
        ("cudagraphs", device.type == "cuda", "there is no GPU in use"),
        ("bf16", has_bf16(device), "this hardware has no bfloat16, so the run is in float32"),
    ):
        if getattr(args, name) and not possible:
            warnings.warn(f"--{name} is off: {reason}.", stacklevel=1)
            setattr(local, name, False)
    single = args.env_backend == "maniskill" and device.type == "cpu"  # batched envs use the cores in their own way
    single |= args.env_backend == "gymnasium" and find_spec(args.env_id).vector_entry_point is None
    local.num_workers = min(args.num_workers or (count_cores() if single else 1), local.num_envs)
    return local


def share_out(args: Args) -> list[int]:
    """How many envs each process steps, this one first."""
    return [len(share) for share in torch.arange(args.num_envs).tensor_split(args.num_workers or 1)]


def work(pipe: Any, policy: Agent, args: Args, num_envs: int, seed: int) -> None:
    """A worker's life: noise in, a whole rollout out. Meeting the others at every step would cost all that it gains."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the trainer decides when to stop, and then ends us
    trainer: Any = torch.multiprocessing.parent_process()
    threading.Thread(target=lambda: (trainer.join(), os._exit(1)), daemon=True).start()  # even if it is killed
    torch.set_num_threads(1)
    seed_everything(seed)
    act = fast_act(policy, args)
    with contextlib.closing(make_envs(args, num_envs)) as envs:
        envs.reset(seed)
        with torch.no_grad():  # compile the policy now, while the trainer compiles the update
            act(envs.obs.cpu(), torch.zeros(num_envs, len(policy.log_std)))
        while (noise := pipe.recv()) is not None:
            pipe.send([x.cpu().numpy() for x in collect_rollout(policy, envs, torch.from_numpy(noise), act)])


class Workers(contextlib.AbstractContextManager):
    """Collects rollouts: the first share of the envs here, and the others in worker processes."""

    def __init__(self, agent: Agent, envs: Envs, args: Args, seed: int) -> None:
        envs.reset(seed)
        self.agent, self.envs, self.shares = agent, envs, share_out(args)
        self.policy = copy.deepcopy(agent).to(envs.obs.device if len(self.shares) == 1 else "cpu")  # beside the envs
        if len(self.shares) > 1:
            self.policy.share_memory()
        self.act = fast_act(self.policy, args)
        can_fork = sys.platform == "linux" and args.env_backend == "gymnasium" and not torch.cuda.is_initialized()
        context: Any = torch.multiprocessing.get_context("fork" if can_fork else "spawn")
        self.pipes, self.processes = [], []
        for first, share in zip(itertools.accumulate(self.shares), self.shares[1:], strict=False):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=work, args=(theirs, self.policy, args, share, seed + first)))
            self.processes[-1].start()
            theirs.close()  # so that the pipe breaks when the worker dies
        # Linux wakes a process on the core of the one that wrote to it, and there they would take turns.
        one_each = sys.platform == "linux" and len(self.shares) == len(usable_cores())
        self.cores = sorted(usable_cores()) if one_each else []
        for process, core in zip(self.processes, self.cores[1:], strict=False):
            os.sched_setaffinity(process.pid, [core])

    def collect_rollout(self, noise: Tensor) -> Rollout:
        self.policy.load_state_dict(self.agent.state_dict())
        ours, *theirs = (x.contiguous() for x in noise.to(self.policy.log_std.device).split(self.shares, dim=1))
        with self.on_one_core() if self.pipes else contextlib.nullcontext():
            with self.watching():
                for pipe, share in zip(self.pipes, theirs, strict=True):
                    pipe.send(share.numpy())
            parts: list[Any] = [collect_rollout(self.policy, self.envs, ours, self.act)]
        with self.watching():
            parts += [map(torch.from_numpy, pipe.recv()) for pipe in self.pipes]
        columns = (torch.cat(xs, dim=1) if self.pipes else xs[0] for xs in zip(*parts, strict=True))
        return Rollout(*(x.to(noise.device) for x in columns))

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
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            if error is None:  # it is idle: let it close its envs
                with contextlib.suppress(OSError):
                    pipe.send(None)
                process.join(2)
            process.kill()
            process.join()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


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
        yield dist.get_rank() if world_size() > 1 else 0


# ------------------------------------------------- Loss and update --------------------------------------------------


def gaussian_kl(mean_old: Tensor, log_std_old: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The exact KL(old, new) of diagonal Gaussians, summed over the last dimension."""
    log_var_ratio = 2 * (log_std_old - log_std)
    return 0.5 * (log_var_ratio.expm1() - log_var_ratio + ((mean - mean_old) * (-log_std).exp()).square()).sum(-1)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch, and scalars to log under losses/."""
    mean, values = agent.actor(batch.actor_obs), agent.critic(batch.critic_obs).squeeze(-1)
    log_ratio = gaussian_log_prob(batch.actions, mean, agent.log_std) - batch.log_probs
    ratio = log_ratio.exp()

    advantages = batch.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(advantages * ratio, advantages * clipped_ratio).mean()

    value_error = (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        value_error = torch.max(value_error, (clipped_values - batch.returns).square())
    value_loss = 0.5 * value_error.mean()

    entropy = (agent.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    # Far outside the bounds every sample clips to the same action, and nothing else would bring the mean back.
    bound_loss = (agent.bounded * (mean.abs() - 1).relu().square()).sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy + args.bound_coef * bound_loss

    with torch.no_grad():
        return loss, {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.detach(),
            "bound_loss": bound_loss.detach(),
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "old_approx_kl": -log_ratio.mean(),
            "mean_kl_divergence": gaussian_kl(batch.means, batch.log_stds, mean, agent.log_std).mean(),
            "clipfrac": (ratio != clipped_ratio).float().mean(),
        }


def adapt_lr(lr: float, kl: float, desired_kl: float, stopped_at: float | None = None) -> float:
    """`stopped_at` is the share of the update that was done when --target-kl stopped it.

    A stop caps the KL that we see, so an early one counts as too high and no stopped update raises the rate.
    """
    if kl > 2 * desired_kl or (stopped_at is not None and stopped_at < 0.5):
        lr /= 1.5
    elif kl < desired_kl / 2 and stopped_at is None:
        lr *= 1.5
    return min(max(lr, 1e-5), 1e-2)


def parameter_groups(agent: Agent) -> list[dict[str, Any]]:
    """The actor's weights and the critic's, which learn at different rates."""
    actor = [weight for name, weight in agent.named_parameters() if not name.startswith("critic.")]
    return [{"params": actor}, {"params": list(agent.critic.parameters())}]


def lr_scales(agent: Agent, args: Args) -> dict[Tensor, float]:
    """The fraction of the actor's rate at which each of its weight matrices learns.

    Adam moves all weights about equally far, so a layer's output moves in proportion to its inputs. At one rate for
    all, a wide or a sharply narrowing layer uses up the update's KL and leaves the others little. 64 and 3 are tuned.
    """
    scales: dict[Tensor, float] = {}
    for weight in agent.actor.parameters():
        if args.scale_lr and weight.ndim == 2:
            outputs, inputs = weight.shape
            scales[weight] = min(inputs, 64, 3 * outputs) / inputs
    return scales


def schedule_lr(optimizer: Any, last: dict[str, float], global_step: int, args: Args) -> None:
    """Set the next update's learning rates. The KL says nothing about the critic, so only the actor's follows it."""
    left = 1 - global_step / (args.total_timesteps // args.batch_size * args.batch_size) if args.anneal_lr else 1
    actor, critic = optimizer.param_groups
    critic["lr"] = args.learning_rate * left
    if args.desired_kl is None:
        actor["lr"] = critic["lr"]
    elif last:
        stopped_at = last["update/epochs"] / args.update_epochs if last["update/early_stopped"] else None
        actor["lr"] = adapt_lr(actor["lr"], last["update/last_kl"], args.desired_kl * left, stopped_at)


def blank_batch(agent: Agent, args: Args) -> Batch:
    """A batch of the right shapes, so that the update can be compiled before there is any data."""
    sizes = (len(agent.layout.keys),), (len(agent.log_std),), ()
    obs, actions, zeros = (agent.log_std.new_zeros(args.num_steps, args.num_envs, *size) for size in sizes)
    rollout = Rollout(obs, actions, actions, actions, obs, zeros, zeros.bool(), zeros.bool(), zeros)
    return make_batch(agent, rollout, zeros, args)


class FlatAdam:
    """Gather, loss, gradient, KL test, clipping and Adam as one graph over one flat vector of all the weights.

    A small PPO step is nearly all overhead, so this is several times faster. It saves and loads as torch.optim.Adam.
    """

    def __init__(self, agent: Agent, args: Args) -> None:
        self.agent, self.args = agent, args
        self.param_groups: list[Any] = [group | {"lr": args.learning_rate} for group in parameter_groups(agent)]
        names = {weight: name for name, weight in agent.named_parameters()}
        parameters = [weight for group in self.param_groups for weight in group["params"]]
        self.shapes = {names[weight]: weight.shape for weight in parameters}
        self.weights = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(self.weights, parameters)  # they are views of the vector from here on
        self.mean, self.square, self.lr = (torch.zeros_like(self.weights) for _ in range(3))
        scales = lr_scales(agent, args)
        self.scales = torch.cat([torch.full_like(weight, scales.get(weight, 1)).flatten() for weight in parameters])
        self.count = self.weights.new_zeros(())
        self.batch: list[Tensor] = []

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([shape.numel() for shape in self.shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def gradient(self, vector: Tensor, *batch_and_indices: Tensor) -> tuple[Tensor]:
        """The gradient with the metrics behind it, so that ranks average both in one message."""
        *batch, indices = batch_and_indices
        weights = {name: x.detach().requires_grad_() for name, x in self.unflatten(vector).items()}
        minibatch = Batch(*(x[indices] for x in batch))
        with torch.enable_grad():
            loss, metrics = call_with(self.agent, weights, ppo_loss, self.agent, minibatch, self.args)
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        self.names = list(metrics)
        return (torch.cat([x.detach().flatten() for x in (*gradients, *metrics.values())]),)

    def adam(
        self, weights: Tensor, mean: Tensor, square: Tensor, count: Tensor, lr: Tensor, x: Tensor
    ) -> tuple[Tensor]:
        """A graph cannot branch, so a step that must not be taken is computed and then not kept."""
        gradient, metrics = x[: len(weights)], x[len(weights) :]
        stop = metrics[self.names.index("approx_kl")] > (self.args.target_kl or math.inf)
        norm = gradient.norm()
        keep = norm.isfinite() & ~stop
        gradient = gradient * (self.args.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        count += keep
        mean.copy_(torch.where(keep, mean.lerp(gradient, 1 - 0.9), mean))
        square.copy_(torch.where(keep, square.lerp(gradient.square(), 1 - 0.999), square))
        unbias = 1 - torch.stack([0.9**count, 0.999**count])
        step = lr / unbias[0] * mean / ((square / unbias[1]).sqrt() + 1e-5)
        weights.copy_(torch.where(keep, weights - step, weights))
        return (torch.cat([metrics, norm[None], stop[None].float()]),)

    def prepare(self, batch: Batch) -> None:
        """Put the batch and the learning rates where the graphs read them. The first call builds the graphs."""
        sizes = [sum(map(torch.numel, group["params"])) for group in self.param_groups]
        for rates, group in zip(self.lr.split(sizes), self.param_groups, strict=True):
            rates.fill_(group["lr"])
        self.lr *= self.scales
        if self.batch:
            torch._foreach_copy_(self.batch, list(batch))
            return
        self.batch = [x.clone(memory_format=torch.contiguous_format) for x in batch]
        state = [self.weights, self.mean, self.square, self.count, self.lr]

        def minibatch_step(*xs: Tensor) -> tuple[Tensor]:
            weights, mean, square, count, lr, *batch_and_indices = xs
            return self.adam(weights, mean, square, count, lr, *self.gradient(weights, *batch_and_indices))

        if world_size() == 1:
            self.graphs = [Fast(minibatch_step, state + self.batch, self.args)]
        else:  # two halves, with the ranks' average between them
            self.graphs = [Fast(self.gradient, state[:1] + self.batch, self.args), Fast(self.adam, state, self.args)]
        for indices in torch.arange(len(batch.actions), device=self.lr.device).tensor_split(self.args.num_minibatches):
            self.graphs[0].prepare(indices.clone())

    def step(self, indices: Tensor) -> tuple[dict[str, float], bool]:
        """Learn from one minibatch, unless its KL is over the target. Returns its metrics, and whether it was."""
        (result,) = self.graphs[0](indices)
        if world_size() > 1:
            (result,) = self.graphs[1](average(result))
        *values, norm, stop = result.tolist()
        return dict(zip(self.names, values, strict=True)) | ({} if stop else {"grad_norm": norm}), bool(stop)

    def state_dict(self) -> dict[str, Any]:
        averages = zip(self.unflatten(self.mean).values(), self.unflatten(self.square).values(), strict=True)
        state = [{"step": self.count.clone(), "exp_avg": m.clone(), "exp_avg_sq": s.clone()} for m, s in averages]
        numbers, options = itertools.count(), dict(betas=(0.9, 0.999), eps=1e-5, weight_decay=0, fused=True)
        groups = [group | options | {"params": [next(numbers) for _ in group["params"]]} for group in self.param_groups]
        return {"state": dict(enumerate(state)), "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            ours["lr"] = theirs["lr"]
        if state := [saved["state"][i] for i in sorted(saved["state"])]:
            self.mean.copy_(torch.cat([each["exp_avg"].flatten() for each in state]))
            self.square.copy_(torch.cat([each["exp_avg_sq"].flatten() for each in state]))
            self.count.copy_(state[0]["step"])


def update(agent: Agent, optimizer: FlatAdam, batch: Batch, args: Args) -> dict[str, float]:
    """Epochs of minibatch steps, until they run out or the policy has moved too far."""
    optimizer.prepare(batch)
    measured = []
    for _ in range(args.update_epochs):
        order = torch.randperm(len(batch.actions), device=batch.actions.device)
        for indices in order.tensor_split(args.num_minibatches):
            metrics, over_target = optimizer.step(indices)
            measured.append(metrics)
            if over_target:
                break  # the graph has left that step out
        else:
            continue
        break
    agent.log_std.data.clamp_(math.log(MIN_STD), math.log(MAX_STD))
    return update_metrics(measured, batch, args)


def update_metrics(measured: list[dict[str, float]], batch: Batch, args: Args) -> dict[str, float]:
    """Average what the minibatches measured. One without a gradient norm is the one that stopped the update."""
    metrics = {}
    for name in measured[0]:
        finite = [row[name] for row in measured if math.isfinite(row.get(name, math.nan))]
        metrics[f"losses/{name}"] = sum(finite) / len(finite) if finite else math.nan
    norms = [row["grad_norm"] for row in measured if "grad_norm" in row]
    steps = sum(map(math.isfinite, norms))
    metrics |= {
        "losses/explained_variance": (1 - (batch.returns - batch.values).var() / batch.returns.var()).item(),
        "update/epochs": len(norms) / args.num_minibatches,
        "update/optimizer_steps": steps,
        "update/rejected_steps": len(norms) - steps,
        "update/early_stopped": len(measured) - len(norms),
        "update/last_kl": measured[-1]["mean_kl_divergence"],
    }
    if metrics["update/early_stopped"]:
        metrics["update/stop_epoch"], metrics["update/stop_minibatch"] = divmod(len(norms), args.num_minibatches)
        metrics["update/stop_kl"] = measured[-1]["approx_kl"]
    return metrics


# --------------------------------------- Evaluation, checkpoints and logging ----------------------------------------

FORMAT_VERSION = 1
MAX_CHECKPOINT_BYTES = 8 * 2**30
MAX_EVAL_STEPS = 10_000  # an evaluation episode is cut here, unless the env declares a time limit
VIDEO_SECONDS, VIDEO_FPS = 10, 20  # at most
NETWORK_FLAGS = ("hidden_sizes", "activation", "norm_obs")  # the weights mean nothing under other values
RUN_FLAGS = ("env_id", "env_backend", "env_kwargs", "seed", "actor_obs", "critic_obs", "norm_reward")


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


@torch.no_grad()
def evaluate(agent: Agent, args: Args) -> dict[str, float]:
    """Play the mean action. Each env counts its first episode alone: the first N to end would favour short ones."""
    agent, results = copy.deepcopy(agent).eval(), []
    rounds = math.ceil(args.eval_episodes / args.num_envs)
    with own_envs(args, math.ceil(args.eval_episodes / rounds)) as envs:
        for i in range(rounds):
            envs.reset(derive_seed(args.seed, 2, i))
            playing, totals = torch.ones(envs.num_envs, dtype=torch.bool), torch.zeros(envs.num_envs, 3).double()
            totals[:, 2] = math.nan  # return, length, success
            for _ in range(time_limit(envs)):
                actions = agent(envs.layout.select(envs.obs, "actor").to(agent.log_std.device))
                step = Step(*(x.cpu() for x in envs.step(actions)))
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


@torch.no_grad()
def film(agent: Agent, args: Args, seconds: float = VIDEO_SECONDS) -> bytes:
    """The start of the first evaluation episode as an mp4, small and without effects: software rendering is slow."""
    agent = copy.deepcopy(agent).eval()
    with own_envs(args, 1, render_mode="rgb_array") as envs:
        env = envs.env.unwrapped
        if renderer := getattr(env, "mujoco_renderer", None):
            renderer.width, renderer.height = min(renderer.width, 320), min(renderer.height, 240)
            env.model.vis.quality.offsamples = env.model.light_castshadow[:] = env.model.mat_reflectance[:] = 0
        fps = env.metadata.get("render_fps") or VIDEO_FPS
        stride, frames = math.ceil(fps / VIDEO_FPS), []
        envs.reset(derive_seed(args.seed, 2, 0))
        for t in range(max(1, int(seconds * fps))):
            if t % stride == 0:
                frame = env.render()  # ManiSkill's is a batch of one, on the GPU if there is one
                frames.append(np.array(frame.squeeze(0).cpu() if isinstance(frame, Tensor) else frame))
            step = envs.step(agent(envs.layout.select(envs.obs, "actor").to(agent.log_std.device)))
            if step.terminated | step.truncated:
                break
    imwrite = importlib.import_module("imageio.v3").imwrite
    return imwrite("<bytes>", frames, extension=".mp4", plugin="FFMPEG", fps=fps / stride, macro_block_size=2)


def export_onnx(agent: Agent, path: str | Path) -> None:
    """One file from raw actor observations to the env's actions, with the observation's layout in its metadata."""
    policy, example = copy.deepcopy(agent).cpu().eval(), torch.zeros(2, len(agent.actor_norm.mean))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            policy,
            (example,),
            input_names=["obs"],
            output_names=["actions"],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    layout = [{"key": key, "size": size} for key, size in agent.layout.groups["actor"].items()]
    program.model.metadata_props["obs_layout"] = json.dumps(layout)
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
    torch.save(checkpoint, buffer := io.BytesIO())
    write_file(Path(path), buffer.getvalue())


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read plain data only: nothing in the file can run."""
    foreign = UserError(f"{path} is not a checkpoint of these scripts. Use a run's latest.pt or best.pt.")
    try:
        with open(path, "rb") as file:
            if not b"PK".startswith(file.read(2)):
                raise foreign
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_CHECKPOINT_BYTES:
                raise UserError(f"{path} holds more than the {MAX_CHECKPOINT_BYTES >> 30} GB that a checkpoint may.")
            if archive.testzip():  # torch.load does not look at the checksums
                raise zipfile.BadZipFile
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Name a run's .pt file.") from None
    except UserError:
        raise
    except Exception:
        raise UserError(f"{path} is cut off or damaged. Copy it again, or use another of that run.") from None
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["format_version"] <= FORMAT_VERSION and {"args", "spaces", "agent"} <= checkpoint.keys():
            checkpoint["args"].setdefault("scale_lr", False)  # a file without the flag was trained without it
            return checkpoint
        version = checkpoint["format_version"]
    except Exception:
        raise foreign from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format {version}. This script reads up to {FORMAT_VERSION}: upgrade it.")
    raise foreign


def spaces_of(agent: Agent) -> dict[str, Any]:
    groups = agent.layout.groups
    return {
        "actor observations": groups["actor"],
        "critic observations": groups["critic"],
        "actions": agent.action_shape,
    }


def refuse_changes(args: Args, saved: dict[str, Any], names: Sequence[str], source: Any, fix: str) -> None:
    for name in names:
        if name in saved and (value := getattr(args, name, saved[name])) != saved[name]:
            raise UserError(f"{source} was made with {flag(name, saved[name])}, not {flag(name, value)}. {fix}")


def restore(parts: dict[str, Any], checkpoint: dict[str, Any], args: Args, source: Any) -> None:
    """Load the parts (agent, optimizer, ...) that the checkpoint has, if they are for this env and this network."""
    refuse_changes(args, checkpoint["args"], NETWORK_FLAGS, source, "Keep that value, or train from scratch.")
    for name, size in spaces_of(parts["agent"]).items():
        if (saved := checkpoint["spaces"].get(name)) != size:
            raise UserError(f"{source} is for {name} of size {saved}, but --env-id {args.env_id} has {size}.")
    for name, part in parts.items():
        try:
            if name in checkpoint:
                part.load_state_dict(checkpoint[name])
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"The {name} in {source} does not fit this script's: {error}") from None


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
    """Holds back SIGTERM and Ctrl-C while the learner is half updated, and lets them through inside `allowed`."""

    received, open = 0, False

    def __enter__(self) -> "Interrupts":
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self.before = {number: signal.signal(number, self.handle) for number in signals}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def handle(self, number: int, _: object) -> None:
        self.received = number
        if self.open:
            self.open = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self.open = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self.open = False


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
        pause, total = 0.2 if sys.stderr.isatty() else 30, args.total_timesteps
        self.bar = tqdm(total=total, initial=global_step, unit="step", unit_scale=True, mininterval=pause, miniters=1)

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
        self.bar.close()
        self.events.close()
        with contextlib.suppress(Exception):  # there is no W&B run, or it has failed: the results are on disk
            self.wandb.finish(exit_code=int(failed))


class Run:
    """A run's folder and counters: resumes on entry; then logs, evaluates and saves; says how it ended on exit."""

    def __init__(self, args: Args, parts: dict[str, Any], interrupts: Interrupts) -> None:
        self.args, self.parts, self.agent, self.interrupts = args, parts, parts["agent"], interrupts
        self.global_step = self.num_updates = self.first_step = self.bad_updates = 0
        self.best_return, self.started, self.filming = -math.inf, time.perf_counter(), 0.0
        self.metrics: dict[str, float] = {}  # the last value of each tag
        self.eval: dict[str, float] | None = None
        self.run_id, self.already_finished = uuid.uuid4().hex[:12], False

    def __enter__(self) -> "Run":
        args = self.args
        if args.checkpoint and args.run_dir and Path(args.run_dir).resolve() == Path(args.checkpoint).resolve().parent:
            raise UserError(f"--run-dir {args.run_dir} holds --checkpoint. Name another, or drop --checkpoint.")
        if args.checkpoint and starting_point(args) == Path(args.checkpoint):
            self.load(load_checkpoint(args.checkpoint), args.checkpoint)
            self.first_step = self.global_step
            more = f"an update more than the checkpoint's {self.global_step} steps (or add --evaluate)"
            require(args, "total_timesteps", lambda _: self.has_budget, more)
        self.folder = Path(args.run_dir) if args.run_dir else new_run_dir(args)
        with writing(self.folder), contextlib.ExitStack() as on_error:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = filelock.FileLock(self.folder / ".lock")  # the system frees it when its process dies
            try:
                on_error.enter_context(self.lock.acquire(timeout=1))
            except filelock.Timeout:
                raise UserError(f"--run-dir {self.folder} is in use by another process. Name another.") from None
            self.resume()
            if self.already_finished:
                hint = " Raise --total-timesteps to go on." if (self.folder / "latest.pt").exists() else ""
                print(f"The run in {self.folder} is finished.{hint}")
            else:
                self.begin()
            on_error.pop_all()
        return self

    @property
    def has_budget(self) -> bool:
        return not self.already_finished and self.global_step + self.args.batch_size <= self.args.total_timesteps

    def load(self, checkpoint: dict[str, Any], source: Any) -> None:
        restore(self.parts, checkpoint, self.args, source)
        set_rng_states(checkpoint["rng"])
        self.global_step, self.num_updates = checkpoint["global_step"], checkpoint["num_updates"]
        if self.args.seed != checkpoint["args"]["seed"]:  # starting values give way to saved ones, unless changed
            seed_everything(self.args.seed)
        if self.args.learning_rate != checkpoint["args"]["learning_rate"]:
            self.parts["optimizer"].param_groups[0]["lr"] = self.args.learning_rate
        if self.args.init_std != checkpoint["args"]["init_std"]:
            self.agent.log_std.data.fill_(math.log(self.args.init_std))

    def resume(self) -> None:
        args, latest, self.summary = self.args, self.folder / "latest.pt", {}
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            self.summary = dict(json.loads((self.folder / "summary.json").read_bytes()))
        self.run_id, finished = self.summary.get("run_id", self.run_id), self.summary.get("status") == "finished"
        if not latest.exists():
            if finished and not args.export and self.summary["global_step"] + args.batch_size > args.total_timesteps:
                flags = self.summary["args"].items()  # it ran with --no-save-model, so these have been through JSON
                self.compare_flags({name: tuple(x) if isinstance(x, list) else x for name, x in flags})
                self.already_finished = True
            elif finished or (self.folder / "best.pt").exists():
                raise UserError(f"--run-dir {self.folder} holds a run, but no latest.pt to resume. Name another.")
            return
        checkpoint = load_checkpoint(latest)
        if "motion_prior" in checkpoint.keys() - self.parts.keys():
            raise UserError(f"The run in {self.folder} is ppo_amp.py's. Resume it with that, or use a new --run-dir.")
        self.compare_flags(checkpoint["args"])
        self.load(checkpoint, latest)
        self.run_id, self.first_step, self.best_return, self.metrics, self.eval = (
            checkpoint["run"][name] for name in ("run_id", "first_step", "best_return", "train", "eval")
        )
        self.started -= checkpoint["run"]["elapsed_s"]
        self.already_finished = finished and not self.has_budget
        if not self.already_finished:
            print(f"Resuming at step {self.global_step}, update {self.num_updates}")

    def compare_flags(self, saved: dict[str, Any]) -> None:
        """Refuse the changes that would make this another run, and print the others."""
        fixed = RUN_FLAGS + NETWORK_FLAGS + (("checkpoint",) if self.args.checkpoint else ())
        refuse_changes(self.args, saved, fixed, f"The run in {self.folder}", "Use a new --run-dir.")
        if (backend := saved.get("env_backend", "gymnasium")) != getattr(self.args, "env_backend", "gymnasium"):
            raise UserError(f"The run in {self.folder} needs ppo_fast.py --env-backend {backend}, or a new --run-dir.")
        for name, before in saved.items():
            if name != "run_dir" and (value := getattr(self.args, name, before)) != before:
                print(f"Changed: {flag(name, before)} is now {flag(name, value)}")

    def begin(self) -> None:
        spaces = (f"{name}: {size}" for name, size in spaces_of(self.agent).items())
        print(f"Run folder: {self.folder}", *spaces, sep="\n", flush=True)
        source, copied = Path(__file__).read_bytes(), self.folder / Path(__file__).name
        if copied.exists() and copied.read_bytes() != source:  # edited since the run began: keep both
            copied = copied.with_stem(f"{copied.stem}_from_step_{self.global_step}")
        write_file(copied, source)
        self.first_update = self.num_updates
        with self.interrupts.allowed():  # W&B may wait for a login or for the network
            self.logger = Logger(self.args, self.folder, self.run_id, self.global_step)
        self.write_summary("running")

    def record(self, metrics: dict[str, float]) -> None:
        """Count an update and log it; evaluate and save if it is time."""
        args = self.args
        self.global_step, self.num_updates = self.global_step + args.batch_size, self.num_updates + 1
        metrics["charts/learning_rate"] = self.parts["optimizer"].param_groups[0]["lr"]
        metrics["charts/action_std"] = self.agent.log_std.exp().mean().item()
        metrics["charts/SPS"] = (self.global_step - self.first_step) / (time.perf_counter() - self.started)
        self.log(metrics)
        mostly_rejected = metrics["update/rejected_steps"] > metrics["update/optimizer_steps"]
        self.bad_updates = self.bad_updates + 1 if mostly_rejected else 0
        if self.bad_updates >= 5:
            culprits = [tag for tag, value in metrics.items() if not math.isfinite(value)] or ["losses/grad_norm"]
            raise UserError(
                f"Gradients were not finite for {self.bad_updates} updates in a row, nor {', '.join(culprits)}. "
                "Check the loss and the size of observations and rewards, or lower --learning-rate."
            )
        if args.eval_interval and self.num_updates % args.eval_interval == 0 and self.has_budget:
            self.evaluate()
        if args.save_interval and self.num_updates % args.save_interval == 0:
            kept = [f"update_{self.num_updates}.pt"] if args.keep_checkpoints else []
            self.save(*kept)

    def log(self, metrics: dict[str, float]) -> None:
        self.metrics |= metrics
        self.logger.log(metrics, self.global_step)

    def evaluate(self) -> None:
        with self.interrupts.allowed():
            result = evaluate(self.agent, self.args) if self.args.eval_episodes else None
            began = time.perf_counter()  # until the closing one, videos get a twentieth of the time
            if self.args.capture_video and (not self.has_budget or self.filming < (began - self.started) / 20):
                write_file(path := self.folder / "videos" / f"step_{self.global_step}.mp4", film(self.agent, self.args))
                self.logger.log_video(path, self.global_step)
                self.filming += time.perf_counter() - began
        if result:
            self.eval = result
            self.log({f"eval/{name}": value for name, value in result.items() if name != "episodes"})
            if result.get("episodic_return", -math.inf) > self.best_return:
                self.save()  # so that no kill leaves best.pt alone, or latest.pt with a best that is not on disk
                self.best_return = result["episodic_return"]
                self.save("best.pt")

    def progress(self) -> dict[str, Any]:
        elapsed = time.perf_counter() - self.started
        sps = (self.global_step - self.first_step) / elapsed
        return {"run_id": self.run_id, "elapsed_s": elapsed, "sps": sps, "train": self.metrics, "eval": self.eval}

    def save(self, *also: str) -> None:
        if self.args.save_model:
            checkpoint = {name: part.state_dict() for name, part in self.parts.items()} | {
                "format_version": FORMAT_VERSION,
                "args": vars(self.args),
                "spaces": spaces_of(self.agent),
                "global_step": self.global_step,
                "num_updates": self.num_updates,
                "rng": rng_states(),
                "run": self.progress() | {"first_step": self.first_step, "best_return": self.best_return},
            }
            for name in (*also, "latest.pt"):
                save_checkpoint(self.folder / name, checkpoint)
        self.write_summary("running")

    def write_summary(self, status: str) -> None:
        versions = {"python": sys.version.split()[0]}
        for package in ("torch", "gymnasium", "numpy", "mujoco"):
            if package in sys.modules:
                versions[package] = str(sys.modules[package].__version__)
        counters = {"status": status, "global_step": self.global_step, "num_updates": self.num_updates}
        self.summary = counters | self.progress() | {"args": vars(self.args), "versions": versions}
        write_file(self.folder / "summary.json", strict_json(self.summary, indent=2).encode())

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.lock.release)
            if not self.already_finished:
                status = "failed"
                try:
                    status = self.end(error)
                finally:
                    self.logger.close(failed=status == "failed")
                    try:
                        self.write_summary(status)
                    except UserError:
                        if status != "failed":  # do not hide the first error
                            raise
                if status == "interrupted":
                    print(f"Interrupted at step {self.global_step}. To go on, add: --run-dir {self.folder}")
                    sys.exit(128 + (self.interrupts.received or signal.SIGINT))

    def end(self, error: BaseException | None) -> str:
        if error is not None and not isinstance(error, KeyboardInterrupt):
            return "failed"
        if self.num_updates > self.first_update:
            self.save()
        if error is None:
            with contextlib.suppress(KeyboardInterrupt):
                self.evaluate()
                self.save()
                return "finished"
        return "interrupted"


class Follower(Run):
    """The run as the other ranks see it: they count along, while rank 0 logs, evaluates and saves."""

    def __enter__(self) -> "Follower":
        return self

    def record(self, metrics: dict[str, float]) -> None:
        self.global_step, self.metrics = self.global_step + self.args.batch_size, metrics

    def __exit__(self, *_: object) -> None:
        self.summary = {}


def follow_rank_0(run: Run, rank: int) -> None:
    """Start every rank from rank 0's state, which only it need be able to read, with random numbers of its own."""
    counters = {name: getattr(run, name) for name in ("global_step", "num_updates", "metrics", "already_finished")}
    parts = {name: part.state_dict() for name, part in run.parts.items()}
    try:
        counters, parts = gather(tree_map_only(Tensor, Tensor.cpu, (counters, parts)))[0]
    except RuntimeError as error:
        raise UserError(f"Another rank stopped before training: see its message. ({error})") from None
    vars(run).update(counters)
    for name, part in run.parts.items():
        part.load_state_dict(parts[name])
    seed_everything(derive_seed(run.args.seed, 3, run.num_updates, rank))


class SharedInterrupts(Interrupts):
    """Ranks must stop together or wait for one another for ever, so they stop only where they compare notes."""

    def allowed(self) -> Any:
        return contextlib.nullcontext()


def evaluate_checkpoint(args: Args, device: torch.device) -> dict[str, Any]:
    checkpoint = load_checkpoint(str(args.checkpoint))
    with own_envs(args, 1) as envs:
        agent = Agent(envs.layout, envs.action_space, args).to(device)
    restore({"agent": agent}, checkpoint, args, args.checkpoint)
    check_outputs(agent, args)
    if args.capture_video:
        folder = Path(args.run_dir or Path(str(args.checkpoint)).parent)
        write_file(path := folder / "videos" / f"evaluate_{time.time_ns()}.mp4", film(agent, args))
        print(f"Video: {path}")
    if args.export:
        export_onnx(agent, args.export)
    return {"eval": evaluate(agent, args) if args.eval_episodes else {"episodes": 0}}


# ----------------------------------------------------- Training -----------------------------------------------------


def train(args: Args) -> dict[str, Any]:
    """Train, or go on training, and return what summary.json holds (on rank 0)."""
    check_args(args)
    device = set_up_torch(args)
    with contextlib.ExitStack() as stack:
        rank = stack.enter_context(join_ranks(device))
        local = fit_to_machine(args, device)
        envs = stack.enter_context(contextlib.closing(make_envs(local, share_out(local)[0])))
        agent = Agent(envs.layout, envs.action_space, args).to(device)
        if local.bf16:
            use_bf16(agent)
        optimizer = FlatAdam(agent, local)
        scale_rewards, episodes = RewardScaler(args.gamma, args.norm_reward).to(device), Episodes()
        if rank == 0:
            check_outputs(agent, args)
        parts = {"agent": agent, "optimizer": optimizer, "reward_scaler": scale_rewards}
        interrupts = stack.enter_context(Interrupts() if world_size() == 1 else SharedInterrupts())
        run = stack.enter_context((Follower if rank else Run)(args, parts, interrupts))
        if world_size() > 1:
            follow_rank_0(run, rank)

        with Workers(agent, envs, local, derive_seed(args.seed, 0, run.num_updates) + rank * local.num_envs) as workers:
            with interrupts.allowed():  # a first compile is too long to keep Ctrl-C waiting
                optimizer.prepare(blank_batch(agent, local))
            while run.has_budget:
                began = time.perf_counter()
                with interrupts.allowed():
                    rollout = workers.collect_rollout(draw_noise(agent, args.num_steps, local.num_envs))
                check_finite(rollout, envs.layout, run.global_step)
                finished, signals = zip(*gather((episodes.finished(rollout).cpu(), interrupts.received)), strict=True)
                if any(signals):
                    raise KeyboardInterrupt
                metrics = episode_means(torch.cat(finished))
                rewards = scale_rewards(rollout.rewards, rollout.done)
                if agent.actor_norm.count == 0:  # the very first rollout only primes the normalizers
                    agent.update_normalizers(rollout.obs)
                    continue

                collected = time.perf_counter()
                schedule_lr(optimizer, run.metrics, run.global_step, args)
                metrics |= update(agent, optimizer, make_batch(agent, rollout, rewards, args), args)
                agent.update_normalizers(rollout.obs)  # only now, so that the update's first ratio was 1
                metrics |= {"time/rollout": collected - began, "time/update": time.perf_counter() - collected}
                run.record(metrics)
    if args.export and rank == 0:
        export_onnx(agent, args.export)
    return run.summary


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


if __name__ == "__main__":
    main()
