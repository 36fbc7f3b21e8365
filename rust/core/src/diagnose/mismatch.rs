//! Members of a group made different calls at the same position.

use super::judge::{self, Judgement};
use super::standing::Standing;
use super::words::in_step;
use super::{Case, Verdict, backward, causes, shift};
use crate::align::{Difference, Mismatch, Point, Presence};
use crate::explain::{Anchor, History};
use crate::model::*;
use crate::report::{Finding, Severity, Side};

/// More than this many independent faults are one fault that repeats, in every group of a kind say.
const MAX_FINDINGS: usize = 16;
/// How far back to look for two lines whose calls were paired before.
const RECENT_CALLS: usize = 4096;

pub fn check(case: &Case, verdict: &mut Verdict) {
    let real: Vec<&Mismatch> =
        case.alignment.mismatches.iter().filter(|mismatch| !follows_a_failure(case, mismatch)).collect();
    // A rank's later mismatches follow from its first.
    let mut first_call = vec![u32::MAX; case.job.traces.len()];
    for point in real.iter().flat_map(|mismatch| points(mismatch)) {
        first_call[point.who] = first_call[point.who].min(point.call.unwrap_or(u32::MAX));
    }
    let is_first = |mismatch: &&Mismatch| points(mismatch).all(|point| point.call == Some(first_call[point.who]));
    let mut roots: Vec<&Mismatch> = real.iter().copied().filter(is_first).collect();
    if roots.is_empty() {
        roots.extend(real.first());
    }
    roots.sort_by_key(|mismatch| points(mismatch).map(|point| (point.call, point.who)).min());
    for mismatch in roots.into_iter().take(MAX_FINDINGS) {
        let mut finding = describe(case, mismatch);
        if !is_certain(case, mismatch) {
            verdict.findings.push(hedge(case, mismatch, finding));
            continue;
        }
        let whos: Vec<usize> =
            match case.trace(mismatch.sides[0][0].who).signature(mismatch.sides[0][0].call.unwrap_or(0)).op {
                Op::Send => points(mismatch).map(|point| point.who).collect(),
                _ => case.alignment.groups[mismatch.group].seats.iter().map(|seat| seat.who).collect(),
            };
        let failed = whos.iter().filter(|&&who| matches!(case.standings[who], Standing::Failed | Standing::Vanished));
        let afterwards = case.sides_by(failed.map(|&who| Point::end(who)), |point| case.ending_text(point.who));
        finding
            .details
            .extend(afterwards.iter().take(2).map(|side| format!("afterwards {} {}", named(&side.ranks), side.text)));
        verdict.explain(case, &whos, finding);
    }
}

fn points(mismatch: &Mismatch) -> impl Iterator<Item = Point> + '_ {
    mismatch.sides.iter().flatten().copied()
}

/// Ranks that are clearing up after a peer's death make whatever calls their handlers hold.
fn follows_a_failure(case: &Case, mismatch: &Mismatch) -> bool {
    points(mismatch).any(|point| {
        let Some(story) = &case.trace(point.who).story else { return false };
        let before = &story.events[..story.call_positions[point.call.unwrap_or(0) as usize] as usize];
        before
            .iter()
            .rev()
            .take(256)
            .any(|event| matches!(event, Event::Exception(e) if story.exceptions[*e as usize].communication))
    })
}

/// Where a file does not say which group a call ran on, ranks may differ because their groups do. No group explains
/// a call that no other rank of the whole job ever made.
fn is_certain(case: &Case, mismatch: &Mismatch) -> bool {
    let group = &case.alignment.groups[mismatch.group];
    let unordered =
        |point: Point| case.trace(point.who).source == Source::Profiler && case.trace(point.who).limits.blind_spots;
    if points(mismatch).any(unordered)
        || (group.inferred && case.job.source() == Some(Source::Log) && group.name == UNNAMED_GROUP)
    {
        return false;
    }
    let unmatched = |odd: &Point| {
        let signature = case.trace(odd.who).signature(odd.call.unwrap_or(0));
        let others =
            case.job.everyone().filter(|&who| who != odd.who).flat_map(|who| &case.trace(who).stream.signatures);
        others.into_iter().all(|other| crate::align::difference(signature, other).is_some())
    };
    group.name != UNNAMED_GROUP
        || (case.job.world_size == Some(group.seats.len() as u32)
            && matches!(&mismatch.sides[..], [most, odd] if most.len() > 1 && odd.len() == 1 && unmatched(&odd[0])))
}

fn hedge(case: &Case, mismatch: &Mismatch, finding: Finding) -> Finding {
    let summary =
        "the ranks' calls differ, but these files do not say which group each ran on, or in which order".into();
    let suspect_ranks = case.job.ranks(points(mismatch).map(|point| point.who));
    Finding { sides: finding.sides, suspect_ranks, ..Finding::undecided("unexplained-difference", summary) }
}

fn describe(case: &Case, mismatch: &Mismatch) -> Finding {
    let (group, first) = (&case.alignment.groups[mismatch.group], mismatch.sides[0][0]);
    let transfer = case.trace(first.who).signature(first.call.unwrap_or(0)).op.is_transfer();
    let sides = if mismatch.difference == Difference::Splits { split_sides(mismatch) } else { mismatch.sides.clone() };
    let history = History::new(&case.job, &case.alignment, &sides.concat());
    let seq = case.trace(first.who).call(first.call.unwrap_or(0)).seq;
    let presences: Vec<Presence> = group
        .members
        .iter()
        .filter(|_| !transfer)
        .map(|rank| case.alignment.presence(&case.job, group, rank, seq))
        .collect();
    let unseen = presences.iter().filter(|presence| **presence == Presence::Unseen).count();
    let judgement = match mismatch.difference {
        Difference::Splits => judge_splits(mismatch, &sides),
        _ => judge::judge(case, &history, &sides, unseen),
    };
    let moved = case.user_frame(judgement.ours[0]) != case.user_frame(judgement.theirs[0])
        || mismatch.difference <= Difference::Purpose;
    let deeper = (!transfer).then(|| {
        backward::explain(case, &history, &sides).or_else(|| shift::explain(case, &history, &sides).filter(|_| moved))
    });
    if let Some(finding) = deeper.flatten() {
        return finding;
    }
    let reference = judgement.theirs[0];
    let op = case.trace(reference.who).signature(reference.call.unwrap_or(0)).op.name();
    let difference = match mismatch.difference {
        Difference::Root | Difference::Dtype | Difference::Shape | Difference::ReduceOp
            if !transfer && are_unrelated(case, &history, &judgement) =>
        {
            Difference::Op
        }
        other => other,
    };
    let (kind, what) = match difference {
        Difference::Op => ("op-mismatch", "which collective comes next".into()),
        Difference::Purpose => ("unit-mismatch", format!("which parameters the {op} is for")),
        Difference::Root => ("root-mismatch", format!("the root of {op}")),
        Difference::Dtype => ("dtype-mismatch", format!("the dtype of {op}")),
        Difference::Shape => ("shape-mismatch", format!("the shape of {op}")),
        Difference::ReduceOp => ("reduce-op-mismatch", format!("the reduce op of {op}")),
        Difference::Splits => ("split-mismatch", format!("the split sizes of {op}")),
    };
    let (subject, step) = (causes::subject(case, &judgement), case.step(reference));
    let summary = match judgement.decided {
        true => format!("{subject} disagreed with the others on {what}{}", in_step(step)),
        false => format!("{subject} disagreed on {what}{}", in_step(step)),
    };
    let mut finding = Finding::new(kind, Severity::Error, summary);
    judgement.name_ranks(case, &mut finding);
    (finding.collective, finding.step) = (case.collective(reference), step);
    finding.causes = causes::between(case, &history, &judgement);
    finding.sides = match mismatch.difference {
        Difference::Splits => mismatch
            .sides
            .chunks(2)
            .take(4)
            .flat_map(|pair| split_texts(case, mismatch, pair[0][0], pair[1][0]))
            .collect(),
        _ => sides.iter().map(|side| side_text(case, mismatch.difference, side)).collect(),
    };
    if difference == Difference::Op && sides.iter().any(|side| syncs_buffers_to_evaluate(case, &history, side[0])) {
        finding.details.push("the broadcast is DDP's, which sends the model's buffers before a forward pass".into());
        finding.variant = "buffers";
    }
    let absent =
        presences.iter().filter_map(|presence| if let Presence::Absent(who) = presence { Some(*who) } else { None });
    let absent = case.job.ranks(absent);
    if !absent.is_empty() {
        finding.sides.push(Side { ranks: absent, text: "had not reached it".into(), location: None });
    }
    finding
}

/// Whether two calls of one op met only because the ranks are at different places, so that their arguments are not
/// at fault. The two arms of `if rank == root` are different places too, but are meant for each other.
fn are_unrelated(case: &Case, history: &History, judgement: &Judgement) -> bool {
    let site = |who: usize, call: u32| case.trace(who).site(call);
    let (a, b) = (judgement.ours[0], judgement.theirs[0]);
    let (ours, theirs) = (site(a.who, a.call.unwrap_or(0)), site(b.who, b.call.unwrap_or(0)));
    let same = |x: &Site, y: &Site| x.user_frames().eq(y.user_frames());
    let earlier =
        |&anchor: &Anchor| Some((site(a.who, history.call(a.who, anchor)?), site(b.who, history.call(b.who, anchor)?)));
    let have_met = |x: &Site, y: &Site| {
        history
            .anchors
            .iter()
            .take(RECENT_CALLS)
            .filter_map(earlier)
            .any(|(first, second)| same(first, x) && same(second, y))
    };
    let known = [ours, theirs].iter().all(|site| site.user_frame().is_some());
    let partners = same(ours, theirs) || have_met(ours, theirs) || have_met(theirs, ours);
    known
        && !partners
        && (ours.is_by_wrapper() != theirs.is_by_wrapper() || have_met(ours, ours) || have_met(theirs, theirs))
}

/// Only forward passes that track gradients are marked.
fn syncs_buffers_to_evaluate(case: &Case, history: &History, point: Point) -> bool {
    let stack = &case.trace(point.who).site(point.call.unwrap_or(0)).stack;
    let unmarked =
        |(story, window): (&Story, _)| story.marks_in(window).all(|(_, mark)| mark.kind != MarkKind::Forward);
    stack.iter().any(|frame| !frame.user && &*frame.function == "_sync_buffers")
        && history.story(point.who).zip(history.window(point, 0)).is_some_and(unmarked)
}

fn side_text(case: &Case, difference: Difference, side: &[Point]) -> Side {
    let (who, call) = (side[0].who, side[0].call.unwrap_or(0));
    let signature = case.trace(who).signature(call);
    let extra = match difference {
        Difference::ReduceOp if signature.reduce_op == "SUM" => " SUM".into(),
        Difference::Shape if signature.op == Op::AllGather && !signature.outputs.is_empty() => {
            format!(" into {} elements", total_elements(&signature.outputs))
        }
        _ => String::new(),
    };
    case.call_side(side, case.call_text(who, call) + &extra)
}

/// The rank in most of the pairs that disagree, after the others in them.
fn split_sides(mismatch: &Mismatch) -> Vec<Vec<Point>> {
    let mut involved: Vec<Point> = points(mismatch).collect();
    involved.sort_unstable();
    let busiest = involved.chunk_by(|a, b| a == b).max_by_key(|same| same.len()).map_or(involved[0], |same| same[0]);
    involved.dedup();
    let others: Vec<Point> = involved.into_iter().filter(|&point| point != busiest).collect();
    vec![if others.is_empty() { vec![busiest] } else { others }, vec![busiest]]
}

/// One disagreeing pair does not show which end is wrong; a rank that disagrees with several, or with itself, does.
fn judge_splits(mismatch: &Mismatch, sides: &[Vec<Point>]) -> Judgement {
    let in_every_pair = mismatch.sides.chunks(2).all(|pair| pair.contains(&sides[1]));
    Judgement {
        ours: sides[1].clone(),
        theirs: sides[0].clone(),
        decided: in_every_pair && (sides[0].len() > 1 || sides[0] == sides[1]),
    }
}

fn split_texts(case: &Case, mismatch: &Mismatch, sender: Point, receiver: Point) -> [Side; 2] {
    let members = &case.alignment.groups[mismatch.group].members;
    let signature = |point: Point| case.trace(point.who).signature(point.call.unwrap_or(0));
    let [from, to] = [sender, receiver].map(|point| case.job.rank(point.who));
    let place = |rank| members.position(rank).unwrap_or(0) as usize;
    [
        case.side(&[sender], format!("sends {} elements to rank {to}", signature(sender).send_splits[place(to)])),
        case.side(
            &[receiver],
            format!("expects {} elements from rank {from}", signature(receiver).recv_splits[place(from)]),
        ),
    ]
}
