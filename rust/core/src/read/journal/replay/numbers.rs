//! Applies the facts about numbers.

use super::Replay;
use crate::journal::wire::numbers as wire;
use crate::model::{
    Declaration, Fingerprint, Holders, Layout, Line, NotFinite, Round, Shuffle, Size, Sketch, Text,
};

impl Replay {
    pub(super) fn checksums(&mut self, sums: wire::Checksums) {
        // A group's name is a number or a long hash, and stands for its ranks.
        let replicas = crc32fast::hash(sums.group.as_bytes()).into();
        let fingerprint = |(name, weights): (String, u32)| Fingerprint {
            name: self.name(name),
            holders: Holders::Declared(replicas),
            was_frozen: false,
            weights,
            size: Size::Unknown,
            gradient: None,
            is_empty_table: false,
            sketches: None,
        };
        let round = Round {
            step: sums.step.saturating_add(1),
            taken_at: sums.step,
            number: sums.step.saturating_add(1),
            parameters: sums.parameters.into_iter().map(fingerprint).collect(),
            ..Round::default()
        };
        self.log.numbers.rounds.push(round);
    }

    pub(super) fn fingerprints(&mut self, round: wire::Round) {
        let filled_at = self.place(round.filled_at);
        let placed = |(name, at)| Some((name, self.place(at)?));
        let origins = round.origins.into_iter().filter_map(placed).collect();
        let fingerprint = |own: wire::Fingerprint| Fingerprint {
            name: self.name(own.name),
            was_frozen: matches!(own.holders, wire::Holders::Frozen),
            holders: match own.holders {
                wire::Holders::Declared | wire::Holders::Frozen => Holders::Declared(own.replicas),
                wire::Holders::Added => Holders::Added(own.replicas),
                wire::Holders::Excluded => Holders::Excluded,
                wire::Holders::Plain => Holders::Unknown,
            },
            weights: own.weights,
            size: match own.size {
                wire::Size::PowerOfTwo(power) => Size::PowerOfTwo(power),
                wire::Size::Infinite => Size::Infinite,
                wire::Size::Nan => Size::Nan,
            },
            gradient: own.gradient,
            is_empty_table: own.is_empty_table,
            sketches: own.sketches.map(|both| both.map(Sketch)),
        };
        let round = Round {
            step: round.step,
            taken_at: round.step,
            optimizer: Some(round.optimizer),
            number: round.number,
            began: round.began,
            elements: round.elements,
            settings: round.settings,
            filled_at,
            origins,
            parameters: round.parameters.into_iter().map(fingerprint).collect(),
        };
        self.log.numbers.rounds.push(round);
    }

    pub(super) fn not_finite(&mut self, found: wire::NotFinite) {
        self.log.numbers.not_finite.push(NotFinite {
            step: found.step,
            parameter: found.parameter,
            is_nan: found.is_nan,
        });
    }

    pub(super) fn declaration(&mut self, own: &wire::Declaration) {
        let declaration = self.place(Some(own.at)).map(|at| Declaration {
            at,
            number: own.number,
            step: own.step,
            replicas: own.replicas,
            hash: own.hash,
            sketch: own.sketch.map(Sketch),
        });
        self.log.numbers.declarations.extend(declaration);
    }

    pub(super) fn layout(&mut self, own: wire::Layout) {
        let first = own.first.into_iter();
        let layout = Layout {
            model: own.model,
            replicas: own.replicas,
            are_buffers: own.are_buffers,
            order: own.order,
            names: own.names,
            first: first.map(|(name, at)| (name, self.place(at))).collect(),
        };
        self.log.numbers.layouts.push(layout);
    }

    pub(super) fn shuffle(&mut self, own: &wire::Shuffle) {
        let shuffle = Shuffle {
            seed: own.seed,
            epoch: own.epoch,
            at: self.place(own.at),
        };
        self.pass(own.pass_id, |pass| pass.shuffle = Some(shuffle));
    }

    fn place(&self, place: Option<wire::Place>) -> Option<Line> {
        place.and_then(|(file, line)| self.defined.line(file, line))
    }

    /// Every round repeats the same names.
    fn name(&mut self, name: String) -> Text {
        let id = self.names.id(name.into());
        self.names.get(id).clone()
    }
}
