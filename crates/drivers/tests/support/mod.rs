//! Running a test as root without changing the machine.

use std::process::Command;

/// Holds the namespaces of the process that started the isolated one.
const OUTSIDE: &str = "KUBETIDE_TEST_OUTSIDE";

const PRIVATE_DIRS: &str = r#"
    for directory in /run /var/lib /var/log /sys/fs/bpf; do
        if [ -d $directory ]; then mount -t tmpfs tmpfs $directory; fi
    done
    mkdir /run/tmp /run/home
    cp -a /etc /run/etc
    rm -rf /run/etc/cni
    mount --bind /run/etc /etc
    ip link set lo up
"#;

/// Runs `body` in a copy of this test process that has mount and network namespaces of its own.
/// There `/run`, `/var/lib`, `/var/log`, `/sys/fs/bpf`, `$TMPDIR` and `$HOME` are empty, and `/etc`
/// is a copy. `test_name` is the calling test's, as `cargo test` prints it.
pub fn isolated(test_name: &str, body: impl FnOnce()) {
    let here = ["mnt", "net"].map(|kind| {
        let link = std::fs::read_link(format!("/proc/self/ns/{kind}")).expect("/proc is mounted");
        link.display().to_string()
    });
    if let Ok(outside) = std::env::var(OUTSIDE) {
        assert!(outside.contains("mnt:[") && outside.contains("net:["), "{OUTSIDE} is not ours");
        assert!(!here.iter().any(|namespace| outside.contains(namespace)), "not isolated");
        sh(PRIVATE_DIRS);
        return body();
    }
    let output = Command::new("unshare")
        .args(["--mount", "--net", "--propagation", "private"])
        .arg(std::env::current_exe().expect("the test binary has a path"))
        .args(["--exact", test_name, "--include-ignored", "--nocapture"])
        .envs([(OUTSIDE, here.join(" ").as_str()), ("TMPDIR", "/run/tmp"), ("HOME", "/run/home")])
        .output()
        .expect("this test needs unshare, from util-linux");
    let stdout = String::from_utf8_lossy(&output.stdout);
    println!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{test_name} failed in its namespaces (it needs root)");
    assert!(stdout.contains(" 1 passed;"), "no test is named {test_name}");
}

/// Runs a bash script that must succeed, and returns what it printed.
pub fn sh(script: &str) -> String {
    let output = Command::new("bash")
        .args(["-euo", "pipefail", "-c", &format!("PATH=$PATH:/usr/sbin:/sbin\n{script}")])
        .output()
        .expect("this test needs bash");
    assert!(output.status.success(), "{}\nin:{script}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
