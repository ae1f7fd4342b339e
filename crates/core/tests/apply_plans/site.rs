//! Hosts named `cpN` and `wN`, and the cluster that some of them make up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::Path;

use kubetide_core::agent::Settings;
use kubetide_core::base::words::list;
use kubetide_core::config::applied::Applied;
use kubetide_core::config::hosts::Role;
use kubetide_core::config::{ClusterFile, ConfigFile};
use kubetide_core::etcd::{EtcdUrl, Member, MemberId};
use kubetide_core::fleet::{ClusterReport, HostReport, MemberReport, NodeReport, Script, Stage};
use kubetide_core::kube::{CaPin, NodeName};
use kubetide_core::plan::Plan;
use kubetide_core::planner::apply::{self, Apply, ApplyFacts};
use kubetide_core::planner::destroy;
use kubetide_core::state::SavedFile;
use kubetide_core::{Fact, Problem, Refusal};

pub const VIP: &str = "floatingAddress: {address: 198.18.0.100}";

fn role(name: &str) -> Role {
    if name.starts_with("cp") { Role::ControlPlane } else { Role::Worker }
}

fn number(name: &str) -> u8 {
    let base = if role(name) == Role::Worker { 20 } else { 10 };
    base + name.trim_start_matches(char::is_alphabetic).parse::<u8>().unwrap()
}

pub fn address(name: &str) -> IpAddr {
    IpAddr::from([198, 18, 0, number(name)])
}

pub fn text(hosts: &str, own: &str, more: &str) -> String {
    let host = |name| format!("{{name: {name}, address: {}, role: {}}}", address(name), role(name));
    format!(
        "apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\nhosts: [{}]\n{own}\n---\n\
         apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n{more}\n",
        list(hosts.split(' ').map(host))
    )
}

pub fn read(text: &str) -> Result<ClusterFile, Problem> {
    Ok(ClusterFile::read(ConfigFile::parse("c.yaml", text.as_bytes())?, Path::new("/site"))?.0)
}

pub fn show(result: Result<Plan, Refusal>) -> String {
    let plan = match result {
        Ok(plan) => plan,
        Err(Refusal(problems)) => {
            return problems.iter().map(|it| format!("refused: {it}\n")).collect();
        }
    };
    let tasks = plan.tasks().iter().enumerate().map(|(id, task)| {
        let why = task.evidence.as_ref().map(|why| format!("  # {why}")).unwrap_or_default();
        format!("{id:2} after [{}] {}{why}\n", list(&task.needs), task.step.summary().text)
    });
    let warnings = plan.warnings.iter().map(|warning| format!("warning: {warning}\n"));
    let kept = plan.kept.iter().map(|kept| format!("stays: {}: {}\n", kept.what, kept.why));
    let unchecked = plan.unchecked.iter().map(|problem| format!("fails: {problem}\n"));
    tasks.chain(warnings).chain(kept).chain(unchecked).collect()
}

#[derive(Default)]
pub struct Site {
    pub facts: ApplyFacts,
    pub prune: bool,
    pub create: bool,
    pub powered_off: BTreeSet<NodeName>,
    pub script: Option<Script>,
    pub files: Vec<SavedFile>,
    /// Otherwise each file counts as the one that was applied last.
    pub remembers: bool,
    pub batch_size: Option<NonZeroUsize>,
    /// Those that answer.
    hosts: BTreeMap<NodeName, HostReport>,
}

impl Site {
    pub fn blank() -> Self {
        let mut site = Self::default();
        "cp1 cp2 cp3 cp4 cp5 cp6 w1 w2 w3".split(' ').for_each(|name| site.wipe(name));
        site
    }

    pub fn running(names: &str) -> Self {
        let (mut site, ca) = (Self::blank(), vec![CaPin::from_spki_der(b"ours")]);
        let file = read(&text(names, VIP, "kubernetesVersion: v1.34.3")).unwrap();
        let mut cluster = ClusterReport {
            ca: ca.clone(),
            port: 6443,
            stored: file.created_by(&HostReport::default()),
            proxy: file.fresh.proxy.document.clone(),
            agent: file.fresh.agent.clone(),
            ..ClusterReport::default()
        };
        for text in names.split(' ') {
            let (name, address, role): (NodeName, _, _) =
                (text.parse().unwrap(), address(text), role(text));
            let is_control_plane = role == Role::ControlPlane;
            let (node, api, config) = (name.clone(), (address, 6443).into(), cluster.agent.clone());
            *site.host(text) = HostReport {
                stage: Stage::Member,
                name: Some(name.clone()),
                ca: ca.clone(),
                is_control_plane,
                has_admin_conf: is_control_plane,
                api_version: file.version.clone().filter(|_| is_control_plane),
                agent: is_control_plane.then_some(Settings {
                    node,
                    api,
                    standby: false,
                    cluster: config,
                }),
                ..site.host(text).clone()
            };
            let member = Member {
                id: MemberId(number(text).into()),
                name: text.into(),
                peer_urls: vec![EtcdUrl::peer(address)],
                client_urls: Vec::new(),
                learner: false,
            };
            cluster
                .members
                .extend(is_control_plane.then_some(MemberReport { member, is_healthy: true }));
            let (addresses, labels) = (vec![address], BTreeMap::new());
            cluster.nodes.push(NodeReport {
                uses_local_endpoint: false,
                name,
                addresses,
                role,
                labels,
                ready: true,
                is_silent: false,
                is_switching: false,
                is_down: false,
                taints: Vec::new(),
                version: file.version.clone(),
                upgrading_to: None,
                reboot: None,
                has_old_proxy_rules: false,
            });
        }
        site.facts.cluster = Fact::Known(cluster);
        site
    }

    pub fn host(&mut self, name: &str) -> &mut HostReport {
        self.hosts.entry(name.parse().unwrap()).or_default()
    }

    pub fn cluster(&mut self) -> &mut ClusterReport {
        let Fact::Known(cluster) = &mut self.facts.cluster else { panic!("there is no cluster") };
        cluster
    }

    pub fn node(&mut self, name: &str) -> &mut NodeReport {
        self.cluster().nodes.iter_mut().find(|node| node.name.as_str() == name).unwrap()
    }

    pub fn wipe(&mut self, name: &str) {
        let (has_binary, addresses) = (name != "cp6", [address(name)].into());
        *self.host(name) = HostReport { has_binary, addresses, ..HostReport::default() };
    }

    pub fn kill(&mut self, name: &str) {
        self.hosts.remove(&name.parse().unwrap());
        let members = self.cluster().members.iter_mut();
        members.filter(|it| it.member.name == name).for_each(|it| it.is_healthy = false);
    }

    pub fn look(&mut self) {
        let report =
            |name: &str| self.hosts.get(&name.parse().unwrap()).cloned().ok_or("no route to host");
        let all = "cp1 cp2 cp3 w1 w2 w3".split(' ');
        self.facts.unlisted =
            all.map(|name| (address(name), Fact::from_result(report(name)))).collect();
        self.facts.hosts = self.hosts.clone();
    }

    pub fn apply(&mut self, hosts: &str, own: &str, more: &str) -> String {
        self.apply_text(&text(hosts, own, more))
    }

    pub fn apply_text(&mut self, text: &str) -> String {
        self.look();
        let (file, (objects, overrides)) = (read(text).unwrap(), Default::default());
        if let (Fact::Known(cluster), false) = (&mut self.facts.cluster, self.remembers) {
            cluster.applied = Applied::of(&file);
        }
        show(apply::plan(
            &Apply {
                maintenance: Default::default(),
                restore: None,
                files: self.files.clone(),
                is_limited: self.facts.left_out.values().any(Option::is_none),
                bundle: Default::default(),
                registries: Default::default(),
                file,
                objects,
                prune: self.prune,
                create: self.create,
                overrides,
                powered_off: self.powered_off.clone(),
                install_kubelet: self.script.clone(),
                manifest_edits: None,
                batch_size: self.batch_size,
            },
            &self.facts,
        ))
    }

    pub fn destroy(&mut self, hosts: &str) -> String {
        self.look();
        self.facts.unlisted.clear();
        show(destroy::plan(&read(&text(hosts, "", "")).unwrap(), &self.facts))
    }
}
