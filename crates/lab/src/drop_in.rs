//! kubetide under the name `kubeadm`.

use std::env;

use anyhow::Result;

use crate::Host;

/// Whether real kubeadm plays kubetide's part, which shows that a scenario asks only what it does.
pub fn is_real_kubeadm() -> bool {
    env::var_os("KUBETIDE_LAB_REAL_KUBEADM").is_some_and(|value| value == "1")
}

/// Makes `kubeadm` a link to kubetide.
pub fn install(host: &Host) -> Result<()> {
    if is_real_kubeadm() {
        return Ok(());
    }
    host.sh("ln -sf /usr/bin/kubetide /usr/bin/kubeadm").map(drop)
}
