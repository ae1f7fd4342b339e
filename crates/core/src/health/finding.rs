//! One thing that `doctor` has to say.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use crate::Problem;
use crate::etcd::MemberId;
use crate::names::NodeName;

macro_rules! ids {
    ($($variant:ident $name:literal $severity:ident,)+) => {
        /// Scripts rely on these names. Causes come before their effects.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum Id {$(#[serde(rename = $name)] $variant,)+}

        impl Id {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self {$(Self::$variant => $name,)+}
            }

            pub fn severity(self) -> Severity {
                match self {$(Self::$variant => Severity::$severity,)+}
            }
        }
    };
}

ids! {
    QuorumLost "quorum-lost" Error,
    RuntimeDown "runtime-down" Error,
    CgroupDriver "cgroup-driver" Error,
    CgroupV1 "cgroup-v1" Error,
    Swap "swap" Error,
    PortInUse "port-in-use" Error,
    AddressChanged "address-changed" Error,
    CertificateExpired "certificate-expired" Error,
    StaticPodShadowed "static-pod-shadowed" Error,
    KubeletDown "kubelet-down" Error,
    ComponentCrashing "component-crashing" Error,
    DeadVoter "dead-voter" Error,
    MemberWithoutNode "member-without-node" Error,
    NodeWithoutMember "node-without-member" Error,
    EtcdAlarm "etcd-alarm" Error,
    CredentialRejected "credential-rejected" Error,
    ApiDown "api-down" Error,
    AddressWithoutApi "address-without-api" Error,
    EndpointUnresolved "endpoint-unresolved" Error,
    EndpointDown "endpoint-down" Error,
    ForwardingOff "forwarding-off" Error,
    CniConfigShadowed "cni-config-shadowed" Error,
    CniPluginMissing "cni-plugin-missing" Error,
    VersionSkew "version-skew" Error,
    Unfinished "unfinished" Warning,
    CniConfigMissing "cni-config-missing" Warning,
    NodeNotReady "node-not-ready" Warning,
    AbandonedLearner "abandoned-learner" Warning,
    EvenVoters "even-voters" Warning,
    EtcdNearQuota "etcd-near-quota" Warning,
    StaleClusterStatus "stale-cluster-status" Warning,
    AgentMissing "agent-missing" Warning,
    AgentDown "agent-down" Warning,
    CertificateExpiring "certificate-expiring" Warning,
    KubeletDisabled "kubelet-disabled" Warning,
    SandboxImageMissing "sandbox-image-missing" Warning,
    SubnetOverlap "subnet-overlap" Warning,
    Proxy "proxy" Warning,
    ClockSkew "clock-skew" Warning,
    SmallHost "small-host" Warning,
    ResetLeftovers "reset-leftovers" Warning,
    MembershipChanging "membership-changing" Note,
    Unchecked "unchecked" Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    /// Its details are the evidence, and its next step is the fix.
    pub problem: Problem,
    pub remedy: Option<Remedy>,
}

/// What `doctor --fix` may do about a finding.
#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    RemoveMember(MemberId),
    DeleteStatusEntry(NodeName),
    SetAside(PathBuf),
    InstallAgent,
    Reset,
}

impl Id {
    pub fn found(self, problem: Problem) -> Finding {
        Finding { id: self, severity: self.severity(), problem, remedy: None }
    }
}

impl Finding {
    pub fn unchecked(what: &str, why: &str) -> Self {
        Id::Unchecked.found(Problem::new(format!("could not check {what}")).detail(why))
    }

    #[must_use]
    pub fn mended_by(self, remedy: Option<Remedy>) -> Self {
        Self { remedy, ..self }
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
