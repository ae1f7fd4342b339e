//! How commands find and treat an API server, against one on loopback that has no tokens.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::mpsc::{Receiver, channel};

const EMPTY: &str = "200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}";
const BUSY: &str =
    "429 Too Many Requests\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// Gives these replies in turn. Returns a kubeconfig's `clusters` for it, and each request's head.
fn serve(replies: &'static [&str]) -> io::Result<(String, Receiver<String>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let clusters = format!(
        "clusters: [{{name: c, cluster: {{server: 'http://{}'}}}}]\n",
        listener.local_addr()?
    );
    let (heard, requests) = channel();
    std::thread::spawn(move || {
        replies.iter().try_for_each(|reply| {
            let (mut stream, _) = listener.accept()?;
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            heard.send(lines.take_while(|line| !line.is_empty()).collect()).ok();
            write!(stream, "HTTP/1.1 {reply}")
        })
    });
    Ok((clusters, requests))
}

const CONTEXT: &str = "current-context: x\ncontexts: [{name: x, context: {cluster: c, user: u}}]\n";
const USERS: &str = "users: [{name: u, user: {token: first}}]\n";

fn list_tokens(dir: &Path, files: &[&str], variables: &[(&str, &str)]) -> io::Result<Output> {
    let mut paths = vec![dir.join("missing")];
    for (index, text) in files.iter().enumerate() {
        paths.push(dir.join(index.to_string()));
        std::fs::write(&paths[index + 1], text)?;
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubetide"));
    command.env_clear().envs(variables.iter().copied());
    command.env("KUBECONFIG", std::env::join_paths(paths).map_err(io::Error::other)?);
    command.args(["token", "list"]).output()
}

#[test]
fn the_files_of_a_list_are_merged_and_the_first_to_set_a_name_wins() {
    let (dir, (clusters, requests)) = (tempfile::tempdir().unwrap(), serve(&[EMPTY; 2]).unwrap());
    let last = clusters + &USERS.replace("first", "second");
    let output =
        list_tokens(dir.path(), &[&format!("current-context: ''\n{USERS}"), CONTEXT, &last], &[])
            .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(requests.recv().unwrap().contains("Bearer first"));
}

#[test]
fn no_proxy_variable_is_read_and_a_busy_server_is_asked_again() {
    let (dir, (clusters, requests)) =
        (tempfile::tempdir().unwrap(), serve(&[EMPTY, BUSY, EMPTY]).unwrap());
    let variables = [("HTTPS_PROXY", "http://127.0.0.1:1 "), ("NO_PROXY", "a,,b,")];
    let output =
        list_tokens(dir.path(), &[&format!("{clusters}{CONTEXT}{USERS}")], &variables).unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(requests.iter().filter(|head| head.contains("/secrets")).count(), 2);
}
