//! What operations have left unfinished on this host. Records from before a reset by kubeadm no
//! longer count.

use kubetide_core::Problem;
use kubetide_core::fleet::rotation::RotationRecord;
use kubetide_core::kube::Component;
use kubetide_core::node::restart::without_stand_in;
use kubetide_core::state::moving::Move;
use kubetide_core::state::unfinished::Records;
use kubetide_core::state::upgrade::Attempt;
use kubetide_core::state::{MOVE, ROTATION};
use kubetide_core::state::{ROLLOUT, Rollout, UPGRADE};
use kubetide_drivers::state;

use super::kubelet_keys_created;
use super::this_node::saved;

pub async fn records() -> Result<Records, Problem> {
    let stand_in = |it: Component| without_stand_in(&saved(&it.manifest_path()).ok()??.1);
    Ok(Records {
        journal: super::usual_stored()?.0.journal,
        recovery: state::unless_damaged(super::recovery::unfinished().await)?,
        upgrade: state::unless_damaged(upgrade())?,
        rollout: state::unless_damaged(rollout())?,
        has_stand_in: Component::ALL.into_iter().any(|it| stand_in(it).is_some()),
    })
}

pub fn rotation() -> Result<Option<RotationRecord>, Problem> {
    Ok(state::read::<RotationRecord>(ROTATION)?
        .filter(|it| it.kubelet_keys_created == kubelet_keys_created()))
}

pub fn moving() -> Result<Option<Move>, Problem> {
    Ok(state::unless_damaged(state::read::<Move>(MOVE))?
        .filter(|it| it.kubelet_keys_created == kubelet_keys_created()))
}

pub fn upgrade() -> Result<Option<Attempt>, Problem> {
    let stored = state::read::<Attempt>(UPGRADE)?;
    Ok(stored.filter(|it| it.kubelet_keys_created == kubelet_keys_created()))
}

pub fn rollout() -> Result<Option<Rollout>, Problem> {
    let stored = state::read::<Rollout>(ROLLOUT)?;
    Ok(stored.filter(|it| it.kubelet_keys_created == kubelet_keys_created()))
}
