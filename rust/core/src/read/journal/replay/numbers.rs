//! Applies the facts about numbers.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Replay;
use crate::journal::wire::numbers as wire;
use crate::model::{
    Declaration, Fingerprint, Holders, Layout, Line, NotFinite, Round, Shuffle, Size, Summary,
    TensorRole, Text, When,
};

pub(super) fn holders(kind: &wire::Holders, replicas: u64) -> Holders {
    match kind {
        wire::Holders::Declared | wire::Holders::Frozen => Holders::Declared(replicas),
        wire::Holders::Added => Holders::Added(replicas),
        wire::Holders::Sharded => Holders::Sharded,
        wire::Holders::Excluded => Holders::Excluded,
        wire::Holders::Plain => Holders::Unknown,
    }
}

pub(super) fn size(size: &wire::Size) -> Size {
    match *size {
        wire::Size::PowerOfTwo(power) => Size::PowerOfTwo(power),
        wire::Size::Infinite => Size::Infinite,
        wire::Size::Nan => Size::Nan,
    }
}

fn role(role: &wire::Role) -> TensorRole {
    match role {
        wire::Role::Stepped => TensorRole::Stepped,
        wire::Role::Unstepped => TensorRole::Unstepped,
        wire::Role::Fixed => TensorRole::Fixed,
        wire::Role::Loose => TensorRole::Loose,
        wire::Role::Buffer => TensorRole::Buffer,
        wire::Role::UnsavedBuffer => TensorRole::UnsavedBuffer,
        wire::Role::Statistic => TensorRole::Statistic,
        wire::Role::Counter => TensorRole::Counter,
    }
}

impl Replay {
    pub(super) fn check(&mut self, check: wire::Check) {
        let filled_at = self.place(check.filled_at);
        let fingerprint = |own: wire::Fingerprint| Fingerprint {
            name: self.name(own.name),
            role: role(&own.role),
            holders: holders(&own.holders, own.replicas),
            was_frozen: matches!(own.holders, wire::Holders::Frozen),
            track: own.track,
            shape: FxBuildHasher.hash_one(&own.shape) as u32,
            elements: own
                .shape
                .iter()
                .fold(1, |all: u64, &size| all.saturating_mul(size)),
            is_matrix: own.shape.len() > 1,
            made_at: self.place(own.made_at),
            size: size(&own.size),
            is_uniform: own.is_uniform,
            weights: Summary::new(&own.weights),
            gradient: own.gradient.as_deref().map(Summary::new),
            hashes: None,
        };
        let round = Round {
            when: match check.when {
                wire::When::Forward => When::Forward,
                wire::When::Step => When::Step,
                wire::When::End => When::End,
                wire::When::EditedEnd => When::EditedEnd,
            },
            step: check.step,
            taken_at: check.step,
            optimizer: Some(check.optimizer),
            number: check.number,
            is_whole: check.is_whole,
            elements: check.elements,
            settings: check.settings,
            filled_at,
            tensors: check.tensors.into_iter().map(fingerprint).collect(),
        };
        self.log.numbers.rounds.push(round);
    }

    pub(super) fn not_finite(&mut self, found: wire::NotFinite) {
        self.log.numbers.not_finite.push(NotFinite {
            step: found.step,
            backward: found.backward,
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
            summary: Summary::new(&own.summary),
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

    pub(super) fn place(&self, place: Option<wire::Place>) -> Option<Line> {
        place.and_then(|(file, line)| self.defined.line(file, line))
    }

    /// Every round repeats the same names.
    pub(super) fn name(&mut self, name: String) -> Text {
        let id = self.names.id(name.into());
        self.names.get(id).clone()
    }
}
