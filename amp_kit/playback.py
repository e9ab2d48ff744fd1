"""Plays a checkpoint's policy and keeps the body's poses, to score them or to save them as a clip."""

import contextlib
import math
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch

import ppo_amp
from amp_kit.envs import make_env
from amp_kit.errors import KitError, trainer_errors
from amp_kit.scoring import pose_error, swing

SETTLE_SECONDS = 1.0  # an episode starts at rest: this much of it is not yet a gait
MAX_SECONDS, MAX_EPISODES = 3600, 10_000


class Episode(NamedTuple):
    qpos: np.ndarray  # (T, nq), from the end of the first second, or all of an episode that is over by the second
    fell: bool


class Playback(NamedTuple):
    args: ppo_amp.Args
    model: mujoco.MjModel
    fps: float
    episodes: list[Episode]


@torch.no_grad()
def play(
    checkpoint: str, env_kwargs: str | None, episodes: int, seconds: float, seed: int, misses: list | None = None
) -> Playback:
    """The mean action, from the env's own start, until the env terminates or `seconds` are up.

    Where the env has info["velocity_error"], each episode's mean of it is added to `misses`.
    """
    if not (1 <= episodes <= MAX_EPISODES and 0 < seconds <= MAX_SECONDS and 0 <= seed < 2**32):
        raise KitError(f"give 1 to {MAX_EPISODES} --episodes, 0 to {MAX_SECONDS} --seconds and a --seed of 0 or more")
    args = ppo_amp.parse_args(["--checkpoint", checkpoint, *(["--env-kwargs", env_kwargs] if env_kwargs else [])])
    ppo_amp.check_args(args)
    ppo_amp.set_up_torch(args)
    with contextlib.closing(ppo_amp.make_single_envs(args, 1)) as envs:
        env, row = envs.envs[0], np.empty((1, len(envs.layout.keys)), np.float32)
        sim: Any = env.unwrapped
        if not isinstance(getattr(sim, "model", None), mujoco.MjModel):
            raise KitError(f"{checkpoint} is for {args.env_id}, which is not a MuJoCo environment")
        agent = ppo_amp.Agent(envs.layout, envs.action_space, args)
        ppo_amp.restore({"agent": agent}, saved := ppo_amp.load_checkpoint(checkpoint), args, checkpoint)
        ppo_amp._compare_deployment(saved, ppo_amp._deployment(envs, args), checkpoint)
        played, settle = [], round(SETTLE_SECONDS / sim.dt)
        for episode in range(episodes):
            obs, _ = env.reset(seed=ppo_amp.derive_seed(seed, episode))
            poses, errors, fell = [sim.data.qpos.copy()], [], False
            while not fell and len(poses) <= math.ceil(seconds / sim.dt - 1e-6):  # past the env's time limit, if asked
                envs.layout.write(row[0], obs)
                action = agent(envs.layout.select(torch.from_numpy(row), "actor"))[0].numpy()
                obs, _, fell, _, info = env.step(action.astype(envs.action_space.dtype))
                poses.append(sim.data.qpos.copy())
                errors += [info["velocity_error"]] if "velocity_error" in info else []
            first = settle if len(poses) > 2 * settle else 0
            played.append(Episode(np.array(poses[first:]), bool(fell)))
            if errors and misses is not None:
                misses.append(np.mean(errors[first:], axis=0))
        return Playback(args, sim.model, 1 / sim.dt, played)


def distance_travelled(model: mujoco.MjModel, qpos: np.ndarray) -> float:
    """Along the floor, by the root, from the first pose to the last."""
    data, places = mujoco.MjData(model), []
    for pose in qpos[[0, -1]]:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        places.append(data.xpos[ppo_amp.robot_root(model), :2].copy())
    return float(np.linalg.norm(places[1] - places[0]))


def score_playback(playback: Playback, motions: tuple[str, ...]) -> dict[str, float]:
    """Against `motions`, or else against the clips that the policy was trained on."""
    args, model, fps, episodes = playback
    clips = [ppo_amp.load_motion(path, model, 1 / fps) for path in motions or args.motions]
    if not clips:
        with contextlib.closing(make_env(args.env_id, args.env_kwargs)) as env, trainer_errors():
            clips = [ppo_amp.fit_qpos(*ppo_amp.default_motion(env), model, 1 / fps)]
    steps = [len(episode.qpos) - 1 for episode in episodes]
    return {
        "pose_error": float(np.average([pose_error(model, e.qpos, clips, fps) for e in episodes], weights=steps)),
        "speed": sum(distance_travelled(model, e.qpos) for e in episodes) * fps / sum(steps),
        "fall_rate": sum(e.fell for e in episodes) / len(episodes),
        "episodes": len(episodes),
        "swing": float(np.average([swing(model, e.qpos) for e in episodes], weights=steps)),
        "clip_swing": float(np.mean([swing(model, clip) for clip in clips])),
    }


def command_errors(misses: list[np.ndarray]) -> dict[str, float]:
    """How far an episode's mean velocity is from its command, on average: along the floor, and in turning."""
    if not misses:
        return {}
    forward, sideways, turn = np.transpose(misses)
    return {"speed_error": float(np.hypot(forward, sideways).mean()), "turn_error": float(np.abs(turn).mean())}
