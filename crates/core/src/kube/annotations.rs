//! The annotations and labels that one operation sets and others read.

/// On a Node that `remove` cordoned, so that it never uncordons one that someone else did.
pub const CORDONED_ANNOTATION: &str = "kubetide.dev/cordoned";
/// On a Node whose etcd member is about to go. It holds the member's ID, by which a second run can
/// still find the Node.
pub const MEMBER_ANNOTATION: &str = "kubetide.dev/removing-member";
/// On each Node that has yet to switch to the cluster's new endpoint.
pub const PENDING_ANNOTATION: &str = "kubetide.dev/endpoint-pending";
/// On a Node whose agent is to hand the address over, and not take it again.
pub const LEAVING_ANNOTATION: &str = "kubetide.dev/leaving";
/// On a Node from its drain for an upgrade until it is back in service. It holds the new version.
pub const UPGRADING_ANNOTATION: &str = "kubetide.dev/upgrading";
/// On the stand-in that takes the place of a static pod while it restarts.
pub const PARKED_LABEL: &str = "kubetide.dev/stand-in";
/// On a Node whose timer has failed at something: the cause for each duty, as JSON.
pub const FAILURES_ANNOTATION: &str = "kubetide.dev/failed-duties";
/// On a Node whose host cannot sign: the kubelet's client certificate, without its key.
pub const CERTIFICATE_ANNOTATION: &str = "kubetide.dev/kubelet-certificate";
/// On each Node that `reboot` has yet to finish: "pending", and from its drain on the old boot ID.
pub const REBOOT_ANNOTATION: &str = "kubetide.dev/reboot";
/// On each Node that may have rules of a kube-proxy that no longer runs there.
pub const PROXY_RULES_ANNOTATION: &str = "kubetide.dev/old-proxy-rules";
/// On each Node whose kubelet has come to use the local endpoint.
pub const LOCAL_ENDPOINT_ANNOTATION: &str = "kubetide.dev/local-endpoint";
/// With one of these, the command that set it decides when the Node may hold the VIP again.
pub const OUT_OF_SERVICE: [&str; 3] =
    [CORDONED_ANNOTATION, UPGRADING_ANNOTATION, REBOOT_ANNOTATION];
