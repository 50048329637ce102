# Sourced by the other scripts, from the checkout's root: makes .venv, installs imgx with $extras, and activates it.
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "imgx needs Python 3.11 or newer")'
[ -x .venv/bin/pip ] || python3 -m venv .venv
. .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE
python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet torch==2.13.0  # the version that is tested
python -m pip install --quiet --editable ".${extras:-}"
