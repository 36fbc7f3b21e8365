//! Keeps the parts of a log that may matter, in bounded time and memory whatever its lines hold.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use super::keywords;

const BLOCK_BYTES: u64 = 16 << 10;
/// Reading a short line takes about as much time and memory as reading this many bytes.
const LINE_WEIGHT: usize = 300;
/// Enough for the watchdog's lines from 16,384 ranks.
const MOST_WEIGHT: usize = 20 << 20;

/// Whole lines, unless one is longer than a block.
struct Block {
    index: u64,
    bytes: Vec<u8>,
    /// A bit for each keyword in it, or in the block before it.
    keywords: u128,
    weight: usize,
}

#[derive(Default)]
pub struct Excerpts {
    /// Output that holds no keyword lies between them. The last is the end of the log.
    pub texts: Vec<String>,
    /// Some messages came so often that only their first and last were kept.
    pub omits_messages: bool,
}

pub fn scan(input: &mut dyn Read) -> io::Result<Excerpts> {
    let mut input = BufReader::with_capacity(256 << 10, input);
    let (mut kept, mut weight, mut omits_messages) = (Vec::new(), 0, false);
    let (mut bytes, mut previous, mut before, mut index) = (Vec::new(), Vec::new(), 0, 0);
    while read_block(&mut input, &mut bytes)? {
        let own = keywords::found_in(&bytes);
        // A process's last words come before its launcher's, and need have no keyword.
        if own != 0
            && index > 0
            && kept
                .last()
                .is_none_or(|last: &Block| last.index + 1 < index)
        {
            weight += keep(&mut kept, index - 1, own, end_of(&previous));
        }
        // A message can run on into the next block. In a short paste, even a keyword may be split.
        if own | before != 0 || index == 0 {
            weight += keep(&mut kept, index, own | before, &bytes);
        }
        if weight > MOST_WEIGHT {
            weight = drop_repeats(&mut kept);
            omits_messages = true;
        }
        (before, index) = (own, index + 1);
        std::mem::swap(&mut bytes, &mut previous);
    }
    if kept.last().is_some_and(|last| last.index + 1 < index) {
        keep(&mut kept, index - 1, 0, &previous);
    }
    Ok(Excerpts {
        texts: join_neighbours(kept),
        omits_messages,
    })
}

/// Returns the block's weight.
fn keep(kept: &mut Vec<Block>, index: u64, keywords: u128, bytes: &[u8]) -> usize {
    let lines = memchr::memchr2_iter(b'\n', b'\r', bytes).take(4096).count();
    let weight = bytes.len().max(LINE_WEIGHT * lines);
    kept.push(Block {
        index,
        bytes: bytes.to_vec(),
        keywords,
        weight,
    });
    weight
}

/// Its last few lines.
fn end_of(bytes: &[u8]) -> &[u8] {
    let start = memchr::memrchr_iter(b'\n', bytes).nth(16);
    &bytes[start.map_or(0, |newline| newline + 1)..]
}

fn join_neighbours(blocks: Vec<Block>) -> Vec<String> {
    let (mut texts, mut next) = (Vec::<String>::new(), 0);
    for block in blocks {
        let text = String::from_utf8_lossy(&block.bytes);
        match texts.last_mut().filter(|_| block.index == next) {
            Some(last) => last.push_str(&text),
            None => texts.push(text.into_owned()),
        }
        next = block.index + 1;
    }
    texts
}

/// False at the end. A stream that ends early gives what it had.
fn read_block(input: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<bool> {
    bytes.clear();
    let read = input.by_ref().take(BLOCK_BYTES).read_to_end(bytes);
    match read.and_then(|_| input.take(BLOCK_BYTES).read_until(b'\n', bytes)) {
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(!bytes.is_empty()),
    }
}

/// Keeps the first and the last blocks with each keyword, so that no flood of one message pushes
/// out a rare one. Returns the weight that is left.
fn drop_repeats(blocks: &mut Vec<Block>) -> usize {
    let mut from_last = repeats(blocks.iter().rev());
    from_last.reverse();
    let from_first = repeats(blocks.iter());
    let mut order: Vec<usize> = (0..blocks.len()).collect();
    order.sort_by_key(|&index| from_first[index].min(from_last[index]));
    let (mut stays, mut weight) = (vec![false; blocks.len()], 0);
    for index in order {
        if weight < MOST_WEIGHT * 3 / 4 {
            weight += blocks[index].weight;
            stays[index] = true;
        }
    }
    let mut stays = stays.into_iter();
    blocks.retain(|_| stays.next() == Some(true));
    weight
}

/// For each block, how often its rarest keyword came before it.
fn repeats<'a>(blocks: impl Iterator<Item = &'a Block>) -> Vec<u32> {
    let mut counts = [0; u128::BITS as usize];
    let rarest = |block: &Block| {
        let (mut keywords, mut least) = (block.keywords, u32::MAX);
        while keywords != 0 {
            let count = &mut counts[keywords.trailing_zeros() as usize];
            least = least.min(*count);
            *count += 1;
            keywords &= keywords - 1;
        }
        least
    };
    blocks.map(rarest).collect()
}
