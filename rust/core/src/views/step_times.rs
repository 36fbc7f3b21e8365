//! Where the time of each rank's steps goes.

use serde::Serialize;

use super::columns::{Column, Table, category, column, int};
use crate::evidence::{AlignedJob, pace};
use crate::model::{CallView, Event, EventLog, MarkKind, Op, Purpose, Rank, Signature, TraceId};

/// One step of one rank. Times are in nanoseconds, and `None` where the files do not show them.
#[derive(Clone, Default, Serialize)]
pub struct StepTime {
    rank: Rank,
    step: u32,
    is_device_time: bool,
    total: i64,
    loading: Option<i64>,
    forward: Option<i64>,
    backward: Option<i64>,
    waiting: Option<i64>,
    optimizer: Option<i64>,
    calls: Option<u32>,
    bytes: Option<u64>,
    backward_passes: Option<u32>,
    /// The backward passes in which DDP or FSDP reduced gradients.
    reductions: Option<u32>,
    /// Its calls were queued on a GPU, so the host did not wait in them.
    is_queued: bool,
}

impl StepTime {
    fn other(&self) -> i64 {
        let parts = [
            self.loading,
            self.forward,
            self.backward,
            self.waiting,
            self.optimizer,
        ];
        parts
            .into_iter()
            .flatten()
            .fold(self.total, i64::saturating_sub)
            .max(0)
    }
}

fn add(sum: &mut Option<i64>, time: i64) {
    *sum = Some(sum.unwrap_or(0).saturating_add(time));
}

fn count(sum: &mut Option<u32>, more: bool) {
    *sum = Some(sum.unwrap_or(0).saturating_add(more.into()));
}

fn reduces_gradients(call: CallView) -> bool {
    match call.site().purpose {
        Some(Purpose::DdpBucket { .. }) => true,
        Some(Purpose::FsdpUnit { .. }) => matches!(call.op(), Op::ReduceScatter | Op::AllReduce),
        _ => false,
    }
}

/// Which passes a rank is in. Checkpointing nests them.
#[derive(Default)]
struct Passes {
    is_in_forward: bool,
    backward_depth: u32,
    has_reduced: bool,
    /// The last event was a DDP bucket whose end the host waits for, inside torch.
    follows_bucket: bool,
}

impl Passes {
    fn mark(&mut self, kind: MarkKind, step: &mut StepTime) {
        self.follows_bucket = false;
        match kind {
            MarkKind::Forward => self.is_in_forward = true,
            MarkKind::ForwardEnd { .. } => self.is_in_forward = false,
            MarkKind::Backward(_) => self.backward_depth += 1,
            MarkKind::BackwardEnd => {
                self.backward_depth = self.backward_depth.saturating_sub(1);
                if self.backward_depth == 0 {
                    count(&mut step.backward_passes, true);
                    count(&mut step.reductions, std::mem::take(&mut self.has_reduced));
                }
            }
            MarkKind::Step { .. } => *self = Self::default(),
            _ => {}
        }
    }

    fn call(&mut self, call: CallView, step: &mut StepTime) {
        let signature = call.signature();
        self.has_reduced |= reduces_gradients(call);
        self.follows_bucket = signature.blocks_host()
            && matches!(
                call.site().purpose,
                Some(Purpose::DdpBucket { .. } | Purpose::DdpUsedParameters { .. })
            );
        step.is_queued |= signature.is_queued();
        count(&mut step.calls, true);
        step.bytes = step
            .bytes
            .map(|sum| sum.saturating_add(signature.bytes().unwrap_or(0)));
    }
}

/// A step lasts from the end of one optimizer step to the end of the next. The first has no known
/// beginning, and is left out.
fn recorded(job: &AlignedJob, trace: TraceId, log: &EventLog) -> Vec<StepTime> {
    let empty = StepTime {
        rank: job.rank(trace),
        waiting: Some(0),
        calls: Some(0),
        bytes: Some(0),
        ..StepTime::default()
    };
    let (mut steps, mut step, mut passes) = (Vec::new(), empty.clone(), Passes::default());
    let (mut waits, mut has_begun) = (log.waits.iter().peekable(), false);
    let mut previous = log.times.front().map_or(0, |time| time.at);
    for time in &log.times {
        let Some(&event) = log.events.get(time.position as usize) else {
            break;
        };
        let length = time.at.saturating_sub(previous).max(0);
        previous = time.at;
        let mut waited = 0;
        while let Some(wait) = waits.next_if(|wait| wait.position <= time.position) {
            waited += 1000 * i64::from(wait.microseconds);
        }
        let mark = log.mark_at(time.position as usize);
        let kind = mark.map(|mark| mark.kind);
        if passes.follows_bucket && kind == Some(MarkKind::BackwardEnd) {
            waited = length;
        }
        let fetch = length.min(1000 * i64::from(time.fetch_microseconds));
        let waited = waited.min(length - fetch);
        let work = length - fetch - waited;
        step.total = step.total.saturating_add(length);
        add(&mut step.waiting, waited);
        match kind {
            Some(MarkKind::Batch) => add(&mut step.loading, fetch),
            Some(MarkKind::Step { .. }) => add(&mut step.optimizer, work),
            _ if passes.backward_depth > 0 => add(&mut step.backward, work),
            _ if passes.is_in_forward => add(&mut step.forward, work),
            _ => {}
        }
        if let Event::Call(call) = event {
            passes.call(job.trace(trace).call(call), &mut step);
        }
        let Some(mark) = mark else { continue };
        passes.mark(mark.kind, &mut step);
        if let MarkKind::Step { .. } = mark.kind {
            let ended = std::mem::replace(&mut step, empty.clone());
            steps.extend(has_begun.then_some(StepTime {
                step: mark.step,
                ..ended
            }));
            has_begun = true;
        }
    }
    steps
}

/// Profiles and timed dumps show only how long each step waited.
fn profiled(job: &AlignedJob) -> Vec<StepTime> {
    let Some(pace) = pace::of(job) else {
        return Vec::new();
    };
    let mut steps = Vec::new();
    for trace in job.trace_ids() {
        let own = job.trace(trace);
        let is_device_time =
            !own.kernels.is_empty() && !own.stream.signatures.iter().all(Signature::blocks_host);
        steps.extend(pace.steps.iter().map(|(&step, shares)| StepTime {
            rank: job.rank(trace),
            step,
            is_device_time,
            total: shares[trace].length,
            waiting: Some(shares[trace].waited),
            ..StepTime::default()
        }));
    }
    steps
}

pub fn step_times(job: &AlignedJob) -> Vec<StepTime> {
    let logs = job
        .trace_ids()
        .filter_map(|trace| Some((trace, job.log(trace)?)));
    let steps: Vec<_> = logs
        .flat_map(|(trace, log)| recorded(job, trace, log))
        .collect();
    if steps.is_empty() {
        profiled(job)
    } else {
        steps
    }
}

pub fn table(job: &AlignedJob) -> Table {
    let rows = step_times(job);
    let time = |part: fn(&StepTime) -> Option<i64>| column(Column::Duration, &rows, part);
    vec![
        ("rank", int(&rows, |row| Some(row.rank))),
        ("step", int(&rows, |row| Some(row.step))),
        (
            "clock",
            category(
                &rows,
                |row| if row.is_device_time { "device" } else { "host" },
            ),
        ),
        ("total", time(|row| Some(row.total))),
        ("loading", time(|row| row.loading)),
        ("forward", time(|row| row.forward)),
        ("backward", time(|row| row.backward)),
        ("waiting", time(|row| row.waiting)),
        ("optimizer", time(|row| row.optimizer)),
        ("other", time(|row| Some(row.other()))),
        ("calls", int(&rows, |row| row.calls)),
        ("bytes", int(&rows, |row| row.bytes)),
        ("backward_passes", int(&rows, |row| row.backward_passes)),
        ("reductions", int(&rows, |row| row.reductions)),
    ]
}
