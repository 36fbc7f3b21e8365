//! How each rank's record ends, and whether a wait lasted long enough to count as a hang.

use index_vec::IndexVec;

use super::AlignedJob;
use crate::model::{Ending, InTrace, Job, Launch, MarkKind, State, Trace, TraceId, is_timeout};
use crate::thresholds::{
    HUNG_AT_CTRL_C_SECONDS, LONGEST_GRACE_SECONDS, NOTICEABLE_WAIT_SECONDS,
    SHORTEST_TIMEOUT_SECONDS, SHORTEST_UNSEEN_TIMEOUT_SECONDS,
};

/// The names are the values of the column `ranks.ending`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    /// It raised an error of its own, crashed, or exited with a failure.
    Failed,
    /// Its journal just stops, while its peers lived to record their end.
    Killed,
    Finished,
    /// It failed because a peer was absent or gone.
    LostPeers,
    /// It was told to stop.
    Stopped,
    /// It was still there, or the record does not say.
    Unknown,
}

impl Outcome {
    /// It ended for a reason of its own, and so waits for no one.
    pub fn is_gone(self) -> bool {
        self.is_failure() || self == Outcome::Finished
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Outcome::Failed | Outcome::Killed)
    }
}

type Outcomes = IndexVec<TraceId, Outcome>;

pub fn of_every_rank(job: &Job) -> Outcomes {
    let mut outcomes: Outcomes = job.traces.iter().map(by_own_record).collect();
    // Launchers follow one rank's failure with SIGKILL for the rest, which then says nothing about
    // them.
    if outcomes.contains(&Outcome::Failed) {
        return outcomes;
    }
    let unknown = job
        .trace_ids()
        .filter(|&trace| outcomes[trace] == Outcome::Unknown);
    let killed: Vec<TraceId> = unknown
        .filter(|&trace| was_killed(job, trace, &outcomes))
        .collect();
    for trace in killed {
        let gave_up = waited_for_its_device(job.trace(trace), SHORTEST_UNSEEN_TIMEOUT_SECONDS);
        outcomes[trace] = if gave_up {
            Outcome::LostPeers
        } else {
            Outcome::Killed
        };
    }
    outcomes
}

fn by_own_record(trace: &Trace) -> Outcome {
    match &trace.ending {
        Some(ending) if ending.is_secondary() => Outcome::LostPeers,
        Some(ending)
            if ending.is_abort() && waited_for_its_device(trace, SHORTEST_TIMEOUT_SECONDS) =>
        {
            Outcome::LostPeers
        }
        Some(Ending::Exited { failed: false }) => Outcome::Finished,
        Some(Ending::Signalled { .. }) | None if has_left_the_job(trace) => Outcome::Finished,
        Some(Ending::Signalled { .. }) => Outcome::Stopped,
        Some(Ending::Killed { .. }) => Outcome::Killed,
        Some(_) => Outcome::Failed,
        None => Outcome::Unknown,
    }
}

/// NCCL's watchdog ends a wait by aborting the process, which is then a victim and not a rank that
/// crashed.
fn waited_for_its_device(trace: &Trace, seconds: f64) -> bool {
    let Some(queued) = trace.calls().rfind(|call| call.signature().is_queued()) else {
        return false;
    };
    let was_waiting = queued.state != State::Done
        || trace
            .snapshot
            .as_ref()
            .is_some_and(|snapshot| snapshot.waiting);
    was_waiting
        && trace
            .log
            .as_ref()
            .is_some_and(|log| log.quiet_seconds() >= seconds)
}

/// It destroyed its groups with nothing of its own unfinished, and made none since.
fn has_left_the_job(trace: &Trace) -> bool {
    let Some(log) = &trace.log else { return false };
    let since_last_call =
        trace.last_call().map_or(0, |call| log.position(call.id))..log.events.len();
    log.marks_in(since_last_call)
        .any(|(_, mark)| mark.kind == MarkKind::Destroy)
        && !trace.calls().any(|call| call.state.is_pending())
}

fn ended_after_a_signal(job: &Job, trace: TraceId) -> bool {
    let last_seen = job.log(trace).map_or(0, |log| log.last_seen);
    let is_recent = |signalled: i64| {
        last_seen.saturating_sub(signalled) < LONGEST_GRACE_SECONDS * 1_000_000_000
    };
    job.launches
        .iter()
        .any(|launch| launch.interrupted_at.is_some() || launch.signalled_at.is_some_and(is_recent))
}

fn was_killed(job: &Job, id: TraceId, outcomes: &Outcomes) -> bool {
    let (trace, launch) = (job.trace(id), job.launch_of(id));
    let Some(log) = job
        .log(id)
        .filter(|log| !trace.limits.cut && !log.is_rewound)
    else {
        return false;
    };
    if let Some(stall) = launch.and_then(Launch::current_stall) {
        return !stall.live_pids.contains(&trace.identity.pid);
    }
    let job_status = launch.and_then(|launch| launch.job_status);
    if ended_after_a_signal(job, id) || job_status == Some(0) {
        return false;
    }
    let outlived_it = |peer: TraceId| {
        // The clocks of two hosts cannot be compared.
        let may_be_later = job.trace(peer).identity.host != trace.identity.host
            || job.log(peer).and_then(|log| log.ended_at) >= Some(log.last_seen);
        matches!(outcomes[peer], Outcome::LostPeers | Outcome::Stopped) && may_be_later
    };
    let was_alone = job.world_size == Some(1) && job_status.is_some();
    // Without a launcher's word, ranks that were only told to stop may all have been preempted.
    let has_witness = job_status.is_some() || outcomes.contains(&Outcome::LostPeers);
    was_alone || (has_witness && job.trace_ids().any(outlived_it))
}

impl AlignedJob {
    pub fn outcome(&self, of: impl InTrace) -> Outcome {
        self.outcomes[of.trace()]
    }

    pub fn traces_with(&self, outcome: Outcome) -> impl Iterator<Item = TraceId> {
        self.trace_ids()
            .filter(move |&trace| self.outcomes[trace] == outcome)
    }

    /// For how long a rank is known to have made no progress.
    pub fn quiet_seconds(&self, of: impl InTrace) -> Option<f64> {
        let log = self.log(of)?;
        let stall = self
            .launch_of(of)
            .and_then(Launch::current_stall)
            .filter(|stall| stall.at >= log.last_progress);
        Some(
            log.quiet_seconds()
                .max(stall.map_or(0.0, |stall| stall.seconds)),
        )
    }

    /// Whether the rank stood still for as long as the user calls a stall. A dump is taken to be of
    /// one.
    pub fn has_stalled(&self, of: impl InTrace) -> bool {
        let mut limit = self.setup(of).map_or(0.0, |setup| setup.stall_after);
        if self
            .launches
            .iter()
            .any(|launch| launch.by_keyboard && launch.interrupted_at.is_some())
        {
            limit = limit.min(HUNG_AT_CTRL_C_SECONDS);
        }
        let went_on = self
            .launches
            .iter()
            .any(|launch| launch.job_status == Some(0) && launch.killed_at.is_none());
        // Some waits end unseen, so a rank may still show the stall that the job has just left.
        let resumed = self.launch_of(of).and_then(Launch::running_again_since);
        let is_too_soon = resumed.zip(self.log(of)).is_some_and(|(resumed, log)| {
            (log.last_seen.saturating_sub(resumed) as f64) < limit * 1e9
        });
        !self.trace(of).shows().whole_life
            || self.was_seen_still(of.trace())
            || (!went_on && !is_too_soon && limit > 0.0 && self.quiet_seconds(of) >= Some(limit))
    }

    /// Whether its backend gave up waiting, rather than losing a connection to a rank that we
    /// cannot see.
    pub fn timed_out(&self, of: impl InTrace) -> bool {
        if self.outcome(of) != Outcome::LostPeers {
            return false;
        }
        if let Some(Ending::Raised { message, .. }) = &self.trace(of).ending {
            return is_timeout(message);
        }
        if self.log(of).is_none_or(|log| log.timeout.is_some()) {
            return true;
        }
        let every_rank_is_seen = self.traces.len() as u32 >= self.world_size.unwrap_or(0);
        every_rank_is_seen
            && self
                .quiet_seconds(of)
                .is_none_or(|quiet| quiet >= NOTICEABLE_WAIT_SECONDS)
    }

    pub fn is_hung(&self, of: impl InTrace) -> bool {
        self.has_stalled(of) || self.timed_out(of)
    }

    /// It hung, or failed for want of a peer.
    pub fn came_to_harm(&self, of: impl InTrace) -> bool {
        self.is_hung(of) || self.outcome(of) == Outcome::LostPeers
    }

    /// Only a block of its program was recorded.
    pub fn may_have_gone_on(&self, of: impl InTrace) -> bool {
        self.setup(of).is_some_and(|setup| setup.scoped)
    }

    /// Whether the job was told to stop, and the SIGKILL that follows may be what ended this rank.
    pub fn ended_after_a_signal(&self, trace: TraceId) -> bool {
        ended_after_a_signal(self, trace)
    }

    /// `tracediff run` itself was told to stop.
    pub fn was_interrupted(&self) -> bool {
        self.launches
            .iter()
            .any(|launch| launch.interrupted_at.is_some())
    }

    /// The ranks that had not finished when their records ended.
    pub fn unfinished_traces(&self) -> Vec<TraceId> {
        let hangs_at_exit =
            |trace: TraceId| self.has_stalled(trace) && self.trace(trace).ending.is_none();
        self.trace_ids()
            .filter(|&trace| self.outcome(trace) != Outcome::Finished || hangs_at_exit(trace))
            .collect()
    }
}
