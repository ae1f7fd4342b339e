//! This host as `doctor` sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use kubetide_core::codec::yaml;
use kubetide_core::config::{ClusterConfig, ResetConfig};
use kubetide_core::facts::{Certificate, Files, KubeletSettings, flag_value};
use kubetide_core::health::vitals::Vitals;
use kubetide_core::health::{HostView, KubeletAccess};
use kubetide_core::kube::paths::{self, DEFAULT_CNI_CONFIG_DIR};
use kubetide_core::kube::{ApiAccess, CriSocket, HostPort};
use kubetide_core::plan::Plan;
use kubetide_core::planner::endpoint::KUBECONFIGS;
use kubetide_core::planner::reset::{self, Reset};
use kubetide_core::state::STATE_DIR;
use kubetide_core::state::layout::Layout;
use kubetide_core::state::reset::Evidence;
use kubetide_core::{Fact, Problem, Secret, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{archive, files, machine, network, pki, program, systemd};

use super::{PROBE_TIMEOUT, admin, certs, fact, is_visible_file, kubelet_unit, nodes, this_host};

const USUAL_PLUGIN_DIRS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

/// Absent on a machine that has no kubelet, such as a workstation.
pub async fn observe(kubeconfig: Option<&Path>) -> Fact<HostView> {
    let is_node = program::is_installed("kubelet") || Path::new(paths::KUBELET_CONF).exists();
    if !is_node && !kubelet_unit().await.is_known() {
        return Fact::Absent;
    }
    if !machine::is_root() {
        return Fact::Unknown("that needs root".into());
    }
    fact(read_view(kubeconfig, true).await)
}

/// Also says whether the runtime answered. What cannot be read counts as no error.
pub async fn vitals(socket: &CriSocket, since: Timestamp, wants_log: bool) -> (Vitals, bool) {
    let (kubelet, runs) = tokio::join!(systemd::kubelet_vitals(since, wants_log), async {
        Cri::new(socket)?.component_runs().await
    });
    let is_runtime_up = runs.is_ok();
    (Vitals { kubelet: kubelet.unwrap_or_default(), runs: runs.unwrap_or_default() }, is_runtime_up)
}

/// Without what only the cluster can tell.
pub async fn local() -> Result<HostView, Problem> {
    read_view(None, false).await
}

async fn read_view(kubeconfig: Option<&Path>, asks_cluster: bool) -> Result<HostView, Problem> {
    let (stored, membership) = super::usual_stored()?;
    let (layout, layout_facts) = this_host::layout(&stored).await?;
    let socket = layout.socket();
    let document = files::read(layout_facts.kubelet_config_file())
        .ok()
        .and_then(|text| yaml::parse(&text).ok());
    // Renewing a kubelet's certificate by hand begins with deleting its kubeconfig.
    let has_kubeconfig = flag_value(&layout_facts.kubelet_args, "kubeconfig")
        .is_some_and(|path| Path::new(path).exists());
    let is_resetting = Evidence::saved(&stored).is_some();
    let is_member = membership.has_kubelet_conf
        || membership.has_manifests
        || !is_resetting && (has_kubeconfig || document.is_some());
    let mut view = HostView {
        now: Timestamp::now(),
        kubelet_settings: KubeletSettings {
            document: document.unwrap_or_default(),
            args: layout_facts.kubelet_args,
        },
        stored,
        unfinished: super::unfinished::records().await?.unfinished(),
        rotation: super::unfinished::rotation().ok().flatten().map(|it| it.rotation.command()),
        damaged_state: kubetide_drivers::state::damaged(),
        ..HostView::default()
    };
    let local = async {
        (view.machine, view.kubelet, view.runtime) = tokio::join!(
            async { machine::observe(machine::kubelet_version().await).await },
            kubelet_unit(),
            super::runtime_with_sandbox_image(&socket)
        );
        if let Some(image) = view.runtime.known().and_then(|runtime| runtime.sandbox_image.as_ref())
        {
            view.has_sandbox_image = Cri::new(&socket)?.has_image(image).await.ok();
        }
        if is_member {
            add_member(&mut view, &layout, &socket).await?;
        } else if asks_cluster {
            view.reset = fact(reset_plan().await);
        }
        Ok::<_, Problem>(())
    };
    let remote =
        async { tokio::join!(own_api(), endpoint(kubeconfig), cluster(), kubelet_access()) };
    let remote = futures::future::OptionFuture::from((is_member && asks_cluster).then_some(remote));
    let (local, remote) = tokio::join!(local, remote);
    local?;
    if let Some((api, endpoint, (cluster, clock_ahead), kubelet_access)) = remote {
        view = HostView { api, endpoint, cluster, clock_ahead, kubelet_access, ..view };
    } else {
        view.api = admin::local_api().map(|address| (address, false));
    }
    Ok(view)
}

async fn add_member(
    view: &mut HostView,
    layout: &Layout,
    socket: &CriSocket,
) -> Result<(), Problem> {
    view.name = Some(this_host::name().await?);
    view.machine.port_owners = machine::port_owners();
    let runtime = view.runtime.known();
    if runtime.is_some() {
        view.sandboxes = Cri::new(socket)?.sandboxes().await.unwrap_or_default();
    }
    let recently = view.now - SignedDuration::from_hours(24);
    view.vitals = match runtime {
        Some(_) => vitals(socket, recently, false).await.0,
        None => {
            Vitals { kubelet: systemd::kubelet_vitals(recently, false).await?, runs: Vec::new() }
        }
    };
    let config_dir = runtime
        .and_then(|runtime| runtime.cni_config_dir.clone())
        .unwrap_or(DEFAULT_CNI_CONFIG_DIR.into());
    view.network = network::outline(&[config_dir]).await;
    let plugin_dirs = runtime
        .into_iter()
        .flat_map(|runtime| runtime.cni_plugin_dirs.clone())
        .chain(USUAL_PLUGIN_DIRS.map(PathBuf::from));
    view.cni_plugins = plugin_dirs.flat_map(|dir| files_in(&dir)).collect();
    let manifests = files_in(Path::new(paths::MANIFESTS_DIR));
    view.manifests = Files(
        manifests
            .filter_map(|path| Some((path.clone(), Secret::new(files::read(&path).ok()?))))
            .collect(),
    );
    view.certificates = certificates(layout);
    view.damaged_keys =
        layout.pki_dirs.first().map(|dir| certs::damage::on_host(dir)).unwrap_or_default();
    let written = [paths::MANIFESTS_DIR, STATE_DIR].map(PathBuf::from).into_iter();
    let written = written.chain(layout.stacked_etcd().and_then(|etcd| etcd.data_dir.clone()));
    view.free_bytes =
        written.filter_map(|dir| Some((dir.clone(), archive::free_bytes(&dir)?))).collect();
    view.failed_duties = super::maintenance::record()?.failures;
    if super::local_endpoint::is_installed() {
        view.balancer_trouble = super::local_endpoint::probe().await.err().map(|it| it.to_string());
    }
    if super::agent::is_installed()? {
        view.agent_trouble = super::agent::status().await.map_or_else(Some, |it| it.unhealthy());
    }
    Ok(())
}

/// Except hidden files.
fn files_in(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    files::list(dir).ok().flatten().into_iter().flatten().filter(|path| is_visible_file(path))
}

fn certificates(layout: &Layout) -> BTreeMap<PathBuf, Fact<Certificate>> {
    let dirs = layout.pki_dirs.iter().take(1).flat_map(|dir| [dir.clone(), dir.join("etcd")]);
    let plain = dirs.flat_map(|dir| files_in(&dir));
    let mut found = BTreeMap::new();
    for path in plain.filter(|path| path.extension().is_some_and(|ending| ending == "crt")) {
        let read = || pki::certificate(&files::read(&path)?);
        found.insert(path.clone(), fact(read()));
    }
    let controllers = [paths::CONTROLLER_MANAGER_CONF, paths::SCHEDULER_CONF];
    for path in KUBECONFIGS.iter().chain(&controllers).map(Path::new).filter(|path| path.exists()) {
        let read = certs::in_kubeconfig(path).map_err(|problem| problem.summary);
        found.insert(path.to_owned(), Fact::from_lookup(read));
    }
    found
}

async fn own_api() -> Option<(SocketAddr, bool)> {
    let address = admin::local_api()?;
    // As the kubelet asks, so that an expired admin.conf does not pass for a dead server.
    let url = format!("{}/readyz", HostPort::from(address).url());
    let as_admin = ApiAccess::file(paths::ADMIN_CONF).at(address);
    let as_anyone = Api::unverified(&url).ok()?.within(PROBE_TIMEOUT);
    let (as_admin, as_anyone) = tokio::join!(super::ready_api(&as_admin), as_anyone.text(&url));
    Some((address, as_admin.is_ok() || as_anyone.is_ok()))
}

/// A control plane's kubelet may talk to its own API server, and its admin never does.
async fn endpoint(kubeconfig: Option<&Path>) -> Option<(HostPort, Fact<BTreeSet<IpAddr>>)> {
    let mut places =
        [paths::ADMIN_CONF, paths::KUBELET_CONF].map(Path::new).into_iter().chain(kubeconfig);
    let server = places.find_map(super::server_of)?;
    Some((server.clone(), super::resolve(&server).await))
}

/// With the kubelet's credential, so that it works on a worker too.
async fn cluster() -> (Fact<ClusterConfig>, Option<SignedDuration>) {
    let path = Path::new(paths::KUBELET_CONF);
    let clock = async {
        let api = Api::unverified(&super::server_of(path)?.url()).ok()?;
        api.within(PROBE_TIMEOUT).clock_ahead().await
    };
    let access = ApiAccess::file(path);
    let (config, clock) = tokio::join!(nodes::probe_config(&access), clock);
    (fact(config), clock)
}

/// A kubeconfig that cannot be used is a finding of its own.
async fn kubelet_access() -> Option<KubeletAccess> {
    let api = super::probing_api(&ApiAccess::file(paths::KUBELET_CONF)).await.ok()?;
    match nodes::get(&api, &this_host::kubelets_name()?).await {
        Ok(node) => node.is_none().then_some(KubeletAccess::NoNode),
        Err(error) if error.is(401) || error.is(403) || error.is_untrusted() => {
            Some(KubeletAccess::Rejected(error.to_string()))
        }
        Err(error) => Some(KubeletAccess::Unreachable(error.to_string())),
    }
}

async fn reset_plan() -> Result<Plan, Problem> {
    let first = |problems: Vec<Problem>| {
        problems.into_iter().next().unwrap_or(problem!(Internal, "reset would refuse"))
    };
    let reset = Reset {
        config: ResetConfig::default(),
        grace_period: ResetConfig::GRACE_PERIOD,
        destroy_cluster: false,
        abandon_etcd: false,
    };
    let facts = super::reset::observe(&reset, Path::new(paths::ADMIN_CONF), None)
        .await
        .map_err(|failure| first(failure.problems))?;
    reset::plan(&reset, &facts).map_err(|refusal| first(refusal.0))
}
