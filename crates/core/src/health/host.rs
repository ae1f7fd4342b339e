//! The findings about the host that `doctor` runs on.

use std::net::IpAddr;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};

use super::{Finding, HostView, KubeletAccess, Remedy, unchecked};
use crate::base::words::{list, some_of};
use crate::facts::{Certificate, StaticPod, is_shared_key};
use crate::health::checks;
use crate::kube::paths::{self, DEFAULT_CNI_CONFIG_DIR};
use crate::kube::{CLIENT_PORT, Component, Host, KUBELET_PORT, PEER_PORT};
use crate::state::Intent;
use crate::step::{FileStep, Step};
use crate::{Fact, Problem, problem};

pub(crate) fn renew_on(host: &str) -> String {
    format!("on {host}: kubetide certs renew all --restart")
}

pub(crate) fn examine(host: &HostView) -> Vec<Finding> {
    let mut problems = basics(host);
    problems.extend(unfinished(host));
    problems.extend(host.rotation.map(|command| {
        problem!(Unfinished, "a rotation has not finished, so the old key may still be accepted")
            .next(command)
    }));
    problems.extend(host.damaged_state.clone());
    problems.extend(kubelet_access(host));
    if host.name.is_none() {
        return problems.into_iter().map(Finding::from).chain(leftovers(host)).collect();
    }
    for check in [components, ports, fit, addresses, certificates, damaged_keys, disks] {
        problems.extend(check(host));
    }
    let findings = problems.into_iter().map(Finding::from);
    findings.chain(shadowed_manifests(host)).chain(pod_network(host)).collect()
}

/// What preflight checks on any host.
fn basics(host: &HostView) -> Vec<Problem> {
    let HostView { machine, runtime, kubelet_settings: kubelet, .. } = host;
    let mut problems = Vec::from_iter(checks::runtime(runtime));
    problems.extend(checks::cgroup_driver(runtime, kubelet).filter(|_| host.name.is_some()));
    problems.extend(checks::swap(machine, kubelet));
    problems.extend(checks::cgroup_version(machine, kubelet));
    problems.extend(checks::cgroup_controllers(machine));
    let sandbox = runtime.known().and_then(|runtime| runtime.sandbox_image.as_ref());
    if let Some(image) = sandbox.filter(|_| host.has_sandbox_image == Some(false)) {
        let problem = problem!(
            SandboxImageMissing,
            "the runtime lacks its sandbox image, {image}, without which no pod starts"
        );
        problems.push(problem.next(format!("check that it can be pulled: crictl pull {image}")));
    }
    let families = host.cluster.known().map_or(vec![Ipv4Addr::UNSPECIFIED.into()], |cluster| {
        cluster.networking.service_subnets.iter().map(|net| net.addr()).collect()
    });
    let forwarding = families.into_iter().filter_map(|family| checks::forwarding(machine, family));
    problems.extend(forwarding.map(|(_, problem)| problem));
    problems
}

fn unfinished(host: &HostView) -> Option<Problem> {
    let mut problem = host.unfinished.as_ref()?.problem();
    problem.next = problem.next.map(|next| format!("unless it is still running: {next}"));
    Some(problem)
}

/// Keys and data may have been put there for the next cluster, so only a person deals with those.
fn leftovers(host: &HostView) -> Option<Finding> {
    if let Some(why) = host.reset.why_unknown() {
        return Some(unchecked("for an earlier cluster's leftovers", why).into());
    }
    let tasks = host.reset.known()?.tasks();
    let is_leftover =
        |step: &Step| step.clears_up_after_pods() || matches!(step, Step::Pods(_) | Step::Agent(_));
    let evidence = Vec::from_iter(
        tasks
            .iter()
            .filter(|task| is_leftover(&task.step))
            .map(|task| format!("reset would {}", task.step.summary().text)),
    );
    let touches_keys = tasks
        .iter()
        .any(|task| matches!(task.step, Step::File(FileStep::SetAside { .. }) | Step::Etcd(..)));
    let journal = host.stored.journal.as_ref();
    let is_being_set_up = journal.is_some_and(|it| !matches!(it.intent, Intent::Reset(_)));
    let is_closing = journal.is_some() && !tasks.is_empty();
    (!is_being_set_up && (!evidence.is_empty() || is_closing)).then(|| {
        let problem = problem!(ResetLeftovers, "this host is in no cluster, but has leftovers of one that would interfere with the next");
        let remedy = (!touches_keys).then_some(Remedy::Reset);
        Finding::new(problem.details(evidence).next("kubetide reset"), remedy)
    })
}

fn components(host: &HostView) -> Vec<Problem> {
    let mut problems = Vec::from_iter(host.vitals.kubelet_trouble());
    if host.kubelet.known().is_some_and(|unit| !unit.enabled) {
        let problem = problem!(KubeletDisabled, "the kubelet will not start after a reboot");
        problems.push(problem.next("systemctl enable kubelet"));
    }
    let is_api_ready = host.api.is_some_and(|(_, is_ready)| is_ready);
    problems.extend(host.agent_trouble.as_ref().filter(|_| is_api_ready).map(|trouble| {
        problem!(AgentDown, "this host's agent could not take over the floating address (VIP)")
            .detail(trouble)
            .next("to reinstall it: kubetide agent install")
    }));
    problems.extend(host.balancer_trouble.as_ref().map(|trouble| {
        problem!(AgentDown, "no API server answers at this node's local endpoint")
            .detail(trouble)
            .next("if one is up: kubetide agent install --api-server ADDRESS")
    }));
    problems.extend(host.kubelet.why_unknown().map(|why| unchecked("the kubelet", why)));
    let crashed =
        host.vitals.runs.iter().filter(|run| host.manifests.has(run.component.manifest_path()));
    problems.extend(crashed.filter_map(|run| run.trouble()));
    problems
}

fn kubelet_access(host: &HostView) -> Option<Problem> {
    const REJOIN: &str = "kubetide reset, and join again";
    Some(match host.kubelet_access.as_ref().filter(|_| host.unfinished.is_none())? {
        KubeletAccess::Rejected(why) => problem!(CredentialRejected, "this host's kubelet and the API server do not accept each other")
            .detail(why)
            .next(format!("check its certificate, and the API server's --authorization-mode; if the cluster was rebuilt: {REJOIN}")),
        KubeletAccess::NoNode => problem!(NodeMissing, "the cluster has no Node for this host")
            .next(format!("if it was removed: {REJOIN}; otherwise: systemctl restart kubelet")),
        // On a control plane, the findings about the API servers say more.
        KubeletAccess::Unreachable(_) if host.api.is_some() => return None,
        KubeletAccess::Unreachable(why) => problem!(ApiDown, "this host's kubelet cannot reach the API")
            .detail(why)
            .next("check that the cluster's endpoint is up, and that this host has a route to it"),
    })
}

fn ports(host: &HostView) -> Vec<Problem> {
    let mut own = vec![(KUBELET_PORT, "kubelet")];
    own.extend(host.api.map(|(address, _)| (address.port(), Component::ApiServer.name())));
    if host.manifests.has(Component::Etcd.manifest_path()) {
        own.extend([(CLIENT_PORT, "etcd"), (PEER_PORT, "etcd")]);
    }
    // A load balancer may well share a port with a server that has one address of its own.
    let is_shared =
        |port| host.machine.listeners.iter().filter(|(taken, _)| *taken == port).count() > 1;
    own.retain(|(port, process)| {
        host.machine.port_owners.get(port).is_some_and(|owner| owner.name != *process)
            && !is_shared(*port)
    });
    own.into_iter().filter_map(|(port, _)| checks::port(&host.machine, port)).collect()
}

/// What preflight checks against the cluster.
fn fit(host: &HostView) -> Vec<Problem> {
    let mut problems = Vec::from_iter(host.clock_ahead.and_then(checks::clock));
    if let Some((name, addresses)) = &host.endpoint {
        problems.extend(checks::resolves(name, addresses));
    }
    if host.api.is_some() {
        problems.extend(checks::cpus(&host.machine));
        problems.extend(checks::memory(&host.machine));
    }
    if let Some(cluster) = host.cluster.known() {
        let networking = &cluster.networking;
        problems.extend(checks::subnets_apart(networking));
        problems.extend(checks::subnets_beside_host(networking, &host.network.uplink_subnets()));
        if let Some(((api, _), pod)) = host.api.zip(host.manifests.manifest(Component::ApiServer)) {
            let servers = [Host::Ip(api.ip()), cluster.endpoint(api).host];
            problems.extend(checks::proxy(&pod.environment(), &servers, Some(networking)));
        }
    } else if let Some(why) = host.cluster.why_unknown() {
        problems.push(unchecked("this host's clock, subnets and proxy", why));
    }
    problems
}

fn addresses(host: &HostView) -> Vec<Problem> {
    let (machine, own) = (&host.machine, host.api.map(|(address, _)| address.ip()));
    let mut problems = Vec::new();
    let certificate = |name: &str| {
        let (path, it) = host.certificates.iter().find(|(path, _)| path.ends_with(name))?;
        Some((path, it.known()?))
    };
    // An API server may advertise an address that is translated on the way; etcd has to listen on its own.
    let lost = certificate("etcd/peer.crt").filter(|(_, peer)| {
        let mut named = peer.ips.iter().filter(|address| !address.is_loopback()).peekable();
        machine.addresses.is_known()
            && named.peek().is_some()
            && !named.any(|address| machine.has_address(*address))
    });
    let lacking = certificate("apiserver.crt")
        .filter(|(_, served)| own.is_some_and(|address| !served.ips.contains(&address)));
    if let Some((path, certificate)) = lost.or(lacking) {
        let present = machine.addresses.known().into_iter().flatten().filter(|address| {
            !address.is_loopback() && own.is_none_or(|own| own.is_ipv4() == address.is_ipv4())
        });
        let problem = problem!(
            AddressChanged,
            "this host's address is not the one that its certificates are for"
        )
        .detail(format!("{} is for {}", path.display(), list(&certificate.ips)))
        .detail(format!("the host has {}", some_of(present)))
        .next("give the host its old address back; or: kubetide address set ADDRESS");
        problems.push(problem);
    } else if let Some(pinned) = host
        .kubelet_settings
        .flag("node-ip")
        .and_then(|it| it.split(',').next()?.parse::<IpAddr>().ok())
        && machine.addresses.is_known()
        && !pinned.is_unspecified()
        && !machine.has_address(pinned)
    {
        let problem = problem!(
            AddressChanged,
            "the kubelet has --node-ip={pinned}, which is no longer this host's address"
        );
        problems.push(
            problem.next("give the host its old address back; or: kubetide address set ADDRESS"),
        );
    }
    if let Some((endpoint, Fact::Known(addresses))) = &host.endpoint {
        let bound = addresses.iter().find(|address| {
            machine.has_address(**address) && !address.is_loopback() && Some(**address) != own
        });
        let is_balanced = machine
            .port_owners
            .get(&endpoint.port)
            .is_some_and(|owner| owner.name != Component::ApiServer.name());
        let is_served = is_balanced || host.api.is_some_and(|(_, is_ready)| is_ready);
        problems.extend(bound.filter(|_| !is_served).map(|address| {
            let mut links = host.network.links.known().into_iter().flatten();
            let place = links.find_map(|link| {
                Some((link.addresses.iter().find(|it| it.net.addr() == *address)?.net, &link.name))
            });
            let unbind = place
                .map(|(net, link)| format!(": ip address del {net} dev {link}"))
                .unwrap_or_default();
            problem!(
                AddressWithoutApi,
                "this host has the endpoint's address, {address}, and no ready API server"
            )
            .detail(
                "local processes, and clients that are routed here, reach no other control plane",
            )
            .next(format!(
                "fix the API server and run kubetide agent install; until then, unbind it{unbind}"
            ))
        }));
    }
    problems
}

fn certificates(host: &HostView) -> Vec<Problem> {
    const KUBELETS: &str =
        "kubetide certs renew kubelet.conf --restart; on a worker, add --token with a new token";
    let (mut kubelets, mut others, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
    for (path, certificate) in &host.certificates {
        let name = path.display().to_string();
        match certificate {
            Fact::Known(it) if path == Path::new(paths::KUBELET_CONF) => {
                kubelets.push((format!("the kubelet's, in {name}"), it));
            }
            Fact::Known(it) => others.push((name, it)),
            Fact::Unknown(_) if host.damaged_keys.contains_key(path) => {}
            Fact::Unknown(why) => unreadable.push(unchecked(&name, why)),
            Fact::Absent => {}
        }
    }
    let others = expiry(others, host.now, &renew_on("this control plane"));
    [others, expiry(kubelets, host.now, KUBELETS), unreadable].concat()
}

fn damaged_keys(host: &HostView) -> Vec<Problem> {
    let problem = |(path, why): (&PathBuf, &String)| {
        let is_leaf_key = path.extension() == Some("key".as_ref()) && !is_shared_key(path);
        let next = match is_shared_key(path) {
            true => "copy it from another control plane, or from a backup",
            false if is_leaf_key => "make a new one: kubetide certs renew all --restart",
            false => "copy it from a backup of this host",
        };
        problem!(CertificateDamaged, "{} cannot be used: {why}", path.display()).next(next)
    };
    host.damaged_keys.iter().map(problem).collect()
}

fn disks(host: &HostView) -> Vec<Problem> {
    let check = |(dir, free): (&PathBuf, &u64)| {
        checks::disk_space(dir, Some(*free), checks::SMALL_FILES_BYTES)
    };
    host.free_bytes.iter().filter_map(check).collect()
}

/// A kubelet renews by itself before the last tenth, so a short-lived certificate is judged by that.
pub(crate) fn expiry<'a>(
    certificates: impl IntoIterator<Item = (String, &'a Certificate)>,
    now: Timestamp,
    fix: &str,
) -> Vec<Problem> {
    const NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);
    let (mut expired, mut expiring) = (Vec::new(), Vec::new());
    for (name, Certificate { not_before, not_after, .. }) in certificates {
        let line = format!("{name}: until {not_after}");
        match now.duration_until(*not_after) {
            left if left.is_negative() => expired.push(line),
            left if left < NOTICE.min(not_before.duration_until(*not_after) / 10) => {
                expiring.push(line)
            }
            _ => {}
        }
    }
    let mut problems = vec![
        problem!(CertificateExpired, "certificates have expired").details(expired),
        problem!(CertificateExpiring, "certificates will soon expire").details(expiring),
    ];
    problems.retain(|problem| !problem.details.is_empty());
    problems.into_iter().map(|problem| problem.next(fix)).collect()
}

/// The kubelet reads every file in the directory, whatever its extension, and runs one pod of each
/// name.
fn shadowed_manifests(host: &HostView) -> Vec<Finding> {
    let pods: Vec<_> = host
        .manifests
        .0
        .iter()
        .filter_map(|(path, text)| Some((path, StaticPod::parse(text.expose()).ok()?)))
        .collect();
    let is_original = |path: &PathBuf, pod: &StaticPod| {
        path.file_name().is_some_and(|name| *name == *format!("{}.yaml", pod.identity().1))
    };
    let mut findings = Vec::new();
    for (index, (copy, pod)) in
        pods.iter().enumerate().filter(|(_, (path, pod))| !is_original(path, pod))
    {
        let twins = || {
            pods.iter()
                .enumerate()
                .filter(|(other, (_, twin))| *other != index && twin.identity() == pod.identity())
        };
        let original = twins().find(|(_, (path, twin))| is_original(path, twin));
        if let Some((_, (path, _))) = original.or_else(|| twins().find(|(other, _)| *other < index))
        {
            let problem = problem!(
                StaticPodShadowed,
                "{} defines the same pod as {}",
                copy.display(),
                path.display()
            )
            .detail("the kubelet runs either, so a change to one may have no effect")
            .next(format!(
                "move the one that is a copy out of the directory: mv {} /root",
                copy.display()
            ));
            // The kubelet stops the pod when either file is removed, so a person must choose the
            // moment.
            let is_vital = [Component::Etcd, Component::ApiServer]
                .iter()
                .any(|it| it.name() == pod.identity().1);
            let problem = problem.details(is_vital.then(|| "moving it restarts the pod".into()));
            let remedy = original.filter(|_| !is_vital).map(|_| Remedy::SetAside((*copy).clone()));
            findings.push(Finding::new(problem, remedy));
        }
    }
    findings
}

fn pod_network(host: &HostView) -> Option<Finding> {
    if let Some(why) = host.network.cni_files.why_unknown().or(host.runtime.why_unknown()) {
        return Some(unchecked("the pod network", why).into());
    }
    let configs = host.network.cni_configs();
    let Some((used, others)) = configs.split_first() else {
        let dir = host
            .runtime
            .known()
            .and_then(|runtime| runtime.cni_config_dir.clone())
            .unwrap_or(DEFAULT_CNI_CONFIG_DIR.into());
        let problem = problem!(
            CniConfigMissing,
            "this host has no CNI config, so it runs only host-network pods"
        )
        .detail(format!("{} has none", dir.display()))
        .next("apply a pod network; if there is one, see why its pod on this node does not run");
        return Some(problem.into());
    };
    let pods = Vec::from_iter(
        host.sandboxes
            .iter()
            .filter(|pod| pod.is_kubelets() && pod.host_network)
            .map(|pod| pod.name.clone()),
    );
    let real = others.iter().find_map(|file| Some((file, file.agent_among(&pods)?)));
    if let Some((real, agent)) = real.filter(|_| used.agent_among(&pods).is_none()) {
        let stale = used.path.display();
        let problem = problem!(
            CniConfigShadowed,
            "{stale} sorts first, and so hides {}",
            real.path.display()
        )
        .detail(format!("the pod {agent} runs here for the second, and none for the first"))
        .next(format!(
            "move it away, then delete the pods that it gave addresses to: mv {stale} /root"
        ));
        let remedy = used.is_a_pod_networks().then(|| Remedy::SetAside(used.path.clone()));
        return Some(Finding::new(problem, remedy));
    }
    let dirs = host.runtime.known().map_or(&[][..], |runtime| &runtime.cni_plugin_dirs);
    if dirs.is_empty() {
        let why = "the runtime does not report its plugin directories";
        return Some(unchecked("the CNI plugins", why).into());
    }
    let wanted = used.network.iter().flat_map(|network| &network.plugins);
    let missing: Vec<_> = wanted
        .filter(|name| !dirs.iter().any(|dir| host.cni_plugins.contains(&dir.join(name))))
        .collect();
    let elsewhere =
        host.cni_plugins.iter().filter(|path| missing.iter().any(|name| path.ends_with(name)));
    let problem = problem!(
        CniPluginMissing,
        "{} needs plugins that the runtime lacks: {}",
        used.path.display(),
        list(&missing)
    )
    .detail(format!("it looks in {}", list(dirs.iter().map(|dir| dir.display()))))
    .details(elsewhere.map(|path| format!("there is {}", path.display())))
    .next("install them there, or point the runtime's bin_dir at their directory");
    (!missing.is_empty()).then(|| problem.into())
}
