# Lays this host's programs out as their projects publish them, each with its kind of checksum file.
root=$1 arch=$2 containerd=$3 runc=$4 cni=$5
enter() { mkdir -p "$root/$1" && cd "$root/$1"; }

enter "github.com/containerd/containerd/releases/download/$containerd"
name=containerd-static-${containerd#v}-linux-$arch.tar.gz
tar -c -C /usr bin/{containerd,containerd-shim-runc-v2,ctr} | gzip -1 >"$name"
sha256sum "$name" >"$name.sha256sum"

enter "github.com/opencontainers/runc/releases/download/$runc"
cp "$(command -v runc)" "runc.$arch"
printf -- '-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA512\n\n%s\n' "$(sha256sum "runc.$arch")" >runc.sha256sum

enter "github.com/containernetworking/plugins/releases/download/$cni"
name=cni-plugins-linux-$arch-$cni.tgz
tar -c -C /usr/lib/cni . | gzip -1 >"$name"
sha256sum "$name" >"$name.sha256"

shopt -s nullglob
for binaries in /usr/bin /opt/k8s/*; do
  version=$("$binaries/kubeadm" version --output=short)
  enter "dl.k8s.io/release/$version/bin/linux/$arch"
  for name in kubelet kubectl; do
    cp "$binaries/$name" .
    printf %.64s "$(sha256sum "$name")" >"$name.sha256"
  done
done
