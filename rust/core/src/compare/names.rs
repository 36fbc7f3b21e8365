//! A stage of a pipeline often numbers its layers from zero, and an upgrade may rename a module. The
//! weights that two runs begin with then show which module is which.

use rustc_hash::{FxHashMap, FxHashSet};

use super::run::{Key, Keys, RankRows, Run};
use crate::model::{Entry, Stage, Summary};
use crate::thresholds::LAST_BITS;

fn first_weights(rank: &RankRows) -> impl Iterator<Item = (&Entry, Summary)> {
    let rows = rank.numbers.steps[0].rows.iter();
    let all = rows.map(|row| (&rank.numbers.entries[row.entry as usize], row.summary));
    all.filter(|(entry, _)| entry.stage == Stage::Weights)
}

fn is_alike(a: &Summary, b: &Summary) -> bool {
    a.relative_distance(b) < 30.0 * LAST_BITS
}

/// `0.attn.weight` and `blocks.1.attn.weight` give `0` and `blocks.1`. Each keeps a part.
fn prefixes<'a>(mut own: &'a str, mut theirs: &'a str) -> (&'a str, &'a str) {
    while let (Some(a), Some(b)) = (own.rsplit_once('.'), theirs.rsplit_once('.')) {
        if a.1 != b.1 {
            break;
        }
        (own, theirs) = (a.0, b.0);
    }
    (own, theirs)
}

fn renamed(name: &str, by: &FxHashMap<&str, &str>) -> Option<String> {
    let mut ends = name
        .match_indices('.')
        .map(|(end, _)| end)
        .chain([name.len()])
        .rev();
    ends.find_map(|end| Some(format!("{}{}", by.get(&name[..end])?, &name[end..])))
}

/// Gives the run that is split further the other's names.
pub fn match_by_content(runs: &mut [Run; 2], keys: &mut Keys) {
    let [before, after] = runs;
    let count = |run: &Run| first_weights(&run.ranks[0]).count();
    let (model, other) = if count(after) > count(before) {
        (&*after, before)
    } else {
        (&*before, after)
    };
    let mut by_shape: FxHashMap<&[u32], Vec<(&str, Summary)>> = FxHashMap::default();
    let mut by_name: FxHashMap<&str, Summary> = FxHashMap::default();
    for (entry, summary) in model.ranks.iter().flat_map(first_weights) {
        if by_name.insert(&entry.name, summary).is_none() {
            by_shape
                .entry(&entry.shape)
                .or_default()
                .push((&entry.name, summary));
        }
    }
    for rank in &mut other.ranks {
        let (mut by, mut kept) = (FxHashMap::default(), FxHashSet::default());
        for (entry, summary) in first_weights(rank)
            .filter(|(entry, summary)| entry.placement.is_none() && summary.has_waves())
        {
            if by_name
                .get(&*entry.name)
                .is_some_and(|theirs| is_alike(&summary, theirs))
            {
                kept.insert(entry.name.rsplit_once('.').map_or("", |(module, _)| module));
                continue;
            }
            let candidates = by_shape.get(&entry.shape[..]).into_iter().flatten();
            let mut alike = candidates.filter(|(_, theirs)| {
                (theirs.norm() - summary.norm()).abs() < 1e-4 * summary.norm()
                    && is_alike(&summary, theirs)
            });
            if let (Some((name, _)), None) = (alike.next(), alike.next()) {
                by.extend([prefixes(&entry.name, name)]);
            }
        }
        // One weight that equals another's may be tied to it, or loaded into the wrong place.
        let has_own_name = |prefix: &&str| {
            first_weights(rank).any(|(entry, _)| {
                entry
                    .name
                    .strip_prefix(*prefix)
                    .is_some_and(|rest| rest.starts_with('.'))
            })
        };
        by.retain(|_, theirs| !has_own_name(theirs) || kept.is_empty());
        if by.is_empty() {
            continue;
        }
        let is_whole = first_weights(rank).count() == by_name.len();
        let key_of = |entry: &Entry| {
            let module = if entry.stage < Stage::Inputs || entry.stage > Stage::Loss {
                entry.name.rsplit_once('.').map_or("", |(module, _)| module)
            } else {
                &entry.name
            };
            // On a stage that counts from zero, any other name could be that of another layer.
            let is_safe = is_whole || entry.name.is_empty() || kept.contains(module);
            let name = renamed(&entry.name, &by).or_else(|| is_safe.then(|| entry.name.clone()))?;
            Some(
                keys.insert_full(Key {
                    stage: entry.stage,
                    name,
                    part: entry.part.clone(),
                })
                .0,
            )
        };
        let new: Vec<_> = rank.numbers.entries.iter().map(key_of).collect();
        rank.stage = new
            .iter()
            .flatten()
            .fold(0, |all: usize, key| all.wrapping_mul(31).wrapping_add(*key));
        rank.keys = new;
    }
}
