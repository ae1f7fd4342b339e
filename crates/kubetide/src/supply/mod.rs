//! What comes from outside the cluster: programs, images, backups, and the files that a configuration names.

pub mod backup;
pub mod settings;
pub mod sources;

use std::path::Path;

use kubetide_core::bundle::{Content, Located};
use kubetide_core::kube::Url;
use kubetide_core::state::prepared::INCOMING;
use kubetide_core::{Problem, problem};
use kubetide_drivers::download::Cache;
use kubetide_drivers::{bundle, delete};
use tokio::sync::Mutex;

use crate::execute::in_background;
use crate::output::Activity;

pub struct Supply {
    source: Source,
    /// Every host may want the same, and it is fetched and checked once.
    checked: Mutex<Vec<Located>>,
}

enum Source {
    Parts(Vec<Located>),
    Downloads { cache: Cache, mirror: Option<Url> },
}

impl Supply {
    pub fn of_parts(parts: Vec<Located>) -> Self {
        Self { source: Source::Parts(parts), checked: Mutex::default() }
    }

    pub fn of_downloads(cache: Cache, mirror: Option<Url>) -> Self {
        Self { source: Source::Downloads { cache, mirror }, checked: Mutex::default() }
    }

    pub async fn fetch(
        &self,
        content: &Content,
        activity: &Activity<'_>,
    ) -> Result<Located, Problem> {
        let find = |parts: &[Located]| parts.iter().find(|it| it.part.content == *content).cloned();
        let lacking = || {
            problem!(NotFound, "the bundle lacks {content}")
                .next("make it again: kubetide bundle create -f FILE BUNDLE")
        };
        let mut checked = self.checked.lock().await;
        if let Some(located) = find(&checked) {
            return Ok(located);
        }
        let located = match (&self.source, content) {
            (Source::Parts(parts), _) => {
                let located = find(parts).ok_or_else(lacking)?;
                in_background(move || bundle::check(&located).map(|()| located)).await?
            }
            (Source::Downloads { cache, mirror }, Content::Program(build)) => {
                let report =
                    |so_far: &str| activity.waiting(&format!("download {build}: {so_far}"));
                cache.program(build, mirror.as_ref(), &report).await?
            }
            (Source::Downloads { .. }, _) => return Err(lacking()),
        };
        checked.push(located.clone());
        Ok(located)
    }
}

/// What cannot be deleted now goes with the next run, and the failure before it matters more.
pub fn discard_incoming() {
    let incoming = Path::new(INCOMING);
    let _ = delete::remove(incoming);
    incoming.ancestors().skip(1).take(2).for_each(|dir| drop(delete::remove_if_empty(dir)));
}
