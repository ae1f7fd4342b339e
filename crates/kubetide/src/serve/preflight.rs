//! The checks of `join`, on a host whose cluster may not exist yet.

use kubetide_core::Secret;
use kubetide_core::config::{ComponentConfig, ConfigFile, JoinConfig, JoinFlags, LiveConfig};
use kubetide_core::health::drift::ENCRYPTION;
use kubetide_core::planner::join;
use kubetide_drivers::encryption;

use crate::fleet::protocol::Peers;
use crate::observe::{drift, setup};
use kubetide_core::engine::{Failure, refusal};

/// Warnings are left to the join itself.
pub async fn check(file: &Secret, stored: &LiveConfig, peers: Peers) -> Result<(), Failure> {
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
        setup::add_arguments(&mut facts, &node, &config.patches.contents);
        facts.manual_edits = peers.manual_edits;
        let differs = |own: &str| {
            peers.encryption_digests.iter().any(|theirs| *theirs != encryption::digest(own))
        };
        let own = drift::named_by(&facts.planned, ENCRYPTION);
        facts.wrong_encryption_keys = own.filter(|(_, text)| differs(text)).map(|(path, _)| path);
    }
    let kubelet = join::own_kubelet(&config, &facts, &kubelet, &mut Vec::new())?;
    join::check_host_fits(&config, &facts, &cluster, &kubelet).map(drop).map_err(refusal)
}
