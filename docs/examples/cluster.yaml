# yaml-language-server: $schema=../cluster.schema.json
apiVersion: kubetide.dev/v1alpha1
kind: Cluster
floatingAddress: {address: 192.0.2.100}
ssh: {user: ops}
hosts:
  - {name: cp1, address: 192.0.2.11, role: control-plane}
  - {name: cp2, address: 192.0.2.12, role: control-plane}
  - {name: cp3, address: 192.0.2.13, role: control-plane}
  - {name: w1, address: 192.0.2.21, role: worker, labels: {disk: ssd}}
manifests: [pod-network.yaml]
installKubelet: install-kubelet.sh
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking:
  podSubnet: 10.244.0.0/16
