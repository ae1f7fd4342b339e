//! Passes a connection on to the server that the checks have chosen.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy, copy_bidirectional, sink};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

/// How long a new connection is held while no server accepts it.
const PATIENCE: Duration = Duration::from_secs(2);
/// TLS's fatal alert `internal_error`. After a plain close, client-go would repeat each read ten
/// times, a second apart, and a kubelet starts no static pod before two such reads have failed.
const ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

#[derive(Clone, Default)]
pub(super) struct Route {
    /// Each connection is closed when this changes.
    pub server: watch::Sender<Option<SocketAddr>>,
    /// Asks for a check ahead of time.
    pub doubt: Arc<Notify>,
    /// The last client waited in vain, so the next is not held for a failover.
    is_down: Arc<AtomicBool>,
}

impl Route {
    pub async fn forward(self, mut client: TcpStream) -> io::Result<()> {
        let mut server = self.server.subscribe();
        let upstream = timeout(PATIENCE, self.connect(&mut server)).await.ok().flatten();
        self.is_down.store(upstream.is_none(), Ordering::Relaxed);
        let Some(mut upstream) = upstream else { return turn_away(client).await };
        client.set_nodelay(true)?;
        upstream.set_nodelay(true)?;
        tokio::select! {
            copied = copy_bidirectional(&mut client, &mut upstream) => copied.map(drop),
            _ = server.changed() => Ok(()),
        }
    }

    /// Nothing has been forwarded yet, so the client does not notice a change of server.
    async fn connect(&self, server: &mut watch::Receiver<Option<SocketAddr>>) -> Option<TcpStream> {
        loop {
            let address = *server.borrow_and_update();
            let attempt = async {
                let stream = TcpStream::connect(address?).await.ok();
                if stream.is_none() {
                    self.doubt.notify_one();
                }
                (stream.is_some() || self.is_down.load(Ordering::Relaxed)).then_some(stream)
            };
            tokio::select! {
                Some(outcome) = attempt => return outcome,
                _ = server.changed() => {}
            }
        }
    }
}

/// It reads to the end, since a close with unread data would send a reset.
async fn turn_away(mut client: TcpStream) -> io::Result<()> {
    client.write_all(&ALERT).await?;
    client.shutdown().await?;
    timeout(PATIENCE, copy(&mut client, &mut sink())).await?.map(drop)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    async fn answer_through(route: &Route) -> io::Result<Vec<u8>> {
        let endpoint = TcpListener::bind("127.0.0.1:0").await?;
        let mut client = TcpStream::connect(endpoint.local_addr()?).await?;
        client.write_all(b"hello").await?;
        client.shutdown().await?;
        tokio::spawn(route.clone().forward(endpoint.accept().await?.0));
        let mut answer = Vec::new();
        client.read_to_end(&mut answer).await.map(|_| answer)
    }

    #[tokio::test]
    async fn clients_get_an_alert_until_the_server_is_back() -> io::Result<()> {
        let (route, socket) = (Route::default(), TcpSocket::new_v4()?);
        socket.bind(([127, 0, 0, 1], 0).into())?;
        route.server.send_replace(Some(socket.local_addr()?));
        assert_eq!(answer_through(&route).await?, ALERT);
        assert!(route.is_down.load(Ordering::Relaxed));

        let server = socket.listen(1)?;
        let echo = async {
            let (mut from, mut to) = server.accept().await?.0.into_split();
            copy(&mut from, &mut to).await
        };
        assert_eq!(tokio::try_join!(answer_through(&route), echo)?.0, b"hello");
        assert!(!route.is_down.load(Ordering::Relaxed));
        Ok(())
    }
}
