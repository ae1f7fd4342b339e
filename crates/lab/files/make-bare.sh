# Leaves a lab host with what a server has when its operating system is new.
systemctl disable --now kubelet containerd 2>&1
rm -rf /usr/bin/{containerd*,ctr,runc,kubelet,kubectl,kubeadm} /usr/sbin/runc /usr/lib/cni /opt/{cni,containerd} \
  /etc/{cni,containerd,kubernetes} /var/lib/{kubelet,containerd/*} /run/containerd \
  /usr/lib/systemd/system/containerd.service /etc/systemd/system/kubelet.service{,.d/10-kubeadm.conf} /etc/sysctl.d/lab.conf
mountpoint -q /var/lib/containerd || rmdir /var/lib/containerd
systemctl daemon-reload
sysctl -q net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0

if [[ -e /etc/modules-load.d/lab.conf ]]; then
  # Only a guest has modules of its own.
  echo virtio_net >/etc/modules-load.d/lab.conf
  modprobe -r br_netfilter overlay
else
  # See containerd-2.toml.
  mkdir -p /etc/containerd/conf.d
  printf '%s\n' 'version = 3' '[plugins."io.containerd.cri.v1.runtime"]' \
    'restrict_oom_score_adj = true' 'disable_apparmor = true' >/etc/containerd/conf.d/lab.toml
fi
