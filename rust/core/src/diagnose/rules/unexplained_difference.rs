//! The ranks' calls differ, and the files cannot say whether they should.

use crate::align::Wait;
use crate::diagnose::shared::mismatch;
use crate::diagnose::symptoms::mismatch::MismatchedCalls;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "unexplained-difference",
    title: "The ranks' calls differ, and the files cannot say whether they should",
    meaning: "A gloo profiler trace, or an NCCL one from before torch 2.4, does not name a call's \
        group.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "use Flight Recorder dumps, which name each call's group, or record the job with \
        `tracediff run`",
    example: "",
};

pub enum UnexplainedDifference<'a> {
    OtherCalls(&'a MismatchedCalls<'a>),
    MoreCalls(&'a Wait),
}

pub fn check<'a>(job: &AlignedJob, symptom: &'a Symptom) -> Option<UnexplainedDifference<'a>> {
    match &symptom.kind {
        Kind::UncertainMismatch(calls) => Some(UnexplainedDifference::OtherCalls(calls)),
        Kind::Idle(idle) if job.group_of(idle.absence.wait.first()).is_unnamed() => {
            Some(UnexplainedDifference::MoreCalls(idle.absence.wait))
        }
        _ => None,
    }
}

impl Describe for UnexplainedDifference<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        match self {
            Self::OtherCalls(calls) => {
                let summary = "the ranks' calls differ, but these files do not say which group \
                    each ran on, or in which order";
                Draft {
                    suspects: job.ranks(calls.aligned.calls()),
                    sides: mismatch::all_sides(job, calls),
                    ..Draft::undecided(summary, &FIX)
                }
            }
            Self::MoreCalls(wait) => {
                let summary = "some ranks made more calls than others, but these files do not say \
                    on which groups";
                Draft {
                    sides: vec![sides::in_call(job, &wait.waiters)],
                    ..Draft::undecided(summary, &FIX)
                }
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

    /// A profiler trace of one call, on a group that it does not name.
    fn profile(rank: u32, size: u32) -> String {
        let arguments = json!({"Collective name": "allreduce", "In msg nelems": size});
        let event = |name: &str, start: u32, length: u32| {
            json!({
                "ph": "X", "cat": "cpu_op", "name": name,
                "pid": 1, "tid": 1, "ts": start, "dur": length, "args": arguments,
            })
        };
        let events = [
            event("c10d::allreduce_", 1, 9),
            event("record_param_comms", 2, 5),
        ];
        let info = json!({"backend": "nccl", "rank": rank, "world_size": 2});
        json!({"schemaVersion": 1, "distributedInfo": info, "traceEvents": events}).to_string()
    }

    #[test]
    fn calls_that_may_be_on_different_groups_accuse_no_one() {
        Scenario::new(&[""])
            .file("0.json", profile(0, 8))
            .file("1.json", profile(1, 16))
            .suspects(&PAGE, &[0, 1])
            .rated(Severity::Warning, Status::Inconclusive);
    }
}
