//! A cluster that kubeadm made, a year later.

use anyhow::{Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork, TOKEN};
use serde_json::{Value, json};

use crate::operator::{assert_has, eventually, run, succeed};
use crate::scenario;

const AS_KUBEADM: &str = "/root/link/kubeadm";
/// Prints each of the twelve certificates, as `each_certificate OPENSSL-OPTIONS`.
pub const EACH_CERTIFICATE: &str = r#"
    cd /etc/kubernetes
    leaves=$(ls pki/*.crt pki/etcd/*.crt | grep -v ca.crt)
    current=/var/lib/kubelet/pki/kubelet-client-current.pem
    embedded() { awk '/client-certificate-data/ {print $2}' $1 | base64 -d; }
    each_certificate() {
        for file in $leaves $current; do openssl x509 -in $file -noout "$@"; done
        for file in *admin.conf {controller-manager,scheduler}.conf; do
            embedded $file | openssl x509 -noout "$@"
        done
    }"#;
/// The lab cannot set the clock, so each is signed again with dates in the past.
pub const EXPIRE: &str = r#"
    expired() {
        openssl x509 -CA pki/$1.crt -CAkey pki/$1.key -set_serial $RANDOM \
            -not_before 20200101000000Z -not_after 20210101000000Z
    }
    for file in $leaves; do
        case $file in *etcd*) ca=etcd/ca;; *front*) ca=front-proxy-ca;; *) ca=ca;; esac
        expired $ca <$file >/root/new; cat /root/new >$file
    done
    for file in *admin.conf {controller-manager,scheduler}.conf; do
        sed -i "s|\(client-certificate-data:\).*|\1 $(embedded $file | expired ca | base64 -w0)|" $file
    done"#;

/// The pods start afresh, and last the kubelet, which would start none with its own expired.
const RESTART: &str = r#"
    for id in $(ctr -n k8s.io containers ls -q 'labels."io.kubernetes.container.name"~="^(etcd|kube-(api|con|sch))"'); do
        ctr -n k8s.io tasks kill -s KILL $id || true
        while ctr -n k8s.io tasks ls | grep "$id.*RUNNING" >/dev/null; do sleep 0.1; done
    done
    timeout 240 bash -c 'until ss -ltn | grep -q :2380 && ss -ltn | grep -q :10259; do sleep 0.2; done'
    { expired ca <$current; openssl pkey <$current; } >/root/new; cat /root/new >$current
    systemctl restart kubelet"#;
const NAMES: &str = "each_certificate -subject -ext subjectAltName,keyUsage,extendedKeyUsage";

#[test]
#[ignore = "needs the lab"]
fn one_command_fixes_a_control_plane_whose_certificates_have_all_expired() -> Result<()> {
    scenario("certificates", |lab| {
        let cp1 = lab.host("cp1", 11)?;
        cluster::init(Tool::Kubeadm, &cp1, &KubeadmConfig::default())?;
        cluster::add_pod_network(&cp1, &PodNetwork::default())?;
        cp1.sh(&format!("mkdir /root/link; ln -s /usr/bin/kubetide {AS_KUBEADM}"))?;
        eventually(&cp1, "grep kubelet-client-current /etc/kubernetes/kubelet.conf")?;
        agrees_with_kubeadm(&cp1)?;
        renews_as_kubeadm_does(&cp1)?;

        let certificates = |script: &str| cp1.sh(&format!("{EACH_CERTIFICATE}\n{script}"));
        let names = certificates(NAMES)?;
        certificates(&format!("{EXPIRE}{RESTART}"))?;
        ensure!(cp1.kubectl(["get", "nodes"]).is_err(), "the API is still up");
        let expired = succeed(&cp1, "kubetide certs check-expiration")?;
        assert_eq!(expired.matches("<invalid>").count(), 12, "{expired}");

        let renewal = run(&cp1, "kubetide certs renew all --restart")?;
        assert_eq!(renewal.code, 0, "{renewal}");
        assert_has(&renewal.stderr, &["membership lock", "restart etcd", "restart kube-scheduler"]);

        cp1.kubectl(["get", "--raw", "/readyz"])?;
        certificates("each_certificate -checkend 31000000")?;
        assert_eq!(certificates(NAMES)?, names);
        for (port, file) in [(6443, "apiserver"), (2379, "etcd/server"), (2380, "etcd/peer")] {
            let served = format!(
                "{{ openssl s_client -connect 198.18.0.11:{port} </dev/null || true; }} | openssl x509 -noout -serial"
            );
            let on_disk = format!("openssl x509 -noout -serial -in /etc/kubernetes/pki/{file}.crt");
            assert_eq!(cp1.sh(&served)?, cp1.sh(&on_disk)?, "{file}");
        }
        cp1.kubectl(["wait", "--for=condition=Ready", "node/cp1", "--timeout=4m"])?;
        eventually(
            &cp1,
            "kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system logs etcd-cp1",
        )?;
        the_cluster_signs_for_a_kubelet(&cp1)
    })
}

/// With all files there, and then with a file and a CA's key missing.
fn agrees_with_kubeadm(host: &Host) -> Result<()> {
    let outputs = |options: &str| -> Result<[String; 3]> {
        let of = |program| succeed(host, &format!("{program} certs check-expiration {options}"));
        Ok([of("kubeadm")?, of(AS_KUBEADM)?, of("kubetide")?])
    };
    for change in ["true", "mv /etc/kubernetes/{super-admin.conf,pki/front-proxy-ca.key} /root"] {
        host.sh(change)?;
        let [real, linked, own] = outputs("")?;
        assert_eq!(without_remarks(&linked), without_remarks(&real));
        let tables = &real[real.find("CERTIFICATE").unwrap_or_default()..];
        ensure!(own.starts_with(tables) && own.contains("\nkubelet.conf "), "{own}");
        let [real, linked, own] = outputs("-o json")?.map(|text| to_the_day(&text));
        let (real, mut own) = (real?, own?);
        assert_eq!(linked?, real);
        let kubelets = own.as_object_mut().and_then(|it| it.remove("kubeletCertificate"));
        assert_eq!((own, &kubelets.unwrap_or_default()["residualTime"]), (real, &json!(364)));
    }
    let [real, linked, _] = outputs("-o jsonpath={.certificates[?(@.residualTime>1000.0)].name}")?;
    assert_eq!(linked, real);
    Ok(())
}

/// A file and a CA's key are still missing.
fn renews_as_kubeadm_does(host: &Host) -> Result<()> {
    let kubelets =
        || host.sh("cat /etc/kubernetes/kubelet.conf /var/lib/kubelet/pki/*-current.pem");
    let before = kubelets()?;
    let real = succeed(host, "kubeadm certs renew all")?;
    let linked = succeed(host, &format!("{AS_KUBEADM} certs renew all"))?;
    let results =
        |text: &str| text.split_once("Done renewing certificates.").map(|it| without_remarks(it.0));
    assert_eq!(results(&linked), results(&real));
    assert_has(
        &linked,
        &["restarted: etcd, kube-apiserver, kube-controller-manager, kube-scheduler."],
    );
    ensure!(kubelets()? == before, "the kubelet's credential was changed");
    host.sh("cd /etc/kubernetes; mv /root/super-admin.conf .; mv /root/front-proxy-ca.key pki")?;
    Ok(())
}

/// As on a worker, which lacks the CA's key. The controller manager signs, so it works too.
fn the_cluster_signs_for_a_kubelet(host: &Host) -> Result<()> {
    let renew = "kubetide certs renew kubelet.conf --token";
    let unknown = run(host, &format!("{renew} nobody.0123456789abcdef"))?;
    assert_has(&unknown.stderr, &["does not know the token"]);
    let result: Value = serde_json::from_str(&succeed(host, &format!("{renew} {TOKEN} -o json"))?)?;
    assert_eq!(result["restartRequired"], json!(["kubelet"]));
    let user = host.sh("kubectl --kubeconfig /etc/kubernetes/kubelet.conf auth whoami")?;
    assert_has(&user, &["system:node:cp1"]);
    Ok(())
}

/// Lines in brackets are in each tool's own words, but must be as many.
fn without_remarks(text: &str) -> Vec<String> {
    text.lines().map(|line| if line.starts_with('[') { "[]" } else { line }.to_owned()).collect()
}

/// Two runs are some seconds apart. The certificates are minutes old, so no day ends in between.
fn to_the_day(text: &str) -> Result<Value> {
    fn round(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(round),
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(name, field)| match field.as_i64() {
                    Some(seconds) if name == "residualTime" => *field = json!(seconds / 86_400),
                    _ => round(field),
                })
            }
            _ => {}
        }
    }
    let mut document = serde_json::from_str(text)?;
    round(&mut document);
    Ok(document)
}
