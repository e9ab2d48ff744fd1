"""The values that each flag may have, and the flags that must go together. One that a script lacks is passed over."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppo_kit import memory, video
from ppo_kit.errors import KitError
from ppo_kit.registry import read_object

MAX_SAMPLES = 2**27
RANGES: dict[tuple[float, float], list[str]] = {
    (1, 2**20): ["num_envs", "num_steps", "update_epochs", "reuse", "num_workers"],
    (1, 2**14): ["hidden_sizes", "disc_hidden_sizes"],
    (0, 2**32 - 1): ["seed", "save_interval", "eval_interval", "eval_episodes"],
    (0, 1): ["gamma", "gae_lambda", "value_lambda", "style_weight", "motion_reset_prob", "stop_success"],
    (0, 10**9): ["learning_rate", "vf_coef", "bound_coef", "kl_coef", "adv_floor"]
    + ["disc_learning_rate", "disc_grad_penalty", "smooth_coef", "disc_steps"],
    (-(10**9), 10**9): ["ent_coef", "std_bonus"],
    (1e-12, math.inf): ["desired_kl", "target_kl", "clip_coef", "max_grad_norm"],
    (1e-4, 10): ["init_std", "max_std"],
    (1, 10**9): ["disc_replay_size", "motion_fps"],
    (1e-9, 10**9): ["motion_weights"],
    (2, 10**9): ["disc_batch_size"],
    (2, 100): ["disc_frames"],
}


def check_range(args: Any, name: str, low: float, high: float) -> None:
    value = getattr(args, name, None)
    if value is not None and not all(low <= x <= high for x in np.ravel(value)):
        typed = " ".join(map(str, value)) if isinstance(value, tuple) else value
        raise KitError(f"--{name.replace('_', '-')} {typed} will not do: it must be from {low:,} to {high:,}.")


def check(args: Any) -> None:
    for (low, high), names in RANGES.items():
        for name in names:
            check_range(args, name, low, high)
    check_range(args, "num_minibatches", 1, args.batch_size * args.num_rollouts // 2)
    check_range(args, "total_timesteps", args.batch_size, math.inf)
    read_object(args.env_kwargs, "--env-kwargs")
    read_object(args.env_wrappers, "--env-wrappers")
    is_export_bad = args.export and Path(args.export).is_dir()
    weights = () if args.evaluate else getattr(args, "motion_weights", ())  # then --motions chooses among its clips
    is_loaded = args.checkpoint or (args.run_dir and Path(args.run_dir, "latest.pt").exists())
    first_std = getattr(args, "init_std", 0) if not is_loaded or "init_std" in args.renew else 0
    for is_wrong, problem in (
        (args.batch_size * args.num_rollouts > MAX_SAMPLES, "--num-envs x --num-steps x --reuse may be 2^27 at most."),
        (first_std > getattr(args, "max_std", 10), f"--init-std {first_std} is above --max-std. Change either."),
        (weights and len(weights) != len(args.motions), "--motion-weights needs one number for each of --motions."),
        (args.watch and not (args.evaluate and args.eval_episodes), "--watch needs --evaluate, and --eval-episodes."),
        ({*args.renew} - {"init_std", "learning_rate"}, "--renew takes init_std and learning_rate."),
        (args.keep_checkpoints and not args.save_model, "--keep-checkpoints cannot go with --no-save-model."),
        (is_export_bad, f"--export {args.export} will not do: it must be a file name such as policy.onnx."),
    ):
        if is_wrong:
            raise KitError(problem)
    if not (args.cuda and torch.cuda.device_count()):  # a GPU's is looked at once it is in use
        memory.check(args)
    if args.capture_video:
        video.choose_renderer()  # now, as this comes before any env
