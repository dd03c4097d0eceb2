#!/usr/bin/env bash
# Ascend's images set CANN's paths only in a login shell.
flags=("$@")
set --  # or the scripts would read ours
for script in /usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh; do
  # shellcheck source=/dev/null
  if [[ -f $script ]]; then source "$script"; fi
done
exec python3 -m supervisor "${flags[@]}"
