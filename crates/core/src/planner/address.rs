//! `address set`: a node whose host has another address takes its place in the cluster again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use super::certs::renew::{Inventory, Renewability, Renewable};
use super::recovery::manifest::Manifest;
use crate::agent::{SETTINGS, Settings};
use crate::base::words::some_of;
use crate::config::Arg;
use crate::etcd::{EtcdAccess, EtcdUrl, Member};
use crate::facts::{Files, flag_value};
use crate::kube::{CONTROLLERS, Component, Host, HostPort, NodeName, paths};
use crate::node::NodeFacts;
use crate::node::restart::{Action, Restart, Target, without_stand_in};
use crate::plan::Plan;
use crate::render::certs::CertSpec;
use crate::render::kubeconfig::Kubeconfig;
use crate::render::kubelet;
use crate::state::moving::Move;
use crate::step::{
    AgentStep, ClusterStep, EtcdStep, FileStep, KeyPolicy, PkiStep, RenewalStep, StateStep, Step,
    Store,
};
use crate::{Problem, Refusal, Secret, problem, state};

const PHASE: &str = "address";
const PURPOSE: &str = "a change of address";

pub struct SetAddress {
    pub address: IpAddr,
    /// The other control planes that have moved.
    pub peers: BTreeMap<NodeName, IpAddr>,
}

pub struct AddressFacts {
    pub node: NodeFacts,
    pub record: Option<Move>,
    pub addresses: Vec<IpAddr>,
    pub default_address: Option<IpAddr>,
    /// Of the running kubelet.
    pub kubelet_args: Vec<String>,
    pub inventory: Inventory,
    /// With the agent's.
    pub kubeconfigs: Files,
    pub agent: Option<Settings>,
    /// As this host's data has them, since without a quorum no member answers.
    pub members: Vec<Member>,
    /// What this run has carried out.
    pub done: Vec<Step>,
}

impl AddressFacts {
    fn server(&self, kubeconfig: &str) -> Option<Host> {
        Some(
            HostPort::from_url(Kubeconfig::parse(self.kubeconfigs.get(kubeconfig)?).ok()?.server())
                .ok()?
                .host,
        )
    }
}

pub fn plan(intent: &SetAddress, facts: &AddressFacts) -> Result<Plan, Refusal> {
    check(intent, facts)?;
    let (mut plan, node, address) = (Plan::default(), &facts.node, intent.address);
    let restart = Restart::new(node, PHASE, PURPOSE);
    let has_done = |is_it: fn(&Step) -> bool| facts.done.iter().any(is_it);
    if has_done(|step| matches!(step, Step::State(StateStep::NoteAddress(_)))) {
        return Ok(plan);
    }
    let mut record = facts
        .record
        .clone()
        .unwrap_or(Move { kubelet_keys_created: node.kubelet_keys_created, ..Move::default() });
    record.from.extend(node.api.map(|api| api.ip()));
    record.from.remove(&address);
    record.was_endpoint |=
        record.from.iter().any(|old| facts.server(paths::ADMIN_CONF) == Some(Host::Ip(*old)));
    let shown = node.access.step(ClusterStep::AwaitAddress { name: node.name.clone(), address });
    if record.from.is_empty() {
        // A worker, or a control plane of which only the kubelet is behind.
        let pin = pin_kubelet(address, facts)?;
        if pin.is_some() || !node.object.known().is_some_and(|it| it.addresses.contains(&address)) {
            restart.add(
                &mut plan,
                pin.into_iter().chain([
                    restart.kubelet(false),
                    shown,
                    StateStep::NoteAddress(address).into(),
                ]),
            );
        }
        return Ok(plan);
    }
    let mover = Mover { intent, facts, from: &record.from };
    if !has_done(|step| matches!(step, Step::State(StateStep::SaveMove(_)))) {
        restart.lock(&mut plan);
        restart.add(&mut plan, [StateStep::SaveMove(record.clone()).into()]);
        restart.add(
            &mut plan,
            mover
                .files()?
                .into_iter()
                .chain(pin_kubelet(address, facts)?)
                .chain([restart.kubelet(false)]),
        );
        // Neither is healthy before the other members know of the move.
        Restart { verifies: false, ..restart.clone() }
            .run(&mut plan, mover.targets(&[Component::Etcd, Component::ApiServer])?)?;
        restart.add(&mut plan, mover.set_peer_url());
        plan.replan();
    }
    let servers = [Component::Etcd, Component::ApiServer]
        .into_iter()
        .filter_map(|it| Some(Target::new(it, node.manifest(it)?, Action::Verify)));
    restart.run(&mut plan, servers.chain(mover.targets(&CONTROLLERS)?).collect())?;
    restart.add(&mut plan, facts.agent.is_some().then_some(Step::Agent(AgentStep::Start)));
    // A kubelet that talks to another control plane's old address has to wait for `endpoint set`.
    let is_cut_off = mover
        .forwarded()
        .iter()
        .any(|(old, _)| facts.server(paths::KUBELET_CONF) == Some(Host::Ip(old.ip())));
    restart.finish(
        &mut plan,
        (!is_cut_off).then_some(shown).into_iter().chain([StateStep::NoteAddress(address).into()]),
    );
    Ok(plan)
}

fn check(SetAddress { address, peers }: &SetAddress, facts: &AddressFacts) -> Result<(), Problem> {
    let usable =
        facts.addresses.iter().filter(|it| !it.is_loopback() && it.is_ipv4() == address.is_ipv4());
    if !usable.clone().any(|it| it == address) {
        return Err(problem!(Usage, "{address} is not an address of this host")
            .detail(format!("it has {}", some_of(usable)))
            .next("give it that address first"));
    }
    if facts.agent.as_ref().and_then(|it| it.cluster.address()) == Some(*address) {
        return Err(
            problem!(Usage, "{address} is the floating address").next("name the host's own")
        );
    }
    if facts.node.api.is_some_and(|api| api.is_ipv4() != address.is_ipv4()) {
        return Err(problem!(Unsupported, "a control plane cannot move to the other IP family"));
    }
    let own = facts.node.etcd.as_ref().and_then(|it| it.own);
    let others = || facts.members.iter().filter(|it| Some(it.id) != own);
    if let Some(other) = others().find(|it| it.address() == Some(*address)) {
        let problem =
            problem!(Conflict, "etcd has {address} as the address of {}", other.display_name());
        return Err(problem.next("move that control plane first, or go by way of a free address"));
    }
    match peers.keys().find(|name| !others().any(|it| it.name == name.as_str())) {
        Some(name) if !facts.members.is_empty() => {
            Err(problem!(Usage, "--peer names {name}, which is no other etcd member"))
        }
        _ => Ok(()),
    }
}

/// Without `--node-ip`, a kubelet takes the address of the default route's interface.
fn pin_kubelet(address: IpAddr, facts: &AddressFacts) -> Result<Option<Step>, Problem> {
    let running = flag_value(&facts.kubelet_args, "node-ip");
    let file = facts.node.files.get(Path::new(paths::KUBELET_FLAGS));
    let is_in_file = file.is_some_and(|it| it.contents.expose().contains("--node-ip"));
    let mut wanted = Vec::from_iter(
        running.into_iter().flat_map(|it| it.split(',')).filter_map(|it| it.parse::<IpAddr>().ok()),
    );
    if !is_in_file
        && (wanted.contains(&address)
            || wanted.is_empty() && facts.default_address == Some(address))
    {
        return Ok(None);
    }
    match wanted.iter_mut().find(|it| it.is_ipv4() == address.is_ipv4()) {
        Some(old) => *old = address,
        None => wanted.push(address),
    }
    let pin = [Arg::new("node-ip", Vec::from_iter(wanted.iter().map(IpAddr::to_string)).join(","))];
    let edited = file
        .filter(|_| is_in_file || running.is_none())
        .and_then(|it| Some(it.with_text(kubelet::with_args(it.contents.expose(), &[], &pin)?)));
    let edited = edited.ok_or_else(|| {
        problem!(Unsupported, "the kubelet does not take its --node-ip from {}", paths::KUBELET_FLAGS)
            .next(format!("give it --node-ip={} yourself, as in /etc/default/kubelet, restart it, and run this again", pin[0].value))
    })?;
    Ok((Some(&edited) != file).then(|| FileStep::write(paths::KUBELET_FLAGS, &edited).into()))
}

struct Mover<'a> {
    intent: &'a SetAddress,
    facts: &'a AddressFacts,
    from: &'a BTreeSet<IpAddr>,
}

impl Mover<'_> {
    fn files(&self) -> Result<Vec<Step>, Problem> {
        let (address, mut steps) = (self.intent.address, Vec::new());
        for which in [Renewable::API_SERVER, Renewable::ETCD_SERVER, Renewable::ETCD_PEER] {
            steps.extend(self.certificate(which)?);
        }
        for (path, text) in &self.facts.kubeconfigs.0 {
            let kubeconfig =
                Kubeconfig::parse(text.expose()).map_err(|problem| problem.of(path.display()))?;
            if let Ok(HostPort { host: Host::Ip(old), port }) =
                HostPort::from_url(kubeconfig.server())
                && self.from.contains(&old)
            {
                let contents = kubeconfig
                    .with_server(&HostPort::from(SocketAddr::new(address, port)).url())
                    .to_yaml();
                steps.push(RenewalStep::Install { path: path.clone(), contents }.into());
            }
        }
        if let Some(settings) = self.facts.agent.clone() {
            let settings =
                Settings { api: SocketAddr::new(address, settings.api.port()), ..settings };
            steps.push(
                RenewalStep::Install {
                    path: SETTINGS.into(),
                    contents: Secret::new(state::encode(&settings)?),
                }
                .into(),
            );
        }
        Ok(steps)
    }

    /// It keeps its key. The peers' keeps the old address too, under which they may still call.
    fn certificate(&self, which: Renewable) -> Result<Option<Step>, Problem> {
        let (inventory, address) = (&self.facts.inventory, self.intent.address);
        let Some(old) = inventory.certificate(which).filter(|it| !it.ips.contains(&address)) else {
            return Ok(None);
        };
        let (Renewability::Fit { .. }, Store::Files(files)) =
            (inventory.standing(which), which.store(&inventory.certificates_dir))
        else {
            let problem = problem!(
                CaKeyMissing,
                "{} lacks {address}, and cannot be signed here",
                inventory.path_of(which).display()
            );
            return Err(
                problem.next("have it issued again with that address added, then run this again")
            );
        };
        // In its place, where `apply` looks for an API server's own address.
        let mut ips = Vec::from_iter(
            old.ips.iter().map(|it| if self.from.contains(it) { address } else { *it }),
        );
        ips.extend((!ips.contains(&address)).then_some(address));
        ips.extend(self.from.iter().filter(|_| which == Renewable::ETCD_PEER));
        let spec = CertSpec {
            common_name: old.common_name.clone(),
            organizations: old.organizations.clone(),
            dns_names: old.dns_names.clone(),
            ips,
            server_auth: true,
            client_auth: which != Renewable::API_SERVER,
        };
        Ok(Some(
            PkiStep::Certificate {
                files,
                issuer: inventory.files_of(which.authority),
                spec,
                policy: KeyPolicy::like(old),
            }
            .into(),
        ))
    }

    fn targets(&self, components: &[Component]) -> Result<Vec<Target>, Problem> {
        let mut targets = Vec::new();
        for (component, saved) in
            components.iter().filter_map(|it| Some((*it, self.facts.node.manifest(*it)?)))
        {
            let real = without_stand_in(saved).unwrap_or(saved.clone());
            let mut manifest = Manifest::parse(component, real.contents.expose())?;
            self.from.iter().for_each(|old| manifest.move_to(*old, self.intent.address));
            // A new pod starts at once, however often the old one has crashed.
            targets.push(Target::new(
                component,
                &real.with_text(manifest.file().contents),
                Action::Replace,
            ));
        }
        Ok(targets)
    }

    fn forwarded(&self) -> Vec<(SocketAddr, SocketAddr)> {
        let pair = |member: &Member| {
            let old: SocketAddr =
                member.peer_urls.first()?.0.strip_prefix("https://")?.parse().ok()?;
            let (_, new) =
                self.intent.peers.iter().find(|(name, _)| name.as_str() == member.name)?;
            (old.ip() != *new && !self.facts.addresses.contains(&old.ip()))
                .then(|| (old, SocketAddr::new(*new, old.port())))
        };
        self.facts.members.iter().filter_map(pair).collect()
    }

    fn set_peer_url(&self) -> Option<Step> {
        let (local, address) = (self.facts.node.etcd.as_ref()?, self.intent.address);
        let pod = self.targets(&[Component::Etcd]).ok()?.pop()?.manifest.pod()?;
        let url = EtcdUrl::list(pod.flag("initial-advertise-peer-urls")?).next()?;
        let moved =
            [address].into_iter().chain(self.intent.peers.values().copied()).map(EtcdUrl::client);
        let access = EtcdAccess {
            hints: moved.chain(local.access.hints.clone()).collect(),
            ..local.access.clone()
        };
        Some(access.step(EtcdStep::SetPeerUrl { id: local.own?, url, forwarded: self.forwarded() }))
    }
}
