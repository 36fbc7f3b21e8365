//! Ranks made their groups in different orders, or with different members.

use std::collections::{BTreeMap, BTreeSet};

use super::standing::Standing;
use super::{Case, Verdict, causes, judge};
use crate::align::Point;
use crate::align::waits::Wait;
use crate::explain::History;
use crate::model::{GroupView, Members, Op, Trace};
use crate::report::{Finding, Severity};

/// A group's name and generation.
type Turn<'a> = (&'a str, u32);
/// Ranks that agree with each other, largest side first.
type Sides = Vec<Vec<Point>>;

/// torch numbers groups as they are made, so a name means the same on every rank only if all make the same ones.
/// Jobs get away with less, so this is a fault only where a rank is held up by such a group.
pub fn check(case: &Case, verdict: &mut Verdict) {
    let held_up = |wait: &&Wait| {
        let who = wait.waiters[0].who;
        !verdict.explained[who]
            && case.trace(who).story.is_some()
            && (case.is_hung(who) || case.standings[who] == Standing::LostPeers)
    };
    let disputed = case.waits.waits.iter().filter(held_up).flat_map(|wait| disputes(case, wait));
    let Some(sides) = disputed.min_by_key(|sides| sides.iter().flatten().map(|point| point.call).min()) else { return };
    let history = History::new(&case.job, &case.alignment, &sides.concat());
    let judgement = judge::judge(case, &history, &sides, case.job.missing_ranks().len());
    let how = if judgement.decided {
        "made a different group than the others at the same turn"
    } else {
        "made different groups at the same turn"
    };
    let mut finding =
        Finding::new("group-mismatch", Severity::Error, format!("{} {how}", causes::subject(case, &judgement)));
    judgement.name_ranks(case, &mut finding);
    finding.causes = causes::between(case, &history, &judgement);
    let text = |point: Point| {
        let call = point.call.unwrap_or(0);
        format!(
            "{} as group {}",
            case.call_text(point.who, call),
            case.alignment.group_of(&case.job, point.who, call).title()
        )
    };
    finding.sides = sides.iter().map(|side| case.call_side(side, text(side[0]))).collect();
    let whos: Vec<usize> = sides.iter().flatten().map(|point| point.who).collect();
    verdict.explain(case, &whos, finding);
}

/// The disputed turns that can be why `wait` never ends.
fn disputes(case: &Case, wait: &Wait) -> Vec<Sides> {
    let Point { who, call: Some(call) } = wait.waiters[0] else { return Vec::new() };
    if case.trace(who).call(call).seq > 1 {
        return Vec::new();
    }
    let awaited = case.alignment.group_of(&case.job, who, call);
    let own_turn = (&*awaited.name, awaited.generation);
    // A member that counted differently made the group at another turn, and may have got through it.
    let mut turns = BTreeSet::from([own_turn]);
    for &absent in &wait.absent {
        let made = groups_made(case.trace(absent)).filter(|(_, view)| view.members == awaited.members);
        let its_turns: Vec<Turn> = made.map(|(_, view)| turn_of(view)).collect();
        turns.extend(its_turns.last().filter(|_| !its_turns.contains(&own_turn)));
    }
    let stuck_making_it = case.trace(who).signature(call).op == Op::NewGroup;
    let disputed = |turn: Turn| {
        let sides = made_at(case, turn);
        let is_member = |point: &Point| awaited.members.contains(case.job.rank(point.who));
        let member_dissents =
            sides.iter().any(|(members, points)| **members != awaited.members && points.iter().any(is_member));
        let mut sides: Sides = sides.into_values().collect();
        sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
        (sides.len() > 1 && (member_dissents || (stuck_making_it && turn == own_turn))).then_some(sides)
    };
    turns.into_iter().filter_map(disputed).collect()
}

/// The calls that made a group at `turn`, by the members that each asked for.
fn made_at<'a>(case: &'a Case, turn: Turn) -> BTreeMap<&'a Members, Vec<Point>> {
    let mut sides: BTreeMap<&Members, Vec<Point>> = BTreeMap::new();
    for who in case.job.everyone() {
        if let Some((call, view)) = groups_made(case.trace(who)).find(|(_, view)| turn_of(view) == turn) {
            sides.entry(&view.members).or_default().push(Point::at(who, call));
        }
    }
    sides
}

fn groups_made(trace: &Trace) -> impl Iterator<Item = (u32, &GroupView)> {
    let calls = (0..trace.calls().len() as u32).filter(|&call| trace.signature(call).op == Op::NewGroup);
    calls.map(|call| (call, &trace.groups[trace.call(call).group as usize]))
}

fn turn_of(view: &GroupView) -> Turn<'_> {
    (&view.name, view.generation)
}
