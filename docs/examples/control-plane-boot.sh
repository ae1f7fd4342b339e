#!/bin/bash
# Boot script for a control plane in an autoscaling group. It needs no token and no uploaded
# certificates, and is safe to run at every boot.
#
#   control-plane-boot.sh ENDPOINT [flags for kubetide join]
#
# You provide `fetch-secret NAME`, which prints one of the eight files from your secret store.
set -euo pipefail
umask 077

for name in ca.{crt,key} sa.{key,pub} front-proxy-ca.{crt,key} etcd/ca.{crt,key}; do
  file=/etc/kubernetes/pki/$name
  [[ -s $file ]] && continue
  mkdir -p "$(dirname "$file")"
  fetch-secret "$name" >"$file.part"
  mv "$file.part" "$file"
done

# Exit code 1 means "run it again". A refusal (3) needs a person.
for _ in 1 2 3 4 5; do
  kubetide join "$@" --control-plane --replace-dead && exit 0 || status=$?
  [[ $status == 1 ]] || break
  sleep 10
done
exit "$status"
