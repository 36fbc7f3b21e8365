//! What only a recording knows: the path that a rank took between its calls.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use index_vec::IndexVec;
use serde::{Deserialize, Serialize};

use super::{
    CallId, EdgeId, ExceptionId, GraphId, Line, MarkId, Numbers, Pause, Setup, Shuffle, SiteId,
    Text, Timeout, Values, ValuesId,
};

/// The line number of "outside this function", at either end of an [`Edge`].
pub const OUTSIDE: u32 = 0;

/// One move from line to line within a function of the user's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Edge {
    pub from: Line,
    pub to: u32,
}

/// An exception as it reached a line of the user's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exception {
    pub at: Line,
    pub name: String,
    /// It reports that peers were absent or gone.
    pub communication: bool,
}

/// The exception that a rank was handling when it made a call or stood still.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handling {
    pub position: usize,
    pub name: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MarkKind {
    /// A data loader handed out a batch.
    Batch,
    Forward,
    ForwardEnd {
        autograd_nodes: u64,
    },
    Backward(GraphId),
    BackwardEnd,
    /// An optimizer stepped. It holds this many elements that DDP replicates.
    Step {
        replicated_elements: u64,
    },
    /// A CUDA graph ran. If its capture was recorded, what it holds follows.
    Replay {
        was_recorded: bool,
    },
    /// The default group is being destroyed.
    Destroy,
}

/// An event of training that is no call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub kind: MarkKind,
    pub site: SiteId,
    /// Optimizer steps finished before it.
    pub step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Call(CallId),
    Mark(MarkId),
    Edge(EdgeId),
    Exception(ExceptionId),
    Values(ValuesId),
    /// What came between the start-up and the next event was dropped.
    Gap,
}

/// What a backward pass is about to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Graph {
    /// Sorted names of the parameters that it reaches.
    pub parameters: Vec<String>,
    /// Sorted node names, with how many of each.
    pub nodes: Vec<(String, u32)>,
    /// It reaches a parameter that DDP replicates.
    pub replicated: bool,
}

/// One pass over a data loader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoaderPass {
    pub site: SiteId,
    /// How many passes this rank began before at the same line.
    pub ordinal: u32,
    pub dataset_length: Option<u64>,
    pub sampler: String,
    /// Empty for a dataset that has no indices.
    pub indices: Vec<u64>,
    pub batches: u32,
    pub finished: bool,
    pub shuffle: Option<Shuffle>,
    /// The line that made the loader.
    pub made_at: Option<Line>,
    /// The optimizer steps that were made meanwhile.
    pub steps: Range<u32>,
    /// Equal for equal batches.
    pub first_batches: Vec<u64>,
}

/// When a call or a mark was made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EventTime {
    pub position: u32,
    /// For a batch, how long the loader took to hand it out. Zero if that is unknown.
    pub fetch_microseconds: u32,
    pub at: i64,
}

/// A wait for a call, which ended before the event at `position`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimeWaited {
    pub position: u32,
    pub microseconds: u32,
}

/// A *position* is an index into `events`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventLog {
    pub events: Vec<Event>,
    pub call_positions: IndexVec<CallId, u32>,
    pub marks: IndexVec<MarkId, Mark>,
    pub edges: IndexVec<EdgeId, Edge>,
    pub exceptions: IndexVec<ExceptionId, Exception>,
    pub values: IndexVec<ValuesId, Values>,
    pub handling: Vec<Handling>,
    /// Lines that ran too often to record.
    pub muted: Vec<Line>,
    pub graphs: IndexVec<GraphId, Graph>,
    pub passes: Vec<LoaderPass>,
    pub numbers: Numbers,
    /// Of the latest calls and marks, or of all if tables were asked for.
    pub times: VecDeque<EventTime>,
    pub waits: Vec<TimeWaited>,
    /// Refused calls, with the reason that torch gave.
    pub rejections: Vec<(CallId, String)>,
    /// The backend had let go of the last call. On gloo that may also mean that it failed.
    pub last_call_retired: bool,
    pub sources: BTreeMap<Text, Text>,
    pub setup: Setup,
    pub optimizer_steps: u32,
    /// When each of the latest optimizer steps ended.
    pub step_times: Vec<i64>,
    pub last_progress: i64,
    /// The last sign of life before it was told to stop.
    pub last_seen: i64,
    pub ended_at: Option<i64>,
    /// The memory that it was last seen to hold.
    pub resident_bytes: Option<u64>,
    /// The first call that its backend gave up on.
    pub timeout: Option<Timeout>,
    /// The latest few.
    pub pauses: Vec<Pause>,
    /// It shows the rank as it was at the job's first timeout.
    pub is_rewound: bool,
}

impl EventLog {
    pub fn quiet_seconds(&self) -> f64 {
        self.last_seen.saturating_sub(self.last_progress).max(0) as f64 / 1e9
    }

    pub fn step_at(&self, time: i64) -> u32 {
        let later = self.step_times.len() - self.step_times.partition_point(|&ended| ended <= time);
        self.optimizer_steps.saturating_sub(later as u32)
    }

    pub fn position(&self, call: CallId) -> usize {
        self.call_positions[call] as usize
    }

    pub fn all(&self) -> Range<usize> {
        0..self.events.len()
    }

    /// Whether a wait followed one of these events directly.
    pub fn has_wait_in(&self, events: Range<usize>) -> bool {
        let first = self
            .waits
            .partition_point(|wait| wait.position as usize <= events.start);
        self.waits
            .get(first)
            .is_some_and(|wait| wait.position as usize <= events.end)
    }

    pub fn mark_at(&self, position: usize) -> Option<&Mark> {
        if let Event::Mark(id) = self.events.get(position)? {
            Some(&self.marks[*id])
        } else {
            None
        }
    }

    pub fn edge_at(&self, position: usize) -> Option<&Edge> {
        if let Event::Edge(id) = self.events.get(position)? {
            Some(&self.edges[*id])
        } else {
            None
        }
    }

    pub fn exception_at(&self, position: usize) -> Option<&Exception> {
        if let Event::Exception(id) = self.events.get(position)? {
            Some(&self.exceptions[*id])
        } else {
            None
        }
    }

    /// What a statement tested when it began at `position`.
    pub fn values_at(&self, statement: &Line, position: usize) -> Option<&Values> {
        let until = self.events.len().min(position + 2);
        let mut since_gap = self.events[..until]
            .iter()
            .rev()
            .take_while(|&&event| event != Event::Gap);
        since_gap.find_map(|event| match *event {
            Event::Values(id) => Some(&self.values[id]).filter(|values| values.at == *statement),
            _ => None,
        })
    }

    /// The marks within a stretch of events, each with its position.
    pub fn marks_in(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = (usize, &Mark)> {
        range.filter_map(|position| Some((position, self.mark_at(position)?)))
    }

    /// The position of the mark that ends each optimizer step, by the step's number.
    pub fn step_positions(&self) -> BTreeMap<u32, usize> {
        let marks = self.marks_in(self.all());
        let steps = marks.filter(|(_, mark)| matches!(mark.kind, MarkKind::Step { .. }));
        steps
            .map(|(position, mark)| (mark.step, position))
            .collect()
    }

    pub fn edges_in(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = (usize, &Edge)> {
        range.filter_map(|position| Some((position, self.edge_at(position)?)))
    }

    pub fn exceptions_in(
        &self,
        range: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (usize, &Exception)> {
        range.filter_map(|position| Some((position, self.exception_at(position)?)))
    }
}
