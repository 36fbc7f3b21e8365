//! Decides which side of a disagreement is at fault, or that the evidence does not say.

use super::Case;
use crate::align::Point;
use crate::explain::History;
use crate::explain::habit::{self, Habit};
use crate::explain::partings::{self, Weight};

/// The ranks at fault and the rest. In a tie they are simply the smaller side and the larger.
pub struct Judgement {
    pub ours: Vec<Point>,
    pub theirs: Vec<Point>,
    pub decided: bool,
}

impl Judgement {
    pub fn against(ours: Vec<Point>, theirs: Vec<Point>) -> Self {
        Self { ours, theirs, decided: true }
    }

    /// Fills in the culprits or, in a tie, the suspects.
    pub fn name_ranks(&self, case: &Case, finding: &mut crate::report::Finding) {
        if self.decided {
            finding.culprit_ranks = case.ranks_at(&self.ours);
        } else {
            finding.suspect_ranks = case.ranks_at(&[&self.ours[..], &self.theirs].concat());
        }
    }
}

/// `sides` are two or more, largest first; `unseen` members might have taken any of them.
pub fn judge(case: &Case, history: &History, sides: &[Vec<Point>], unseen: usize) -> Judgement {
    let (largest, rest) = (sides[0].len(), sides[1..].iter().map(Vec::len).sum::<usize>());
    let majority = largest > rest && (largest >= rest + unseen || largest >= 3 * rest);
    match if majority { Some(0) } else { by_habit(case, history, sides) } {
        Some(right) => {
            let others =
                sides.iter().enumerate().filter(|(index, _)| *index != right).flat_map(|(_, side)| side.clone());
            Judgement::against(others.collect(), sides[right].clone())
        }
        None => Judgement { ours: sides[1..].concat(), theirs: sides[0].clone(), decided: false },
    }
}

/// The one side that did as it always had, if every other did something new.
pub fn by_habit(case: &Case, history: &History, sides: &[Vec<Point>]) -> Option<usize> {
    let only_keeper = |habits: Vec<Habit>| {
        let kept = habits.iter().position(|&habit| habit == Habit::Kept)?;
        habits.iter().enumerate().all(|(index, &habit)| index == kept || habit == Habit::Left).then_some(kept)
    };
    if let [a, b] = sides {
        let found = partings::partings(history, a, b);
        let threw = [(a, b), (b, a)].map(|(ours, theirs)| partings::catch(history, ours[0], theirs[0]).is_some());
        if let Some(parting) = found.first().filter(|parting| parting.weight <= Weight::Earlier) {
            let by_line = only_keeper([a, b].map(|side| habit::at_parting(history, parting, side[0].who)).into());
            // The rank that leaves a loop first makes a new call next, though it may be the one that is right.
            if by_line.is_some() || (parting.is_loop && parting.weight <= Weight::DecisiveButUsual) {
                return by_line;
            }
        } else if threw[0] != threw[1] {
            return Some(usize::from(threw[0]));
        }
    }
    only_keeper(sides.iter().take(64).map(|side| habit::in_calls(case.trace(side[0].who), side[0])).collect())
}
