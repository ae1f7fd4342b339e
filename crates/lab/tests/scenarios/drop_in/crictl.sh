#!/bin/bash
# Stands in for crictl, which neither Debian nor conda-forge has. It does what minikube asks.
set -eu
ctr() { command ctr -n k8s.io "$@"; }
# A call to the runtime whose request is a container's 64-digit ID, and then any further bytes.
call() {
  printf "\\0\\0\\0\\0\\x$(printf %x $((66 + ${#3} / 4)))\\n\\x40$2$3" |
    curl -sf --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock -o /dev/null \
      -H 'content-type: application/grpc' --data-binary @- "http://cri/runtime.v1.RuntimeService/$1"
}

filter='labels."io.cri-containerd.kind"==container' words=()
while (($#)); do
  case $1 in
    --name=*) filter+=",labels.\"io.kubernetes.container.name\"~=${1#*=}" ;;
    --label) shift; filter+=",labels.\"${1%%=*}\"==${1#*=}" ;;
    --output | --timeout | --tail) shift ;;
    -*) ;;
    *) words+=("$1") ;;
  esac
  shift
done

case ${words[0]:-version} in
  version) printf 'Version: 0.1.0\nRuntimeName: containerd\nRuntimeVersion: %s\nRuntimeApiVersion: v1\n' \
    "$(containerd --version | cut -d' ' -f3 | sed 's/[+~].*//')" ;;
  info) echo '{"config": {"containerd": {"runtimes": {"runc": {"options": {"SystemdCgroup": true}}}}}}' ;;
  images) echo "{\"images\": [$(ctr images ls -q | sed 's/.*/{"id": "&", "repoTags": ["&"], "size": "1"}/' | paste -sd,)]}" ;;
  ps) ctr containers ls -q "$filter" ;;
  stop) for id in "${words[@]:1}"; do call StopContainer "$id" '\x10\x02'; done ;;
  rm) for id in "${words[@]:1}"; do call RemoveContainer "$id" ''; done ;;
  *) echo "this stand-in has no ${words[0]}" >&2; exit 1 ;;
esac
