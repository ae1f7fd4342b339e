//! `cargo xtask lint`.

use anyhow::{Context, Result};

use crate::process::{output, run};
use crate::workspace::cargo;

pub fn check() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    output(&mut cargo("deny --version"))
        .context("cargo-deny is needed; run `cargo install --locked cargo-deny`")?;
    // Advisories need the internet, and change without a commit.
    run(&mut cargo("deny --locked check --deny warnings bans licenses sources"))?;
    run(&mut cargo("clippy --workspace --all-targets --locked -- -D warnings"))?;
    run(&mut cargo("check --workspace --locked"))
}
