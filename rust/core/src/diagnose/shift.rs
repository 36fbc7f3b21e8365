//! A hang that is only the symptom: much earlier a rank skipped or repeated a step's collectives.

use std::collections::BTreeMap;

use super::judge::{self, Judgement};
use super::words::{in_step, plural};
use super::{Case, causes};
use crate::align::Point;
use crate::explain::{History, partings, shift};
use crate::model::named;
use crate::report::{Finding, Severity};

/// `sides` are where the ranks stand at the hang.
pub fn explain(case: &Case, history: &History, sides: &[Vec<Point>]) -> Option<Finding> {
    let everyone = sides.concat();
    let at_hang = partings::partings(history, &sides[1], &sides[0]);
    // Ranks that end up at the same call may have slipped at different times; the earliest slip counts.
    let candidates = sides[1..]
        .iter()
        .flatten()
        .take(8)
        .flat_map(|&ours| sides[0].iter().take(4).map(move |&theirs| (ours, theirs)));
    let shift = candidates
        .filter_map(|pair| shift::find(history, &everyone, pair, &at_hang))
        .max_by_key(|shift| shift.crossed)?;

    let mut by_turns: BTreeMap<i64, Vec<Point>> = BTreeMap::new();
    shift.turns.iter().for_each(|&(point, turns, _)| by_turns.entry(turns).or_default().push(point));
    let mut then: Vec<Vec<Point>> = by_turns.into_values().collect();
    then.sort_by_key(|side| std::cmp::Reverse(side.len()));
    if then.len() < 2 {
        return None;
    }
    let earlier = History::new(&case.job, &case.alignment, &then.concat());
    let (usual, unusual): (Vec<_>, Vec<_>) = shift.turns.iter().partition(|(_, turns, usual)| Some(*turns) == *usual);
    let points = |set: Vec<&(Point, i64, Option<i64>)>| set.into_iter().map(|&(point, ..)| point).collect::<Vec<_>>();
    let judgement = match usual.is_empty() || unusual.is_empty() {
        false => Judgement::against(points(unusual), points(usual)),
        true => judge::judge(case, &earlier, &then, 0),
    };
    let turns_of = |point: Point| shift.turns.iter().find(|turn| turn.0 == point).map_or(0, |turn| turn.1);
    let ahead = turns_of(judgement.ours[0]) - turns_of(judgement.theirs[0]);
    let reference = judgement.theirs[0];
    let step = case.step(reference).or(u32::try_from(shift.step).ok());
    let what = match ahead {
        _ if !judgement.decided => "fell out of step",
        1.. => "skipped a step's collectives",
        _ => "issued an extra collective",
    };
    let summary = format!("{} {what}{}, and the job hung later", causes::subject(case, &judgement), in_step(step));
    let mut finding = Finding::new("step-shift", Severity::Error, summary);
    judgement.name_ranks(case, &mut finding);
    (finding.collective, finding.step) = (case.collective(reference), step);
    finding.causes = causes::between(case, &earlier, &judgement);
    let text = |point: Point| case.call_text(point.who, point.call.unwrap_or(0));
    let relation =
        format!("{} {}", plural(ahead.unsigned_abs() as usize, "step"), if ahead > 0 { "ahead" } else { "behind" });
    finding.sides = vec![
        case.side(&judgement.theirs, text(reference)),
        case.side(&judgement.ours, format!("{}, but {relation}", text(judgement.ours[0]))),
    ];
    finding.details.push(format!("{} paired different steps, with no error", plural(shift.crossed, "collective")));
    for side in sides.iter().take(3) {
        let Point { who, call } = side[0];
        let what =
            call.map_or_else(|| case.ending_text(who), |call| format!("issued {}", case.placed_call_text(who, call)));
        let place =
            case.user_frame(side[0]).map_or(String::new(), |frame| format!(" at {}", super::words::location(frame)));
        finding.details.push(format!("in the end {} {what}{place}", named(&case.ranks_at(side))));
    }
    Some(finding)
}
