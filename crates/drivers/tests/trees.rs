//! Deleting, moving and unmounting, against real mounts in private namespaces.

mod support;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use kubetide_drivers::{delete, mounts};
use rustix::fs::{Mode, OFlags, mkdirat, open, openat};
use rustix::mount::{MountFlags, mount};
use support::{isolated, sh};

/// On the same file system as `/run/theirs`, so that device numbers cannot tell them apart.
const OURS: &str = "/run/ours";

fn lay_out(script: &str) {
    sh(&format!(
        "mkdir -p {OURS} /run/theirs/sub; echo kept >/run/theirs/data; cd {OURS}\n{script}"
    ));
}

fn tree(dir: &str) -> Vec<String> {
    sh(&format!("find {dir} -mindepth 1 -printf '%P\\n' | sort")).lines().map(Into::into).collect()
}

fn assert_theirs_is_whole() {
    assert_eq!(sh("cat /run/theirs/data; ls /run/theirs"), "kept\ndata\nsub\n");
}

fn mounted_below(dir: &str) -> Vec<PathBuf> {
    let points = mounts::table().expect("the mount table").into_iter().map(|mount| mount.point);
    points.filter(|point| point.starts_with(dir)).collect()
}

/// Unmounts and deletes a directory as reset does, and returns what had to be detached.
fn clear(dir: &str) -> Vec<PathBuf> {
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let detached = runtime.block_on(mounts::unmount_all(&[dir.into()], &[])).expect("unmounting");
    delete::remove(Path::new(dir)).expect("deleting");
    assert!(!Path::new(dir).exists());
    detached
}

/// A FUSE mount whose server never answers, for as long as the file is open.
fn hung_mount(point: &str) -> File {
    let device = File::options().read(true).write(true).open("/dev/fuse").expect("/dev/fuse");
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    let options = std::ffi::CString::new(options).expect("no NUL");
    mount("hung", point, "fuse", MountFlags::empty(), options.as_c_str()).expect("mounting");
    device
}

#[test]
fn deleting_stops_at_every_kind_of_mount() {
    isolated("deleting_stops_at_every_kind_of_mount", || {
        lay_out(
            "mkdir -p 'a b/directory' hung other; touch 'a b/file' 'a b/plain' other/plain
            mount --bind /run/theirs 'a b/directory'; mount --bind /run/theirs/data 'a b/file'",
        );
        let _server = hung_mount("/run/ours/hung");
        for top in [OURS, "/run/ours/a b/directory", "/run/ours/a b/file", "/run/ours/hung"] {
            let error = delete::remove(Path::new(top)).unwrap_err().to_string();
            assert!(error.ends_with("something is mounted there, and was left alone"), "{error}");
        }
        assert_theirs_is_whole();
        let left = sh("ls -f /run/ours '/run/ours/a b' | grep -v -e '^[./]' -e '^$' | sort");
        assert_eq!(left, "a b\ndirectory\nfile\nhung\n", "all the rest goes");
    });
}

#[test]
fn deleting_follows_no_link() {
    isolated("deleting_follows_no_link", || {
        lay_out(
            "ln -s /run/theirs directory; ln -s /run/theirs/data file; ln -s nowhere dangling
            ln /run/theirs/data hard; mkfifo pipe; touch $'new\\nline' $'\\xff'
            ln -s /run/theirs /run/top",
        );
        for top in [OURS, "/run/top", "/run/top/", "/run/never/there"] {
            delete::remove(Path::new(top)).unwrap();
            assert!(fs::symlink_metadata(top).is_err(), "{top}");
        }
        assert_theirs_is_whole();
    });
}

#[test]
fn a_tree_deeper_than_any_path_or_descriptor_limit_goes() {
    isolated("a_tree_deeper_than_any_path_or_descriptor_limit_goes", || {
        lay_out(&format!("prlimit --pid {} --nofile=64:", std::process::id()));
        let mut dir = open(OURS, OFlags::DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..20_000 {
            mkdirat(&dir, "deeper", Mode::RWXU).unwrap();
            dir = openat(&dir, "deeper", OFlags::DIRECTORY, Mode::empty()).unwrap();
        }
        drop(dir);
        clear(OURS);
    });
}

#[test]
fn nested_stacked_and_covered_mounts_come_off() {
    isolated("nested_stacked_and_covered_mounts_come_off", || {
        lay_out(
            "new() { mount --mkdir -t tmpfs tmpfs \"$1\"; }
            new 'a b'; new 'a b/inner'; new $'tab\\tand\\\\slash'
            new cover/hidden; new cover; new cover; new cover
            mount --mkdir --bind /run/theirs bound; touch file; mount --bind /run/theirs/data file
            new /run/ours-not; new /run/theirs/sub; ln -s /run/theirs/sub link",
        );
        assert_eq!(clear(OURS), [] as [PathBuf; 0], "none was busy");
        assert_theirs_is_whole();
        sh("mountpoint /run/ours-not; mountpoint /run/theirs/sub");
    });
}

#[test]
fn a_busy_mount_is_detached_and_its_user_goes_on() {
    isolated("a_busy_mount_is_detached_and_its_user_goes_on", || {
        lay_out("mount --mkdir --bind /run/theirs busy");
        let in_use = File::open("/run/ours/busy/data").unwrap();
        assert_eq!(clear(OURS), [Path::new("/run/ours/busy")]);
        assert_eq!(std::io::read_to_string(in_use).unwrap(), "kept\n");
        assert_theirs_is_whole();
    });
}

#[test]
fn a_hung_mount_comes_off_without_being_asked_anything() {
    isolated("a_hung_mount_comes_off_without_being_asked_anything", || {
        lay_out("mkdir hung; mount --mkdir -t tmpfs tmpfs over/covered");
        let _servers = [hung_mount("/run/ours/hung"), hung_mount("/run/ours/over")];
        clear(OURS);
        assert_eq!(mounted_below(OURS), [] as [PathBuf; 0]);
    });
}

#[test]
fn the_original_of_a_shared_recursive_bind_keeps_its_mounts() {
    isolated("the_original_of_a_shared_recursive_bind_keeps_its_mounts", || {
        lay_out(
            "mount --make-shared /run
            mount -t tmpfs tmpfs /run/theirs/sub; echo kept >/run/theirs/sub/data
            mount --mkdir -t tmpfs tmpfs /run/theirs/sub/inner
            mount --mkdir --rbind /run/theirs volume",
        );
        let theirs = mounted_below("/run/theirs");
        clear(OURS);
        assert_eq!(mounted_below("/run/theirs"), theirs);
        assert_eq!(sh("cat /run/theirs/sub/data"), "kept\n");
    });
}

#[test]
fn a_root_that_is_a_shared_bind_mount_is_cleared_under_both_names() {
    isolated("a_root_that_is_a_shared_bind_mount_is_cleared_under_both_names", || {
        lay_out(
            "mount --make-shared /run; mkdir /run/disk; mount --bind /run/disk /run/ours
            mount -t tmpfs tmpfs /run/theirs/sub
            mount --mkdir --rbind /run/theirs /run/ours/pods/volume
            mountpoint /run/disk/pods/volume/sub",
        );
        clear("/run/ours/pods");
        assert_eq!(mounted_below("/run/disk"), [] as [PathBuf; 0]);
        sh("mountpoint /run/ours; mountpoint /run/theirs/sub");
        assert_theirs_is_whole();
    });
}

const MEMBER: &str = "mkdir -p member/wal; echo log >member/wal/0; ln -s /run/theirs member/link";

fn move_member() -> Result<(), String> {
    let (from, to) = (Path::new("/run/ours/member"), Path::new("/var/lib/aside/member"));
    delete::move_aside(from, to).map_err(|error| error.to_string())
}

fn assert_moved() {
    assert_eq!(tree("/var/lib/aside"), ["member", "member/link", "member/wal", "member/wal/0"]);
    assert_eq!(sh("cd /var/lib/aside/member; cat wal/0; readlink link"), "log\n/run/theirs\n");
    assert_eq!(tree(OURS), [] as [&str; 0]);
    assert_theirs_is_whole();
}

#[test]
fn a_move_across_file_systems_can_be_resumed_at_any_point() {
    isolated("a_move_across_file_systems_can_be_resumed_at_any_point", || {
        lay_out(MEMBER);
        move_member().unwrap();
        assert_moved();
        assert_eq!(sh("stat -c %a /var/lib/aside"), "700\n");
        move_member().unwrap();
        assert_moved();

        // Killed while deleting the original.
        lay_out("mkdir -p member/wal");
        move_member().unwrap();
        assert_moved();

        // Killed while copying.
        lay_out(MEMBER);
        sh("cd /var/lib/aside; mv member .member.kubetide-draft; cd .member.*; : >wal/0; : >stale");
        move_member().unwrap();
        assert_moved();
    });
}

#[test]
fn a_move_that_cannot_finish_leaves_the_original_whole() {
    isolated("a_move_that_cannot_finish_leaves_the_original_whole", || {
        lay_out(&format!("{MEMBER}; mount --mkdir --bind /run/theirs member/z"));
        let original = tree(OURS);
        assert!(move_member().unwrap_err().contains("something is mounted there"));
        assert_eq!(tree(OURS), original);

        sh("cd /run/ours; umount member/z; head -c 1M /dev/zero >member/z/db
            mount -t tmpfs -o size=64k tmpfs /var/lib/aside");
        let original = tree(OURS);
        assert!(move_member().unwrap_err().contains("No space left"));
        assert_eq!(tree(OURS), original);
        assert_eq!(tree("/var/lib/aside"), [] as [&str; 0], "half a copy only fills the disk");
    });
}
