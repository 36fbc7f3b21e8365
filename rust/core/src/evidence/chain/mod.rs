//! The cause chain: a walk backwards from a symptom, in which every link is a recorded fact.
//!
//! 1. `execution` makes a tree of each rank's steps, and `comparison` pairs two such trees.
//! 2. `control` finds the decision on which the divergent call depends. Where no other rank runs
//!    the same code, `habits` compares the rank with its own past.
//! 3. `data` follows what that decision read back to earlier decisions.
//! 4. `walk` makes a link of each.
//!
//! Where the symptom is a wrong number and not a call, `updates` finds the place to begin.

mod comparison;
mod control;
mod data;
mod exceptions;
mod execution;
mod habits;
pub mod latent;
mod link;
mod peers;
#[cfg(test)]
mod tests;
mod updates;
mod variables;
mod walk;

use comparison::{Comparison, Match, SIDES};
pub use control::Effect;
use control::{Divergence, Fork};
pub use data::Carrier;
pub use execution::{Execution, StepId, ids};
pub use habits::{Departure, departure};
pub use link::{Action, Held, Link, LinkKind, Way};
pub use updates::{Updated, feeds_forward_pass, of_bypass, of_random_draw, of_update};
use walk::Walk;

use super::SharedHistory;
use super::baseline::{self, Baseline};
use crate::model::{CallRef, Frame, InTrace, MarkId, Point, traces};
use crate::thresholds::REPEATS_FOR_A_BASELINE;

const MOST_PEERS_TRIED: usize = 16;

#[derive(Default)]
pub struct Chain {
    /// Nearest to the symptom first.
    pub links: Vec<Link>,
    /// For each side, whether it made the first of the user's decisions as it always had.
    pub baselines: Option<[Baseline; 2]>,
    /// The sides are still on the different ways that the first link sent them.
    pub is_open: bool,
    /// The first link is a decision that was made once, and the sides went on agreeing after it.
    pub may_divide_roles: bool,
}

/// Why two sides came to differ. The first rank of each stands for it.
pub fn between(history: &SharedHistory, sides: [&[Point]; 2]) -> Chain {
    let ([first, ..], [second, ..]) = (sides[0], sides[1]) else {
        return Chain::default();
    };
    if let Some(link) = of_threads(history, sides) {
        return Chain {
            links: vec![link],
            ..Chain::default()
        };
    }
    let Some(comparison) = Comparison::between(history, [*first, *second]) else {
        return Chain::default();
    };
    let divergence = comparison.divergence();
    let mut walk = Walk::new(history, &comparison, sides);
    walk.follow(divergence.as_ref());

    let is_hook = walk
        .links
        .first()
        .is_some_and(|link| link.kind == LinkKind::Hook);
    let by_site = || sides.map(|side| baseline::by_site(history.job, side[0]));
    let is_open = |divergence: Divergence| match divergence.fork {
        Fork::After(split) => !comparison.splits[split].met_again,
        Fork::Within(_) => false,
    };
    let may_divide_roles = divergence.as_ref().is_some_and(|divergence| {
        let (execution, step) = (
            comparison.executions[0],
            comparison.steps_of(divergence.fork)[0],
        );
        let agreed = history.agreed.get(REPEATS_FOR_A_BASELINE - 1);
        let agreed = agreed.and_then(|&agreed| history.call(*first, agreed));
        execution.earlier_runs(step).next().is_none()
            && agreed.is_some_and(|call| execution.steps[step].position < history.position(call))
    });
    Chain {
        may_divide_roles,
        baselines: walk.baselines().or_else(|| is_hook.then(by_site)),
        is_open: divergence.is_some_and(is_open),
        links: walk.links,
    }
}

/// Why `absent` went past the collective that `waiters` are in, if it did. The first of each stands
/// for it, and the links are told from the side of `absent`, or else of `waiters`.
pub fn of_skipped_collective(
    history: &SharedHistory,
    [waiters, absent]: [&[Point]; 2],
    from_absent: bool,
) -> Option<Vec<Link>> {
    let skip = Comparison::between(history, [waiters[0], absent[0]])?.skip_of_collective()?;
    let sides = if from_absent {
        [absent, waiters]
    } else {
        [waiters, absent]
    };
    let comparison = Comparison::between(history, sides.map(|side| side[0]))?;
    let divergence = comparison
        .divergences(|call| skip.calls[0].contains(&call))
        .into_iter()
        .next()?;
    let mut walk = Walk::new(history, &comparison, sides);
    walk.follow(Some(&divergence));
    Some(walk.links)
}

/// Why the first side has a mark, such as an optimizer step, that the second lacks.
pub fn of_mark(history: &SharedHistory, sides: [&[Point]; 2], mark: MarkId) -> Chain {
    let Some(comparison) = Comparison::between(history, sides.map(|side| side[0])) else {
        return Chain::default();
    };
    let mut walk = Walk::new(history, &comparison, sides);
    walk.behind_step(0, comparison.executions[0].marked[mark]);
    Chain {
        baselines: walk.baselines(),
        links: walk.links,
        ..Chain::default()
    }
}

/// Why some ranks did what the first of them had never done before. A rank that came to the same
/// decision and made it otherwise tells more than their own past, so one is looked for.
pub fn of_departure(history: &SharedHistory, departure: &Departure, ranks: &[Point]) -> Vec<Link> {
    let (job, own) = (history.job, ranks[0]);
    let mut others: Vec<_> = job
        .trace_ids()
        .filter(|trace| !traces(ranks).contains(trace))
        .collect();
    others.sort_by_key(|trace| trace.index().abs_diff(own.trace().index()));
    let by_peer = others.into_iter().take(MOST_PEERS_TRIED).find_map(|peer| {
        let points = [own, Point::End(peer)];
        let history = SharedHistory::new(job, points);
        let comparison = Comparison::between(&history, points)?;
        let mut divergences = comparison.divergences(|_| true).into_iter();
        let divergence = divergences
            .find(|divergence| comparison.steps_of(divergence.fork)[0] == departure.step())?;
        let mut walk = Walk::new(&history, &comparison, [ranks, &points[1..]]);
        walk.follow(Some(&divergence));
        // The peer may have another role, and make other calls than this rank would have.
        if let Some(first) = walk
            .links
            .first_mut()
            .filter(|first| first.effect.is_some())
        {
            first.effect = Some(departure.comparison.effect(&departure.divergence));
        }
        Some(walk.links)
    });
    by_peer.unwrap_or_else(|| {
        let mut walk = Walk::new(history, &departure.comparison, [ranks, ranks]);
        walk.follow(Some(&departure.divergence));
        walk.links
    })
}

/// Whether a rank avoided the place where another failed, by going another way and on from there.
pub fn got_past(history: &SharedHistory, failed: Point, other: Point) -> bool {
    let check = |comparison: Comparison| {
        let execution = comparison.executions[0];
        let [since, until] = [comparison.since[0], comparison.until[0]];
        let thrown = execution.thrown(
            comparison.logs[0],
            execution.last_raised(since, until)?,
            until,
        )?;
        let Match::Apart(split) = comparison.matches[0][thrown.raised_at] else {
            return None;
        };
        Some(!comparison.splits[split].is_within_step)
    };
    Comparison::between(history, [failed, other]).and_then(check) == Some(true)
}

/// One side's call came from a second thread. If the other side has such a thread on that group
/// too, the ranks ran the same code, and only their threads' timing differs.
fn of_threads(history: &SharedHistory, sides: [&[Point]; 2]) -> Option<Link> {
    let job = history.job;
    let calls = [sides[0][0].call()?, sides[1][0].call()?];
    let main = SIDES.into_iter().find(|&side| {
        !job.is_by_other_thread(calls[side]) && job.is_by_other_thread(calls[1 - side])
    })?;
    let mut own = job
        .trace(calls[main])
        .calls()
        .map(|call| CallRef::new(calls[main].trace, call.id));
    own.find(|&call| {
        job.is_by_other_thread(call) && job.group_of(call).id == job.group_of(calls[main]).id
    })?;
    let way = |side: usize| Way::new(traces(sides[side]), Action::Called(Some(calls[side])));
    Some(Link {
        ways: SIDES.map(way).into(),
        ..Link::new(
            job.user_frame(calls[main]).map(Frame::place)?,
            LinkKind::Threads,
        )
    })
}
