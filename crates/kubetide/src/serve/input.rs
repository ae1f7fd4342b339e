//! Reading the workstation's requests, and the files that come with them.

use std::io::{BufRead, Read};
use std::path::Path;
use std::time::Instant;

use kubetide_core::Problem;
use kubetide_core::bundle::Located;
use kubetide_core::state::STATE_DIR;
use kubetide_core::state::prepared::INCOMING;
use kubetide_drivers::files::{self, Draft};
use tokio::sync::mpsc::UnboundedSender;

use crate::fleet::protocol::{HEARTBEAT, Request};
use crate::fleet::protocol_error;
use crate::supply;

/// `None` is a sign of life. A `Receive` has been stored by then, and says where.
pub type Heard = Option<Result<Request, Problem>>;

/// Blocks until either end has gone.
pub fn listen(heard: &UnboundedSender<Heard>) {
    let mut input = std::io::stdin().lock();
    while let Some(Ok(line)) = input.by_ref().lines().next() {
        let request = (!line.is_empty()).then(|| match serde_json::from_str(&line) {
            Ok(Request::Receive(sent)) => receive(sent, &mut input, heard).map(Request::Receive),
            request => request.map_err(|_| protocol_error()),
        });
        if heard.send(request).is_err() {
            return;
        }
    }
}

/// All the bytes are read even if the disk is full, since the next request comes after them.
fn receive(
    Located { part, .. }: Located,
    input: impl Read,
    heard: &UnboundedSender<Heard>,
) -> Result<Located, Problem> {
    let path = Path::new(INCOMING).join(part.sha256.as_str());
    let mut draft = files::create_dir(Path::new(STATE_DIR), 0o700).and_then(|()| Draft::new(&path));
    let (mut input, mut buffer, mut last_sign) =
        (input.take(part.size), vec![0; files::BUFFER], Instant::now());
    while let Ok(length @ 1..) = input.read(&mut buffer) {
        draft = draft.and_then(|mut draft| draft.append(&buffer[..length]).map(|()| draft));
        if last_sign.elapsed() > HEARTBEAT && heard.send(None).is_ok() {
            last_sign = Instant::now();
        }
    }
    let stored = if input.limit() > 0 {
        Err(protocol_error())
    } else {
        draft.and_then(|draft| draft.commit(0o600)).map_err(Problem::from)
    };
    stored.inspect_err(|_| supply::discard_incoming()).map(|()| Located { part, path, offset: 0 })
}
