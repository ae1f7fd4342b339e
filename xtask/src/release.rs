//! Building the program that is shipped: optimised, and linked statically with musl.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use crate::process::{is_on_path, output, run};
use crate::workspace::{self, Programs, cargo};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Architecture {
    #[value(name = "x86_64", alias = "x86_64-unknown-linux-musl")]
    X86_64,
    #[value(alias = "aarch64-unknown-linux-musl")]
    Aarch64,
}

impl Architecture {
    pub fn native() -> Result<Self> {
        let name = env::consts::ARCH;
        Self::from_str(name, false).ok().with_context(|| format!("there is no release for {name}"))
    }

    /// That of the program which starts with these bytes.
    pub fn of_program(start: &[u8]) -> Option<Self> {
        const ELF_64_LITTLE_ENDIAN: &[u8] = b"\x7fELF\x02\x01";
        let machine = start.get(18..20).filter(|_| start.starts_with(ELF_64_LITTLE_ENDIAN))?;
        match machine {
            [62, 0] => Some(Self::X86_64),
            [183, 0] => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// As the kernel, Rust and rpm call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    fn target(self) -> String {
        format!("{}-unknown-linux-musl", self.name())
    }
}

/// Builds the shipped program, and returns its path.
pub fn build(programs: &Programs, architecture: Architecture) -> Result<PathBuf> {
    let target = architecture.target();
    let is_native = architecture.name() == env::consts::ARCH;
    require_c_compiler(architecture, is_native)?;
    add_rust_target(&target)?;

    let mut build = cargo("build --package kubetide --release --locked --target");
    let linker = format!("CARGO_TARGET_{}_LINKER", target.replace('-', "_").to_uppercase());
    if !is_native && env::var_os(&linker).is_none() {
        // Rust brings its own musl to link with.
        build.env(linker, format!("{}-linux-gnu-gcc", architecture.name()));
    }
    let compiler = compiler_variable(architecture);
    if !is_native && env::var_os(&compiler).is_none() {
        // Otherwise the linker's name picks the compiler, which then looks for glibc's headers.
        build.env(compiler, format!("{}-linux-musl-gcc", architecture.name()));
    }
    run(build.arg(&target))?;
    Ok(programs.beside(&target).join("release/kubetide"))
}

fn compiler_variable(architecture: Architecture) -> String {
    format!("CC_{}", architecture.target().replace('-', "_"))
}

/// aws-lc is written in C, and needs musl's headers.
fn require_c_compiler(architecture: Architecture, is_native: bool) -> Result<()> {
    let (name, debian) = (architecture.name(), architecture.debian_name());
    let variable = compiler_variable(architecture);
    let has = |libc| is_on_path(&format!("{name}-linux-{libc}-gcc"));
    let is_there =
        if is_native { has("musl") || is_on_path("musl-gcc") } else { has("musl") && has("gnu") };
    if is_there || env::var_os(&variable).is_some() {
        return Ok(());
    }
    let install = match is_native {
        true => "apt-get install musl-tools".into(),
        false => format!(
            "dpkg --add-architecture {debian} && apt-get update\n  \
             apt-get install --no-install-recommends gcc-{}-linux-gnu musl-dev:{debian}",
            name.replace('_', "-")
        ),
    };
    bail!("there is no C compiler for musl on {name}. Name one in {variable}, or run:\n  {install}")
}

fn add_rust_target(target: &str) -> Result<()> {
    let mut rustc = Command::new("rustc");
    rustc.args(["--print", "target-libdir", "--target", target]).current_dir(workspace::root());
    if Path::new(output(&mut rustc)?.trim()).is_dir() {
        return Ok(());
    }
    ensure!(is_on_path("rustup"), "install Rust's standard library for {target}");
    run(Command::new("rustup").args(["target", "add", target]).current_dir(workspace::root()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_tells_its_architecture() -> Result<()> {
        let mut own = std::fs::read(env::current_exe()?)?;
        assert_eq!(Architecture::of_program(&own), Some(Architecture::native()?));
        assert_eq!(Architecture::of_program(&own[..19]), None);
        own[18] = 243;
        assert_eq!(Architecture::of_program(&own), None);
        assert_eq!(Architecture::of_program(b"#!/bin/sh\n12345678>\0"), None);
        Ok(())
    }
}
