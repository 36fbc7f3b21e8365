//! `tracediff attach` watched a job, and saw no hang.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::rank_state::RankState;
use crate::model::TraceId;
use crate::wording::phrases::{agreeing, ranks};
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "no-hang-seen",
    title: "`tracediff attach` watched a job, and saw no hang",
    meaning: "A job in which no rank waited throughout is ok. If some waited for ranks that were \
        still at work, or if nothing moved and no rank was seen to wait, the verdict is \
        inconclusive.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "if the job still seems to hang, attach again with a longer `--watch`",
    example: "",
};

pub struct NoHangSeen {
    seconds: f64,
    working: Vec<TraceId>,
    waiting: Vec<TraceId>,
}

pub fn check(job: &AlignedJob) -> Option<NoHangSeen> {
    let watches = job.traces.iter().filter_map(|trace| trace.watch.as_ref());
    let those = |is_one: fn(RankState) -> bool| {
        job.trace_ids()
            .filter(|&trace| is_one(job.rank_state(trace)))
            .collect()
    };
    let is_circling = |&trace: &TraceId| job.trace(trace).is_circling();
    let mut working: Vec<TraceId> = those(|state| state == RankState::Working);
    working.extend(job.trace_ids().filter(is_circling));
    Some(NoHangSeen {
        seconds: watches.map(|watch| watch.seconds).reduce(f64::min)?,
        working,
        waiting: those(|state| matches!(state, RankState::Waits(_) | RankState::WaitsForDevice)),
    })
}

impl Describe for NoHangSeen {
    fn describe(self, job: &AlignedJob) -> Draft {
        let Self {
            seconds,
            working,
            waiting,
        } = self;
        let summary = match (working.is_empty(), waiting.is_empty()) {
            (false, true) => {
                return Draft::note(
                    format!("the job moved in the {seconds:.0} s that it was watched"),
                    &FIX,
                );
            }
            (false, false) => format!(
                "{} waited for all of {seconds:.0} s, but {} {} still at work",
                ranks(job, &waiting),
                ranks(job, &working),
                agreeing(&working, "is", "are")
            ),
            (true, _) => {
                format!("nothing moved in {seconds:.0} s, but no rank is seen to wait for another")
            }
        };
        Draft {
            is_undecided: true,
            sides: sides::grouped(job, &working, |trace| sides::whereabouts(job, trace)),
            causes: causes::on_stack(job, &working),
            ..Draft::note(summary, &FIX)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    #[test]
    fn a_job_that_moves_is_not_hung() {
        Scenario::of_stacks(&["barrier(line=3,step=1) barrier(line=3,step=2)"; 2])
            .finds(&PAGE)
            .rated(Severity::Note, Status::Ok);
    }

    #[test]
    fn a_rank_that_works_or_sleeps_for_a_stated_time_is_not_stuck() {
        for late in ["own(line=2,step=1) own(line=2,step=2)", "own(line=1)"] {
            Scenario::of_stacks(&["barrier(line=3)", late])
                .source("time.sleep(30)\nwork()\nbarrier()\n")
                .finds(&PAGE)
                .rated(Severity::Note, Status::Inconclusive);
        }
    }
}
