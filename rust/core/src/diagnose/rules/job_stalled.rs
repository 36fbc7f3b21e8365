//! No rank makes progress, and none is seen to wait for another.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::model::{Launch, TraceId};
use crate::wording::phrases::location;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "job-stalled",
    title: "No rank makes progress, and none is seen to wait for another",
    meaning: "The ranks are idle or wait for their GPUs, outside any recorded call. A job that keeps its CPUs busy, \
        compiling say, is not called stalled. `tracediff.record()` cannot tell the two apart, so \
        there the verdict is inconclusive.",
    remedies: &[FIX, ON_THE_GPU],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "see in the stacks what the ranks wait for; if that is expected to take this long, \
        raise `--stall-after`",
    example: "
         dist.all_reduce(x)
        -time.sleep(1e6)
    ",
};

const ON_THE_GPU: Remedy = Remedy {
    heading: "Ranks wait for their GPUs",
    help: "a kernel has not ended, and it may be one that waits for other ranks: rerun with \
        CUDA_LAUNCH_BLOCKING=1, so that the stacks show the line that launched it",
    example: "",
};

pub struct JobStalled {
    /// The ranks that left a stack.
    traces: Vec<TraceId>,
    seconds: f64,
    /// Only `tracediff run` sees whether quiet ranks are idle, or busy with something that is not
    /// recorded.
    is_known_to_be_idle: bool,
}

pub fn check(job: &AlignedJob) -> Option<JobStalled> {
    if !job.shows().whole_life {
        return None;
    }
    let is_known_to_be_idle = job.launches.iter().any(ended_in_a_stall);
    let unfinished = job.unfinished_traces();
    let all_are_quiet = job.launches.is_empty()
        && !unfinished.is_empty()
        && unfinished.iter().all(|&trace| job.has_stalled(trace));
    (is_known_to_be_idle || all_are_quiet).then(|| JobStalled {
        traces: job
            .trace_ids()
            .filter(|&trace| !job.stack(trace).is_empty())
            .collect(),
        seconds: job
            .trace_ids()
            .filter_map(|trace| job.quiet_seconds(trace))
            .reduce(f64::min)
            .unwrap_or(0.0),
        is_known_to_be_idle,
    })
}

fn ended_in_a_stall(launch: &Launch) -> bool {
    launch.current_stall().is_some() && (launch.job_status != Some(0) || launch.killed_at.is_some())
}

impl Describe for JobStalled {
    fn describe(self, job: &AlignedJob) -> Draft {
        let is_on_gpu = self.traces.iter().any(|&trace| job.waits_for_device(trace));
        let may_wait_unseen = is_on_gpu
            || job
                .trace_ids()
                .any(|trace| !job.other_libraries(trace).is_empty());
        let summary = format!(
            "the job has made no progress for {:.0} s, though no rank is seen to wait {}",
            self.seconds,
            if may_wait_unseen {
                "in a recorded call"
            } else {
                "for another"
            }
        );
        let remedy = if is_on_gpu { &ON_THE_GPU } else { &FIX };
        let whereabouts = |trace: TraceId| {
            let frame = &job.stack(trace)[0];
            let gpu = if job.waits_for_device(trace) {
                ", waiting for its GPU"
            } else {
                ""
            };
            format!("in {} ({}){gpu}", frame.function, location(frame))
        };
        Draft {
            suspects: job.ranks(&self.traces),
            sides: sides::grouped(job, &self.traces, whereabouts),
            causes: causes::on_stack(job, &self.traces),
            ..if self.is_known_to_be_idle {
                Draft::error(summary, remedy)
            } else {
                Draft::undecided(summary, remedy)
            }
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
    fn only_a_launcher_can_tell_that_the_ranks_are_idle() {
        let job = Scenario::new(&["barrier 1>2 stuck"; 2]);
        job.suspects(&PAGE, &[0, 1])
            .rated(Severity::Warning, Status::Inconclusive);
        job.launcher(&[json!({"fact": "stall", "seconds": 60, "live_pids": [1, 2]})])
            .suspects(&PAGE, &[0, 1])
            .rated(Severity::Error, Status::Faulty);
    }
}
