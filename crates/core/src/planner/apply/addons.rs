//! CoreDNS and kube-proxy follow a changed configuration.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::rollout::DesiredState;
use super::{PlanBuilder, in_cluster};
use crate::Problem;
use crate::config::{ClusterConfig, settings};
use crate::fleet::Stage;
use crate::kube::NodeName;
use crate::kube::{Addon, ImageRef, PROXY_RULES_ANNOTATION};
use crate::plan::After;
use crate::plan::Task;
use crate::render::images;
use crate::step::{ClusterOrder, HostOrder};

/// Unset if it is disabled.
fn image(addon: Addon, cluster: &ClusterConfig) -> Option<ImageRef> {
    match addon {
        Addon::KubeProxy => {
            (!cluster.proxy_disabled).then(|| images::kubernetes(cluster, addon.name()))
        }
        Addon::CoreDns => (!cluster.dns.disabled).then(|| images::coredns(cluster)),
    }
}

impl PlanBuilder<'_> {
    pub(super) fn follow_with_addons(
        &mut self,
        after: &After,
        desired: &DesiredState,
    ) -> Result<After, Problem> {
        let (was, now) = (desired.change.stored.read()?, desired.change.wanted.read()?);
        let (old, new) = (&self.cluster.proxy, &desired.proxy);
        let document = |it: &Value| json!({"KubeProxyConfiguration": it});
        let diff = settings::diff(&document(old), &document(new));
        let is_configured = !diff.is_empty() && !old.is_null() && !now.proxy_disabled;
        // kube-proxy clears nftables for iptables and the reverse, but takes IPVS for iptables' kin.
        let leaves_rules = now.proxy_disabled && !was.proxy_disabled
            || is_configured && (old["mode"] == "ipvs") != (new["mode"] == "ipvs");
        let nodes = self.cluster.nodes.iter().map(|node| (node.name.clone(), Some("true".into())));
        let mut done = self.plan.then(
            after,
            leaves_rules
                .then(|| note("mark every Node as having kube-proxy's old rules", nodes.collect())),
        );
        for addon in Addon::ALL {
            let order = match (image(addon, &was), image(addon, &now)) {
                (None, Some(_)) => ClusterOrder::CreateAddon {
                    addon,
                    config: desired.change.wanted.clone(),
                    proxy: new.clone(),
                },
                (Some(_), None) => ClusterOrder::DeleteAddon(addon),
                (Some(old), Some(new)) if old != new => {
                    let tag = new.tag().filter(|tag| old.tag() != Some(tag)).map(String::from);
                    ClusterOrder::SetImage { addon, repository: new.repository().into(), tag }
                }
                _ => continue,
            };
            done = self.plan.then(&done, [in_cluster(order)]);
        }
        let configure = || {
            in_cluster(ClusterOrder::ConfigureProxy { old: old.clone(), new: new.clone() })
                .because(diff.join("\n"))
        };
        done = self.plan.then(&done, is_configured.then(configure));
        Ok(self.clear_proxy_rules(&done, leaves_rules))
    }

    /// The old pod goes first, so that it writes nothing back. The new one loses its rules too, and
    /// is started again for them.
    fn clear_proxy_rules(&mut self, after: &After, everywhere: bool) -> After {
        let (mut done, cluster) = (after.clone(), self.cluster);
        for listed in self.hosts_at(Stage::Member).filter(|it| {
            everywhere || cluster.node(it.name()).is_some_and(|node| node.has_old_proxy_rules)
        }) {
            let restart = || in_cluster(ClusterOrder::RestartProxy { name: listed.name().clone() });
            let clear = HostOrder::command(
                "clear-proxy-rules",
                "delete kube-proxy's rules",
                ["host", "clear-proxy-rules"],
            );
            done = self.plan.then(&done, [restart()]);
            done = self.order(&done, &listed.host.target, clear, None);
            done = self.plan.then(&done, [restart()]);
            let what = format!("{}: note that the old rules are gone", listed.name());
            done = self.plan.then(&done, [note(what, [(listed.name().clone(), None)].into())]);
        }
        done
    }
}

fn note(what: impl Into<String>, values: BTreeMap<NodeName, Option<String>>) -> Task {
    in_cluster(ClusterOrder::Annotate {
        what: what.into(),
        key: PROXY_RULES_ANNOTATION.into(),
        values,
    })
}
