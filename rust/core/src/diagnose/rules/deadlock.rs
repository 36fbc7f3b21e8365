//! Ranks wait for each other in a cycle.

use crate::align::Wait;
use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::cycle::Cycle;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::baseline::{self, Baseline};
use crate::evidence::chain::{self, Departure, Effect, Link, LinkKind};
use crate::evidence::{AlignedJob, SharedHistory, largest_first};
use crate::model::{CallId, CallRef, InTrace, Op, Point, Signature, State, TraceId, points};
use crate::report::Side;
use crate::thresholds::MOST_RANKS_COMPARED_WITH_THEIR_PAST;
use crate::wording::phrases::{in_step, others, ranks};
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "deadlock",
    title: "Ranks wait for each other in a cycle",
    meaning: "Each call is valid on its own group, but the ranks took them in different orders, \
        or one rank left a call out or added one.",
    remedies: &[ON_SEVERAL_GROUPS, OF_TRANSFERS, OTHER_TAGS],
};

const ON_SEVERAL_GROUPS: Remedy = Remedy {
    heading: "Collectives on several groups",
    help: "use the groups in one order on every rank; NCCL needs that of calls with \
        `async_op=True` too",
    example: "
         pairs = [dist.new_group([i, (i + 1) % world]) for i in range(world)]
        -for index in (rank, (rank - 1) % world):
        +for index in sorted((rank, (rank - 1) % world)):
             dist.all_reduce(x, group=pairs[index])
    ",
};

const OF_TRANSFERS: Remedy = Remedy {
    heading: "Sends and receives",
    help: "a send blocks until its receive is posted, with the same tag: post both at once with \
        `dist.batch_isend_irecv`, or have one side receive first",
    example: "
         after, before = (rank + 1) % world, (rank - 1) % world
        -dist.send(x, after)
        -dist.recv(x.clone(), before)
        +both = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, x.clone(), before)]
        +for work in dist.batch_isend_irecv(both):
        +    work.wait()
    ",
};

const OTHER_TAGS: Remedy = Remedy {
    heading: "The tags differ",
    help: "a receive takes only a send that has the same tag, and here a rank sends with one tag \
        while its peer waits for another: give both ends the same one",
    example: "
         if rank == 0:
             dist.send(x, 1, tag=1)
         if rank == 1:
        -    dist.recv(x, 0, tag=2)
        +    dist.recv(x, 0, tag=1)
         dist.barrier()
    ",
};

// A vote compares every voter's calls with every side's.
const MOST_VOTERS: usize = 256;
const MOST_SIDES_IN_A_VOTE: usize = 8;

pub struct Deadlock<'a> {
    traces: &'a [TraceId],
    waits: &'a [&'a Wait],
    blame: Blame<CallRef>,
    /// The call to report: a collective if there is one, and else a transfer.
    reference: CallRef,
    has_other_tags: bool,
    causes: Vec<Link>,
}

pub fn check<'a>(
    job: &AlignedJob,
    Symptom {
        kind,
        history,
        traces,
        ..
    }: &'a Symptom,
) -> Option<Deadlock<'a>> {
    let Kind::Cycle(cycle) = kind else {
        return None;
    };
    let sides = &cycle.sides;
    let departed = departed(history, cycle);
    let skipped = skipped_collective(history, cycle)
        .filter(|_| by_departure(job, cycle, &departed).is_none_or(|blame| blame.is_tie));
    let blame = against_sides(sides, |side| {
        side.iter().all(|&call| holds_nothing_up(job, call))
    })
    .or_else(|| skipped.as_ref().map(|(blame, _)| blame.clone()))
    .or_else(|| by_vote(history, cycle))
    .or_else(|| by_departure(job, cycle, &departed))
    .or_else(|| {
        let blame = by_last_steps(history, sides)
            .or_else(|| by_baseline(sides, |call| baseline::since_last_agreed(history, call)))?;
        let asks_anew = |(call, _): &(CallRef, Departure)| {
            blame.rest.contains(call) && baseline::follows_anew(job, *call)
        };
        Some(Blame {
            is_tie: blame.is_tie || departed.iter().any(asks_anew),
            ..blame
        })
    })
    .unwrap_or_else(|| Blame::tie(sides[sides.len().min(2) - 1..].concat(), sides[0].clone()));
    let awaits_culprit = |call: &&CallRef| {
        let mut waits = cycle.waits.iter();
        !blame.is_tie
            && waits.any(|wait| wait.awaits(blame.odd[0].trace) && wait.waiters.contains(call))
    };
    let held_up = blame
        .rest
        .iter()
        .find(awaits_culprit)
        .unwrap_or(&blame.rest[0]);
    let reference = [*held_up, blame.odd[0]]
        .into_iter()
        .min_by_key(|&call| job.call(call).is_transfer())?;
    let stands_out = !blame.is_tie || by_departure(job, cycle, &departed).is_some();
    let own_past = departed
        .iter()
        .find(|(call, _)| stands_out && *call == blame.odd[0]);
    let has_other_tags = !stands_out && tags_differ(job, &cycle.waits);
    let causes = match own_past {
        _ if skipped.is_some() => causes::with_places(
            job,
            skipped.map(|(_, links)| links).unwrap_or_default(),
            &blame,
        ),
        Some((_, departure)) => {
            // Sides with different roles part at a branch that only divides those.
            let by_sides = (!cycle.has_transfers).then(|| causes::between(history, &blame));
            let is_told = |links: &Vec<Link>| {
                links
                    .first()
                    .is_some_and(|link| link.at == departure.place())
            };
            by_sides.filter(is_told).unwrap_or_else(|| {
                let links = chain::of_departure(history, departure, &points(&blame.odd));
                causes::with_places(job, links, &blame)
            })
        }
        None if has_other_tags => causes::with_places(job, Vec::new(), &blame),
        None => causes::between(history, &blame),
    };
    Some(Deadlock {
        traces,
        waits: &cycle.waits,
        reference,
        has_other_tags,
        causes,
        blame,
    })
}

/// Some members wait in a collective, and others have gone past it and are blocked in a transfer.
/// A member that has yet to come to it is only held up.
fn skipped_collective(
    history: &SharedHistory,
    cycle: &Cycle,
) -> Option<(Blame<CallRef>, Vec<Link>)> {
    let job = history.job;
    let wait = cycle
        .waits
        .iter()
        .find(|wait| !job.call(wait.first()).is_transfer())?;
    let stands_at = |&trace: &TraceId| {
        cycle
            .sides
            .iter()
            .flatten()
            .copied()
            .find(|call| call.trace() == trace && job.call(*call).is_transfer())
    };
    let waiters = points(&wait.waiters);
    let has_skipped = |call: &CallRef| {
        chain::of_skipped_collective(history, [&waiters, &[Point::Call(*call)]], true).is_some()
    };
    let absent: Vec<CallRef> = wait
        .absent
        .iter()
        .filter_map(stands_at)
        .take(MOST_SIDES_IN_A_VOTE)
        .filter(has_skipped)
        .collect();
    absent.first()?;
    let undecided = wait.absent.len() - absent.len() + wait.unseen.len();
    let blame = Blame::decide(
        history,
        &largest_first([wait.waiters.clone(), absent.clone()]),
        undecided,
    );
    let links = chain::of_skipped_collective(
        history,
        [&waiters, &points(&absent)],
        blame.odd[0] == absent[0],
    )?;
    Some((blame, links))
}

/// The ranks that have just made a decision in a new way, which changed their calls on a group of
/// the cycle.
fn departed<'a>(history: &SharedHistory<'a>, cycle: &Cycle) -> Vec<(CallRef, Departure<'a>)> {
    let is_on_the_cycle = |call: &CallRef| {
        cycle
            .waits
            .iter()
            .any(|wait| wait.group == history.job.group_of(*call).id)
    };
    let ranks = cycle
        .sides
        .iter()
        .flatten()
        .take(MOST_RANKS_COMPARED_WITH_THEIR_PAST);
    let departures =
        ranks.filter_map(|&call| Some((call, chain::departure(history, Point::Call(call))?)));
    departures
        .filter(|(_, departure)| {
            departure
                .divergence
                .calls
                .iter()
                .flatten()
                .any(is_on_the_cycle)
        })
        .collect()
}

/// Blames nobody if most ranks changed their behaviour, or if they did so at different lines.
fn by_departure(
    job: &AlignedJob,
    cycle: &Cycle,
    departed: &[(CallRef, Departure)],
) -> Option<Blame<CallRef>> {
    let place = departed.first()?.1.place();
    let all = cycle.sides.concat();
    let (odd, rest): (Vec<_>, Vec<_>) = all
        .iter()
        .partition(|&&call| departed.iter().any(|&(own, _)| own == call));
    let is_sure = all.len() <= MOST_RANKS_COMPARED_WITH_THEIR_PAST
        && odd.len() <= rest.len()
        && departed
            .iter()
            .all(|(_, departure)| departure.place() == place);
    // A rank that waits where it never has may be asking for what the other was right to leave out.
    let is_tie = rest.iter().any(|&call| baseline::follows_anew(job, call));
    is_sure.then_some(Blame { odd, rest, is_tie })
}

/// A rank whose only unfinished calls are such is not waiting at all.
fn holds_nothing_up(job: &AlignedJob, call: CallRef) -> bool {
    job.call(call).state == State::Overtaken
}

/// `None` if all sides or none are wrong.
fn against_sides(
    sides: &[Vec<CallRef>],
    is_wrong: impl Fn(&[CallRef]) -> bool,
) -> Option<Blame<CallRef>> {
    let (wrong, right): (Vec<_>, Vec<_>) = sides.iter().cloned().partition(|side| is_wrong(side));
    (!wrong.is_empty() && !right.is_empty()).then(|| Blame::against(wrong.concat(), right.concat()))
}

/// Ranks in one role ask for the same things in turn, so those whose calls most ranks do not share
/// are wrong.
fn by_vote(
    history: &SharedHistory,
    Cycle {
        sides,
        witnesses,
        has_transfers,
        ..
    }: &Cycle,
) -> Option<Blame<CallRef>> {
    if *has_transfers || sides.len() > MOST_SIDES_IN_A_VOTE || history.agreed.is_empty() {
        return None;
    }
    let voters: Vec<CallRef> = sides
        .iter()
        .flatten()
        .chain(witnesses)
        .copied()
        .take(MOST_VOTERS)
        .collect();
    // The votes for a side, against those for anything else.
    let outcome = |side: &[CallRef]| {
        let agrees = |voter: &&CallRef| {
            calls_since_agreed(history, **voter)
                .zip(calls_since_agreed(history, side[0]))
                .all(|(a, b)| a == b)
        };
        let support = voters.iter().filter(agrees).count();
        support.cmp(&(voters.len() - support))
    };
    let has_majority = sides.iter().any(|side| outcome(side).is_gt());
    // Ranks that differ, while each does as it always did, have different roles.
    let is_as_ever =
        |call: &CallRef| baseline::since_last_agreed(history, *call) == Baseline::Matches;
    against_sides(sides, |side| has_majority && outcome(side).is_lt()).filter(|blame| {
        let (losers, winners): (Vec<_>, Vec<_>) =
            voters.iter().partition(|voter| blame.odd.contains(voter));
        !(losers.iter().any(is_as_ever) && winners.iter().any(is_as_ever))
    })
}

/// Each with the size of its group.
fn calls_since_agreed<'a>(
    history: &SharedHistory<'a>,
    now: CallRef,
) -> impl Iterator<Item = (&'a Signature, usize)> {
    let (job, start) = (
        history.job,
        history
            .last_agreed(now)
            .map_or(0, |agreed| agreed.call.index() + 1),
    );
    let calls =
        (start..=now.call.index()).map(move |index| CallRef::new(now.trace, CallId::new(index)));
    calls.map(move |call| (job.call(call).signature(), job.group_of(call).ranks.len()))
}

fn by_last_steps(history: &SharedHistory, sides: &[Vec<CallRef>]) -> Option<Blame<CallRef>> {
    match sides {
        [_, _] => Blame::by_baseline(history, sides),
        _ => by_baseline(sides, |call| baseline::by_previous_call(history.job, call)),
    }
}

/// Where most ranks did something new, it may be the one that did not that is wrong.
fn by_baseline(
    sides: &[Vec<CallRef>],
    baseline: impl Fn(CallRef) -> Baseline,
) -> Option<Blame<CallRef>> {
    let all_are_known = sides
        .iter()
        .all(|side| baseline(side[0]) != Baseline::Unknown);
    against_sides(sides, |side| {
        all_are_known && baseline(side[0]) == Baseline::Deviates
    })
    .filter(|blame| blame.odd.len() <= blame.rest.len())
}

impl Describe for Deadlock<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let step = in_step(job.step(self.reference));
        let (effect, who) = (
            self.causes.first().and_then(|link| link.effect),
            subject(job, &self.blame),
        );
        let op = |call: CallRef| job.call(call).op().name();
        let summary = match effect {
            _ if self.blame.is_tie => {
                format!("{} wait for each other{step}", ranks(job, self.traces))
            }
            Some(Effect::Skipped(call)) => format!("{who} skipped a call of {}{step}", op(call)),
            Some(Effect::Added(call)) => format!("{who} made an extra call of {}{step}", op(call)),
            _ if job.call(self.reference).is_transfer()
                || job.call(self.blame.odd[0]).is_transfer() =>
            {
                format!(
                    "{who} did not make the call that {} waited for{step}",
                    others(job, &self.blame.rest)
                )
            }
            _ => format!(
                "{who} made calls in another order than {}{step}",
                others(job, &self.blame.rest)
            ),
        };
        let remedy = if self.has_other_tags {
            &OTHER_TAGS
        } else if job.call(self.reference).is_transfer() {
            &OF_TRANSFERS
        } else {
            &ON_SEVERAL_GROUPS
        };
        let draft = Draft {
            sides: self
                .waits
                .iter()
                .map(|wait| waiting_side(job, wait))
                .collect(),
            causes: self.causes,
            ..Draft::error(summary, remedy)
                .blaming(job, &self.blame)
                .at(job, self.reference)
        };
        match effect {
            Some(Effect::Skipped(_) | Effect::Added(_)) => draft.with_help_from_chain(job),
            _ if draft
                .causes
                .first()
                .is_some_and(|link| link.kind == LinkKind::Loop) =>
            {
                draft.with_help_from_chain(job)
            }
            _ => draft,
        }
    }
}

/// Whether a send and a receive wait for each other, with different tags.
fn tags_differ(job: &AlignedJob, waits: &[&Wait]) -> bool {
    let ends = |op: Op| {
        let waits = waits.iter().take(MOST_VOTERS);
        waits.filter(move |wait| job.call(wait.first()).op() == op)
    };
    let tag = |wait: &Wait| job.call(wait.first()).signature().tag;
    ends(Op::Send).any(|send| {
        ends(Op::Recv).any(|recv| {
            send.group == recv.group
                && send.awaits(recv.first().trace)
                && recv.awaits(send.first().trace)
                && tag(send) != tag(recv)
        })
    })
}

fn waiting_side(job: &AlignedJob, wait: &Wait) -> Side {
    let call = calls::with_group(job, wait.first());
    let text = if wait.everyone_is_in_it() {
        call
    } else {
        format!("{call}, waiting for {}", ranks(job, wait.awaited()))
    };
    sides::side(job, &wait.waiters, text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_ring_of_groups_has_no_culprit() {
        let scripts = [1, 2, 3].map(|group| format!("all_reduce(group={group}) blocked"));
        Scenario::new(&scripts)
            .groups(&[[0, 1], [1, 2], [0, 2]])
            .suspects(&PAGE, &[0, 1, 2])
            .advises(&ON_SEVERAL_GROUPS);
    }

    #[test]
    fn nor_has_it_after_steps_in_which_all_ranks_agreed() {
        let steps = "all_reduce ".repeat(4);
        let scripts = [1, 2, 3].map(|group| format!("{steps} all_reduce(group={group}) blocked"));
        Scenario::new(&scripts)
            .groups(&[[0, 1], [1, 2], [0, 2]])
            .suspects(&PAGE, &[0, 1, 2]);
    }

    #[test]
    fn the_rank_that_departs_from_its_peers_is_the_culprit() {
        let usual = "barrier all_reduce(size=8,group=1) all_reduce blocked";
        Scenario::new(&[
            usual,
            usual,
            "barrier all_reduce(size=8,group=2) blocked",
            "barrier all_reduce blocked",
        ])
        .groups(&[[0, 1], [2, 3]])
        .blames(&PAGE, &[3]);
    }

    #[test]
    fn a_leader_is_not_outvoted_by_ranks_that_never_make_its_call() {
        let script = |own: &str, last: &str| {
            format!("barrier {own} ").repeat(5) + "barrier " + last + " blocked"
        };
        let (leaders, nodes) = (
            "all_reduce(group=3)",
            ["broadcast(root=0,group=1)", "broadcast(root=0,group=2)"],
        );
        Scenario::new(&[
            script(&format!("{leaders} {}", nodes[0]), leaders),
            script(nodes[0], nodes[0]),
            script(
                &format!("{leaders} {}", nodes[1]),
                &format!("{} barrier", nodes[1]),
            ),
            script(nodes[1], &format!("{} barrier", nodes[1])),
        ])
        .groups(&[[0, 1], [2, 3], [0, 2]])
        .blames(&PAGE, &[2]);
    }

    #[test]
    fn sends_that_face_each_other() {
        Scenario::new(&["send(root=1) blocked", "send(root=0) blocked"])
            .suspects(&PAGE, &[0, 1])
            .advises(&OF_TRANSFERS);
    }

    #[test]
    fn the_stage_that_cut_its_step_short_is_the_culprit() {
        let step = |transfers: &str| format!("barrier {transfers} {transfers} ");
        let first = step("send(root=1)").repeat(3) + "blocked";
        let middle = step("recv(root=0) send(root=2)").repeat(2)
            + "barrier recv(root=0) send(root=2) barrier blocked";
        Scenario::new(&[first, middle, step("recv(root=1)").repeat(3) + "blocked"])
            .blames(&PAGE, &[1]);
    }
}
