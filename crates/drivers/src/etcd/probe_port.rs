//! Probing whether anything listens on a member's ports. It needs no client certificate.

use std::io::ErrorKind;
use std::time::Duration;

use kubetide_core::etcd::Port;
use kubetide_core::kube::HostPort;
use tokio::net::TcpStream;

/// Long enough for a lost packet to be sent again.
const TIMEOUT: Duration = Duration::from_secs(2);

pub async fn probe_port(server: &HostPort) -> Port {
    probe_port_within(server, TIMEOUT).await
}

pub async fn probe_port_within(server: &HostPort, limit: Duration) -> Port {
    match tokio::time::timeout(limit, TcpStream::connect(server.to_string())).await {
        Ok(Ok(_)) => Port::Open,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Port::Closed,
        Ok(Err(error)) => Port::Silent(error.to_string()),
        Err(_) => Port::Silent(format!("no answer within {limit:.0?}")),
    }
}
