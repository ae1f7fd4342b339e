//! The program behind `cargo xtask soak`.

use anyhow::Result;
use clap::Parser;
use kubetide_lab::{scenario, soak};

/// Take one cluster through random operations, under faults
#[derive(Parser)]
#[command(name = "cargo xtask soak", bin_name = "cargo xtask soak")]
struct Soak {
    /// Decides the operations and the faults
    #[arg(long)]
    seed: u64,
    /// How many operations
    #[arg(long, default_value_t = 100)]
    rounds: usize,
    /// Print the rounds, and run none
    #[arg(long)]
    list: bool,
}

fn main() -> Result<()> {
    let Soak { seed, rounds, list } = Soak::parse();
    if list {
        for (number, round) in (1..=rounds).zip(soak::story::rounds(seed)) {
            println!("round {number}: {round}");
        }
        return Ok(());
    }
    scenario(&format!("soak-{seed}"), |lab| soak::run(lab, seed, rounds))
}
