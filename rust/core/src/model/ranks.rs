//! Ranks, and compact lists of them.

use serde::{Deserialize, Serialize};

/// A global rank.
pub type Rank = u32;

/// No real job is this large, so a bigger claim is a damaged file and must not size an allocation.
pub const MAX_WORLD: u32 = 1 << 20;

/// A group's global ranks in group order, as strided runs: a world of any size takes a few bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Vec<Run>", into = "Vec<Run>")]
pub struct Members(Vec<Run>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Run {
    start: Rank,
    step: u32,
    len: u32,
}

impl Members {
    pub fn world(size: u32) -> Self {
        (0..size).collect()
    }

    /// `None` if a number is no plausible rank.
    pub fn checked(numbers: impl IntoIterator<Item = i64>) -> Option<Self> {
        let mut members = Self::default();
        for (count, number) in numbers.into_iter().enumerate() {
            members.push(plausible_rank(number).filter(|_| count < MAX_WORLD as usize)?);
        }
        Some(members)
    }

    fn push(&mut self, rank: Rank) {
        match self.0.last_mut() {
            Some(run) if run.len == 1 && rank > run.start => (run.step, run.len) = (rank - run.start, 2),
            Some(run) if run.len > 1 && rank == run.start + run.step * run.len => run.len += 1,
            _ => self.0.push(Run { start: rank, step: 1, len: 1 }),
        }
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|run| run.len as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().flat_map(|run| (0..run.len).map(|i| run.start + i * run.step))
    }

    pub fn highest(&self) -> Option<Rank> {
        self.0.iter().map(|run| run.start + run.step * (run.len - 1)).max()
    }

    /// The global rank of a group rank.
    pub fn get(&self, mut index: u32) -> Option<Rank> {
        for run in &self.0 {
            if index < run.len {
                return Some(run.start + index * run.step);
            }
            index -= run.len;
        }
        None
    }

    /// The group rank of a global rank.
    pub fn position(&self, rank: Rank) -> Option<u32> {
        let mut before = 0;
        for run in &self.0 {
            let offset = rank.wrapping_sub(run.start);
            if rank >= run.start && offset % run.step == 0 && offset / run.step < run.len {
                return Some(before + offset / run.step);
            }
            before += run.len;
        }
        None
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.position(rank).is_some()
    }
}

impl FromIterator<Rank> for Members {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut members = Self::default();
        ranks.into_iter().for_each(|rank| members.push(rank));
        members
    }
}

impl From<Members> for Vec<Run> {
    fn from(members: Members) -> Self {
        members.0
    }
}

impl TryFrom<Vec<Run>> for Members {
    type Error = &'static str;

    fn try_from(runs: Vec<Run>) -> Result<Self, Self::Error> {
        let limit = u64::from(MAX_WORLD);
        let sound = |run: &Run| {
            run.len > 0 && run.step > 0 && u64::from(run.start) + u64::from(run.step) * u64::from(run.len - 1) < limit
        };
        let total: u64 = runs.iter().map(|run| u64::from(run.len)).sum();
        (total <= limit && runs.iter().all(sound)).then_some(Self(runs)).ok_or("implausible ranks")
    }
}

pub fn plausible_rank(number: i64) -> Option<Rank> {
    Rank::try_from(number).ok().filter(|&rank| rank < MAX_WORLD)
}

/// Sorted, and each rank once.
pub fn sorted(ranks: impl IntoIterator<Item = Rank>) -> Vec<Rank> {
    let mut ranks: Vec<Rank> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// `0-2,5`; a long list is cut short with its count. The ranks are sorted.
pub fn ranges(ranks: &[Rank]) -> String {
    const SHOWN: usize = 8;
    let runs: Vec<&[Rank]> = ranks.chunk_by(|a, b| a + 1 == *b).collect();
    let text = |run: &&[Rank]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let head = runs.iter().take(SHOWN).map(text).collect::<Vec<_>>().join(",");
    if runs.len() > SHOWN { format!("{head},... ({} in all)", ranks.len()) } else { head }
}

/// `rank 2` or `ranks 0-1,3`.
pub fn named(ranks: &[Rank]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranges(ranks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_keep_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut ranks: Vec<Rank> = (0..40).filter(|_| random.bool()).collect();
            if random.bool() {
                random.shuffle(&mut ranks);
            }
            let members: Members = ranks.iter().copied().collect();
            assert_eq!(members.iter().collect::<Vec<_>>(), ranks);
            for rank in 0..41 {
                assert_eq!(members.position(rank), ranks.iter().position(|&r| r == rank).map(|i| i as u32));
                assert_eq!(members.get(rank), ranks.get(rank as usize).copied());
            }
        }
    }

    #[test]
    fn ranks_print_as_ranges() {
        assert_eq!(named(&[2]), "rank 2");
        assert_eq!(named(&[0, 1, 3]), "ranks 0-1,3");
        assert_eq!(ranges(&(0..20).map(|i| i * 2).collect::<Vec<_>>()), "0,2,4,6,8,10,12,14,... (20 in all)");
    }
}
