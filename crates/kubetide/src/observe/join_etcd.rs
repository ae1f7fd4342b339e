//! What a joining control plane needs to know of etcd, and its credentials for asking.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kubetide_core::config::{KeyAlgorithm, LocalEtcd};
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, EtcdUrl, MemberId, MemberStatus};
use kubetide_core::facts::{Node, PairPaths, StaticPod, Tier};
use kubetide_core::kube::{
    ApiAccess, Component, CriSocket, Host, HostPort, MEMBER_ANNOTATION, paths,
};
use kubetide_core::node::drain::pinned_work;
use kubetide_core::planner::join::{Discovered, MembershipFacts, Suspect, SuspectNode, etcd_image};
use kubetide_core::planner::remove::is_same_machine;
use kubetide_core::render::certs::{ADMIN_GROUP, Authority, CertSpec};
use kubetide_core::render::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::{Fact, Problem, Secret, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::etcd::{self, Etcd, EtcdError, LeaseId};
use kubetide_drivers::files;
use kubetide_drivers::pki::{Issuer, Key};

use super::etcd::{SHORT_TIMEOUT, status_until};
use super::nodes::{self, Roster};

/// Outlasts any join. The key never leaves this process.
const MINTED_VALIDITY: Duration = Duration::from_hours(6);

/// Credentials that exist before anything is written, so that etcd is checked before the first change.
pub struct Credentials {
    pub admin: ApiAccess,
    etcd: EtcdCredential,
    /// When this run first saw each member that is not a healthy voter.
    suspected_since: RefCell<BTreeMap<MemberId, Instant>>,
}

impl Credentials {
    pub fn new(cluster: &Discovered) -> Result<Self, Problem> {
        let dir = &cluster.config.certificates_dir;
        let read = |path: &Path| match cluster.shared.get(path) {
            Some(downloaded) => Ok(Some(downloaded.expose().to_owned())),
            None => files::read_optional(path),
        };
        let signer = |authority: Authority| {
            let files = PairPaths::new(dir, authority.base_name());
            Ok::<_, Problem>(read(&files.certificate)?.zip(read(&files.key)?))
        };
        let admin = match signer(Authority::Cluster)? {
            Some((ca, key)) => ApiAccess::text(mint_admin(&cluster.server, &ca, &key)?.to_yaml()),
            None => ApiAccess::file(paths::ADMIN_CONF).at(cluster.server.clone()),
        };
        let etcd = match signer(Authority::Etcd)? {
            Some((ca, key)) => {
                let (certificate, key) = mint(&ca, &key, None)?;
                EtcdCredential::Text { ca, certificate, key }
            }
            None => EtcdCredential::of_member(dir),
        };
        Ok(Self { admin, etcd, suspected_since: RefCell::default() })
    }

    /// Corrects the configuration where the cluster is not as its version implies.
    pub async fn follow_cluster(&self, cluster: &mut Discovered) -> Result<(), Problem> {
        let api = Api::connect(&self.admin).await?;
        let roster = match super::with_retries(async || Roster::of_control_planes(&api).await).await
        {
            // This host has another cluster's CA, for which the planner has the better words.
            Err(error) if error.is_untrusted() || error.is(401) => return Ok(()),
            other => other?,
        };
        cluster.config.has_kubelet_client_binding =
            Some(nodes::has_kubelet_client_binding(&api).await);

        let pods = roster.etcd_pods.iter().cloned().map(StaticPod::from_mirror);
        let images = Vec::from_iter(pods.filter_map(|pod| pod.image_ref()));
        if !etcd_image::is_in_doubt(&cluster.config, &images) {
            return Ok(());
        }
        let ask = async {
            let etcd = Etcd::new(&self.etcd_access(cluster, &roster)).await?;
            let stats =
                etcd.stats(&status_until(&etcd, None, |_| true).await?, SHORT_TIMEOUT).await;
            Ok::<_, EtcdError>(Vec::from_iter(stats.into_values().filter_map(|it| it.version)))
        };
        let running = match ask.await {
            Ok(running) if !running.is_empty() => running,
            other => {
                let problem =
                    problem!(EtcdUnreachable, "cannot tell which version etcd's members run");
                return Err(problem
                    .details(other.err().map(|it| it.to_string()))
                    .next("on a control plane, run: kubetide doctor"));
            }
        };
        cluster.warnings.extend(etcd_image::follow(&mut cluster.config, &running, &images));
        Ok(())
    }

    fn etcd_access(&self, cluster: &Discovered, roster: &Roster) -> EtcdAccess {
        let mut hints = roster.etcd_hints();
        if let Host::Ip(address) = cluster.server.host {
            hints.insert(EtcdUrl::client(address));
        }
        EtcdAccess { credential: self.etcd.clone(), hints }
    }

    /// `is_resuming` also looks for what an earlier round or run left.
    pub async fn observe(
        &self,
        cluster: &Discovered,
        local: &LocalEtcd,
        socket: &CriSocket,
        is_resuming: bool,
        lease: Option<LeaseId>,
    ) -> Result<MembershipFacts, Problem> {
        let api = Api::connect(&self.admin).await?;
        let roster = super::with_retries(async || Roster::of_control_planes(&api).await).await?;
        let access = self.etcd_access(cluster, &roster);
        let is_enough = |status: &_| self.has_no_new_suspect(status);
        let status = async { status_until(&Etcd::new(&access).await?, lease, is_enough).await };
        let status = Fact::from_result(status.await);
        let mut facts = MembershipFacts {
            api: self.admin.clone(),
            on_disk: etcd::read_data_dir(&local.data_dir)?,
            has_manifest: files::exists(&Component::Etcd.manifest_path())?,
            local_pods: Vec::new(),
            suspects: BTreeMap::new(),
            orphans: Vec::new(),
            access,
            status,
        };
        if is_resuming {
            facts.local_pods = Cri::new(socket)?.sandboxes().await?;
            facts.local_pods.retain(|pod| pod.is_kubelets() && pod.tier() == Tier::Etcd);
        }
        let Some(status) = facts.status.known().filter(|status| status.confirmed) else {
            return Ok(facts);
        };
        facts.access.hints.extend(status.client_urls());
        let unfit = status.members.iter().filter(|probed| !probed.is_healthy_voter());
        let unfit = Vec::from_iter(unfit.map(|probed| &probed.member));
        self.suspected_since
            .borrow_mut()
            .retain(|id, _| unfit.iter().any(|member| member.id == *id));
        for member in unfit {
            let since =
                *self.suspected_since.borrow_mut().entry(member.id).or_insert_with(Instant::now);
            let node = match roster.nodes.iter().find(|node| is_same_machine(node, member)) {
                Some(node) => Some(describe(&api, node, &roster).await?),
                None => None,
            };
            facts.suspects.insert(member.id, Suspect { watched: since.elapsed(), node });
        }
        for node in roster.nodes.iter().filter(|node| is_orphan(node, status)) {
            facts.orphans.push(describe(&api, node, &roster).await?);
        }
        Ok(facts)
    }

    /// A member gets the long timeout once; after that it is known to be down.
    fn has_no_new_suspect(&self, status: &MemberStatus) -> bool {
        let suspected = self.suspected_since.borrow();
        status
            .voters()
            .all(|probed| probed.is_healthy_voter() || suspected.contains_key(&probed.member.id))
    }
}

fn is_orphan(node: &Node, status: &MemberStatus) -> bool {
    let removed = node.annotations.get(MEMBER_ANNOTATION).and_then(|id| id.parse().ok());
    removed.is_some_and(|id| status.member(id).is_none())
        && !status.members.iter().any(|probed| probed.member.name == node.name.as_str())
}

async fn describe(api: &Api, node: &Node, roster: &Roster) -> Result<SuspectNode, Problem> {
    let name = &node.name;
    let read = async || {
        tokio::try_join!(nodes::silence(api, name, &roster.nodes), nodes::traces(api, name))
    };
    let (silent_for, traces) = super::with_retries(read).await?;
    Ok(SuspectNode {
        name: name.clone(),
        addresses: node.addresses.clone(),
        silent_for,
        pinned_work: pinned_work(node, &traces.pods),
        traces,
    })
}

pub fn mint_admin(server: &HostPort, ca_pem: &str, ca_key: &str) -> Result<Kubeconfig, Problem> {
    let (cert_pem, key_pem) = mint(ca_pem, ca_key, Some(ADMIN_GROUP))?;
    let credential = Credential::Certificate { cert_pem, key_pem };
    Ok(Kubeconfig::new("cluster", &server.url(), ca_pem, "admin", credential))
}

fn mint(ca_pem: &str, ca_key: &str, group: Option<&str>) -> Result<(String, Secret), Problem> {
    let spec = CertSpec::client("kubetide-join", group);
    let key = Key::generate(KeyAlgorithm::EcdsaP256)?;
    let issuer = Issuer::new(ca_pem, ca_key)
        .map_err(|error| problem!(InvalidFile, "one of the cluster's CAs is unusable: {error}"))?;
    Ok((issuer.sign(&spec, &key, Timestamp::now(), MINTED_VALIDITY)?, key.pem().clone()))
}
