//! The ranks that left a record wait for ones that did not. Those are suspects, and are never
//! accused.

use crate::diagnose::symptoms::places::{Case, ComparedPlaces};
use crate::diagnose::symptoms::unseen::WaitsForUnseen;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{CallRef, Ending, Rank};
use crate::report::Severity;
use crate::wording::phrases::{agreeing, named, ranks};
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "waits-for-unseen",
    title: "The ranks that left a record wait for ones that did not",
    meaning: "A missing file is a gap in the evidence, so those ranks are suspects and the \
        verdict is inconclusive. A timeout in a log is still an error.",
    remedies: &[
        FIX,
        FROM_A_LOG,
        FAILED_LATER,
        ONLY_A_PART,
        HIDDEN,
        ELSEWHERE,
    ],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "add the files of the other nodes and analyse them together; if a rank wrote none, as \
        an idle one may not, read its own log or record the job with `tracediff run`",
    example: "",
};

const FROM_A_LOG: Remedy = Remedy {
    heading: "From a log",
    help: "a silent rank may be the cause, or may have been stopped before it could print: read \
        its own output, and next time record with `tracediff run`, which also shows what an idle \
        rank is doing",
    example: "",
};

const FAILED_LATER: Remedy = Remedy {
    heading: "The awaited rank printed an error after the timeout",
    help: "start with that error: it may have been raised long before, and printed only once a \
        `finally` block stopped waiting for the others; it may also only follow from the timeout",
    example: "",
};

const ONLY_A_PART: Remedy = Remedy {
    heading: "From a part of a log",
    help: "these ranks only waited, and the cause is most likely elsewhere: analyse the whole \
        output of all nodes together",
    example: "",
};

const HIDDEN: Remedy = Remedy {
    heading: "The other ranks' output is not shown",
    help: "get every rank's output, which `--local-ranks-filter` and Ray's removal of repeats hide, \
        or record the job with `tracediff run`",
    example: "",
};

const ELSEWHERE: Remedy = Remedy {
    heading: "They timed out in another call",
    help: "a log does not show whom that other call waited for: record the job with `tracediff \
        run`, or set TORCH_FR_BUFFER_SIZE=2000 and analyse the dumps",
    example: "",
};

pub enum UnseenRanks<'a> {
    ByCalls(&'a WaitsForUnseen<'a>),
    ByPlaces(&'a ComparedPlaces),
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<UnseenRanks<'a>> {
    match &symptom.kind {
        Kind::WaitsForUnseen(waiting) => Some(UnseenRanks::ByCalls(waiting)),
        _ => symptom
            .compared_places(Case::Unseen)
            .map(UnseenRanks::ByPlaces),
    }
}

impl Describe for UnseenRanks<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let has_failed = job.outcomes.contains(&Outcome::LostPeers) && job.shows().only_failures;
        match self {
            Self::ByCalls(waiting) if has_failed => from_a_log(job, waiting),
            Self::ByCalls(waiting @ WaitsForUnseen { wait, unseen }) => {
                let summary = format!(
                    "{} {} for {}, whose record is missing or cut short",
                    ranks(job, &wait.waiters),
                    agreeing(&wait.waiters, "waits", "wait"),
                    named(unseen)
                );
                waiting.complete(job, Draft::undecided(summary, &FIX))
            }
            Self::ByPlaces(places) => {
                let (waiters, call, unseen) =
                    (places.waiters(job), places.call(job), &places.unseen);
                if has_failed {
                    return for_silent(
                        job,
                        unseen,
                        &format!("{waiters} in {call}"),
                        |summary, remedy| places.draft(job, summary, remedy),
                    );
                }
                let summary = format!(
                    "{waiters} in {call}, and there is no stack of {}",
                    named(unseen)
                );
                Draft {
                    severity: Severity::Warning,
                    is_undecided: true,
                    ..places.draft(job, summary, &FIX)
                }
            }
        }
    }
}

/// Where most ranks are not in the log at all, it is only a part, and their silence means nothing.
fn for_silent(
    job: &AlignedJob,
    unseen: &[Rank],
    waiters: &str,
    draft: impl Fn(String, &'static Remedy) -> Draft,
) -> Draft {
    let outside = unseen
        .iter()
        .filter(|&&rank| job.trace_of(rank).is_none())
        .count();
    if outside > job.traces.len() {
        let draft = draft(
            format!("{waiters}, and this log has nothing of most other ranks"),
            &ONLY_A_PART,
        );
        return Draft {
            suspects: Vec::new(),
            ..draft
        };
    }
    let has_aborted = |&rank: &Rank| {
        job.trace_of(rank)
            .is_some_and(|trace| job.trace(trace).ending == Some(Ending::TimedOut))
    };
    if unseen.iter().all(has_aborted) || job.facts.omits_lines {
        let how = if unseen.iter().all(has_aborted) {
            "gave up or aborted too, in a call that the log does not show"
        } else {
            "may have too, since the log leaves lines out"
        };
        return Draft {
            suspects: Vec::new(),
            ..draft(format!("{waiters}, and {} {how}", named(unseen)), &HIDDEN)
        };
    }
    let mut late_errors = job.facts.late_errors.iter();
    if let Some((rank, error)) = late_errors.find(|(rank, _)| unseen.contains(rank)) {
        let summary = format!("{waiters}, and {} did not", named(unseen));
        let mut draft = draft(summary, &FAILED_LATER);
        draft.details.push(format!(
            "after that, rank {rank} {}",
            sides::how_it_ended(error)
        ));
        return draft;
    }
    let verb = agreeing(unseen, "is", "are");
    draft(
        format!(
            "{waiters}, and {} {verb} silent about it in the log",
            named(unseen)
        ),
        &FROM_A_LOG,
    )
}

fn from_a_log(job: &AlignedJob, waiting: &WaitsForUnseen) -> Draft {
    let WaitsForUnseen { wait, unseen } = waiting;
    let other_call = |&rank: &Rank| {
        let trace = job.trace_of(rank)?;
        Some(CallRef::new(trace, job.trace(trace).calls().next()?.id))
    };
    let op = wait
        .waiters
        .iter()
        .map(|&call| job.call(call).op())
        .max()
        .unwrap_or_default();
    let verb = if wait.waiters.iter().any(|call| job.timed_out(call)) {
        "timed out"
    } else {
        "failed"
    };
    let waiters = format!("{} {verb} in {}", ranks(job, &wait.waiters), op.name());
    let Some(elsewhere) = unseen.iter().map(other_call).collect::<Option<Vec<_>>>() else {
        return for_silent(job, unseen, &waiters, |summary, remedy| {
            waiting.complete(job, Draft::error(summary, remedy))
        });
    };
    let summary = format!("{waiters}, and {} in another call", named(unseen));
    let mut draft = waiting.complete(job, Draft::error(summary, &ELSEWHERE));
    draft.sides.pop();
    draft.sides.extend(sides::grouped(job, &elsewhere, |call| {
        calls::with_group(job, call)
    }));
    draft
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Status;
    use crate::testing::Scenario;

    #[test]
    fn a_rank_without_a_file_is_only_a_suspect() {
        Scenario::new(&["barrier blocked", "", "barrier blocked"])
            .suspects(&PAGE, &[1])
            .rated(Severity::Warning, Status::Inconclusive);
    }
}
