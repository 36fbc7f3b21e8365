//! Ranks the lines of the user's code that may be behind a finding.

use std::collections::BTreeMap;

use super::Case;
use super::judge::Judgement;
use crate::align::Point;
use crate::explain::partings::{self, Catch, Parting, Weight};
use crate::explain::{History, loop_end};
use crate::model::{Event, Frame, OUTSIDE, Rank, named};
use crate::report::{Cause, Role, Way};

/// A few more than a report shows, since a look at the source may rule some out.
const KEPT: usize = 6;
/// An exception this soon after a branch is what the branch led to.
const NEARBY_EVENTS: usize = 8;

/// Likeliest first.
pub fn between(case: &Case, history: &History, judgement: &Judgement) -> Vec<Cause> {
    let Judgement { ours, theirs, .. } = judgement;
    let found = partings::partings(history, ours, theirs);
    let weighing = |range: std::ops::RangeInclusive<Weight>| {
        found
            .iter()
            .filter(move |parting| range.contains(&parting.weight))
            .map(|parting| of_parting(case, history, parting))
    };
    let pair = ours.first().zip(theirs.first());
    let caught = pair.and_then(|(&a, &b)| partings::catch(history, a, b).or_else(|| partings::catch(history, b, a)));
    let decisive = found.iter().filter(|parting| parting.weight <= Weight::DecisiveButUsual);
    let mut places = decisive
        .flat_map(|parting| &parting.ways)
        .filter(|way| Some(way.0) == caught.as_ref().map(|c| c.who))
        .peekable();
    let led_to_it =
        |catch: &Catch| places.peek().is_none() || places.any(|way| way.1.abs_diff(catch.position) <= NEARBY_EVENTS);
    let leads = caught.as_ref().is_some_and(led_to_it);
    let exception: Vec<Cause> = caught.iter().flat_map(|catch| of_catch(case, catch)).collect();

    let mut causes = if leads { exception.iter().take(1).cloned().collect() } else { Vec::new() };
    let departures = [(ours, theirs), (theirs, ours)].map(|(a, b)| partings::departures(history, a, b)).concat();
    let departures = || departures.iter().take(2).map(|parting| of_parting(case, history, parting));
    causes.extend(weighing(Weight::Decisive..=Weight::Decisive));
    // A branch that always divides the ranks explains less than what one side did behind it for the first time.
    for usual in weighing(Weight::DecisiveButUsual..=Weight::DecisiveButUsual) {
        causes.extend(departures().chain([usual]));
    }
    causes.extend(exception);
    causes.extend(of_keys(case, ours, theirs));
    causes.extend(weighing(Weight::Eventful..=Weight::Quiet).chain(departures()));
    // Where the ranks stand at different calls, something decided it; where at the same, the call itself is suspect.
    let same_place = pair.is_some_and(|(&a, &b)| case.user_frame(a) == case.user_frame(b));
    let backward = theirs.first().and_then(|point| Some(&case.trace(point.who).site(point.call?).autograd_node));
    if !same_place || backward.is_some_and(|node| !node.is_empty()) {
        causes.extend(weighing(Weight::Earlier..=Weight::Earlier));
    }
    causes.extend(at(case, ours, 1));
    causes.extend(at(case, theirs, 1));
    causes.extend(weighing(Weight::Earlier..=Weight::Earlier));
    causes.extend(at(case, ours, 3));
    distinct(causes)
}

pub fn distinct(causes: impl IntoIterator<Item = Cause>) -> Vec<Cause> {
    let mut kept: Vec<Cause> = Vec::new();
    for cause in causes {
        if kept.len() < KEPT && !kept.iter().any(|known| (&known.file, known.line) == (&cause.file, cause.line)) {
            kept.push(cause);
        }
    }
    kept
}

/// The user's innermost lines on the stack of the first of some ranks.
pub fn at(case: &Case, points: &[Point], depth: usize) -> Vec<Cause> {
    let Some(&first) = points.first() else { return Vec::new() };
    let (stack, role) = match first.call {
        Some(call) => (&case.trace(first.who).site(call).stack[..], Role::Call),
        None => (case.last_stack(first.who), Role::Stop),
    };
    let cause = |frame: &Frame| plain(&frame.file, frame.line, role);
    stack.iter().filter(|frame| frame.user).take(depth).map(cause).collect()
}

/// The last line that a rank is known to have reached, for one that left no stack.
pub fn last_line(case: &Case, who: usize) -> Option<Cause> {
    let story = case.trace(who).story.as_ref()?;
    story.events.iter().rev().find_map(|event| match *event {
        Event::Edge(edge) => Some(&story.edges[edge as usize])
            .filter(|edge| edge.to != OUTSIDE)
            .map(|edge| plain(&edge.from.file, edge.to, Role::Stop)),
        Event::Call(call) => {
            case.trace(who).site(call).user_frame().map(|frame| plain(&frame.file, frame.line, Role::Stop))
        }
        _ => None,
    })
}

pub fn plain(file: &str, line: u32, role: Role) -> Cause {
    Cause { file: file.into(), line, role, ways: Vec::new(), detour: Vec::new() }
}

fn of_parting(case: &Case, history: &History, parting: &Parting) -> Cause {
    let mut ranks: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
    parting.ways.iter().for_each(|&(who, _, to)| ranks.entry(to).or_default().push(who));
    let end = parting
        .ways
        .iter()
        .filter_map(|way| loop_end(history.story(way.0)?, &parting.at))
        .max()
        .filter(|_| parting.is_loop);
    let way = |(to, whos): (u32, Vec<usize>)| {
        let text = match end {
            Some(end) if (parting.at.line + 1..=end).contains(&to) => "went round again".into(),
            Some(_) => "left the loop".into(),
            None if to == OUTSIDE => "returned".into(),
            None => format!("went to line {to}"),
        };
        Way { ranks: case.job.ranks(whos), text, line: (to != OUTSIDE).then_some(to) }
    };
    let mut ways: Vec<Way> = ranks.into_iter().map(way).collect();
    ways.sort_by_key(|way| std::cmp::Reverse(way.ranks.len()));
    let met = matches!(parting.weight, Weight::Quiet | Weight::Earlier);
    let role = if parting.is_loop { Role::Loop } else { Role::Branch };
    Cause {
        ways,
        detour: if met { parting.detour.clone() } else { Vec::new() },
        ..plain(&parting.at.file, parting.at.line, role)
    }
}

fn of_catch(case: &Case, catch: &Catch) -> Vec<Cause> {
    let ranks: Vec<Rank> = vec![case.job.rank(catch.who)];
    let with = |line: &crate::model::Line, text: String| Cause {
        ways: vec![Way { ranks: ranks.clone(), text, line: None }],
        ..plain(&line.file, line.line, Role::Exception)
    };
    let handler = catch
        .handler
        .iter()
        .map(|line| with(line, format!("caught {} from line {}", catch.name, catch.raised_at.line)));
    handler.chain([with(&catch.raised_at, format!("raised {}", catch.name))]).collect()
}

/// The loop in which two sets of ranks made their calls for different keys.
pub fn of_keys(case: &Case, ours: &[Point], theirs: &[Point]) -> Option<Cause> {
    let key = |points: &[Point]| case.trace(points.first()?.who).site(points[0].call?).key.as_ref();
    let (our_key, their_key) =
        key(ours).zip(key(theirs)).filter(|(a, b)| (&a.file, a.line) == (&b.file, b.line) && a.value != b.value)?;
    let way = |points, key: &crate::model::LoopKey| Way {
        ranks: case.ranks_at(points),
        text: format!("had {} = {}", key.variable, key.value),
        line: None,
    };
    Some(Cause {
        ways: vec![way(theirs, their_key), way(ours, our_key)],
        ..plain(&our_key.file, our_key.line, Role::Loop)
    })
}

/// `rank 2` if the judgement names it, or all the ranks involved.
pub fn subject(case: &Case, judgement: &Judgement) -> String {
    named(&case.ranks_at(&if judgement.decided {
        judgement.ours.clone()
    } else {
        [&judgement.ours[..], &judgement.theirs].concat()
    }))
}
