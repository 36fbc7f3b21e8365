//! Decides which side of a disagreement is at fault, or that the evidence does not say.

use crate::evidence::SharedHistory;
use crate::evidence::baseline::{self, Baseline};
use crate::evidence::chain::{self, LinkKind};
use crate::model::{InTrace, Point, points};
use crate::thresholds::OVERWHELMING_MAJORITY;

const MOST_SIDES_COMPARED: usize = 64;

/// Two sides of a disagreement. Each rank is given by the point at which it stands.
#[derive(Clone, Debug)]
pub struct Blame<P = Point> {
    /// The culprits or, in a tie, simply the smaller side.
    pub odd: Vec<P>,
    pub rest: Vec<P>,
    /// No one is accused, and both sides are suspects.
    pub is_tie: bool,
}

impl<P: InTrace> Blame<P> {
    pub fn against(odd: Vec<P>, rest: Vec<P>) -> Self {
        Self {
            odd,
            rest,
            is_tie: false,
        }
    }

    pub fn tie(odd: Vec<P>, rest: Vec<P>) -> Self {
        Self {
            odd,
            rest,
            is_tie: true,
        }
    }

    /// A majority is right. Without one, the only side that did as it always had is right.
    ///
    /// `sides` are two or more, largest first. `unseen` members might have taken any of them.
    pub fn decide(history: &SharedHistory, sides: &[Vec<P>], unseen: usize) -> Self {
        let (largest, others) = (
            sides[0].len(),
            sides[1..].iter().map(Vec::len).sum::<usize>(),
        );
        let is_majority = largest > others
            && (largest >= others + unseen || largest >= OVERWHELMING_MAJORITY * others);
        let by_majority = is_majority.then(|| Self::for_side(sides, 0));
        by_majority
            .or_else(|| Self::by_baseline(history, sides))
            .unwrap_or_else(|| Self::tie(sides[1..].concat(), sides[0].clone()))
    }

    /// For values, where the past does not say which version is the right one.
    pub fn by_majority(sides: &[Vec<P>]) -> Self {
        let blame = Self::for_side(sides, 0);
        Self {
            is_tie: blame.rest.len() <= blame.odd.len(),
            ..blame
        }
    }

    /// Against every side that did something new, if just one side did not.
    pub fn by_baseline(history: &SharedHistory, sides: &[Vec<P>]) -> Option<Self> {
        side_on_its_baseline(history, sides).map(|right| Self::for_side(sides, right))
    }

    /// Likewise, where each side's baseline is known already.
    pub fn by_baselines(sides: &[Vec<P>], baselines: &[Baseline]) -> Option<Self> {
        only_match(baselines).map(|right| Self::for_side(sides, right))
    }

    fn for_side(sides: &[Vec<P>], right: usize) -> Self {
        Self::against(
            [&sides[..right], &sides[right + 1..]].concat().concat(),
            sides[right].clone(),
        )
    }

    /// The culprits are ranks that made a call.
    pub fn is_against_calls(&self) -> bool {
        !self.is_tie && self.odd[0].point().call().is_some()
    }

    /// The culprits are ranks whose record ends without the call.
    pub fn is_against_ends(&self) -> bool {
        !self.is_tie && !self.is_against_calls()
    }

    /// The culprits or, in a tie, all the ranks.
    pub fn named(&self) -> impl Iterator<Item = P> {
        self.odd
            .iter()
            .chain(self.rest.iter().filter(|_| self.is_tie))
            .copied()
    }
}

fn side_on_its_baseline(history: &SharedHistory, sides: &[Vec<impl InTrace>]) -> Option<usize> {
    if let [a, b] = sides {
        let chain = chain::between(history, [&points(a), &points(b)]);
        let by_decision = chain.baselines.and_then(|baselines| only_match(&baselines));
        // The rank that leaves a loop first makes a new call next, though it may be the one that is
        // right. Which of two threads comes first is chance.
        let first = chain.links.first().map(|link| link.kind);
        if by_decision.is_some() || matches!(first, Some(LinkKind::Loop | LinkKind::Threads)) {
            return by_decision;
        }
    }
    let baselines = sides
        .iter()
        .take(MOST_SIDES_COMPARED)
        .map(|side| baseline::by_previous_call(history.job, side[0]));
    only_match(&baselines.collect::<Vec<_>>())
}

fn only_match(baselines: &[Baseline]) -> Option<usize> {
    let deviating = baselines
        .iter()
        .filter(|&&baseline| baseline == Baseline::Deviates)
        .count();
    baselines
        .iter()
        .position(|&baseline| baseline == Baseline::Matches)
        .filter(|_| deviating + 1 == baselines.len())
}
