//! More hosts than a jump host lets log in at once, and manifests as large as real ones.

use anyhow::Result;
use kubetide_lab::workstation::{FILE, Workstation};
use kubetide_lab::{Release, cluster};

use super::{apply, changes_nothing};
use crate::operator::eventually;
use crate::scenario;

const TARGETS: u8 = 25;
const OBJECTS: usize = 1100;

#[test]
#[ignore = "needs the lab"]
fn twenty_five_hosts_are_reached_through_one_sshd() -> Result<()> {
    scenario("jump-host", |lab| {
        let (workstation, jump) = (Workstation::new(lab)?, lab.host("jump", 3)?);
        let ws = &workstation.0;
        jump.sh("systemctl disable --now kubelet containerd 2>&1")?;
        let name = |index| if index == 0 { "cp1".into() } else { format!("w{index}") };
        let names = Vec::from_iter((0..TARGETS).map(|index| (name(index), 11 + index)));
        let mut hosts = Vec::new();
        for batch in names.chunks(5) {
            let batch = Vec::from_iter(batch.iter().map(|(name, number)| (name.as_str(), *number)));
            hosts.extend(lab.hosts_with(&Release::standard()?, &batch)?);
            // Until it has joined, it would start and fail again without a pause.
            hosts
                .iter()
                .rev()
                .take(batch.len())
                .try_for_each(|it| it.sh("systemctl stop kubelet").map(drop))?;
        }
        let hosts = &Vec::from_iter(&hosts);
        workstation.trust(&[&hosts[..], &[&jump]].concat())?;
        let config = "Host 198.18.0.3\n  IdentityFile /root/key\n  UserKnownHostsFile /root/known\n  ProxyJump none\nHost *\n  ProxyJump 198.18.0.3\n";
        ws.write("/root/.ssh/config", config, 0o600)?;
        ws.sh("ip route add prohibit 198.18.0.0/24 table 7; ip rule add to 198.18.0.3 table main pref 1; ip rule add table 7 pref 2")?;
        hosts[1].sh(
            r#"echo 'printf "Zutritt nur f\374r Befugte\n" | tee /dev/stderr' >/root/.bashrc"#,
        )?;

        ws.write("/root/many.yaml", manifests(), 0o644)?;
        let file = Workstation::file(hosts, "", "proxy: {disabled: true}\ndns: {disabled: true}\n");
        ws.write(FILE, file.replace("dns.yaml, network.yaml", "many.yaml"), 0o600)?;
        apply(ws, "")?;
        assert_eq!(cluster::items(hosts[0], &["nodes"])?.len(), usize::from(TARGETS));
        assert_eq!(cluster::items(hosts[0], &["configmaps", "-lmany"])?.len(), OBJECTS);
        hosts[0].kubectl(["get", "crd/deeps.example.test"])?;
        changes_nothing(ws)?;

        let log = eventually(&jump, "journalctl -u ssh")?;
        assert!(log.contains("Accepted publickey") && !log.contains("MaxStartups"), "{log}");
        Ok(())
    })
}

/// The definition is some 45 levels deep, beyond any of Calico's operator.
fn manifests() -> String {
    let schema = (0..20).fold("{type: string}".to_owned(), |inner, _| {
        format!("{{type: object, properties: {{a: {inner}}}}}")
    });
    let definition = format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: deeps.example.test}},
          spec: {{group: example.test, scope: Cluster, names: {{plural: deeps, kind: Deep}},
            versions: [{{name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {schema}}}}}]}}}}\n"
    );
    let map = |index| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: m{index}, labels: {{many: x}}}}}}\n"
        )
    };
    definition + &String::from_iter((0..OBJECTS).map(map))
}
