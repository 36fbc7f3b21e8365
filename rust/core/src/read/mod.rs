//! Files in, traces out. Only this module knows file formats, and it recognises them by content.

mod discover;
mod flight;
mod journal;
mod log;
mod names;
mod pickle;
mod profiler;
pub mod ras;
mod snapshot;
mod stacks;
mod steps;
mod tree;
mod unpack;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::model::{FileProblem, Gap, Source, Stream, Trace};
pub use discover::discover;
pub use flight::shows_unfinished_calls;
pub(crate) use journal::Tail;
pub(crate) use log::{LoggedJob, into_jobs};
pub(crate) use names::{assign_ranks, folder, pattern, user_pattern};

/// How much of a file to decode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Depth {
    /// What the verdict needs.
    #[default]
    Verdict,
    /// Also the times of calls, the profiler's autograd events, and what else only tables show.
    Tables,
    /// Nothing but what `--numbers` recorded.
    Numbers,
}

struct Format {
    /// Sees the first [`unpack::HEAD`] bytes.
    recognises: fn(&[u8]) -> bool,
    read: fn(&mut dyn Read, Depth) -> Parsed,
    /// For a format that is held in memory whole.
    max_bytes: u64,
}

/// The traces in one file, or why it gave none.
type Parsed = Result<Vec<Trace>, FileProblem>;

/// Tried in order. Any other text is a log, which gives traces only together with the other logs.
const FORMATS: [Format; 5] = [
    journal::FORMAT,
    stacks::FORMAT,
    snapshot::FORMAT,
    profiler::FORMAT,
    flight::FORMAT,
];

/// The path that stands for standard input.
pub const STANDARD_INPUT: &str = "-";

/// What a set of files held.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ReadResult {
    pub(crate) traces: Vec<Trace>,
    pub(crate) logs: Vec<log::Log>,
    #[serde(skip)]
    pub(crate) numbers: Vec<crate::model::RankNumbers>,
    /// Files that looked like traces and could not be read.
    pub(crate) problems: Vec<Gap>,
    /// Files that are no traces. They count as gaps only where they are named like traces.
    pub(crate) skipped: Vec<Gap>,
}

impl ReadResult {
    /// Whether it holds a file that the recorder wrote beside a journal.
    pub(crate) fn has_side_files(&self) -> bool {
        self.traces
            .iter()
            .any(|trace| trace.source != Source::Journal && !trace.identity.token.is_empty())
    }

    /// Adds what other files held.
    pub fn extend(&mut self, other: ReadResult) {
        self.traces.extend(other.traces);
        self.logs.extend(other.logs);
        self.numbers.extend(other.numbers);
        self.problems.extend(other.problems);
        self.skipped.extend(other.skipped);
    }
}

/// Lets another thread follow and stop the work.
#[derive(Debug, Default)]
pub struct Progress {
    /// How many files are done.
    pub files_read: AtomicUsize,
    /// How many there are.
    pub files: AtomicUsize,
    cancelled: AtomicBool,
}

impl Progress {
    /// Makes the reading end with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

/// Keeps one copy of each distinct stream, so that memory grows with behaviours and not with ranks.
#[derive(Default)]
pub struct StreamPool(Mutex<FxHashSet<Arc<Stream>>>);

impl StreamPool {
    pub(crate) fn share(&self, stream: &mut Arc<Stream>) {
        let mut pool = self
            .0
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner);
        match pool.get(stream) {
            Some(known) => *stream = known.clone(),
            None => drop(pool.insert(stream.clone())),
        }
    }
}

/// Reads files in parallel, a task a file. Relative paths are taken from `folder`, and keep their
/// short names.
pub fn read_files(
    folder: &Path,
    files: &[PathBuf],
    depth: Depth,
    progress: &Progress,
) -> Result<ReadResult, Error> {
    let pool = StreamPool::default();
    progress.files.store(files.len(), Ordering::Relaxed);
    let read_one = |path: &Path| {
        let mut reading = unpack::Reading::new(depth, progress, &pool);
        if path == Path::new(STANDARD_INPUT) {
            reading.stream("stdin", std::io::stdin());
        } else if !progress.is_cancelled() {
            reading.file(&folder.join(path), &path.to_string_lossy());
        }
        progress.files_read.fetch_add(1, Ordering::Relaxed);
        reading.result
    };
    let results: Vec<ReadResult> = files
        .par_iter()
        .with_max_len(1)
        .map(|path| read_one(path))
        .collect();
    if progress.is_cancelled() {
        return Err(Error::Cancelled);
    }
    let mut all = ReadResult::default();
    for result in results {
        all.extend(result);
    }
    Ok(all)
}

/// Reads one file's contents from memory.
pub fn read_bytes(name: &str, bytes: &[u8], depth: Depth) -> ReadResult {
    let (progress, pool) = (Progress::default(), StreamPool::default());
    let mut reading = unpack::Reading::new(depth, &progress, &pool);
    reading.contents(name, &mut &*bytes, 0);
    reading.result
}

fn contains(haystack: &[u8], needle: &str) -> bool {
    memchr::memmem::find(haystack, needle.as_bytes()).is_some()
}

fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

fn is_json(head: &[u8]) -> bool {
    match without_bom(head).trim_ascii_start() {
        [b'{', rest @ ..] => rest.trim_ascii_start().starts_with(b"\""),
        [b'[', rest @ ..] => rest.trim_ascii_start().starts_with(b"{"),
        _ => false,
    }
}

/// The numbers in a list that torch wrote as text, such as `[0, 8, 16]`. `None` if torch cut it
/// short.
fn numbers_in(text: &[u8]) -> Option<impl Iterator<Item = i64> + '_> {
    let number = |digits: &[u8]| {
        digits.iter().fold(0i64, |n, d| {
            n.saturating_mul(10).saturating_add((d - b'0').into())
        })
    };
    let whole = memchr::memchr(b'.', text).is_none();
    whole.then(|| {
        text.split(|byte| !byte.is_ascii_digit())
            .filter(|digits| !digits.is_empty())
            .map(number)
    })
}

/// The peer's group rank in `send 0->1` or `recv 1<-0`, after the rank's own.
fn transfer_ends(name: &str) -> Option<(u32, u32)> {
    let ends = name.rsplit(' ').next()?;
    let (own, peer) = ends.split_once("->").or_else(|| ends.split_once("<-"))?;
    Some((own.parse().ok()?, peer.parse().ok()?))
}
