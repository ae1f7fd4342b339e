//! A set of hosts on one network.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::build::Emulator;
use crate::command::{DEADLINE, capture};
use crate::disk::{Disk, Machine, Spec};
use crate::sweep::{self, KEPT, OWNER};
use crate::{Host, Output, Release, Runtime, evidence, home, network, tools};

pub(crate) const SUCCESSFUL_COMMANDS: &str = "successful-commands";

/// Hosts on one network. Unless it is kept, it ends with this value or with this process.
pub struct Lab {
    directory: PathBuf,
    owner: Option<Owner>,
}

struct Owner {
    _lock: File,
    reaper: Child,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.reaper.kill().is_ok() {
            self.reaper.wait().ok();
        }
    }
}

impl Lab {
    /// Makes an empty lab. Tests use [`crate::scenario`], which also saves the logs of a failure.
    pub fn new(name: &str) -> Result<Self> {
        let directory = dir_of(name)?;
        tools::install(tools::FOR_HOSTS)?;
        let labs = sweep::lock_labs()?;
        sweep::sweep()?;
        ensure!(!directory.exists(), "the lab {name} exists; `cargo xtask lab --name {name} down`");
        fs::create_dir(&directory)?;
        let lock = home::lock(&directory.join(OWNER))?;
        File::create(directory.join(SUCCESSFUL_COMMANDS))?;
        let mut reaper = Command::new(home::lab_program()?);
        // In a process group of its own, where Ctrl-C does not reach it.
        reaper.args(["inside", "reap"]).arg(&directory).process_group(0);
        reaper.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let reaper = reaper.spawn().context("cannot start the lab's reaper")?;
        drop(labs);
        let lab = Self { directory, owner: Some(Owner { _lock: lock, reaper }) };
        network::ensure_fabric(&lab.directory)?;
        Ok(lab)
    }

    /// Finds a lab that is up, without becoming its owner.
    pub fn open(name: &str) -> Result<Option<Self>> {
        let directory = dir_of(name)?;
        Ok(directory.exists().then_some(Self { directory, owner: None }))
    }

    /// Takes down every lab whose owner has died. [`Lab::new`] does this too.
    pub fn sweep() -> Result<()> {
        home::require_root()?;
        let _labs = sweep::lock_labs()?;
        sweep::sweep()
    }

    pub(crate) fn fabric(&self) -> String {
        network::fabric(&self.directory)
    }

    pub fn name(&self) -> String {
        home::file_name(&self.directory)
    }

    /// Leaves the lab up until `lab --name NAME down`.
    pub fn keep(&self) -> Result<()> {
        home::write(&self.directory.join(KEPT), "")
    }

    /// Makes room for hosts 21x, 22x and 23x, which are at 198.18.1.21x, 198.18.2.22x and 198.18.3.23x.
    pub fn add_subnets(&self) -> Result<()> {
        network::add_subnets(&self.directory)
    }

    /// Creates and boots a host at 198.18.0.`number`.
    pub fn host(&self, name: &str, number: u8) -> Result<Host> {
        self.hosts([(name, number)]).map(|[host]| host)
    }

    /// Creates and boots several hosts at once.
    pub fn hosts<const N: usize>(&self, hosts: [(&str, u8); N]) -> Result<[Host; N]> {
        let booted = self.hosts_with(&Release::standard()?, &hosts)?;
        booted.try_into().ok().context("a host is missing")
    }

    /// Creates and boots any number of hosts with the given release.
    pub fn hosts_with(&self, release: &Release, hosts: &[(&str, u8)]) -> Result<Vec<Host>> {
        self.start(release, &Machine::Namespaces, hosts)
    }

    /// Creates and boots a host whose disk can be filled.
    pub fn host_with_small_disk(&self, name: &str, number: u8) -> Result<Host> {
        let hosts = self.start(&Release::standard()?, &Machine::SmallDisk, &[(name, number)]);
        hosts?.pop().context("the host is missing")
    }

    /// Creates and boots a host with a kernel of its own. It is emulated, and so is slow.
    pub fn guest(&self, name: &str, number: u8) -> Result<Host> {
        let guests = self.guests_with(&Release::standard()?, &[(name, number)]);
        guests?.pop().context("the guest is missing")
    }

    pub fn guests_with(&self, release: &Release, hosts: &[(&str, u8)]) -> Result<Vec<Host>> {
        self.start(release, &Machine::Guest(Emulator::build()?), hosts)
    }

    fn start(
        &self,
        release: &Release,
        machine: &Machine,
        hosts: &[(&str, u8)],
    ) -> Result<Vec<Host>> {
        let spec = |number| Spec { number, release: release.clone(), machine: machine.clone() };
        let hosts =
            self.claim(hosts.iter().map(|&(name, number)| (name, spec(number))).collect())?;
        let start = |host: &Host| {
            host.disk.fill(&host.spec)?;
            host.boot()?;
            // Only containerd's store comes filled from the cache.
            if host.runtime() == Runtime::CriO { host.import_images(release) } else { Ok(()) }
        };
        thread::scope(|threads| {
            let boots: Vec<_> = hosts.iter().map(|host| threads.spawn(|| start(host))).collect();
            boots.into_iter().try_for_each(|boot| boot.join().ok().context("a boot panicked")?)
        })?;
        Ok(hosts)
    }

    fn claim(&self, hosts: Vec<(&str, Spec)>) -> Result<Vec<Host>> {
        let _labs = sweep::lock_labs()?;
        let mut all = self.all_hosts()?;
        let existing = all.len();
        for (name, spec) in hosts {
            let number = spec.number;
            home::check_name("host", name, 63)?;
            ensure!((2..=254).contains(&number), "{name}: a host's number is from 2 to 254");
            for other in &all {
                ensure!(other.name() != name, "there is already a host {name}");
                ensure!(other.spec.number != number, "{} has the number {number}", other.name());
            }
            all.push(Host::new(Disk::of(&self.directory, name), spec)?);
        }
        network::ensure_fabric(&self.directory)?;
        let new = all.split_off(existing);
        new.iter().try_for_each(|host| host.disk.claim(&host.spec))?;
        Ok(new)
    }

    /// Every host, running or not.
    pub fn all_hosts(&self) -> Result<Vec<Host>> {
        let host = |disk: Disk| disk.spec().and_then(|spec| Host::new(disk, spec));
        Disk::all_of(&self.directory).into_iter().map(host).collect()
    }

    /// A host that was made earlier.
    pub fn find(&self, name: &str) -> Result<Host> {
        let found = self.all_hosts()?.into_iter().find(|host| host.name() == name);
        found.with_context(|| format!("the lab {} has no host {name}", self.name()))
    }

    /// Runs a command on this machine's files but the lab's network, as an operator's laptop.
    pub fn outside(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Output> {
        let mut command = self.outside_command(argv);
        let captured = capture(&mut command, b"", DEADLINE);
        Ok(captured.with_context(|| format!("{command:?}"))?.0)
    }

    /// As [`Lab::outside`], for the caller to run. It has no deadline, and ends with the lab.
    pub fn outside_command(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = network::within(&network::fabric(&self.directory));
        command.args(argv).env_remove("KUBECONFIG");
        command
    }

    /// Runs `work` in a thread that is on the lab's network, as are the programs that it starts.
    pub fn on_network(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        network::spawn_within(network::fabric(&self.directory), work);
        Ok(())
    }

    /// The kubetide commands that [`Host::run`] has seen exit 0, one on each line.
    pub fn successful_commands(&self) -> Result<String> {
        home::read(&self.directory.join(SUCCESSFUL_COMMANDS))
    }

    /// Saves every host's logs, and gives their directory.
    pub fn save_logs(&self) -> Result<PathBuf> {
        evidence::save(&self.directory)
    }

    pub(crate) fn failure_note(&self) -> String {
        match self.save_logs() {
            Ok(logs) => {
                format!("{} failed; the hosts' logs are in {}", self.name(), logs.display())
            }
            Err(error) => format!("{} failed, and its logs were not saved: {error:#}", self.name()),
        }
    }

    /// Removes every host and the network, even if the lab was kept.
    pub fn down(mut self) -> Result<()> {
        self.take_down()
    }

    /// What dropping does, with its error.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        if self.owner.is_none() || self.directory.join(KEPT).exists() {
            return Ok(());
        }
        self.take_down()
    }

    fn take_down(&mut self) -> Result<()> {
        let _labs = sweep::lock_labs()?;
        let _owner = self.owner.take();
        sweep::take_down(&self.directory)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.failure_note());
        }
        if let Err(error) = self.release() {
            eprintln!("lab: cannot take {} down: {error:#}", self.name());
        }
    }
}

fn dir_of(name: &str) -> Result<PathBuf> {
    home::require_root()?;
    home::check_name("lab", name, 100)?;
    Ok(home::directory("labs")?.join(name))
}
