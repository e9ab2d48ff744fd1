"""AMP on vector envs: clips and starts, longer pairs, mirror images, and the choice of best.pt."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROOT, assert_same, curves, saved
from test_motion_prior import FREE, PLANAR, setting

import amp_kit
from amp_kit.__main__ import main as kit
from amp_kit.batched_humanoids import Humanoids2D
from amp_kit.edits import mirror_qpos
from amp_kit.mirror import Mirror

DOG = dict(env_id="amp_kit:Robot-v0", env_kwargs={"description": str(ROOT / "examples" / "dog" / "dog.toml")})
SINGLE = json.dumps({"RecordEpisodeStatistics": {}})  # any wrapper makes the scripts use the single form
CPU = torch.device("cpu")


class Deaf(Humanoids2D):
    def start(self, copy, rng):
        self.data.qpos[copy] = self.model.qpos0


class Elsewhere(Humanoids2D):
    """Like a simulator that the trainer cannot pose."""

    def __getattribute__(self, name):
        if name == "draw_start":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def start(self, copy, rng):
        self.data.qpos[copy] = self.model.qpos0


class Lopsided(Humanoids2D):
    def __init__(self, num_envs, mirror):
        super().__init__(num_envs)
        self.mirror |= mirror


for kind in (Deaf, Elsewhere, Lopsided):
    gym.register(f"{kind.__name__}-v0", vector_entry_point=kind)


@pytest.mark.parametrize("env_id", [PLANAR, FREE])
def test_a_vector_env_reads_a_clip_and_starts_from_it_as_single_envs_do(amp, env_id):
    _, batched, _, ours = setting(amp, env_id=env_id)
    _, single, _, theirs = setting(amp, env_id=env_id, env_wrappers=SINGLE)
    assert isinstance(single, amp.Envs) and not isinstance(batched, amp.Envs)
    assert_same((ours.windows, ours.starts, batched.obs), (theirs.windows, theirs.starts, single.obs), 1e-6)


@pytest.mark.parametrize("wrappers", ["{}", SINGLE])
def test_a_robot_s_rollout_saved_as_a_clip_has_the_same_features_and_is_started_from(amp, wrappers):
    env = gym.make(DOG["env_id"], **DOG["env_kwargs"])
    env.reset(seed=0)
    env.action_space.seed(0)
    poses, features = [env.unwrapped.data.qpos.copy()], []
    for _ in range(9):
        features.append(env.step(env.action_space.sample() / 4)[0]["amp"])
        poses.append(env.unwrapped.data.qpos.copy())
    flags = DOG | dict(env_wrappers=wrappers, motion_reset_prob=1.0)
    _, envs, _, motions = setting(amp, {"fps": 50, "qpos": poses}, **flags)
    assert_same(motions.windows, torch.tensor(np.array(features)).float().unfold(0, 4, 1).mT, 1e-4)
    assert torch.cdist(envs.layout.select(envs.obs, "amp"), motions.windows.flatten(0, 1)).amin(1).max() < 1e-4
    assert len(motions.names) == len(features[0])


def test_a_vector_env_that_ignores_draw_start_is_refused(amp):
    assert "must call `draw_start` once for each env" in amp.refusal(env_id="Deaf-v0", motions=())


def test_a_features_clip_from_convert_serves_an_env_that_cannot_be_posed(amp):
    pytest.importorskip("pybullet_data")
    kit(["convert", "deepmimic:walk", "plain.npz"])
    kit(["convert", "deepmimic:walk", "both.npz", "--features"])
    assert "convert --features" in amp.refusal(env_id="Elsewhere-v0", motions=("plain.npz",))
    expected, clip = setting(amp, dict(np.load("plain.npz")), env_id=PLANAR)[3].windows, dict(np.load("both.npz"))
    assert_same(setting(amp, clip, env_id="Elsewhere-v0")[3].windows, expected, 1e-5)

    turned = clip | {"features": clip["features"][:, ::-1], "feature_names": clip["feature_names"][::-1]}
    assert_same(setting(amp, turned, env_id="Elsewhere-v0")[3].windows, expected, 1e-5)
    with pytest.raises(gym.error.Error, match="lacks .'root height'"):
        setting(amp, clip | {"feature_names": ["altitude", *clip["feature_names"][1:]]}, env_id="Elsewhere-v0")


def test_longer_windows_run_on_across_rollouts_but_not_across_resets_or_clips(amp):
    clips = [{"fps": 10, "features": np.arange(first, first + 5.0)[:, None]} for first in (0, 10)]
    args, envs, agent, motions = setting(amp, *clips, env_id="probes:Reach-v0", disc_frames=4, num_envs=1, num_steps=4)
    assert motions.windows[..., 0].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4], [10, 11, 12, 13], [11, 12, 13, 14]]
    prior, rollout = amp.MotionPrior(motions, None, args, CPU), amp.rollout(args, envs, agent)

    def pairs(before, after, done):
        obs, final = (torch.tensor(x).float().view(4, 1, 1).expand_as(rollout.obs) for x in (before, after))
        ends = dict(terminated=torch.tensor(done).bool()[:, None], truncated=torch.zeros(4, 1).bool())
        return prior.windows_of(rollout._replace(obs=obs, final_obs=final, **ends))[..., 0].tolist()

    assert pairs([1, 2, 3, 4], [2, 3, 4, 5], [0] * 4) == [[1, 1, 1, 2], [1, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]
    assert pairs([5, 6, 0, 1], [6, 7, 1, 2], [0, 1, 0, 0]) == [[3, 4, 5, 6], [4, 5, 6, 7], [0, 0, 0, 1], [0, 0, 1, 2]]
    with pytest.raises(gym.error.Error, match="more than a clip's 5 frames"):
        setting(amp, *clips, env_id="probes:Reach-v0", disc_frames=6)


def test_a_run_with_longer_windows_and_a_mirror_resumes_and_keeps_its_frames(amp):
    flags = dict(env_id=PLANAR, motions=(), style_weight=0.5, disc_frames=3, mirror=True)
    amp.train(**flags)
    amp.main(["--run-dir", "run", "--total-timesteps", "128"])
    assert saved()["num_updates"] == 4 and saved()["motion_prior"]["replay"].shape[1:] == (3, 35)
    assert [value > 0 for _, value in curves()["losses/asymmetry"]] == [True] * 4
    assert "--disc-frames 3" in amp.refusal("--run-dir", "run", "--disc-frames", "2")


def test_with_a_mirror_the_discriminator_takes_a_clip_s_image_for_the_clip(amp):
    limp = amp_kit.synthetic_walk(PLANAR)
    limp["qpos"][:, limp["joint_names"].index("left_elbow")] -= 1
    image = limp | {"qpos": mirror_qpos(gym.make(PLANAR).unwrapped.model, limp["qpos"])}
    images, styles = setting(amp, image, env_id=PLANAR)[3].windows, {}
    flags = dict(env_id=PLANAR, disc_steps=40, disc_learning_rate=0.01, disc_grad_penalty=1.0, disc_batch_size=64)
    args, envs, _, motions = setting(amp, limp, **flags)
    assert_same(Mirror(envs, args)("amp", motions.windows), images, 1e-5)
    for mirror in (None, Mirror(envs, args)):
        prior = amp.MotionPrior(motions, mirror, args, CPU)
        prior.learn(images)
        styles[bool(mirror)] = prior.score(images).mean()
    assert styles[False] < 0.2 and styles[True] > 0.65


def test_the_images_in_a_batch_are_those_of_the_raw_observations(amp):
    args, envs, agent, _ = setting(amp, num_steps=32)
    agent.update_normalizers(amp.rollout(args, envs, agent).obs)
    rollout, mirror = amp.rollout(args, envs, agent), Mirror(envs, args)
    batch = amp.make_batch(agent, [rollout], args)
    both, raw = amp.with_mirror_images(agent, batch, mirror), envs.layout.select(rollout.obs, "actor").flatten(0, 1)
    assert_same([x[:128] for x in both], list(batch))
    unclipped = (batch.actor_obs.abs() < amp.CLIP).all(1)
    assert_same(both.actor_obs[128:][unclipped], agent.actor_norm(mirror("actor", raw))[unclipped], 1e-3)
    noise = (both.actions - both.means) / both.log_stds.exp()
    assert_same((noise[128:], both.returns[128:]), (mirror("action", noise[:128]), batch.returns), 1e-4)
    assert amp.ppo_loss(agent, both, args)[1]["approx_kl"] < 1e-8  # so --target-kl does not see the asymmetry


def test_with_mirror_images_a_lesson_for_one_side_is_learned_on_both(amp):
    def asymmetry(augment):
        args, envs, agent, _ = setting(amp, env_id=PLANAR, num_steps=64)
        mirror, optimizer = Mirror(envs, args), torch.optim.Adam(amp.parameter_groups(agent), args.learning_rate)
        for _ in range(4):
            rollout = amp.rollout(args, envs, agent)
            batch = amp.make_batch(agent, [rollout], args)
            batch = batch._replace(advantages=(batch.actions - batch.means)[:, 1])  # one hip's, and not the other's
            amp.learn(agent, optimizer, amp.with_mirror_images(agent, batch, mirror) if augment else batch, args)
        obs = batch.actor_obs
        return (mirror("action", agent.actor(obs)) - agent.actor(mirror("actor", obs))).square().mean()

    assert asymmetry(True) < asymmetry(False) / 2


def test_with_a_mirror_a_lopsided_policy_is_drawn_back_to_symmetry(amp):
    def gap(mirror_in_update):
        args, envs, agent, _ = setting(amp, env_id=PLANAR, num_steps=64, update_epochs=20, kl_coef=0.0)
        mirror, rollout = Mirror(envs, args), amp.rollout(args, envs, agent)
        agent.actor[-1].bias.data[:6] = 0.8
        batch = amp.make_batch(agent, [rollout], args)
        both = amp.with_mirror_images(agent, batch._replace(advantages=0 * batch.advantages), mirror)
        optimizer = torch.optim.Adam(amp.parameter_groups(agent), args.learning_rate)
        amp.learn(agent, optimizer, both, args, mirror=mirror if mirror_in_update else None)
        obs = batch.actor_obs
        return (mirror("action", agent.actor(obs)) - agent.actor(mirror("actor", obs))).square().mean()

    assert gap(True) < gap(False) / 10


def test_the_images_of_a_lopsided_policy_do_not_blow_up_its_update(amp):
    args, envs, agent, _ = setting(amp, env_id=PLANAR, num_steps=64)
    agent.actor[-1].bias.data[:6] = 0.8
    rollout = amp.rollout(args, envs, agent)
    batch = amp.make_batch(agent, [rollout], args)
    both = amp.with_mirror_images(agent, batch, Mirror(envs, args))
    metrics = amp.learn(agent, torch.optim.Adam(amp.parameter_groups(agent), args.learning_rate), both, args)
    assert metrics["losses/approx_kl"] < 2 * metrics["losses/mean_kl_divergence"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"env_id": "probes:Reach-v0"}, "needs an order and signs"),
        ({"env_kwargs": {"mirror": {"command": [[0, 0], [1, 1]]}}}, "the 1 numbers of 'command'"),
        ({"env_kwargs": {"mirror": {"action": [[*range(1, 11), 0], [1] * 11]}}}, "which undo themselves"),
        ({"env_kwargs": {"mirror": {"action": [[*range(11)], [-1] * 11]}}}, "bounds of the actions differ"),
        ({"env_id": PLANAR, "env_wrappers": {"RescaleAction": {"min_action": 0, "max_action": 1}}}, "--no-mirror"),
        (DOG | {"env_kwargs": DOG["env_kwargs"] | {"damping": {"*left*": 1}}}, "symmetric damping"),
    ],
)
def test_a_mirror_that_cannot_be_right_is_refused(amp, flags, words):
    assert words in amp.refusal(**{"env_id": "Lopsided-v0"} | flags, mirror=True)


@pytest.mark.parametrize(("by_style", "tag"), [(True, "eval/score"), (False, "eval/episodic_return")])
def test_best_pt_is_the_evaluation_with_the_highest_score(amp, by_style, tag):
    """The task wants Reacher's arm to stay put, and the clip wants its elbow bent."""
    np.savez("bent.npz", fps=50, qpos=[[angle, 1.0, 0, 0] for angle in np.linspace(-0.1, 0.1, 60)])
    flags = dict(env_id="Reacher-v5", motions=("bent.npz",), num_envs=8, num_steps=50, total_timesteps=6000)
    flags |= dict(motion_reset_prob=0.3, learning_rate=3e-3, disc_hidden_sizes=(32,), disc_steps=4, update_epochs=4)
    amp.train(**flags, style_weight=1.0, disc_learning_rate=3e-3, eval_interval=1, best_by_style=by_style)
    best = {name: max(points, key=lambda point: point[1])[0] for name, points in curves().items()}
    assert saved("run/best.pt")["global_step"] == best[tag]
    if by_style:
        assert best["eval/likeness"] == best["eval/score"] != best["eval/episodic_return"]
        assert "--best-by-style" in amp.refusal("--run-dir", "run", "--no-best-by-style")


def test_roughness_is_of_one_real_step_and_in_deviations(amp):
    args, envs, agent = amp.build()
    rollout, steps = amp.rollout(args, envs, agent), torch.arange(32)
    assert amp.roughness(agent, rollout._replace(final_obs=rollout.obs), steps) == 0  # although the rows differ

    def at(std):
        agent.set_std(std)
        return amp.roughness(agent, rollout, steps)

    assert at(0.1).item() == pytest.approx(4 * at(0.2).item(), rel=1e-4)
    at(0.1).backward()
    assert agent.log_std.grad is None  # more noise is no way out


def test_the_smoothness_penalty_calms_a_policy(amp):
    ends = {}
    for weight in (1e-9, 1.0):
        amp.train(env_id=PLANAR, motions=(), smooth_coef=weight, total_timesteps=32 * 20, run_dir=str(weight))
        ends[weight] = curves(str(weight))["losses/roughness"][-1][1]
    assert ends[1.0] < ends[1e-9] / 3
    assert "--smooth-coef" in amp.refusal(smooth_coef=-1.0)
