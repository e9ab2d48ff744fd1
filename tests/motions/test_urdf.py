"""A maker's URDF, as a described robot."""

import importlib.util
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from dog_clips import hold, robots
from harness import ROOT

from ppo_kit.errors import KitError

INERTIAL = '<inertial><mass value="{}"/><inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial>'
LEG = """
<joint name="{0}_hip" type="revolute"><parent link="trunk"/><child link="{0}_leg"/><origin xyz="{1} {2} 0"/>
  <axis xyz="0 1 0"/><limit lower="-1" upper="1" effort="30" velocity="21"/></joint>
<link name="{0}_leg">{3}</link>
<joint name="{0}_ankle" type="fixed"><parent link="{0}_leg"/><child link="{0}_toe"/><origin xyz="0 0 -0.25"/></joint>
<link name="{0}_toe">{3}<collision><geometry><sphere radius="0.02"/></geometry></collision></link>
"""
CORNERS = [f"v {x} {y} {z}" for x in (-200, 200) for y in (-100, 100) for z in (-40, 60)]
FACES = "1 2 4,1 4 3,5 7 8,5 8 6,1 5 6,1 6 2,3 4 8,3 8 7,1 3 7,1 7 5,2 6 8,2 8 4".split(",")


def write_urdf(collision="trunk.obj", visual="trunk.dae", encoding="utf-8"):
    """A table on four legs, laid out as a ROS package, whose base has no mass and whose mesh is in millimetres."""
    for folder in ("urdf", "meshes"):
        Path("table_description", folder).mkdir(parents=True, exist_ok=True)
    Path("table_description/meshes/trunk.obj").write_text("\n".join(CORNERS + [f"f {face}" for face in FACES]))
    mesh = '<geometry><mesh filename="package://table_description/meshes/{}" scale="0.001 0.001 0.001"/></geometry>'
    places = dict(FR=(0.2, -0.1), FL=(0.2, 0.1), RR=(-0.2, -0.1), RL=(-0.2, 0.1))
    text = f"""<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?><!-- für ROS --><robot name="table">
        <link name="base"/><joint name="fix" type="fixed"><parent link="base"/><child link="trunk"/></joint>
        <link name="trunk">{INERTIAL.format(5)}
          <visual>{mesh.format(visual)}</visual><collision>{mesh.format(collision)}</collision></link>
        {"".join(LEG.format(name, *place, INERTIAL.format(0.2)) for name, place in places.items())}</robot>"""
    Path(path := "table_description/urdf/table.urdf").write_text(text, encoding=encoding)
    return dict(description=None, model=path, randomize=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "iso-8859-1"])
def test_a_urdf_floats_has_its_limits_and_stands(encoding):
    envs = robots(**write_urdf(encoding=encoding))
    told = envs.deployment
    assert told["joint_names"] == ["FR_hip", "FL_hip", "RR_hip", "RL_hip"] and len(told["feet"]) == 4
    assert (told["torque_limit"], told["speed_limit"], told["joint_limits"]) == ([30] * 4, [21] * 4, [[-1, 1]] * 4)
    assert envs.model.body_subtreemass[1] == pytest.approx(6.6) and envs.height == pytest.approx(0.27)
    assert not any(terminated.any() for _, _, terminated, *_ in hold(envs, 50)) and envs.touching.all()


def test_a_urdf_s_joints_get_an_armature_unless_the_description_gives_one():
    assert 0.003 < robots(**write_urdf()).model.dof_armature[6] < 0.015
    assert robots(**write_urdf(), armature={"F*": 0.5}).model.dof_armature[6:8].tolist() == [0.5, 0.5]
    assert robots(armature=0.5).model.dof_armature[6] == 0.5


def test_the_exported_model_needs_no_mesh_file_and_has_the_same_body():
    envs = robots(**write_urdf())
    text = envs.deployment["mjcf"]
    Path("table_description/meshes/trunk.obj").unlink()
    model = mujoco.MjModel.from_xml_string(text)
    for field in ("body_mass", "body_inertia", "body_ipos", "dof_armature", "geom_rbound", "geom_pos"):
        np.testing.assert_allclose(getattr(model, field), getattr(envs.model, field), atol=1e-5)


@pytest.mark.parametrize(("visual", "drawn"), [("trunk.obj", 1), ("trunk.dae", 5)])
def test_visual_meshes_are_shown_if_they_can_be_read_and_otherwise_the_collision_shapes(visual, drawn):
    model = gym.make("Robot-v0", **write_urdf(visual=visual)).unwrapped.model_for_show
    assert np.count_nonzero(model.geom_group[1:] < 3) == drawn


def test_a_robot_that_would_lie_on_its_belly_is_refused():
    keys = write_urdf()
    Path(keys["model"]).write_text(Path(keys["model"]).read_text().replace("0 0 -0.25", "0.25 0 0"))
    with pytest.raises(KitError, match="would stand on base, which is no foot. Give a default_pose"):
        robots(**keys)
    assert "stands 0.23 m high on FR_leg" in robots(**keys, default_pose=1.0).introduction


def test_a_broken_urdf_is_refused_with_the_cause():
    with pytest.raises(KitError, match=r"the collision mesh package://table_description/meshes/hull\.stl is not near"):
        robots(**write_urdf(collision="hull.stl"))
    Path("cut.urdf").write_text('<robot name="cut">\n<link')
    Path("bare.urdf").write_text('<robot name="bare"><link name="world"/></robot>')
    for model, words in (("cut.urdf", "line 2"), ("bare.urdf", "no link"), ("none.urdf", "No such file")):
        with pytest.raises(KitError, match=words):
            robots(description=None, model=model)


@pytest.mark.skipif(not importlib.util.find_spec("pybullet_data"), reason="no pybullet")
def test_pybullet_s_a1_loads_as_it_is_and_stands():
    envs = robots(description=str(ROOT / "examples" / "a1" / "a1.toml"), push=0)
    assert envs.deployment["feet"] == ["FR_lower", "FL_lower", "RR_lower", "RL_lower"]
    assert not any(terminated.any() for _, _, terminated, *_ in hold(envs, 100)) and envs.touching.all()
