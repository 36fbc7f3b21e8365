//! Ranks wait for each other in a cycle, or all sit in one collective that never ends.

use super::judge::{self, Judgement};
use super::standing::Standing;
use super::words::in_step;
use super::{Case, Verdict, backward, causes, shift};
use crate::align::Point;
use crate::align::waits::{Knot, Wait};
use crate::explain::History;
use crate::explain::habit::{self, Habit};
use crate::model::{Op, Source, State, named};
use crate::report::{Finding, Severity};

/// A cycle cannot end by itself, so this is enough to be sure that the ranks were in it and not just passing.
const SETTLED_SECONDS: f64 = 3.0;

pub fn check(case: &Case, verdict: &mut Verdict) {
    for knot in case.waits.knots().into_iter().take(16) {
        if knot.whos.iter().any(|&who| verdict.explained[who]) {
            continue;
        }
        let waits: Vec<&Wait> = knot.waits.iter().map(|&id| &case.waits.waits[id]).collect();
        let hung = knot.whos.iter().any(|&who| case.is_hung(who));
        let settled =
            |&who: &usize| case.quiet_seconds(who) >= Some(SETTLED_SECONDS) && case.standings[who] != Standing::Running;
        if waits.iter().all(|wait| all_issued(case, wait)) {
            if hung && !waits.iter().any(|wait| may_have_ended_unseen(case, wait)) {
                verdict.explain(case, &knot.whos, unfinished(case, &knot, waits[0]));
            }
        } else if hung || knot.whos.iter().all(settled) {
            verdict.explain(case, &knot.whos, deadlock(case, &knot, &waits));
        }
    }
}

/// A transfer is in progress only if its other end is what the peer waits in.
fn all_issued(case: &Case, wait: &Wait) -> bool {
    let transfer = case.trace(wait.waiters[0].who).signature(wait.waiters[0].call.unwrap_or(0)).op.is_transfer();
    wait.everyone_is_in_it() || (transfer && wait.absent.is_empty())
}

/// Each rank stops its profiler when it likes, so a collective may well have ended after one that shows it open.
fn may_have_ended_unseen(case: &Case, wait: &Wait) -> bool {
    case.job.source() == Some(Source::Profiler)
        && wait.everyone_is_in_it()
        && wait.waiters.len() < case.alignment.groups[wait.group].members.len()
}

fn unfinished(case: &Case, knot: &Knot, wait: &Wait) -> Finding {
    let waiter = wait.waiters[0];
    let (call, step) = (waiter.call.unwrap_or(0), case.step(waiter));
    let op = case.trace(waiter.who).signature(call).op;
    let summary = format!("every member issued the same {}{}, and it never finished", op.name(), in_step(step));
    let mut finding = Finding::new("collective-unfinished", Severity::Error, summary);
    finding.suspect_ranks = case.job.ranks(knot.whos.iter().copied());
    (finding.collective, finding.step) = (case.collective(waiter), step);
    finding.sides = vec![case.call_side(&wait.waiters, case.call_text(waiter.who, call))];
    finding.causes = causes::at(case, &wait.waiters, 3);
    finding.variant = if op == Op::Init { "init" } else { "" };
    finding
}

fn deadlock(case: &Case, knot: &Knot, waits: &[&Wait]) -> Finding {
    // Each rank stands at the first call that holds it up; ranks outside the cycle that wait there too are witnesses.
    let mut placed = vec![false; case.job.traces.len()];
    let mut waiting: Vec<(Point, usize)> =
        waits.iter().enumerate().flat_map(|(id, wait)| wait.waiters.iter().map(move |&p| (p, id))).collect();
    waiting.sort_by_key(|&(point, _)| {
        (point.who, case.trace(point.who).call(point.call.unwrap_or(0)).state == State::Overtaken, point.call)
    });
    waiting.retain(|(point, _)| !std::mem::replace(&mut placed[point.who], true));
    let (cycle, witnesses): (Vec<_>, Vec<_>) =
        waiting.iter().partition(|(point, _)| knot.whos.binary_search(&point.who).is_ok());
    let side = |id: usize| {
        cycle.iter().filter(|entry: &&&(Point, usize)| entry.1 == id).map(|entry| entry.0).collect::<Vec<Point>>()
    };
    let mut sides: Vec<Vec<Point>> = (0..waits.len()).map(side).filter(|side| !side.is_empty()).collect();
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    let witnesses: Vec<Point> = witnesses.into_iter().map(|&(point, _)| point).collect();
    let history = History::new(&case.job, &case.alignment, &[sides.concat(), witnesses.clone()].concat());
    let by_transfer = |point: &Point| case.trace(point.who).signature(point.call.unwrap_or(0)).op.is_transfer();
    let only_collectives = sides.iter().all(|side| !by_transfer(&side[0]));
    if sides.len() == 2
        && only_collectives
        && let Some(finding) =
            backward::explain(case, &history, &sides).or_else(|| shift::explain(case, &history, &sides))
    {
        return finding;
    }
    let judgement = judge_cycle(case, &history, &sides, &witnesses, only_collectives);
    let candidates = judgement.theirs.first().into_iter().chain(judgement.ours.first());
    let reference = candidates.min_by_key(|point| by_transfer(point)).unwrap_or(&judgement.ours[0]);
    let step = case.step(*reference);
    let summary = match judgement.decided {
        true => format!(
            "{} made calls in another order than the others{}",
            causes::subject(case, &judgement),
            in_step(step)
        ),
        false => format!("{} wait for each other{}", named(&case.job.ranks(knot.whos.iter().copied())), in_step(step)),
    };
    let mut finding = Finding::new("deadlock", Severity::Error, summary);
    judgement.name_ranks(case, &mut finding);
    (finding.collective, finding.step) = (case.collective(*reference), step);
    let describe = |wait: &&Wait| {
        let (waiter, awaited) = (wait.waiters[0], named(&case.job.ranks(wait.awaited())));
        let mut side = case.side(&wait.waiters, case.placed_call_text(waiter.who, waiter.call.unwrap_or(0)));
        if !wait.everyone_is_in_it() {
            side.text += &format!(", waiting for {awaited}");
        }
        side
    };
    finding.sides = waits.iter().map(describe).collect();
    finding.causes = causes::between(case, &history, &judgement);
    finding.variant = if by_transfer(reference) { "transfers" } else { "" };
    finding
}

fn judge_cycle(
    case: &Case,
    history: &History,
    sides: &[Vec<Point>],
    witnesses: &[Point],
    only_collectives: bool,
) -> Judgement {
    let tie = || Judgement { ours: sides[sides.len().min(2) - 1..].concat(), theirs: sides[0].clone(), decided: false };
    let split = |is_wrong: &dyn Fn(&[Point]) -> bool| {
        let (wrong, right): (Vec<_>, Vec<_>) = sides.iter().cloned().partition(|side| is_wrong(side));
        (!wrong.is_empty() && !right.is_empty()).then(|| Judgement::against(wrong.concat(), right.concat()))
    };
    // A rank whose only unfinished calls hold nothing up is not waiting at all.
    let free = |side: &[Point]| {
        side.iter().all(|point| case.trace(point.who).call(point.call.unwrap_or(0)).state == State::Overtaken)
    };
    // What each rank asked for since they all last agreed; ranks in one role ask for the same things in turn.
    let calls_since = |point: Point| {
        let start =
            history.anchors.first().and_then(|&anchor| history.call(point.who, anchor)).map_or(0, |call| call + 1);
        let size = move |call| case.alignment.group_of(&case.job, point.who, call).members.len();
        (start..=point.call.unwrap_or(0)).map(move |call| (case.trace(point.who).signature(call), size(call)))
    };
    let voters: Vec<Point> = sides.iter().flatten().chain(witnesses).copied().take(256).collect();
    let support = |side: &[Point]| {
        voters.iter().filter(|&&voter| calls_since(voter).zip(calls_since(side[0])).all(|(a, b)| a == b)).count()
    };
    let outvoted = || {
        let has_majority = only_collectives
            && sides.len() <= 8
            && !history.anchors.is_empty()
            && sides.iter().any(|side| 2 * support(side) > voters.len());
        split(&|side| has_majority && 2 * support(side) < voters.len())
    };
    let by_habit = |habit: &dyn Fn(Point) -> Habit| {
        let all_known = sides.iter().all(|side| habit(side[0]) != Habit::Unknown);
        // Where most ranks did something new, it may be the one that did not that is wrong.
        split(&|side| all_known && habit(side[0]) == Habit::Left).filter(|few| few.ours.len() <= few.theirs.len())
    };
    let by_last_steps = || match sides {
        [_, _] => judge::by_habit(case, history, sides).and_then(|right| split(&|side| side != sides[right])),
        _ => by_habit(&|point| habit::in_calls(case.trace(point.who), point)),
    };
    let by_stretch = || by_habit(&|point| habit::since_last_meeting(history, point));
    split(&free).or_else(outvoted).or_else(by_last_steps).or_else(by_stretch).unwrap_or_else(tie)
}
