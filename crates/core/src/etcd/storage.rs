//! What a member's files say about it, for when it is not running.
//!
//! The readers take whatever bytes they are given and answer `None` for any that they do not
//! understand, so a damaged file is never evidence of anything.

use prost::Message;
use serde::Deserialize;

use super::{ClusterId, EtcdUrl, Identity, Member, MemberId};
use crate::kube::KubernetesVersion;

/// Reads the member and cluster IDs from the start of any write-ahead log file, whose second
/// record holds them. A record is a little-endian length, then a protobuf message and padding.
pub fn identity(mut wal: &[u8]) -> Option<Identity> {
    const METADATA: i64 = 1;
    for _ in 0..2 {
        let header = u64::from_le_bytes(wal.get(..8)?.try_into().ok()?);
        let length = usize::try_from(header & (u64::MAX >> 8)).ok()?;
        let padding = if header >> 63 == 1 { (header >> 56) as usize & 7 } else { 0 };
        let record = Record::decode(wal.get(8..8 + length)?).ok()?;
        if record.kind? == METADATA {
            let Metadata { member, cluster } = Metadata::decode(&record.data[..]).ok()?;
            return Some(Identity { member: MemberId(member?), cluster: ClusterId(cluster?) });
        }
        wal = wal.get(8 + length + padding..)?;
    }
    None
}

/// etcd's `walpb.Record`.
#[derive(Message)]
struct Record {
    #[prost(int64, optional, tag = "1")]
    kind: Option<i64>,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

/// etcd's `etcdserverpb.Metadata`.
#[derive(Message)]
struct Metadata {
    #[prost(uint64, optional, tag = "1")]
    member: Option<u64>,
    #[prost(uint64, optional, tag = "2")]
    cluster: Option<u64>,
}

/// Reads the member list from the `members` bucket of a bbolt database. `read(offset, length)`
/// fetches part of the file, which may be gigabytes long.
pub fn members(read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Option<Vec<Member>> {
    let database = Database::open(read)?;
    let entries = database.entries(&database.bucket(b"members")?, 0)?;
    entries
        .iter()
        .map(|(_, json)| Some(serde_json::from_slice::<Stored>(json).ok()?.into()))
        .collect()
}

/// Reads the revision that a bbolt database stands at, through `read` as for [`members`].
pub fn revision(read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Option<u64> {
    let database = Database::open(read)?;
    let of = |bytes: &[u8]| Some(u64::from_be_bytes(*bytes.first_chunk()?));
    let written = match database.last_key(database.bucket(b"key")?)? {
        // An etcd that was never written to is at revision 1.
        key if key.is_empty() => 1,
        key => of(&key)?,
    };
    // A compaction removes the newest key if that one was a deletion.
    let meta = database.entries(&database.bucket(b"meta")?, 0)?;
    let compactions = meta.iter().filter(|(name, _)| name.ends_with(b"CompactRev"));
    Some(compactions.filter_map(|(_, value)| of(value)).fold(written, u64::max))
}

/// Reads the release that the members have agreed on, through `read` as for [`members`].
pub fn cluster_version(read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Option<KubernetesVersion> {
    let database = Database::open(read)?;
    let entries = database.entries(&database.bucket(b"cluster")?, 0)?;
    let (_, text) = entries.iter().find(|(name, _)| name == b"clusterVersion")?;
    str::from_utf8(text).ok()?.parse().ok()
}

const BRANCH: u64 = 1;
const LEAF: u64 = 2;

struct Meta {
    page_size: u64,
    root: u64,
    transaction: u64,
}

impl Meta {
    const LENGTH: usize = 80;
    const MAGIC: u64 = 0xED0C_DAED;

    fn parse(page: &[u8]) -> Option<Self> {
        let checksum = page.get(16..72)?.iter().fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
        });
        if number::<4>(page, 16)? != Self::MAGIC || number::<8>(page, 72)? != checksum {
            return None;
        }
        Some(Self {
            page_size: number::<4>(page, 24)?,
            root: number::<8>(page, 32)?,
            transaction: number::<8>(page, 64)?,
        })
    }
}

struct Database<R> {
    read: R,
    page_size: u64,
    root: u64,
}

impl<R: Fn(u64, usize) -> Option<Vec<u8>>> Database<R> {
    /// A leaf has a few values, each of a few megabytes at most. Anything larger is damage.
    const MAX_PAGE: u64 = 64 << 20;
    /// The buckets that are read whole are tiny.
    const MAX_DEPTH: u8 = 2;
    const MAX_DEPTH_OF_KEYS: u8 = 16;

    fn open(read: R) -> Option<Self> {
        let first = Meta::parse(&read(0, Meta::LENGTH)?)?;
        let second = read(first.page_size, Meta::LENGTH).and_then(|bytes| Meta::parse(&bytes));
        let meta = second.filter(|second| second.transaction > first.transaction).unwrap_or(first);
        Some(Self { read, page_size: meta.page_size, root: meta.root })
    }

    /// Its top page.
    fn bucket(&self, name: &[u8]) -> Option<Vec<u8>> {
        let buckets = self.entries(&self.page(self.root)?, 0)?;
        let (_, bucket) = buckets.iter().find(|(found, _)| found == name)?;
        match number::<8>(bucket, 0)? {
            // A small bucket's only page is stored in line, after the bucket's header.
            0 => Some(bucket.get(16..)?.to_vec()),
            root => self.page(root),
        }
    }

    /// Empty if there is none.
    fn last_key(&self, mut page: Vec<u8>) -> Option<Vec<u8>> {
        for _ in 0..Self::MAX_DEPTH_OF_KEYS {
            if number::<2>(&page, 8)? != BRANCH {
                return Some(self.entries(&page, 0)?.pop().unwrap_or_default().0);
            }
            let last = 16 * usize::try_from(number::<2>(&page, 10)?).ok()?;
            page = self.page(number::<8>(&page, last + 8)?)?;
        }
        None
    }

    fn page(&self, id: u64) -> Option<Vec<u8>> {
        let offset = id.checked_mul(self.page_size)?;
        let overflow = number::<4>(&(self.read)(offset, 16)?, 12)?;
        let length = (overflow + 1).checked_mul(self.page_size).filter(|n| *n <= Self::MAX_PAGE)?;
        (self.read)(offset, usize::try_from(length).ok()?)
    }

    fn entries(&self, page: &[u8], depth: u8) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
        let size = |at| usize::try_from(number::<4>(page, at)?).ok();
        let mut entries = Vec::new();
        for index in 0..usize::try_from(number::<2>(page, 10)?).ok()? {
            let element = 16 + 16 * index;
            match number::<2>(page, 8)? {
                BRANCH if depth < Self::MAX_DEPTH => {
                    let child = self.page(number::<8>(page, element + 8)?)?;
                    entries.extend(self.entries(&child, depth + 1)?);
                }
                LEAF => {
                    let stored = page.get(element + size(element + 4)?..)?;
                    let (key, rest) = stored.split_at_checked(size(element + 8)?)?;
                    entries.push((key.to_vec(), rest.get(..size(element + 12)?)?.to_vec()));
                }
                _ => return None,
            }
        }
        Some(entries)
    }
}

fn number<const BYTES: usize>(bytes: &[u8], at: usize) -> Option<u64> {
    let bytes = bytes.get(at..at + BYTES)?;
    Some(bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

#[derive(Deserialize)]
struct Stored {
    id: u64,
    #[serde(default)]
    name: String,
    #[serde(rename = "peerURLs")]
    peer_urls: Vec<EtcdUrl>,
    #[serde(default, rename = "clientURLs")]
    client_urls: Vec<EtcdUrl>,
    #[serde(default, rename = "isLearner")]
    learner: bool,
}

impl From<Stored> for Member {
    fn from(Stored { id, name, peer_urls, client_urls, learner }: Stored) -> Self {
        Self { id: MemberId(id), name, peer_urls, client_urls, learner }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A padded checksum record, then metadata for member 300 of cluster 7.
    const WAL: &[u8] = &[
        4, 0, 0, 0, 0, 0, 0, 0x84, 8, 4, 16, 0, 0, 0, 0, 0, //
        11, 0, 0, 0, 0, 0, 0, 0x85, 8, 1, 16, 9, 26, 5, 8, 0xac, 2, 16, 7,
    ];

    #[test]
    fn a_log_names_its_member_only_when_it_is_whole() {
        assert_eq!(identity(WAL), Some(Identity { member: MemberId(300), cluster: ClusterId(7) }));
        for length in 0..WAL.len() {
            assert_eq!(identity(&WAL[..length]), None);
        }
    }

    /// The checks of the fuzz target `etcd_wal`.
    #[test]
    fn no_damage_makes_a_log_name_two_members() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut wal = WAL.to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..wal.len());
                wal.splice(at..at + random.usize(..2), vec![random.u8(..); random.usize(..3)]);
            }
            let whole = identity(&wal);
            for found in (0..wal.len()).filter_map(|length| identity(&wal[..length])) {
                assert_eq!(whole, Some(found));
            }
        }
    }

    const PAGE: usize = 512;

    fn page(kind: u64, elements: &[Vec<u8>]) -> Vec<u8> {
        let mut page = vec![0; 16];
        (page[8], page[10]) = (kind as u8, elements.len() as u8);
        [page, elements.concat()].concat()
    }

    fn leaf(entries: &[(&[u8], &[u8])]) -> Vec<u8> {
        let (mut elements, mut data) = (Vec::new(), Vec::new());
        for (place, (key, value)) in entries.iter().enumerate() {
            let fields = [0, 16 * (entries.len() - place) + data.len(), key.len(), value.len()];
            elements.push(fields.map(|field| (field as u32).to_le_bytes()).concat());
            data.extend([*key, *value].concat());
        }
        [page(LEAF, &elements), data].concat()
    }

    /// Page 2 lists the buckets, and the keys are in two leaves below page 3.
    fn database(last_written: u64, compacted: u64) -> Vec<u8> {
        let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
        let meta = words(&[Meta::MAGIC, PAGE as u64, 2, 0, 0, 0, 1]);
        let sum = meta.iter().fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
        });
        let meta = [vec![0; 16], meta, words(&[sum])].concat();
        let inline = [vec![0; 16], leaf(&[(b"finishedCompactRev", &compacted.to_be_bytes())])];
        let agreed = [vec![0; 16], leaf(&[(b"clusterVersion", b"3.5.0")])].concat();
        let pages = [
            meta.clone(),
            meta,
            leaf(&[(b"cluster", &agreed), (b"key", &words(&[3, 0])), (b"meta", &inline.concat())]),
            page(BRANCH, &[words(&[0, 4]), words(&[0, 5])]),
            leaf(&[(&2u64.to_be_bytes(), b"old")]),
            leaf(&[(&3u64.to_be_bytes(), b"newer"), (&last_written.to_be_bytes(), b"newest")]),
        ];
        pages.iter().flat_map(|page| [page.clone(), vec![0; PAGE - page.len()]].concat()).collect()
    }

    #[test]
    fn the_revision_is_that_of_the_last_write_or_compaction() {
        for (written, compacted, expected) in [(700, 5, 700), (700, 900, 900)] {
            let file = database(written, compacted);
            let read = |at: u64, length| file.get(at as usize..)?.get(..length).map(Vec::from);
            assert_eq!(revision(read), Some(expected));
            assert_eq!(cluster_version(read), Some(KubernetesVersion::new(3, 5, 0)));
        }
    }

    #[test]
    fn noise_is_evidence_of_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(200).collect();
            assert_eq!(identity(&noise), None);
            assert_eq!(members(|_, length| noise.get(..length).map(Vec::from)), None);
            assert_eq!(revision(|_, length| noise.get(..length).map(Vec::from)), None);
        }
    }
}
