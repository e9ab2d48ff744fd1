"""Conversions whose answers are known, and the real files."""

import json

import gymnasium as gym
import kit_samples as kit
import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit_samples import MODEL, PLANAR, convert, hop, limp, sample
from scipy.spatial.transform import Rotation

from amp_kit import synthetic_walk
from amp_kit.convert import convert_motion
from amp_kit.geometry import about
from amp_kit.hinges import compose, fit_hinges
from amp_kit.joint_names import CONVENTIONS
from amp_kit.preview import find_problems
from ppo_kit.errors import KitError

ROBOT = mujoco.MjModel.from_xml_string(kit.ROBOT)
GAITS = ["deepmimic:walk", "deepmimic:run", "cmu/02_01.bvh", "animated_drawings/zombie.bvh"]
GAITS += ["isaaclab/humanoid_walk.npz", "isaaclab/humanoid_run.npz"]
TRICKS = "backflip cartwheel crawl dance_a dance_b getup_facedown getup_faceup jump kick punch roll spin spinkick"
TRICKS += " 0walk_forward turn_left0 turn_left1 turn_right0 turn_right1"


def assert_is_the_limp(result, atol=0.02):
    assert result.fps == kit.FPS
    np.testing.assert_allclose(result.qpos, limp(), atol=atol)


@pytest.mark.parametrize("name", kit.WRITERS)
def test_each_format_is_told_by_content_and_gives_the_poses_it_was_written_from(tmp_path, name):
    result = convert(tmp_path, kit.WRITERS[name](), fps=kit.FPS if name == "CSV" else None)
    assert result.notes[0].startswith(f"format: {name}")
    assert_is_the_limp(result)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    order=st.permutations("XYZ"),
    unit=st.floats(0.001, 2),
    axes=st.sampled_from(list(Rotation.create_group("O").as_matrix().round())),
    heading=st.floats(-3, 3),
    place=st.tuples(*[st.floats(-50, 50)] * 3),
)
def test_channel_order_unit_axes_heading_and_place_do_not_matter(tmp_path_factory, order, unit, axes, heading, place):
    qpos, turn = limp().copy(), Rotation.from_rotvec([0, 0, heading])
    qpos[:, :3], qpos[:, 3:7] = turn.apply(qpos[:, :3]) + place, turn.as_quat(scalar_first=True)
    assert_is_the_limp(convert(tmp_path_factory.getbasetemp(), kit.bvh(qpos, "".join(order), unit, axes)))


def test_a_t_pose_with_splayed_legs_at_rest_gives_the_same_clip(tmp_path):
    rest = {
        f"{side}_{limb}": about("x", sign * (np.pi / 2 if index >= 3 else 0.35))
        for side, sign in (("left", 1), ("right", -1))
        for index, limb in enumerate(kit.LIMBS)
    }
    assert_is_the_limp(convert(tmp_path, kit.bvh(rest=rest)))


def test_a_rest_pose_that_is_no_pose_gives_the_same_limbs(tmp_path):
    rest = {body: about("y", 1.5 * (-1) ** index) for index, body in enumerate(kit.BODIES)}
    result = convert(tmp_path, kit.bvh(rest=rest))
    assert any("not upright" in note for note in result.notes)
    got, wanted = kit.kinematics(result.qpos)[0], kit.kinematics(limp())[0]
    for upper, lower in (("left_thigh", "left_foot"), ("right_upper_arm", "right_hand")):
        np.testing.assert_allclose(got[lower] - got[upper], wanted[lower] - wanted[upper], atol=0.01)


def test_a_rest_pose_that_is_no_pose_keeps_the_twist_of_torso_and_feet(tmp_path):
    qpos, twists = limp().copy(), [MODEL.joint(name).qposadr[0] for name in ("chest_z", "left_ankle_z")]
    qpos[:, twists[1]] = 0.4
    rest = {body: about("y", 1.5 * (-1) ** index) for index, body in enumerate(kit.BODIES)}
    result = convert(tmp_path, kit.bvh(qpos, rest=rest, toes=0.15))
    assert result.qpos[:, twists].mean(0) == pytest.approx([0.3, 0.4], abs=0.04)
    assert result.errors["torso_degrees"] < 1 and result.errors["feet_degrees"] < 2


def test_the_report_gives_the_twist_that_a_plane_loses(tmp_path):
    qpos = np.tile(MODEL.qpos0, (10, 1))
    qpos[:, [MODEL.joint(name).qposadr[0] for name in ("chest_z", "left_ankle_z")]] = np.radians([20, -30])
    for content in (kit.bvh(qpos, toes=0.15), kit.deepmimic(qpos)):
        assert (
            "twist: the torso is 20.0 degrees off on average, and the feet 15.0"
            in convert(tmp_path, content, PLANAR).notes
        )


def test_an_animal_s_skeleton_is_refused_unless_it_is_said_to_be_a_person_s(tmp_path):
    dog = limp().copy()
    dog[:, 3:7] = Rotation.from_rotvec([0, 1.5, 0]).as_quat(scalar_first=True)
    dog[:, [MODEL.joint(name).qposadr[0] for name in kit.HINGES if name.endswith(("hip_y", "shoulder_y"))]] -= 1.5
    for content in (kit.bvh(dog), kit.bvh(names=kit.NAMES | {"head": "Tail1"})):
        with pytest.raises(KitError, match="animal.*--as-human"):
            convert(tmp_path, content)
        assert len(convert(tmp_path, content, as_human=True).qpos) > 10
    assert len(convert(tmp_path, kit.bvh(names=kit.NAMES | {"head": "Ponytail"})).qpos) > 10


def test_a_crawl_keeps_its_up_axis_and_the_option_overrides_it(tmp_path):
    qpos = limp().copy()
    qpos[:, 3:7] = Rotation.from_rotvec([0, 1.5, 0]).as_quat(scalar_first=True)
    np.testing.assert_allclose(convert(tmp_path, kit.bvh(qpos)).qpos[:, 3:7], qpos[:, 3:7], atol=0.01)
    assert any("wrong --up" in note for note in convert(tmp_path, kit.bvh(qpos), up="z").notes)


@pytest.mark.parametrize("held", [1, 5])
def test_a_leading_t_pose_is_dropped(tmp_path, held):
    t_pose = MODEL.qpos0.copy()
    t_pose[[MODEL.joint(f"{side}_shoulder_x").qposadr[0] for side in ("left", "right")]] = 1.57, -1.57
    assert_is_the_limp(convert(tmp_path, kit.bvh(np.vstack([*[t_pose] * held, limp()]))))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_usual_joint_names_are_recognized(tmp_path, convention):
    names = dict(kit.NAMES)
    for side in ("left", "right"):
        usual = CONVENTIONS[convention].format(side=side.title() + "_", s=side[0].upper()).split()
        names |= {f"{side}_{limb}": f"Bip01 {name}" for limb, name in zip(kit.LIMBS, usual, strict=True)}
    assert_is_the_limp(convert(tmp_path, kit.bvh(names=names)))


@pytest.mark.parametrize(
    "usual",
    [
        "m_avg_{S}_Hip m_avg_{S}_Knee m_avg_{S}_Ankle m_avg_{S}_Shoulder m_avg_{S}_Elbow m_avg_{S}_Wrist",
        "{s}ThighBend {s}Shin {s}Foot {s}ShldrBend {s}ForearmBend {s}Hand",
        "{Side}Leg {Side}Shin {Side}Foot {Side}Arm {Side}ForeArm {Side}Hand",
        "UpperLeg_{S} LowerLeg_{S} Foot_{S} UpperArm_{S} LowerArm_{S} Hand_{S}",
        "thigh_{s} calf_{s} foot_{s} upperarm_{s} lowerarm_{s} hand_{s}",
    ],
)
@pytest.mark.parametrize("prefix", ["", "rig:"])
def test_names_as_exporters_write_them_are_recognized_and_an_exact_one_wins(tmp_path, usual, prefix):
    names = kit.NAMES | {"head": "ik_foot_r"}
    for side in ("left", "right"):
        names |= zip(
            (f"{side}_{limb}" for limb in kit.LIMBS),
            usual.format(s=side[0], S=side[0].upper(), Side=side.title()).split(),
            strict=True,
        )
    result = convert(tmp_path, kit.bvh(names={body: prefix + name for body, name in names.items()}))
    limbs = [MODEL.joint(name).qposadr[0] for name in kit.HINGES if "neck" not in name]
    np.testing.assert_allclose(result.qpos[:, limbs], limp()[:, limbs], atol=0.02)


def test_other_joint_names_go_in_a_mapping(tmp_path):
    text = kit.bvh(names=kit.NAMES | {"left_shin": "Knie", "right_hand": "Pfote"})
    with pytest.raises(KitError, match=r"right_wrist, left_knee.*Pfote.*Knie.*--mapping"):
        convert(tmp_path, text)
    mapping = {"left_knee": "Knie", "right_wrist": "Pfote"}
    assert_is_the_limp(convert(tmp_path, text, mapping=mapping))
    for wrong, message in [
        ({"left_knee": "Nase"}, "Nase"),
        ({"nose": "Knie"}, "nose"),
        ({"left_hip": "Pfote"}, "below"),
    ]:
        with pytest.raises(KitError, match=message):
            convert(tmp_path, text, mapping=mapping | wrong)


def test_a_walk_round_a_circle_is_straight_in_the_plane(tmp_path):
    flat, qpos = (synthetic_walk(f"Humanoid{n}D-v0")["qpos"][::2] for n in (2, 3))
    angle = qpos[:, 0] / 3
    qpos[:, :2] = 3 * np.c_[np.sin(angle), 1 - np.cos(angle)]
    qpos[:, 3:7] = Rotation.from_rotvec(angle[:, None] * [0, 0, 1]).as_quat(scalar_first=True)
    np.testing.assert_allclose(convert(tmp_path, kit.bvh(qpos), PLANAR).qpos, flat, atol=0.02)


def test_a_leg_that_cleared_the_floor_sideways_is_bent_in_the_plane(tmp_path):
    qpos = np.tile(MODEL.qpos0, (60, 1))
    qpos[:, 2] -= 0.03
    for joint, angle in {"right_hip_y": -0.27, "right_knee": 0.54, "right_ankle_y": -0.27, "left_hip_x": 0.5}.items():
        qpos[:, MODEL.joint(joint).qposadr[0]] = angle
    swing = np.linspace(0, 10 * np.pi, 60)
    qpos[:, MODEL.joint("left_hip_y").qposadr[0]] = 0.15 * np.sin(swing)
    qpos[:, MODEL.joint("left_ankle_y").qposadr[0]] = -0.15 * np.sin(swing)
    feet = kit.kinematics(convert(tmp_path, kit.deepmimic(qpos), PLANAR).qpos, PLANAR)[0]
    assert feet["right_foot"][:, 2].max() < 0.05 + 0.02 and feet["left_foot"][:, 2].min() > 0.05 - 0.01


def test_a_jump_keeps_its_flight_on_a_floor_that_drifts(tmp_path):
    qpos, time = np.tile(MODEL.qpos0, (90, 1)), np.arange(90) / kit.FPS
    qpos[:, 2] += np.maximum(0.4 - 4.9 * (time - 1.5) ** 2, 0)
    drifting = qpos.copy()
    drifting[:, 2] += 0.03 * time
    np.testing.assert_allclose(convert(tmp_path, kit.bvh(drifting)).qpos, qpos, atol=0.015)


def test_a_loop_is_repeated_with_the_root_carried_on(tmp_path):
    result = convert(tmp_path, kit.deepmimic(limp()[:37], loop="wrap"))
    assert len(result.qpos) > 4 * kit.FPS
    np.testing.assert_allclose(result.qpos[:73], limp(), atol=0.01)


def test_trimming_keeps_the_seconds_asked_for(tmp_path):
    result = convert(tmp_path, kit.deepmimic(), start=0.5, end=1.5)
    np.testing.assert_allclose(result.qpos[:, 7:], limp()[15:46, 7:], atol=1e-6)
    assert not result.qpos[0, :2].any()
    with pytest.raises(KitError, match=r"--start 9.*2\.40 s"):
        convert(tmp_path, kit.deepmimic(), start=9)


@pytest.mark.parametrize("model", [MODEL, PLANAR], ids=["3D", "2D"])
def test_a_mirrored_clip_is_the_reflection(tmp_path, model):
    plain, mirrored = (convert(tmp_path, kit.bvh(), model, mirror=mirror).qpos for mirror in (False, True))
    plain, mirrored = kit.kinematics(plain, model)[0], kit.kinematics(mirrored, model)[0]
    for a, b in [("left_hand", "right_hand"), ("right_foot", "left_foot"), ("head", "head")]:
        np.testing.assert_allclose(mirrored[a], plain[b] * [1, -1, 1], atol=1e-9)


def test_hinges_pass_gimbal_lock_without_a_flip():
    sweep = np.linspace(1.0, 2.1, 120)
    target = about("y", 0.03) @ about("z", 0.02) @ about("x", sweep)
    angles = fit_hinges(target, "yxz", np.array([[-3.1, 3.1]] * 3), 120, np.ones(3))
    naive = Rotation.from_matrix(target).as_euler("YXZ")
    assert np.abs(np.diff(naive, axis=0)).max() > 0.4 > 0.2 > np.abs(np.diff(angles, axis=0)).max()
    assert Rotation.from_matrix(compose("yxz", angles)[0].swapaxes(1, 2) @ target).magnitude().max() < 0.25


def test_robot_formats_go_by_joint_name_onto_any_model(tmp_path):
    content = kit.amp_rsl_rl(hop(), ["a", "b", "Schwanz"])
    with pytest.raises(KitError, match=r"no column for the model's tail.*Schwanz"):
        convert(tmp_path, content, ROBOT)
    np.testing.assert_allclose(convert(tmp_path, content, ROBOT, mapping={"tail": "Schwanz"}).qpos, hop(), atol=1e-9)
    still = convert(tmp_path, content, ROBOT, mapping={"tail": None})
    assert not still.qpos[:, 9].any() and "not used: Schwanz" in still.notes
    mirrored = convert(tmp_path, kit.gmr(hop()), ROBOT, mirror=True, quaternions="xyzw").qpos
    np.testing.assert_allclose(mirrored[:, 7:], hop()[:, [8, 7, 9]] * [-1, -1, 1])


def test_unnamed_columns_must_fit_the_model_or_be_mapped(tmp_path):
    with pytest.raises(KitError, match="28 unnamed columns and the model 3"):
        convert(tmp_path, kit.gmr(), ROBOT)
    result = convert(tmp_path, kit.gmr(), ROBOT, mapping={"a": 2, "b": 9, "tail": 0}, quaternions="xyzw")
    np.testing.assert_allclose(result.qpos[:, 7:], limp()[:, [9, 16, 7]])


def test_a_planar_robot_takes_the_root_on_its_slides(tmp_path):
    model = gym.make("Hopper-v5").unwrapped.model
    qpos = convert(tmp_path, kit.gmr(hop()), model, joint_order="model", quaternions="xyzw").qpos
    positions, turns = kit.kinematics(qpos, model)
    np.testing.assert_allclose(positions["torso"], hop()[:, :3], atol=1e-9)
    np.testing.assert_allclose(turns["torso"][0], Rotation.from_rotvec([0, 0.2, 0]).as_matrix(), atol=1e-9)


def test_exponential_maps_become_hinge_angles_on_another_model(tmp_path):
    spec = mujoco.MjSpec.from_string(kit.ROBOT)
    spec.delete(spec.joint("tail"))
    limb = spec.body("base").add_body(name="limb")
    limb.add_geom(size=[0.02, 0, 0])
    for axis, direction in (("z", [0, 0, 1]), ("x", [-1, 0, 0]), ("y", [0, 1, 0])):
        limb.add_joint(name=f"left_shoulder_{axis}", axis=direction)
    model = spec.compile()
    qpos = convert(tmp_path, kit.isaaclab(), model, mapping={"a": None, "b": None}).qpos
    turns = kit.kinematics(limp())[1]
    wanted = turns["torso"].swapaxes(1, 2) @ turns["left_upper_arm"]
    np.testing.assert_allclose(kit.kinematics(qpos, model)[1]["limb"], wanted, atol=1e-6)


def test_degrees_are_named(tmp_path):
    with pytest.raises(KitError, match=r"a reaches.*degrees"):
        convert(tmp_path, kit.gmr(hop(), dof_pos=np.degrees(hop()[:, 7:])), ROBOT, quaternions="xyzw")


def test_options_that_do_not_apply_are_refused(tmp_path):
    for content, options, message in [
        (kit.bvh(), {"model": ROBOT}, "Humanoid2D-v0"),
        (kit.gmr(), {"up": "y"}, "--up"),
        (kit.deepmimic(), {"mapping": {"head": "x"}}, "--mapping"),
        (kit.gmr(), {"fps": 60}, "--fps.*says 30"),
        (kit.bvh(), {"fps": 60}, "--fps.*says 30"),
        (kit.bvh(), {"quaternions": "wxyz"}, "--quaternions"),
        (kit.mimickit(), {"quaternions": "wxyz", "mapping": dict.fromkeys(kit.HINGES)}, "--quaternions"),
        (kit.deepmimic(), {"joint_order": "model"}, "--joint-order"),
        (kit.gmr(), {"joint_order": "model", "mapping": {"chest_x": 0}}, "--joint-order"),
    ]:
        with pytest.raises(KitError, match=message):
            convert(tmp_path, content, **options)


@pytest.mark.parametrize("model", [MODEL, PLANAR], ids=["3D", "2D"])
@pytest.mark.parametrize("name", GAITS)
def test_real_gaits_keep_their_limbs_and_stand_on_the_floor(name, model):
    result = convert_motion(sample(name), model)
    assert result.errors["limb_degrees"] < 2 and result.errors["stance_max"] < 0.02
    assert result.qpos[:, 0].max() > 3 and result.qpos[0, 0] == 0


@pytest.mark.parametrize("name", ["cmu/05_20-mb.bvh", *(f"deepmimic:{trick}" for trick in TRICKS.split())])
def test_real_acrobatics_convert_within_the_limits_and_without_flips(name):
    for model in (MODEL, PLANAR):
        result = convert_motion(sample(name), model)
        assert not [problem for problem in find_problems(model, result.qpos, result.fps) if "limit" in problem]
        assert np.abs(np.diff(result.qpos[:, -model.nu :], axis=0)).max() * result.fps < 60


def test_what_is_known_of_the_real_files_is_detected():
    for name, facts in {
        "cmu/05_20-mb.bvh": ["T-pose", "up axis: y", "CMU units", "1095 frames at 120 fps"],
        "animated_drawings/zombie.bvh": ["up axis: z"],
        "mimickit/humanoid_walk.pkl": ["NaN throughout", "played 4 times", "1.27 m/s"],
        "isaaclab/humanoid_walk.npz": ["held 2 times", "77 frames at 30 fps", "1.5"],
    }.items():
        notes = json.dumps(convert_motion(sample(name), MODEL).notes)
        assert all(fact in notes for fact in facts) and "animal" not in notes, notes


def test_a_real_dance_whose_rest_pose_is_no_pose_keeps_its_twisted_torso():
    result = convert_motion(sample("animated_drawings/jesse_dance.bvh"), MODEL)
    assert np.degrees(result.qpos[:, MODEL.joint("chest_z").qposadr[0]].mean()) == pytest.approx(-23, abs=1)
    assert result.errors["stance_max"] < 0.2
