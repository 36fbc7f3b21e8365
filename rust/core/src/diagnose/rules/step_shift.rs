//! A hang that is only the symptom: much earlier, a rank skipped or repeated a step's collectives.

use std::collections::BTreeMap;

use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::chain::{self, Effect, Link, LinkKind};
use crate::evidence::shift::{self, Arrival, Shift};
use crate::evidence::{AlignedJob, SharedHistory, largest_first};
use crate::model::{CallRef, Difference, Point};
use crate::wording::phrases::{in_step, location, plural, ranks};
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "step-shift",
    title: "A rank skipped or repeated a step's collectives, and the job hung later",
    meaning: "The backend pairs calls by position, so from then on it paired one rank's batch \
        with the others' batch before or after. The finding gives the collective at which that \
        began; the hang is its symptom.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "skip a step on all ranks or on none: all-reduce the decision first, with \
        `dist.all_reduce(skip, op=dist.ReduceOp.MAX)`",
    example: "
         model = DDP(Net())
         for step in range(8):
             loss = sum(model(x))
             skip = torch.tensor(int((rank, step) == (1, 3)))
        +    dist.all_reduce(skip, op=dist.ReduceOp.MAX)
             if skip:
                 continue
             loss.backward()
         dist.barrier()
    ",
};

// Each pair of ranks costs a pass over both logs.
const MOST_ODD_RANKS_TRIED: usize = 8;
const MOST_USUAL_RANKS_TRIED: usize = 4;
const MOST_SIDES_AT_THE_HANG: usize = 3;

pub struct StepShift<'a> {
    /// Its calls are the first that paired different steps.
    blame: Blame<CallRef>,
    /// By how many steps the odd ranks are ahead. It is negative if they are behind.
    ahead: i64,
    step: Option<u32>,
    crossed: usize,
    causes: Vec<Link>,
    at_the_hang: &'a [Vec<Point>],
}

pub fn check<'a>(job: &AlignedJob, symptom: &'a Symptom) -> Option<StepShift<'a>> {
    if symptom.sides.is_empty() || !can_follow_a_shift(job, &symptom.kind) {
        return None;
    }
    let Shift { crossed, arrivals } = earliest_shift(&symptom.history, &symptom.sides)?;
    let mut by_steps: BTreeMap<i64, Vec<CallRef>> = BTreeMap::new();
    for arrival in &arrivals {
        by_steps
            .entry(arrival.steps)
            .or_default()
            .push(arrival.call);
    }
    let sides = Some(largest_first(by_steps.into_values())).filter(|sides| sides.len() > 1)?;
    let history = SharedHistory::new(job, sides.concat());
    let blame =
        against_the_unusual(&arrivals).unwrap_or_else(|| Blame::decide(&history, &sides, 0));
    let steps_to = |call: CallRef| {
        arrivals
            .iter()
            .find(|arrival| arrival.call == call)
            .map(|arrival| arrival.steps)
    };
    let slowest = arrivals.iter().map(|arrival| arrival.step.max(0)).min()?;
    Some(StepShift {
        ahead: steps_to(blame.odd[0])? - steps_to(blame.rest[0])?,
        step: job.step(blame.rest[0]).or(u32::try_from(slowest).ok()),
        crossed,
        causes: causes::between(&history, &blame),
        at_the_hang: &symptom.sides,
        blame,
    })
}

/// After a shift the ranks reach different places. It makes no rank fail or stop, and changes no
/// call's arguments.
fn can_follow_a_shift(job: &AlignedJob, kind: &Kind) -> bool {
    match kind {
        Kind::Mismatch(calls) => {
            calls.aligned.difference <= Difference::Purpose
                || job.user_frame(calls.blame.odd[0]) != job.user_frame(calls.blame.rest[0])
        }
        Kind::Failure(_) | Kind::Stuck(_) => false,
        _ => true,
    }
}

/// Ranks that end up at the same call may have slipped at different times.
fn earliest_shift(history: &SharedHistory, sides: &[Vec<Point>]) -> Option<Shift> {
    let (everyone, at_hang) = (
        sides.concat(),
        chain::between(history, [&sides[1], &sides[0]]),
    );
    let odd = sides[1..].iter().flatten().take(MOST_ODD_RANKS_TRIED);
    let pairs = odd.flat_map(|&odd| {
        sides[0]
            .iter()
            .take(MOST_USUAL_RANKS_TRIED)
            .map(move |&usual| [odd, usual])
    });
    pairs
        .filter_map(|pair| shift::find(history, &everyone, pair, &at_hang))
        .max_by_key(|shift| shift.crossed)
}

/// Against the ranks that took another number of steps than they usually do, if only some did.
fn against_the_unusual(arrivals: &[Arrival]) -> Option<Blame<CallRef>> {
    let calls = |usual: bool| -> Vec<CallRef> {
        arrivals
            .iter()
            .filter(|arrival| (Some(arrival.steps) == arrival.usual_steps) == usual)
            .map(|arrival| arrival.call)
            .collect()
    };
    Some(Blame::against(calls(false), calls(true)))
        .filter(|blame| !blame.odd.is_empty() && !blame.rest.is_empty())
}

impl Describe for StepShift<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let Blame { odd, rest, is_tie } = &self.blame;
        let what = match self.ahead {
            _ if *is_tie => "fell out of step",
            1.. => "skipped a step's collectives",
            _ => "issued an extra collective",
        };
        let summary = format!(
            "{} {what}{}, and the job hung later",
            subject(job, &self.blame),
            in_step(self.step)
        );
        let (distance, direction) = (
            plural(self.ahead.abs(), "step"),
            if self.ahead > 0 { "ahead" } else { "behind" },
        );
        let mut details = vec![format!(
            "{} paired different steps, with no error",
            plural(self.crossed, "collective")
        )];
        details.extend(
            self.at_the_hang
                .iter()
                .take(MOST_SIDES_AT_THE_HANG)
                .map(|side| in_the_end(job, side)),
        );
        let skips_by_branch = self.causes.first().is_some_and(|link| {
            link.kind == LinkKind::Branch && matches!(link.effect, Some(Effect::Skipped(_)))
        });
        let draft = Draft {
            step: self.step,
            sides: vec![
                sides::side(job, rest, calls::text(job, rest[0])),
                sides::side(
                    job,
                    odd,
                    format!("{}, but {distance} {direction}", calls::text(job, odd[0])),
                ),
            ],
            details,
            causes: self.causes,
            ..Draft::error(summary, &FIX)
                .blaming(job, &self.blame)
                .at(job, rest[0])
        };
        if skips_by_branch {
            draft
        } else {
            draft.with_help_from_chain(job)
        }
    }
}

fn in_the_end(job: &AlignedJob, side: &[Point]) -> String {
    let what = match side[0] {
        Point::Call(call) => format!("issued {}", calls::with_group(job, call)),
        Point::End(trace) => sides::ending(job, trace),
    };
    let place = job
        .user_frame(side[0])
        .map_or(String::new(), |frame| format!(" at {}", location(frame)));
    format!("in the end {} {what}{place}", ranks(job, side))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    const SOURCE: &str = concat!(
        "for batch in loader:\n",
        "    if is_bad(batch):\n",
        "        continue\n",
        "    all_reduce(x)\n",
        "barrier()\n",
    );
    const STEP: &str = "1>2 2>4 all_reduce 4>1 ";

    #[test]
    fn a_skipped_step_is_found_behind_the_hang() {
        let usual = STEP.repeat(5) + "1>2 2>4 all_reduce blocked";
        let skipping = format!(
            "{} 1>2 2>3 3>1 {} 1>5 barrier blocked",
            STEP.repeat(2),
            STEP.repeat(3)
        );
        let found = Scenario::new(&[&usual, &skipping, &usual])
            .source(SOURCE)
            .blames(&PAGE, &[1])
            .at_line(2);
        assert_eq!(found.finding.collective.unwrap().seq, Some(3));
    }

    #[test]
    fn a_rank_that_just_has_fewer_batches_did_not_slip() {
        let usual = STEP.repeat(5) + "1>2 2>4 all_reduce blocked";
        let report = Scenario::new(&[&usual, &(STEP.repeat(5) + "1>5 barrier blocked"), &usual])
            .source(SOURCE)
            .report();
        assert_eq!(report.findings[0].kind, "op-mismatch");
    }
}
