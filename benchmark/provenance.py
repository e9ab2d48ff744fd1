"""Write results together with the command, the versions and the hardware that produced them."""

import platform
import re
import shlex
import sys
from importlib.metadata import distributions
from pathlib import Path

from ppo_kit.cores import usable_cores

PACKAGES = ["torch", "gymnasium", "mujoco", "stable-baselines3", "sbx-rl", "jax", "rsl-rl-lib", "rl-games", "envpool"]
PACKAGES += ["rltools"]


def cpu_info(key: str) -> str:
    """A field of /proc/cpuinfo; empty where there is none."""
    path = Path("/proc/cpuinfo")
    match = path.exists() and re.search(rf"^{key}\s*: (.*)", path.read_text(), re.MULTILINE)
    return match[1] if match else ""


def check_writable(path: Path | None) -> None:
    """Find out now, and not after the measurements."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    except OSError as error:
        raise SystemExit(f"error: --out {path}: {error.strerror}") from None
    if path and path.is_dir():
        raise SystemExit(f"error: --out {path} is a folder. Name a Markdown file.")


def publish(results: str, command: list[str], path: Path | None) -> None:
    found = {dist.name.lower().replace("_", "-"): dist.version for dist in distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in PACKAGES if name in found)
    processor = cpu_info("model name") or platform.processor() or platform.machine()
    text = (
        f"{results}\n\n"
        f"- Command: `{shlex.join(['python', *command])}`\n"
        f"- Versions: Python {platform.python_version()}, {versions}\n"
        f"- Hardware: {processor}, {len(usable_cores())} cores, {platform.system()}, no GPU used\n"
    )
    sys.stdout.write(text)
    if path:
        path.write_text(text, encoding="utf-8")
