//! Taking API servers out of the `kubernetes` Service.
//!
//! Each API server renews a leased etcd key for its address, and every ten seconds writes the
//! addresses of all such keys into the Service's Endpoints and EndpointSlice. One that dies or is
//! killed stays listed for some 25 s, in which a share of the pods' requests goes to it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::{Value, json};

use crate::codec::json::items;
use crate::etcd::{EtcdAccess, Member, MemberId, MemberStatus};
use crate::facts::StaticPod;
use crate::kube::{ApiAccess, Kind, ObjectRef};
use crate::step::{ClusterStep, Step};

const DEFAULT_ETCD_PREFIX: &str = "/registry";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EndpointRemoval {
    pub addresses: BTreeSet<IpAddr>,
    /// Of ready API servers. They are listed in place of `addresses` if no other would be left.
    pub ready: BTreeSet<IpAddr>,
    /// Unset where etcd is external or cannot be reached.
    pub etcd: Option<EtcdAccess>,
}

impl EndpointRemoval {
    /// For the addresses of a machine whose member is `leaving`, or gone already. One that another
    /// member has belongs to that member's host now, and stays.
    pub fn of_machine(
        addresses: impl IntoIterator<Item = IpAddr>,
        leaving: Option<MemberId>,
        etcd: Option<(&EtcdAccess, &MemberStatus)>,
    ) -> Self {
        let members = etcd.iter().flat_map(|(_, status)| &status.members).map(|it| &it.member);
        let others = members.filter(|member| Some(member.id) != leaving);
        let taken = Vec::from_iter(others.filter_map(Member::address));
        Self {
            addresses: addresses.into_iter().filter(|it| !taken.contains(it)).collect(),
            ready: BTreeSet::new(),
            etcd: etcd.map(|(access, _)| access.clone()),
        }
    }

    /// `None` if there is no address to take out.
    pub fn step(mut self, api: &ApiAccess) -> Option<Step> {
        self.ready.retain(|address| !self.addresses.contains(address));
        (!self.addresses.is_empty()).then(|| api.step(ClusterStep::RemoveEndpoints(Box::new(self))))
    }

    /// The etcd keys, under the `--etcd-prefix` that these API servers run with.
    pub fn lease_keys(&self, servers: &[StaticPod]) -> BTreeSet<String> {
        let prefixes = servers.iter().map(|pod| pod.flag("etcd-prefix"));
        let mut keys = BTreeSet::new();
        for prefix in prefixes.chain(servers.is_empty().then_some(None)) {
            let parts = prefix.unwrap_or(DEFAULT_ETCD_PREFIX).split('/');
            let parts = parts.filter(|part| !["", "."].contains(part));
            let prefix = String::from_iter(parts.flat_map(|part| ["/", part]));
            keys.extend(self.addresses.iter().map(|it| format!("{prefix}/masterleases/{it}")));
        }
        keys
    }

    pub fn objects() -> [ObjectRef; 2] {
        [Kind::Endpoints, Kind::EndpointSlice]
            .map(|kind| ObjectRef::namespaced(kind, "default", "kubernetes"))
    }

    /// The merge patch for one of [`Self::objects`], if it needs one. It fails if an API server has
    /// written the object since.
    pub fn patch(&self, kind: Kind, object: &Value) -> Option<Value> {
        let mut patch = if kind == Kind::Endpoints {
            let mut subsets = Vec::from_iter(items(&object["subsets"]).cloned());
            // The API servers write exactly one.
            let list = subsets.first_mut()?.get_mut("addresses")?;
            *list = self.without(list, "/ip", |address| json!({"ip": address}))?;
            json!({"subsets": subsets})
        } else {
            let entry = |address| json!({"addresses": [address], "conditions": {"ready": true}});
            json!({"endpoints": self.without(&object["endpoints"], "/addresses/0", entry)?})
        };
        patch["metadata"] = json!({"resourceVersion": object["metadata"]["resourceVersion"]});
        Some(patch)
    }

    /// `None` if the list has none of the addresses, or would be left empty.
    fn without(
        &self,
        list: &Value,
        pointer: &str,
        entry: impl Fn(IpAddr) -> Value,
    ) -> Option<Value> {
        let leaving = |item: &Value| {
            let address = item.pointer(pointer)?.as_str()?.parse::<IpAddr>().ok();
            address.filter(|address| self.addresses.contains(address))
        };
        let is_ipv4 = items(list).find_map(leaving)?.is_ipv4();
        let mut rest = Vec::from_iter(items(list).filter(|it| leaving(it).is_none()).cloned());
        if rest.is_empty() {
            rest.extend(self.ready.iter().copied().filter(|it| it.is_ipv4() == is_ipv4).map(entry));
        }
        (!rest.is_empty()).then(|| rest.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn removal(addresses: &str, ready: &str) -> EndpointRemoval {
        let parse = |text: &str| text.split_whitespace().map(|it| it.parse().unwrap()).collect();
        EndpointRemoval { addresses: parse(addresses), ready: parse(ready), etcd: None }
    }

    fn object(kind: Kind, addresses: &[&str]) -> Value {
        let metadata = json!({"resourceVersion": "7"});
        if kind == Kind::Endpoints {
            let addresses = Vec::from_iter(addresses.iter().map(|it| json!({"ip": it})));
            let subset = json!({"addresses": addresses, "ports": [{"port": 6443}]});
            return json!({"metadata": metadata, "subsets": [subset]});
        }
        let entry = |it| json!({"addresses": [it], "conditions": {"ready": true}});
        json!({"metadata": metadata, "endpoints": Vec::from_iter(addresses.iter().map(entry))})
    }

    #[test]
    fn both_objects_lose_the_address_and_neither_is_left_empty() {
        for kind in [Kind::Endpoints, Kind::EndpointSlice] {
            let patch =
                |listed, ready| removal("10.0.0.2", ready).patch(kind, &object(kind, listed));
            let only = |address| Some(object(kind, &[address]));
            assert_eq!(patch(&["10.0.0.2", "10.0.0.21"], "10.0.0.3"), only("10.0.0.21"));
            assert_eq!(patch(&["10.0.0.2"], "10.0.0.3 fd00::3"), only("10.0.0.3"));
            assert_eq!(patch(&["10.0.0.2"], ""), None);
            assert_eq!(patch(&["10.0.0.1"], "10.0.0.3"), None);
            for odd in [json!(null), json!({"subsets": [7], "endpoints": [7]})] {
                assert_eq!(removal("10.0.0.2", "10.0.0.3").patch(kind, &odd), None);
            }
        }
    }

    #[test]
    fn the_keys_follow_the_etcd_prefix() {
        let keys = |flags: &[&str]| {
            let pod =
                |flag| json!({"spec": {"containers": [{"command": ["kube-apiserver", flag]}]}});
            let servers = Vec::from_iter(flags.iter().map(pod).map(StaticPod::from_mirror));
            crate::base::words::list(removal("fd00:0::2", "").lease_keys(&servers))
        };
        assert_eq!(keys(&[]), "/registry/masterleases/fd00::2");
        assert_eq!(keys(&["--v=2", "--v=3"]), "/registry/masterleases/fd00::2");
        assert_eq!(keys(&["--etcd-prefix=site/a/"]), "/site/a/masterleases/fd00::2");
        assert_eq!(keys(&["--etcd-prefix=/"]), "/masterleases/fd00::2");
    }

    #[test]
    fn the_paths_of_the_objects() {
        assert_eq!(
            EndpointRemoval::objects().map(|object| object.url_path()),
            [
                "/api/v1/namespaces/default/endpoints/kubernetes",
                "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"
            ]
        );
    }
}
