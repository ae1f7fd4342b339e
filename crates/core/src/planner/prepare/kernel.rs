//! Modules, sysctls and swap: now, and after a reboot.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::path::PathBuf;

use super::Builder;
use crate::health::checks;
use crate::render::host;
use crate::step::FileStep;
use crate::step::PrepareStep;
use crate::step::Step;

const IPV4: &str = "net/ipv4/ip_forward";
const IPV6: [&str; 2] = ["net/ipv6/conf/all/forwarding", "net/ipv6/conf/default/forwarding"];
/// So that kube-proxy's rules see what pods on one bridge send each other.
const BRIDGE: [&str; 2] =
    ["net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"];

fn accepts_router_advertisements(interface: &str) -> String {
    format!("net/ipv6/conf/{interface}/accept_ra")
}

/// Those whose values the planner needs.
pub fn sysctl_names(ipv6_uplinks: &BTreeSet<String>) -> Vec<String> {
    let fixed = [IPV4].into_iter().chain(IPV6).chain(BRIDGE).map(String::from);
    fixed.chain(ipv6_uplinks.iter().map(|name| accepts_router_advertisements(name))).collect()
}

impl Builder<'_> {
    /// Adds the files, and returns the steps that have the same effect at once.
    pub(super) fn choose_kernel_settings(&mut self) -> Vec<PrepareStep> {
        let (facts, mut steps) = (self.facts, Vec::new());
        let has_tried = facts.done.iter().any(|step| matches!(step, PrepareStep::LoadModules(_)));
        let loads = self.is_managed && !has_tried && !facts.missing_modules.is_empty();
        if self.is_managed {
            self.write(host::modules());
        }
        steps.extend(loads.then(|| PrepareStep::LoadModules(facts.missing_modules.clone())));

        let wanted = self.sysctls();
        let mut due = wanted.clone();
        // The bridge's do not exist without their module, which turns them on as it loads.
        due.retain(|name, value| facts.sysctls.get(name).is_some_and(|own| own != value));
        let is_recorded = facts.record.files.contains_key(Path::new(host::SYSCTLS));
        if self.is_managed || is_recorded || !due.is_empty() {
            self.write(host::sysctls(&wanted));
        }
        steps.extend((!due.is_empty()).then_some(PrepareStep::SetSysctls(due)));

        let is_allowed =
            self.order.allows_swap || facts.is_member && checks::allows_swap(&facts.kubelet);
        if self.order.allows_swap {
            let is_ours = |path: &PathBuf| facts.files.get(path).is_some_and(|file| file.is_ours);
            let paths = host::no_swap().map(|file| file.path).into_iter().filter(is_ours);
            self.notes.extend(paths.map(|path| Step::from(FileStep::Discard { path })));
        }
        if !is_allowed && (facts.is_swap_on || facts.has_swap_in_fstab) {
            host::no_swap().into_iter().for_each(|file| self.write(file));
            steps.extend(facts.is_swap_on.then_some(PrepareStep::SwapOff));
        }
        steps
    }

    fn sysctls(&self) -> BTreeMap<String, &'static str> {
        let facts = self.facts;
        let mut names = vec![IPV4];
        names.extend(BRIDGE.into_iter().filter(|_| self.is_managed));
        // A run that knows nothing of the cluster must not take away what it needs.
        let keeps_ipv6 = facts.is_member
            && facts.sysctls.get(IPV6[0]).is_some_and(|it| it == "1")
            && self.order.is_explicit;
        let mut settings = BTreeMap::new();
        if self.order.forwards_ipv6 || keeps_ipv6 {
            names.extend(IPV6);
            // With the value 1, forwarding would cost the host its default route.
            let uplinks = facts.ipv6_uplinks.iter().map(|name| accepts_router_advertisements(name));
            let listening =
                uplinks.filter(|name| facts.sysctls.get(name).is_some_and(|it| it != "0"));
            settings.extend(listening.map(|name| (name, "2")));
        }
        settings.extend(names.into_iter().map(|name| (name.into(), "1")));
        settings
    }
}
