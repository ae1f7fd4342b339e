//! When each control plane's etcd member was down, as seen from its own host.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{Host, Running};

/// Logs each change of state, with the time in microseconds. It forks nothing, to stay light.
const WATCH: &str = r#"exec 4<> <(:) >/root/etcd-states
while :; do
    state=stopped
    if exec 3<>/dev/tcp/127.0.0.1/2381; then
        state=running
        printf 'GET /health?exclude=NOSPACE HTTP/1.0\r\n\r\n' >&3
        read -rt 0.5 -u 3 reply && [[ $reply = *200* ]] && state=serving
        exec 3>&-
    fi 2>/dev/null
    [[ $state = "$last" ]] || echo "${EPOCHREALTIME/./} $state"
    last=$state
    read -rt 0.1 -u 4
done"#;

/// Lab hosts share a clock, so times of different hosts compare.
#[derive(Clone, Debug)]
pub struct Outage {
    pub host: String,
    pub stopped: Duration,
    /// Unset while it is still stopped.
    pub started: Option<Duration>,
    pub serving: Option<Duration>,
}

pub struct OutageWatch<'a>(Vec<(&'a Host, Running)>);

impl<'a> OutageWatch<'a> {
    pub fn start(hosts: &[&'a Host]) -> Result<Self> {
        let start = |host: &&'a Host| Ok((*host, host.spawn(["bash", "-c", WATCH])?));
        hosts.iter().map(start).collect::<Result<_>>().map(Self)
    }

    /// In the order of their starts. Fails if two members were stopped at once.
    pub fn finish(self) -> Result<Vec<Outage>> {
        let mut all = Vec::new();
        for (host, watch) in self.0 {
            watch.kill()?;
            let log = host.read("/root/etcd-states")?;
            ensure!(!log.is_empty(), "etcd on {} was not watched", host.name());
            let mut own: Vec<Outage> = Vec::new();
            for line in log.lines() {
                let (time, state) = line.split_once(' ').context("a line has no state")?;
                let time = Duration::from_micros(time.parse()?);
                if state == "stopped" {
                    own.push(Outage {
                        host: host.name().into(),
                        stopped: time,
                        started: None,
                        serving: None,
                    });
                } else if let Some(outage) = own.last_mut() {
                    outage.started.get_or_insert(time);
                    outage.serving = outage.serving.or((state == "serving").then_some(time));
                }
            }
            all.extend(own);
        }
        all.sort_by_key(|outage| outage.stopped);
        for pair in all.windows(2) {
            let is_apart = pair[0].started.is_some_and(|started| started < pair[1].stopped);
            ensure!(is_apart, "two members were down at once: {pair:?}");
        }
        Ok(all)
    }
}

impl Outage {
    /// From its stop until it served again.
    pub fn length(&self) -> Option<Duration> {
        Some(self.serving? - self.stopped)
    }
}
