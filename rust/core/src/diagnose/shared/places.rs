//! What the findings from stacks and from unnumbered timeouts have in common.

use crate::diagnose::symptoms::places::{Case, ComparedPlaces};
use crate::diagnose::{Draft, causes};
use crate::evidence::rank_state::{self, RankState};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{CallId, CallRef, Ending, Op, TraceId, is_in_backward};
use crate::wording::phrases::{agreeing, named, ranks};
use crate::wording::{Remedy, calls, sides, values};

impl ComparedPlaces {
    /// `the barrier`, or `a collective` where it has no name.
    pub fn call(&self, job: &AlignedJob) -> String {
        match self.waiting.first().map(|side| job.rank_state(side[0])) {
            Some(RankState::Waits(op)) if op != Op::Other => op.name().into(),
            Some(RankState::WaitsForDevice) => "a call that needs the GPU".into(),
            _ => "a collective".into(),
        }
    }

    /// `ranks 0-1 timed out`, or `ranks 0-1 wait`.
    pub fn waiters(&self, job: &AlignedJob) -> String {
        let all = self.waiting.concat();
        let verb = if all.iter().any(|&trace| job.timed_out(trace)) {
            "timed out"
        } else if job.outcomes.contains(&Outcome::LostPeers) {
            "lost contact with a peer"
        } else {
            agreeing(&all, "waits", "wait")
        };
        format!("{} {verb}", ranks(job, &all))
    }

    pub fn draft(&self, job: &AlignedJob, summary: String, remedy: &'static Remedy) -> Draft {
        let waiters = self.waiting.concat();
        let rest: Vec<TraceId> = waiters
            .iter()
            .copied()
            .filter(|trace| self.odd.binary_search(trace).is_err())
            .collect();
        let idle: Vec<TraceId> = self
            .odd
            .iter()
            .copied()
            .filter(|trace| !waiters.contains(trace))
            .collect();
        let mut all_sides = sides::grouped(job, &waiters, |trace| place(job, trace));
        all_sides.extend(sides::grouped(job, &idle, |trace| place(job, trace)));
        if !self.unseen.is_empty() {
            all_sides.push(sides::without_location(
                self.unseen.clone(),
                "left no sign of a wait",
            ));
        }
        let (odd, has_two_sides) = (
            job.ranks(&self.odd),
            !rest.is_empty() && !self.odd.is_empty(),
        );
        let compared = crate::model::sorted([&waiters[..], &idle].concat());
        let apart =
            rank_state::values_apart(job, &compared, if has_two_sides { &self.odd } else { &[] });
        let mut details = values::differing(job, &apart);
        details.extend(watched(job, &compared));
        Draft {
            suspects: match self.case {
                _ if self.is_sure => Vec::new(),
                Case::Unseen => self.unseen.clone(),
                _ => odd.clone(),
            },
            culprits: if self.is_sure { odd } else { Vec::new() },
            causes: self.causes(job, &rest),
            sides: all_sides,
            details,
            ..Draft::error(summary, remedy)
        }
    }

    fn causes(&self, job: &AlignedJob, rest: &[TraceId]) -> Vec<crate::evidence::chain::Link> {
        let two = match &self.waiting[..] {
            [first, second, ..] if self.case == Case::Apart => Some([&second[..], &first[..]]),
            _ if self.odd.is_empty() || rest.is_empty() => None,
            _ => Some([&self.odd[..], rest]),
        };
        let [odd, rest] = two.unwrap_or([&self.odd, rest]);
        let branches = two.map_or(Vec::new(), |two| rank_state::branches_apart(job, two));
        let mut stop = causes::of_innermost(job, odd);
        stop.retain(|_| self.case == Case::Outside);
        let lines = [
            causes::of_innermost(job, odd),
            causes::of_innermost(job, rest),
            causes::on_stack(job, odd),
        ];
        [stop, branches, lines.concat(), causes::on_stack(job, rest)].concat()
    }
}

fn place(job: &AlignedJob, id: TraceId) -> String {
    let trace = job.trace(id);
    let call = match job.rank_state(id) {
        RankState::Waits(_) if trace.calls().len() > 0 => {
            calls::text(job, CallRef::new(id, CallId::new(0)))
        }
        RankState::Waits(Op::Other) if is_in_backward(job.stack(id)) => "backward".into(),
        RankState::Waits(Op::Other) => "a collective".into(),
        RankState::Waits(op) => op.name().into(),
        RankState::WaitsForDevice => return "waits for its GPU".into(),
        RankState::MayWait => {
            return format!(
                "{}, perhaps waiting for its GPU",
                sides::whereabouts(job, id)
            );
        }
        RankState::BlockedOutsideCollective | RankState::Working => {
            return sides::whereabouts(job, id);
        }
        RankState::Unknown if trace.ending.is_none() => return "did not come".into(),
        RankState::Unknown if job.outcome(id) == Outcome::Finished => return "exited".into(),
        RankState::Unknown => return sides::ending(job, id),
    };
    match &trace.ending {
        None => format!("in {call}"),
        Some(Ending::TimedOut) => format!("timed out in {call}"),
        Some(_) => format!("in {call}, {}", sides::ending(job, id)),
    }
}

fn watched(job: &AlignedJob, traces: &[TraceId]) -> Option<String> {
    let watches = traces
        .iter()
        .filter_map(|&trace| job.trace(trace).watch.as_ref());
    let seconds = watches.map(|watch| watch.seconds).reduce(f64::min)?;
    Some(format!(
        "{} got no further in the {seconds:.0} s that they were watched",
        named(&job.ranks(traces))
    ))
}
