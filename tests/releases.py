"""The runs that make_fixtures.py makes with a release, and that the tests repeat with today's code."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

TOLERANCE = 1e-4  # well above what another CPU's rounding moves a weight by, and well below one step of Adam
BATCH, SAVED_AT, KILLED_AFTER, RESUMED_TO = 64, 2, 3, 10  # samples in an update; then counts of updates

# Every flag that bears on the weights is spelled out, so that the defaults are free to change.
ADAPTIVE = dict(
    env_id="probes:Reach-v0",
    env_kwargs="{}",
    seed=3,
    cuda=False,
    run_dir="run",
    save_interval=SAVED_AT,
    eval_interval=SAVED_AT,
    eval_episodes=3,
    num_envs=4,
    num_steps=16,
    total_timesteps=8 * BATCH,
    norm_obs=True,
    norm_reward=True,
    num_minibatches=2,
    update_epochs=4,
    learning_rate=0.01,
    anneal_lr=True,
    desired_kl=0.03,
    scale_lr=True,
    target_kl=0.004,
    gamma=0.9,
    gae_lambda=0.8,
    clip_coef=0.2,
    clip_vloss=False,
    norm_adv=True,
    ent_coef=0.0,
    vf_coef=0.5,
    bound_coef=0.01,
    max_grad_norm=0.5,
    hidden_sizes=(8,),
    activation="elu",
    init_std=0.4,
)
ANNEALED = ADAPTIVE | dict(desired_kl=None, scale_lr=False, clip_vloss=True, ent_coef=0.01, activation="tanh")
UNSTOPPED = ADAPTIVE | dict(target_kl=None, learning_rate=0.002, norm_adv=False)  # here the rate rises
FAST = dict(compile=False, cudagraphs=False, bf16=False, num_workers=1, env_backend="gymnasium")
AMP = dict(
    motions=("features.npz",),
    motion_reset_prob=0.8,
    style_weight=0.5,
    disc_loss="least-squares",
    disc_hidden_sizes=(8,),
    disc_learning_rate=0.003,
    disc_grad_penalty=10.0,
    disc_steps=2,
    disc_batch_size=16,
    disc_replay_size=128,
)
BCE = dict(disc_loss="bce")
PLAIN = {"adaptive": ADAPTIVE, "annealed": ANNEALED, "unstopped": UNSTOPPED}
CASES = {
    "ppo_continuous": PLAIN,
    "ppo_fast": {case: flags | FAST for case, flags in PLAIN.items()},
    "ppo_amp": {case: flags | AMP for case, flags in PLAIN.items()} | {"annealed": ANNEALED | AMP | BCE},
}
LATER = {  # the flags that came after the first release: turned off, and as the second had them
    "first_release": dict(reuse=1, kl_coef=0.0, adv_floor=0.0, std_bonus=0.0),
    "second_release": dict(reuse=4, kl_coef=0.5, adv_floor=0.05, std_bonus=0.01),
}
LATER_AMP = {
    "first_release": dict(best_by_style=False, smooth_coef=0.0, disc_frames=2),
    "second_release": dict(best_by_style=True, smooth_coef=0.002, disc_frames=3),
}
SWEEP = [
    *"--script ppo_continuous.py --env-ids probes:Reach-v0 --seeds 1 2 --out sweep --variant plain=".split(),
    *["--variant", "stop=--target-kl 0.001", "--"],
    *"--num-envs 4 --num-steps 8 --total-timesteps 64 --hidden-sizes 8 --no-save-model --no-cuda".split(),
]
DOG = json.dumps({"description": "dog.toml", "history": 2})
ROBOTS = {  # the command lines of described robots' runs
    "g1": ["--env-id", "amp_kit:G1-v0", "--env-kwargs", '{"push": 0.7}', "--mirror"],
    "dog": ["--env-id", "amp_kit:Robot-v0", "--env-kwargs", DOG],
}
ROBOT_FLAGS = [
    *"--motions sway.npz --run-dir run --no-cuda --num-envs 4 --num-steps 16 --total-timesteps 128".split(),
    *"--hidden-sizes 4 --disc-hidden-sizes 4 --disc-replay-size 8 --init-std 1 --eval-episodes 2".split(),
]
ROBOT_SCORE = "score --checkpoint run/latest.pt --episodes 2 --seconds 3".split()
OBSERVATIONS = [[0.3, -0.2], [-0.5, 0.1], [40.0, -40.0]]


def name_of(script):
    if script.path.stem not in CASES:
        pytest.skip("not a released script")
    return script.path.stem


def command_line(flags):
    words = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def set_up_robot(robot):
    """The dog's files, and a clip in which the robot's joints sway about its default pose."""
    shutil.copytree(Path(__file__).resolve().parents[1] / "examples" / "dog", ".", dirs_exist_ok=True)
    task = gym.make(ROBOTS[robot][1], **json.loads(ROBOTS[robot][3])).unwrapped.robots
    qpos = np.tile(task.robot.standing, (20, 1))
    qpos[:, 7:] += 0.05 * np.sin(np.arange(20))[:, None]
    np.savez("sway.npz", fps=50, qpos=qpos)


def weights(path="run/latest.pt"):
    """All that a run has learned: networks, normalizers and, in AMP, the discriminator."""
    checkpoint = torch.load(path, weights_only=True)
    parts = {name: checkpoint[name] for name in ("agent", "reward_scaler")}
    parts |= {f"disc_{name}": x for name, x in checkpoint.get("motion_prior", {}).items() if name in ("net", "norm")}
    return {f"{name}.{key}": x.double().flatten().tolist() for name, part in parts.items() for key, x in part.items()}


class Release:
    """What make_fixtures.py has recorded under one name."""

    def __init__(self, name):
        self.name, self.folder = name, Path(__file__).resolve().parent / "fixtures" / name

    def flags(self, script, case):
        return CASES[script][case] | LATER[self.name] | (LATER_AMP[self.name] if script == "ppo_amp" else {})

    def recorded(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def bring(self, name, to=None):
        """Copy a fixture into the working directory."""
        copy = shutil.copytree if (self.folder / name).is_dir() else shutil.copy
        copy(self.folder / name, to or name)

    def assert_reached(self, script, case):
        ours = weights()
        for key, expected in self.recorded(f"{script}/weights")[case].items():
            assert ours[key] == pytest.approx(expected, abs=TOLERANCE, rel=TOLERANCE), key


RELEASES = [Release(name) for name in LATER]
