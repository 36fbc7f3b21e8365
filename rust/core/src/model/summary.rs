//! A few numbers that show how far apart two tensors are, and not what they hold.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

const WAVES: usize = 4;
pub const SUMMARY_LENGTH: usize = 2 + 2 * WAVES;
const GOLDEN_RATIO: f64 = 0.618_033_988_749_894_9;

/// A tensor's norm, its sum, and its projections on the cosines and then the sines of some waves,
/// as `_record/numbers/summaries.py` makes them. NaN stands for a number that was not kept.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Summary(pub [f32; SUMMARY_LENGTH]);

impl Summary {
    pub const UNKNOWN: Self = Self([f32::NAN; SUMMARY_LENGTH]);

    pub fn new(numbers: &[f64]) -> Self {
        Self(std::array::from_fn(|index| {
            numbers.get(index).map_or(f32::NAN, |&own| own as f32)
        }))
    }

    /// For a recording that has only a hash. Tensors with different hashes come out far apart.
    pub fn of_hash(hash: u32) -> Self {
        let part = |index: usize| {
            let mixed =
                crc32fast::hash(&[hash.to_le_bytes(), (index as u32).to_le_bytes()].concat());
            f64::from(mixed).sin() as f32
        };
        Self(std::array::from_fn(|index| {
            if index == 0 { 1.0 } else { part(index) }
        }))
    }

    pub fn is_known(&self) -> bool {
        !self.0[0].is_nan()
    }

    pub fn has_waves(&self) -> bool {
        !self.0[SUMMARY_LENGTH - 1].is_nan()
    }

    pub fn norm(&self) -> f64 {
        self.0[0].into()
    }

    pub fn sum(&self) -> f64 {
        self.0[1].into()
    }

    /// Equal for equal tensors. The norm is left out where it can be, since its last bit may vary.
    pub fn hash(&self) -> u32 {
        let numbers = &self.0[usize::from(!self.0[1].is_nan())..];
        let bytes = numbers
            .iter()
            .flat_map(|number| (number + 0.0).to_le_bytes());
        crc32fast::hash(&bytes.collect::<Vec<_>>())
    }

    /// The norm, as the projections estimate it. It is larger where the elements line up.
    pub fn projected_norm(&self) -> f64 {
        let (mut squares, mut count) = (0.0, 0.0_f64);
        for (index, &number) in self.0.iter().enumerate().skip(1) {
            if !number.is_nan() {
                squares += f64::from(number).powi(2);
                count += if index == 1 { 1.0 } else { 0.5 };
            }
        }
        (squares / count.max(1.0)).sqrt()
    }

    /// The summary of the difference. Its norm is only a lower bound.
    pub fn minus(&self, other: &Self) -> Self {
        let mut difference = Self(std::array::from_fn(|index| self.0[index] - other.0[index]));
        difference.0[0] = difference.0[0].abs();
        difference
    }

    /// The larger of the two estimates of the norm. It is zero if nothing is known.
    pub fn size(&self) -> f64 {
        self.projected_norm().max(self.norm())
    }

    /// An estimate of the norm of the difference.
    pub fn distance(&self, other: &Self) -> f64 {
        self.minus(other).size()
    }

    pub fn relative_distance(&self, other: &Self) -> f64 {
        self.distance(other) / self.size().max(other.size()).max(f64::MIN_POSITIVE)
    }

    /// The mean of many elements makes their sum far larger than their norm, and would hide a
    /// difference in the other numbers.
    pub fn relative_distance_without_mean(&self, other: &Self) -> f64 {
        let [own, other] = [self, other].map(|summary| {
            let mut numbers = summary.0;
            numbers[1] = f32::NAN;
            Self(numbers)
        });
        let of_norms =
            (own.norm() - other.norm()).abs() / own.norm().max(other.norm()).max(f64::MIN_POSITIVE);
        own.relative_distance(&other).max(of_norms)
    }

    /// That of the tensor times a factor.
    pub fn scaled(&self, factor: f64) -> Self {
        let mut scaled = Self(self.0.map(|number| (f64::from(number) * factor) as f32));
        scaled.0[0] = scaled.0[0].abs();
        scaled
    }

    /// That of a tensor which has the elements of both, each at its own index.
    pub fn joined(&self, other: &Self) -> Self {
        let mut joined = Self(std::array::from_fn(|index| self.0[index] + other.0[index]));
        joined.0[0] = self.0[0].hypot(other.0[0]);
        joined
    }

    /// That of the same elements, `offset` further along a dimension. The last dimension is number 0.
    pub fn moved(&self, dimension: usize, offset: u64) -> Self {
        let mut moved = *self;
        for wave in (0..WAVES).filter(|_| offset > 0) {
            let frequency = ((WAVES * dimension + wave + 1) as f64 * GOLDEN_RATIO).fract();
            let (sine, cosine) = ((offset as f64 * frequency).fract() * TAU).sin_cos();
            let [real, imaginary] = [2 + wave, 2 + WAVES + wave].map(|at| f64::from(self.0[at]));
            moved.0[2 + wave] = (real * cosine - imaginary * sine) as f32;
            moved.0[2 + WAVES + wave] = (real * sine + imaginary * cosine) as f32;
        }
        moved
    }

    /// Only what holds in any order of the elements.
    pub fn unordered(&self) -> Self {
        Self::new(&[self.norm(), self.sum()])
    }
}
