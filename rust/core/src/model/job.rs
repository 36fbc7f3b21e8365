//! One start of a job, and the ways to refer to a place in it.

use index_vec::IndexVec;

use super::{
    CallId, CallView, EventLog, Gap, JobFacts, Launch, Rank, Setup, Shows, Source, Trace, TraceId,
    sorted,
};

/// One call of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallRef {
    pub trace: TraceId,
    pub call: CallId,
}

impl CallRef {
    pub fn new(trace: TraceId, call: CallId) -> Self {
        Self { trace, call }
    }
}

/// Where a rank stands: at a call, or at the end of its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    Call(CallRef),
    End(TraceId),
}

impl Point {
    pub fn call(self) -> Option<CallRef> {
        match self {
            Point::Call(call) => Some(call),
            Point::End(_) => None,
        }
    }
}

/// Anything that belongs to one trace.
pub trait InTrace: Copy {
    /// A trace by itself stands for the end of its record.
    fn point(self) -> Point;

    fn trace(self) -> TraceId {
        match self.point() {
            Point::Call(call) => call.trace,
            Point::End(trace) => trace,
        }
    }
}

impl InTrace for TraceId {
    fn point(self) -> Point {
        Point::End(self)
    }
}

impl InTrace for CallRef {
    fn point(self) -> Point {
        Point::Call(self)
    }
}

impl InTrace for Point {
    fn point(self) -> Point {
        self
    }
}

impl<T: InTrace> InTrace for &T {
    fn point(self) -> Point {
        (*self).point()
    }
}

pub fn points(of: impl IntoIterator<Item = impl InTrace>) -> Vec<Point> {
    of.into_iter().map(InTrace::point).collect()
}

pub fn traces(of: impl IntoIterator<Item = impl InTrace>) -> Vec<TraceId> {
    of.into_iter().map(InTrace::trace).collect()
}

/// At most one trace a rank, nearly always all from the same kind of source.
#[derive(Debug, Default)]
pub struct Job {
    /// Sorted by rank.
    pub traces: IndexVec<TraceId, Trace>,
    pub world_size: Option<u32>,
    /// One for each `tracediff run` that took part.
    pub launches: Vec<Launch>,
    pub gaps: Vec<Gap>,
    pub attempt: u32,
    pub facts: JobFacts,
}

impl Job {
    pub fn trace(&self, of: impl InTrace) -> &Trace {
        &self.traces[of.trace()]
    }

    pub fn trace_ids(&self) -> impl DoubleEndedIterator<Item = TraceId> + Clone + use<> {
        (0..self.traces.len()).map(TraceId::new)
    }

    pub fn trace_of(&self, rank: Rank) -> Option<TraceId> {
        self.traces
            .binary_search_by_key(&rank, |trace| trace.rank.unwrap_or(0))
            .ok()
    }

    pub fn call(&self, call: CallRef) -> CallView<'_> {
        self.traces[call.trace].call(call.call)
    }

    /// Whether a dump shows that the rank's GPU has yet to come to this call.
    pub fn has_not_begun(&self, call: CallRef) -> bool {
        let trace = self.trace(call);
        let begun = trace.begun.as_ref().filter(|_| trace.log.is_none());
        self.call(call).state.is_pending() && begun.is_some_and(|begun| !begun.contains(&call.call))
    }

    /// `None` for a rank that tracediff did not record.
    pub fn log(&self, of: impl InTrace) -> Option<&EventLog> {
        self.trace(of).log.as_deref()
    }

    pub fn setup(&self, of: impl InTrace) -> Option<&Setup> {
        self.log(of).map(|log| &log.setup)
    }

    /// The `tracediff run` that started a rank.
    pub fn launch_of(&self, of: impl InTrace) -> Option<&Launch> {
        self.launches
            .iter()
            .find(|launch| launch.id == self.trace(of).identity.launch)
    }

    /// A process that is not distributed is rank 0.
    pub fn rank(&self, of: impl InTrace) -> Rank {
        self.trace(of).rank.unwrap_or(0)
    }

    /// Sorted, and each once.
    pub fn ranks(&self, of: impl IntoIterator<Item = impl InTrace>) -> Vec<Rank> {
        sorted(of.into_iter().map(|item| self.rank(item)))
    }

    pub fn missing_ranks(&self) -> Vec<Rank> {
        (0..self.world_size.unwrap_or(0))
            .filter(|&rank| self.trace_of(rank).is_none())
            .collect()
    }

    /// The best of its traces' sources.
    pub fn source(&self) -> Option<Source> {
        let of_facts = self.facts.files.first().map(|_| Source::Log);
        self.traces
            .iter()
            .map(|trace| trace.source)
            .chain(of_facts)
            .min()
    }

    /// A job with no trace shows nothing.
    pub fn shows(&self) -> Shows {
        self.source().map(Source::shows).unwrap_or_default()
    }

    /// A file of the user's, as it was recorded.
    pub fn source_text(&self, file: &str) -> Option<&str> {
        let text = self.traces.iter().find_map(|trace| {
            let seen = trace.watch.iter().flat_map(|watch| &watch.sources);
            let mut seen = seen
                .filter(|(path, _)| &**path == file)
                .map(|(_, text)| text);
            trace
                .log
                .as_ref()
                .and_then(|log| log.sources.get(file))
                .or_else(|| seen.next())
        });
        text.map(|text| &**text)
    }
}
