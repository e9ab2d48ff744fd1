"""The humanoid's bones, shapes, masses and joint limits, with the proportions of DeepMimic's (Peng et al. 2018).

X is forward, Y left and Z up. With every joint at zero the body stands upright with its arms down, and every body's
frame is the world's. A positive angle about Y swings a hanging limb backward, so knees bend positive, elbows negative.
"""

STANDING_HEIGHT = 0.881416  # of the pelvis, whose origin lies between the hip joints
THIGH, SHIN = 0.421546, 0.409870
SIDES = ("right", "left")
FEET = ("right_foot", "left_foot")
HANDS = ("right_hand", "left_hand")

# Limits in radians of each hinge, outermost first, for the right side. Three hinges lock when the middle one reaches
# 90 degrees, so the middle one is the axis that walks, runs and kicks use least.
HINGES = {
    "chest": {"y": (-1.0, 1.5), "x": (-1.0, 1.0), "z": (-1.2, 1.2)},
    "neck": {"y": (-1.2, 1.2), "x": (-1.0, 1.0), "z": (-1.4, 1.4)},
    "hip": {"y": (-2.8, 1.2), "z": (-1.4, 1.4), "x": (-1.6, 1.0)},
    "knee": {"y": (-0.05, 2.8)},
    "ankle": {"y": (-1.0, 1.2), "x": (-0.9, 0.9), "z": (-1.0, 1.0)},
    "shoulder": {"x": (-3.4, 1.8), "z": (-1.55, 1.55), "y": (-3.4, 2.0)},
    "elbow": {"y": (-2.8, 0.05)},
}
AXES = {"x": "1 0 0", "y": "0 1 0", "z": "0 0 1"}
COLOURS = {"right": "0.9 0.45 0.15 1", "left": "0.2 0.5 0.85 1", "trunk": "0.85 0.82 0.75 1"}


def hinges_xml(joint: str, planar: bool, side: str = "") -> str:
    """The hinges of one joint, named like `chest_x`, `left_hip_y` and `left_knee`."""
    lines = []
    for axis, (low, high) in HINGES[joint].items():
        if planar and (axis != "y" or joint == "neck"):
            continue
        if side == "left" and axis != "y":
            low, high = -high, -low
        name = "_".join(filter(None, (side, joint, axis if len(HINGES[joint]) > 1 else "")))
        lines.append(f'<joint name="{name}" axis="{AXES[axis]}" range="{low} {high}"/>')
    return "".join(lines)


def arm_xml(side: str, planar: bool) -> str:
    y, rgba = (0.18311 if side == "left" else -0.18311), COLOURS[side]
    return f"""
    <body name="{side}_upper_arm" pos="-0.02405 {y} 0.2435">
      {hinges_xml("shoulder", planar, side)}
      <geom name="{side}_upper_arm" type="capsule" pos="0 0 -0.14" size="0.045 0.09" mass="1.5" rgba="{rgba}"/>
      <body name="{side}_lower_arm" pos="0 0 -0.274788">
        {hinges_xml("elbow", planar, side)}
        <geom name="{side}_lower_arm" type="capsule" pos="0 0 -0.12" size="0.04 0.0675" mass="1" rgba="{rgba}"/>
        <body name="{side}_hand" pos="0 0 -0.258947">
          <geom name="{side}_hand" size="0.04" mass="0.5" rgba="{rgba}"/>
        </body>
      </body>
    </body>"""


def leg_xml(side: str, planar: bool) -> str:
    y, rgba = (0.084887 if side == "left" else -0.084887), COLOURS[side]
    return f"""
    <body name="{side}_thigh" pos="0 {y} 0">
      {hinges_xml("hip", planar, side)}
      <geom name="{side}_thigh" type="capsule" pos="0 0 -0.21" size="0.055 0.15" mass="4.5" rgba="{rgba}"/>
      <body name="{side}_shin" pos="0 0 {-THIGH}">
        {hinges_xml("knee", planar, side)}
        <geom name="{side}_shin" type="capsule" pos="0 0 -0.19" size="0.05 0.145" mass="3" rgba="{rgba}"/>
        <body name="{side}_foot" pos="0 0 {-SHIN}">
          {hinges_xml("ankle", planar, side)}
          <geom name="{side}_foot" type="box" pos="0.045 0 -0.0225" size="0.0885 0.045 0.0275" mass="1" rgba="{rgba}"/>
        </body>
      </body>
    </body>"""


def body_xml(planar: bool, attachments: str = "") -> str:
    """The MJCF `<body>` tree, for a model whose angles are radians. `attachments` (a camera, say) go on the pelvis."""
    root = '<freejoint name="root"/>'
    if planar:
        root = f"""
        <joint name="root_x" type="slide" axis="1 0 0" armature="0" damping="0"/>
        <joint name="root_z" type="slide" axis="0 0 1" armature="0" damping="0" ref="{STANDING_HEIGHT}"/>
        <joint name="root_pitch" axis="0 1 0" armature="0" damping="0"/>"""
    rgba = COLOURS["trunk"]
    return f"""
    <body name="pelvis" pos="0 0 {STANDING_HEIGHT}">
      {root}{attachments}
      <geom name="pelvis" pos="0 0 0.07" size="0.09" mass="6" rgba="{rgba}"/>
      <body name="torso" pos="0 0 0.236151">
        {hinges_xml("chest", planar)}
        <geom name="torso" pos="0 0 0.12" size="0.11" mass="14" rgba="{rgba}"/>
        <geom name="collar" type="capsule" fromto="-0.024 -0.17 0.235 -0.024 0.17 0.235" size="0.035" mass="0"
              contype="0" conaffinity="0" rgba="{rgba}"/>
        <body name="head" pos="0 0 0.223894">
          {hinges_xml("neck", planar)}
          <geom name="head" pos="0 0 0.175" size="0.1025" mass="2" rgba="{rgba}"/>
        </body>
        {"".join(arm_xml(side, planar) for side in SIDES)}
      </body>
      {"".join(leg_xml(side, planar) for side in SIDES)}
    </body>"""
