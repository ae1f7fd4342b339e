# kubetide apply -f cluster.yaml --kubeconfig-out admin.conf
apiVersion: kubetide.dev/v1alpha1
kind: Cluster
# Each needs systemd and sshd, and its key in your known_hosts.
hosts:
@HOSTS@
# What is left out comes from your ssh configuration.
# ssh: {user: ops, identityFile: ~/.ssh/id_ed25519}

@FLOATING@

# The pod network, here Flannel, and any other objects.
manifests:
- url: https://raw.githubusercontent.com/flannel-io/flannel/v0.28.9/Documentation/kube-flannel.yml
  sha256: e875824be2f552b45711dbda91af81b17eb961d00025d914d9fef18fad8f09c0

# For hosts without internet: kubetide bundle create -f cluster.yaml bundle.tar
# bundle: bundle.tar
---
# Any of kubeadm's fields and documents.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
# Raise it, and apply, to upgrade.
kubernetesVersion: @VERSION@
networking:
  # It must be the pod network's, and overlap none of your own.
  podSubnet: 10.244.0.0/16
