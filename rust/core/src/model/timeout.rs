//! A call that outlived its group's timeout, and what is needed to see the job as it was then.
//!
//! NCCL's backends do not raise at a timeout. They abort the call, and the rank runs on with a
//! result that was never computed. So all that follows a timeout is a consequence.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CallId, LocalGroupId, MarkKind, Snapshot, State, Trace};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timeout {
    pub group: LocalGroupId,
    /// The group's timeout.
    pub seconds: f64,
    /// The last time at which the backend had not yet given up.
    pub at: i64,
}

/// A stretch of time in which a rank made no progress.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pause {
    pub began: i64,
    pub ended: i64,
    /// Where it stood, each with its position among the events. Like `unfinished`, by time.
    pub stacks: Vec<(i64, (usize, Snapshot))>,
    pub unfinished: Vec<(i64, Vec<CallId>)>,
}

/// The last that was seen by `time`, or else the first after it.
fn nearest<T>(seen: &[(i64, T)], time: i64) -> Option<&T> {
    let earlier = seen.iter().rfind(|(at, _)| *at <= time);
    earlier.or(seen.first()).map(|(_, value)| value)
}

impl Trace {
    /// Drops what the rank did from one of its events on.
    pub fn truncate(&mut self, position: usize) {
        let Some(log) = &mut self.log else { return };
        let calls = log
            .call_positions
            .raw
            .partition_point(|&own| (own as usize) < position);
        let is_step = |kind| matches!(kind, MarkKind::Step { .. });
        let later_marks = log.marks_in(position..log.events.len());
        let steps = later_marks.filter(|(_, mark)| is_step(mark.kind)).count();
        log.optimizer_steps = log.optimizer_steps.saturating_sub(steps as u32);
        log.step_times
            .truncate(log.step_times.len().saturating_sub(steps));
        log.events.truncate(position);
        log.call_positions.truncate(calls);
        log.times.retain(|time| (time.position as usize) < position);
        log.waits.retain(|wait| wait.position as usize <= position);
        log.rejections.retain(|&(call, _)| call < calls);
        log.handling.retain(|handled| handled.position <= position);
        self.times.truncate(calls);
        Arc::make_mut(&mut self.stream).calls.truncate(calls);
    }

    /// Makes this the trace of a process that is still there at `time`. It stays as it is if it
    /// ends before that, or no longer reaches back so far.
    pub fn rewind(&mut self, time: i64) {
        let Some(log) = self.log.as_ref().filter(|log| log.last_seen > time) else {
            return;
        };
        let mut pauses = log.pauses.iter();
        let pause = pauses.find(|pause| (pause.began..pause.ended).contains(&time));
        let stood = pause.and_then(|pause| nearest(&pause.stacks, time).cloned());
        let unfinished = pause.and_then(|pause| nearest(&pause.unfinished, time).cloned());
        let last_progress = pause.map_or(time, |pause| pause.began);
        let last = log.times.iter().rfind(|event| event.at <= time);
        let at_work = last.map(|last| (last.position as usize + 1, Snapshot::default()));
        let Some((position, snapshot)) = stood.or(at_work) else {
            return;
        };
        self.truncate(position);
        let calls = &mut Arc::make_mut(&mut self.stream).calls;
        for call in unfinished.into_iter().flatten() {
            if let Some(call) = calls.get_mut(call) {
                call.state = State::Pending;
            }
        }
        (self.snapshot, self.ending) = (Some(snapshot), None);
        if let Some(log) = &mut self.log {
            (log.last_progress, log.last_seen, log.ended_at) = (last_progress, time, None);
            (log.is_rewound, log.last_call_retired) = (true, false);
        }
    }
}
