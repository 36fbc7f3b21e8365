//! The lines that a finding shows: its chain, and then the places where the ranks stand.

use crate::diagnose::Blame;
use crate::evidence::chain::{self, Action, Chain, Link, LinkKind, Way};
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{
    CallRef, Event, Frame, InTrace, LoopKey, OUTSIDE, Point, TraceId, points, traces,
};

/// The JSON report promises at most this many.
pub const MOST_CAUSES: usize = 3;
const MOST_PEERS_OF_A_STOP: usize = 2;

/// The few lines to look at first: where a rank stopped, the user's decisions, and then the rest.
pub fn likeliest(links: &[Link]) -> Vec<&Link> {
    let comes_first = |(index, link): &(usize, &Link)| {
        link.is_decision() || (*index == 0 && link.kind == LinkKind::Stop)
    };
    let (first, rest): (Vec<_>, Vec<_>) = links.iter().enumerate().partition(comes_first);
    let mut kept: Vec<&Link> = Vec::new();
    for (_, link) in first.into_iter().chain(rest) {
        if kept.len() < MOST_CAUSES && kept.iter().all(|known| known.at != link.at) {
            kept.push(link);
        }
    }
    kept
}

/// The links that explain something.
pub fn chain(links: &[Link]) -> impl Iterator<Item = &Link> {
    links
        .iter()
        .filter(|link| !matches!(link.kind, LinkKind::Call | LinkKind::Stop))
}

/// Why two sides came to differ.
pub fn between(history: &SharedHistory, blame: &Blame<impl InTrace>) -> Vec<Link> {
    let (job, odd, rest) = (history.job, points(&blame.odd), points(&blame.rest));
    let Chain {
        mut links,
        may_divide_roles,
        ..
    } = chain::between(history, [&odd, &rest]);
    let is_unexplained =
        may_divide_roles || (links.is_empty() && !are_at_one_call(job, &odd, &rest));
    if is_unexplained
        && !blame.is_tie
        && let Some(departure) = chain::departure(history, odd[0])
    {
        links = chain::of_departure(history, &departure, &odd);
    }
    links.extend(of_loop_keys(job, &odd, &rest));
    with_places(job, links, blame)
}

fn are_at_one_call(job: &AlignedJob, odd: &[Point], rest: &[Point]) -> bool {
    rest.first()
        .is_some_and(|&other| other.call().is_some() && job.stack(other) == job.stack(odd[0]))
}

/// Adds where the ranks stand to a chain.
pub fn with_places(
    job: &AlignedJob,
    mut links: Vec<Link>,
    Blame { odd, rest, .. }: &Blame<impl InTrace>,
) -> Vec<Link> {
    let places = [
        of_innermost(job, odd),
        of_innermost(job, rest),
        on_stack(job, odd),
    ];
    links.extend(places.concat());
    links
}

/// Why some ranks stopped where they did: that line first, then what set them apart from the rest.
pub fn of_stop(history: &SharedHistory, stopped: &[impl InTrace], blame: &Blame) -> Vec<Link> {
    let stack = on_stack(history.job, stopped);
    let innermost = stack
        .first()
        .cloned()
        .or_else(|| last_line(history.job, stopped[0].trace()));
    let against = |first: usize| {
        let mut blame = blame.clone();
        blame.rest.rotate_left(first);
        let mut links = between(history, &blame);
        // The finding itself tells of the exception that ended a rank.
        links.retain(|link| link.kind != LinkKind::Raised || !link.values.is_empty());
        links
    };
    // The first of the rest may have gone the same way, where that way is right for it alone.
    let mut tries = (0..blame.rest.len().min(MOST_PEERS_OF_A_STOP)).map(against);
    let explained = tries.find(|links| links.iter().any(Link::is_decision));
    let mut links = explained.unwrap_or_else(|| against(0));
    // A rank that stops in a library leaves out the rest of that call, which tells nothing.
    if chain(&links).all(|link| link.kind == LinkKind::Library) {
        links.retain(|link| link.kind != LinkKind::Library);
    }
    innermost.into_iter().chain(links).chain(stack).collect()
}

/// The user's innermost lines on the stack of the first of some ranks.
pub fn on_stack(job: &AlignedJob, ranks: &[impl InTrace]) -> Vec<Link> {
    let Some(first) = ranks.first() else {
        return Vec::new();
    };
    let kind = if matches!(first.point(), Point::Call(_)) {
        LinkKind::Call
    } else {
        LinkKind::Stop
    };
    let frames = job.stack(first).iter().filter(|frame| frame.user);
    frames
        .take(MOST_CAUSES)
        .map(|frame| Link::new(frame.place(), kind))
        .collect()
}

/// The same, for a process that has no trace.
pub fn of_stack(stack: &[Frame]) -> Vec<Link> {
    let frames = stack.iter().filter(|frame| frame.user).take(MOST_CAUSES);
    frames
        .map(|frame| Link::new(frame.place(), LinkKind::Stop))
        .collect()
}

/// The first of those lines.
pub fn of_innermost(job: &AlignedJob, ranks: &[impl InTrace]) -> Vec<Link> {
    on_stack(job, ranks).into_iter().take(1).collect()
}

/// The update that made two sides' numbers differ, within some of each one's events.
pub fn of_update(
    job: &AlignedJob,
    blame: &Blame<TraceId>,
    events: impl Fn(TraceId) -> std::ops::Range<usize>,
    what: chain::Updated,
) -> Vec<Link> {
    let windows = [blame.odd[0], blame.rest[0]].map(events);
    chain::of_update(
        job,
        [&points(&blame.odd), &points(&blame.rest)],
        &windows,
        what,
    )
}

/// The line that made an optimizer step.
pub fn of_step(job: &AlignedJob, trace: TraceId, step: u32) -> Vec<Link> {
    let mark = job
        .log(trace)
        .and_then(|log| log.mark_at(*log.step_positions().range(..=step).next_back()?.1));
    of_frame(mark.and_then(|mark| job.trace(trace).stream.sites[mark.site].user_frame()))
}

/// Lines that explain nothing by themselves.
pub fn of_lines<'a>(lines: impl IntoIterator<Item = &'a Option<crate::model::Line>>) -> Vec<Link> {
    lines
        .into_iter()
        .flatten()
        .map(|line| Link::new(line.clone(), LinkKind::Call))
        .collect()
}

/// The line of a call into torch.
pub fn of_frame(frame: Option<&Frame>) -> Vec<Link> {
    Vec::from_iter(frame.map(|frame| Link::new(frame.place(), LinkKind::Call)))
}

/// The last line that a rank is known to have reached, for one that left no stack.
fn last_line(job: &AlignedJob, trace: TraceId) -> Option<Link> {
    let log = job.log(trace)?;
    let line = log.events.iter().rev().find_map(|event| match *event {
        Event::Edge(id) if log.edges[id].to != OUTSIDE => {
            Some(log.edges[id].from.with_number(log.edges[id].to))
        }
        Event::Call(call) => job.user_frame(CallRef::new(trace, call)).map(Frame::place),
        _ => None,
    })?;
    Some(Link::new(line, LinkKind::Stop))
}

/// The loop in which two sets of ranks made their calls for different keys.
pub fn of_loop_keys<P: InTrace>(job: &AlignedJob, odd: &[P], rest: &[P]) -> Option<Link> {
    let key = |ranks: &[P]| job.call(ranks.first()?.point().call()?).site().key.as_ref();
    let (odd_key, usual_key) = key(odd)
        .zip(key(rest))
        .filter(|(a, b)| a.at == b.at && a.value != b.value)?;
    let way = |ranks: &[P], key: &LoopKey| Way::new(traces(ranks), Action::HadKey(key.clone()));
    Some(Link {
        ways: vec![way(odd, odd_key), way(rest, usual_key)],
        ..Link::new(odd_key.at.clone(), LinkKind::LoopOrder)
    })
}
