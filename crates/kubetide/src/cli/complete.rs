//! Answers the completion script that kubeadm has installed, which calls `kubeadm __complete`.

use std::ffi::OsString;

use clap::builder::StyledStr;

/// The last line tells the script whether to offer file names.
const FILES: &str = ":0\n";
const NO_FILES: &str = ":4\n";

/// `None` for any other command line. The last word is the one being typed.
pub fn answer(words: &[OsString]) -> Option<String> {
    let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
    let (request, words) = words.split_first()?;
    let describes = match request.as_ref() {
        "__complete" => true,
        "__completeNoDesc" => false,
        _ => return None,
    };
    let (typed, earlier) = words.split_last()?;
    let mut root = super::command(true);
    root.build();
    let command =
        earlier.iter().fold(&root, |it, word| it.find_subcommand(word.as_ref()).unwrap_or(it));
    let flags = command.get_arguments().filter(|arg| !arg.is_hide_set());
    let flags =
        Vec::from_iter(flags.filter_map(|arg| Some((format!("--{}", arg.get_long()?), arg))));
    let takes_value = |word: &str| {
        flags.iter().any(|(name, arg)| name == word && arg.get_action().takes_values())
    };
    if typed.contains('=') || earlier.last().is_some_and(|word| takes_value(word)) {
        return Some(FILES.into());
    }

    let candidates: Vec<(&str, Option<&StyledStr>)> = if typed.starts_with('-') {
        flags.iter().map(|(name, arg)| (name.as_str(), arg.get_help())).collect()
    } else {
        let shown = command.get_subcommands().filter(|inner| !inner.is_hide_set());
        shown.map(|inner| (inner.get_name(), inner.get_about())).collect()
    };
    let matching = candidates.into_iter().filter(|(name, _)| name.starts_with(typed.as_ref()));
    let lines = matching.map(|(name, about)| match about.filter(|_| describes) {
        Some(about) => format!("{name}\t{about}\n"),
        None => format!("{name}\n"),
    });
    Some(lines.chain([NO_FILES.into()]).collect())
}
