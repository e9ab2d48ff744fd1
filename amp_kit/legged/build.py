"""From a description to a MuJoCo model with a floor and servos, and to the numbers that the description left out."""

import dataclasses
import math

import mujoco
import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from amp_kit import humanoid
from amp_kit.bodies import count_contacts
from amp_kit.legged.description import HUMANOID, Description, matching
from amp_kit.legged.terrain import SHOWN, SOLID, add_tiles
from amp_kit.legged.urdf import read_urdf, top_speeds
from ppo_kit.errors import KitError

FREE, BALL, SLIDE, HINGE = range(4)
PLANE = mujoco.mjtGeom.mjGEOM_PLANE
ARMATURE = 3e-4  # of a URDF's joint, for each Nm that it can or need give: geared motors have 1e-4 to 5e-4


@dataclasses.dataclass(frozen=True)
class Build:
    spec: mujoco.MjSpec
    model: mujoco.MjModel  # with one position servo for each of `joints`
    root: int
    joints: list[int]  # the driven ones, in the model's order; the arrays below have a number for each
    feet: list[int]
    soles: np.ndarray  # (feet, 3) where each meets the floor, in its own frame
    stance: np.ndarray  # (feet, 3) where that is from the base, in the default pose
    standing: np.ndarray  # qpos in the default pose, with the feet on the floor
    floor: float  # its height
    height: float  # the base's above it, in that pose
    tread: float  # the side of a terrain's tile
    stiffness: np.ndarray
    damping: np.ndarray
    torque_limit: np.ndarray  # infinite where there is none
    speed_limit: np.ndarray  # likewise
    action_scale: np.ndarray
    frame_skip: int


def read_model(description: Description, visuals: bool = False) -> mujoco.MjSpec:
    if description.is_urdf:
        return read_urdf(description.model, visuals)
    is_ours = description.model == HUMANOID
    spec = humanoid.build_spec(planar=False) if is_ours else mujoco.MjSpec.from_file(description.model)
    spec.compiler.discardvisual = not visuals
    return spec


def standalone_xml(description: Description) -> str:
    """The model on a flat floor, needing no other file: a mesh is the convex hull by which it collides."""
    built = build(dataclasses.replace(description, terrain={}))
    spec, model = built.spec, built.model
    for mesh in spec.meshes:
        compiled = model.mesh(mesh.name)
        points = model.mesh_vert[compiled.vertadr[0] :][: compiled.vertnum[0]].astype(float)
        turn = Rotation.from_quat(model.mesh_quat[compiled.id], scalar_first=True)
        hull = turn.apply(points[ConvexHull(points).vertices]) + model.mesh_pos[compiled.id]
        mesh.file, mesh.uservert, mesh.userface, mesh.scale = "", hull.ravel(), [], [1, 1, 1]
        mesh.refpos, mesh.refquat, mesh.usernormal, mesh.usertexcoord = [0, 0, 0], [1, 0, 0, 0], [], []
    for body in spec.bodies[1:] if model.nmesh else ():  # or they would follow from the hulls
        compiled = model.body(body.name)
        body.mass, body.ipos, body.iquat, body.inertia = (
            compiled.mass[0],
            compiled.ipos,
            compiled.iquat,
            compiled.inertia,
        )
        body.explicitinertial, body.fullinertia[0] = True, np.nan
    for part in (*spec.sensors, *spec.actuators):
        spec.delete(part)
    spec.add_key(name="standing", qpos=built.standing)
    spec.meshdir = spec.texturedir = ""
    return spec.to_xml()


def build(description: Description, visuals: bool = False) -> Build:
    try:
        spec = read_model(description, visuals)
        floor = find_or_add_floor(spec)
        given = spec.compile()
        own_speeds = top_speeds(description.model) if description.is_urdf else {}
    except ValueError as error:
        raise KitError(f"MuJoCo cannot load {description.model}: {error}") from None
    if not spec.geom(floor):  # it was dropped with the visuals
        raise KitError(f"the floor of {description.model} collides with nothing: give it a conaffinity, or take it out")
    root, joints = find_robot(given)
    check_ground(given, root, spec.geom(floor).id)
    for part in (*spec.bodies, *spec.joints):
        part.name = part.name or f"#{part.id}"
    names = [spec.joints[joint].name for joint in joints]
    standing, feet, height = stand(given, description, root, joints, names)
    if description.feet:
        bodies = np.flatnonzero(given.body_rootid == root)
        known = [spec.bodies[body].name for body in bodies]
        feet = sorted({int(bodies[i]) for pattern in description.feet for i in matching("feet", pattern, known)})
    feet = [foot for foot in feet if not any(is_below(given, foot, other) for other in feet)]
    for foot in feet:
        below = sum(is_below(given, body, foot) for body in given.jnt_bodyid[joints])
        if foot == root or (below > 1 and not description.feet):
            raise KitError(
                f"the robot would stand on {spec.bodies[foot].name}, which is no foot. "
                "Give a default_pose in which it stands on its legs, or name its feet"
            )
    floor_id, posed = spec.geom(floor).id, mujoco.MjData(given)
    posed.qpos[:] = standing
    mujoco.mj_fwdPosition(given, posed)
    soles = np.array([find_sole(given, posed, floor_id, foot, height) for foot in feet])
    stance = posed.xpos[feet] + np.einsum("fij,fj->fi", posed.xmat[feet].reshape(-1, 3, 3), soles) - posed.xpos[root]
    tread = round((np.abs(stance[:, :2]).max() + 0.65 * height) / 1.4, 2)  # so that the solid tiles reach past a stride

    own_stiffness, own_damping, own_limit = own_servos(given, joints)
    holding = given.body_subtreemass[root] * 9.81 * height  # what one joint needs to keep the whole from toppling
    stiffness = description.per_joint("stiffness", names, np.nan_to_num(own_stiffness, nan=holding))
    damping = description.per_joint("damping", names, np.where(np.isnan(own_damping), 0.03 * stiffness, own_damping))
    torque_limit = description.per_joint("torque_limit", names, own_limit)
    own_armature = given.dof_armature[given.jnt_dofadr[joints]]
    if description.is_urdf:
        own_armature = ARMATURE * np.minimum(torque_limit, holding)
        for pair in np.unique(np.sort(given.geom_bodyid[posed.contact.geom]), axis=0):
            if pair.all():  # a URDF's shapes often overlap around a joint
                spec.add_exclude(bodyname1=spec.bodies[pair[0]].name, bodyname2=spec.bodies[pair[1]].name)
    for joint, armature in zip(joints, description.per_joint("armature", names, own_armature), strict=True):
        spec.joints[joint].armature = armature
    for old in (*spec.keys, *spec.actuators):
        spec.delete(old)
    for joint, kp, kv, limit in zip(joints, stiffness, damping, torque_limit, strict=True):
        spec.joints[joint].actfrclimited = False  # the servo has the limit
        name = spec.joints[joint].name
        servo = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        servo.set_to_position(kp=kp, kv=kv)
        servo.gear[0], servo.ctrllimited, servo.forcelimited = 1, False, bool(limit < math.inf)
        servo.forcerange = (-limit, limit) if limit < math.inf else (0, 0)

    frame_skip = math.ceil(description.control_period / (description.physics_step or given.opt.timestep) - 1e-6)
    spec.option.timestep = description.control_period / frame_skip
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # the others cannot take a servo's damping
    if description.terrain:
        if given.geom_bodyid[floor_id] or max(description.terrain.get(kind, 0) for kind in ("rough", "steps")) > tread:
            raise KitError(f"terrain needs a floor in <worldbody>, and heights within a tile's side, {tread} m")
        add_tiles(spec, spec.geom(floor), touching(given, root, floor_id), tread, SHOWN if visuals else SOLID)
    marked = [spec.bodies[body].name for body in (root, *feet)]
    count_contacts(spec, floor, marked, forces=marked[1:])
    if not any(camera.name == "track" for camera in spec.cameras):
        place = np.array([1.2, -2.4, 0.5]) * max(height, 0.4)
        camera = spec.bodies[root].add_camera(name="track", pos=place, xyaxes=[2, 1, 0, -0.09, 0.18, 1])
        camera.mode = mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM
    return Build(
        spec=spec,
        model=spec.compile(),
        root=root,
        joints=joints,
        feet=feet,
        soles=soles,
        stance=stance,
        standing=standing,
        floor=posed.geom_xpos[floor_id, 2],
        height=height,
        tread=tread,
        stiffness=stiffness,
        damping=damping,
        torque_limit=torque_limit,
        speed_limit=description.per_joint("speed_limit", names, [own_speeds.get(name, np.inf) for name in names]),
        action_scale=description.per_joint("action_scale", names, 0.25),
        frame_skip=frame_skip,
    )


def find_or_add_floor(spec: mujoco.MjSpec) -> str:
    """The name of the first plane. One that is added collides with whatever collides with anything."""
    floor = next((geom for geom in spec.geoms if geom.type == PLANE), None)
    if floor is None:
        checker = dict(builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER, rgb1=[0.42, 0.46, 0.5], rgb2=[0.56, 0.6, 0.64])
        spec.add_texture(name="#floor", type=mujoco.mjtTexture.mjTEXTURE_2D, width=64, height=64, **checker)
        spec.add_material(name="#floor", texuniform=True).textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "#floor"
        spec.worldbody.add_light(pos=[0, 0, 3], dir=[-0.3, 0.5, -1], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        everything = dict(contype=2**31 - 1, conaffinity=2**31 - 1, condim=3)
        floor = spec.worldbody.add_geom(type=PLANE, size=[0, 0, 1], material="#floor", rgba=[1] * 4, **everything)
    floor.name = floor.name or "#floor"
    return floor.name


def find_robot(model: mujoco.MjModel) -> tuple[int, list[int]]:
    """The root body, and the joints to drive: those that have an actuator, or all if none has."""
    if (model.actuator_trntype > mujoco.mjtTrn.mjTRN_JOINTINPARENT.value).any():
        raise KitError("the model has actuators on tendons, sites or bodies. Each must drive one joint")
    movable = np.flatnonzero(model.jnt_type >= SLIDE)
    joints = np.intersect1d(movable, model.actuator_trnid[:, 0]) if model.nu else movable
    if len(joints) < max(model.nu, 1):
        raise KitError("the model needs hinges or slides to drive, with no more than one actuator on each")
    trees = model.body_rootid[model.jnt_bodyid[joints]]
    root = int(np.bincount(trees).argmax())
    if not model.body_jntnum[root] or model.jnt_type[model.body_jntadr[root]] != FREE:
        raise KitError(f"the robot's base, {model.body(root).name or root}, needs a <freejoint/>")
    if abs(model.body_quat[root, 0]) < 0.95:
        raise KitError(f"the robot's base, {model.body(root).name or root}, must start unturned, X forward and Z up")
    return root, joints[trees == root].tolist()


def check_ground(model: mujoco.MjModel, root: int, floor: int) -> None:
    """Heights and falls are measured against the floor, so the robot must have nothing else to stand on."""
    for geom in np.flatnonzero(model.body_weldid[model.geom_bodyid] == 0).tolist():
        if geom != floor and len(touching(model, root, geom)):
            kind = mujoco.mjtGeom(model.geom_type[geom]).name.removeprefix("mjGEOM_").lower()
            name = model.geom(geom).name or f"#{geom}"
            raise KitError(f"the ground must be one plane, and the model has a fixed {kind}, {name}: take it out")


def touching(model: mujoco.MjModel, root: int, geom: int) -> np.ndarray:
    """The robot's geoms that can collide with this one."""
    solid = model.geom_contype & model.geom_conaffinity[geom] | model.geom_conaffinity & model.geom_contype[geom]
    solid[np.r_[model.pair_geom1[model.pair_geom2 == geom], model.pair_geom2[model.pair_geom1 == geom]]] = 1
    return np.flatnonzero((solid != 0) & (model.body_rootid[model.geom_bodyid] == root))


def stand(
    model: mujoco.MjModel, description: Description, root: int, joints: list[int], names: list[str]
) -> tuple[np.ndarray, list[int], float]:
    """qpos in the default pose, upright on the floor; the limbs' lowest bodies near it; and the root's height."""
    data, columns = mujoco.MjData(model), model.jnt_qposadr[joints]
    low, high = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-1e9, 1e9]).T
    data.qpos[:] = model.key_qpos[0] if model.nkey else model.qpos0
    own = np.where((low <= data.qpos[columns]) & (data.qpos[columns] <= high), data.qpos[columns], (low + high) / 2)
    data.qpos[columns] = pose = description.per_joint("default_pose", names, own)
    for i in np.flatnonzero((pose < low) | (pose > high))[:1]:
        raise KitError(f"default_pose: {names[i]} is {pose[i]:g}, outside {low[i]:.2f} to {high[i]:.2f} (radians)")
    first = model.jnt_qposadr[model.body_jntadr[root]]
    data.qpos[first + 3 : first + 7] = 1, 0, 0, 0
    mujoco.mj_kinematics(model, data)

    floor = np.flatnonzero(model.geom_type == PLANE.value)[0]
    geoms = touching(model, root, floor)
    if not len(geoms):
        raise KitError("no geom of the robot collides with the floor. If a scene file holds its contacts, name that")
    gaps = np.array([mujoco.mj_geomDistance(model, data, floor, geom, 1e6, None) for geom in geoms])
    data.qpos[first + 2] -= gaps.min()
    height = data.qpos[first + 2] - data.geom_xpos[floor, 2]
    bodies, above = model.geom_bodyid[geoms], (gaps - gaps.min()) / height
    in_line = np.array([[is_below(model, a, b) or is_below(model, b, a) for a in bodies] for b in bodies])
    lowest = above <= np.where(in_line, above, np.inf).min(1) + 0.01  # a shin is near the floor too
    return data.qpos.copy(), np.unique(bodies[lowest & (above < 0.25)]).tolist(), height


def find_sole(model: mujoco.MjModel, data: mujoco.MjData, floor: int, foot: int, height: float) -> np.ndarray:
    """In the foot's frame: beneath the middle of its lowest geoms, or the low end of one that reaches up the leg."""
    solids = touching(model, model.body_rootid[foot], floor)
    geoms = [geom for geom in solids if (body := model.geom_bodyid[geom]) == foot or is_below(model, body, foot)]
    if not geoms:
        raise KitError(f"feet: {model.body(foot).name} has no geom that collides with the floor")
    points = np.zeros((len(geoms), 6))
    for geom, nearest in zip(geoms, points, strict=True):
        mujoco.mj_geomDistance(model, data, floor, geom, 1e6, nearest)
    lowest, middles = points[:, 3:], data.geom_xpos[geoms]
    is_flat = middles[:, 2] - lowest[:, 2] < 0.1 * height
    lowest[is_flat, :2] = middles[is_flat, :2]
    sole = lowest[lowest[:, 2] < lowest[:, 2].min() + 0.01 * height].mean(0)
    return (sole - data.xpos[foot]) @ data.xmat[foot].reshape(3, 3)


def is_below(model: mujoco.MjModel, body: int, ancestor: int) -> bool:
    return body > 0 and (model.body_parentid[body] == ancestor or is_below(model, model.body_parentid[body], ancestor))


def own_servos(model: mujoco.MjModel, joints: list[int]) -> np.ndarray:
    """The stiffness, damping and torque limit that the model gives each joint. Without a servo the gains are NaN."""
    values = np.tile([[np.nan], [np.nan], [np.inf]], len(joints))
    values[2] = np.where(model.jnt_actfrclimited[joints], np.abs(model.jnt_actfrcrange[joints]).min(1), np.inf)
    for actuator in map(model.actuator, np.flatnonzero(np.isin(model.actuator_trnid[:, 0], joints))):
        i, gear, (_, spring, damper) = joints.index(actuator.trnid[0]), abs(actuator.gear[0]), -actuator.biasprm[:3]
        if actuator.biastype[0] and spring > 0:
            values[:2, i] = spring * gear**2, damper * gear**2
        elif actuator.ctrllimited[0]:
            values[2, i] = min(values[2, i], np.abs(actuator.ctrlrange).min() * actuator.gainprm[0] * gear)
        if actuator.forcelimited[0]:
            values[2, i] = min(values[2, i], np.abs(actuator.forcerange).min() * gear)
    return values
