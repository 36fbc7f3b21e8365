//! Turns the hashes of formats 1 and 2 into summaries.

use super::Replay;
use super::numbers::{holders, size};
use crate::journal::wire::{numbers, version2};
use crate::model::{Declaration, Fingerprint, Holders, Round, Size, Summary, TensorRole, Text};

/// Four sums with random signs are as good as two waves.
fn summary(hash: u32, sketch: Option<[f64; 4]>) -> Summary {
    sketch.map_or(Summary::of_hash(hash), |[a, b, c, d]| {
        let norm = [a, b, c, d].into_iter().fold(0.0, f64::hypot) / 2.0;
        Summary::new(&[norm, a, b, c, d, a, b, c, d, a])
    })
}

fn hashed(name: Text, optimizer: Option<u32>, hash: u32) -> Fingerprint {
    Fingerprint {
        track: crc32fast::hash(format!("{optimizer:?}{name}").as_bytes()),
        name,
        role: TensorRole::Stepped,
        holders: Holders::Unknown,
        was_frozen: false,
        shape: 0,
        elements: 0,
        is_matrix: false,
        made_at: None,
        size: Size::Unknown,
        is_uniform: false,
        weights: Summary::of_hash(hash),
        gradient: None,
        hashes: Some((hash, None)),
    }
}

impl Replay {
    pub(super) fn checksums(&mut self, sums: version2::Checksums) {
        // A group's name is a number or a long hash, and stands for its ranks.
        let replicas = crc32fast::hash(sums.group.as_bytes()).into();
        let fingerprint = |(name, hash)| Fingerprint {
            holders: Holders::Declared(replicas),
            ..hashed(self.name(name), None, hash)
        };
        let round = Round {
            step: sums.step.saturating_add(1),
            taken_at: sums.step,
            number: sums.step.saturating_add(1),
            tensors: sums.parameters.into_iter().map(fingerprint).collect(),
            ..Round::default()
        };
        self.log.numbers.rounds.push(round);
    }

    pub(super) fn fingerprints(&mut self, round: version2::Round) {
        let filled_at = self.place(round.filled_at);
        let fingerprint = |own: version2::Fingerprint| {
            let origin = round.origins.iter().find(|(name, _)| *name == own.name);
            let sketch = |part: usize| own.sketches.map(|both| both[part]);
            Fingerprint {
                made_at: self.place(origin.and_then(|&(_, at)| at)),
                holders: holders(&own.holders, own.replicas),
                was_frozen: matches!(own.holders, numbers::Holders::Frozen),
                is_matrix: own.is_empty_table,
                is_uniform: own.is_empty_table,
                size: size(&own.size),
                weights: if own.is_empty_table {
                    Summary::new(&[0.0; 10])
                } else {
                    summary(own.weights, sketch(0))
                },
                gradient: own.gradient.map(|hash| summary(hash, sketch(1))),
                hashes: Some((own.weights, own.gradient)),
                ..hashed(self.name(own.name), Some(round.optimizer), own.weights)
            }
        };
        let round = Round {
            step: round.step,
            taken_at: round.step,
            optimizer: Some(round.optimizer),
            number: round.number,
            elements: round.elements,
            settings: round.settings,
            filled_at,
            tensors: round.parameters.into_iter().map(fingerprint).collect(),
            ..Round::default()
        };
        self.log.numbers.rounds.push(round);
    }

    pub(super) fn hashed_declaration(&mut self, own: &version2::Declaration) {
        let declaration = self.place(Some(own.at)).map(|at| Declaration {
            at,
            number: own.number,
            step: own.step,
            replicas: own.replicas,
            summary: summary(own.hash, own.sketch),
        });
        self.log.numbers.declarations.extend(declaration);
    }
}
