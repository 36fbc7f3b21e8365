//! One run's rows, by what they are of.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::model::{Entry, Flag, RankNumbers, Stage, SummarisedStep, Summary, sorted};
use crate::wording::phrases::named;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub stage: Stage,
    pub name: String,
    pub part: String,
}

/// Those of both runs. An index into it stands for a key.
pub type Keys = IndexSet<Key, FxBuildHasher>;

pub struct RankRows {
    pub numbers: RankNumbers,
    /// The key of each entry. `None` leaves it out.
    pub keys: Vec<Option<usize>>,
    /// Equal on the ranks that call modules of the same names.
    pub stage: usize,
}

pub struct Run {
    /// In order of rank.
    pub ranks: Vec<RankRows>,
    /// The steps that every rank summarised.
    pub steps: Vec<u32>,
}

/// One rank's part of something in one step.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub entry: &'a Entry,
    pub step: &'a SummarisedStep,
    pub stage: usize,
    pub elements: f64,
    pub summary: Summary,
}

impl Piece<'_> {
    pub fn has(&self, flag: Flag) -> bool {
        self.entry.flags.contains(&flag)
    }
}

impl RankRows {
    pub fn step(&self, number: u32) -> Option<&SummarisedStep> {
        self.numbers.steps.iter().find(|step| step.step == number)
    }
}

impl Run {
    /// Of the newest run, its first attempt that got as far as a step.
    pub fn newest(
        mut files: Vec<RankNumbers>,
        path: &str,
        keys: &mut Keys,
    ) -> Result<Self, String> {
        files.sort_by(|a, b| a.steps[0].started.total_cmp(&b.steps[0].started));
        let newest = files
            .last()
            .map(|file| (file.steps[0].run_id.clone(), file.steps[0].world_size));
        let (id, size) = newest.ok_or_else(|| {
            format!("{path} holds no summarised step: record it with `tracediff run --numbers`, and let it run a backward pass")
        })?;
        files.retain(|file| file.steps[0].run_id == id && file.steps[0].world_size == size);
        let attempt = files.iter().map(|file| file.steps[0].attempt).min();
        let of_attempt = files
            .into_iter()
            .filter(|file| Some(file.steps[0].attempt) == attempt);
        let by_rank: BTreeMap<u32, RankNumbers> =
            of_attempt.map(|file| (file.steps[0].rank, file)).collect();
        let missing: Vec<u32> = (0..size.min(1 << 20))
            .filter(|rank| !by_rank.contains_key(rank))
            .collect();
        if !missing.is_empty() {
            return Err(format!(
                "{path} lacks the numbers of {}: give it the files of every node",
                named(&missing)
            ));
        }
        let mut stages = IndexSet::<Vec<usize>>::new();
        let rank = |numbers: RankNumbers| {
            let mut key = Key {
                stage: Stage::Loss,
                name: String::new(),
                part: String::new(),
            };
            let key_of = |entry: &Entry| {
                key.stage = entry.stage;
                key.name.clone_from(&entry.name);
                key.part.clone_from(&entry.part);
                Some(
                    keys.get_index_of(&key)
                        .unwrap_or_else(|| keys.insert_full(key.clone()).0),
                )
            };
            let own: Vec<_> = numbers.entries.iter().map(key_of).collect();
            let modules = own
                .iter()
                .zip(&numbers.entries)
                .filter(|(_, entry)| entry.stage == Stage::Forward && !entry.name.is_empty());
            let stage = stages
                .insert_full(sorted(modules.filter_map(|(key, _)| *key)))
                .0;
            RankRows {
                numbers,
                keys: own,
                stage,
            }
        };
        let ranks: Vec<RankRows> = by_rank.into_values().map(rank).collect();
        let mut steps = sorted(ranks[0].numbers.steps.iter().map(|step| step.step));
        steps.retain(|&step| ranks.iter().all(|rank| rank.step(step).is_some()));
        if steps.is_empty() {
            return Err(format!(
                "the ranks of {path} have no summarised step in common"
            ));
        }
        Ok(Self { ranks, steps })
    }

    pub fn is_cut(&self) -> bool {
        self.ranks.iter().any(|rank| rank.numbers.is_cut)
    }

    pub fn of_step(&self, number: u32) -> impl Iterator<Item = &SummarisedStep> {
        self.ranks.iter().filter_map(move |rank| rank.step(number))
    }

    /// Each key's pieces, and the keys in the order in which the ranks met them.
    pub fn pieces(
        &self,
        number: u32,
        keys: &Keys,
        wanted: impl Fn(Stage) -> bool,
    ) -> (Vec<Vec<Piece<'_>>>, Vec<usize>) {
        let (mut all, mut order) = (vec![Vec::new(); keys.len()], Vec::new());
        for rank in &self.ranks {
            let Some(step) = rank.step(number) else {
                continue;
            };
            for row in &step.rows {
                let entry = &rank.numbers.entries[row.entry as usize];
                let Some(key) = rank.keys[row.entry as usize].filter(|_| wanted(entry.stage))
                else {
                    continue;
                };
                let mut summary = row.summary;
                // The recorder subtracts two summaries, and their norms do not subtract.
                if entry.stage == Stage::Update {
                    summary.0[0] *= 0.0;
                }
                if all[key].is_empty() {
                    order.push(key);
                    all[key].reserve(self.ranks.len());
                }
                all[key].push(Piece {
                    entry,
                    step,
                    stage: rank.stage,
                    elements: row.elements.into(),
                    summary,
                });
            }
        }
        (all, order)
    }
}
