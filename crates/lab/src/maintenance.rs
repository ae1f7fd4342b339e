//! The timer of `maintain`, and what its backups and metrics go to.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use anyhow::Result;
use serde_json::json;

use crate::cluster::TIMEOUT;
use crate::{Host, Lab, extras, wait_for};

/// Without this file, a lab host's timer runs nothing.
pub(crate) const RELEASED: &str = "/etc/lab-runs-maintain";
pub const S3: &str = "198.18.0.2:8333";
/// On the workstation: the key of the bucket `ops`, and the age key of its backups.
pub const CREDENTIALS: &str = "/root/s3-credentials";
pub const IDENTITY: &str = "/root/age.key";
/// Reads from that bucket.
pub const CURL: &str = "curl -sSf --aws-sigv4 aws:amz:us-east-1:s3 -u lab:lab-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD";

/// Lets the timer run, and every ten seconds.
pub fn release_timer(host: &Host) -> Result<()> {
    let faster = "[Timer]\nOnActiveSec=1s\nOnUnitInactiveSec=10s\nAccuracySec=1s\n";
    host.write("/etc/systemd/system/kubetide-maintain.timer.d/lab.conf", faster, 0o644)?;
    host.sh(&format!(
        "touch {RELEASED}; systemctl daemon-reload; systemctl restart kubetide-maintain.timer"
    ))
    .map(drop)
}

/// Also waits for a run that has begun.
pub fn hold_timer(host: &Host) -> Result<()> {
    host.sh(&format!("rm {RELEASED}; while [[ $(systemctl is-active kubetide-maintain) = activating ]]; do sleep 0.2; done")).map(drop)
}

pub fn install_stock_tools(host: &Host) -> Result<()> {
    let tools = [("age", "usr/bin/age"), ("age", "usr/bin/age-keygen"), ("zstd", "usr/bin/zstd")];
    tools
        .into_iter()
        .try_for_each(|(package, program)| extras::install_from_debian(host, package, program))
}

/// Starts SeaweedFS, and returns the `backup` field for it.
pub fn start_bucket(workstation: &Host) -> Result<String> {
    extras::install_from_conda(workstation, "seaweedfs", "weed")?;
    install_stock_tools(workstation)?;
    let key = json!({"accessKey": "lab", "secretKey": "lab-secret"});
    let users = json!({"identities": [{"name": "lab", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}]});
    workstation.write("/root/s3.json", users.to_string(), 0o600)?;
    workstation.write(
        CREDENTIALS,
        "[default]\naws_access_key_id = lab\naws_secret_access_key = lab-secret\n",
        0o600,
    )?;
    workstation.sh(
        "mkdir -p /var/weed; systemd-run -q --collect -u s3 /usr/local/bin/weed server -dir=/var/weed -ip=198.18.0.2 \
         -master.volumeSizeLimitMB=64 -volume.max=50 -s3 -s3.config=/root/s3.json",
    )?;
    let probe = format!(
        "{CURL} -m 5 -XPUT http://{S3}/ops || true; {CURL} -m 5 -XPUT -d x http://{S3}/ops/probe"
    );
    wait_for("the S3 server", TIMEOUT, || workstation.sh(&probe).map(Some))?;
    let recipient = workstation
        .sh(&format!("age-keygen -o {IDENTITY} 2>/dev/null; age-keygen -y {IDENTITY}"))?;
    Ok(format!(
        "backup: {{to: 's3://ops/prod', endpoint: 'http://{S3}', credentialsFile: {CREDENTIALS}, keep: 2, recipients: [{}]}}\n",
        recipient.trim()
    ))
}

/// Stands in front of the S3 server, and breaks off whatever is longer than a request without a
/// body. Returns its address.
pub fn start_cutting_proxy(lab: &Lab) -> Result<&'static str> {
    const ADDRESS: &str = "198.18.0.1:8333";
    let relay = |client: TcpStream| {
        let server = TcpStream::connect(S3)?;
        thread::scope(|threads| {
            threads.spawn(|| io::copy(&mut &server, &mut &client));
            let _ = io::copy(&mut (&client).take(20_000), &mut &server);
            let _ = server.shutdown(Shutdown::Both);
            client.shutdown(Shutdown::Both)
        })
    };
    lab.on_network(move || {
        TcpListener::bind(ADDRESS)?
            .incoming()
            .flatten()
            .for_each(|client| drop(thread::spawn(move || relay(client))));
        Ok(())
    })?;
    Ok(ADDRESS)
}

/// Scrapes a host from the workstation, and has promtool check that the shipped rule fires for
/// these metrics, or that it does not.
pub fn assert_alert(workstation: &Host, host: &Host, duty: &str, fires: bool) -> Result<()> {
    if workstation.sh("command -v promtool").is_err() {
        extras::install_from_debian(workstation, "promtool", "usr/bin/promtool")?;
    }
    workstation.write(
        "/root/alerts.yaml",
        include_str!("../../../packaging/alerts.yaml"),
        0o644,
    )?;
    let page = workstation.sh(&format!(
        "curl -sSf http://{}:10281/metrics | tee /root/page; promtool check metrics </root/page",
        host.address()
    ))?;
    let samples =
        page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
    let series = Vec::from_iter(
        samples.map(|(series, value)| json!({"series": series, "values": format!("{value}x10")})),
    );
    let query = format!(
        r#"count(ALERTS{{alertname="KubetideDutyFailed", alertstate="firing", duty="{duty}"}})"#
    );
    let expected = Vec::from_iter(fires.then(|| json!({"labels": "{}", "value": 1})));
    let case = json!({"interval": "1m", "input_series": series, "promql_expr_test": [{"expr": query, "eval_time": "8m", "exp_samples": expected}]});
    workstation.write(
        "/root/alerts-test.yaml",
        json!({"rule_files": ["alerts.yaml"], "tests": [case]}).to_string(),
        0o644,
    )?;
    workstation.sh("promtool test rules /root/alerts-test.yaml").map(drop)
}

/// Fills etcd with history, which a compaction frees, or with keys that stay.
pub fn fill_etcd(host: &Host, is_live: bool) -> Result<()> {
    // Large values leave gaps between them, which a defragmentation would free.
    let key = if is_live { "/lab/$RANDOM$RANDOM" } else { "/lab/one" };
    let rounds = if is_live { 3 } else { 1 };
    host.sh(&format!(
        r"for round in $(seq {rounds}); do
            ((round == 1)) || {{ {ETCDCTL} defrag --cluster; {ETCDCTL} alarm disarm; }}
            while head -c $((1000 / round ** 2))K /dev/zero | tr '\0' x | {ETCDCTL} put {key} >/dev/null; do :; done
            {ETCDCTL} alarm list | grep NOSPACE
        done"
    ))
    .map(drop)
}

pub const ETCDCTL: &str = "etcdctl --cacert /etc/kubernetes/pki/etcd/ca.crt --cert /etc/kubernetes/pki/etcd/healthcheck-client.crt \
                           --key /etc/kubernetes/pki/etcd/healthcheck-client.key --endpoints https://127.0.0.1:2379";
