//! The checks of `join`, on a host whose cluster may not exist yet.

use kubetide_core::Secret;
use kubetide_core::config::{ComponentConfig, ConfigFile, JoinConfig, JoinFlags, LiveConfig};
use kubetide_core::planner::join;

use crate::observe::setup;
use kubetide_core::engine::{Failure, refusal};

/// Warnings are left to the join itself.
pub async fn check(file: &Secret, stored: &LiveConfig) -> Result<(), Failure> {
    let file = ConfigFile::parse("the file", file.expose().as_bytes())?;
    let (defaults, version) = crate::cli::host_defaults().await;
    let (mut config, _) = JoinConfig::resolve(Some(&file), &JoinFlags::default(), &defaults)?;
    crate::cli::read_patches(&mut config.patches)?;
    let (cluster, kubelet) =
        (stored.read()?, ComponentConfig::from_stored(&stored.kubelet.to_string())?);
    let mut facts =
        setup::host(&config.node, &join::ca_file(&config, &cluster), None, version).await?;
    join::check_host(&config, &facts).map_err(refusal)?;
    if !join::runs_preflight(&config, &facts) {
        return Ok(());
    }
    if let Some(node) = join::plane(&config, &cluster, &facts.profile.clone()) {
        setup::add_control_plane(&mut facts, &node).await?;
    }
    let kubelet = join::own_kubelet(&config, &facts, &kubelet, &mut Vec::new())?;
    join::check_host_fits(&config, &facts, &cluster, &kubelet).map(drop).map_err(refusal)
}
