//! `kubetide host metrics`: answers one HTTP request on a connection that systemd has accepted.

use std::io::{BufRead, Read};
use std::path::Path;

use kubetide_core::engine::Failure;
use kubetide_core::render::timer::METRICS;
use kubetide_drivers::files;

use crate::output;

const LONGEST_REQUEST: u64 = 8192;

/// Every path has the same page.
pub fn serve() -> Result<(), Failure> {
    // A connection that is closed with unread bytes is reset, and the client may lose the reply.
    let request = std::io::stdin().lock().take(LONGEST_REQUEST).lines();
    request.map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
    let (status, body) = match files::read(Path::new(METRICS)) {
        Ok(text) => ("200 OK", text),
        Err(_) => {
            ("503 Service Unavailable", "kubetide maintain has not run since the boot\n".into())
        }
    };
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    output::print_data(&format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}"))
}
