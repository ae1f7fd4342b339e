//! The configuration of `reset`.

use std::time::Duration;

use super::document::Document;
use super::file::{ConfigFile, Kind};
use super::flags::refuse_beside_config;
use super::{ResetConfig, ResetFlags, node};
use crate::Problem;

impl ResetConfig {
    /// The default of `--grace-period`, for which the file has no field.
    pub const GRACE_PERIOD: Duration = Duration::from_secs(30);

    /// Merges and checks. Nothing is defaulted from the host: reset learns the socket and directories
    /// from what the node itself recorded.
    pub fn resolve(
        file: Option<&ConfigFile>,
        flags: &ResetFlags,
    ) -> Result<(Self, Vec<String>), Problem> {
        let document = match file {
            Some(file) => {
                refuse_beside_config(&[
                    ("cert-dir", flags.cert_dir.is_some()),
                    ("cleanup-tmp-dir", flags.cleanup_tmp_dir),
                    ("cri-socket", flags.cri_socket.is_some()),
                ])?;
                file.require(&[Kind::Reset])?;
                file.document(Kind::Reset)
            }
            None => {
                let mut reset = Document::default();
                let cert_dir = flags.cert_dir.as_ref().map(|path| path.to_string_lossy());
                reset.set("/certificatesDir", "--cert-dir", cert_dir);
                reset.set("/cleanupTmpDir", "--cleanup-tmp-dir", flags.cleanup_tmp_dir);
                reset.set("/criSocket", "--cri-socket", &flags.cri_socket);
                reset
            }
        };
        let root = document.root();
        let config = Self {
            cri_socket: root.get("criSocket").parse()?,
            certificates_dir: root.get("certificatesDir").absolute_path()?,
            cleanup_tmp_dir: root.get("cleanupTmpDir").is_true(),
            force: flags.force || root.get("force").is_true(),
            dry_run: root.get("dryRun").is_true(),
            ignore_preflight_errors: node::ignored_checks(
                &root.get("ignorePreflightErrors"),
                &flags.ignore_preflight_errors,
            )?,
            skip_phases: node::skipped_phases(&root, &flags.skip_phases),
            only_cleans: false,
            unmount_flags: root.get("unmountFlags").parse_each()?,
            timeouts: node::read_timeouts(&root.get("timeouts"))?,
        };
        Ok((config, file.map(|file| file.warnings(&[Kind::Reset])).unwrap_or_default()))
    }
}
