//! The file that `tracediff attach --save` writes: the stacks of one host's ranks, looked at
//! several times. docs/attach.md describes the format.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;

use super::{Depth, Format, Parsed, contains, is_json, ras, unpack};
use crate::model::{
    Ending, FileProblem, Frame, Identity, MAX_WORLD, Movement, Op, RankNaming, Role, Snapshot,
    Source, Text, Trace, Value, Watch, Witness, is_in_backward, is_loading_data, waits_for_ranks,
};
use crate::thresholds::BUSY_CORES;

pub const FORMAT: Format = Format {
    recognises: |head| {
        is_json(head) && contains(&head[..head.len().min(256)], "\"tracediff_snapshot\"")
    },
    read,
    max_bytes: MOST_BYTES,
};
const VERSION: u32 = 1;
const MOST_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Versioned {
    tracediff_snapshot: u32,
}

#[derive(Deserialize)]
struct File {
    host: String,
    began_ns: i64,
    seconds: f64,
    processes: Vec<Process>,
    gone_ranks: Vec<u32>,
    sources: BTreeMap<Text, Text>,
    ncclras: String,
    /// Those of the host. Other hosts in that answer may have the same pids.
    addresses: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Process {
    pid: u32,
    rank: u32,
    naming: RankNaming,
    world_size: Option<u32>,
    rendezvous: String,
    started_ns: i64,
    cpu_seconds: f64,
    wakeups: u64,
    stopped: bool,
    uses_nccl: bool,
    #[serde(default)]
    waits_for_gpu: bool,
    groups: Option<u32>,
    /// Oldest first.
    looks: Vec<Look>,
}

#[derive(Deserialize)]
struct Look {
    /// The main thread comes first.
    threads: Vec<Thread>,
    /// The main thread of each of its children.
    children: Vec<Thread>,
}

#[derive(Deserialize)]
struct Thread {
    running: bool,
    /// Of all its variables, objects' addresses included.
    digest: String,
    frames: Vec<SavedFrame>,
}

#[derive(Deserialize)]
struct SavedFrame {
    file: Text,
    line: u32,
    function: Text,
    user: bool,
    values: BTreeMap<Text, serde_json::Value>,
}

/// The threads that a rank's work is in, innermost first, as one stack.
#[derive(Default, PartialEq)]
struct Work {
    stack: Vec<Frame>,
    values: Vec<Vec<(Text, Value)>>,
    digest: String,
}

fn read(input: &mut dyn Read, _: Depth) -> Parsed {
    let mut bytes = Vec::new();
    unpack::read_all(input, MOST_BYTES, &mut bytes)?;
    let json = super::without_bom(&bytes);
    let invalid = |error: serde_json::Error| {
        if error.is_eof() {
            FileProblem::CutShort
        } else {
            FileProblem::InvalidJson(error.to_string())
        }
    };
    let found = serde_json::from_slice::<Versioned>(json)
        .map_err(invalid)?
        .tracediff_snapshot;
    if found > VERSION {
        return Err(FileProblem::NewerSnapshot {
            found,
            known: VERSION,
        });
    }
    let file: File = serde_json::from_slice(json).map_err(invalid)?;
    let ranks = file
        .processes
        .iter()
        .flat_map(|process| [process.rank, process.world_size.unwrap_or(0)]);
    if ranks
        .chain(file.gone_ranks.iter().copied())
        .any(|rank| rank >= MAX_WORLD)
    {
        return Err(FileProblem::ImplausibleRank);
    }
    let is_here = |address| {
        file.addresses
            .as_ref()
            .is_none_or(|own| own.contains(address))
    };
    let named = ras::processes(&file.ncclras);
    let behind = named
        .iter()
        .filter(|&((address, _), &lags)| lags && is_here(address));
    let behind: Vec<u32> = behind.map(|(&(_, pid), _)| pid).collect();
    let mut traces: Vec<Trace> = file
        .processes
        .iter()
        .map(|process| file.trace(process, &behind))
        .collect();
    let Some(sibling) = traces.first().cloned() else {
        return Ok(traces);
    };
    traces.extend(file.gone_ranks.iter().map(|&rank| Trace {
        rank: Some(rank),
        identity: Identity {
            pid: 0,
            ..sibling.identity.clone()
        },
        ending: Some(Ending::Exited { failed: false }),
        snapshot: None,
        watch: None,
        missed_by: None,
        ..sibling.clone()
    }));
    Ok(traces)
}

impl File {
    fn trace(&self, process: &Process, behind: &[u32]) -> Trace {
        let mut works: Vec<Work> = process.looks.iter().map(Look::work).collect();
        let movement = movement(&works, process);
        let last = works.pop().unwrap_or_default();
        let watch = Watch {
            began: self.began_ns,
            seconds: self.seconds,
            naming: process.naming,
            movement,
            is_busy: process.cpu_seconds > BUSY_CORES * self.seconds,
            is_running: process
                .looks
                .iter()
                .all(|look| look.threads.first().is_some_and(|main| main.running)),
            is_frozen: process.stopped,
            uses_nccl: process.uses_nccl,
            groups: process.groups,
            values: last.values,
            sources: self.sources.clone().into_iter().collect(),
        };
        let waiting = waits_for_ranks(&last.stack).is_some() || is_in_backward(&last.stack);
        Trace {
            source: Source::Snapshot,
            rank: Some(process.rank),
            world_size: process.world_size,
            identity: Identity {
                host: self.host.clone(),
                pid: process.pid,
                rendezvous: process.rendezvous.clone(),
                ..Identity::default()
            },
            span: Some((
                process.started_ns,
                self.began_ns.saturating_add((self.seconds * 1e9) as i64),
            )),
            snapshot: Some(Snapshot {
                stack: last.stack,
                waiting,
                waits_for_device: process.waits_for_gpu && movement == Movement::Still,
            }),
            watch: Some(Box::new(watch)),
            missed_by: behind.contains(&process.pid).then_some(Witness::Ncclras),
            ..Trace::default()
        }
    }
}

impl Thread {
    fn stack(&self) -> Vec<Frame> {
        let frame = |saved: &SavedFrame| Frame {
            file: saved.file.clone(),
            line: saved.line,
            function: saved.function.clone(),
            user: saved.user,
        };
        self.frames.iter().map(frame).collect()
    }

    fn is_in_users_code(&self) -> bool {
        self.frames.iter().any(|frame| frame.user)
    }

    /// A forked worker has its parent's frames outside its own.
    fn is_fetching(&self) -> bool {
        self.stack().iter().any(|frame| frame.is(Role::LoaderFetch))
    }
}

impl Look {
    /// The main thread may only be waiting for a worker, for autograd, or for a thread of the
    /// user's.
    fn work(&self) -> Work {
        let Some((main, others)) = self.threads.split_first() else {
            return Work::default();
        };
        let stack = main.stack();
        let waits_for_thread = stack.first().is_some_and(|frame| frame.is(Role::Threading));
        let in_call = |thread: &&Thread| waits_for_ranks(&thread.stack()).is_some();
        let inner = if is_loading_data(&stack) {
            self.children.iter().find(|child| child.is_fetching())
        } else if waits_for_thread || is_in_backward(&stack) || !main.is_in_users_code() {
            others.iter().find(in_call).or_else(|| {
                others
                    .iter()
                    .find(|thread| thread.is_in_users_code() && !is_in_backward(&stack))
            })
        } else {
            None
        };
        let mut work = Work::default();
        for thread in inner.into_iter().chain([main]) {
            let end = thread
                .stack()
                .iter()
                .position(|frame| frame.is(Role::LoaderWorker));
            let count = end.map_or(thread.frames.len(), |end| end + 1);
            work.stack.extend(thread.stack().into_iter().take(count));
            work.values
                .extend(thread.frames.iter().take(count).map(plain_values));
            // A loader that waits wakes up now and then, and makes new objects.
            if inner.is_some_and(|inner| std::ptr::eq(inner, thread)) || !is_loading_data(&stack) {
                work.digest += &thread.digest;
            }
        }
        work
    }
}

fn plain_values(frame: &SavedFrame) -> Vec<(Text, Value)> {
    let plain = |value: &serde_json::Value| match value {
        serde_json::Value::Null => Value::None,
        serde_json::Value::Bool(flag) => Value::Bool(*flag),
        other => other.as_i64().map_or(Value::Unknown, Value::Int),
    };
    frame
        .values
        .iter()
        .map(|(name, value)| (name.clone(), plain(value)))
        .collect()
}

fn movement(works: &[Work], process: &Process) -> Movement {
    let Some((last, earlier)) = works
        .split_last()
        .filter(|(_, earlier)| !earlier.is_empty())
    else {
        return Movement::Moving;
    };
    let call = waits_for_ranks(&last.stack);
    // torch polls while it connects, so only the user's frames tell.
    if call.is_some_and(Op::is_creation) {
        let users = |work: &Work| {
            work.stack
                .iter()
                .filter(|frame| frame.user)
                .cloned()
                .collect::<Vec<_>>()
        };
        let is_same =
            |work: &Work| waits_for_ranks(&work.stack) == call && users(work) == users(last);
        return if earlier.iter().all(is_same) {
            Movement::Still
        } else {
            Movement::Moving
        };
    }
    // A quick loop is found in its longest call at every look, but gloo wakes it in between.
    let was_woken = process.wakeups > 0
        && !process.uses_nccl
        && (call.is_some() || is_in_backward(&last.stack));
    let is_in_same_function = |work: &Work| match (&work.stack[..], &last.stack[..]) {
        ([ours, our_callers @ ..], [theirs, their_callers @ ..]) => {
            ours.user
                && ours.function == theirs.function
                && our_callers == their_callers
                && work.values == last.values
        }
        _ => false,
    };
    if earlier.iter().all(|work| work == last) && !was_woken {
        Movement::Still
    } else if works.iter().all(is_in_same_function) {
        Movement::Circling
    } else {
        Movement::Moving
    }
}
