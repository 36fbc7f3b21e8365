//! Gradients that DDP reduced for all ranks, but that only some of them applied.

use std::collections::BTreeMap;

use super::standing::Standing;
use super::words::in_step;
use super::{Case, Verdict, causes, judge};
use crate::align::Point;
use crate::explain::History;
use crate::model::{Event, MarkKind, Op, total_elements};
use crate::report::{Finding, Severity};

/// What a rank did between one reduction of gradients and the next.
#[derive(Clone, Copy, Default)]
struct Turn {
    /// How many calls it had made when it stepped, and how many replicated elements it updated.
    step: Option<(u32, u64)>,
    /// The elements that it exchanged by itself, as a job does that brings its replicas back together.
    exchanged: u64,
}

/// Its group, and its number there.
type Reduction = (usize, u32);
type Turns = BTreeMap<Reduction, Turn>;

pub fn check(case: &Case, verdict: &mut Verdict) {
    if verdict.has_error() {
        return;
    }
    let turns: Vec<Turns> = case.job.everyone().map(|who| turns_of(case, who)).collect();
    let skip = first_skip(&turns).and_then(|(reduction, stepper)| describe(case, &turns, reduction, stepper));
    verdict.findings.extend(skip);
}

/// The first reduction that some ranks applied and others did not, with one that did.
fn first_skip(turns: &[Turns]) -> Option<(Reduction, usize)> {
    let mut steppers: BTreeMap<Reduction, (usize, u64)> = BTreeMap::new();
    for (who, own) in turns.iter().enumerate() {
        steppers.extend(own.iter().filter_map(|(&reduction, turn)| Some((reduction, (who, turn.step?.1)))));
    }
    steppers.into_iter().find_map(|(reduction, (stepper, elements))| {
        let skipper = turns.iter().find(|own| own.get(&reduction).is_some_and(|turn| turn.step.is_none()))?;
        let mended = skipper.range(reduction..).any(|(_, turn)| 2 * turn.exchanged >= elements);
        (!mended).then_some((reduction, stepper))
    })
}

/// Empty for a rank that never steps, or whose hook may step for it.
fn turns_of(case: &Case, who: usize) -> Turns {
    let (trace, mut turns) = (case.trace(who), Turns::new());
    let Some(story) = trace.story.as_ref().filter(|story| !story.setup.comm_hook) else { return turns };
    if !story.marks.iter().any(|mark| mark.kind == MarkKind::Step && mark.detail > 0) {
        return turns;
    }
    let (mut begun, mut turn, mut calls) = (None, Turn::default(), 0);
    for event in &story.events {
        match *event {
            Event::Call(call) => {
                calls = call + 1;
                let signature = trace.signature(call);
                if trace.site(call).purpose.starts_with("DDP gradient") {
                    let key = (case.alignment.group_id(&case.job, who, call), trace.call(call).seq);
                    let ended = std::mem::take(&mut turn);
                    turns.extend(begun.replace(key).map(|key| (key, ended)));
                } else if matches!(signature.op, Op::Broadcast | Op::AllReduce | Op::AllGather | Op::Recv) {
                    turn.exchanged += total_elements(signature.payload());
                }
            }
            Event::Mark(mark) => {
                let mark = &story.marks[mark as usize];
                if mark.kind == MarkKind::Step && mark.detail > 0 {
                    turn.step.get_or_insert((calls, mark.detail));
                }
            }
            _ => {}
        }
    }
    // A rank that did not finish may just not have come to its step.
    turns.extend(begun.filter(|_| case.standings[who] == Standing::Finished).map(|key| (key, turn)));
    turns
}

fn describe(case: &Case, turns: &[Turns], reduction: Reduction, stepper: usize) -> Option<Finding> {
    let group = &case.alignment.groups[reduction.0];
    let (seat, (calls, _)) = (group.seat(stepper)?, turns[stepper][&reduction].step?);
    // The ranks are compared at the group's next collective, which lies just beyond the branch.
    let next =
        seat.lane.collectives.iter().find(|&&call| call >= calls).map(|&call| case.trace(stepper).call(call).seq);
    let [stepped, skipping] = [true, false].map(|stepped| -> Vec<Point> {
        let did = |who: usize| turns[who].get(&reduction).is_some_and(|turn| turn.step.is_some() == stepped);
        let seats = group.seats.iter().filter(|seat| did(seat.who));
        seats.map(|seat| Point { who: seat.who, call: next.and_then(|seq| seat.find(&case.job, seq)) }).collect()
    });
    let mut sides = [stepped, skipping.clone()];
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    let history = History::new(&case.job, &case.alignment, &sides.concat());
    let judgement = judge::judge(case, &history, &sides, case.job.missing_ranks().len());
    let what = match () {
        _ if !judgement.decided => "disagreed on whether to step the optimizer",
        _ if judgement.ours == skipping => "skipped an optimizer step that the others took",
        _ => "took an optimizer step that the others did not",
    };
    let step = case.step(Point::at(stepper, seat.find(&case.job, reduction.1)?));
    let summary = format!("{} {what}{}", causes::subject(case, &judgement), in_step(step));
    let mut finding = Finding::new("skipped-optimizer-step", Severity::Warning, summary);
    judgement.name_ranks(case, &mut finding);
    finding.step = step;
    finding.details.push("DDP shares gradients and not weights, so the replicas differ from then on".into());
    finding.causes = causes::between(case, &history, &judgement);
    Some(finding)
}
