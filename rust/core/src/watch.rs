//! Follows the journals of a job that is running.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::align::Mismatch;
use crate::evidence::{AlignedJob, RunFacts};
use crate::model::{Op, State, Trace};
use crate::read::{ReadResult, Tail};
use crate::runs;
use crate::thresholds::MEMBERS_FOR_A_MAJORITY;

/// Follows every journal in some folders, one for each node.
#[derive(Default)]
pub struct Watcher(BTreeMap<PathBuf, Folder>);

#[derive(Default)]
struct Folder {
    tails: BTreeMap<PathBuf, Tail>,
    /// How far its journals had got when `has_news` last asked.
    seen: Option<u64>,
}

/// The state of the job that started last. It crosses to Python as JSON.
#[derive(Default, Serialize)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub struct LiveStatus {
    /// Two ranks have made calls that cannot match, and enough members have shown their side.
    mismatch: bool,
    /// Some rank is held up by another.
    waiting: bool,
    /// Some rank is held up by its GPU. It spins while it waits, so its use of the CPU says nothing.
    waiting_for_device: bool,
    /// Some rank of the job has not yet been seen to call `init_process_group`.
    starting: bool,
    /// Some rank has trained or communicated.
    under_way: bool,
    /// How often the ranks have been started.
    attempts: usize,
    world_size: u32,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    host: String,
    pid: u32,
    ended: bool,
    joined: bool,
    local_world_size: Option<u32>,
}

impl Folder {
    fn poll(&mut self, path: &Path) {
        let entries = std::fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        for path in
            entries.filter(|path| path.extension().is_some_and(|extension| extension == "tdj"))
        {
            self.tails
                .entry(path)
                .or_insert_with_key(|path| Tail::new(path.clone()));
        }
        // A journal that cannot be read now is just being made, or is gone; the job must not suffer
        // for it.
        self.tails.values_mut().for_each(|tail| drop(tail.poll()));
    }
}

impl Watcher {
    /// The folder need not exist yet.
    pub fn add(&mut self, folder: PathBuf) {
        self.0.entry(folder).or_default();
    }

    fn tails(&self) -> impl Iterator<Item = &Tail> {
        self.0.values().flat_map(|folder| folder.tails.values())
    }

    /// Reads what is new. Returns a number that changes whenever any rank starts or makes progress.
    pub fn poll(&mut self) -> u64 {
        self.0
            .iter_mut()
            .for_each(|(path, folder)| folder.poll(path));
        self.tails()
            .fold(0, |sum, tail| sum.wrapping_add(tail.progress() + 1))
    }

    /// Whether anything was written in a folder since this was last asked.
    pub fn has_news(&mut self, path: &Path) -> bool {
        self.0.get_mut(path).is_some_and(|folder| {
            folder.poll(path);
            let now = folder
                .tails
                .values()
                .fold(0, |sum: u64, tail| sum.wrapping_add(tail.position()));
            folder.seen.replace(now).is_some_and(|before| before != now)
        })
    }

    /// The host and the pid of each recorded process.
    pub fn processes(&self) -> Vec<(String, u32)> {
        let identities = self.tails().filter_map(Tail::identity);
        identities
            .map(|identity| (identity.host.clone(), identity.pid))
            .collect()
    }

    /// The pids of those that have not recorded their stack since their last progress, each with
    /// the signal that makes it.
    pub fn silent_processes(&mut self) -> Vec<(u32, Option<i32>)> {
        self.poll();
        let traces = self.tails().filter_map(Tail::trace);
        let silent = traces.filter(|trace| {
            trace.launch.is_none() && trace.snapshot.is_none() && trace.ending.is_none()
        });
        silent
            .map(|trace| {
                (
                    trace.identity.pid,
                    trace.log.and_then(|log| log.setup.stack_signal),
                )
            })
            .collect()
    }

    /// Aligns what has been read. It does no I/O, but its time grows with the journals.
    pub fn status(&self) -> LiveStatus {
        let traces = self.tails().filter_map(Tail::trace).collect();
        let runs = runs::assemble(
            ReadResult {
                traces,
                ..ReadResult::default()
            },
            None,
        )
        .unwrap_or_default();
        let mut jobs: Vec<_> = runs
            .into_iter()
            .flat_map(|run| run.jobs)
            .filter(|job| !job.traces.is_empty())
            .collect();
        let (attempts, Some(job)) = (jobs.len(), jobs.pop()) else {
            return LiveStatus::default();
        };
        // After a timeout, an aligned job no longer shows which processes are there.
        let processes = job.traces.iter().map(process).collect();
        let job = AlignedJob::new(job, RunFacts::default(), None);
        let some_are_missing =
            !job.traces.iter().all(has_joined) || !job.missing_ranks().is_empty();
        LiveStatus {
            mismatch: job
                .alignment
                .mismatches
                .iter()
                .any(|mismatch| can_be_judged(&job, mismatch)),
            waiting: !job.waits.all.is_empty(),
            waiting_for_device: job.trace_ids().any(|trace| job.waits_for_device(trace)),
            starting: some_are_missing && job.traces.iter().any(is_in_init),
            under_way: job.traces.iter().any(has_worked),
            attempts,
            world_size: job.world_size.unwrap_or(1),
            processes,
        }
    }
}

fn can_be_judged(job: &AlignedJob, mismatch: &Mismatch) -> bool {
    let needed = job.alignment.groups[mismatch.group]
        .members
        .len()
        .min(MEMBERS_FOR_A_MAJORITY);
    job.call(mismatch.first()).is_transfer() || mismatch.calls().count() >= needed
}

fn has_joined(trace: &Trace) -> bool {
    !trace.groups.is_empty()
}

fn is_in_init(trace: &Trace) -> bool {
    trace
        .last_call()
        .is_some_and(|call| call.op() == Op::Init && call.state != State::Done)
}

fn has_worked(trace: &Trace) -> bool {
    trace.calls().any(|call| call.seq > 0)
        || trace.log.as_ref().is_some_and(|log| !log.marks.is_empty())
}

fn process(trace: &Trace) -> Process {
    let setup = trace.log.as_ref().map(|log| &log.setup);
    Process {
        host: trace.identity.host.clone(),
        pid: trace.identity.pid,
        ended: trace.ending.is_some(),
        joined: has_joined(trace),
        local_world_size: setup.and_then(|setup| setup.number("LOCAL_WORLD_SIZE")),
    }
}
