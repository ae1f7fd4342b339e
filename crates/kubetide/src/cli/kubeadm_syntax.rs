//! Command lines as kubeadm takes them, put into the form that the parser wants: commands first,
//! `--flag=true` as `--flag`, and `--flag=` as no flag at all.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};
use kubetide_core::config::parse_bool;

const INHERITED: [&str; 9] =
    ["certificates", "certs", "config", "init", "join", "kubeconfig", "reset", "token", "upgrade"];
/// For these an empty value means something, or is an unset variable that must not go unnoticed.
const NEVER_DROPPED: [&str; 6] =
    ["config", "groups", "kubeconfig", "old-config", "rootfs", "usages"];

/// Returns the subcommands, and then everything else in order. `words` lacks `argv[0]`.
pub fn arrange(root: &Command, words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let (mut commands, mut rest) = (Vec::new(), Vec::<Word>::new());
    let (mut command, mut words) = (root, words.into_iter());
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        let has_argument = rest.iter().any(|word| word.flag.is_none());
        if text == "--" {
            rest.push(Word::plain([word].into_iter().chain(words.by_ref())));
        } else if let Some(inner) = command.find_subcommand(text).filter(|_| !has_argument) {
            command = inner;
            commands.push(word);
        } else if text.starts_with('-') && text != "-" {
            let flag = Word::flag(text, [command, root], &mut words);
            if flag.words.is_empty() || flag.is_blank && flag.replaces {
                rest.retain(|earlier| earlier.flag != flag.flag);
            }
            rest.push(flag);
        } else {
            rest.push(Word::plain([word]));
        }
    }
    if commands.first().is_some_and(|first| INHERITED.iter().any(|name| first == name)) {
        rest.retain(|word| !word.is_blank);
    }
    commands.into_iter().chain(rest.into_iter().flat_map(|word| word.words)).collect()
}

/// kubeadm answers these incomplete command lines with its help, and succeeds.
pub fn ask_for_help(words: &mut Vec<OsString>) {
    match &words[..] {
        [only] if only == "alpha" => *words = vec!["--help".into()],
        [only] if only == "kubeconfig" => words.push("--help".into()),
        [] => words.push("--help".into()),
        _ => {}
    }
}

/// A flag with its value, or an argument.
struct Word {
    /// The flag's long name.
    flag: Option<String>,
    /// None for a switch that is turned off.
    words: Vec<OsString>,
    is_blank: bool,
    /// Only the last of its kind counts.
    replaces: bool,
}

impl Word {
    fn plain(words: impl IntoIterator<Item = OsString>) -> Self {
        Self { flag: None, words: words.into_iter().collect(), is_blank: false, replaces: false }
    }

    fn flag(text: &str, scopes: [&Command; 2], later: &mut impl Iterator<Item = OsString>) -> Self {
        let (name, attached) =
            text.split_once('=').map_or((text, None), |(it, value)| (it, Some(value)));
        let name = name.replace('_', "-");
        let Some(arg) = scopes.into_iter().find_map(|command| find(command, &name)) else {
            return Self { flag: Some(String::new()), ..Self::plain([text.into()]) };
        };
        let long = arg.get_long().unwrap_or_default();
        let words = match (arg.get_action().takes_values(), attached) {
            (true, None) if arg.is_require_equals_set() => vec![name.into()],
            (true, None) => [name.into()].into_iter().chain(later.next()).collect(),
            (false, None) => vec![name.into()],
            (false, Some(value)) if parse_bool(value) == Some(true) => vec![name.into()],
            (false, Some(value)) if parse_bool(value) == Some(false) => Vec::new(),
            (_, Some(value)) => vec![OsString::from(format!("{name}={value}"))],
        };
        let is_empty = attached == Some("") || words.get(1).is_some_and(|value| value.is_empty());
        let is_blank =
            is_empty && arg.get_action().takes_values() && !NEVER_DROPPED.contains(&long);
        Self {
            flag: Some(long.to_owned()),
            words,
            is_blank,
            replaces: matches!(arg.get_action(), ArgAction::Set),
        }
    }
}

/// The flag may belong to a command that is named later on the line.
fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_it = |arg: &&Arg| match name.strip_prefix("--") {
        Some(long) => arg.get_long_and_visible_aliases().is_some_and(|all| all.contains(&long)),
        None => (arg.get_short_and_visible_aliases().into_iter().flatten())
            .any(|short| name == format!("-{short}")),
    };
    let own = command.get_arguments().find(is_it);
    own.or_else(|| command.get_subcommands().find_map(|inner| find(inner, name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_may_stand_anywhere_and_be_spelt_as_for_kubeadm() {
        let root = crate::cli::command(true);
        for (given, expected) in [
            (
                "init phase --config F upload-certs --upload-certs",
                "init phase upload-certs --config F --upload-certs",
            ),
            (
                "--kubeconfig list -v 6 token create list",
                "token create --kubeconfig list -v 6 list",
            ),
            (
                "--v=6 init --dry-run=true --upload-certs --upload-certs=false",
                "init --v=6 --dry-run",
            ),
            ("join --skip_phases= --node-name= --config= a:1 phase", "join --config= a:1 phase"),
            ("init --token=a --skip-phases=b --token= --skip-phases=", "init --skip-phases=b"),
            ("reset -f=true --dry-run=maybe", "reset -f --dry-run=maybe"),
            ("remove --kubeconfig= -o= -- --yes=true", "remove --kubeconfig= -o= -- --yes=true"),
        ] {
            let arranged = arrange(&root, given.split(' ').map(OsString::from));
            assert_eq!(arranged.join(" ".as_ref()), expected);
        }
    }
}
