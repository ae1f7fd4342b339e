//! `kubetide restore`.

use crate::failure::Failure;
use crate::output::Progress;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, _: &Progress) -> Result<(), Failure> {
    Err(kubetide_core::Problem::new("kubetide has no `restore`").into())
}
