#!/bin/sh
# An installKubelet for Debian and Ubuntu hosts that have the Kubernetes project's kubelet
# package, for which each minor release is a repository of its own.
set -eu

version=${KUBERNETES_VERSION#v}
sed -i "s|/stable:/v[0-9.]*/|/stable:/v${version%.*}/|" /etc/apt/sources.list.d/kubernetes.list
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -qy --allow-change-held-packages "kubelet=$version-*"
apt-mark hold kubelet
