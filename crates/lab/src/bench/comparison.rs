//! The same work by kubetide and by kubeadm.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::{runs, summarise};
use crate::cluster::Tool;

#[derive(Default)]
pub(super) struct Comparison {
    /// For each kind of work, kubetide's runs and then kubeadm's.
    times: BTreeMap<&'static str, [Vec<Duration>; 2]>,
    floors: BTreeMap<&'static str, Vec<Duration>>,
    peaks_in_kb: BTreeMap<&'static str, [u64; 2]>,
}

const TOOLS: [Tool; 2] = [Tool::Kubetide, Tool::Kubeadm];

impl Comparison {
    /// The tools take turns, so that a slow spell of the machine falls on both.
    pub fn of(mut measure: impl FnMut(Tool, &mut Self) -> Result<()>) -> Result<()> {
        let mut results = Self::default();
        for _ in 0..runs()? {
            TOOLS.into_iter().try_for_each(|tool| measure(tool, &mut results))?;
        }
        results.print();
        Ok(())
    }

    pub fn add_time(&mut self, work: &'static str, tool: Tool, took: Duration) {
        println!("  {} {work}: {took:.1?}", tool.program());
        self.times.entry(work).or_default()[column(tool)].push(took);
    }

    pub fn add_floor(&mut self, work: &'static str, floor: Option<Duration>) {
        floor.into_iter().for_each(|it| self.floors.entry(work).or_default().push(it));
    }

    pub fn add_peak(&mut self, work: &'static str, tool: Tool, kilobytes: u64) {
        let peak = &mut self.peaks_in_kb.entry(work).or_default()[column(tool)];
        *peak = kilobytes.max(*peak);
    }

    fn print(self) {
        for (work, times) in self.times {
            let [ours, theirs] = TOOLS.map(|tool| {
                summarise(&format!("{} {work}", tool.program()), times[column(tool)].clone())
            });
            println!("kubetide takes {:.2} of kubeadm's time", ours.div_duration_f64(theirs));
            if let Some(floors) = self.floors.get(work) {
                let floor = summarise("of which it waits for other programs", floors.clone());
                println!("which is {:.2} of kubeadm's time", floor.div_duration_f64(theirs));
            }
            if let Some([ours, theirs]) = self.peaks_in_kb.get(work) {
                println!("and at most {} MB of memory, against {} MB", ours / 1000, theirs / 1000);
            }
        }
    }
}

fn column(tool: Tool) -> usize {
    usize::from(tool == Tool::Kubeadm)
}
