//! The findings about the host that `doctor` runs on.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};

use super::{Finding, HostView, Remedy};
use crate::base::words::{list, some_of};
use crate::facts::{Certificate, StaticPod};
use crate::health::checks;
use crate::kube::paths::{self, DEFAULT_CNI_CONFIG_DIR};
use crate::kube::{CLIENT_PORT, Component, Host, KUBELET_PORT, PEER_PORT};
use crate::state::Intent;
use crate::step::{FileStep, Step};
use crate::{Code, Fact, Problem, problem};

pub(crate) fn renew_on(host: &str) -> String {
    format!("on {host}: kubetide certs renew all --restart")
}

pub(crate) fn examine(host: &HostView) -> Vec<Finding> {
    let mut findings = basics(host);
    findings.extend(unfinished(host));
    if host.name.is_none() {
        findings.extend(leftovers(host));
        return findings;
    }
    findings.extend(components(host));
    findings.extend(ports(host));
    findings.extend(fit(host));
    findings.extend(addresses(host));
    findings.extend(certificates(host));
    findings.extend(shadowed_manifests(host));
    findings.extend(pod_network(host));
    findings
}

fn found(checks: impl IntoIterator<Item = (Code, Option<Problem>)>) -> Vec<Finding> {
    checks.into_iter().filter_map(|(id, problem)| Some(id.found(problem?))).collect()
}

/// What preflight checks on any host.
fn basics(host: &HostView) -> Vec<Finding> {
    let HostView { machine, runtime, kubelet_settings: kubelet, .. } = host;
    let of_cluster = host.cluster.known().map(|cluster| cluster.networking.service_subnets.clone());
    let families = of_cluster.map_or(vec![Ipv4Addr::UNSPECIFIED.into()], |subnets| {
        subnets.iter().map(|net| net.addr()).collect()
    });
    let sandbox = runtime
        .known()
        .and_then(|runtime| runtime.sandbox_image.as_ref())
        .filter(|_| host.has_sandbox_image == Some(false));
    let sandbox = sandbox.map(|image| {
        problem!(
            SandboxImageMissing,
            "the runtime lacks its sandbox image, {image}, without which no pod starts"
        )
        .next(format!("check that it can be pulled: crictl pull {image}"))
    });
    let mut checks = vec![
        (Code::RuntimeDown, checks::runtime(runtime)),
        (
            Code::CgroupDriver,
            checks::cgroup_driver(runtime, kubelet).filter(|_| host.name.is_some()),
        ),
        (Code::Swap, checks::swap(machine, kubelet)),
        (Code::CgroupV1, checks::cgroup_version(machine, kubelet)),
        (Code::SandboxImageMissing, sandbox),
    ];
    checks.extend(families.into_iter().map(|family: IpAddr| {
        (Code::ForwardingOff, checks::forwarding(machine, family).map(|(_, problem)| problem))
    }));
    found(checks)
}

fn unfinished(host: &HostView) -> Option<Finding> {
    let mut problem = host.unfinished.as_ref()?.problem();
    problem.next = problem.next.map(|next| format!("unless it is still running: {next}"));
    Some(Code::Unfinished.found(problem))
}

/// Keys and data may have been put there for the next cluster, so only a person deals with those.
fn leftovers(host: &HostView) -> Option<Finding> {
    if let Some(why) = host.reset.why_unknown() {
        return Some(Finding::unchecked("for an earlier cluster's leftovers", why));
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
    let is_being_set_up = host
        .stored
        .journal
        .as_ref()
        .is_some_and(|journal| !matches!(journal.intent, Intent::Reset(_)));
    let is_closing = host.stored.journal.is_some() && !tasks.is_empty();
    (!is_being_set_up && (!evidence.is_empty() || is_closing)).then(|| {
        let problem = problem!(ResetLeftovers, "this host is in no cluster, but has leftovers of one that would interfere with the next");
        Code::ResetLeftovers
            .found(problem.details(evidence).next("kubetide reset"))
            .fixed_by((!touches_keys).then_some(Remedy::Reset))
    })
}

fn components(host: &HostView) -> Vec<Finding> {
    let disabled = host.kubelet.known().filter(|unit| !unit.enabled);
    let mut findings = found([
        (Code::KubeletDown, host.vitals.kubelet_trouble()),
        (
            Code::KubeletDisabled,
            disabled.map(|_| {
                problem!(KubeletDisabled, "the kubelet will not start after a reboot")
                    .next("systemctl enable kubelet")
            }),
        ),
    ]);
    let is_api_ready = host.api.is_some_and(|(_, is_ready)| is_ready);
    findings.extend(host.agent_trouble.as_ref().filter(|_| is_api_ready).map(|trouble| {
        let problem =
            problem!(AgentDown, "this host's agent could not take over the floating address (VIP)")
                .detail(trouble);
        Code::AgentDown.found(problem.next("to reinstall it: kubetide agent install"))
    }));
    findings.extend(host.kubelet.why_unknown().map(|why| Finding::unchecked("the kubelet", why)));
    let crashed =
        host.vitals.runs.iter().filter(|run| host.manifests.has(run.component.manifest_path()));
    findings.extend(found(crashed.map(|run| (Code::ComponentCrashing, run.trouble()))));
    findings
}

fn ports(host: &HostView) -> Vec<Finding> {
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
    found(own.into_iter().map(|(port, _)| (Code::PortInUse, checks::port(&host.machine, port))))
}

fn api_manifest(host: &HostView) -> Option<StaticPod> {
    StaticPod::parse(host.manifests.get(Component::ApiServer.manifest_path())?).ok()
}

/// What preflight checks against the cluster.
fn fit(host: &HostView) -> Vec<Finding> {
    let mut checks = vec![
        (Code::ClockSkew, host.clock_ahead.and_then(checks::clock)),
        (
            Code::EndpointUnresolved,
            host.endpoint.as_ref().and_then(|(name, addresses)| checks::resolves(name, addresses)),
        ),
    ];
    if host.api.is_some() {
        checks.extend(
            [checks::cpus, checks::memory].map(|check| (Code::SmallHost, check(&host.machine))),
        );
    }
    if let Some(cluster) = host.cluster.known() {
        let networking = &cluster.networking;
        checks.push((Code::SubnetOverlap, checks::subnets_apart(networking)));
        checks.push((
            Code::SubnetOverlap,
            checks::subnets_beside_host(networking, &host.network.uplink_subnets()),
        ));
        if let Some(((api, _), pod)) = host.api.zip(api_manifest(host)) {
            let servers = [Host::Ip(api.ip()), cluster.endpoint(api).host];
            checks.push((Code::Proxy, checks::proxy(&pod.environment(), &servers, networking)));
        }
    }
    let mut findings = found(checks);
    findings.extend(
        host.cluster
            .why_unknown()
            .map(|why| Finding::unchecked("this host's clock, subnets and proxy", why)),
    );
    findings
}

fn addresses(host: &HostView) -> Vec<Finding> {
    let (machine, own) = (&host.machine, host.api.map(|(address, _)| address.ip()));
    let mut checks = Vec::new();
    let certificate = |name: &str| {
        host.certificates
            .iter()
            .find(|(path, _)| path.ends_with(name))
            .and_then(|(path, it)| Some((path, it.known()?)))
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
        let problem = problem!(AddressChanged, "this host's address is not the one that its certificates are for")
            .detail(format!("{} is for {}", path.display(), list(&certificate.ips)))
            .detail(format!("the host has {}", some_of(present)))
            .next("give the host its old address back; or, unless it is the only control plane, reset it and join again");
        checks.push((Code::AddressChanged, Some(problem)));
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
        checks.push((Code::AddressWithoutApi, bound.filter(|_| !is_served).map(|address| {
            let mut links = host.network.links.known().into_iter().flatten();
            let place = links.find_map(|link| Some((link.addresses.iter().find(|it| it.net.addr() == *address)?.net, &link.name)));
            let unbind = place.map(|(net, link)| format!(": ip address del {net} dev {link}")).unwrap_or_default();
            problem!(AddressWithoutApi, "this host has the endpoint's address, {address}, and no ready API server")
                .detail("local processes, and clients that are routed here, reach no other control plane")
                .next(format!("fix the API server and run kubetide agent install; until then, unbind it{unbind}"))
        })));
    }
    found(checks)
}

fn certificates(host: &HostView) -> Vec<Finding> {
    const KUBELETS: &str =
        "kubetide certs renew kubelet.conf --restart; on a worker, add --token with a new token";
    let readable = |of_kubelet: bool| {
        let is_kubelets = |path: &Path| path == Path::new(paths::KUBELET_CONF);
        let chosen =
            host.certificates.iter().filter(move |(path, _)| is_kubelets(path) == of_kubelet);
        chosen.filter_map(move |(path, it)| {
            Some((
                format!("{}{}", if of_kubelet { "the kubelet's, in " } else { "" }, path.display()),
                it.known()?,
            ))
        })
    };
    let mut findings = expiry(readable(false), host.now, &renew_on("this control plane"));
    findings.extend(expiry(readable(true), host.now, KUBELETS));
    let unreadable = host.certificates.iter().filter_map(|(path, it)| {
        Some(Finding::unchecked(&path.display().to_string(), it.why_unknown()?))
    });
    findings.extend(unreadable);
    findings
}

/// A kubelet renews by itself before the last tenth, so a short-lived certificate is judged by that.
pub(crate) fn expiry<'a>(
    certificates: impl Iterator<Item = (String, &'a Certificate)>,
    now: Timestamp,
    fix: &str,
) -> Vec<Finding> {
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
    let problem = |code: Code, summary: &str, lines: Vec<String>| {
        (code, (!lines.is_empty()).then(|| Problem::new(code, summary).details(lines).next(fix)))
    };
    found([
        problem(Code::CertificateExpired, "certificates have expired", expired),
        problem(Code::CertificateExpiring, "certificates will soon expire", expiring),
    ])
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
            findings.push(Code::StaticPodShadowed.found(problem).fixed_by(remedy));
        }
    }
    findings
}

fn pod_network(host: &HostView) -> Vec<Finding> {
    if let Some(why) = host.network.cni_files.why_unknown().or(host.runtime.why_unknown()) {
        return vec![Finding::unchecked("the pod network", why)];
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
        .detail(format!("{} has none", dir.display()));
        return vec![Code::CniConfigMissing.found(problem.next(
            "apply a pod network; if there is one, see why its pod on this node does not run",
        ))];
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
        return vec![
            Code::CniConfigShadowed
                .found(problem)
                .fixed_by(used.is_a_pod_networks().then(|| Remedy::SetAside(used.path.clone()))),
        ];
    }
    let dirs = host.runtime.known().map_or(&[][..], |runtime| &runtime.cni_plugin_dirs);
    if dirs.is_empty() {
        return vec![Finding::unchecked(
            "the CNI plugins",
            "the runtime does not report its plugin directories",
        )];
    }
    let wanted = used.network.iter().flat_map(|network| &network.plugins);
    let missing: Vec<_> = wanted
        .filter(|name| !dirs.iter().any(|dir| host.cni_plugins.contains(&dir.join(name))))
        .collect();
    let elsewhere =
        host.cni_plugins.iter().filter(|path| missing.iter().any(|name| path.ends_with(name)));
    found([(
        Code::CniPluginMissing,
        (!missing.is_empty()).then(|| {
            problem!(
                CniPluginMissing,
                "{} needs plugins that the runtime lacks: {}",
                used.path.display(),
                list(&missing)
            )
            .detail(format!("it looks in {}", list(dirs.iter().map(|dir| dir.display()))))
            .details(elsewhere.map(|path| format!("there is {}", path.display())))
            .next("install them there, or point the runtime's bin_dir at their directory")
        }),
    )])
}
