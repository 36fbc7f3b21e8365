//! Reads the files that `--numbers` writes. One that is cut short gives its whole steps.

use std::io::{BufRead, BufReader, Read};

use crate::model::{RankNumbers, Row, SUMMARY_LENGTH, SummarisedStep, Summary};

const MAGIC: &[u8] = b"tracediff numbers 1\n";
const ROW_BYTES: usize = 4 * (2 + SUMMARY_LENGTH);

pub fn recognises(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

fn bytes(input: &mut impl Read, count: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(count.min(1 << 20) as usize);
    input.take(count).read_to_end(&mut bytes).ok()?;
    (bytes.len() as u64 == count).then_some(bytes)
}

fn step(input: &mut impl Read) -> Option<SummarisedStep> {
    let lengths = bytes(input, 8)?;
    let [text, rows] =
        [0, 1].map(|index| u64::from(u32::from_le_bytes(lengths.as_chunks().0[index])));
    let mut step: SummarisedStep = serde_json::from_slice(&bytes(input, text)?).ok()?;
    let row = |bytes: &[u8; ROW_BYTES]| {
        let number = |index: usize| f32::from_le_bytes(bytes.as_chunks().0[index]);
        Row {
            entry: number(0) as u32,
            elements: number(1),
            summary: Summary(std::array::from_fn(|index| number(2 + index))),
        }
    };
    step.rows = bytes(input, rows * ROW_BYTES as u64)?
        .as_chunks()
        .0
        .iter()
        .map(row)
        .collect();
    Some(step)
}

pub fn read(input: &mut dyn Read) -> Option<RankNumbers> {
    let mut input = BufReader::new(input);
    input.skip_until(b'\n').ok()?;
    let (mut entries, mut steps) = (Vec::new(), Vec::new());
    let mut is_cut = false;
    while !input.fill_buf().is_ok_and(<[u8]>::is_empty) {
        let Some(mut step) = step(&mut input) else {
            is_cut = true;
            break;
        };
        entries.append(&mut step.entries);
        step.rows
            .retain(|row| (row.entry as usize) < entries.len() && row.elements >= 1.0);
        steps.push(step);
    }
    (!steps.is_empty()).then_some(RankNumbers {
        entries,
        steps,
        is_cut,
    })
}
