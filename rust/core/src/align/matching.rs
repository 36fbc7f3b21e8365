//! Finds the first collective of a group on which its members disagree.

use rustc_hash::FxHashSet;

use super::rules::{Difference, difference, known_and_unequal};
use super::{Group, Point, Seat};
use crate::model::{Op, State};
use crate::runs::Job;

#[derive(Clone, Debug)]
pub struct Mismatch {
    pub group: usize,
    pub difference: Difference,
    /// Ranks that made the same call, the largest set first. For splits: the sender, then the receiver.
    pub sides: Vec<Vec<Point>>,
}

fn compare(job: &Job, a: (usize, u32), b: (usize, u32)) -> Option<Difference> {
    let (first, second) = (&job.traces[a.0], &job.traces[b.0]);
    let other_purpose = known_and_unequal(&first.site(a.1).purpose, &second.site(b.1).purpose);
    let found = difference(first.signature(a.1), second.signature(b.1));
    found.into_iter().chain(other_purpose.then_some(Difference::Purpose)).min()
}

pub fn first_mismatch(job: &Job, id: usize, group: &Group) -> Option<Mismatch> {
    let classes: Vec<&Seat> = group.classes().into_iter().map(|(seat, _)| seat).collect();
    let unequal = first_unequal(job, &classes);
    let splits = first_unequal_splits(job, id, group, unequal.unwrap_or(u32::MAX));
    splits.or_else(|| Some(sides_at(job, id, group, unequal?)))
}

/// Walks all distinct lanes together. Each pair of interned calls is compared once, however often it recurs.
fn first_unequal(job: &Job, classes: &[&Seat]) -> Option<u32> {
    let mut cursors = vec![0; classes.len()];
    let mut agreed = FxHashSet::default();
    let current = |class: usize, cursor: usize| {
        let call = *classes[class].lane.collectives.get(cursor)?;
        Some((call, job.traces[classes[class].who].call(call)))
    };
    let mut last_agreed = vec![(usize::MAX, 0, 0, 0, 0); classes.len()];
    while classes.len() > 1 {
        let seq =
            (0..classes.len()).filter_map(|class| current(class, cursors[class])).map(|(_, call)| call.seq).min()?;
        let mut reference = None;
        for class in 0..classes.len() {
            let Some((index, call)) = current(class, cursors[class]).filter(|(_, call)| call.seq == seq) else {
                continue;
            };
            cursors[class] += 1;
            let (first_class, first_index, first) = *reference.get_or_insert((class, index, call));
            let pair = (first_class, first.signature, first.site, call.signature, call.site);
            if class == first_class || last_agreed[class] == pair || agreed.contains(&(class, pair)) {
                last_agreed[class] = pair;
                continue;
            }
            match compare(job, (classes[first_class].who, first_index), (classes[class].who, index)) {
                None => drop(agreed.insert((class, pair))),
                // Different ops cannot both finish, so it is the numbering that differs.
                Some(Difference::Op) if call.state == State::Done && first.state == State::Done => return None,
                Some(_) => return Some(seq),
            }
        }
    }
    None
}

fn sides_at(job: &Job, id: usize, group: &Group, seq: u32) -> Mismatch {
    let calls: Vec<(usize, u32)> =
        group.seats.iter().filter_map(|seat| Some((seat.who, seat.find(job, seq)?))).collect();
    let mut sides: Vec<Vec<(usize, u32)>> = Vec::new();
    let mut worst = Difference::Splits;
    for call in calls {
        // Past a few dozen sides every rank differs, and which is like which no longer matters.
        let differences = sides.iter().take(64).map_while(|side| compare(job, side[0], call));
        let unlike = differences.inspect(|&found| worst = worst.min(found)).count();
        if unlike < sides.len().min(64) { sides[unlike].push(call) } else { sides.push(vec![call]) }
    }
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    let points = |side: Vec<(usize, u32)>| side.into_iter().map(|(who, call)| Point::at(who, call)).collect();
    Mismatch { group: id, difference: worst, sides: sides.into_iter().map(points).collect() }
}

/// What each rank sends to a peer must be what that peer expects from it.
fn first_unequal_splits(job: &Job, id: usize, group: &Group, before: u32) -> Option<Mismatch> {
    let longest = group.seats.iter().max_by_key(|seat| seat.lane.collectives.len()).filter(|_| !group.inferred)?;
    let trace = &job.traces[longest.who];
    if trace.stream.signatures.iter().all(|signature| signature.send_splits.is_empty()) {
        return None;
    }
    let size = group.members.len();
    let exchanges = longest.lane.collectives.iter().filter(|&&call| trace.signature(call).op == Op::AllToAll);
    exchanges.map(|&call| trace.call(call).seq).take_while(|&seq| seq < before).find_map(|seq| {
        let member = |seat: &Seat| {
            let call = seat.find(job, seq)?;
            let (place, signature) =
                (group.members.position(job.rank(seat.who))?, job.traces[seat.who].signature(call));
            let complete = signature.send_splits.len() == size && signature.recv_splits.len() == size;
            complete.then_some((Point::at(seat.who, call), place as usize, signature))
        };
        let members: Vec<_> = group.seats.iter().filter_map(member).collect();
        let pairs = members.iter().flat_map(|sender| members.iter().map(move |receiver| (sender, receiver)));
        let unequal =
            pairs.filter(|(sender, receiver)| sender.2.send_splits[receiver.1] != receiver.2.recv_splits[sender.1]);
        let sides: Vec<Vec<Point>> =
            unequal.take(4096).flat_map(|(sender, receiver)| [vec![sender.0], vec![receiver.0]]).collect();
        (!sides.is_empty()).then_some(Mismatch { group: id, difference: Difference::Splits, sides })
    })
}
