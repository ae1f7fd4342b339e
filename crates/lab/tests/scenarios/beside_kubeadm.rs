//! Each tool on the other's cluster, with the mistakes and repeats of daily use along the way.

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, CONFIG, Tool};
use kubetide_lab::demo::worker_join_command;
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig, TOKEN};
use kubetide_lab::{Host, Output, witness};
use serde_json::Value;

use crate::scenario;

const ENDPOINT: &str = "198.18.0.11:6443";
const INIT: &str = "init --config /root/kubeadm.yaml --upload-certs";
const OTHER_PIN: &str = "sha256:1111111111111111111111111111111111111111111111111111111111111111";
const STAND_INS: &str = r#"
    mkdir /root/stand-ins
    for tool in kubeadm kubectl crictl etcdctl openssl; do
        printf '#!/bin/sh\necho "$0" >>/root/called\nexit 1\n' >/root/stand-ins/$tool
        chmod +x /root/stand-ins/$tool
    done
    : >/root/called"#;
/// What `init` and `join` write, on a host where a running cluster changes the rest.
const WRITTEN: &str = r#"
    find /etc/kubernetes /var/lib/kubetide /var/lib/kubelet/*.{yaml,env} -printf '%p %i %m %T@\n' | sort
    systemctl show -p MainPID kubelet"#;

#[test]
#[ignore = "needs the lab"]
fn a_kubetide_cluster_takes_nodes_from_both_tools() -> Result<()> {
    scenario("kubetide-cluster", |lab| {
        let [cp1, cp2, w1, w2] = lab.hosts([("cp1", 11), ("cp2", 12), ("w1", 21), ("w2", 22)])?;
        [&cp1, &w1, &w2].into_iter().try_for_each(|host| host.sh(STAND_INS).map(drop))?;
        let config = KubeadmConfig { endpoint: Some(ENDPOINT), ..KubeadmConfig::default() };
        init_leaves_the_host_alone(&cp1, &config)?;

        // A join that starts before its cluster waits for it, and holds the host's lock meanwhile.
        let early = format!(
            "join {ENDPOINT} --token {TOKEN} --discovery-token-unsafe-skip-ca-verification"
        );
        let mut waiting = w1.spawn(argv(&early))?;
        while !waiting.next_line()?.context("the join ended")?.contains("find the cluster") {}
        refused(&w1, "reset --yes", 3, "another command is changing this host: kubetide join")?;
        let printed = kubetide(&cp1, INIT)?.ok()?;
        waiting.wait()?.ok()?;

        let join = worker_join_command(&printed)?[1..].join(" ");
        join_leaves_the_host_alone(&w2, &join)?;
        w2.sh(&format!("kubeadm {join}"))?;
        let control_plane = format!("{join} --control-plane --certificate-key {CERTIFICATE_KEY}");
        ensure!(printed.contains(&control_plane), "{printed}");
        cp2.sh(&format!("kubeadm {control_plane}"))?;
        assert_eq!(cluster::nodes(&cp2)?, "cp1 cp2 w1 w2");
        assert_eq!(cp2.etcdctl(["member", "list"])?.matches(", started, ").count(), 2);

        both_tools_see_the_same_tokens(&cp1)?;
        kubetide(&cp1, &format!("token delete {TOKEN}"))?.ok()?;
        init_again_changes_nothing(&cp1, &config)?;
        join_again_changes_nothing(&w1, &join)?;
        refused(&w2, &join, 3, "/etc/kubernetes/kubelet.conf already exists")?;

        kubetide(&w1, "reset --yes")?.ok()?;
        for host in [&cp1, &w1, &w2] {
            assert_eq!(host.read("/root/called")?, "", "kubetide called another tool");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs the lab"]
fn kubetide_joins_a_kubeadm_cluster_by_token_and_by_file() -> Result<()> {
    scenario("kubeadm-joined", |lab| {
        let [cp1, w1, w2, w3] = lab.hosts([("cp1", 11), ("w1", 21), ("w2", 22), ("w3", 23)])?;
        cluster::init(Tool::Kubeadm, &cp1, &KubeadmConfig::default())?;
        cluster::join(Tool::Kubetide, &cp1, &w1)?;

        let info = ["get", "-nkube-public", "cm/cluster-info", "-ojsonpath={.data.kubeconfig}"];
        w2.write("/root/cluster.conf", cp1.kubectl(info)?, 0o600)?;
        let by_file = "join --discovery-file /root/cluster.conf";
        refused(&w2, by_file, 2, "holds no credential")?;
        kubetide(&w2, &format!("{by_file} --tls-bootstrap-token {TOKEN}"))?.ok()?;

        let group = "system:bootstrappers:kubeadm:default-node-token";
        let user =
            cp1.sh(&format!("kubeadm kubeconfig user --client-name joiner --org {group}"))?;
        w3.write("/root/cluster.conf", user, 0o600)?;
        kubetide(&w3, by_file)?.ok()?;

        assert_eq!(cluster::nodes(&cp1)?, "cp1 w1 w2 w3");
        for host in [&w1, &w2, &w3] {
            let user = host.sh("kubectl --kubeconfig /etc/kubernetes/kubelet.conf auth whoami")?;
            ensure!(user.contains(&format!("system:node:{}", host.name())), "{user}");
            host.sh("test ! -e /etc/kubernetes/bootstrap-kubelet.conf")?;
        }
        refused(&cp1, INIT, 3, "this host is already a control plane")
    })
}

fn init_leaves_the_host_alone(host: &Host, config: &KubeadmConfig) -> Result<()> {
    let before = witness::snapshot(host)?;
    let broken = config.yaml().replace("certificateKey:", "certificateKey: a:");
    host.write(CONFIG, broken, 0o600)?;
    refused(host, INIT, 2, "/root/kubeadm.yaml:5: invalid YAML")?;
    host.write(CONFIG, config.yaml().replace("abcdef.", "ABCDEF."), 0o600)?;
    refused(host, INIT, 2, "/root/kubeadm.yaml:4: bootstrapTokens[0].token")?;
    host.write(CONFIG, config.yaml(), 0o600)?;
    dry_run(host, INIT, "write /etc/kubernetes/manifests/kube-apiserver.yaml")?;
    assert_eq!(witness::snapshot(host)?, before);
    Ok(())
}

fn join_leaves_the_host_alone(host: &Host, join: &str) -> Result<()> {
    let before = witness::snapshot(host)?;
    refused(host, &with_other_pin(join), 3, "is not the one that the CA pin names")?;
    for (token, code, message) in [
        ("abcdef-0123456789abcdef", 2, "--token: "),
        ("nosuch.0123456789abcdef", 3, "does not accept the token"),
        ("abcdef.0123456789aaaaaa", 3, "with another secret"),
    ] {
        refused(host, &join.replace(TOKEN, token), code, message)?;
    }
    refused(host, &format!("{join} --skip-phases nope"), 2, "no such phase")?;
    dry_run(host, join, "start the kubelet")?;
    assert_eq!(witness::snapshot(host)?, before);
    Ok(())
}

fn both_tools_see_the_same_tokens(host: &Host) -> Result<()> {
    let ours = kubetide(host, "token generate")?.ok()?.trim().to_owned();
    let theirs = host.sh("kubeadm token generate")?.trim().to_owned();
    let flags = "--ttl 0 --description rack-7 --usages signing,authentication \
                 --groups system:bootstrappers:rack --print-join-command";
    let our_command = kubetide(host, &format!("token create {ours} {flags}"))?.ok()?;
    let their_command = host.sh(&format!("kubeadm token create {theirs} {flags}"))?;
    let translated = their_command.replace("kubeadm", "kubetide").replace(&theirs, &ours);
    assert_eq!(our_command.trim(), translated.trim());
    refused(host, &format!("token create {ours}"), 3, "exists")?;
    let random = kubetide(host, "token create --ttl 90m")?.ok()?.trim().to_owned();

    let listed = tokens(host)?;
    assert_eq!(documents(&kubetide(host, "token list -o json")?.ok()?)?, listed);
    let find = |token: &str| listed.iter().find(|listed| listed["token"] == token);
    let described = |token| find(token).map(|found| found.to_string().replace(token, ""));
    assert_eq!(Some(described(&ours).context("kubeadm misses ours")?), described(&theirs));
    assert!(find(&random).context("kubeadm misses the random one")?["expires"].is_string());
    let words = |table: String| table.split_whitespace().map(String::from).collect::<Vec<_>>();
    let table = kubetide(host, "token list")?.ok()?;
    assert_eq!(words(table), words(host.sh("kubeadm token list")?));

    kubetide(host, &format!("token delete --dry-run {theirs}"))?.ok()?;
    kubetide(host, "token create --dry-run")?.ok()?;
    assert_eq!(tokens(host)?, listed);
    kubetide(host, &format!("token delete {theirs} {}", &random[..6]))?.ok()?;
    host.sh(&format!("kubeadm token delete {ours}"))?;
    assert_eq!(tokens(host)?.len(), listed.len() - 3);
    Ok(())
}

fn init_again_changes_nothing(host: &Host, config: &KubeadmConfig) -> Result<()> {
    host.sh("echo '# an edit' >>/etc/kubernetes/manifests/kube-scheduler.yaml")?;
    host.kubectl(["delete", "-nkube-system", "deployment/coredns"])?;
    let before = (host.sh(WRITTEN)?, tokens(host)?);
    says_unchanged(host, INIT)?;
    let other = KubeadmConfig { pod_subnet: "10.245.0.0/16", ..config.clone() };
    host.write(CONFIG, other.yaml(), 0o600)?;
    refused(host, INIT, 3, r#"podSubnet: was "10.244.0.0/16", now "10.245.0.0/16""#)?;
    assert_eq!((host.sh(WRITTEN)?, tokens(host)?), before);
    assert!(cluster::items(host, &["deployments", "-nkube-system"])?.is_empty());
    Ok(())
}

fn join_again_changes_nothing(host: &Host, join: &str) -> Result<()> {
    host.sh("echo '# an edit' >>/var/lib/kubelet/config.yaml")?;
    let before = host.sh(WRITTEN)?;
    says_unchanged(host, join)?;
    refused(host, &format!("{join} --node-name other"), 3, r#"name: was "w1", now "other""#)?;
    refused(host, &with_other_pin(join), 3, &format!("asked to join {OTHER_PIN}"))?;
    refused(host, "init", 3, "this host was set up by kubetide join")?;
    assert_eq!(host.sh(WRITTEN)?, before);
    Ok(())
}

fn with_other_pin(join: &str) -> String {
    format!("{}{OTHER_PIN}", join.split("sha256:").next().unwrap_or_default())
}

/// With the stand-ins first on the PATH.
fn argv(arguments: &str) -> Vec<&str> {
    let start = ["env", "PATH=/root/stand-ins:/usr/sbin:/usr/bin", "kubetide"];
    start.into_iter().chain(arguments.split_whitespace()).collect()
}

fn kubetide(host: &Host, arguments: &str) -> Result<Output> {
    host.run(argv(arguments))
}

fn refused(host: &Host, arguments: &str, code: i32, message: &str) -> Result<()> {
    let output = kubetide(host, arguments)?;
    println!("{}# kubetide {arguments}\n{}", host.name(), output.stderr);
    ensure!(output.code == code && output.stderr.contains(message), "not {message:?}: {output}");
    ensure!(output.stdout.is_empty() && !shows_secret(&output), "it says too much: {output}");
    Ok(())
}

fn dry_run(host: &Host, arguments: &str, step: &str) -> Result<()> {
    let output = kubetide(host, &format!("{arguments} --dry-run"))?;
    ensure!(output.code == 0 && output.stdout.contains(step) && !shows_secret(&output), "{output}");
    Ok(())
}

/// Every token's secret here starts with these digits, and so does the certificate key.
fn shows_secret(output: &Output) -> bool {
    [&output.stdout, &output.stderr].iter().any(|text| text.contains("0123456789"))
}

fn says_unchanged(host: &Host, arguments: &str) -> Result<()> {
    let text = kubetide(host, arguments)?.ok()?;
    ensure!(text.contains("Nothing was changed"), "{text}");
    let result = documents(&kubetide(host, &format!("{arguments} -o json"))?.ok()?)?;
    assert_eq!(result[0]["changed"], false);
    Ok(())
}

fn tokens(host: &Host) -> Result<Vec<Value>> {
    documents(&host.sh("kubeadm token list -o json")?)
}

fn documents(text: &str) -> Result<Vec<Value>> {
    Ok(serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>()?)
}
