//! Running one of kubetide's own commands for the workstation.

use std::path::Path;
use std::process::{Output, Stdio};

use kubetide_core::engine::{Exit, Failure};
use kubetide_core::{Problem, Secret, problem};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::fleet::protocol::Leftovers;
use crate::output::{self, Progress};

/// Its result may hold a token, so only the leftovers are passed on.
pub async fn run(
    program: &Path,
    args: &[String],
    input: &Secret,
    progress: &Progress,
) -> Result<Leftovers, Failure> {
    let (stdout, result) = execute(program, args, input, progress).await?;
    result.map(|()| serde_json::from_slice(&stdout).unwrap_or_default())
}

/// For a report, which may end with another exit code than 0.
pub async fn capture(
    program: &Path,
    args: &[String],
    progress: &Progress,
) -> Result<String, Failure> {
    match execute(program, args, &Secret::new(""), progress).await? {
        (stdout, Err(failure)) if stdout.is_empty() => Err(failure),
        (stdout, _) => Ok(String::from_utf8_lossy(&stdout).into_owned()),
    }
}

/// Its progress is relayed live.
async fn execute(
    program: &Path,
    args: &[String],
    input: &Secret,
    progress: &Progress,
) -> Result<(Vec<u8>, Result<(), Failure>), Problem> {
    let failed = |error| problem!(CommandFailed, "cannot run {}: {error}", program.display());
    let mut command = Command::new(program);
    command.arg0("kubetide").args(args).arg("--progress=apply");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(failed)?;
    let (stdin, stderr) = (child.stdin.take(), child.stderr.take());
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A command that stops reading says why.
            let _ = stdin.write_all(input.expose().as_bytes()).await;
        }
    };
    let (mut problems, mut other_lines) = (Vec::new(), Vec::new());
    let relay = async {
        let Some(mut lines) = stderr.map(|stderr| BufReader::new(stderr).lines()) else { return };
        while let Ok(Some(line)) = lines.next_line().await {
            let event: Value = serde_json::from_str(&line).unwrap_or_default();
            match (event["event"].as_str(), event["text"].as_str()) {
                (Some("error"), _) => problems.extend(serde_json::from_value::<Problem>(event)),
                (Some("warning"), Some(text)) => progress.warn(text),
                (Some(_), _) => output::to_stderr(&format!("{line}\n")),
                (None, _) => other_lines.push(line),
            }
        }
    };
    let (.., ended) = tokio::join!(feed, relay, child.wait_with_output());
    let Output { status, stdout, .. } = ended.map_err(failed)?;
    if status.success() {
        return Ok((stdout, Ok(())));
    }
    if problems.is_empty() {
        problems.push(problem!(CommandFailed, "kubetide ended with {status}").details(other_lines));
    }
    Ok((stdout, Err(Failure::new(Exit::Failed, problems))))
}
