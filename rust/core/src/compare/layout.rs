//! Puts the ranks' pieces of a tensor together. Where nothing declares how it is split, each way
//! that the shapes allow is tried, and the one that best fits the other run is kept.

use std::collections::BTreeMap;

use super::run::Piece;
use crate::model::{Flag, Summary};

/// Ranks with more versions of a tensor than this are compared in order.
const MOST_VERSIONS_CROSSED: usize = 16;

/// One run's versions of a whole tensor. Replicas that are equal give one.
type Versions = Vec<Summary>;

/// The two summaries that are furthest apart.
#[derive(Clone, Copy)]
pub struct Fit {
    pub pair: [Summary; 2],
    pub elements: f64,
    /// One run's ranks have several versions.
    pub has_versions: [bool; 2],
}

impl Fit {
    fn error(&self) -> f64 {
        self.pair[0].relative_distance(&self.pair[1])
    }

    /// As if one factor explained the difference, so that such a factor cannot favour a wrong layout.
    fn error_of_shape(&self) -> f64 {
        let [a, b] = self.pair.map(|own| own.scaled(1.0 / own.size().max(1e-30)));
        a.relative_distance(&b) + self.error() / 16.0
    }
}

fn distinct(all: impl IntoIterator<Item = Summary>) -> Versions {
    let mut kept: Versions = Vec::new();
    for own in all {
        if !kept
            .iter()
            .any(|known| known.0.map(f32::to_bits) == own.0.map(f32::to_bits))
        {
            kept.push(own);
        }
    }
    kept
}

/// Each version of AFTER must be one of BEFORE's.
fn fit([before, after]: [&Versions; 2], elements: f64) -> Option<Fit> {
    let has_versions = [before.len() > 1, after.len() > 1];
    let nearest = |(index, &own): (usize, &Summary)| {
        let in_order = before.len() == after.len() && before.len() > MOST_VERSIONS_CROSSED;
        let tried = if in_order {
            &before[index..=index]
        } else {
            &before[..]
        };
        let fits = tried.iter().map(|&theirs| Fit {
            pair: [theirs, own],
            elements,
            has_versions,
        });
        fits.min_by(|a, b| a.error().total_cmp(&b.error()))
    };
    after
        .iter()
        .enumerate()
        .filter_map(nearest)
        .max_by(|a, b| a.error().total_cmp(&b.error()))
}

fn best([before, after]: [Vec<Versions>; 2], elements: f64) -> Option<Fit> {
    let pairs = before
        .iter()
        .flat_map(|a| after.iter().map(move |b| [a, b]));
    pairs
        .filter_map(|pair| fit(pair, elements))
        .min_by(|a, b| a.error_of_shape().total_cmp(&b.error_of_shape()))
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |divisor| number.is_multiple_of(*divisor))
}

fn count(shape: &[u32]) -> f64 {
    shape.iter().map(|&size| f64::from(size)).product()
}

fn shape<'a>(piece: &Piece<'a>) -> &'a [u32] {
    piece
        .entry
        .placement
        .as_ref()
        .map_or(&piece.entry.shape, |(whole, _)| whole)
}

fn declared(pieces: &[Piece]) -> Option<Versions> {
    let mut by_offset: BTreeMap<&[u32], (f64, Vec<Summary>)> = BTreeMap::new();
    for piece in pieces {
        let (_, offset) = piece.entry.placement.as_ref()?;
        let moved = offset
            .iter()
            .rev()
            .enumerate()
            .fold(piece.summary, |own, (dimension, &by)| {
                own.moved(dimension, by.into())
            });
        by_offset
            .entry(offset)
            .or_insert((piece.elements, Vec::new()))
            .1
            .push(moved);
    }
    let covered: f64 = by_offset.values().map(|(elements, _)| elements).sum();
    let copies = by_offset
        .values()
        .map(|(_, copies)| copies.len())
        .min()
        .filter(|_| (covered / count(shape(&pieces[0])) - 1.0).abs() < 1e-5)?;
    let whole = |copy: usize| {
        by_offset
            .values()
            .map(|(_, all)| all[copy])
            .reduce(|a, b| a.joined(&b))
    };
    Some(distinct((0..copies).filter_map(whole)))
}

/// The ways in which the pieces, in order of rank, make tensors of one shape.
fn assemblies(pieces: &[Piece], target: &[u32]) -> Vec<Versions> {
    if pieces.iter().all(|piece| shape(piece) == target) {
        let plain = || {
            pieces
                .iter()
                .all(|piece| piece.entry.placement.is_none())
                .then(|| distinct(pieces.iter().map(|piece| piece.summary)))
        };
        return Vec::from_iter(declared(pieces).or_else(plain));
    }
    let own =
        |piece: &Piece| piece.entry.placement.is_none() && piece.entry.shape.len() == target.len();
    let is_split = |&axis: &usize| {
        pieces
            .iter()
            .any(|piece| piece.entry.shape[axis] != target[axis])
    };
    let split: Vec<usize> = if pieces.iter().all(own) {
        (0..target.len()).filter(is_split).collect()
    } else {
        Vec::new()
    };
    let [axis] = split[..] else { return Vec::new() };
    // The ranks that share a tensor are `stride` apart.
    let assembly = |parts: usize, stride: usize| {
        let firsts = (0..pieces.len()).filter(|index| (index / stride).is_multiple_of(parts));
        let wholes = firsts.map(|first| {
            let (mut offset, mut whole) = (0, None::<Summary>);
            for piece in pieces[first..].iter().step_by(stride).take(parts) {
                let moved = piece.summary.moved(target.len() - 1 - axis, offset);
                whole = Some(whole.map_or(moved, |whole| whole.joined(&moved)));
                offset += u64::from(piece.entry.shape[axis]);
            }
            whole.filter(|_| offset == u64::from(target[axis]))
        });
        wholes.collect::<Option<Vec<_>>>().map(distinct)
    };
    let ways = divisors(pieces.len())
        .flat_map(|parts| divisors(pieces.len() / parts).map(move |stride| (parts, stride)));
    ways.filter_map(|(parts, stride)| assembly(parts, stride))
        .collect()
}

/// For weights, gradients and an optimizer's state.
pub fn of_tensor(sides: [&[Piece]; 2]) -> Option<Fit> {
    let target = sides
        .into_iter()
        .flatten()
        .map(shape)
        .max_by(|a, b| count(a).total_cmp(&count(b)))?;
    best(
        sides.map(|pieces| assemblies(pieces, target)),
        count(target),
    )
}

/// Only by the norm and the sum, for pieces that are flattened or interleaved.
pub fn in_any_order(sides: [&[Piece]; 2]) -> Option<Fit> {
    let elements = sides
        .into_iter()
        .flatten()
        .map(|piece| count(shape(piece)))
        .reduce(f64::max)?;
    let is_split = sides
        .into_iter()
        .flatten()
        .any(|piece| piece.elements < 0.999 * elements);
    let whole = |pieces: &[Piece]| {
        let copies = pieces.iter().map(|piece| piece.elements).sum::<f64>() / elements;
        let all = pieces
            .iter()
            .map(|piece| piece.summary)
            .reduce(|a, b| a.joined(&b))?;
        let is_whole = (copies - copies.round()).abs() < 1e-4 && copies > 0.5;
        is_whole.then(|| {
            vec![Summary::new(&[
                all.norm() / copies.sqrt(),
                all.sum() / copies,
            ])]
        })
    };
    fit(
        [&whole(sides[0])?, &whole(sides[1]).filter(|_| is_split)?],
        elements,
    )
}

/// For what a module reads or gives. Rows may be on any rank, and on several, so what is compared is
/// their mean, scaled to the size of BEFORE's tensor.
pub fn of_rows(sides: [&[Piece]; 2]) -> Option<Fit> {
    // Each stage of a pipeline runs another part of a module that has others in it.
    let is_spread = |pieces: &&[Piece]| {
        !pieces[0].has(Flag::Leaf) && pieces.iter().any(|piece| piece.stage != pieces[0].stage)
    };
    if sides.iter().any(is_spread) {
        return None;
    }
    let width = |piece: &Piece| piece.entry.shape.first().copied().unwrap_or(1).max(1) as usize;
    let total = |pieces: &[Piece]| pieces.iter().map(|piece| piece.elements).sum::<f64>();
    let (widest, elements) = (
        sides.into_iter().flatten().map(width).max()?,
        sides.map(total).into_iter().reduce(f64::min)?,
    );
    let are_regular = sides.iter().all(|pieces| {
        let own = width(&pieces[0]);
        pieces.iter().all(|piece| width(piece) == own)
            && widest.is_multiple_of(own)
            && pieces.len().is_multiple_of(widest / own)
    });
    let ways = |pieces: &[Piece]| {
        let mean = |parts: usize, stride: usize| {
            let placed = pieces.iter().enumerate().map(|(index, piece)| {
                piece
                    .summary
                    .moved(0, (index / stride % parts * width(piece)) as u64)
            });
            let (all, share) = (
                placed
                    .reduce(|a, b| a.joined(&b))
                    .unwrap_or(Summary::UNKNOWN),
                elements / total(pieces),
            );
            let mut mean = all.scaled(share);
            mean.0[0] = (all.norm() * share.sqrt()) as f32;
            vec![if are_regular { mean } else { mean.unordered() }]
        };
        let parts = if are_regular {
            widest / width(&pieces[0])
        } else {
            1
        };
        divisors(if parts > 1 { pieces.len() / parts } else { 1 })
            .map(|stride| mean(parts, stride))
            .collect::<Vec<_>>()
    };
    best(sides.map(ways), elements)
}

/// The same, if one run's ranks each have a term of a sum. Their norms say nothing of its norm.
pub fn of_partial_sums(fit: Fit, ranks: [usize; 2]) -> Option<Fit> {
    let scaled = |side: usize, terms: usize| {
        let mut pair = fit.pair;
        pair[side] = pair[side].scaled(terms as f64);
        pair[side].0[0] = pair[1 - side].0[0];
        Fit { pair, ..fit }
    };
    let fits = (0..2).flat_map(|side| {
        divisors(ranks[side])
            .skip(1)
            .map(move |terms| scaled(side, terms))
    });
    let is_no_factor = |own: &Fit| {
        own.pair[0].has_waves()
            && (fit.pair[0].norm()
                / fit.pair[1].norm()
                / (fit.pair[0].projected_norm() / fit.pair[1].projected_norm())
                - 1.0)
                .abs()
                > 1e-3
    };
    fits.filter(is_no_factor)
        .min_by(|a, b| a.error().total_cmp(&b.error()))
}

/// Ranks may each have the whole loss, a term of it, or a term of its mean.
pub fn of_loss(sides: [&[Piece]; 2]) -> Option<Fit> {
    let ways = |pieces: &[Piece]| {
        let sum: f64 = pieces.iter().map(|piece| piece.summary.sum()).sum();
        divisors(pieces.len())
            .map(|copies| sum / copies as f64)
            .collect::<Vec<_>>()
    };
    let [before, after] = sides.map(ways);
    let fit = |pair: [f64; 2]| Fit {
        pair: pair.map(|loss| Summary::new(&[loss.abs(), loss])),
        elements: 1.0,
        has_versions: [false; 2],
    };
    let fits = before
        .iter()
        .flat_map(|&a| after.iter().map(move |&b| fit([a, b])));
    fits.min_by(|a, b| a.error().total_cmp(&b.error()))
}
