//! The ports of etcd and the kubelet.

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
pub const KUBELET_PORT: u16 = 10250;
