#!/usr/bin/env bash
# Tests ppo_fast.py against the real ManiSkill and mjlab, each in a venv of its own, since mjlab pins an older MuJoCo.
#
#     tests/backends.sh [FOLDER for the venvs, default .venv/backends] [maniskill] [mjlab]
set -euo pipefail
cd "$(dirname "$0")/.."
folder=${1:-.venv/backends}
declare -A package=([maniskill]="mani-skill==3.0.1" [mjlab]="mjlab==1.6.0")
backends=("${@:2}")
((${#backends[@]})) || backends=(maniskill mjlab)

for backend in "${backends[@]}"; do
  venv=$folder/$backend
  [ -d "$venv" ] || python3 -m venv "$venv"
  "$venv/bin/pip" install -q torch==2.13.0
  "$venv/bin/pip" install -q torch==2.13.0 "${package[$backend]}" \
    gymnasium tyro tensorboard tqdm filelock psutil pytest pytest-xdist hypothesis
  "$venv/bin/python" -m pytest tests/envs/test_simulators.py -k "$backend"
done
