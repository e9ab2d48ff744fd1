"""Any legged MJCF model, told a velocity (docs/own-robot.md) or performing clips (docs/tracking.md)."""
