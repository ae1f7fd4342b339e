//! When certificates expire, in the forms that kubeadm prints.
