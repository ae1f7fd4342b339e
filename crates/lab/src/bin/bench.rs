//! The program behind `cargo xtask bench`.

use anyhow::{Result, ensure};
use kubetide_lab::{bench, scenario};

fn main() -> Result<()> {
    let filters: Vec<_> = std::env::args().skip(1).collect();
    let is_chosen =
        |name: &str| filters.is_empty() || filters.iter().any(|part| name.contains(part));
    let chosen: Vec<_> = bench::ALL.iter().filter(|benchmark| is_chosen(benchmark.name)).collect();
    let names: Vec<_> = bench::ALL.iter().map(|benchmark| benchmark.name).collect();
    ensure!(!chosen.is_empty(), "the benchmarks are {}", names.join(", "));
    for benchmark in chosen {
        println!("\n== {}", benchmark.name);
        scenario(benchmark.name, benchmark.run)?;
    }
    Ok(())
}
