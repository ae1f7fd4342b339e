//! One stream of events, shown live on a terminal, as plain lines, or as JSON. Progress goes to
//! stderr and results to stdout.

pub mod expiry;
pub mod findings;
mod plain;
pub mod report;
pub mod status;
pub mod structured;
mod tally;
mod terminal;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::pin::pin;
use std::time::{Duration, Instant};

use self::tally::Tally;
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::kube::NodeName;
use kubetide_core::{Problem, abridged, problem};
use serde::Serialize;
use tokio::time::timeout;

use crate::binary_name;

/// How often a wait repeats itself where every update takes a line.
const WAIT_REMINDER: Duration = Duration::from_secs(10);
/// Waits that are over sooner than this are not worth a line.
const WAIT_GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Style {
    /// Live on a terminal, else plain
    Auto,
    /// One line for each event
    Plain,
    /// One JSON object for each event
    Json,
    /// The same, for the apply that runs this command
    #[value(hide = true)]
    Apply,
}

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "camelCase")]
enum Event<'a> {
    Started(&'a StepInfo),
    Waiting {
        #[serde(flatten)]
        step: &'a StepInfo,
        reason: &'a str,
        seconds: f64,
    },
    Finished {
        #[serde(flatten)]
        step: &'a StepInfo,
        seconds: f64,
    },
    Failed {
        #[serde(flatten)]
        step: &'a StepInfo,
        seconds: f64,
    },
    Warning {
        text: &'a str,
    },
    Error(&'a Problem),
    Exit {
        code: u8,
        #[serde(skip)]
        is_refusal: bool,
        changed: bool,
    },
}

#[derive(Debug, Serialize)]
struct StepInfo {
    id: usize,
    kind: &'static str,
    phase: &'static str,
    text: String,
}

#[derive(Default)]
enum Sink {
    Terminal(terminal::Terminal),
    #[default]
    Plain,
    Json,
}

#[derive(Default)]
pub struct Progress {
    sink: Sink,
    /// Shows the end of every step, and the first reason of every wait.
    is_verbose: bool,
    is_under_apply: bool,
    steps_go_to_stdout: Cell<bool>,
    next_id: Cell<usize>,
    steps_under_way: Cell<usize>,
    warnings: RefCell<Vec<String>>,
    /// On how many hosts each warning has come up.
    hosts_warned: RefCell<BTreeMap<String, usize>>,
    tally: RefCell<Option<Tally>>,
}

impl Progress {
    pub fn new(style: Style, is_verbose: bool) -> Self {
        let is_live = !is_verbose
            && std::io::stderr().is_terminal()
            && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let sink = match style {
            Style::Auto if is_live => Sink::Terminal(terminal::Terminal::default()),
            Style::Auto | Style::Plain => Sink::Plain,
            Style::Json | Style::Apply => Sink::Json,
        };
        Self { sink, is_verbose, is_under_apply: style == Style::Apply, ..Self::default() }
    }

    /// For `init`, `join` and `reset`, whose phases kubeadm's callers follow on standard output.
    pub fn narrate_as_kubeadm(&self, format: report::Format) {
        self.steps_go_to_stdout.set(binary_name::is_kubeadm() && format == report::Format::Text);
    }

    /// Until [`Self::stop_counting`], steps are counted, and only those in trouble get a line.
    pub fn count_steps(&self, total: usize) {
        if !self.is_verbose && !matches!(self.sink, Sink::Json) {
            self.tally.replace(Some(Tally::new(total)));
        }
    }

    pub fn stop_counting(&self) {
        match (self.tally.take(), &self.sink) {
            (Some(tally), Sink::Terminal(terminal)) => terminal.end_count(&tally.line()),
            (Some(tally), _) => to_stderr(&format!("{}\n", tally.line())),
            (None, _) => {}
        }
    }

    /// Shows `work` as a step, from its start to its end.
    pub async fn step<T, E>(
        &self,
        kind: &'static str,
        phase: &'static str,
        text: String,
        work: impl AsyncFnOnce(&Activity<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let info = StepInfo { id: self.next_id.replace(self.next_id.get() + 1), kind, phase, text };
        let started = Instant::now();
        let next_line = Cell::new(if self.is_verbose { started } else { started + WAIT_GRACE });
        let activity = Activity { progress: self, info, started, next_line };
        self.emit(&Event::Started(&activity.info));
        self.steps_under_way.update(|count| count + 1);
        let result = work(&activity).await;
        self.steps_under_way.update(|count| count - 1);
        let (step, seconds) = (&activity.info, activity.seconds());
        self.emit(&if result.is_ok() {
            Event::Finished { step, seconds }
        } else {
            Event::Failed { step, seconds }
        });
        result
    }

    /// Looking is usually too quick for a line. It becomes a step once it has been silent for long,
    /// as when an API server has lost its quorum.
    pub async fn observation<T, E>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.step_if_silent(WAIT_REMINDER, Box::pin(work)).await
    }

    async fn step_if_silent<T, E>(
        &self,
        patience: Duration,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let (mut work, mut last_id) = (pin!(work), None);
        while self.steps_under_way.get() > 0 || last_id != Some(self.next_id.get()) {
            last_id = Some(self.next_id.get());
            if let Ok(result) = timeout(patience, &mut work).await {
                return result;
            }
        }
        let remind = async |activity: &Activity<'_>| loop {
            match timeout(WAIT_GRACE, &mut work).await {
                Ok(result) => return result,
                Err(_) => {
                    activity.waiting("a server is slow to answer; kubetide doctor says which")
                }
            }
        };
        self.step("observe", "check", "look at this host and the cluster".into(), remind).await
    }

    /// Each round plans its warnings again; the user reads them once.
    pub fn warn(&self, text: &str) {
        if !self.warnings.borrow().iter().any(|seen| seen == text) {
            self.warnings.borrow_mut().push(text.to_owned());
            self.emit(&Event::Warning { text });
        }
    }

    /// What many hosts have in common is shown for a few. The result's JSON has all.
    pub fn warn_of(&self, host: &NodeName, text: &str) {
        const SHOWN: usize = 5;
        let line = format!("{host}: {text}");
        if self.warnings.borrow().contains(&line) {
            return;
        }
        let hosts = *self
            .hosts_warned
            .borrow_mut()
            .entry(text.into())
            .and_modify(|it| *it += 1)
            .or_insert(1);
        if hosts <= SHOWN || self.is_verbose || matches!(self.sink, Sink::Json) {
            return self.warn(&line);
        }
        self.warnings.borrow_mut().push(line);
        if hosts == SHOWN + 1 {
            self.emit(&Event::Warning { text: &format!("more hosts, which -v 1 names: {text}") });
        }
    }

    /// A warning for whoever typed the command. apply has already checked the file that it passes,
    /// and plans the next commands itself.
    pub fn advise(&self, text: &str) {
        if !self.is_under_apply {
            self.warn(text);
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        self.warnings.borrow().clone()
    }

    pub fn fail(&self, failure: &Failure) {
        self.stop_counting();
        let problems = match self.sink {
            Sink::Json => failure.problems.clone(),
            Sink::Terminal(_) | Sink::Plain => abridged(&failure.problems),
        };
        problems.iter().for_each(|problem| self.emit(&Event::Error(problem)));
        let Failure { exit, changed, .. } = *failure;
        let code = binary_name::exit_code(exit);
        self.emit(&Event::Exit { code, is_refusal: exit == Exit::Refused, changed });
    }

    fn emit(&self, event: &Event) {
        if let Some(tally) = self.tally.borrow_mut().as_mut() {
            let is_notable = tally.count(event);
            if let Sink::Terminal(terminal) = &self.sink {
                return terminal.show_counted(event, &tally.line());
            }
            let lines = plain::line(event, false)
                .filter(|_| is_notable)
                .into_iter()
                .chain(tally.line_if_due());
            return lines.for_each(|line| to_stderr(&format!("{line}\n")));
        }
        let is_narration = self.steps_go_to_stdout.get() && matches!(event, Event::Started(_));
        match &self.sink {
            Sink::Terminal(terminal) if !is_narration || std::io::stdout().is_terminal() => {
                terminal.show(event);
            }
            Sink::Terminal(_) | Sink::Plain => match plain::line(event, self.is_verbose) {
                Some(line) if is_narration => drop(print(&line)),
                Some(line) => to_stderr(&format!("{line}\n")),
                None => {}
            },
            Sink::Json => to_stderr(&format!("{}\n", serde_json::json!(event))),
        }
    }
}

/// A step that is under way.
pub struct Activity<'a> {
    pub progress: &'a Progress,
    info: StepInfo,
    started: Instant,
    next_line: Cell<Instant>,
}

impl Activity<'_> {
    pub fn waiting(&self, reason: &str) {
        let now = Instant::now();
        if matches!(self.progress.sink, Sink::Terminal(_)) || now >= self.next_line.get() {
            self.next_line.set(now + WAIT_REMINDER);
            let (step, seconds) = (&self.info, self.seconds());
            self.progress.emit(&Event::Waiting { step, reason, seconds });
        }
    }

    fn seconds(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1000.0
    }
}

/// A reader that has gone away must not stop an operation half way, so errors are dropped.
pub fn to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(binary_name::in_commands(text).as_bytes());
}

/// Lines for a person, in which there may be commands to run.
pub fn print(text: &str) -> Result<(), Failure> {
    print_data(&format!("{}\n", binary_name::in_commands(text.trim_end_matches('\n'))))
}

/// A result that could not be delivered is a failure, unless its reader chose to stop reading.
pub fn print_data(text: &str) -> Result<(), Failure> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(problem!(Io, "cannot write the result: {error}").into())
        }
        _ => Ok(()),
    }
}

/// A file as the result. Unlike text, a part of it is worth nothing to a reader that stops.
pub fn send(path: &Path) -> Result<(), Problem> {
    let mut stdout = std::io::stdout().lock();
    let sent = File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut stdout));
    sent.and_then(|_| stdout.flush())
        .map_err(|error| problem!(Io, "cannot write to standard output: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_long_and_silent_observation_becomes_a_step() -> Result<(), ()> {
        const PATIENCE: Duration = Duration::from_millis(1);
        let progress = Progress::default();
        let pause = async || {
            tokio::time::sleep(20 * PATIENCE).await;
            Ok::<_, ()>(())
        };
        progress.step_if_silent(PATIENCE, async { Ok::<_, ()>(()) }).await?;
        assert_eq!(progress.next_id.get(), 0);

        let own_step = progress.step("check-node", "remove", "ask".into(), async |_| pause().await);
        progress.step_if_silent(PATIENCE, own_step).await?;
        assert_eq!(progress.next_id.get(), 1);

        let until_shown = async {
            while progress.steps_under_way.get() == 0 {
                pause().await?;
            }
            Ok::<_, ()>(())
        };
        progress.step_if_silent(PATIENCE, until_shown).await?;
        assert_eq!(progress.next_id.get(), 2);
        Ok(())
    }
}
