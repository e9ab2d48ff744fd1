<mujoco model="dog">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <geom contype="0" conaffinity="0" rgba="0.85 0.55 0.25 1"/>
    <joint axis="0 1 0" armature="0.02"/>
    <position kp="60" kv="2" forcerange="-25 25" inheritrange="1"/>
    <default class="hip"><joint range="-0.6 2.0"/></default>
    <default class="knee"><joint range="-2.6 -0.2"/></default>
    <default class="limb"><geom type="capsule" size="0.018" fromto="0 0 0 0 0 -0.17"/></default>
    <default class="foot"><geom size="0.022" contype="1" rgba="0.2 0.2 0.2 1"/></default>
  </default>
  <asset>
    <texture name="floor" type="2d" builtin="checker" rgb1="0.42 0.46 0.5" rgb2="0.56 0.6 0.64" width="64" height="64"/>
    <material name="floor" texture="floor" texuniform="true" texrepeat="2 2"/>
  </asset>
  <worldbody>
    <light directional="true" dir="-0.3 0.5 -1" castshadow="false"/>
    <geom name="floor" type="plane" size="0 0 1" material="floor" conaffinity="1" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.3">
      <freejoint name="root"/>
      <camera name="track" mode="trackcom" pos="0 -1.1 0.3" xyaxes="1 0 0 0 0.3 1"/>
      <geom type="box" size="0.24 0.09 0.04" mass="6"/>
      <body name="front_left_thigh" pos="0.2 0.11 0">
        <joint name="front_left_hip" class="hip"/>
        <geom class="limb"/>
        <body name="front_left_shin" pos="0 0 -0.18">
          <joint name="front_left_knee" class="knee"/>
          <geom class="limb"/>
          <body name="front_left_foot" pos="0 0 -0.18"><geom class="foot"/></body>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.2 -0.11 0">
        <joint name="front_right_hip" class="hip"/>
        <geom class="limb"/>
        <body name="front_right_shin" pos="0 0 -0.18">
          <joint name="front_right_knee" class="knee"/>
          <geom class="limb"/>
          <body name="front_right_foot" pos="0 0 -0.18"><geom class="foot"/></body>
        </body>
      </body>
      <body name="rear_left_thigh" pos="-0.2 0.11 0">
        <joint name="rear_left_hip" class="hip"/>
        <geom class="limb"/>
        <body name="rear_left_shin" pos="0 0 -0.18">
          <joint name="rear_left_knee" class="knee"/>
          <geom class="limb"/>
          <body name="rear_left_foot" pos="0 0 -0.18"><geom class="foot"/></body>
        </body>
      </body>
      <body name="rear_right_thigh" pos="-0.2 -0.11 0">
        <joint name="rear_right_hip" class="hip"/>
        <geom class="limb"/>
        <body name="rear_right_shin" pos="0 0 -0.18">
          <joint name="rear_right_knee" class="knee"/>
          <geom class="limb"/>
          <body name="rear_right_foot" pos="0 0 -0.18"><geom class="foot"/></body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_hip" class="hip"/>
    <position joint="front_left_knee" class="knee"/>
    <position joint="front_right_hip" class="hip"/>
    <position joint="front_right_knee" class="knee"/>
    <position joint="rear_left_hip" class="hip"/>
    <position joint="rear_left_knee" class="knee"/>
    <position joint="rear_right_hip" class="hip"/>
    <position joint="rear_right_knee" class="knee"/>
  </actuator>
</mujoco>
