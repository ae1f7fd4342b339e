//! Where the workspace and its built programs are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub fn root() -> PathBuf {
    let manifest_dir = env::var_os("CARGO_MANIFEST_DIR");
    Path::new(&manifest_dir.unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into())).join("..")
}

pub fn cargo(args: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(args.split(' ')).current_dir(root());
    // These describe xtask. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// The directory of the workspace's debug programs.
pub struct Programs(PathBuf);

impl Programs {
    /// Call it before any build, which may replace this program's file.
    pub fn locate() -> Result<Self> {
        Ok(Self(env::current_exe()?.parent().context("xtask has no directory")?.into()))
    }

    /// Another directory of cargo's `target`.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.with_file_name(name)
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.join(name));
        self.set_environment(&mut command);
        command
    }

    pub fn set_environment<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        // Root's PATH lacks the sbin directories after a plain `su`.
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
        path.push(":/usr/sbin:/sbin");
        command.env("KUBETIDE_BIN", self.0.join("kubetide")).env("PATH", path)
    }
}
