//! The command line, as far as it goes without a host or a cluster.

use std::process::Command;

const SECRET: &str = "0123456789abcdef";

/// Runs with an empty environment, so that no kubeconfig or kubelet is found through it.
fn kubetide(arguments: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubetide"));
    command.env_clear().env("PATH", "/nonexistent").args(arguments.split_whitespace());
    let output = command.output().expect("kubetide is built");
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code(), text(&output.stdout), text(&output.stderr))
}

/// `--dry-run` keeps this machine safe even if the mistake goes unnoticed.
#[track_caller]
fn assert_bad_usage(arguments: &str, message: &str) {
    let (code, stdout, stderr) = kubetide(&format!("{arguments} --dry-run"));
    assert_eq!((code, stdout.as_str()), (Some(2), ""), "{arguments}: {stderr}");
    assert!(stderr.contains(message) && !stderr.contains(SECRET), "{arguments}: {stderr}");
}

#[test]
fn a_bad_flag_is_named() {
    for (arguments, message) in [
        ("inti", "init"),
        ("init --pod-network-cdir 10.0.0.0/16", "--pod-network-cidr"),
        ("init --apiserver-bind-port 70000", "--apiserver-bind-port"),
        ("init --token-ttl soon", "--token-ttl"),
        ("init --config /nonexistent/k.yaml", "cannot read /nonexistent/k.yaml"),
        ("join 127.0.0.1:1 --discovery-token-ca-cert-hash md5:12", "sha256"),
        ("token --kubeconfig /nonexistent create --usages flying", "--usages"),
        ("token --kubeconfig /nonexistent delete", "<TOKEN>"),
    ] {
        assert_bad_usage(arguments, message);
    }
}

#[test]
fn a_malformed_or_misplaced_secret_is_not_echoed() {
    for (arguments, message) in [
        ("init --token ABCDEF.@", "--token: "),
        ("init --certificate-key @", "--certificate-key: "),
        ("init abcdef.@", "unexpected argument"),
        ("init --token-ttl abcdef.@", "--token-ttl"),
        ("join 127.0.0.1:1 --token abcdef@", "--token: "),
        ("join 127.0.0.1:1 --discovery-token-ca-cert-hash abcdef.@", "sha256"),
        ("token --kubeconfig /nonexistent create abcde.@", "the token: "),
        ("token --kubeconfig /nonexistent delete abcde.@", "token"),
    ] {
        assert_bad_usage(&arguments.replace('@', SECRET), message);
    }
}

#[test]
fn a_syntax_error_gives_its_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("kind: InitConfiguration\ncertificateKey: {SECRET}: x\n"))
        .unwrap();
    let path = file.path().display();
    for command in ["init", "join", "token --kubeconfig /nonexistent create"] {
        assert_bad_usage(&format!("{command} --config {path}"), &format!("{path}:2: invalid YAML"));
    }
}

#[test]
fn with_json_progress_a_failure_is_json() {
    let (_, _, stderr) = kubetide("init --dry-run --token x --progress=json");
    let events: Vec<serde_json::Value> =
        stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(events[0]["event"], "error");
    assert_eq!(events[1], serde_json::json!({"event": "exit", "code": 2, "changed": false}));
}

#[test]
fn a_generated_token_is_well_formed_and_new() {
    let [first, second] = [(); 2].map(|()| kubetide("token generate"));
    assert_eq!((first.0, first.2.as_str()), (Some(0), ""));
    let shape = first.1.replace(|c: char| c.is_ascii_lowercase() || c.is_ascii_digit(), "x");
    assert_eq!(shape, "xxxxxx.xxxxxxxxxxxxxxxx\n");
    assert_ne!(first.1, second.1);
}
