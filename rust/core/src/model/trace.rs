//! Everything known about one process.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use index_vec::IndexVec;

use super::{
    CallId, CallView, Ending, EventLog, Gap, Launch, LocalGroupId, Members, Movement, Rank, Shows,
    Snapshot, Source, Stream, Text, Watch, Witness,
};

/// A group as one rank knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupView {
    pub name: String,
    pub description: String,
    /// Empty if the file does not say.
    pub members: Members,
    /// How many groups of this name and these members the rank made before: names start again with
    /// each init.
    pub generation: u32,
    pub backend: String,
    /// torch's per-process index, the key of [`Counters`].
    pub local_id: Option<u32>,
    /// Sends and receives have run on it, and NCCL then counts those in its [`Counters`] too.
    pub has_transfers: bool,
    /// What to add to another rank's [`Counters`] for this group, where they do not count as `seq`
    /// does.
    pub counter_offset: i64,
}

/// The name of the default group.
pub const DEFAULT_GROUP: &str = "0";
/// Stands in where a file does not say which group a call ran on.
pub const UNNAMED_GROUP: &str = "?";

/// How far a backend says that it got on one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub local_id: u32,
    pub enqueued: u32,
    pub completed: u32,
}

/// Nanoseconds since the epoch, by the rank's own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub issued: i64,
    /// Zero if unknown.
    pub finished: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AutogradEvent {
    pub node: Text,
    pub step: Option<u32>,
    pub sequence_number: Option<i64>,
    pub thread: i64,
    pub start: i64,
    pub duration: i64,
    pub finished: bool,
}

/// What ties a trace to a process, and the process to a run. Empty text is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Unique to one recorded process; its side files carry it too.
    pub token: String,
    /// Unique to one `tracediff run`.
    pub launch: String,
    /// Shared by the launches that ran one job together. Only their own journals say so.
    pub job: String,
    /// Chosen by the user.
    pub run_id: String,
    pub attempt: u32,
    pub host: String,
    pub pid: u32,
    /// A digest of where the ranks meet.
    pub rendezvous: String,
}

/// The limits of a trace as evidence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub struct Limits {
    /// Earlier calls were dropped, or never recorded.
    pub lacks_start: bool,
    /// The file has earlier calls, which were left out to save memory.
    pub is_shortened: bool,
    /// The file stops before its writer did: what it lacks may still have happened.
    pub cut: bool,
    /// Calls may be missing anywhere, so their positions cannot be trusted.
    pub holes: bool,
    /// The rank may be waiting in something that this file would not show.
    pub blind_spots: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trace {
    pub source: Source,
    pub files: Vec<String>,
    pub rank: Option<Rank>,
    pub world_size: Option<u32>,
    pub identity: Identity,
    /// First and last time in the file.
    pub span: Option<(i64, i64)>,
    pub groups: IndexVec<LocalGroupId, GroupView>,
    /// Travels apart from the trace, once for all ranks that share it.
    #[serde(skip)]
    pub stream: Arc<Stream>,
    /// One a call, or none if they were not asked for.
    pub times: IndexVec<CallId, Timing>,
    /// When its latest calls ran on its GPU, if the file says.
    pub kernels: Vec<Kernel>,
    /// The unfinished calls that its GPU has begun, if the file says when a call begins.
    pub begun: Option<Vec<CallId>>,
    pub counters: Vec<Counters>,
    /// The profiler steps that the file covers.
    pub steps: Vec<u32>,
    pub limits: Limits,
    pub log: Option<Box<EventLog>>,
    /// Set on the journal of `tracediff run` itself, which is no rank.
    pub launch: Option<Box<Launch>>,
    pub snapshot: Option<Snapshot>,
    pub watch: Option<Box<Watch>>,
    pub ending: Option<Ending>,
    pub missed_by: Option<Witness>,
    pub autograd: Vec<AutogradEvent>,
    /// What was wrong with the files.
    pub gaps: Vec<Gap>,
}

impl Trace {
    pub fn call(&self, id: CallId) -> CallView<'_> {
        CallView::new(&self.stream, id)
    }

    /// In program order.
    pub fn calls(
        &self,
    ) -> impl DoubleEndedIterator<Item = CallView<'_>> + ExactSizeIterator + Clone {
        self.stream.calls.indices().map(|id| self.call(id))
    }

    pub fn last_call(&self) -> Option<CallView<'_>> {
        self.calls().next_back()
    }

    pub fn shows(&self) -> Shows {
        self.source.shows()
    }

    pub fn is_circling(&self) -> bool {
        self.watch
            .as_ref()
            .is_some_and(|watch| watch.movement == Movement::Circling)
    }

    pub fn file(&self) -> &str {
        self.files.first().map_or("", String::as_str)
    }
}

/// The run of a call on a GPU, which includes its wait for the other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernel {
    pub call: CallId,
    /// A dump gives only the time at which the call was issued.
    pub start: i64,
    pub duration: i64,
}
