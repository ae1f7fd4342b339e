#!/bin/sh
# An installKubelet for Debian and Ubuntu hosts that have their kubelet from pkgs.k8s.io, where each
# minor release is a repository of its own. The lab has no way out, so this has not been run there.
set -eu

version=${KUBERNETES_VERSION#v}
sed -i "s|/stable:/v[0-9.]*/|/stable:/v${version%.*}/|" /etc/apt/sources.list.d/kubernetes.list
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -qy --allow-change-held-packages "kubelet=$version-*"
apt-mark hold kubelet
