//! Many configs through the phases that need no cluster, with two releases of kubeadm and with kubetide.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use kubetide_lab::{DEFAULT_RELEASE, EARLIER_RELEASE, Host, Release, drop_in};

use super::differences::{ABSENT, Deliberate, Judge};
use super::portrait::{self, Portrait};
use super::samples::{self, Sample};
use super::transcript::Transcript;
use crate::scenario;

/// docs/kubeadm.md gives the reasons.
const DELIBERATE: &[Deliberate] = &[
    ("X509v3 Subject Key Identifier", ABSENT, ""),
    ("/etc/kubernetes mode", "d 700 root:root", "d 755 root:root"),
    ("kube-controller-manager.yaml.spec.colour", ABSENT, "blue"),
    ("resources.limits.cpu", "500m", "0.5"),
    ("startupProbe.failureThreshold", "24", "42"),
    ("init-defaults: ClusterConfiguration.kubernetesVersion", "1.34.0", "v1.34.3"),
];
/// kubeadm gives every token a `ttl`, and then refuses its `expires`.
const ONLY_KUBETIDE_TAKES: &str = "token-expiry.yaml";
/// The end of a trait's name, and a value that says the same as none.
const MEANINGLESS: [(&str, &str); 4] = [
    ("creationTimestamp", "null"),
    ("preferences", "{}"),
    ("resources", "{}"),
    ("readOnly", "false"),
];

/// The kubelet starts nothing, and a version label's lookup fails before it sends anything.
const QUIET_HOST: &str = r"
    printf '[Service]\nExecStart=\nExecStart=/usr/bin/sleep infinity\n' \
        >/etc/systemd/system/kubelet.service.d/99-idle.conf
    systemctl daemon-reload
    systemctl restart kubelet
    echo 'hosts: files' >/etc/nsswitch.conf";
/// The two tools number them differently. This way kubeadm also shows that it accepts kubetide's.
const MAKE_ACCOUNTS: &str = "
    kubetide init phase certs ca
    kubetide init phase kubeconfig scheduler
    kubetide init phase control-plane scheduler --feature-gates=RootlessControlPlane=true";
/// No unit changes between configs, and a reload costs more than a phase.
const SYSTEMCTL_WITHOUT_RELOAD: &str =
    "#!/bin/sh\n[ \"$1\" = daemon-reload ] || exec /usr/bin/systemctl \"$@\"\n";
/// Where the configs put certificates and etcd's data, if not in the usual place.
const OTHER_DIRS: &str = "/srv/* /var/lib/minikube";
const VALIDATE: &str = "config validate";
const KEY_PHASES: [&str; 2] = ["init phase certs all", "init phase kubeconfig all"];
const FILE_PHASES: [&str; 3] =
    ["init phase control-plane all", "init phase etcd local", "init phase kubelet-start"];
/// They change nothing, so they run beside the others.
const PRINTING_COMMANDS: [&str; 3] = [
    "init phase addon coredns --print-manifest",
    "init phase addon kube-proxy --print-manifest",
    "config images list",
];

#[test]
#[ignore = "needs the lab"]
fn verdicts_files_and_manifests_differ_only_on_purpose() -> Result<()> {
    scenario("same-configs", |lab| {
        let host = lab.host("cp1", 11)?;
        prepare(&host)?;
        let mut comparison = Comparison { host, judge: Judge::new(DELIBERATE), report: "".into() };
        match env::var_os("KUBETIDE_LAB_CONFIGS").map(PathBuf::from) {
            Some(directory) => comparison.of_other_configs(&directory)?,
            None => comparison.of_own_configs()?,
        }
        ensure!(comparison.report.is_empty(), "\n{}", comparison.report);
        Ok(())
    })
}

fn prepare(host: &Host) -> Result<()> {
    host.sh(QUIET_HOST)?;
    host.sh(MAKE_ACCOUNTS)?;
    host.write("/usr/local/bin/systemctl", SYSTEMCTL_WITHOUT_RELOAD, 0o755)?;
    // Validation wants it to exist, and does not read it.
    host.write("/root/discovery.conf", "", 0o600)?;
    let earlier = fs::read(Release::build(EARLIER_RELEASE)?.kubeadm())?;
    host.write(&kubeadm(EARLIER_RELEASE), earlier, 0o755)?;
    for patch in samples::files_under(&Path::new(samples::OWN).join("patches"))? {
        let path = format!("/root/{}", patch.strip_prefix(samples::OWN)?.display());
        host.write(&path, fs::read(patch)?, 0o644)?;
    }
    Ok(())
}

fn kubeadm(version: &str) -> String {
    match version {
        DEFAULT_RELEASE => "/usr/bin/kubeadm".into(),
        _ => format!("/opt/k8s/{version}/kubeadm"),
    }
}

struct Comparison {
    host: Host,
    judge: Judge,
    report: String,
}

impl Comparison {
    fn of_own_configs(&mut self) -> Result<()> {
        for sample in Sample::all_in(Path::new(samples::OWN))? {
            for version in [DEFAULT_RELEASE, EARLIER_RELEASE] {
                let title = format!("{} with {version}", sample.name);
                let sample = sample.for_release(version);
                let [theirs, ours] = self.both(version, &script(&sample), &sample.text)?;
                // Two tools that fail alike would otherwise hide a mistake in the file.
                if theirs.all("failed").next().is_none() != sample.is_meant_to_be_valid(version) {
                    let failures = failures("kubeadm", &theirs);
                    self.note(&title, &format!("not the verdict that was meant\n{failures}"));
                }
                match sample.name.ends_with(ONLY_KUBETIDE_TAKES) && !drop_in::is_real_kubeadm() {
                    true => self.note(&title, ours.get("failed", VALIDATE).unwrap_or_default()),
                    false => self.compare(&title, &theirs, &ours),
                }
            }
        }
        let defaults = r#"for kind in init join reset upgrade; do
            step "config print $kind-defaults" $tool config print $kind-defaults || true
        done"#;
        let [theirs, ours] = self.both(DEFAULT_RELEASE, defaults, "")?;
        self.note("defaults", &failures("kubeadm", &theirs));
        self.compare("defaults", &theirs, &ours);
        let unseen = self.judge.unseen();
        if !unseen.is_empty() && !drop_in::is_real_kubeadm() {
            self.note("listed, but not seen", &format!("{unseen:?}\n"));
        }
        Ok(())
    }

    fn of_other_configs(&mut self, directory: &Path) -> Result<()> {
        for sample in Sample::all_in(directory)? {
            let version =
                if sample.names_minor("1.33") { EARLIER_RELEASE } else { DEFAULT_RELEASE };
            // kubetide takes the images of the config's own release, and writes a subnet in short.
            let minor = version.rsplit_once('.').map_or(version, |(minor, _)| minor);
            let text = sample.text.replace(
                &format!("kubernetesVersion: v{minor}.0"),
                &format!("kubernetesVersion: v{version}"),
            );
            let [theirs, ours] =
                self.both(version, &script(&sample), &text.replace(":0::/", "::/"))?;
            let only_kubetide_supports_it =
                sample.names_minor("1.32") && theirs.get("failed", VALIDATE).is_some();
            if !only_kubetide_supports_it {
                self.compare(&sample.name, &theirs, &ours);
            }
        }
        Ok(())
    }

    /// Runs a script with kubeadm as `$tool`, and then with kubetide.
    fn both(&self, version: &str, script: &str, stdin: &str) -> Result<[Transcript; 2]> {
        let theirs = kubeadm(version);
        let run = |tool: &str| {
            Transcript::of(&self.host, &format!("tool={tool}\nkubeadm={theirs}\n{script}"), stdin)
        };
        let ours = if drop_in::is_real_kubeadm() { &theirs } else { "/usr/bin/kubetide" };
        Ok([run(&theirs)?, run(ours)?])
    }

    fn compare(&mut self, title: &str, theirs: &Transcript, ours: &Transcript) {
        let found = match (portrait_of(theirs), portrait_of(ours)) {
            (Ok(mut left), Ok(mut right)) => {
                print!("{title}: {} traits\n{}", left.len(), failures("kubeadm", theirs));
                let failed = |by: &Transcript| -> Vec<String> {
                    by.all("failed").map(|(step, _)| step.into()).collect()
                };
                let fail_alike = failed(theirs) == failed(ours);
                if !fail_alike {
                    // What a failed step did not make would bury the rest.
                    left.retain(|name, _| right.contains_key(name));
                    right.retain(|name, _| left.contains_key(name));
                }
                let mut found = self.judge.unexpected(&left, &right);
                if !fail_alike && !found.is_empty() {
                    found += &(failures("kubeadm", theirs) + &failures("kubetide", ours));
                }
                found
            }
            (Err(error), _) => format!("cannot read what kubeadm made: {error:#}\n"),
            (_, Err(error)) => format!("cannot read what kubetide made: {error:#}\n"),
        };
        self.note(title, &found);
    }

    fn note(&mut self, title: &str, found: &str) {
        if !found.is_empty() {
            self.report += &format!("=== {title}\n{found}");
        }
    }
}

/// Reads the config on standard input, and prints all that `$tool` makes of it.
fn script(sample: &Sample) -> String {
    let mut script = format!(
        "config=/root/config.yaml
        cat >$config
        step '{VALIDATE}' $tool {VALIDATE} --config $config || exit 0\n"
    );
    if sample.is_v1beta3() {
        // Only kubeadm fills in defaults, so it has the last word on both results.
        script += "step migration $tool config migrate --old-config $config --new-config /root/new || true
            step 'config migrate' $kubeadm config migrate --old-config /root/new || true\n";
    }
    if !sample.is_for_init() {
        return script;
    }
    let steps = |commands: &[&str]| -> String {
        let step = |command| format!("step '{command}' $tool {command} --config $config || true\n");
        commands.iter().map(step).collect()
    };
    let keys = if sample.wants_certificates() { steps(&KEY_PHASES) } else { String::new() };
    let (files, printing) = (steps(&FILE_PHASES), steps(&PRINTING_COMMANDS));
    format!(
        "{script}
        rm -rf /etc/kubernetes /var/lib/{{kubelet,kubetide,etcd}} {OTHER_DIRS}
        mkdir /var/lib/minikube
        ({printing}) >/run/printed &
        printer=$!
        {keys}{files}
        print_files {OTHER_DIRS}
        wait $printer
        cat /run/printed"
    )
}

fn portrait_of(transcript: &Transcript) -> Result<Portrait> {
    let mut portrait = portrait::of_printed_files(transcript)?;
    for (step, stdout) in transcript.all("stdout") {
        let succeeded = transcript.get("succeeded", step).is_some();
        portrait.insert(step.into(), if succeeded { "succeeds" } else { "fails" }.into());
        let printed = match step {
            _ if !succeeded => continue,
            "config images list" => Portrait::from([("lines".into(), stdout.into())]),
            _ if step.ends_with("--print-manifest") => portrait::of_manifest(stdout)?,
            _ if step.ends_with("-defaults") || step.ends_with("migrate") => {
                portrait::of_config(stdout)?
            }
            _ => continue,
        };
        portrait
            .extend(printed.into_iter().map(|(name, value)| (format!("{step}: {name}"), value)));
    }
    portrait.retain(|name, value| {
        // kubeadm adds the hash only to the object that it creates.
        !name.ends_with("component-config.hash")
            && !MEANINGLESS.iter().any(|(end, empty)| name.ends_with(end) && value == empty)
    });
    Ok(portrait)
}

fn failures(tool: &str, transcript: &Transcript) -> String {
    let failure = |(step, stderr): (&str, &str)| format!("{tool} {step}: {}\n", stderr.trim());
    transcript.all("failed").map(failure).collect()
}
