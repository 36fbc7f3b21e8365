//! Tables as plain columns, and the means to build those from rows.

use crate::model::{Interner, Rank, ValueId};

/// The values of one column. `None` is null.
pub enum Column {
    /// Whole numbers.
    Int(Vec<Option<i64>>),
    /// Other numbers.
    Float(Vec<Option<f64>>),
    /// True or false.
    Bool(Vec<Option<bool>>),
    /// Text that rarely repeats.
    Text(Vec<Option<String>>),
    /// Codes into the list of values.
    Category(Vec<Option<u32>>, Vec<String>),
    /// Nanoseconds since the epoch.
    Time(Vec<Option<i64>>),
    /// Nanoseconds.
    Duration(Vec<Option<i64>>),
    /// Lists of whole numbers.
    Ints(Vec<Option<Vec<i64>>>),
    /// Lists of text.
    Texts(Vec<Option<Vec<String>>>),
}

/// Each column with its name.
pub type Table = Vec<(&'static str, Column)>;

pub fn column<R, T>(
    make: fn(Vec<Option<T>>) -> Column,
    rows: &[R],
    value: impl Fn(&R) -> Option<T>,
) -> Column {
    make(rows.iter().map(value).collect())
}

pub fn int<R, N: TryInto<i64>>(rows: &[R], value: impl Fn(&R) -> Option<N>) -> Column {
    column(Column::Int, rows, |row| value(row)?.try_into().ok())
}

pub fn rank_lists<R, L: IntoIterator<Item = Rank>>(rows: &[R], value: impl Fn(&R) -> L) -> Column {
    column(Column::Ints, rows, |row| {
        Some(value(row).into_iter().map(i64::from).collect())
    })
}

/// Empty text is null.
pub fn category<'a, R>(rows: &'a [R], value: impl Fn(&'a R) -> &'a str) -> Column {
    category_of(
        rows,
        |row| Some(value(row)).filter(|text| !text.is_empty()),
        String::from,
    )
}

/// For values that are not text yet. Each is worded once.
pub fn category_of<'a, R, T: Eq + std::hash::Hash>(
    rows: &'a [R],
    value: impl Fn(&'a R) -> Option<T>,
    text: impl Fn(T) -> String,
) -> Column {
    let mut values: Interner<ValueId, T> = Interner::default();
    let codes = rows
        .iter()
        .map(|row| Some(values.id(value(row)?).raw()))
        .collect();
    Column::Category(codes, values.into_values().into_iter().map(text).collect())
}
