//! Ranks made their groups in different orders, or with different members.

use std::collections::BTreeMap;

use super::{Case, Verdict, causes, judge};
use crate::align::Point;
use crate::explain::History;
use crate::model::{Members, Op};
use crate::report::{Finding, Severity};

/// torch numbers groups as they are made, so a name means the same on every rank only if all make the same ones.
/// Jobs get away with less, so this is a fault only where a rank is held up by such a group.
pub fn check(case: &Case, verdict: &mut Verdict) {
    let mut suspects: Vec<Point> = case.waits.waits.iter().map(|wait| wait.waiters[0]).collect();
    suspects.retain(|point| !verdict.explained[point.who] && case.trace(point.who).story.is_some());
    let held_up =
        |point: &Point| case.is_hung(point.who) || case.standings[point.who] == super::standing::Standing::LostPeers;
    let disputed = suspects.iter().filter(|point| held_up(point)).filter_map(|&point| dispute(case, point));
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

/// The calls that made a group of the awaited one's name, by the members that each asked for.
fn dispute(case: &Case, waiter: Point) -> Option<Vec<Vec<Point>>> {
    let awaited = case.alignment.group_of(&case.job, waiter.who, waiter.call?);
    if case.trace(waiter.who).call(waiter.call?).seq > 1 {
        return None;
    }
    let mut sides: BTreeMap<&Members, Vec<Point>> = BTreeMap::new();
    for who in case.job.everyone() {
        let trace = case.trace(who);
        let makes_it = |&call: &u32| {
            let view = &trace.groups[trace.call(call).group as usize];
            trace.signature(call).op == Op::NewGroup
                && (&view.name, view.generation) == (&awaited.name, awaited.generation)
        };
        if let Some(call) = (0..trace.calls().len() as u32).find(makes_it) {
            sides.entry(&trace.groups[trace.call(call).group as usize].members).or_default().push(Point::at(who, call));
        }
    }
    let stuck_making_it = case.trace(waiter.who).signature(waiter.call?).op == Op::NewGroup;
    let member_dissents = sides.iter().any(|(members, points)| {
        **members != awaited.members && points.iter().any(|point| awaited.members.contains(case.job.rank(point.who)))
    });
    let mut sides: Vec<Vec<Point>> = sides.into_values().collect();
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    (sides.len() > 1 && (member_dissents || stuck_making_it)).then_some(sides)
}
