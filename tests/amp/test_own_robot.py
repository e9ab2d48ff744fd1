"""The steps of docs/own-robot.md, on a body that is not the humanoid."""

import json
import runpy
import shutil
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import onnxruntime
import pytest
import torch
from dog_clips import DOG, hold, robots, write_walk
from harness import ROOT

from amp_kit.__main__ import main as kit
from amp_kit.legged.gait import Stride
from ppo_kit.errors import KitError


def test_a_hand_written_env_goes_from_a_pickle_to_an_exported_policy(amp, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "dog")
    runpy.run_module("make_trot", run_name="__main__")
    kit(["convert", "trot.pkl", "trot.npz", "--env-id", "dog:Dog-v0"])
    amp.train(env_id="dog:Dog-v0", motions=("trot.npz",), style_weight=0.5, export="dog.onnx")
    kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "3"])
    score = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert score["fall_rate"] == 0 and score["speed"] < 0.05 and score["pose_error"] > 0.01  # untrained, it stands
    assert score["swing"] < score["clip_swing"] / 4

    (actions,) = onnxruntime.InferenceSession("dog.onnx").run(["actions"], {"obs": np.zeros((1, 27), np.float32)})
    assert actions.shape == (1, 8)


@pytest.fixture
def dog(amp):
    """The flags of a short run on the dog's description, in a copy of its folder."""
    shutil.copytree(ROOT / "examples" / "dog", ".", dirs_exist_ok=True)
    runpy.run_path("make_trot.py", run_name="__main__")
    kwargs = json.dumps({"description": "dog.toml", "history": 3, "randomize": False, "forward": 0.5})
    kit(["convert", "trot.pkl", "trot.npz", "--env-id", "amp_kit:Robot-v0", "--env-kwargs", kwargs])
    return dict(env_id="amp_kit:Robot-v0", env_kwargs=kwargs, motions=("trot.npz",), style_weight=0.5)


def metadata(path):
    texts = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in texts.items()}


def test_the_exported_file_and_the_mjcf_alone_move_the_dog_as_its_env_does(amp, dog, capsys):
    amp.train(**dog)
    checkpoint = amp.load_checkpoint("run/latest.pt")
    checkpoint["agent"]["actor.2.weight"] *= 0.2 / checkpoint["agent"]["actor.2.weight"].norm()  # it heeds each input
    checkpoint["agent"]["actor.2.bias"][::2] = 0.6
    del checkpoint["run"]["example"]
    torch.save(checkpoint, "lively.pt")
    amp.main(["--checkpoint", "lively.pt", "--evaluate", "--eval-episodes", "0", "--export", "dog.onnx"])
    drive = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["drive"]
    result = drive("dog.onnx", "dog.xml", [0.5, 0, 0], seconds=0.299, physics_step=0.0005)

    with pytest.warns(UserWarning, match="trained only on commands within"):
        drive("dog.onnx", "dog.xml", [3.0, 0, 0], seconds=0.02, physics_step=0.001)

    env, policy = (
        gym.make(dog["env_id"], **json.loads(dog["env_kwargs"]), physics_step=0.001),
        amp.load_policy("lively.pt"),
    )
    (obs, _), speeds = env.reset(seed=0), []
    for _ in range(15):
        obs = env.step(policy(obs))[0]
        speeds.append(env.unwrapped.data.qvel[0])
    assert not result["fell"] and abs(np.mean(speeds)) > 0.1
    assert result["velocity"][0] == pytest.approx(np.mean(speeds), rel=0.1)

    kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "3"])
    score = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert score["fall_rate"] == 0 and score["speed_error"] == pytest.approx(0.5, abs=0.05)  # untrained, it stands


def test_an_export_has_the_gains_of_training_even_after_the_description_is_edited(amp, dog):
    amp.train(**dog, export="then.onnx")
    then = metadata("then.onnx")
    assert then["joint_names"][:2] == ["front_left_hip", "front_left_knee"] and then["stiffness"] == [60] * 8
    assert then["history"] * sum(term["size"] for term in then["observation_terms"]) == then["obs_layout"][0]["size"]
    Path("dog.toml").write_text("stiffness = 30\n" + Path("dog.toml").read_text())
    with pytest.warns(UserWarning, match="trained with another stiffness"):
        amp.main(["--checkpoint", "run/latest.pt", "--evaluate", "--eval-episodes", "0", "--export", "now.onnx"])
    assert metadata("now.onnx") == then
    with pytest.warns(UserWarning, match="trained with another stiffness"):
        kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "1"])
    with pytest.warns(UserWarning, match="trained with another stiffness"):
        amp.train(**dog, total_timesteps=128)


def test_a_resumed_run_names_each_key_of_its_description_that_was_edited(amp, dog):
    amp.train(**dog)
    Path("dog.toml").write_text("mass = 2\n" + Path("dog.toml").read_text() + "[rewards]\nspeed = 0")
    with pytest.warns(UserWarning, match="trained with another rewards, mass than"):
        amp.train(**dog, total_timesteps=128)


def test_the_deployed_robot_starts_and_falls_as_the_trained_one_does():
    deployed = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["Robot"]
    spec = mujoco.MjSpec.from_file(str(ROOT / "examples" / "dog" / "dog.xml"))
    spec.geom("floor").size = [2, 2, 0.1]
    spec.delete(spec.actuators[-1])
    spec.add_key(qpos=[0, 0, 1, 1, 0, 0, 0, *[0.7, -1.4] * 4])
    Path("lame.xml").write_text(spec.to_xml())
    envs = robots(1, model="lame.xml", randomize=False, torque_limit=0.5)
    robot = deployed(envs.deployment, None, envs.model.opt.timestep)
    np.testing.assert_allclose(robot.data.qpos, envs.data.qpos[0], atol=1e-3)
    robot.base.qpos[0] = 3  # beyond where the floor is drawn
    ours = [terminated[0] for _, _, terminated, *_ in hold(envs, 50)].index(True)
    theirs = [robot.hold(envs.default_pose) or robot.is_down() for _ in range(50)].index(True)
    assert ours > 3 and abs(ours - theirs) <= 1


def test_a_floor_that_is_only_drawn_is_refused():
    text = (ROOT / "examples" / "dog" / "dog.xml").read_text()
    Path("drawn.xml").write_text(text.replace('material="floor" conaffinity="1"', ""))
    with pytest.raises(KitError, match="collides with nothing"):
        robots(model="drawn.xml")


def test_deployment_names_a_mistake(fast):
    fast.train(**on_the_dog(), export="dog.onnx")
    drive = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["drive"]
    Path("other.xml").write_text("<mujoco/>")
    for wrong, words in [
        (dict(policy="other.xml"), "no ONNX file"),
        (dict(mjcf="gone.xml"), "gone.xml is no MJCF"),
        (dict(mjcf="other.xml"), "front_left_hip"),
        (dict(physics_step=0), "above 0"),
        (dict(seconds=-1), "above 0"),
        (dict(command=[np.nan, 0, 0]), "finite"),
    ]:
        with pytest.raises(SystemExit, match=words):
            drive(**dict(policy="dog.onnx") | wrong)


def test_a_wrapper_that_clips_only_large_actions_is_not_exported_as_if_it_were_not_there(fast, monkeypatch):
    wrapper = "class Tame(gym.ActionWrapper):\n    def action(self, action):\n        return action.clip(-1, 1)"
    Path("taming.py").write_text("import gymnasium as gym\n" + wrapper)
    monkeypatch.syspath_prepend(".")
    with pytest.warns(UserWarning, match="the export lacks the robot's gains"):
        fast.train(**on_the_dog(), env_wrappers='{"taming:Tame": {}}', export="dog.onnx")
    assert "stiffness" not in metadata("dog.onnx")


def score(capsys, *flags):
    kit(["score", "--checkpoint", "run/latest.pt", *flags])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def on_the_dog(**keys):
    return dict(env_id="amp_kit:Robot-v0", env_kwargs=json.dumps({"description": DOG} | keys))


def test_a_robot_without_a_clip_is_scored_for_each_kind_of_command_and_for_its_motors(fast, capsys):
    keys = dict(forward=[-1, 1], turn=[-1, 1], single_axis=1, standing=0.3, command_interval=2.1, randomize=False)
    fast.train(
        **on_the_dog(**keys, speed_limit=10, torque_limit={"front_left_knee": 2}), learning_rate=1e-9, desired_kl=None
    )
    found = score(capsys, "--episodes", "3", "--seconds", "12")
    kinds, hardware = found["commands"], found["hardware"]
    assert list(kinds) == ["stand", "forward", "back", "turn"] and "pose_error" not in found
    assert kinds["stand"]["speed_error"] < 0.02 and kinds["stand"]["steps_a_second"] == 0  # untrained, it stands
    assert kinds["turn"]["speed_error"] < 0.02 < kinds["turn"]["turn_error"]
    assert kinds["back"]["turn_error"] < 0.02 < kinds["back"]["speed_error"]
    assert (
        hardware["torque_peak"] == {"share": 1, "joint": "front_left_knee"} and 0 < hardware["speed_peak"]["share"] < 1
    )
    assert hardware["joints"]["front_left_knee"]["saturated"] > 0.5 > hardware["joints"]["rear_left_knee"]["saturated"]
    assert hardware["foot_slip"] < 0.02 and 0.25 < hardware["impact_force"] < 2


def test_the_style_is_waived_for_commands_that_no_clip_is_near(amp):
    def learned(forward, style_weight):
        flags = dict(motions=(write_walk(speed=0.6),), run_dir=f"{forward}_{style_weight}", style_weight=style_weight)
        amp.train(**on_the_dog(forward=forward), **flags)
        return amp.load_checkpoint(f"{flags['run_dir']}/latest.pt")["agent"]["actor.0.weight"]

    assert not learned(0.6, 0.0).equal(learned(0.6, 0.9))
    with pytest.warns(UserWarning, match="No clip is near"):
        assert learned(-0.6, 0.0).equal(learned(-0.6, 0.9))


@pytest.mark.filterwarnings("error:.*trained with another")
@pytest.mark.parametrize("wrappers", ["{}", '{"ClipReward": {"max_reward": 0.5}}'])
def test_a_checkpoint_keeps_its_clips_clock_without_them(amp, reference, wrappers, capsys):
    flags = dict(motions=(write_walk(cadence=1),), env_wrappers=wrappers, mirror=True, style_weight=0)
    result = amp.train(**on_the_dog(max_episode_steps=50), **flags)["eval"]
    assert 1 <= amp.load_checkpoint("run/latest.pt")["run"]["deployment"]["cadence"][2][1] < 1.25
    Path("walk.npz").rename("moved.npz")
    reference.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(result)
    assert score(capsys, "--motions", "moved.npz", "--episodes", "1", "--seconds", "3")[
        "clip_cadence"
    ] == pytest.approx(1, abs=0.02)


def test_the_discriminator_is_shown_the_clip_that_suits_the_commands(amp):
    args = amp.Args(**on_the_dog(forward=2), motions=(write_walk("slow.npz"), write_walk("fast.npz", speed=2)))
    amp.add_amp_group(envs := amp.make_envs(args, 4), args)
    motions = amp.Motions(envs, args)
    speeds = motions.sample(200, torch.Generator().manual_seed(0))[:, -1, motions.names.index("base velocity x")]
    assert (speeds > 1.9).float().mean() > 0.98


def test_a_robot_s_export_has_a_batch_of_one_and_torchscript_agrees_with_it(fast):
    fast.train(**on_the_dog(history=2), export="dog.onnx")
    fast.main(["--checkpoint", "run/latest.pt", "--evaluate", "--eval-episodes", "0", "--export", "dog.pt"])
    session, extra = onnxruntime.InferenceSession("dog.onnx"), {"metadata.json": ""}
    assert session.get_inputs()[0].shape == [1, 72] and session.get_outputs()[0].shape == [1, 8]
    traced, obs = torch.jit.load("dog.pt", _extra_files=extra), torch.randn(5, 72)
    np.testing.assert_allclose(traced(obs)[3:4], session.run(None, {"obs": obs[3:4].numpy()})[0], atol=1e-5)
    assert json.loads(extra["metadata.json"]) == (told := metadata("dog.onnx"))
    assert "oldest first" in told["history_order"] and told["joint_limits"][1] == [-2.6, -0.2]
    for path in ("latest.pt", shutil.copy("run/best.pt", "kept.pt")):
        with pytest.raises(SystemExit, match="name of a checkpoint"):
            fast.main(["--checkpoint", "run/latest.pt", "--evaluate", "--export", path])


def test_an_export_keeps_its_metadata_under_wrappers_that_leave_the_policy_s_meaning_alone(reference):
    reference.train(**on_the_dog(), env_wrappers='{"ClipReward": {"max_reward": 0.5}}', export="kept.onnx")
    assert metadata("kept.onnx")["stiffness"] == [60] * 8
    halved = json.dumps({"RescaleAction": {"min_action": -1, "max_action": 1}})
    with pytest.warns(UserWarning, match="the export lacks the robot's gains"):
        reference.train(**on_the_dog(), env_wrappers=halved, export="lost.onnx", run_dir="other")
    assert "stiffness" not in metadata("lost.onnx")


def test_deploy_s_clock_keeps_time_with_the_env_s_through_stops_and_pushes():
    commands = dict(forward=[0, 1], sideways=[-0.3, 0.3], standing=0.7, command_interval=2)
    envs = robots(1, **commands, push=0.5, push_interval=1.5, noise=0)
    envs.walk_like([(0.5, Stride(1.0, 0.05, 0.5, [0, 0.5, 0.5, 0]))])
    envs.phase[:] = 0
    clock, jolts = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["Clock"](envs.deployment), 0
    for _ in range(600):
        command, before = envs.command[0].copy(), envs.data.qvel[0, :2].copy()
        stood = not clock.read(command)[2]
        obs, _, fell, *_ = envs.step(np.zeros((1, 8)))
        clock.tick(command, (envs.data.qvel[0, :2] - before) / envs.dt)
        assert not fell[0] and clock.read(envs.command[0]) == pytest.approx(obs["policy"][0, -3:], abs=1e-6)
        jolts += stood and clock.unsettled > 0
    assert jolts


def test_deploy_gives_the_policy_what_its_env_does_through_a_script_of_commands(fast, monkeypatch):
    keys = dict(forward=[0, 1], turn=[0, 1], randomize=False, history=2, terrain={"steps": 0.05}, height_scan="actor")
    fast.train(**on_the_dog(**keys), export="dog.onnx", learning_rate=1e-4, desired_kl=None)
    seen, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: seen.append(a[2]["obs"][0]) or run(*a))
    Path("drive.txt").write_bytes(b"\xef\xbb\xbf# first stand\r\n0.1 0 0 0\r\n\r\n0.2, 0.5, 0, 0.2  # then go")
    result = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["drive"]("dog.onnx", script="drive.txt")
    assert [part["command"] for part in result["commands"]] == [[0, 0, 0], [0.5, 0, 0.2]] and len(seen) == 15

    envs, policy = robots(1, **keys, physics_step=0.001), fast.load_policy("run/latest.pt")
    envs.terrain.patterns[:] = envs.phase[:] = 0
    for step, theirs in enumerate(seen):
        envs.command[0] = (0.5, 0, 0.2) if step >= 5 else 0
        envs.frames[:, -1 if step else 0 :] = envs.sense(slice(None))
        np.testing.assert_allclose(theirs, (obs := envs.observe())["policy"][0], atol=0.06)
        envs.step(policy(obs))


@pytest.mark.parametrize("text", ["", "1 0.5 0", "1 0,5 0 0", "0 0.5 0 0", "1 nan 0 0", "seconds x y turn"])
@pytest.mark.filterwarnings("ignore:loadtxt")
def test_a_script_that_is_no_list_of_commands_is_refused(text):
    Path("drive.txt").write_text(text)
    with pytest.raises(SystemExit, match="each line"):
        runpy.run_path(str(ROOT / "examples" / "deploy.py"))["read_script"]("drive.txt")
