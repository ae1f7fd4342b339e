//! The command line, as far as it goes without a host or a cluster.

use std::os::unix::process::CommandExt;
use std::process::Command;

const SECRET: &str = "0123456789abcdef";

/// Runs with an empty environment, so that no kubeconfig or kubelet is found through it.
fn kubetide(arguments: &str) -> (Option<i32>, String, String) {
    named("kubetide", arguments)
}

fn named(name: &str, arguments: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubetide"));
    command.arg0(name).env_clear().env("PATH", "/nonexistent").args(arguments.split_whitespace());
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
        ("init phase certs ca --service-cidr 10.0.0.0/20", "does not take --service-cidr"),
        ("certs renew ca", "unrecognized subcommand 'ca'"),
        ("certs renew all --token abcdef.0123456789abcdef", "only for certs renew kubelet.conf"),
        ("init phase certs cs", "cs"),
        ("init --rootfs /nonexistent", "--rootfs: cannot chroot into /nonexistent"),
        ("init --config=", "--config"),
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
        ("init abcdef.@", "unrecognized subcommand"),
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

#[test]
fn under_the_name_kubeadm_a_slip_warns_and_a_failure_is_1() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text =
        "apiVersion: kubeadm.k8s.io/v1beta3\nkind: ClusterConfiguration\nimagerepository: a\n";
    std::fs::write(&file, text).unwrap();
    let config = format!("--config {}", file.path().display());
    let (list, validate) =
        (format!("config images list {config}"), format!("{config} config validate"));
    assert_eq!((kubetide(&list).0, kubetide(&validate).0), (Some(2), Some(2)));

    let (code, stdout, stderr) = named("/usr/bin/kubeadm", &list);
    assert_eq!((code, stdout.lines().count()), (Some(0), 7), "{stderr}");
    assert!(stdout.starts_with("registry.k8s.io/kube-apiserver:v1."), "{stdout}");
    assert!(
        stderr.contains(":3: imagerepository: unknown field; did you mean imageRepository?"),
        "{stderr}"
    );
    assert!(stderr.contains("kubeadm config migrate") && !stderr.contains("kubetide"), "{stderr}");
    assert_eq!((named("kubeadm", &validate).0, named("kubeadm", "inti").0), (Some(1), Some(1)));
}

#[test]
fn results_come_in_kubeadms_formats() {
    let list = "config images list --kubernetes-version=1.34.3 --image-repository=r.test -o";
    for (arguments, expected) in [
        (format!("{list} jsonpath={{.images[4]}}"), "r.test/coredns:v1.12.1"),
        (format!("{list}=go-template={{{{.kind}}}}"), "Images"),
        (format!("{list} jsonpath={{.none}}"), ""),
        ("version -o short".into(), concat!("v", env!("CARGO_PKG_VERSION"), "\n")),
    ] {
        assert_eq!(kubetide(&arguments), (Some(0), expected.into(), String::new()), "{arguments}");
    }
    assert_eq!(
        kubetide(&format!("{list} jsonpath={{.none}} --allow-missing-template-keys=false")).0,
        Some(1)
    );
    let version: serde_json::Value =
        serde_json::from_str(&named("kubeadm", "version -o json").1).unwrap();
    assert_eq!(version["clientVersion"]["major"], "1");
    assert_eq!(kubetide("certs certificate-key").1.trim().len(), 64);
    let script = named("kubeadm", "completion bash").1;
    assert!(script.contains("_kubeadm()") && script.contains("upload-certs"));
}

#[test]
fn kubeadms_other_spellings_are_understood() {
    for (arguments, printed) in [
        ("", "Usage: kubeadm"),
        ("alpha", "Usage: kubeadm"),
        ("kubeconfig", "Usage: kubeadm kubeconfig"),
        ("certificates renew --help", "Usage: kubeadm certs renew"),
        ("init phase bootstraptoken --help", "phase bootstrap-token"),
        ("init phase uploadconfig all --help", "phase upload-config all"),
        ("upgrade apply phase uploadconfig all --help", "phase upload-config all"),
        ("reset phase cleanupnode --help", "phase cleanup-node"),
        ("reset phase pre-flight --help", "phase preflight"),
        ("__complete token cr", "create\tCreate a token, and print it\n:4\n"),
        ("__completeNoDesc init --cert-", "--cert-dir\n:4\n"),
        ("__complete init --config k", ":0\n"),
    ] {
        let (code, stdout, stderr) = named("kubeadm", arguments);
        assert!(code == Some(0) && stdout.contains(printed), "{arguments}: {stdout}{stderr}");
    }
}

#[test]
fn the_images_of_a_skipped_addon_are_listed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "{apiVersion: kubeadm.k8s.io/v1beta4, kind: InitConfiguration, skipPhases: [addon]}";
    std::fs::write(&file, text).unwrap();
    let (_, stdout, stderr) =
        kubetide(&format!("config images list --config {}", file.path().display()));
    assert!(stdout.contains("kube-proxy") && stdout.contains("coredns"), "{stdout}{stderr}");
}
