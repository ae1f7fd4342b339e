//! Running other programs.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdin(Stdio::inherit()).stdout(Stdio::inherit())).map(drop)
}

/// Returns the standard output. Standard error goes to the user.
pub fn output(command: &mut Command) -> Result<String> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run `{shown}`"))?;
    ensure!(output.status.success(), "`{shown}` failed ({})", output.status);
    String::from_utf8(output.stdout).with_context(|| format!("`{shown}` did not print text"))
}

pub fn is_on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

pub fn require_root(task: &str) -> Result<()> {
    ensure!(
        std::fs::metadata("/proc/self").context("the lab needs Linux")?.uid() == 0,
        "`{task}` needs root, to make namespaces and mounts. Run:\n  \
         sudo -E env \"PATH=$PATH\" cargo xtask {task}"
    );
    Ok(())
}
