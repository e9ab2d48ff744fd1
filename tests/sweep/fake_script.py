"""Has the scripts' functions and --check. It ends at once, with a return that peaks at --gamma 0.7 and --width 8."""

import argparse
import json
import sys
from pathlib import Path

built = []


class UserError(Exception):
    pass


def parse_args(argv=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--env-id", "--exp-name", "--run-dir", "--wrapper"):
        parser.add_argument(flag)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--gamma", type=float, default=0.1)
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--lucky-seeds", type=int, default=0)
    parser.add_argument("--check", action="store_true")
    return parser.parse_args(argv)


def check_args(args):
    if args.gamma > 1:
        raise UserError(f"--gamma {args.gamma} is over 1")
    if args.gamma == 1 and args.width == 1:
        raise UserError("those two do not go together")


def main(argv=None):
    args = parse_args(argv)
    if args.wrapper == "Absent":
        sys.exit("error: no wrapper Absent")
    if args.env_id == "Once-v0" and built:
        sys.exit("error: the simulator is already running")
    built.append(args.env_id)
    if args.check:
        return
    if args.wrapper == "Crash":
        sys.exit("error: it crashed")
    score = -abs(args.gamma - 0.7) - abs(args.width - 8) + args.seed / 1000
    score += args.lucky_seeds * (1 if args.seed <= 3 else -1)
    summary = {"status": "finished", "args": vars(args)}
    summary["eval"] = {"episodic_return": score * (1000 if args.env_id == "Large-v0" else 1)}
    Path(args.run_dir, "summary.json").write_text(json.dumps(summary))
    print("trained")


if __name__ == "__main__":
    main()
