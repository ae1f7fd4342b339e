//! Passing this host's connections to one address on to another, for a short while.

use std::net::SocketAddr;
use std::time::Duration;

use kubetide_core::{Problem, problem};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::floating::{Floating, Place};

pub struct Forward {
    address: Floating,
    task: JoinHandle<()>,
}

impl Forward {
    /// The host has `from` on its loopback meanwhile. If this process dies, the kernel takes that
    /// away after `lifetime`.
    pub async fn start(
        from: SocketAddr,
        to: SocketAddr,
        lifetime: Duration,
    ) -> Result<Self, Problem> {
        let mut address = Floating::new(from.ip(), Place::Loopback)?;
        address.bind(lifetime.as_secs().try_into().unwrap_or(u32::MAX), true).await?;
        let listener = TcpListener::bind(from)
            .await
            .map_err(|error| problem!(PortInUse, "cannot listen on {from}: {error}"))?;
        let task = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(async move {
                    copy_bidirectional(&mut client, &mut TcpStream::connect(to).await?).await
                });
            }
        });
        Ok(Self { address, task })
    }

    pub async fn stop(mut self) -> Result<(), Problem> {
        self.task.abort();
        self.address.unbind().await.map(drop)
    }
}
