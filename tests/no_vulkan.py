"""Lets ManiSkill's physics run where there is no Vulkan device: `--env-id no_vulkan:PushCube-v1`.

ManiSkill builds materials even when nothing is rendered, and the first one starts the renderer.
"""

import sapien.pysapien.render
import sapien.render
import sapien.wrapper.renderer


class NoMaterial:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: None


for module in (sapien.render, sapien.pysapien.render, sapien.wrapper.renderer):
    module.RenderMaterial = NoMaterial
