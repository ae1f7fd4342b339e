//! The kubelet and its unit.

use super::Builder;
use crate::health::checks;
use crate::kube::programs::Program;
use crate::render::host;
use crate::{Problem, problem};

impl Builder<'_> {
    /// Returns whether its unit has to be enabled. `init` or `join` starts it.
    pub(super) fn choose_kubelet(&mut self) -> Result<bool, Problem> {
        let (order, facts) = (self.order, self.facts);
        let (unit, found) = (facts.units.get(host::KUBELET), facts.found.get(&Program::Kubelet));
        // A unit that starts no binary by that name has a wrapper, or runs it in a container.
        let is_ours = facts.owns(Program::Kubelet) || found.is_none() && unit.is_none();
        if is_ours {
            self.want(Program::Kubelet)?;
        } else {
            let skew = facts
                .kubelet_version
                .known()
                .and_then(|own| checks::version_skew(own, &order.version));
            // In an apply, installKubelet may be about to replace it, and preflight has the last word.
            if let Some(Problem { summary, details, .. }) = skew.filter(|_| order.is_explicit) {
                return Err(problem!(VersionSkew, "{summary}").details(details).next(
                    "kubetide did not install it: replace it with its own package, or remove that",
                ));
            }
            self.keep(Program::Kubelet);
        }

        let own_place = facts.bin_dir.join(Program::Kubelet.binary());
        let Some(binary) = (if is_ours { Some(&own_place) } else { found }) else {
            return Ok(false);
        };
        if is_ours || unit.is_none() {
            self.write(host::kubelet_unit(binary));
        }
        if is_ours || !facts.is_member && facts.kubelet.flag("kubeconfig").is_none() {
            self.write(host::kubelet_drop_in(binary));
        }
        Ok(unit.is_none_or(|unit| !unit.enabled && (is_ours || !facts.is_member)))
    }
}
