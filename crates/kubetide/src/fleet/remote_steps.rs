//! Steps on other hosts, each as the command that an operator would type there.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::bundle::Content;
use kubetide_core::bundle::Located;
use kubetide_core::codec::duration;
use kubetide_core::config::AgentConfig;
use kubetide_core::config::FloatingAddress;
use kubetide_core::config::KeyAlgorithm;
use kubetide_core::config::hosts::{Role, Target};
use kubetide_core::etcd::MemberId;
use kubetide_core::fleet::rotation::{RotationOrder, RotationStage, Succession};
use kubetide_core::fleet::{JoinCredentials, Needs, Preparation};
use kubetide_core::kube::Host;
use kubetide_core::kube::paths;
use kubetide_core::render::certs::Authority;
use kubetide_core::render::certs::CertSpec;
use kubetide_core::render::certs::NODES_GROUP;
use kubetide_core::step::{Change, ClusterOrder, HostOrder, NodeUpgrade, RemoteStep, UpgradeScope};
use kubetide_core::{Problem, Secret};
use kubetide_drivers::pki::{Issuer, Key};
use serde::Serialize;
use tokio::time::Instant;

use super::protocol::{Leftovers, Request};
use super::{Fleet, HostError};
use crate::fleet::protocol::Delivery;
use crate::output::Activity;
use crate::wait::{self, because};

/// Join credentials last three times as long, so a join that gets old ones has time to use them.
pub const JOIN_CREDENTIALS_REUSE: Duration = Duration::from_mins(10);
/// Long enough for a pod network to pull its images.
const READINESS: Duration = Duration::from_mins(10);

pub fn run(args: impl IntoIterator<Item: ToString>, input: Option<Secret>) -> Request {
    let args = args.into_iter().map(|arg| arg.to_string()).collect();
    Request::Run { args, input: input.unwrap_or_else(|| Secret::new("")) }
}

impl Fleet {
    pub async fn perform(&self, step: &RemoteStep, activity: &Activity<'_>) -> Result<(), Problem> {
        match step {
            RemoteStep::On(target, order) => self.command(target, order, activity).await,
            RemoteStep::Try(target, order) => {
                if let Err(problem) = self.command(target, order, activity).await {
                    activity.progress.warn(&format!(
                        "the run goes on without {}: {}",
                        target.name, problem.summary
                    ));
                    self.failed.borrow_mut().insert(target.name.clone(), problem.of(target));
                }
                Ok(())
            }
            RemoteStep::InCluster(ClusterOrder::Remove { word, keep_node, overrides, .. }) => {
                let args = removal(word, overrides.flags());
                let args = args.chain(keep_node.then(|| "--keep-node".into()));
                self.ask_cluster::<Leftovers>(&run(args, None), activity).await.map(drop)
            }
            RemoteStep::InCluster(
                order @ (ClusterOrder::AwaitReady { .. } | ClusterOrder::AwaitKubelet { .. }),
            ) => self.poll(order, activity).await,
            RemoteStep::InCluster(order) => {
                self.ask_cluster(&Request::Perform(order.clone()), activity).await
            }
        }
    }

    /// Polled, so that the control plane is free for other requests meanwhile.
    pub(super) async fn poll(
        &self,
        order: &ClusterOrder,
        activity: &Activity<'_>,
    ) -> Result<(), Problem> {
        let request = Request::Perform(order.clone());
        let attempt = async || match self.ask(&self.delegate()?, &request, activity).await {
            Err(HostError::Unreachable(problem)) => Err(problem.into()),
            Err(answered) => because(Problem::from(answered).summary),
            Ok(()) => Ok(()),
        };
        wait::until(activity, READINESS, attempt)
            .await
            .map_err(|problem| problem.next("run there: kubetide doctor"))
    }

    async fn command(
        &self,
        target: &Target,
        order: &HostOrder,
        activity: &Activity<'_>,
    ) -> Result<(), Problem> {
        let request = match order {
            HostOrder::CopyProgram => Request::Install,
            HostOrder::Prepare(order) => {
                hidden(&["prepare"], &self.deliver(target, order, activity).await?)
            }
            HostOrder::PullImages(upgrade) => pull_request(upgrade),
            HostOrder::Init { file } => run(["init", "--config=/dev/stdin"], Some(file.clone())),
            HostOrder::Join { role, config } => {
                let file = self.join_credentials(*role, activity).await?.complete(config.clone());
                run(["join", "--config=/dev/stdin"], Some(file))
            }
            HostOrder::Restore { lost, floating } => {
                let part = self.supply.fetch(&Content::Backup, activity).await?;
                activity.waiting("send the backup");
                let Located { path, .. } =
                    self.ask(target, &Request::Receive(part), activity).await?;
                run(restore(&path, target, lost, floating.as_ref()), None)
            }
            HostOrder::AddFiles { files, replaces } => {
                Request::AddFiles { files: files.clone(), replaces: *replaces }
            }
            HostOrder::Command { words, .. } => run(words, None),
            HostOrder::Rotate(Role::ControlPlane, order) => hidden(&["rotate"], order),
            HostOrder::Rotate(Role::Worker, order) => {
                hidden(&["rotate"], &for_worker(*order.clone(), target)?)
            }
            HostOrder::RunScript(script) => hidden(&["run-script"], script),
            HostOrder::Reboot { if_required } => {
                return self.reboot(target, *if_required, activity).await;
            }
            HostOrder::AwaitBoot { must_be_ready } => {
                return self.await_node(target, *must_be_ready, activity).await;
            }
            HostOrder::InstallTimer => run(["maintain", "--install"], None),
            HostOrder::InstallAgent(config) => run(agent_install(config), None),
            HostOrder::AddName(to) => {
                run(["endpoint", "set", "--certificate-only", &to.to_string()], None)
            }
            HostOrder::SetEndpoint(to) => run(["endpoint", "set", &to.to_string()], None),
            HostOrder::Reconfigure(change) => hidden(&["reconfigure"], change),
            HostOrder::RollBack(to) => hidden(
                &["reconfigure"],
                &Change { stored: *to.clone(), wanted: *to.clone(), host: None },
            ),
            HostOrder::Upgrade(upgrade) => upgrade_request(upgrade, false),
            HostOrder::InstallKubelet(install) => hidden(&["install-kubelet"], install),
            HostOrder::Leave(overrides) => {
                run(removal(target.name.as_str(), overrides.flags()), None)
            }
            HostOrder::Reset => run(["reset", "--yes", "-ojson"], None),
            HostOrder::Destroy => run(["reset", "--yes", "-ojson", "--destroy-cluster"], None),
        };
        if matches!(order, HostOrder::Leave(_) | HostOrder::Reset | HostOrder::Destroy) {
            self.delegates.borrow_mut().retain(|delegate| delegate.address != target.address);
            // Where the cluster has only the local endpoint, they name a control plane's address.
            for slot in self.credentials.lock().await.iter_mut() {
                slot.take_if(|(_, it)| it.endpoint.host == Host::Ip(target.address));
            }
        }
        let remains = self.ask::<Option<Leftovers>>(target, &request, activity).await;
        if matches!(order, HostOrder::Restore { .. }) {
            // It is not encrypted. If this fails, so has the connection.
            let _ = self.ask::<()>(target, &Request::Discard, activity).await;
        }
        let remains = remains?;
        self.remains.borrow_mut().extend(remains.map(|remains| (target.name.clone(), remains)));
        if matches!(
            order,
            HostOrder::Init { .. }
                | HostOrder::Restore { .. }
                | HostOrder::Join { role: Role::ControlPlane, .. }
        ) {
            self.delegates.borrow_mut().push(target.clone());
        }
        Ok(())
    }

    /// Sends the host what it lacks, and nothing else.
    async fn deliver(
        &self,
        target: &Target,
        order: &Preparation,
        activity: &Activity<'_>,
    ) -> Result<Delivery, Problem> {
        let needs: Needs =
            self.ask(target, &Request::Needs(Box::new(order.clone())), activity).await?;
        let mut parts = Vec::new();
        for content in &needs.contents {
            let part = self.supply.fetch(content, activity).await?;
            activity.waiting(&format!("send {content}"));
            parts.push(self.ask(target, &Request::Receive(part), activity).await?);
        }
        Ok(Delivery { order: order.clone(), parts })
    }

    async fn join_credentials(
        &self,
        role: Role,
        activity: &Activity<'_>,
    ) -> Result<JoinCredentials, Problem> {
        let for_control_plane = role == Role::ControlPlane;
        let mut credentials = self.credentials.lock().await;
        let slot = &mut credentials[usize::from(for_control_plane)];
        if let Some((_, credentials)) =
            slot.as_ref().filter(|(made, _)| made.elapsed() < JOIN_CREDENTIALS_REUSE)
        {
            return Ok(credentials.clone());
        }
        let credentials: JoinCredentials =
            self.ask_cluster(&Request::JoinCredentials { for_control_plane }, activity).await?;
        *slot = Some((Instant::now(), credentials.clone()));
        Ok(credentials)
    }
}

/// A worker gets its kubelet's credential, and none of the CAs' keys.
fn for_worker(mut order: RotationOrder, target: &Target) -> Result<RotationOrder, Problem> {
    if let Some(authorities) =
        order.rotation.authorities().filter(|_| order.includes(RotationStage::Issue))
        && let Some(Succession { new, new_key: Some(ca_key), .. }) =
            authorities.all.get(&Authority::Cluster)
    {
        let (spec, key) = (
            CertSpec::client(&format!("system:node:{}", target.name), Some(NODES_GROUP)),
            Key::generate(KeyAlgorithm::EcdsaP256)?,
        );
        let certificate = Issuer::new(new, ca_key.expose())?.sign(
            &spec,
            &key,
            Timestamp::now(),
            authorities.validity,
        )?;
        order.credential = Some((certificate, key.pem().clone()));
    }
    order.rotation.remove_secrets();
    Ok(order)
}

fn hidden(command: &[&str], order: &impl Serialize) -> Request {
    run(["host"].iter().chain(command), Some(Secret::new(serde_json::json!(order).to_string())))
}

pub(super) fn reconfigure_dry_run(change: &Change) -> Request {
    hidden(&["reconfigure", "--dry-run"], change)
}

/// A dry run comes before the cluster has stored the version, so the version is passed in.
pub(super) fn upgrade_request(upgrade: &NodeUpgrade, is_dry_run: bool) -> Request {
    let NodeUpgrade { to, reach, file, manifest_edits } = upgrade;
    let mut args = vec!["upgrade".to_owned()];
    if *reach == UpgradeScope::Cluster {
        args.extend(["apply".into(), to.to_string(), "--yes".into()]);
    } else {
        args.push("node".into());
        args.extend(is_dry_run.then(|| format!("--for-version={to}")));
    }
    args.extend(["-ojson".into(), "--config=/dev/stdin".into(), "--keep-quorum".into()]);
    args.extend(manifest_edits.map(|choice| format!("--manifest-edits={choice}")));
    args.extend(is_dry_run.then(|| "--dry-run".into()));
    run(args, Some(file.clone()))
}

fn pull_request(NodeUpgrade { to, file, .. }: &NodeUpgrade) -> Request {
    let version = format!("--for-version={to}");
    run(
        ["upgrade", "node", "phase", "preflight", &version, "--config=/dev/stdin"],
        Some(file.clone()),
    )
}

fn restore(
    archive: &Path,
    target: &Target,
    lost: &[MemberId],
    floating: Option<&FloatingAddress>,
) -> Vec<String> {
    let mut args = vec![
        "restore".into(),
        archive.display().to_string(),
        "--yes".into(),
        format!("--node-name={}", target.name),
        format!("--apiserver-advertise-address={}", target.address),
    ];
    args.extend(lost.iter().map(|id| format!("--powered-off={id}")));
    args.extend(floating.into_iter().flat_map(floating_flags).take(3));
    args
}

fn removal(word: &str, flags: Vec<String>) -> impl Iterator<Item = String> + use<> {
    ["remove", word, "--yes", "-ojson", "--kubeconfig", paths::ADMIN_CONF]
        .map(String::from)
        .into_iter()
        .chain(flags)
}

/// Every flag is given, since one that is left out would keep the cluster's value.
fn agent_install(config: &AgentConfig) -> Vec<String> {
    let dead = duration::format(config.remove_dead_after.unwrap_or_default());
    let mut args = vec!["agent".into(), "install".into(), format!("--remove-dead-after={dead}")];
    args.push(format!("--local-endpoint={}", config.local_endpoint));
    args.extend(config.floating.iter().flat_map(floating_flags));
    args
}

/// `restore` takes the first three.
fn floating_flags(floating: &FloatingAddress) -> [String; 5] {
    [
        format!("--vip={}", floating.address),
        format!("--vip-mode={}", floating.mode),
        format!("--vip-interface={}", floating.interface.clone().unwrap_or_default()),
        format!("--vip-hook={}", floating.hook.clone().unwrap_or_default().display()),
        format!("--vip-lease-duration={}", duration::format(floating.lease_duration)),
    ]
}
