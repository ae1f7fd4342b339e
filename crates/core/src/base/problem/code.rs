//! The stable name of each kind of problem. Scripts rely on these, and so does our own code: nothing
//! reads a message.

use serde::{Deserialize, Serialize};

macro_rules! codes {
    ($($variant:ident $name:literal $severity:ident,)+) => {
        /// doctor's findings come first, each cause before its effects.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Code {$(#[serde(rename = $name)] $variant,)+}

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self {$(Self::$variant => $name,)+}
            }

            /// As doctor rates it.
            pub fn severity(self) -> Severity {
                match self {$(Self::$variant => Severity::$severity,)+}
            }
        }
    };
}

codes! {
    SplitBrain "split-brain" Error,
    QuorumLost "quorum-lost" Error,
    RuntimeDown "runtime-down" Error,
    CgroupDriver "cgroup-driver" Error,
    CgroupV1 "cgroup-v1" Error,
    CgroupControllers "cgroup-controllers" Error,
    Swap "swap" Error,
    PortInUse "port-in-use" Error,
    AddressChanged "address-changed" Error,
    DiskFull "disk-full" Error,
    CertificateDamaged "certificate-damaged" Error,
    CertificateExpired "certificate-expired" Error,
    StaticPodShadowed "static-pod-shadowed" Error,
    KubeletDown "kubelet-down" Error,
    ComponentCrashing "component-crashing" Error,
    DeadVoter "dead-voter" Error,
    MemberWithoutNode "member-without-node" Error,
    NodeWithoutMember "node-without-member" Error,
    NodeMissing "node-missing" Error,
    ControlPlanesDiffer "control-planes-differ" Error,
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
    StateDamaged "state-damaged" Warning,
    MaintenanceFailed "maintenance-failed" Warning,
    Unfinished "unfinished" Warning,
    CniConfigMissing "cni-config-missing" Warning,
    NodeNotReady "node-not-ready" Warning,
    AbandonedLearner "abandoned-learner" Warning,
    EvenVoters "even-voters" Warning,
    EtcdVersionSkew "etcd-version-skew" Warning,
    EtcdNearQuota "etcd-near-quota" Warning,
    StaleClusterStatus "stale-cluster-status" Warning,
    ArgumentsNotStored "arguments-not-stored" Warning,
    AgentMissing "agent-missing" Warning,
    AgentDown "agent-down" Warning,
    CertificateExpiring "certificate-expiring" Warning,
    KubeletDisabled "kubelet-disabled" Warning,
    SandboxImageMissing "sandbox-image-missing" Warning,
    SubnetOverlap "subnet-overlap" Warning,
    CalicoAddress "calico-address" Warning,
    Proxy "proxy" Warning,
    ClockSkew "clock-skew" Warning,
    SmallHost "small-host" Warning,
    ResetLeftovers "reset-leftovers" Warning,
    MembershipChanging "membership-changing" Note,
    ArgumentsDiffer "arguments-differ" Note,
    Unchecked "unchecked" Note,

    Usage "usage" Error,
    InvalidConfig "invalid-config" Error,
    InvalidFile "invalid-file" Error,
    Unsupported "unsupported" Error,
    NotConfirmed "not-confirmed" Error,
    NotRoot "not-root" Error,
    Busy "busy" Error,
    NotFound "not-found" Error,
    MissingFile "missing-file" Error,
    WrongRole "wrong-role" Error,
    Conflict "conflict" Error,
    Untrusted "untrusted" Error,
    CaKeyMissing "ca-key-missing" Error,
    QuorumAtRisk "quorum-at-risk" Error,
    OutageRisk "outage-risk" Error,
    DataAtRisk "data-at-risk" Error,
    DrainBlocked "drain-blocked" Error,
    Unhealthy "unhealthy" Error,
    EtcdUnreachable "etcd-unreachable" Error,
    ApiRejected "api-rejected" Error,
    HostUnreachable "host-unreachable" Error,
    ImageUnavailable "image-unavailable" Error,
    DownloadFailed "download-failed" Error,
    BucketFailed "bucket-failed" Error,
    ChecksumMismatch "checksum-mismatch" Error,
    InvalidArchive "invalid-archive" Error,
    CommandFailed "command-failed" Error,
    Io "io" Error,
    Timeout "timeout" Error,
    Changed "changed" Error,
    RolledBack "rolled-back" Error,
    RollbackFailed "rollback-failed" Error,
    Internal "internal" Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

impl std::fmt::Display for Severity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
