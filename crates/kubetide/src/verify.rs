//! `verify`: runs a pod on each node, and tries what every workload needs. It stands outside the
//! engine's loop, since it converges on nothing and leaves the cluster as it was.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::{StreamExt, stream};
use kubetide_core::engine::Failure;
use kubetide_core::facts::{Node, Runs};
use kubetide_core::kube::{ImageRef, Kind, NodeName, Object, ObjectRef};
use kubetide_core::render::objects::probe::{
    self, GREETING, NAMESPACE, OWNER_LABEL, PORT, SERVICE,
};
use kubetide_core::{Problem, keywords, problem};
use kubetide_drivers::api::Api;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use crate::observe::nodes;
use crate::output::{Activity, Progress};
use crate::wait::{self, NotYet, because};

const PARALLEL: usize = 32;
const CLEANING: Duration = Duration::from_secs(120);
/// The time for a check that starts after the others have used up the timeout.
const LAST_CHANCE: Duration = Duration::from_secs(3);

keywords!(Check {
    Pod = "pod",
    Logs = "logs",
    Exec = "exec",
    PodToPod = "pod-to-pod",
    Service = "service",
    Dns = "dns",
});

/// A check that needs one that failed has no entry.
pub type Outcomes = BTreeMap<NodeName, BTreeMap<Check, Result<(), String>>>;

pub struct Verifier<'a> {
    pub api: Api,
    pub image: ImageRef,
    pub call_timeout: Duration,
    pub progress: &'a Progress,
}

struct Probe {
    node: NodeName,
    name: String,
    address: IpAddr,
}

impl Verifier<'_> {
    pub async fn run(&self, nodes: &[Node]) -> Result<Outcomes, Failure> {
        let listen =
            |kind| signal(kind).map_err(|error| problem!(Io, "cannot handle signals: {error}"));
        let (mut interrupt, mut terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let stopped = || {
            problem!(Unfinished, "interrupted").next("to finish, or to clean up: kubetide verify")
        };
        let earlier = self.api.get(&probe::namespace().reference()).await?;
        let is_foreign = |namespace: &Value| namespace["metadata"]["labels"][OWNER_LABEL].is_null();
        if earlier.as_ref().is_some_and(is_foreign) {
            let problem = problem!(
                Conflict,
                "the namespace {NAMESPACE} exists, and verify did not create it"
            );
            return Err(Failure::refused(problem.next("delete it, if it is of no use")));
        }
        let work = async {
            if earlier.is_some() {
                self.clean_up().await?;
            }
            self.try_everything(nodes).await
        };
        let outcomes = tokio::select! {
            outcomes = work => outcomes,
            _ = interrupt.recv() => Err(stopped()),
            _ = terminate.recv() => Err(stopped()),
        };
        tokio::select! {
            // With a broken pod network an aggregated API is down, and no namespace ever goes.
            cleaned = self.clean_up() => match (cleaned, &outcomes) {
                (Err(problem), Ok(all)) if all.values().flat_map(|it| it.values()).any(Result::is_err) => {
                    self.progress.warn(&format!("the namespace {NAMESPACE} is not gone yet: {}", problem.summary));
                }
                (cleaned, _) => cleaned?,
            },
            _ = interrupt.recv() => return Err(stopped().into()),
            _ = terminate.recv() => return Err(stopped().into()),
        }
        Ok(outcomes?)
    }

    async fn try_everything(&self, nodes: &[Node]) -> Result<Outcomes, Problem> {
        let mut outcomes = Outcomes::new();
        let start = async |activity: &Activity<'_>| {
            self.create(&probe::namespace(), activity).await?;
            let service = self.create(&probe::service(), activity).await?;
            let pods = stream::iter(nodes.iter().enumerate())
                .map(|(index, node)| self.start(format!("probe-{index}"), node, activity));
            Ok::<_, Problem>((service, pods.buffered(PARALLEL).collect::<Vec<_>>().await))
        };
        let text = "start a pod on each node".into();
        let (service, started) = self.progress.step("start-probes", "verify", text, start).await?;
        let service = address(&service["spec"]["clusterIP"])
            .ok_or(problem!(ApiRejected, "the Service got no address"))?;
        let mut probes = Vec::new();
        for (node, started) in nodes.iter().zip(started) {
            let outcome =
                started.map(|probe| probes.push(probe)).map_err(|problem| problem.summary);
            outcomes.entry(node.name.clone()).or_default().insert(Check::Pod, outcome);
        }

        let deadline = Instant::now() + self.call_timeout;
        let applies = |check: &Check| *check != Check::PodToPod || probes.len() > 1;
        for check in Check::ALL.into_iter().skip(1).filter(applies) {
            let can_run = |(probe, _): &(&Probe, _)| {
                let exec = outcomes.get(&probe.node).and_then(|done| done.get(&Check::Exec));
                exec.is_none_or(Result::is_ok)
            };
            // Each pod calls the next, in a ring.
            let pairs =
                Vec::from_iter(probes.iter().zip(probes.iter().cycle().skip(1)).filter(can_run));
            let work = async |activity: &Activity<'_>| {
                let one = async |(probe, next): &(&Probe, &Probe)| {
                    let limit = deadline.saturating_duration_since(Instant::now()).max(LAST_CHANCE);
                    let attempt = async || self.attempt(check, probe, next, service).await;
                    let outcome = wait::until(activity, limit, attempt).await;
                    (probe.node.clone(), outcome.map_err(|problem| problem.summary))
                };
                let all = stream::iter(&pairs).map(one).buffered(PARALLEL);
                Ok::<_, Problem>(all.collect::<Vec<_>>().await)
            };
            let text = format!("check {}", check.name());
            for (node, outcome) in self.progress.step("check", "verify", text, work).await? {
                outcomes.entry(node).or_default().insert(check, outcome);
            }
        }
        Ok(outcomes)
    }

    /// A new namespace takes no pod until it has its ServiceAccount.
    async fn create(&self, object: &Object, activity: &Activity<'_>) -> Result<Value, Problem> {
        let path = object.reference().collection_path();
        let attempt = async || match self.api.post(&path, object.value()).await {
            Err(error) if error.is(409) => {
                self.api.get(&object.reference()).await?.map_or(because(error.to_string()), Ok)
            }
            Err(error) if error.is(403) && !error.to_string().contains("service") => {
                Err(NotYet::Never(error.into()))
            }
            answer => Ok(answer?),
        };
        wait::until(activity, self.call_timeout, attempt).await
    }

    async fn start(
        &self,
        name: String,
        node: &Node,
        activity: &Activity<'_>,
    ) -> Result<Probe, Problem> {
        const FATAL_REASONS: [&str; 4] = [
            "ImagePullBackOff",
            "InvalidImageName",
            "ErrImageNeverPull",
            "CreateContainerConfigError",
        ];
        let lifetime = 10 * self.call_timeout.as_secs() + CLEANING.as_secs();
        let pod = probe::pod(&name, &node.name, &self.image, lifetime);
        // Right after a pod network is applied, its nodes are about to be ready.
        let is_ready = async || match nodes::get(&self.api, &node.name).await? {
            Some(node) if node.runs == Runs::All => Ok(()),
            Some(node) if !node.is_silent => {
                because(node.trouble.unwrap_or("it is not Ready".into()))
            }
            _ => Err(problem!(NodeNotReady, "its kubelet has stopped posting node status").into()),
        };
        wait::until(activity, self.call_timeout, is_ready).await?;
        self.create(&pod, activity).await?;
        let runs = async || {
            let status = self.api.get(&pod.reference()).await?.unwrap_or_default()["status"].take();
            let state = &status["containerStatuses"][0]["state"];
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let reason = text(&state["waiting"]["reason"]);
            match address(&status["podIP"]).filter(|_| state["running"].is_object()) {
                Some(address) => Ok(address),
                None if FATAL_REASONS.contains(&reason.as_str()) => Err(problem!(
                    ImageUnavailable,
                    "{} (name another image with --image)",
                    text(&state["waiting"]["message"])
                )
                .into()),
                None if status["phase"] == "Failed" || status["phase"] == "Succeeded" => {
                    let said = text(&status["message"]) + &text(&state["terminated"]["message"]);
                    let code = &state["terminated"]["exitCode"];
                    Err(problem!(
                        CommandFailed,
                        "the pod ended with code {code}; is the image busybox? {said}"
                    )
                    .into())
                }
                None => because(
                    self.latest_warning(&name)
                        .await
                        .unwrap_or(format!("the pod is not running yet: {reason}")),
                ),
            }
        };
        let address = wait::until(activity, self.call_timeout, runs).await?;
        Ok(Probe { node: node.name.clone(), name, address })
    }

    async fn latest_warning(&self, pod: &str) -> Option<String> {
        let events = Kind::Event.collection_path(Some(NAMESPACE));
        let path = format!("{events}?fieldSelector=type%3DWarning,involvedObject.name%3D{pod}");
        let message = |event: &Value| event["message"].as_str().map(String::from);
        self.api.list_as(&path, message).await.ok()?.pop()
    }

    async fn attempt(
        &self,
        check: Check,
        probe: &Probe,
        next: &Probe,
        service: IpAddr,
    ) -> Result<(), NotYet> {
        let exec = async |argv: &[&str]| {
            let argv = Vec::from_iter(argv.iter().map(|word| (*word).to_owned()));
            self.api.exec(NAMESPACE, &probe.name, &argv, "").await
        };
        let fetch = async |server: String| {
            exec(&["wget", "-qO-", "-T2", &format!("http://{server}/")]).await
        };
        let (answer, expected) = match check {
            Check::Pod | Check::Logs => {
                let pod = ObjectRef::namespaced(Kind::Pod, NAMESPACE, &probe.name).url_path();
                (self.api.text(&format!("{pod}/log")).await, probe.name.as_str())
            }
            Check::Exec => (exec(&["cat", "/www/index.html"]).await, probe.name.as_str()),
            Check::PodToPod => {
                (fetch(SocketAddr::new(next.address, PORT).to_string()).await, next.name.as_str())
            }
            Check::Service => (fetch(SocketAddr::new(service, PORT).to_string()).await, ""),
            Check::Dns => (fetch(format!("{SERVICE}.{NAMESPACE}.svc:{PORT}")).await, ""),
        };
        let context = match check {
            Check::PodToPod => format!("calling the pod on {}: ", next.node),
            _ => String::new(),
        };
        match answer {
            Ok(text) if text.starts_with(&format!("{GREETING} {expected}")) => Ok(()),
            Ok(text) => because(format!(
                "{context}the answer is {:?}",
                text.chars().take(60).collect::<String>()
            )),
            Err(error) => because(format!("{context}{error}")),
        }
    }

    /// Pods on a dead node would hold the namespace for ever, and these have nothing to lose.
    async fn clean_up(&self) -> Result<(), Problem> {
        let (namespace, started) = (probe::namespace().reference(), Instant::now());
        let is_gone = async || {
            match self.api.get(&namespace).await? {
                None => return Ok(()),
                Some(object) if object["metadata"]["deletionTimestamp"].is_null() => {
                    self.api.delete(&namespace, None).await?
                }
                Some(_) => {}
            }
            let grace = serde_json::json!({"gracePeriodSeconds": u8::from(started.elapsed() < CLEANING / 4)});
            let is_due = |pod: &&Value| {
                pod["metadata"]["deletionGracePeriodSeconds"] != grace["gracePeriodSeconds"]
            };
            let name = |pod: &Value| {
                Some(pod).filter(is_due)?["metadata"]["name"].as_str().map(String::from)
            };
            for name in self.api.list_as(&Kind::Pod.collection_path(Some(NAMESPACE)), name).await? {
                let pod = ObjectRef::namespaced(Kind::Pod, NAMESPACE, name);
                self.api.delete(&pod, Some(&grace)).await?;
            }
            because("the namespace is still being deleted")
        };
        let text = format!("delete the namespace {NAMESPACE}");
        let waited = wait::step(self.progress, "clean-up", "verify", &text, CLEANING, is_gone);
        waited.await.map_err(|problem| {
            problem.next(format!("see what holds it: kubectl describe namespace {NAMESPACE}"))
        })
    }
}

fn address(value: &Value) -> Option<IpAddr> {
    value.as_str()?.parse().ok()
}
