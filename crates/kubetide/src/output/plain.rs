//! Events as lines, for logs and pipes.

use super::{Event, StepInfo};

/// A step that is quicker than this gets no second line to say that it has ended.
const NOTABLE_SECONDS: f64 = 3.0;

pub(super) fn line(event: &Event, is_verbose: bool) -> Option<String> {
    Some(match event {
        Event::Started(step) => label(step),
        Event::Waiting { step, reason, seconds } => {
            format!("{} ({seconds:.0} s): {reason}", label(step))
        }
        Event::Finished { step, seconds } if is_verbose || *seconds >= NOTABLE_SECONDS => {
            format!("{}: done in {seconds:.1} s", label(step))
        }
        Event::Failed { step, .. } => format!("{}: failed", label(step)),
        Event::Warning { text } => format!("warning: {text}"),
        Event::Error(problem) => format!("error: {problem}"),
        Event::Exit { is_refusal: true, .. } => "Nothing was changed.".into(),
        Event::Finished { .. } | Event::Exit { .. } => return None,
    })
}

pub(super) fn label(step: &StepInfo) -> String {
    let phase = step.phase.split('/').next().unwrap_or_default();
    format!("[{phase}] {}", step.text)
}
