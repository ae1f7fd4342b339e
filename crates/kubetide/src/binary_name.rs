//! The name under which this binary was started. As `kubeadm`, it behaves as kubeadm's callers
//! expect.

use std::borrow::Cow;
use std::path::Path;
use std::sync::LazyLock;

const OWN: &str = "kubetide";
const KUBEADM: &str = "kubeadm";
const COMMANDS: [&str; 21] = [
    "agent",
    "apply",
    "backup",
    "bundle",
    "certs",
    "config",
    "destroy",
    "doctor",
    "endpoint",
    "init",
    "join",
    "kubeconfig",
    "prepare",
    "recover",
    "remove",
    "reset",
    "restore",
    "status",
    "token",
    "upgrade",
    "verify",
];

pub fn is_kubeadm() -> bool {
    static IS: LazyLock<bool> = LazyLock::new(|| {
        std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with(KUBEADM))
    });
    *IS
}

/// kubeadm's callers know only one code for failure.
pub fn exit_code(exit: kubetide_core::engine::Exit) -> u8 {
    if is_kubeadm() { 1 } else { exit as u8 }
}

pub fn get() -> &'static str {
    if is_kubeadm() { KUBEADM } else { OWN }
}

/// The text, with each command in it renamed to the name under which this binary was started.
pub fn in_commands(text: &str) -> Cow<'_, str> {
    if is_kubeadm() { renamed(text).into() } else { text.into() }
}

fn renamed(text: &str) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(OWN) {
        let rest = &text[start + OWN.len()..];
        let next = rest.trim_start().split(|c: char| !c.is_ascii_lowercase()).next();
        let is_command = rest.starts_with(char::is_whitespace)
            && next.is_some_and(|word| COMMANDS.contains(&word))
            && !text[..start].ends_with(['/', '-', '.']);
        if is_command {
            result.extend([&text[copied..start], KUBEADM]);
            copied = start + OWN.len();
        }
    }
    // kubeadm's callers cut an IPv6 address out of the join command, and expect no quotes.
    (result + &text[copied..])
        .split_inclusive('\n')
        .map(|line| match line.contains("kubeadm join '[") {
            true => line.replace('\'', ""),
            false => line.to_owned(),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commands_are_renamed() {
        let text = "run kubetide\n  reset; kubetide sets up; /usr/bin/kubetide agent; kubetide-agent; kubetide join '[::1]:1'";
        let expected = "run kubeadm\n  reset; kubetide sets up; /usr/bin/kubetide agent; kubetide-agent; kubeadm join [::1]:1";
        assert_eq!(renamed(text), expected);
    }
}
