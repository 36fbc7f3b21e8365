//! Works out how much of each difference rounding explains, from the types and from what came before.

use rustc_hash::FxHashMap;

use super::measure::{Measured, StepPair, quantile};
use super::run::Keys;
use crate::model::Stage;
use crate::thresholds::{
    CLOSE_GRADIENTS_IN_FLOAT32, CLOSE_IN_FLOAT32, CLOSE_UPDATES, GROWTH_OF_AN_ERROR, LAST_BITS,
    ROUNDINGS_IN_BACKWARD, ROUNDINGS_IN_FORWARD,
};

pub fn floor(epsilon: f64) -> f64 {
    CLOSE_IN_FLOAT32.max(ROUNDINGS_IN_FORWARD * epsilon)
}

pub fn gradient_floor(epsilon: f64) -> f64 {
    CLOSE_GRADIENTS_IN_FLOAT32.max(ROUNDINGS_IN_BACKWARD * epsilon)
}

/// What the earlier steps leave to one parameter.
#[derive(Clone, Copy, Default)]
struct Past {
    /// Of its weights, and of its last update if that is known.
    distance: f64,
    update_distance: Option<f64>,
    size: f64,
    /// The largest so far, against the gradient's own size.
    gradient_error: Option<f64>,
}

#[derive(Default)]
struct Carried<'a> {
    parameters: FxHashMap<&'a str, Past>,
    step: Option<u32>,
    forward_error: f64,
    gradient_tolerance: f64,
    /// Nothing has differed at all, so the runs are deterministic.
    is_exact: bool,
}

/// The errors of a forward pass, up to the first that rounding does not explain.
#[derive(Default)]
struct ForwardErrors<'a> {
    errors: Vec<f64>,
    largest: f64,
    /// Where each module's input is among them.
    entered: FxHashMap<&'a str, usize>,
    has_differed: bool,
}

impl<'a> ForwardErrors<'a> {
    /// An input may come from any earlier module, and an output from what its module has computed.
    fn before(&self, name: &str, part: &str) -> f64 {
        match self
            .entered
            .get(name)
            .filter(|_| part.starts_with("output"))
        {
            Some(&first) => self.errors[first..]
                .iter()
                .fold(self.largest / GROWTH_OF_AN_ERROR, |a, &b| a.max(b)),
            None => self.largest,
        }
    }

    fn add(&mut self, name: &'a str, part: &str, explained: Option<f64>) {
        self.has_differed |= explained.is_none();
        if let Some(error) = explained.filter(|_| !self.has_differed) {
            if part.starts_with("input") {
                self.entered.insert(name, self.errors.len());
            }
            self.errors.push(error);
            self.largest = self.largest.max(error);
        }
    }

    /// Where no module was seen, the errors of the weights must do.
    fn for_backward(&self, of_matrices: f64) -> f64 {
        let last = self
            .errors
            .iter()
            .rev()
            .take(3)
            .fold(0.0_f64, |a, &b| a.max(b));
        let typical = quantile(self.errors.iter().copied(), 0.9).max(last);
        if self.entered.len() > 1 {
            typical
        } else {
            typical.max(of_matrices)
        }
    }
}

fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

impl<'a> Carried<'a> {
    fn of_weights(
        &self,
        row: &Measured,
        name: &str,
        step: u32,
        [epsilon, of_summaries]: [f64; 2],
    ) -> f64 {
        let floor = floor(if row.epsilon.1 { epsilon } else { of_summaries });
        let Some(previous) = self.step.filter(|_| !self.is_exact) else {
            return floor;
        };
        let past = self.parameters.get(name).copied().unwrap_or_default();
        let distance = match past.update_distance {
            Some(update) => past.distance + update,
            None if row.is_buffer => {
                return self::floor(epsilon).max(GROWTH_OF_AN_ERROR * self.forward_error);
            }
            None if row.is_trained => return f64::INFINITY,
            None => past.distance,
        };
        // Training can double a difference in every step that was not summarised.
        let unseen_steps = step.saturating_sub(previous).saturating_sub(1).min(64);
        let growth = if row.is_trained {
            2f64.powf(unseen_steps.into())
        } else {
            1.0
        };
        growth
            * floor
                .max(GROWTH_OF_AN_ERROR * distance / row.scale)
                .max(2.0 * row.epsilon.0)
    }

    /// Adam follows the sign of a gradient. Where that has a relative error e, a share e of its
    /// elements change sign, which is an error of twice the root of e.
    fn of_update(&self, row: &Measured, name: &str, of_summaries: f64) -> f64 {
        let past = self.parameters.get(name).copied().unwrap_or_default();
        let Some(gradient_error) = past.gradient_error else {
            return if row.is_absent.contains(&true) {
                CLOSE_UPDATES
            } else {
                f64::INFINITY
            };
        };
        // A bias may have a part whose gradient is nothing but rounding.
        if !row.is_matrix && !row.is_absent.contains(&true) {
            return f64::INFINITY;
        }
        let of_weights =
            (2.0 * row.epsilon.0).max(LAST_BITS).max(4.0 * of_summaries) * past.size / row.scale;
        CLOSE_UPDATES.max(6.0 * gradient_error.sqrt()) + of_weights
    }

    fn judge(&mut self, pair: &mut StepPair, keys: &'a Keys) {
        let (epsilon, step) = (pair.epsilon, pair.numbers[0]);
        let mut of_module: FxHashMap<&str, f64> = FxHashMap::default();
        let (mut distances, mut sizes, mut incoming, mut of_matrices) =
            (0.0, f64::MIN_POSITIVE, self.forward_error, 0.0_f64);
        let (mut forward, mut given_to_backward) = (ForwardErrors::default(), None);
        for row in &mut pair.rows {
            let name = &*keys[row.key].name;
            row.tolerance = match keys[row.key].stage {
                Stage::Weights => {
                    let tolerance =
                        self.of_weights(row, name, step, [epsilon, pair.summary_epsilon]);
                    if row.error <= tolerance && !row.is_buffer {
                        (distances, sizes) =
                            (row.distance.hypot(distances), row.scale.hypot(sizes));
                        let own = of_module.entry(module_of(name)).or_default();
                        *own = own.max(if row.is_matrix {
                            row.error
                        } else {
                            row.distance / sizes.max(row.elements.sqrt())
                        });
                        of_matrices = of_matrices.max(if row.is_matrix { row.error } else { 0.0 });
                        incoming = self.forward_error.max(distances / sizes);
                    }
                    let past = self.parameters.entry(name).or_default();
                    (past.distance, past.size, past.update_distance) =
                        (row.distance, row.scale, None);
                    tolerance
                }
                Stage::Inputs => floor(row.epsilon.0.max(pair.summary_epsilon)),
                Stage::Forward | Stage::Loss => {
                    let own = of_module.get(name).copied().unwrap_or(0.0);
                    let given = incoming
                        .max(own)
                        .max(forward.before(name, &keys[row.key].part));
                    let tolerance = floor(epsilon).max(GROWTH_OF_AN_ERROR * given);
                    forward.add(
                        name,
                        &keys[row.key].part,
                        (row.error <= tolerance).then_some(row.error),
                    );
                    tolerance
                }
                Stage::Gradients | Stage::Clipping => {
                    let given = incoming.max(
                        *given_to_backward.get_or_insert_with(|| forward.for_backward(of_matrices)),
                    );
                    let tolerance = gradient_floor(epsilon).max(GROWTH_OF_AN_ERROR * given);
                    self.gradient_tolerance = self.gradient_tolerance.max(tolerance);
                    if keys[row.key].stage == Stage::Clipping {
                        let known = &mut self.parameters.entry(name).or_default().gradient_error;
                        *known = Some(known.unwrap_or(0.0).max(row.distance / row.scale));
                    }
                    tolerance
                }
                Stage::Optimizer if self.step.is_none() => floor(if row.epsilon.1 {
                    row.epsilon.0
                } else {
                    pair.summary_epsilon
                }),
                Stage::Optimizer => (2.0 * self.gradient_tolerance).max(floor(row.epsilon.0)),
                Stage::Update => {
                    let tolerance = self.of_update(row, name, pair.summary_epsilon);
                    self.parameters.entry(name).or_default().update_distance =
                        (row.scale > f64::MIN_POSITIVE || row.elements > 3.0)
                            .then_some(row.distance);
                    tolerance
                }
            };
        }
        self.is_exact = (self.is_exact || self.step.is_none())
            && pair.rows.iter().all(|row| row.distance == 0.0);
        (self.step, self.forward_error) = (Some(step), quantile(forward.errors.into_iter(), 0.5));
    }
}

pub fn set_all(steps: &mut [StepPair], keys: &Keys) {
    let mut carried = Carried::default();
    for pair in steps {
        carried.judge(pair, keys);
    }
}
