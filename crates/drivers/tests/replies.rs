//! What a server that has not proved itself can make a joining host read.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use kubetide_drivers::api::Api;

/// Answers one request on loopback.
fn serve(body: String) -> std::io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept()?;
        let mut request = BufReader::new(&stream).lines();
        while request.next().transpose()?.is_some_and(|line| !line.is_empty()) {}
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    });
    Ok(url)
}

#[tokio::test]
async fn a_reply_beyond_a_limit_is_not_asked_for_again() {
    kubetide_drivers::crypto::install();
    for (body, is_permanent, expected) in [
        (" ".repeat((4 << 20) + 1), true, "larger than the limit of 4 MiB"),
        ("[".repeat(200), true, "nested deeper than the limit"),
        ("<html>".into(), false, "not JSON"),
    ] {
        let api = Api::unverified(&serve(body).unwrap())
            .unwrap()
            .within(std::time::Duration::from_mins(4));
        let error = api.get_at("/").await.unwrap_err();
        assert!(
            error.to_string().contains(expected) && error.is_permanent() == is_permanent,
            "{error}"
        );
    }
}
