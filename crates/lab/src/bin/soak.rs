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
    /// Start at this round, on a new cluster of the shape that the earlier ones would leave
    #[arg(long, default_value_t = 1)]
    from: usize,
    /// End after this round
    #[arg(long, default_value_t = 100)]
    rounds: usize,
    /// Print the rounds, and run none
    #[arg(long)]
    list: bool,
}

fn main() -> Result<()> {
    let Soak { seed, from, rounds, list } = Soak::parse();
    if list {
        for (number, round) in soak::story::part(seed, from..=rounds) {
            println!("round {number}: {round}");
        }
        return Ok(());
    }
    scenario(&format!("soak-{seed}-from-{from}"), |lab| soak::run(lab, seed, from..=rounds))
}
