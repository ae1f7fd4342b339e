//! Downloads from a server on loopback, and bundles.
#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};

use kubetide_core::bundle::Content;
use kubetide_core::kube::programs::{Architecture, Build, Program};
use kubetide_core::kube::{Checksum, Url};
use kubetide_core::{Code, Problem};
use kubetide_drivers::bundle::{self, Writer};
use kubetide_drivers::download::Cache;

const FILE: &str = "abcdefghijklmnopqrstuvwxyz";

/// Breaks each reply off after `most` bytes, and tells from where each was asked for.
fn serve(body: &'static str, most: usize, has_ranges: bool) -> (Url, Receiver<usize>) {
    kubetide_drivers::crypto::install();
    let (listener, (asked, offsets)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}/file?token=hidden", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = Vec::from_iter(
                BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty()),
            );
            let range = head.iter().find_map(|line| {
                line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok()
            });
            let (status, rest) = range
                .filter(|_| has_ranges)
                .map_or((200, body), |from: usize| (206, &body[from..]));
            asked.send(range.unwrap_or(0)).ok();
            write!(
                stream,
                "HTTP/1.1 {status} OK\r\ncontent-length: {}\r\n\r\n{rest:.most$}",
                rest.len()
            )
            .ok();
        }
    });
    (url.parse().unwrap(), offsets)
}

async fn download(dir: &Path, url: &Url) -> Result<String, Problem> {
    let path = Cache(dir.into()).file(url, &Checksum::of(FILE), &|_| ()).await?;
    Ok(fs::read_to_string(path).unwrap())
}

#[tokio::test]
async fn a_cut_download_is_resumed_in_this_run_and_the_next_and_is_then_cached() {
    let (dir, (url, offsets)) = (tempfile::tempdir().unwrap(), serve(FILE, 3, true));
    let cut = download(dir.path(), &url).await.unwrap_err();
    assert!(cut.code == Code::DownloadFailed && !format!("{cut:?}").contains("hidden"), "{cut:?}");
    assert!(!dir.path().join(Checksum::of(FILE).as_str()).exists());
    for _ in 0..2 {
        assert_eq!(download(dir.path(), &url).await.unwrap(), FILE);
    }
    assert_eq!(Vec::from_iter(offsets.try_iter()), [0, 3, 6, 9, 12, 15, 18, 21, 24]);
}

#[tokio::test]
async fn a_wrong_file_is_not_kept_and_a_wrong_beginning_is_fetched_again() {
    let dir = tempfile::tempdir().unwrap();
    let wrong = download(dir.path(), &serve("another file", 99, true).0).await.unwrap_err();
    assert_eq!(wrong.code, Code::ChecksumMismatch);
    for has_ranges in [true, false] {
        let dir = tempfile::tempdir().unwrap();
        download(dir.path(), &serve("ANOTHER FILE", 1, true).0).await.unwrap_err();
        assert_eq!(download(dir.path(), &serve(FILE, 99, has_ranges).0).await.unwrap(), FILE);
    }
}

#[test]
fn a_bundle_gives_back_its_parts_and_no_damage_passes() {
    let dir = tempfile::tempdir().unwrap();
    let (path, version, architecture) =
        (dir.path().join("bundle.tar"), "v1.34.3".parse().unwrap(), Architecture::Amd64);
    drop(Writer::new(&path).unwrap());
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);

    let mut writer = Writer::new(&path).unwrap();
    let kubelet = Build { program: Program::Kubelet, version, architecture };
    writer.add(Content::Program(kubelet.clone()), |out| out.write_all(FILE.as_bytes())).unwrap();
    let written = writer.finish(kubelet.version, architecture).unwrap();
    let ((index, parts), mut text) = (bundle::open(&path).unwrap(), String::new());
    bundle::read(&parts[0]).unwrap().read_to_string(&mut text).unwrap();
    assert_eq!((index, text.as_str(), bundle::check(&parts[0])), (written, FILE, Ok(())));

    let mut bytes = fs::read(&path).unwrap();
    bytes[512] ^= 1;
    fs::write(&path, &bytes).unwrap();
    assert_eq!(bundle::check(&parts[0]).unwrap_err().code, Code::ChecksumMismatch);
    for length in [0, 100, 520, 1024, 1600] {
        fs::write(&path, &bytes[..length]).unwrap();
        assert_eq!(bundle::open(&path).unwrap_err().code, Code::InvalidArchive, "{length}");
    }
}
