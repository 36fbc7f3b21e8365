//! Pairs the steps of two runs, and measures how far apart each thing in them is.

use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::{self, Fit};
use super::run::{Keys, Piece, Run};
use crate::model::{Flag, Stage, Summary};
use crate::thresholds::{CLOSE_IN_FLOAT32, SMALLEST_GRADIENT_SHARE};

/// One thing that both runs have in a step.
pub struct Measured {
    pub key: usize,
    pub norms: [f64; 2],
    pub distance: f64,
    /// What the distance is measured against.
    pub scale: f64,
    pub error: f64,
    /// Infinite where rounding could explain anything.
    pub tolerance: f64,
    /// AFTER over BEFORE, and the error that is left once that factor is taken out.
    pub ratio: (f64, f64),
    pub elements: f64,
    pub is_matrix: bool,
    pub is_buffer: bool,
    pub is_trained: bool,
    /// Of the coarser of the two types, and whether they differ.
    pub epsilon: (f64, bool),
    pub has_versions: [bool; 2],
    pub draws: [bool; 2],
    pub is_in_eval: [bool; 2],
    /// One run does not have it, which counts as zero.
    pub is_absent: [bool; 2],
}

impl Measured {
    pub fn is_judged(&self) -> bool {
        self.tolerance < 1.0
    }

    pub fn differs(&self) -> bool {
        self.is_judged() && self.error > self.tolerance
    }
}

pub struct Setting {
    /// That of the parameter's update.
    pub key: usize,
    pub name: String,
    pub values: [String; 2],
}

pub struct StepPair {
    pub numbers: [u32; 2],
    /// By stage, and within one in the order in which the step computes them.
    pub rows: Vec<Measured>,
    /// Those that differ.
    pub settings: Vec<Setting>,
    /// The keys that only one run has, or whose pieces fit in no way.
    pub left_out: Vec<usize>,
    /// The relative rounding of the coarsest arithmetic in either run.
    pub epsilon: f64,
    /// That of the recorder's own sums.
    pub summary_epsilon: f64,
    pub gradient_edits: [Option<u32>; 2],
}

fn has_nan(summary: &Summary) -> bool {
    !summary.norm().is_finite()
}

fn measured(key: usize, fit: Fit, sides: [&[Piece]; 2]) -> Measured {
    let first = sides.into_iter().flatten().next().expect("one run has it");
    let [a, b] = fit.pair.map(|mut own| {
        if first.entry.stage == Stage::Update {
            // From the numbers that both runs kept.
            own = own.minus(&fit.pair[0].minus(&fit.pair[1]).scaled(0.0));
            own.0[0] += own.projected_norm() as f32;
        }
        own
    });
    let epsilons = sides.map(|pieces| pieces.first().unwrap_or(first).entry.epsilon);
    let any = |flag| sides.map(|pieces| pieces.iter().any(|piece| piece.has(flag)));
    let factor = (b.norm() / a.norm()).copysign(if a.distance(&b) > a.distance(&b.scaled(-1.0)) {
        -1.0
    } else {
        1.0
    });
    // A mask holds infinities in both runs alike.
    let (distance, scale) = match (has_nan(&a), has_nan(&b)) {
        (false, false) => (
            a.distance(&b),
            a.size().max(b.size()).max(f64::MIN_POSITIVE),
        ),
        (one, other) => (f64::from(u8::from(one != other)), 1.0),
    };
    let is_of_rows =
        matches!(first.entry.stage, Stage::Inputs | Stage::Forward) && !has_nan(&a) && !has_nan(&b);
    Measured {
        key,
        norms: [a.norm(), b.norm()],
        distance,
        scale,
        error: if is_of_rows {
            (distance / scale).max(a.relative_distance_without_mean(&b))
        } else {
            distance / scale
        },
        tolerance: f64::INFINITY,
        ratio: (factor, a.scaled(factor).distance(&b) / b.size()),
        elements: fit.elements,
        is_matrix: first.entry.shape.len() > 1,
        is_buffer: first.has(Flag::Buffer),
        is_trained: first.has(Flag::Trained),
        epsilon: (
            epsilons[0].max(epsilons[1]),
            epsilons[0].total_cmp(&epsilons[1]).is_ne(),
        ),
        has_versions: fit.has_versions,
        draws: any(Flag::Draws),
        is_in_eval: any(Flag::Eval),
        is_absent: sides.map(<[Piece]>::is_empty),
    }
}

fn error_of(fit: &Fit) -> f64 {
    fit.pair[0].relative_distance(&fit.pair[1])
}

/// A gradient or a state that only one run has is zero in the other.
fn against_zero(sides: [&[Piece]; 2]) -> Option<Fit> {
    let pieces = sides.into_iter().find(|pieces| !pieces.is_empty())?;
    let own = layout::of_tensor([pieces; 2])?;
    Some(Fit {
        pair: sides.map(|side| own.pair[0].scaled(f64::from(u8::from(!side.is_empty())))),
        ..own
    })
}

fn settings(key: usize, sides: [&[Piece]; 2]) -> Vec<Setting> {
    let of = |piece: &'_ Piece<'_>| piece.step.settings.get(piece.entry.group?).cloned();
    let parts = |text: &str| {
        text.split(", ")
            .map(|part| part.parse::<f64>().ok())
            .collect::<Option<Vec<_>>>()
    };
    let differ = |a: &str, b: &str| match parts(a).zip(parts(b)) {
        Some((a, b)) => a
            .iter()
            .zip(&b)
            .any(|(a, b)| (a - b).abs() > CLOSE_IN_FLOAT32 * a.abs().max(b.abs())),
        // With `--no-source` a run has only hashes.
        None => a.starts_with('#') && b.starts_with('#'),
    };
    let [Some(before), Some(after)] = sides.map(|pieces| pieces.first().and_then(of)) else {
        return Vec::new();
    };
    let both = before.into_iter().filter_map(|(name, a)| {
        Some(Setting {
            key,
            values: [a, after.get(&name)?.clone()],
            name,
        })
    });
    both.filter(|Setting { values: [a, b], .. }| a != b && differ(a, b))
        .collect()
}

fn joint_order(
    runs: &[Run; 2],
    keys: &Keys,
    numbers: [u32; 2],
    [order, other_order]: [Vec<usize>; 2],
) -> Vec<usize> {
    // The run whose first rank holds more of the model knows more of the order.
    let rows_of = |side: usize| {
        runs[side]
            .of_step(numbers[side])
            .next()
            .map(|step| step.rows.len())
    };
    let orders = if rows_of(1) > rows_of(0) {
        [other_order, order]
    } else {
        [order, other_order]
    };
    let mut order: Vec<usize> = orders
        .concat()
        .into_iter()
        .collect::<indexmap::IndexSet<_>>()
        .into_iter()
        .collect();
    order.sort_by_key(|&key| keys[key].stage);
    order
}

impl StepPair {
    pub fn measure(runs: &[Run; 2], keys: &Keys, numbers: [u32; 2]) -> Self {
        let [(before, order), (after, other_order)] =
            [0, 1].map(|side| runs[side].pieces(numbers[side], keys, |_| true));
        let order = joint_order(runs, keys, numbers, [order, other_order]);
        let mut has: [FxHashSet<(Stage, &str)>; 2] = Default::default();
        for &key in &order {
            for side in (0..2).filter(|&side| ![&before, &after][side][key].is_empty()) {
                has[side].extend([(keys[key].stage, &*keys[key].name), (keys[key].stage, "")]);
            }
        }
        let steps = || (0..2).flat_map(|side| runs[side].of_step(numbers[side]));
        let mut pair = Self {
            numbers,
            rows: Vec::new(),
            settings: Vec::new(),
            left_out: Vec::new(),
            epsilon: steps()
                .map(|step| step.autocast_epsilon.max(step.matmul_epsilon))
                .fold(0.0, f64::max),
            summary_epsilon: steps().map(|step| step.matmul_epsilon).fold(0.0, f64::max),
            gradient_edits: [0, 1].map(|side| {
                runs[side]
                    .of_step(numbers[side])
                    .map(|step| step.gradient_edits)
                    .max()
                    .flatten()
            }),
        };
        let mut unordered: FxHashSet<&str> = FxHashSet::default();
        for key in order {
            let (sides, stage, name) = (
                [&before[key][..], &after[key][..]],
                keys[key].stage,
                &*keys[key].name,
            );
            let lacking = sides.iter().position(|pieces| pieces.is_empty());
            let fit = match (stage, lacking) {
                (Stage::Clipping, Some(side))
                    if has[side].contains(&(Stage::Weights, name))
                        && has[side].contains(&(stage, "")) =>
                {
                    against_zero(sides)
                }
                (Stage::Optimizer, Some(side))
                    if has[side].contains(&(Stage::Update, name))
                        && !has[side].contains(&(stage, name)) =>
                {
                    against_zero(sides)
                }
                (Stage::Update, Some(side))
                    if has[side].contains(&(Stage::Weights, name))
                        && has[side].contains(&(stage, "")) =>
                {
                    against_zero(sides)
                }
                (_, Some(_)) => None,
                (Stage::Inputs | Stage::Forward, _) => {
                    layout::of_rows(sides).map(|fit| with_partial_sums(fit, sides))
                }
                (Stage::Loss, _) => layout::of_loss(sides),
                (Stage::Update, _) if unordered.contains(name) => None,
                _ if unordered.contains(name) => layout::in_any_order(sides),
                (Stage::Weights, _) => {
                    let fit = layout::of_tensor(sides);
                    let is_close = |fit: &Fit| error_of(fit) < CLOSE_IN_FLOAT32;
                    let is_closer = |own: &Fit| {
                        fit.is_none_or(|fit| error_of(&fit) > 0.3 && error_of(own) < 0.02)
                    };
                    let other = if fit.as_ref().is_some_and(is_close) {
                        None
                    } else {
                        layout::in_any_order(sides).filter(is_closer)
                    };
                    unordered.extend(other.map(|_| name));
                    other.or(fit)
                }
                _ => layout::of_tensor(sides),
            };
            if stage == Stage::Update {
                pair.settings.extend(settings(key, sides));
            }
            match fit {
                Some(fit) => pair.rows.push(measured(key, fit, sides)),
                None => pair.left_out.push(key),
            }
        }
        pair.finish(keys);
        pair
    }

    fn finish(&mut self, keys: &Keys) {
        let computes =
            |row: &&Measured| matches!(keys[row.key].stage, Stage::Forward | Stage::Clipping);
        self.epsilon = self
            .rows
            .iter()
            .filter(computes)
            .map(|row| row.epsilon.0)
            .fold(self.epsilon, f64::max);
        // A gradient that should be zero is all rounding, so it is measured against the others.
        let kinds = self
            .rows
            .iter()
            .map(|row| (keys[row.key].stage, &*keys[row.key].part));
        let kinds: FxHashSet<_> = kinds
            .filter(|(stage, _)| (Stage::Gradients..=Stage::Optimizer).contains(stage))
            .collect();
        for kind in kinds {
            let is_of_kind = |row: &Measured| (keys[row.key].stage, &*keys[row.key].part) == kind;
            let sizes = self
                .rows
                .iter()
                .filter(|row| is_of_kind(row))
                .map(|row| row.scale / row.elements.sqrt());
            let typical = quantile(sizes.filter(|&size| size > 1e-30), 0.5);
            for row in self
                .rows
                .iter_mut()
                .filter(|row| is_of_kind(row) && row.norms.iter().all(|norm| norm.is_finite()))
            {
                let share = row.scale
                    / row
                        .scale
                        .max(SMALLEST_GRADIENT_SHARE * typical * row.elements.sqrt());
                (row.error, row.ratio.1) = (row.error * share, row.ratio.1 * share);
            }
        }
        // Backward meets the modules in the reverse order of the forward pass.
        let calls = self.rows.iter().enumerate().filter(|(_, row)| {
            keys[row.key].stage == Stage::Forward && !keys[row.key].part.contains('#')
        });
        let left_at: FxHashMap<&str, usize> = calls
            .map(|(index, row)| (&*keys[row.key].name, index))
            .collect();
        let mut position = 0;
        self.rows.sort_by_cached_key(|row| {
            let (stage, name) = (keys[row.key].stage, &keys[row.key].name);
            let is_backward = matches!(stage, Stage::Gradients | Stage::Clipping);
            let module = left_at.get(name.rsplit_once('.').map_or("", |(module, _)| module));
            position += 1;
            (
                stage,
                is_backward.then_some(std::cmp::Reverse((module.copied(), position))),
            )
        });
    }

    pub fn of_stage<'a>(&'a self, keys: &'a Keys, stage: Stage) -> &'a [Measured] {
        let from = |stage| self.rows.partition_point(|row| keys[row.key].stage < stage);
        &self.rows[from(stage)
            ..self
                .rows
                .partition_point(|row| keys[row.key].stage <= stage)]
    }
}

fn with_partial_sums(fit: Fit, sides: [&[Piece]; 2]) -> Fit {
    let other =
        (error_of(&fit) > 0.2).then(|| layout::of_partial_sums(fit, sides.map(<[Piece]>::len)));
    other
        .flatten()
        .filter(|other| error_of(other) < error_of(&fit) / 16.0)
        .unwrap_or(fit)
}

/// Zero if there are none.
pub fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut all: Vec<f64> = values.filter(|value| value.is_finite()).collect();
    all.sort_by(f64::total_cmp);
    all.get((share * all.len() as f64) as usize)
        .copied()
        .unwrap_or(0.0)
}

/// Each step of BEFORE with the step of AFTER that does the same work. A resumed run counts from
/// zero again, and is found by its weights.
pub fn line_up(runs: &[Run; 2], keys: &Keys) -> Result<Vec<[u32; 2]>, String> {
    let weights = |side: usize, step| {
        runs[side]
            .pieces(step, keys, |stage| stage == Stage::Weights)
            .0
    };
    let error = |before: &[Vec<Piece>], after: &[Vec<Piece>]| {
        let trained = before
            .iter()
            .zip(after)
            .filter(|(a, b)| !b.is_empty() && a.first().is_some_and(|own| own.has(Flag::Trained)));
        let errors: Vec<f64> = trained
            .filter_map(|(a, b)| layout::of_tensor([a, b]).or_else(|| layout::in_any_order([a, b])))
            .map(|fit| error_of(&fit))
            .collect();
        (quantile(errors.iter().copied(), 0.5), errors.len())
    };
    let firsts = [runs[0].steps[0], runs[1].steps[0]];
    let starts = [0, 1].map(|side| weights(side, firsts[side]));
    let counts = [0, 1].map(|side| {
        starts[side]
            .iter()
            .filter(|own| own.first().is_some_and(|own| own.has(Flag::Trained)))
            .count()
    });
    let (mut least, shared) = error(&starts[0], &starts[1]);
    if shared == 0 || 2 * shared < counts[0].min(counts[1]) {
        return Err(format!(
            "the runs train other models: only {shared} of their {} and {} parameters have the same name and size. Compare two runs of one model",
            counts[0], counts[1]
        ));
    }
    let is_resumed = [0, 1].map(|side| {
        firsts[side] == 0
            && !runs[side]
                .pieces(0, keys, |stage| stage == Stage::Optimizer)
                .0
                .iter()
                .flatten()
                .all(|piece| piece.summary.norm() == 0.0)
    });
    let mut anchor = (firsts[0] == firsts[1] || least < CLOSE_IN_FLOAT32).then_some(firsts);
    for (side, run) in runs.iter().enumerate() {
        for &step in &run.steps[1..] {
            if least < CLOSE_IN_FLOAT32 / 16.0 {
                break;
            }
            let own = weights(side, step);
            let (error, _) = if side == 0 {
                error(&own, &starts[1])
            } else {
                error(&starts[0], &own)
            };
            if error < least / 4.0 && error < CLOSE_IN_FLOAT32 {
                (least, anchor) = (
                    error,
                    Some(if side == 0 {
                        [step, firsts[1]]
                    } else {
                        [firsts[0], step]
                    }),
                );
            }
        }
    }
    let is_unplaced = least > CLOSE_IN_FLOAT32 && is_resumed[0] != is_resumed[1];
    let [a, b] = anchor.unwrap_or([0, 0]);
    let paired = runs[0]
        .steps
        .iter()
        .filter_map(|&step| Some([step, step.checked_add(b)?.checked_sub(a)?]));
    let pairs: Vec<_> = paired
        .filter(|[_, other]| runs[1].steps.contains(other) && !is_unplaced)
        .collect();
    if pairs.is_empty() {
        return Err("the runs share no summarised step. Let the run that saved the checkpoint go on for a few steps after it, \
            or give both runs the same steps with `--numbers-steps`".into());
    }
    Ok(pairs)
}
