//! Reading the cluster's file.

use insta::assert_snapshot;
use kubetide_core::config::{ConfigFile, HostDefaults, InitConfig, JoinConfig, json_schema};
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::fleet::{HostReport, JoinCredentials};
use kubetide_core::kube::CaPin;

use crate::site::{VIP, address, read, text};

#[test]
fn the_manuals_example_and_schema_are_current() {
    let file = read(include_str!("../../../../docs/examples/cluster.yaml")).unwrap();
    assert_eq!(
        file.sources.manifests,
        [kubetide_core::config::sources::ManifestSource::File("/site/pod-network.yaml".into())]
    );
    let published: serde_json::Value =
        serde_json::from_str(include_str!("../../../../docs/cluster.schema.json")).unwrap();
    assert_eq!(published, json_schema::cluster_file(), "run: kubetide apply --schema");
}

#[test]
fn bad_files() {
    let good = text("cp1 w1", VIP, "");
    let init =
        "---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nnodeRegistration:";
    let upgrade = "---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\napply:";
    let texts = [
        good.replace("name: w1", "name: CP1"),
        good.replace("name: w1", "name: '-oProxyCommand=x'"),
        good.replace("198.18.0.21", "w1.example.com"),
        good.replace("198.18.0.21", "198.18.0.100"),
        good.replace("role: worker", "role: master"),
        good.replace("role: worker", "rol: worker"),
        good.replace("role: worker", "role: worker, labels: {a b: c}"),
        good.replace("role: control-plane", "role: worker"),
        text("cp1", "ssh: {user: 'a;b'}", ""),
        text("cp1", "ssh: {identityFile: '${HOME}/key'}", ""),
        text("cp1", "manifests: ['https://example.com/net.yaml']", ""),
        text("cp1", "installKubelet: https://example.com/install.sh", ""),
        text("cp1", "", "kubernetesVersion: stable"),
        text("cp1", "", "networking: {podSubnet: 10.244.0.0}"),
        text("cp1", "", &format!("{init} {{name: cp1}}")),
        text("cp1", "", &format!("{upgrade} {{kubernetesVersion: v1.35.0}}")),
    ];
    assert_snapshot!(texts.map(|text| read(&text).unwrap_err().to_string()).join("\n"));
}

#[test]
fn each_host_gets_a_file_that_init_or_join_reads() {
    for (version, args) in [("v1beta3", "{v: '2'}"), ("v1beta4", "[{name: v, value: '2'}]")] {
        let init = format!(
            "---\n{{apiVersion: kubeadm.k8s.io/{version}, kind: InitConfiguration, nodeRegistration: {{taints: [], kubeletExtraArgs: {args}}}}}"
        );
        let file =
            read(&text("cp1 cp2 w1", VIP, &format!("kubernetesVersion: v1.34.3\n{init}"))).unwrap();
        let on_second_link =
            |name| HostReport { addresses: [address(name)].into(), ..HostReport::default() };
        let parse =
            |text: kubetide_core::Secret| ConfigFile::parse("", text.expose().as_bytes()).unwrap();
        let (flags, host) = (Default::default(), HostDefaults::default());
        let first = parse(file.for_init(&file.hosts[0], &on_second_link("cp1")));
        let (first, _) = InitConfig::resolve(Some(&first), &flags, &host).unwrap();
        assert_eq!((first.api.ip(), first.agent), (address("cp1"), file.fresh.agent.clone()));

        let join_credentials = JoinCredentials {
            endpoint: "198.18.0.100:6443".parse().unwrap(),
            token: "abcdef.0123456789abcdef".parse().unwrap(),
            pins: vec![CaPin::from_spki_der(b"ours")],
            certificate_key: None,
        };
        let join = |index: usize, name| {
            let text = join_credentials.complete(file.for_join(
                &file.hosts[index],
                &on_second_link(name),
                7443,
            ));
            JoinConfig::resolve(Some(&parse(text)), &Default::default(), &host).unwrap().0
        };
        let (second, worker) = (join(1, "cp2"), join(2, "w1"));
        assert_eq!(second.control_plane.unwrap().api, (address("cp2"), 7443).into());
        let shown = [first.node, second.node, worker.node].map(|node| {
            let args =
                node.kubelet_extra_args.iter().map(|arg| format!(" {}={}", arg.name, arg.value));
            let mut args = Vec::from_iter(args);
            args.sort();
            format!("{} {}{}", node.name, node.taints.len(), args.concat())
        });
        assert_eq!(
            shown,
            [
                "cp1 0 node-ip=198.18.0.11 v=2",
                "cp2 0 node-ip=198.18.0.12 v=2",
                "w1 0 node-ip=198.18.0.21"
            ]
        );
    }
}

#[test]
fn an_object_is_due_again_only_when_its_file_changes() {
    let parse = |data: &str| {
        let item =
            format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: a}}, data: {data}}}");
        Manifest::parse_all("m.yaml", format!("kind: List\nitems: [{item}]").as_bytes())
            .unwrap()
            .remove(0)
    };
    let mut live = parse("{k: old}").stamped();
    live["data"]["k"] = "a controller's".into();
    assert!(parse("{k: old}").is_met_by(&live) && !parse("{k: new}").is_met_by(&live));
    let nameless = Manifest::parse_all("m.yaml", b"\napiVersion: v1\nkind: Pod\n").unwrap_err();
    assert_eq!(nameless.summary, "m.yaml:2: an object needs apiVersion, kind and metadata.name");
}
