//! The program behind `cargo xtask demo`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use kubetide_lab::{binary_under_test, demo, with_lab};

const LAB: &str = "demo";

/// Makes a cluster on lab hosts and takes it down again, with commentary
#[derive(Parser)]
struct Args {
    /// Leave the cluster up
    #[arg(long)]
    keep: bool,
}

fn main() -> ExitCode {
    match tell(Args::parse().keep) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("demo: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn tell(keep: bool) -> Result<()> {
    ensure!(binary_under_test()?.is_some(), "KUBETIDE_BIN is not set; run `cargo xtask demo`");
    with_lab(LAB, |lab| {
        let cluster = demo::bring_up(lab)?;
        if !keep {
            return cluster.take_down();
        }
        lab.keep()?;
        println!(
            "\nThe cluster stays up. As root:\n\n  \
             cargo xtask lab --name {LAB} exec cp4 kubectl --kubeconfig /etc/kubernetes/admin.conf get pods -A\n  \
             cargo xtask lab --name {LAB} exec w1 kubetide reset --dry-run\n  \
             cargo xtask lab --name {LAB} down"
        );
        Ok(())
    })
}
