//! A record covers only part of the job.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::TraceId;
use crate::wording::phrases::{listed, ranks};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "partial-history",
    title: "A record covers only part of the job",
    meaning: "A journal dropped its oldest records, a dump was written before those of other \
        ranks, the recorder could not hook a part of torch, or the job has loaded a library that \
        communicates without `torch.distributed`.",
    remedies: &[FIX, TOO_LARGE, HOOK_IS_MISSING, OTHER_LIBRARY],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "raise `--journal-megabytes` to keep more; take all ranks' dumps at the same time",
    example: "",
};

const TOO_LARGE: Remedy = Remedy {
    heading: "The recording is very large",
    help: "`report.alignment` compares all the calls that the journals hold, and needs more memory",
    example: "",
};

const HOOK_IS_MISSING: Remedy = Remedy {
    heading: "A hook is missing",
    help: "this version of torch differs from those that tracediff knows; upgrade tracediff",
    example: "",
};

const OTHER_LIBRARY: Remedy = Remedy {
    heading: "Another library communicates",
    help: "a rank that waits in that library has no pending call here; if the job hangs, compare \
        the ranks' stacks",
    example: "",
};

pub enum PartialHistory<'a> {
    OtherLibraries(&'a [String]),
    WrittenTooEarly(Vec<TraceId>),
    OldestRecordsDropped(Vec<TraceId>),
    OldestRecordsUnread(Vec<TraceId>),
    HooksAreMissing(&'a [String]),
}

pub fn check(job: &AlignedJob) -> Vec<PartialHistory<'_>> {
    let traces_that = |holds: &dyn Fn(TraceId) -> bool| {
        Some(
            job.trace_ids()
                .filter(|&trace| holds(trace))
                .collect::<Vec<_>>(),
        )
        .filter(|traces| !traces.is_empty())
    };
    let mut missing_hooks = job
        .trace_ids()
        .filter_map(|trace| job.setup(trace))
        .map(|setup| &setup.missing_hooks[..]);
    let found = [
        traces_that(&|trace| job.alignment.stale[trace]).map(PartialHistory::WrittenTooEarly),
        traces_that(&|trace| job.trace(trace).limits.is_shortened)
            .map(PartialHistory::OldestRecordsUnread),
        traces_that(&|trace| {
            let limits = job.trace(trace).limits;
            job.log(trace).is_some() && limits.lacks_start && !limits.is_shortened
        })
        .map(PartialHistory::OldestRecordsDropped),
        missing_hooks
            .find(|hooks| !hooks.is_empty())
            .map(PartialHistory::HooksAreMissing),
        job.trace_ids()
            .map(|trace| job.other_libraries(trace))
            .find(|libraries| !libraries.is_empty())
            .map(PartialHistory::OtherLibraries),
    ];
    found.into_iter().flatten().collect()
}

impl Describe for PartialHistory<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let of_record = |traces: Vec<TraceId>, what: &str| {
            Draft::note(format!("the record of {} {what}", ranks(job, traces)), &FIX)
        };
        match self {
            Self::WrittenTooEarly(traces) => of_record(
                traces,
                "was written before collectives that other ranks finished, so it does not show \
                    how the job ended",
            ),
            Self::OldestRecordsDropped(traces) => of_record(
                traces,
                "reached its size limit, so its oldest records were dropped",
            ),
            Self::OldestRecordsUnread(traces) => {
                let summary = format!(
                    "the recording is so large that only the latest calls of {} were compared",
                    ranks(job, traces)
                );
                Draft::note(summary, &TOO_LARGE)
            }
            Self::OtherLibraries(libraries) => {
                let summary = format!(
                    "the job has loaded {}, whose own communication is not recorded",
                    listed(libraries, 3)
                );
                Draft::note(summary, &OTHER_LIBRARY)
            }
            Self::HooksAreMissing(hooks) => {
                let summary = format!(
                    "the recorder could not hook {}, so the recording lacks what that shows",
                    listed(hooks, 6)
                );
                Draft::note(summary, &HOOK_IS_MISSING)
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
    fn a_dump_that_was_written_early_accuses_no_one() {
        Scenario::of_dumps(&[
            "all_reduce all_reduce",
            "all_reduce all_reduce",
            "all_reduce",
        ])
        .finds(&PAGE)
        .rated(Severity::Note, Status::Ok);
    }

    #[test]
    fn a_missing_hook_is_named() {
        Scenario::new(&["finished"])
            .setups(&[json!({"missing_hooks": ["Optimizer.step"]})])
            .finds(&PAGE)
            .advises(&HOOK_IS_MISSING);
    }
}
