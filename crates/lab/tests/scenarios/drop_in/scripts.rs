//! What people's own scripts do: cut things out of the output, and run phases ahead of `init`.

use anyhow::Result;
use kubetide_lab::cluster::{self, CONFIG, Tool};
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig, TOKEN};
use kubetide_lab::{DEFAULT_RELEASE, Host, drop_in};

use super::{KUBECTL, NEW_KEY, hosts};
use crate::operator::{assert_has, eventually, run, succeed};
use crate::scenario;

const ENDPOINT: &str = "198.18.0.11:6443";

#[test]
#[ignore = "needs the lab"]
fn every_idiom_finds_what_it_looks_for() -> Result<()> {
    scenario("idioms", |lab| {
        let [cp1, w1] = &hosts(lab, [("cp1", 11), ("w1", 21)])?;
        cp1.write(
            CONFIG,
            KubeadmConfig { endpoint: Some(ENDPOINT), ..Default::default() }.yaml(),
            0o600,
        )?;
        for phase in ["certs", "kubeconfig"] {
            succeed(cp1, &format!("kubeadm init phase {phase} all --config {CONFIG}"))?;
        }
        let skipped = "--skip-phases=certs,kubeconfig,addon/all";
        let init =
            succeed(cp1, &format!("kubeadm init --config {CONFIG} --upload-certs {skipped}"))?;
        cp1.kubectl(["-nkube-system", "get", "daemonset/kube-proxy"])?;
        let join = w1.sh(&cp1.sh_with_stdin("tail -2", &init)?)?;
        let upload = succeed(
            cp1,
            &format!("kubeadm init phase upload-certs --upload-certs --config {CONFIG}"),
        )?;

        let hash = cp1.sh("openssl x509 -pubkey -noout -in /etc/kubernetes/pki/ca.crt | openssl pkey -pubin -outform der | sha256sum")?;
        let hash = &format!("sha256:{}", &hash[..64]);
        let first_line = &format!("kubeadm join {ENDPOINT} --token {TOKEN} \\");
        let command = &format!("{first_line}\n\t--discovery-token-ca-cert-hash {hash}");
        for (output, idiom, expected) in [
            (&init, "tail -2", command.as_str()),
            (&init, "grep -A1 'kubeadm join' | tail -2", command),
            (&init, "grep '^kubeadm join'", first_line),
            (&init, "grep discovery-token-ca-cert-hash | sed -n 1p | awk '{print $2}'", hash),
            (&init, "grep 'kubeadm join' | tail -1 | awk '{print $5}'", TOKEN),
            (&init, "grep -e --certificate-key | awk '{print $3}'", CERTIFICATE_KEY),
            (&init, "grep -o 'sha256:[0-9a-f]*' | tail -1", hash),
            (&init, "grep -c 'initialized successfully'", "1"),
            (&join, "grep -c 'This node has joined the cluster'", "1"),
            (&upload, "tail -1", CERTIFICATE_KEY),
            (&upload, "grep -vw -e certificate -e Namespace", CERTIFICATE_KEY),
        ] {
            assert_eq!(cp1.sh_with_stdin(idiom, output)?.trim_end(), expected, "{idiom}");
        }

        assert_eq!(run(cp1, "kubeadm token delete zzzzzz")?.code, 1);
        succeed(w1, "kubeadm reset --force")?;
        cp1.kubectl(["delete", "node/w1"])?;
        join_through_a_proxy_and_a_redirect(cp1, w1)
    })
}

/// Only the proxy can reach the file's server. The kubelet is not on `PATH` either.
fn join_through_a_proxy_and_a_redirect(control_plane: &Host, host: &Host) -> Result<()> {
    let info = ["-nkube-public", "get", "configmap/cluster-info", "-ojsonpath={.data.kubeconfig}"];
    host.write("/srv/info", control_plane.kubectl(info)?, 0o644)?;
    let head =
        "#!/bin/bash\nread -r _ path _; while read -r line && [ ${#line} -gt 1 ]; do :; done\n";
    let proxy = r"printf 'HTTP/1.1 200 OK\r\n\r\n'; exec socat - TCP:127.0.0.1:8443";
    let web = r#"[ "$path" = /moved ] || exec printf 'HTTP/1.1 302 Found\r\nlocation: /moved\r\ncontent-length: 0\r\nconnection: close\r\n\r\n'
        printf 'HTTP/1.1 200 OK\r\ncontent-length: %s\r\n\r\n' $(wc -c </srv/info); cat /srv/info"#;
    host.write("/srv/proxy", format!("{head}{proxy}"), 0o755)?;
    host.write("/srv/web", format!("{head}{web}"), 0o755)?;
    host.sh(&format!(
        "cd /srv; openssl req -x509 {NEW_KEY} -subj /CN=ca -keyout ca.key -out ca.crt
        openssl req -x509 {NEW_KEY} -subj /CN=web -CA ca.crt -CAkey ca.key -keyout web.key -out web.crt \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:files.test
        systemd-run socat OPENSSL-LISTEN:8443,bind=127.0.0.1,fork,verify=0,cert=/srv/web.crt,key=/srv/web.key EXEC:/srv/web
        systemd-run socat TCP-LISTEN:3128,bind=127.0.0.1,fork EXEC:/srv/proxy
        systemd-run --unit=firewalld sleep infinity"
    ))?;
    if !drop_in::is_real_kubeadm() {
        host.sh("mv /usr/bin/kubelet /srv; sed -i s,/usr/bin/kubelet,/srv/kubelet, /etc/systemd/system/kubelet.service{,.d/*}
            systemctl daemon-reload")?;
    }
    let variables = "SSL_CERT_FILE=/srv/ca.crt HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY=,198.18.0.11,,localhost";
    let joined = run(
        host,
        &format!(
            "env {variables} kubeadm join --discovery-file https://files.test/info --tls-bootstrap-token {TOKEN}"
        ),
    )?;
    // kubeadm looks for it only on a control plane.
    if !drop_in::is_real_kubeadm() {
        assert_has(&joined.stderr, &["firewalld is active"]);
    }
    joined.ok().map(drop)
}

/// kubeadm's default version is the newest patch, whose certificates and RBAC it does not know.
#[test]
#[ignore = "needs the lab"]
fn on_a_later_patch_every_api_server_reaches_the_kubelets() -> Result<()> {
    scenario("later-patch", |lab| {
        let hosts @ [cp1, cp2] = &lab.hosts([("cp1", 11), ("cp2", 12)])?;
        let retag = format!(
            "for it in apiserver controller-manager scheduler proxy; do
                ctr -n k8s.io images tag registry.k8s.io/kube-$it:v{{{DEFAULT_RELEASE},1.34.10}}; done"
        );
        hosts.iter().try_for_each(|host| host.sh(&retag).map(drop))?;
        let config =
            KubeadmConfig { version: "1.34.10", endpoint: Some(ENDPOINT), ..Default::default() };
        cluster::init(Tool::Kubeadm, cp1, &config)?;
        // The stored configuration now implies etcd 3.6, which the member does not run.
        cp1.sh(&format!("{KUBECTL} -nkube-system get cm/kubeadm-config -oyaml | sed /imageTag/d | {KUBECTL} replace -f-"))?;
        let logs = |host: &Host| {
            let server = format!("--server=https://{}:6443", host.address());
            eventually(
                host,
                &format!("{KUBECTL} {server} -nkube-system logs --tail=1 kube-scheduler-cp1"),
            )
        };

        succeed(cp2, &cluster::control_plane_join_command(cp1)?)?;
        logs(cp2)?;
        let image = "grep image: /etc/kubernetes/manifests/etcd.yaml";
        assert_eq!(cp2.sh(image)?, cp1.sh(image)?);

        succeed(cp2, "kubetide reset --yes")?;
        succeed(cp1, "kubetide backup /root/backup.tar")?;
        succeed(cp1, "kubetide restore /root/backup.tar --yes")?;
        logs(cp1).map(drop)
    })
}
