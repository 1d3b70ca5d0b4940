# shellcheck shell=bash
# What minio.sh, ray.sh and slurm.sh share. It is sourced, not run.

# shellcheck disable=SC2034
checkout="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)"
daemons=()
daemon_logs=()
taken_ports=" "

refuse() {
  echo "$1" >&2
  exit 2
}

# random_key BYTES
random_key() { od -An -N"$1" -tx1 /dev/urandom | tr -d ' \n'; }

# pick_ports NAME...: sets each variable to a free port, below the range that the kernel hands out by itself.
pick_ports() {
  local name port
  for name; do
    while
      port=$((15000 + RANDOM % 17000))
      [[ $taken_ports == *" $port "* ]] || grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6
    do :; done
    taken_ports+="$port "
    printf -v "$name" %d "$port"
  done
}

answers() { (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# start_daemon LOG COMMAND...: leaves its process id in $!.
start_daemon() {
  local log="$1"
  shift
  # Even if this script is killed outright, the daemon is told to stop.
  if command -v setpriv >/dev/null; then set -- setpriv --pdeathsig TERM "$@"; fi
  # In a process group of its own, so that Ctrl-C leaves it up while a run saves its checkpoint.
  set -m
  "$@" </dev/null >"$log" 2>&1 &
  set +m
  disown
  daemons+=("$!")
  daemon_logs+=("$log")
}

# await WHAT COMMAND...: repeats the command until it succeeds. Fails, with the logs, if a daemon dies first.
await() {
  local what="$1" deadline=$((SECONDS + 180))
  shift
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > deadline)) || ! all_running "${daemons[@]}"; then
      tail -n 30 -- "${daemon_logs[@]}" >&2
      echo "$what did not start" >&2
      exit 1
    fi
    sleep 0.1
  done
}

all_running() {
  local pid
  for pid; do kill -0 "$pid" 2>/dev/null || return 1; done
}

# Prints the daemons that are still this script's children. A test may have killed one, and ids are reused.
living_daemons() {
  local pid
  for pid in "${daemons[@]}"; do
    if [[ $(ps -o ppid= -p "$pid") -eq $$ ]]; then echo "$pid"; fi
  done
}

# Reads process ids, kills those processes and their descendants, and waits for them to go.
kill_trees() {
  local generation doomed=() _
  mapfile -t generation
  while ((${#generation[@]})); do
    # A stopped process cannot start a child that we would miss.
    kill -STOP "${generation[@]}" 2>/dev/null || true
    doomed+=("${generation[@]}")
    mapfile -t generation < <(ps -o pid= --ppid "${generation[*]}" | tr -d ' ')
  done
  ((${#doomed[@]})) || return 0
  kill -KILL "${doomed[@]}" 2>/dev/null || true
  for _ in {1..50}; do
    [[ $(ps -o state= -p "${doomed[*]}") == *[A-Y]* ]] || break
    sleep 0.1
  done
}

# on_exit COMMAND: runs it however the script ends, and lets no further signal cut it short.
on_exit() {
  # shellcheck disable=SC2064
  trap "trap '' INT TERM HUP; set +e; $1" EXIT
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 143' TERM
}

# Runs the command, or a shell, and returns its status. SIGTERM and SIGHUP are passed on to it.
run_command() {
  local child='' status stop=TERM
  if (($# == 0)); then
    set -- "${SHELL:-bash}"
    stop=HUP # An interactive shell ignores SIGTERM.
  fi
  trap 'kill -"$stop" "$child" 2>/dev/null || true' TERM
  trap 'kill -HUP "$child" 2>/dev/null || true' HUP
  # Ignored, not trapped: a trap that fires just as the command ends can make bash lose it, and wait for ever.
  trap '' INT
  # Bash runs no trap while a foreground command runs. A background one needs its input and Ctrl-C given back.
  (trap - INT QUIT && exec "$@") <&0 &
  child=$!
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
  wait "$child" && status=0 || status=$?
  return "$status"
}
