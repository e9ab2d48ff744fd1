"""`Robot-v0`: any legged MJCF model, told a velocity. See docs/own-robot.md."""
