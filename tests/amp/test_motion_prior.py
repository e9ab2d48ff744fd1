"""Clips, features, reference starts and the discriminator."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from harness import Payload, assert_same, curves, saved
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import amp_kit
from amp_kit.__main__ import main as kit
from amp_kit.diagnosis import Diagnosis
from amp_kit.features import MujocoFeatures
from amp_kit.loading import fit_qpos

PLANAR, FREE = "amp_kit:Humanoid2D-v0", "amp_kit:Humanoid3D-v0"
WALK = amp_kit.synthetic_walk(FREE)
MODEL = gym.make(FREE).unwrapped.model


def setting(amp, *clips, env_id=FREE, **flags):
    """Arguments, envs with their motion features, an agent, and these clips as Motions."""
    for i, clip in enumerate(clips):
        np.savez(f"clip{i}.npz", **clip)
    args, envs, agent = amp.build(env_id=env_id, motions=tuple(f"clip{i}.npz" for i in range(len(clips))), **flags)
    amp.add_amp_group(envs, args)
    motions = amp.Motions(envs, args)
    envs.reset(0)
    return args, envs, agent, motions


def altered(columns, change):
    qpos = WALK["qpos"].copy()
    qpos[:, columns] = change(qpos[:, columns])
    return WALK | {"qpos": qpos}


@pytest.mark.parametrize("fps", [30, 100, 120])
def test_a_sine_is_the_same_at_any_frame_rate(fps):
    sine = np.sin(2 * np.pi * np.arange(2 * fps + 1) / fps)
    model = gym.make("Reacher-v5").unwrapped.model
    qpos = fit_qpos("sine", {"fps": fps, "qpos": np.outer(sine, [1, 1, 0, 0])}, model, 0.02)
    assert_same(qpos[:, 1], np.sin(2 * np.pi * np.arange(101) * 0.02), 0.01)


@given(st.permutations(range(MODEL.njnt)))
def test_columns_are_found_by_name(order):
    columns = np.split(WALK["qpos"], MODEL.jnt_qposadr[1:], axis=1)
    shuffled = {"qpos": np.hstack([columns[j] for j in order]), "joint_names": np.array(WALK["joint_names"])[order]}
    assert_same(fit_qpos("a", WALK | shuffled, MODEL, 0.1), fit_qpos("b", WALK, MODEL, 0.1))


@pytest.mark.parametrize(
    ("clip", "words"),
    [
        (WALK | {"qpos": WALK["qpos"][:, :-1], "joint_names": WALK["joint_names"][:-1]}, WALK["joint_names"][-1]),
        ({"fps": 30, "qpos": WALK["qpos"][:, :-1]}, "34 columns"),
        (altered(slice(7, None), np.degrees), "degrees"),
        (altered(slice(3, 7), lambda q: 2 * q), "unit quaternion"),
        (altered(9, lambda x: x * np.nan), "nan at frame 0, column 9"),
        (WALK | {"fps": 1 / 30}, "frames a second"),
        (WALK | {"qpos": WALK["qpos"][:1]}, "A clip needs 3"),
        (WALK | {"qpos": WALK["qpos"][0]}, "one row of numbers a frame"),
        ({"qpos": WALK["qpos"]}, "needs 'fps'"),
        ({"fps": 30, "features": np.zeros((9, 2))}, "2 features"),
        (WALK | {"qpos": np.array([Payload()])}, "plain arrays"),
    ],
)
def test_a_bad_clip_is_named_before_training(amp, clip, words):
    np.savez("bad.npz", **clip)
    message = amp.refusal(env_id=FREE, motions=("bad.npz",))
    assert "bad.npz" in message and words in message
    assert not Path("run").exists() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"motions": ()}, "--motions"),
        ({"motion_weights": (1.0, 2.0)}, "one number for each"),
        ({"disc_batch_size": 10**9, "disc_hidden_sizes": (256, 128)}, "--disc-batch-size"),
        ({"style_weight": 2.0}, "--style-weight 2.0"),
        ({"env_id": PLANAR, "motions": (), "motion_fps": 120.0}, "the env's rate, 30"),
        ({"env_id": "Pendulum-v1"}, "'amp' observation"),
    ],
)
def test_flags_that_do_not_fit_are_named(amp, flags, words):
    assert words in amp.refusal(**flags)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("heading", [0, 1, 2, math.pi, -2])
def test_xyzw_is_told_from_wxyz_whichever_way_the_clip_goes(heading):
    turn, qpos = Rotation.from_euler("z", heading), WALK["qpos"].copy()
    qpos[:, :3], rotation = turn.apply(qpos[:, :3]), turn * Rotation.from_quat(qpos[:, 3:7], scalar_first=True)
    qpos[:, 3:7] = rotation.as_quat(scalar_first=True)
    fit_qpos("right", WALK | {"qpos": qpos}, MODEL, 0.1)
    qpos[:, 3:7] = rotation.as_quat(scalar_first=False)
    with pytest.warns(UserWarning, match="xyzw"):
        fit_qpos("wrong", WALK | {"qpos": qpos}, MODEL, 0.1)


def test_quaternions_that_change_sign_make_no_velocity_spike(amp):
    flipped = altered(slice(3, 7), lambda q: q * (-1) ** np.arange(len(q))[:, None])
    assert_same(setting(amp, flipped | {"fps": 47})[3].windows, setting(amp, WALK | {"fps": 47})[3].windows, 1e-5)


@pytest.mark.parametrize("env_id", [PLANAR, FREE, "Ant-v5", "HalfCheetah-v5", "Reacher-v5"])
@pytest.mark.filterwarnings("ignore:.*end an episode at once")
def test_a_rollout_saved_as_a_clip_has_the_same_features(amp, env_id):
    sim = gym.make(env_id).unwrapped
    args, envs, agent, _ = setting(amp, {"fps": 10, "qpos": [sim.init_qpos] * 9}, env_id=env_id, motion_reset_prob=0.0)
    live = np.atleast_2d(envs.envs[0].unwrapped.data.qpos)[0]  # the first env's, in a vector env too
    poses, features = [live.copy()], []
    for _ in range(8):
        step = envs.step(agent.to_env(0.2 * torch.randn(4, len(agent.log_std))))
        poses.append(live.copy())
        features.append(envs.layout.select(step["final_obs"], "amp")[0])
    motions = setting(amp, {"fps": 1 / sim.dt, "qpos": poses}, env_id=env_id)[3]
    assert_same(motions.windows, torch.stack(features).unfold(0, 4, 1).mT, 1e-4)
    assert len(motions.names) == len(features[0])


@given(st.integers(0, 2**31))
def test_default_features_ignore_position_and_heading(seed):
    rng, features = np.random.default_rng(seed), MujocoFeatures(MODEL)
    qpos, qvel = rng.normal(size=MODEL.nq), rng.normal(size=MODEL.nv)
    rotation, turn = Rotation.random(rng=rng), Rotation.from_euler("z", rng.uniform(-3, 3))
    qpos[3:7] = rotation.as_quat(scalar_first=True)
    before = features(qpos, qvel)
    qpos[:2], qpos[3:7], qvel[:3] = (5, -7), (turn * rotation).as_quat(scalar_first=True), turn.apply(qvel[:3])
    assert_same(features(qpos, qvel), before, 1e-9)
    qpos[2] += 0.1
    assert not np.allclose(features(qpos, qvel), before)


def test_clips_are_drawn_by_weight_not_length_and_no_window_spans_two(amp):
    clips = [{"fps": 10, "features": np.full((frames, 1), value)} for frames, value in ((200, 0.0), (5, 1.0))]
    motions = setting(amp, *clips, env_id="probes:Reach-v0", motion_weights=(1.0, 3.0))[3]
    pairs = motions.sample(20_000, torch.Generator().manual_seed(0))
    assert pairs.mean().item() == pytest.approx(0.75, abs=0.01) and torch.equal(pairs[:, 0], pairs[:, 1])


def test_no_window_of_the_policy_s_spans_a_reset(amp):
    clip = {"fps": 10, "features": np.ones((5, 1))}
    args, envs, agent, motions = setting(amp, clip, env_id="probes:TwoStates-v0", disc_frames=2)
    prior = amp.MotionPrior(motions, None, args, torch.device("cpu"))
    prior.learn(prior.windows_of(amp.rollout(args, envs, agent)))
    assert prior.replay[:, 0].unique().tolist() == [0, 1] and prior.replay[:, 1].unique().tolist() == [1]


@pytest.mark.parametrize("env_id", [PLANAR, FREE])
def test_reference_starts_come_from_the_clip_and_survive_their_first_step(amp, env_id):
    _, envs, agent, motions = setting(amp, env_id=env_id, motion_reset_prob=1.0)
    starts = []
    for seed in range(25):
        envs.reset(4 * seed)
        starts.append(envs.layout.select(envs.obs, "amp"))
        assert not envs.step(agent(envs.layout.select(envs.obs, "actor")).detach())["terminated"].any()
    distances, frames = (torch.cat(starts)[:, None] - motions.windows.flatten(0, 1)).abs().amax(-1).min(1)
    assert distances.max() < 1e-5 and len(frames.unique()) > 20


class Remembers(HopperEnv):
    """Observes its last three poses. It sets its start through set_state, or writes it."""

    def __init__(self, writes=False):
        super().__init__()
        self.writes, self.observation_space = writes, gym.spaces.Box(-np.inf, np.inf, (18,))

    def reset_model(self):
        if self.writes:
            self.data.qpos[:] = self.init_qpos
        else:
            self.set_state(qpos=self.init_qpos, qvel=self.init_qvel)
        self.history = [self.data.qpos.copy()] * 3
        return self._get_obs()

    def _get_obs(self):
        self.history = [*self.history[1:], self.data.qpos.copy()]
        return np.concatenate(self.history)

    def default_motion(self):
        return {"fps": 125, "qpos": np.outer(np.linspace(1.3, 1.4, 9), [0, 1, 0, 0, 0, 0])}


gym.register("Remembers-v0", Remembers, max_episode_steps=10)


@pytest.mark.parametrize(("writes", "fresh"), [(False, 3), (True, 1)])
def test_an_env_s_own_history_starts_from_its_own_clip(amp, writes, fresh):
    _, envs, *_ = setting(amp, env_id="Remembers-v0", env_kwargs={"writes": writes}, motion_reset_prob=1.0)
    for env, obs in zip(envs.envs, envs.layout.select(envs.obs, "actor"), strict=True):
        assert env.sim.data.qpos[1] > 1.3
        assert_same(obs.view(3, 6)[-fresh:].numpy(), np.tile(env.sim.data.qpos, (fresh, 1)).astype("f4"))


def test_frames_that_end_an_episode_at_once_are_not_started_from(amp):
    heights = np.r_[[1.25] * 10, [0.5] * 10]
    clip = {"fps": 125, "qpos": np.outer(heights, [0, 1, 0, 0, 0, 0])}
    with pytest.warns(UserWarning, match="10 of 19 frames"):
        _, envs, *_ = setting(amp, clip, env_id="Hopper-v5", motion_reset_prob=1.0, num_envs=20)
    assert envs.obs[:, 0].tolist() == [1.25] * 20


def test_a_discriminator_is_neither_dropped_nor_misread_in_silence(amp, reference):
    amp.train(style_weight=0.5)
    assert "is ppo_amp.py's" in reference.refusal(total_timesteps=128)
    with pytest.warns(UserWarning, match="--style-weight 0.5, which this script lacks"):
        reference.main(["--checkpoint", "run/latest.pt", "--total-timesteps", "128", "--check"])
    assert "--disc-loss bce" in amp.refusal(checkpoint="run/latest.pt", run_dir="other", disc_loss="bce")


def test_the_least_squares_style_reward(amp):
    def reward(scores, loss):
        return amp.style_reward(lambda x: x, lambda x: x, torch.tensor(scores).view(-1, 1, 1), amp.args(disc_loss=loss))

    assert reward([1.0, 0.0, -1.0, -5.0], "least-squares").tolist() == [1, 0.75, 0, 0]
    assert reward([0.0], "bce").item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(("side", "slope"), [("clips", 2), ("policy", 6)])
def test_the_gradient_penalty_is_taken_at_the_side_that_is_asked(amp, side, slope):
    args = amp.args(disc_penalty_at=side)
    _, metrics = amp.discriminator_loss(torch.square, torch.full((5, 1), 3.0), torch.ones(5, 1), args)
    assert metrics["grad_penalty"] == slope**2


def test_the_gradient_penalty_is_half_the_weight_times_the_squared_slope(amp):
    net = torch.nn.Linear(2, 1, bias=False)
    net.weight.data[:] = torch.tensor([3.0, 4.0])
    loss, metrics = amp.discriminator_loss(net, torch.zeros(5, 2), torch.zeros(5, 2), amp.args(disc_grad_penalty=10.0))
    assert (metrics["disc_loss"].item(), metrics["grad_penalty"].item(), loss.item()) == (1, 25, 126)


@pytest.mark.parametrize("disc_loss", ["least-squares", "bce"])
def test_the_discriminator_cannot_tell_a_clip_from_itself(amp, disc_loss):
    features = 100 + 5 * np.random.default_rng(0).normal(size=(5000, 1))
    flags = dict(env_id="probes:Reach-v0", disc_loss=disc_loss, disc_steps=20, disc_learning_rate=0.01)
    args, _, _, motions = setting(amp, {"fps": 10, "features": features}, **flags, disc_grad_penalty=0.1)
    prior = amp.MotionPrior(motions, None, args, torch.device("cpu"))
    *_, metrics = [prior.learn(motions.windows) for _ in range(3)]
    assert metrics["accuracy_policy"] + metrics["accuracy_expert"] == pytest.approx(1, abs=0.06)
    assert (prior.norm.mean.item(), prior.norm.var.sqrt().item()) == pytest.approx((100, 5), abs=0.2)
    assert Diagnosis(motions, args)(motions.windows, prior.norm.scale, metrics | {"style_reward": 1})[
        "policy_expert_kl"
    ] == pytest.approx(0, abs=1e-4)
    *_, metrics = [prior.learn(motions.windows + 30) for _ in range(6)]
    assert metrics["accuracy_expert"] > 0.6 and metrics["expert_pred"] > metrics["policy_pred"]


def test_a_saturated_discriminator_names_the_feature_that_is_off(amp):
    clip = amp_kit.synthetic_walk(PLANAR)
    clip["qpos"][:, 1] += 1.0
    np.savez("high.npz", **clip)
    flags = dict(env_id=PLANAR, motions=("high.npz",), style_weight=0.5, motion_reset_prob=0.0, disc_steps=4)
    with pytest.warns(UserWarning, match="given away by: root height"):
        amp.train(
            **flags,
            total_timesteps=32 * 110,
            update_epochs=1,
            learning_rate=0.0,  # a policy that learns may come nearer by luck
            desired_kl=None,
            disc_learning_rate=0.003,
            disc_batch_size=32,
            disc_replay_size=100,
        )
    assert saved()["motion_prior"]["replay"].shape == (100, 4, 35)


def test_the_style_reward_alone_moves_a_policy_toward_its_clip(amp, capsys):
    """Reacher's arm is to bend its elbow to 1 rad and hold still, which its task knows nothing of."""
    np.savez("bent.npz", fps=50, qpos=[[angle, 1.0, 0, 0] for angle in np.linspace(-0.1, 0.1, 60)])
    flags = dict(env_id="Reacher-v5", motions=("bent.npz",), num_envs=8, num_steps=50, total_timesteps=12_000)
    flags |= dict(motion_reset_prob=0.3, learning_rate=3e-3, disc_hidden_sizes=(32,), disc_steps=4, update_epochs=4)
    flags |= dict(init_std=0.3)  # torques need more noise than servos
    errors = {}
    for weight in (0.0, 1.0):
        amp.train(**flags, style_weight=weight, disc_learning_rate=3e-3, disc_grad_penalty=10.0, run_dir=f"w{weight}")
        kit(["score", "--checkpoint", f"w{weight}/latest.pt", "--episodes", "3", "--seconds", "1"])
        errors[weight] = json.loads(capsys.readouterr().out.splitlines()[-1])["pose_error"]
    assert errors[1.0] < errors[0.0] / 2
    tags = "style_reward task_reward disc_loss grad_penalty policy_pred expert_pred accuracy_policy accuracy_expert"
    assert {f"amp/{tag}" for tag in [*tags.split(), "policy_expert_kl"]} <= curves("w1.0").keys()


def test_all_the_rollouts_of_an_update_are_paid_by_the_present_discriminator(amp, monkeypatch):
    seen, make_batch = [], amp.make_batch
    monkeypatch.setattr(
        amp.module, "make_batch", lambda agent, recent, args: seen.append(recent) or make_batch(agent, recent, args)
    )
    monkeypatch.setattr(amp.MotionPrior, "score", lambda prior, windows: prior.norm.count.expand(len(windows)) / 1000)
    amp.train(style_weight=1.0, norm_reward=False, total_timesteps=160)
    assert [len(torch.cat([x.rewards for x in recent]).unique()) for recent in seen] == [1] * 5
    assert len({recent[0].rewards[0, 0].item() for recent in seen}) == 5


def test_a_recorded_policy_scores_zero_against_its_own_clip(amp, capsys):
    amp.train(env_id=PLANAR, motions=())
    kit(["record", "--checkpoint", "run/latest.pt", "own.npz"])
    scores = []
    for motions in (["--motions", "own.npz"], []):
        kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", *motions])
        scores.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    assert scores[0]["pose_error"] < 1e-6 and scores[1]["pose_error"] > 0.02 and scores[0]["fall_rate"] == 1
    with pytest.raises(SystemExit, match="absent.pt"):
        kit(["score", "--checkpoint", "absent.pt"])
