//! Follows the journals of a job that is running.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::diagnose::Case;
use crate::model::{Op, State, Trace};
use crate::read::{Harvest, Tail};
use crate::runs;

pub struct Watcher {
    folder: PathBuf,
    tails: BTreeMap<PathBuf, Tail>,
}

/// The state of the job that started last.
#[derive(Default, Serialize)]
pub struct Glance {
    /// Two ranks have made calls that cannot match, and every member has shown its side.
    pub mismatch: bool,
    /// Some rank is held up by another.
    pub waiting: bool,
    /// Some rank of the job has not yet been seen to call `init_process_group`.
    pub starting: bool,
    /// Some rank has trained or communicated.
    pub under_way: bool,
    pub world_size: u32,
    pub processes: Vec<Process>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub ended: bool,
    pub joined: bool,
    /// It has recorded its stack since its last progress.
    pub answered: bool,
    pub stack_signal: Option<i32>,
    pub local_world_size: Option<u32>,
}

impl Watcher {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, tails: BTreeMap::new() }
    }

    /// Reads what is new. Returns a number that changes whenever any rank starts or makes progress.
    pub fn poll(&mut self) -> u64 {
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in entries.filter(|path| path.extension().is_some_and(|extension| extension == "tdj")) {
            self.tails.entry(path).or_insert_with_key(|path| Tail::new(path.clone()));
        }
        // A journal that cannot be read now is just being made, or is gone; the job must not suffer for it.
        self.tails.values_mut().for_each(|tail| drop(tail.poll()));
        self.tails.values().fold(0, |sum, tail| sum.wrapping_add(tail.progress() + 1))
    }

    pub fn bytes_read(&self) -> u64 {
        self.tails.values().map(|tail| tail.bytes_read).sum()
    }

    /// Aligns what has been read. It does no I/O, but its time grows with the journals.
    pub fn glance(&self) -> Glance {
        let traces = self.tails.values().filter_map(Tail::trace).filter(|trace| trace.launch.is_none()).collect();
        let runs = runs::assemble(Harvest { traces, ..Harvest::default() }, None).unwrap_or_default();
        let Some(job) = runs.into_iter().flat_map(|run| run.jobs).next_back() else { return Glance::default() };
        let case = Case::new(job, None);
        let joined = |trace: &Trace| !trace.groups.is_empty();
        let everyone_spoke = |mismatch: &crate::align::Mismatch| {
            let transfer =
                case.trace(mismatch.sides[0][0].who).signature(mismatch.sides[0][0].call.unwrap_or(0)).op.is_transfer();
            transfer
                || mismatch.sides.iter().map(Vec::len).sum::<usize>()
                    >= case.alignment.groups[mismatch.group].seats.len().min(3)
        };
        let in_init = |trace: &Trace| {
            trace
                .calls()
                .last()
                .is_some_and(|call| trace.stream.signature(call).op == Op::Init && call.state != State::Done)
        };
        let process = |trace: &Trace| Process {
            pid: trace.identity.pid,
            ended: trace.ending.is_some(),
            joined: joined(trace),
            answered: trace.snapshot.is_some(),
            stack_signal: trace.story.as_ref().and_then(|story| story.setup.stack_signal),
            local_world_size: trace.story.as_ref().and_then(|story| story.setup.number("LOCAL_WORLD_SIZE")),
        };
        let traces = &case.job.traces;
        let worked = |trace: &Trace| {
            trace.calls().iter().any(|call| call.seq > 0)
                || trace.story.as_ref().is_some_and(|story| !story.marks.is_empty())
        };
        Glance {
            mismatch: case.alignment.mismatches.iter().any(everyone_spoke),
            waiting: !case.waits.waits.is_empty(),
            starting: traces.iter().any(in_init)
                && (!traces.iter().all(joined) || !case.job.missing_ranks().is_empty()),
            under_way: traces.iter().any(worked),
            world_size: case.job.world_size.unwrap_or(1),
            processes: traces.iter().map(process).collect(),
        }
    }
}
