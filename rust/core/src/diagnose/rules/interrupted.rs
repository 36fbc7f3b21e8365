//! The job was stopped from outside, or is still running.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::TraceId;
use crate::thresholds::{NOTICEABLE_WAIT_SECONDS, SUSPICIOUS_WAIT_SECONDS};
use crate::wording::phrases::ranks;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "interrupted",
    title: "The job was stopped from outside, or is still running",
    meaning: "Ctrl-C and preemption are no faults. If ranks had by then waited 30 s or more, the \
        verdict is inconclusive.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "if it seemed to hang, rerun it under `tracediff run`, with a `--stall-after` shorter \
        than the wait",
    example: "",
};

pub struct Interrupted {
    was_told_to_stop: bool,
    wait: Option<LastWait>,
}

/// Some ranks were waiting for others when the job stopped.
struct LastWait {
    waiting: Vec<TraceId>,
    late: Vec<TraceId>,
    seconds: f64,
    was_a_stall: bool,
    may_be_a_hang: bool,
}

pub fn check(job: &AlignedJob) -> Option<Interrupted> {
    if !job.shows().whole_life {
        return None;
    }
    let some_did_not_finish = job
        .unfinished_traces()
        .iter()
        .any(|trace| !job.trace(trace).limits.cut);
    let succeeded = job
        .launches
        .iter()
        .any(|launch| launch.job_status == Some(0))
        && !job.was_interrupted();
    let was_told_to_stop = job.was_interrupted() || job.outcomes.contains(&Outcome::Stopped);
    (some_did_not_finish && !succeeded).then(|| Interrupted {
        was_told_to_stop,
        wait: last_wait(job),
    })
}

fn last_wait(job: &AlignedJob) -> Option<LastWait> {
    let late: Vec<TraceId> = job
        .waits
        .chain_ends()
        .filter(|&trace| !job.outcome(trace).is_gone())
        .collect();
    let waiting = job.waits.blocked_by(&late);
    let seconds = waiting
        .iter()
        .filter_map(|trace| job.quiet_seconds(trace))
        .reduce(f64::max)?;
    let was_a_stall = waiting.iter().any(|trace| job.has_stalled(trace));
    (seconds >= NOTICEABLE_WAIT_SECONDS).then_some(LastWait {
        waiting,
        late,
        seconds,
        was_a_stall,
        may_be_a_hang: seconds >= SUSPICIOUS_WAIT_SECONDS,
    })
}

impl Describe for Interrupted {
    fn describe(self, job: &AlignedJob) -> Draft {
        let how = if self.was_told_to_stop {
            "was told to stop"
        } else {
            "was still running, or all its ranks were killed at once"
        };
        let summary = format!("the job {how}; up to then the ranks agreed");
        let Some(wait) = self.wait else {
            return Draft::note(summary, &FIX);
        };
        let remark = if wait.was_a_stall {
            ""
        } else {
            ", which is less than --stall-after"
        };
        let detail = format!(
            "{} had waited {:.0} s for {}{remark}",
            ranks(job, &wait.waiting),
            wait.seconds,
            ranks(job, &wait.late)
        );
        let draft = if wait.may_be_a_hang {
            Draft {
                suspects: job.ranks(&wait.late),
                ..Draft::undecided(summary, &FIX)
            }
        } else {
            Draft::note(summary, &FIX)
        };
        Draft {
            details: vec![detail],
            causes: causes::of_innermost(job, &wait.late),
            ..draft
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    #[test]
    fn ranks_that_are_stopped_at_different_points_are_no_fault() {
        for end in ["terminated", "killed"] {
            Scenario::new(&[format!("barrier barrier {end}"), format!("barrier {end}")])
                .finds(&PAGE)
                .rated(Severity::Note, Status::Ok);
        }
    }

    #[test]
    fn a_long_wait_that_was_cut_short_may_be_a_hang() {
        let job = Scenario::new(&["barrier blocked(40) terminated", "stuck(40) terminated"]);
        job.setups(&vec![json!({"stall_after": 600.0}); 2])
            .suspects(&PAGE, &[1])
            .rated(Severity::Warning, Status::Inconclusive);
    }
}
