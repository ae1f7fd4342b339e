//! The ports of etcd, the kubelet and the local endpoint.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
pub const KUBELET_PORT: u16 = 10250;
/// Where each node's own balancer listens. Talos has its own on this port too.
pub const LOCAL_ENDPOINT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7445);
