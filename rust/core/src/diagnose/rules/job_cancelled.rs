//! The log shows that the job was ended from outside.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::{Cancellation, Ending, SIGHUP, signal_name};
use crate::wording::{Page, Remedy, logs};

pub const PAGE: Page = Page {
    kind: "job-cancelled",
    title: "The log shows that the job was ended from outside",
    meaning: "That is no fault of a rank. But a log cannot show whether the job had been hanging \
        until then, so the verdict is inconclusive.",
    remedies: &[FIX, HUNG_UP],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "if the job had stopped making progress before that, next time look with `tracediff \
        attach` while it hangs, or start it under `tracediff run`",
    example: "",
};

const HUNG_UP: Remedy = Remedy {
    heading: "By SIGHUP",
    help: "its terminal was closed, and torchrun heeds that even under nohup: start it in tmux, or \
        with `setsid`",
    example: "",
};

pub struct JobCancelled(Cancellation);

pub fn check(job: &AlignedJob) -> Option<JobCancelled> {
    let ranked = job.traces.iter().filter_map(|trace| trace.ending.as_ref());
    let mut endings = ranked.chain(job.facts.unranked.iter().map(|process| &process.ending));
    let by_signal = endings.find_map(|ending| match ending {
        Ending::Signalled { signal } if !job.facts.files.is_empty() => {
            Some(Cancellation::Signal(*signal))
        }
        _ => None,
    });
    job.facts.cancelled.or(by_signal).map(JobCancelled)
}

impl Describe for JobCancelled {
    fn describe(self, job: &AlignedJob) -> Draft {
        let summary = match self.0 {
            Cancellation::TimeLimit => "the scheduler ended the job at its time limit".into(),
            Cancellation::Preempted => "the job was preempted".into(),
            Cancellation::NodeFailure | Cancellation::ByScheduler => "the job was cancelled".into(),
            Cancellation::Signal(signal) => {
                format!("the job was told to stop by {}", signal_name(signal))
            }
        };
        let remedy = if self.0 == Cancellation::Signal(SIGHUP) {
            &HUNG_UP
        } else {
            &FIX
        };
        let error = job
            .facts
            .last_traceback
            .as_ref()
            .filter(|ending| ending.is_own_failure())
            .and(logs::last_words(&job.facts));
        Draft {
            details: Vec::from_iter(error),
            ..Draft::undecided(summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn errors_after_the_time_limit_only_follow_from_it() {
        Scenario::of_log(
            "*** JOB 1 ON node1 CANCELLED AT 2026-06-22T17:02:09 DUE TO TIME LIMIT ***\n\
             [rank1]: RuntimeError: Connection closed by peer [192.0.2.1]:4\n\
             [rank0]: BrokenPipeError: [Errno 32] Broken pipe\n",
        )
        .suspects(&PAGE, &[])
        .says("the scheduler ended the job at its time limit");
    }
}
