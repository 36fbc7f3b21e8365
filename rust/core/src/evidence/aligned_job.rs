//! All that is known of one job before any rule has looked at it.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use index_vec::IndexVec;

use super::chain::Execution;
use super::outcome::{self, Outcome};
use super::parallelism::Parallelism;
use super::source_code::SourceCode;
use super::timeouts;
use crate::align::{Alignment, Group, Waits};
use crate::model::{
    CallRef, DEFAULT_GROUP, Ending, Frame, InTrace, Job, Op, Point, Rank, Request, State, Text,
    TraceId, known,
};
use crate::syntax::Syntax;

/// Where a job stands in its run, and the run among those that were read.
#[derive(Clone, Debug, Default)]
pub struct RunFacts {
    pub id: String,
    /// Which start of the ranks this is, from 0.
    pub start: usize,
    pub starts: usize,
    /// The ids of the runs that were passed over, newest first.
    pub other_runs: Vec<String>,
}

pub struct AlignedJob {
    job: Job,
    pub run: RunFacts,
    pub alignment: Alignment,
    pub outcomes: IndexVec<TraceId, Outcome>,
    pub waits: Waits,
    pub expect_ranks: Option<u32>,
    source_code: SourceCode,
    parallelism: OnceLock<Parallelism>,
    executions: IndexVec<TraceId, OnceLock<Box<Execution>>>,
}

impl Deref for AlignedJob {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl AlignedJob {
    pub fn new(mut job: Job, run: RunFacts, expect_ranks: Option<u32>) -> Self {
        let expect_ranks = expect_ranks.or(job
            .launches
            .iter()
            .find_map(|launch| launch.request.expect_ranks));
        if job
            .traces
            .iter()
            .all(|trace| trace.world_size.is_none() && trace.log.is_none())
        {
            job.world_size = job.world_size.max(expect_ranks);
        }
        timeouts::rewind_to_first(&mut job);
        let alignment = Alignment::new(&job);
        let outcomes = outcome::of_every_rank(&job);
        let gone = outcomes.iter().map(|outcome| outcome.is_gone()).collect();
        let waits = Waits::new(&job, &alignment, &gone);
        Self {
            source_code: SourceCode::default(),
            parallelism: OnceLock::new(),
            executions: job.traces.iter().map(|_| OnceLock::new()).collect(),
            job,
            run,
            alignment,
            outcomes,
            waits,
            expect_ranks,
        }
    }

    pub fn group_of(&self, call: CallRef) -> &Group {
        self.alignment.group_of(self, call)
    }

    pub fn parallelism(&self) -> &Parallelism {
        self.parallelism.get_or_init(|| Parallelism::of(self))
    }

    pub fn syntax(&self, file: &Text) -> Arc<Syntax> {
        self.source_code.syntax(self, file)
    }

    /// `None` for a rank whose lines were not followed.
    pub(super) fn execution(&self, of: impl InTrace) -> Option<&Execution> {
        let log = self.log(of).filter(|log| !log.edges.is_empty())?;
        let build = || Execution::new(log, |file| self.syntax(file)).into();
        Some(self.executions[of.trace()].get_or_init(build))
    }

    /// Whether a call came from another thread than the one that made the rank's first call.
    pub fn is_by_other_thread(&self, call: CallRef) -> bool {
        let first = self.trace(call).calls().next();
        self.call(call).site().is_in_started_thread()
            && first.is_some_and(|first| !first.site().is_in_started_thread())
    }

    /// NCCL's watchdog calls a barrier an all-reduce of one element.
    pub fn may_be_a_barrier(&self, call: CallRef) -> bool {
        let signature = self.call(call).signature();
        self.trace(call).shows().only_failures
            && signature.op == Op::AllReduce
            && matches!(signature.payload(), [only] if only.dtype.is_empty() && only.elements() == 1)
    }

    /// Whether the rank was last seen held up by unfinished work on its GPU.
    pub fn waits_for_device(&self, of: impl InTrace) -> bool {
        let snapshot = self.trace(of).snapshot.as_ref();
        snapshot.is_some_and(|snapshot| snapshot.waits_for_device)
    }

    /// The libraries in which a rank may wait for others with no sign of it in its record.
    pub fn other_libraries(&self, of: impl InTrace) -> &[String] {
        self.setup(of).map_or(&[], |setup| &setup.other_libraries)
    }

    /// The signal that its launcher saw a rank die of.
    pub fn killed_by(&self, of: impl InTrace) -> Option<i32> {
        let identity = &self.trace(of).identity;
        let mut kills = self.launch_of(of)?.kills.iter();
        kills
            .find(|kill| kill.pid == identity.pid && kill.host == identity.host)
            .map(|kill| kill.signal)
    }

    /// The rank's failure reached the process that started it, which went on and ended well.
    pub fn was_caught_by_parent(&self, of: impl InTrace) -> bool {
        let pid = self.trace(of).identity.pid;
        self.launch_of(of)
            .is_some_and(|launch| launch.job_status == Some(0) && launch.caught_pids.contains(&pid))
    }

    /// A call that peers finished and the rank did not, or its next one, which its idle GPU never
    /// began.
    pub fn call_its_device_stopped_at(&self, trace: TraceId) -> Option<CallRef> {
        let next = || {
            let call = self
                .trace(trace)
                .calls()
                .find(|call| call.state == State::Pending)?;
            Some(call.id).filter(|&call| {
                !self.waits.is_waiting(trace) && self.has_not_begun(CallRef::new(trace, call))
            })
        };
        self.waits.lost[trace]
            .or_else(next)
            .map(|call| CallRef::new(trace, call))
    }

    /// What the command of `tracediff run` asked for.
    pub fn request(&self) -> Option<&Request> {
        self.launches.first().map(|launch| &launch.request)
    }

    /// A log that does not state it shows only that there are at least so many ranks.
    pub fn knows_world_size(&self) -> bool {
        !self.shows().only_failures
            || self.expect_ranks.is_some()
            || self.traces.iter().any(|trace| trace.world_size.is_some())
    }

    /// Like `missing_ranks`, but none while some trace does not know its rank.
    pub fn ranks_without_trace(&self) -> Vec<Rank> {
        let has_unknown_rank = self.traces.iter().any(|trace| trace.rank.is_none());
        if has_unknown_rank {
            Vec::new()
        } else {
            self.missing_ranks()
        }
    }

    /// The stack of a call, or of a rank when its record ended. It is empty if unknown.
    pub fn stack(&self, at: impl InTrace) -> &[Frame] {
        match at.point() {
            Point::Call(call) => &self.call(call).site().stack,
            Point::End(trace) => self.last_stack(trace),
        }
    }

    fn last_stack(&self, id: TraceId) -> &[Frame] {
        match (&self.trace(id).ending, &self.trace(id).snapshot) {
            (Some(Ending::Raised { stack, .. }), _) if !stack.is_empty() => stack,
            (Some(Ending::Exited { .. }), _) => &[],
            (_, Some(snapshot)) => &snapshot.stack,
            _ => {
                let waiters = self
                    .waits
                    .holding_up(id)
                    .next_back()
                    .map_or(&[][..], |wait| &wait.waiters);
                waiters
                    .iter()
                    .find(|call| call.trace == id)
                    .map_or(&[], |call| self.stack(call))
            }
        }
    }

    /// The innermost frame in the user's own code.
    pub fn user_frame(&self, at: impl InTrace) -> Option<&Frame> {
        self.stack(at).iter().find(|frame| frame.user)
    }

    /// How many steps had finished, in a job that has steps to count.
    pub fn step(&self, at: impl InTrace) -> Option<u32> {
        let of_call = at.point().call().map(|call| self.call(call).step);
        match self.log(at) {
            Some(log) => (log.optimizer_steps > 0).then(|| of_call.unwrap_or(log.optimizer_steps)),
            None => known(of_call?),
        }
    }
}

/// What a group is for. Sibling groups have one role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GroupRole<'a> {
    /// The default group, or one that the files do not name.
    World,
    Described(&'a str),
    OfSize(usize),
}

impl<'a> GroupRole<'a> {
    pub fn of(group: &'a Group) -> Self {
        match group.description.as_str() {
            _ if group.name == DEFAULT_GROUP || group.is_unnamed() => Self::World,
            "" | "undefined" => Self::OfSize(group.ranks.len()),
            description => Self::Described(description),
        }
    }
}
