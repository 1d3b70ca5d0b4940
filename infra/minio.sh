#!/usr/bin/env bash
# Starts MinIO on loopback with the bucket "duo", runs a command against it, and stops it.
#
#   infra/minio.sh make demo ROOT=s3://duo/demo
#   infra/minio.sh                  # a shell; MinIO stops when you leave it
#
# Objects stay in MINIO_DATA (default ./duo-minio). The keys are new each time and live only in the environment.
set -euo pipefail

PATH="$PATH:$(cd "$(dirname "$0")/.." && pwd)/.tools/bin"
if ! command -v minio >/dev/null; then
  echo "minio is not installed; try: micromamba create -p .tools -c conda-forge minio-server" >&2
  exit 2
fi

data="${MINIO_DATA:-duo-minio}"
address="127.0.0.1:${MINIO_PORT:-9000}"
answers() { (exec 3<>"/dev/tcp/${address/://}") 2>/dev/null; }
if answers; then
  echo "something is listening on $address already; choose another MINIO_PORT" >&2
  exit 2
fi

random_key() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n'; }
AWS_ACCESS_KEY_ID="$(random_key)" AWS_SECRET_ACCESS_KEY="$(random_key)"
export AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_ENDPOINT_URL="http://$address" AWS_EC2_METADATA_DISABLED=true
unset AWS_PROFILE AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3

mkdir -p -- "$data/duo"
data="$(cd -- "$data" && pwd)"
# In a process group of its own, so that Ctrl-C leaves it up while a run saves its checkpoint.
set -m
MINIO_ROOT_USER="$AWS_ACCESS_KEY_ID" MINIO_ROOT_PASSWORD="$AWS_SECRET_ACCESS_KEY" \
  MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CALLHOME_ENABLE=off \
  minio server "$data" --address "$address" --quiet </dev/null >"$data/.log" 2>&1 &
server=$!
set +m
trap 'kill "$server" 2>/dev/null && wait "$server" || true' EXIT

until answers; do
  if ! kill -0 "$server" 2>/dev/null; then
    cat "$data/.log" >&2
    exit 1
  fi
  sleep 0.1
done

echo "MinIO is serving s3://duo from $data" >&2
"${@:-${SHELL:-bash}}"
