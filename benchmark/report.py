"""`ppo-report`, from a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ppo_kit.sweep.report import main

if __name__ == "__main__":
    main()
